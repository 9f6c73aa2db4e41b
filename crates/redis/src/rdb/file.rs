//! Reading a whole file, or a payload of any server. No more of it is in memory than one string, and the pending entries
//! of one consumer group.

use std::io::{self, Read, Seek, SeekFrom};

use crc_fast::CrcAlgorithm::Crc64Redis;

use super::reader::Trouble;
use super::{BAD_FORMAT, Dialect, Part, REDIS_VERSION_MAX, Reader, VALKEY_VERSION, tag};
use crate::error::{CommandError, Outcome};

/// The first byte of each record that is no key.
pub(super) mod opcode {
    /// Under Valkey, slots that were arriving from another server.
    pub(super) const KEY_METADATA: u8 = 243;
    pub(super) const SLOT_SIZES: u8 = 244;
    pub(super) const MODULE_DATA: u8 = 247;
    pub(super) const IDLE_TIME: u8 = 248;
    pub(super) const FREQUENCY: u8 = 249;
    pub(in crate::rdb) const PROPERTY: u8 = 250;
    pub(in crate::rdb) const DATABASE_SIZES: u8 = 251;
    pub(in crate::rdb) const EXPIRY: u8 = 252;
    pub(super) const EXPIRY_IN_SECONDS: u8 = 253;
    pub(in crate::rdb) const DATABASE: u8 = 254;
    pub(in crate::rdb) const END: u8 = 255;
}

const FIRST_VERSION_WITH_CHECKSUM: u16 = 5;
const CHECKSUM_BYTES: u64 = 8;

/// What a file holds, in its order.
#[derive(Clone, Copy, Debug)]
pub enum Record<'a> {
    /// The keys that follow are in the database of this number.
    Database(u64),
    /// A key. The parts of its value follow, and then its end.
    Key {
        /// Its name.
        name: &'a [u8],
        /// When it expires, in milliseconds since the Unix epoch.
        date: Option<i64>,
    },
    /// A part of the latest key's value.
    Part(Part<'a>),
    /// That value has no more parts.
    EndOfKey,
    /// The code of a library of functions.
    Library(&'a [u8]),
    /// Something about the server, such as `redis-ver`.
    Property {
        /// Its name.
        name: &'a [u8],
        /// Its value.
        value: &'a [u8],
    },
    /// What the module with this name has saved beside its keys.
    ModuleData(&'a str),
}

/// Why a file cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("at byte {offset}, {cause}")]
pub struct FileError {
    /// How much had been read.
    pub offset: u64,
    /// What is wrong there.
    pub cause: String,
}

/// Whether a file that starts so is an RDB file.
pub fn is_file(start: &[u8]) -> bool {
    start.starts_with(b"REDIS") || start.starts_with(b"VALKEY")
}

fn dialect_of(version: u16) -> Option<Dialect> {
    match version {
        1..=REDIS_VERSION_MAX => Some(Dialect::Redis),
        VALKEY_VERSION => Some(Dialect::Valkey),
        _ => None,
    }
}

fn too_new(version: u16) -> CommandError {
    format!(
        "it has version {version} of the format, where Hedgerow reads Redis's up to {REDIS_VERSION_MAX} and Valkey's \
         {VALKEY_VERSION}"
    )
    .into()
}

/// Has `read` hand records to `take`, and tells whose error has stopped it, if any.
fn guarded<T, E: From<FileError>>(
    mut reader: Reader<'_>,
    mut take: impl FnMut(Record<'_>) -> Result<(), E>,
    read: impl FnOnce(&mut Reader<'_>, &mut dyn FnMut(Record<'_>) -> Outcome) -> Result<T, CommandError>,
) -> Result<T, E> {
    let (size, mut refusal) = (reader.left_bytes, None);
    let outcome = read(&mut reader, &mut |record| {
        take(record).map_err(|error| refusal = Some(error)).or(Err(CommandError::HALTED))
    });
    outcome.map_err(|error| {
        let cause = match reader.trouble {
            _ if error != BAD_FORMAT => String::from_utf8_lossy(error.text()).into_owned(),
            Trouble::Malformed => "it is damaged".into(),
            Trouble::Cut => "it is cut short or damaged: more should follow than does".into(),
            Trouble::Unreadable(cause) => cause.to_string(),
            Trouble::UnknownType(tag) => format!("it is damaged, or has the unknown type {tag}"),
        };
        refusal.unwrap_or_else(|| FileError { offset: size - reader.left_bytes, cause }.into())
    })
}

/// Hands `take` each record of a file that has at most `size` bytes. It does not check the checksum.
pub fn read_file<E: From<FileError>>(
    input: &mut dyn Read,
    size: u64,
    take: impl FnMut(Record<'_>) -> Result<(), E>,
) -> Result<(), E> {
    guarded(Reader::unmetered(input, size, Dialect::Redis), take, |it, take| {
        it.file(take).map(drop)
    })
}

/// As [`read_file`] from the start of `input`, and it checks the checksum too. Returns the length, and leaves `input`
/// there, since an append-only file goes on.
pub fn check_file<E: From<FileError> + From<io::Error>>(
    input: &mut (impl Read + Seek),
    take: impl FnMut(Record<'_>) -> Result<(), E>,
) -> Result<u64, E> {
    let size = input.seek(SeekFrom::End(0))?;
    input.rewind()?;
    let checksum =
        guarded(Reader::unmetered(input, size, Dialect::Redis), take, |it, take| it.file(take))?;
    let length = input.stream_position()?;
    // A server can be told to leave zeros instead.
    if checksum != 0 {
        let (mut digest, offset) = (crc_fast::Digest::new(Crc64Redis), length - CHECKSUM_BYTES);
        input.rewind()?;
        io::copy(&mut input.take(offset), &mut digest)?;
        if digest.finalize() != checksum {
            let cause = "its checksum shows that something before is damaged".into();
            return Err(FileError { offset, cause }.into());
        }
        input.seek(SeekFrom::Start(length))?;
    }
    Ok(length)
}

/// Hands `take` the parts of the value in a reply to DUMP, or the libraries in one to FUNCTION DUMP.
pub fn read_payload<E: From<FileError>>(
    payload: &[u8],
    take: impl FnMut(Record<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let (mut body, version) = super::unseal(payload).unwrap_or_default();
    let size = body.len() as u64;
    guarded(Reader::unmetered(&mut body, size, Dialect::Redis), take, |reader, take| {
        if version == 0 {
            return Err(BAD_FORMAT);
        }
        reader.dialect = dialect_of(version).ok_or_else(|| too_new(version))?;
        while !reader.is_at_end() {
            match reader.byte()? {
                tag::LIBRARY => take(Record::Library(&reader.string()?))?,
                opcode::KEY_METADATA => reader.key_metadata()?,
                tag => reader.value(tag, &mut |part| take(Record::Part(part)))?,
            }
        }
        Ok(())
    })
}

impl Reader<'_> {
    /// Returns the version.
    fn file_header(&mut self) -> Result<u16, CommandError> {
        let header = self.array::<9>()?;
        let digits = header.strip_prefix(b"REDIS").or(header.strip_prefix(b"VALKEY"));
        let version = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
        let version = version.ok_or(CommandError::new("it does not start as an RDB file"))?;
        self.dialect = dialect_of(version).ok_or_else(|| too_new(version))?;
        Ok(version)
    }

    /// Passes over what modules have attached to the next key.
    fn key_metadata(&mut self) -> Outcome {
        if self.dialect == Dialect::Valkey {
            return Err(CommandError::new(
                "it has only a part of some slots, which were being moved to its server",
            ));
        }
        self.each(|reader| reader.array::<4>().and_then(|_| reader.skip_module_values()))
    }

    /// Returns the checksum, or zero if there is none.
    fn file(&mut self, take: &mut dyn FnMut(Record<'_>) -> Outcome) -> Result<u64, CommandError> {
        let (version, mut date) = (self.file_header()?, None);
        loop {
            match self.byte()? {
                opcode::END if version < FIRST_VERSION_WITH_CHECKSUM => return Ok(0),
                opcode::END => return self.array().map(u64::from_le_bytes),
                opcode::DATABASE => take(Record::Database(self.length()?))?,
                opcode::EXPIRY => date = Some(self.date()?),
                opcode::EXPIRY_IN_SECONDS => {
                    date = Some(i64::from(i32::from_le_bytes(self.array()?)) * 1000)
                }
                opcode::PROPERTY => {
                    take(Record::Property { name: &self.string()?, value: &self.string()? })?
                }
                opcode::MODULE_DATA => take(Record::ModuleData(&self.module_data()?))?,
                opcode::KEY_METADATA => self.key_metadata()?,
                opcode::SLOT_SIZES => self.skip_lengths(3)?,
                opcode::DATABASE_SIZES => self.skip_lengths(2)?,
                opcode::IDLE_TIME => self.skip_lengths(1)?,
                opcode::FREQUENCY => _ = self.byte()?,
                tag::LIBRARY => take(Record::Library(&self.string()?))?,
                tag => {
                    take(Record::Key { name: &self.string()?, date: date.take() })?;
                    self.value(tag, &mut |part| take(Record::Part(part)))?;
                    take(Record::EndOfKey)?;
                }
            }
        }
    }
}
