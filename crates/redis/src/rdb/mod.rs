//! RDB, the form in which Redis and Valkey save their data. DUMP and RESTORE exchange single values in it.
//!
//! ```text
//! file:     REDIS or VALKEY | version, to nine bytes | record... | 255 | CRC-64 of all that u64
//! payload:  type u8 | value | RDB version u16 | CRC-64 of all that u64         least significant byte first
//! ```
//!
//! Values are read in every encoding of Redis 2.8 to 8.8 and Valkey 9, a [`Part`] at a time. They are written in the
//! plainest.

mod dataset;
mod file;
mod object;
mod packed;
mod reader;
mod streams;
mod values;
mod writer;

use crc_fast::CrcAlgorithm::Crc64Redis;

pub use self::dataset::Dataset;
pub use self::file::{FileError, Record, check_file, is_file, read_file, read_payload};
pub(crate) use self::object::{Field, Object, StreamDump};
pub(crate) use self::reader::Reader;
pub use self::values::Part;
pub(crate) use self::writer::Writer;
use crate::error::CommandError;
use crate::keyspace::Millis;
pub use crate::keyspace::StreamId;

/// That of Redis 7.2 and Valkey 8. Later releases of both read it.
const COMMON_VERSION: u16 = 11;

/// Those of Redis 7.4 and of Valkey 9, which a hash needs once its fields expire.
const REDIS_VERSION: u16 = 12;
const VALKEY_VERSION: u16 = 80;

/// That of Redis 8.8.
const REDIS_VERSION_MAX: u16 = 14;

/// Redis and Valkey have gone different ways since version 11, and use the same numbers for different types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Redis 7.4 and later.
    Redis,
    /// Valkey 9 and later.
    Valkey,
}

pub(crate) const BAD_FORMAT: CommandError = CommandError::new("ERR Bad data format");

/// The first byte of a value, or of a library.
pub(crate) mod tag {
    pub(super) const STRING: u8 = 0;
    pub(super) const LIST: u8 = 1;
    pub(super) const SET: u8 = 2;
    pub(super) const SORTED_SET_AS_TEXT: u8 = 3;
    pub(super) const HASH: u8 = 4;
    pub(super) const SORTED_SET: u8 = 5;
    pub(super) const MODULE: u8 = 7;
    pub(super) const HASH_ZIPMAP: u8 = 9;
    pub(super) const LIST_ZIPLIST: u8 = 10;
    pub(super) const SET_INTSET: u8 = 11;
    pub(super) const SORTED_SET_ZIPLIST: u8 = 12;
    pub(super) const HASH_ZIPLIST: u8 = 13;
    pub(super) const LIST_OF_ZIPLISTS: u8 = 14;
    pub(super) const STREAM_1: u8 = 15;
    pub(super) const HASH_LISTPACK: u8 = 16;
    pub(super) const SORTED_SET_LISTPACK: u8 = 17;
    pub(super) const LIST_OF_LISTPACKS: u8 = 18;
    pub(super) const STREAM_2: u8 = 19;
    pub(super) const SET_LISTPACK: u8 = 20;
    pub(super) const STREAM_3: u8 = 21;
    pub(crate) const LIBRARY: u8 = 245;

    /// Valkey's own.
    pub(super) const EXPIRING_HASH: u8 = 22;

    /// Redis's own. The drafts are those of its release candidates for 7.4.
    pub(super) mod redis {
        pub(in crate::rdb) const DRAFT_EXPIRING_HASH: u8 = 22;
        pub(in crate::rdb) const DRAFT_EXPIRING_LISTPACK: u8 = 23;
        pub(in crate::rdb) const EXPIRING_HASH: u8 = 24;
        pub(in crate::rdb) const EXPIRING_LISTPACK: u8 = 25;
        pub(in crate::rdb) const STREAM_4: u8 = 26;
        pub(in crate::rdb) const STREAM_5: u8 = 27;
        pub(in crate::rdb) const ARRAY: u8 = 28;
    }
}

/// All of a payload before its version, and that version, if the checksum is right.
fn unseal(payload: &[u8]) -> Option<(&[u8], u16)> {
    let (summed, &checksum) = payload.split_last_chunk()?;
    let (body, &version) = summed.split_last_chunk()?;
    (crc_fast::checksum(Crc64Redis, summed) == u64::from_le_bytes(checksum))
        .then_some((body, u16::from_le_bytes(version)))
}

/// All of a payload before its version, if Valkey knows that and the checksum is right.
pub(crate) fn open(payload: &[u8]) -> Result<&[u8], CommandError> {
    match unseal(payload) {
        Some((body, 0..=COMMON_VERSION | VALKEY_VERSION)) => Ok(body),
        _ => Err(CommandError::new("ERR DUMP payload version or checksum are wrong")),
    }
}

/// Makes a payload of what `write` writes. `date_offset` turns log time into a date.
pub(crate) fn payload(date_offset: Millis, write: impl FnOnce(&mut Writer<'_>)) -> Vec<u8> {
    let mut body = Vec::new();
    write(&mut Writer::new(
        &mut |bytes| body.extend_from_slice(bytes),
        Dialect::Valkey,
        date_offset,
    ));
    let version =
        if body.first() == Some(&tag::EXPIRING_HASH) { VALKEY_VERSION } else { COMMON_VERSION };
    body.extend(version.to_le_bytes());
    body.extend(crc_fast::checksum(Crc64Redis, &body).to_le_bytes());
    body
}
