//! Writing one moment's data as a file.

use std::io::{self, BufWriter, Write};

use crc_fast::CrcAlgorithm::Crc64Redis;
use crc_fast::Digest;
use hedgerow_machine::Source;

use super::file::opcode;
use super::{COMMON_VERSION, Dialect, REDIS_VERSION, VALKEY_VERSION, Writer};
use crate::keyspace::{DATABASES, Database, DbIndex, Keyspace, Millis};

const BUFFER_BYTES: usize = 256 << 10;

/// The keys and functions as they were at one moment. It shares its data with the keyspace, whose store reuses no
/// space while it is held.
pub struct Dataset {
    keyspace: Keyspace,
    now: Millis,
    /// Whether its keys are left out, as for `valkey-cli --functions-rdb`.
    pub(crate) is_only_functions: bool,
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Dataset").finish_non_exhaustive()
    }
}

/// Passes bytes on, and keeps their checksum.
struct Summing<'a> {
    output: &'a mut dyn Write,
    digest: Digest,
}

impl Write for Summing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes).inspect(|&count| self.digest.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl Dataset {
    /// No large command may be half installed in `keyspace`.
    pub(crate) fn of(keyspace: &Keyspace, now: Millis) -> Self {
        Self { keyspace: keyspace.cow_clone(), now, is_only_functions: false }
    }

    /// Those that have keys, with their numbers.
    fn databases(&self) -> impl Iterator<Item = (DbIndex, &Database)> {
        let all = (0..DATABASES as DbIndex).map(|index| (index, self.keyspace.db(index)));
        all.filter(|(_, db)| !self.is_only_functions && db.sizes()[0] > 0)
    }

    /// Whether a hash has fields that expire, for which there is no form that both Redis and Valkey read.
    pub fn needs_dialect(&self) -> bool {
        self.databases().any(|(_, db)| db.expiring_hashes() > 0)
    }

    /// Writes an RDB file, in `dialect` if it [needs one](Self::needs_dialect). Returns how many keys it has.
    pub fn write(&self, dialect: Dialect, output: &mut dyn Write) -> io::Result<u64> {
        if self.keyspace.lost_keys() > 0 {
            return Err(io::Error::other(
                "some keys are lost, which the file cannot say; see `hedgerow lost`",
            ));
        }
        let source = Source::default();
        source.watch();
        let mut summing = Summing { output, digest: Digest::new(Crc64Redis) };
        let keys =
            self.write_records(dialect, &mut BufWriter::with_capacity(BUFFER_BYTES, &mut summing))?;
        if !source.is_intact() {
            return Err(io::Error::other("this member's copy is damaged; try another member"));
        }
        summing.output.write_all(&summing.digest.finalize().to_le_bytes()).map(|()| keys)
    }

    fn write_records(&self, dialect: Dialect, output: &mut impl Write) -> io::Result<u64> {
        let date_offset = self.keyspace.environment.date_offset_micros / 1000;
        // A writer cannot fail, so the first error waits until it has finished its value.
        let mut write = |record: &dyn Fn(&mut Writer<'_>)| {
            let mut outcome = Ok(());
            let mut pass_on = |bytes: &[u8]| {
                if outcome.is_ok() {
                    outcome = output.write_all(bytes);
                }
            };
            record(&mut Writer::new(&mut pass_on, dialect, date_offset));
            outcome
        };
        write(&|writer| self.write_start(dialect, self.now + date_offset, writer))?;
        let mut keys = 0;
        for (index, db) in self.databases() {
            write(&|writer| {
                writer.raw(&[opcode::DATABASE, index, opcode::DATABASE_SIZES]);
                db.sizes().into_iter().for_each(|count| writer.length(count as u64));
            })?;
            for (name, entry) in db.live_entries(self.now) {
                keys += 1;
                write(&|writer| {
                    if entry.deadline().is_some() {
                        writer.raw(&[opcode::EXPIRY]);
                        writer.date(entry.deadline());
                    }
                    writer.object(Some(name), entry);
                })?;
            }
        }
        output.write_all(&[opcode::END])?;
        output.flush().map(|()| keys)
    }

    fn write_start(&self, dialect: Dialect, date: Millis, writer: &mut Writer<'_>) {
        let header = match dialect {
            _ if !self.needs_dialect() => format!("REDIS{COMMON_VERSION:04}"),
            Dialect::Redis => format!("REDIS{REDIS_VERSION:04}"),
            Dialect::Valkey => format!("VALKEY{VALKEY_VERSION:03}"),
        };
        writer.raw(header.as_bytes());
        for property in [["redis-ver", crate::REDIS_VERSION], ["ctime", &(date / 1000).to_string()]]
        {
            writer.raw(&[opcode::PROPERTY]);
            property.into_iter().for_each(|word| writer.string(word.as_bytes()));
        }
        self.keyspace.metadata.libraries.values().for_each(|it| writer.library(&it.code));
    }
}
