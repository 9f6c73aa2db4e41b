//! The keyspace as bytes. All numbers are eight bytes, least significant first.
//!
//! ```text
//! format | seeded | hash key (2) | version | clock
//! each shard:  removed version | count | (deadline | version | key length | value length | key | value)...
//! ```

use std::io::{self, Cursor, Read};
use std::iter::Zip;
use std::vec::IntoIter;

use super::{Bytes, Keyspace, Shard, Slot};

const FORMAT: u64 = 1;

/// Encodes one shard at a time, and lets go of it so that writes need not copy it any more.
struct Encoder {
    encoded: Cursor<Vec<u8>>,
    shards: Zip<IntoIter<Shard>, IntoIter<u64>>,
}

fn push_numbers<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    bytes.extend_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
}

fn read_numbers<const N: usize>(reader: &mut dyn Read) -> io::Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    reader.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.map(u64::from_le_bytes))
}

fn read_bytes(reader: &mut dyn Read, length: u64) -> io::Result<Bytes> {
    let mut bytes = Bytes::from_elem(0, length as usize);
    reader.read_exact(&mut bytes).map(|()| bytes)
}

impl Read for Encoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.encoded.position() == self.encoded.get_ref().len() as u64
            && let Some((shard, removed_version)) = self.shards.next()
        {
            self.encoded.set_position(0);
            let bytes = self.encoded.get_mut();
            bytes.clear();
            push_numbers(bytes, [removed_version, shard.len() as u64]);
            for Slot { key, value, deadline, version } in shard.iter() {
                push_numbers(
                    bytes,
                    [*deadline as u64, *version, key.len() as u64, value.len() as u64],
                );
                bytes.extend_from_slice(key);
                bytes.extend_from_slice(value);
            }
        }
        self.encoded.read(buffer)
    }
}

impl Keyspace {
    pub(crate) fn encode(&self) -> impl Read + Send + use<> {
        let (mut header, [low, high]) = (Vec::new(), self.hash_key.unwrap_or_default());
        let seeded = self.hash_key.is_some().into();
        push_numbers(&mut header, [FORMAT, seeded, low, high, self.version, self.clock as u64]);
        let shards = self.shards.clone().into_iter().zip(self.removed_versions.clone());
        Encoder { encoded: Cursor::new(header), shards }
    }

    pub(crate) fn decode(&mut self, reader: &mut dyn Read) -> io::Result<()> {
        let [format, seeded, low, high, version, clock] = read_numbers(reader)?;
        if format != FORMAT {
            return Err(io::Error::other(format!("keyspace format {format} is unknown")));
        }
        let hash_key = (seeded == 1).then_some([low, high]);
        *self = Self { hash_key, version, clock: clock as i64, ..Self::default() };
        for shard in 0..self.shards.len() {
            let count;
            [self.removed_versions[shard], count] = read_numbers(reader)?;
            for _ in 0..count {
                let [deadline, version, key_len, value_len] = read_numbers(reader)?;
                let (key, value) = (read_bytes(reader, key_len)?, read_bytes(reader, value_len)?);
                self.insert(Slot { key, value, deadline: deadline as i64, version });
            }
        }
        Ok(())
    }
}
