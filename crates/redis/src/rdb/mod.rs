//! Values in the form of Valkey's RDB files, which DUMP and RESTORE exchange.
//!
//! ```text
//! payload:  type u8 | value | RDB version u16 | CRC-64 of all that u64         least significant byte first
//! ```
//!
//! Values are read in every encoding that Valkey 9 reads, and written in the plainest.

mod packed;
mod reader;
mod streams;
mod values;
mod writer;

use crc_fast::CrcAlgorithm::Crc64Redis;

pub(crate) use self::reader::Reader;
pub(crate) use self::streams::StreamDump;
pub(crate) use self::values::{Field, Object};
pub(crate) use self::writer::Writer;
use crate::error::CommandError;

/// That of Redis 7.2 and Valkey 8. Later releases of both read it.
const COMMON_VERSION: u16 = 11;

/// That of Valkey 9, which a hash needs once its fields expire.
const VALKEY_VERSION: u16 = 80;

pub(crate) const BAD_FORMAT: CommandError = CommandError::new("ERR Bad data format");

/// The first byte of a value, or of a library.
pub(crate) mod tag {
    pub(super) const STRING: u8 = 0;
    pub(super) const LIST: u8 = 1;
    pub(super) const SET: u8 = 2;
    pub(super) const SORTED_SET_AS_TEXT: u8 = 3;
    pub(super) const HASH: u8 = 4;
    pub(super) const SORTED_SET: u8 = 5;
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
    pub(super) const EXPIRING_HASH: u8 = 22;
    pub(crate) const LIBRARY: u8 = 245;
}

/// All of a payload before its version, if that is known and the checksum is right.
pub(crate) fn open(payload: &[u8]) -> Result<&[u8], CommandError> {
    let checked = || {
        let (summed, &checksum) = payload.split_last_chunk()?;
        let (body, &version) = summed.split_last_chunk()?;
        let is_known = matches!(u16::from_le_bytes(version), 0..=COMMON_VERSION | VALKEY_VERSION);
        (is_known && crc_fast::checksum(Crc64Redis, summed) == u64::from_le_bytes(checksum))
            .then_some(body)
    };
    checked().ok_or(CommandError::new("ERR DUMP payload version or checksum are wrong"))
}

/// Makes a payload of `body`.
pub(crate) fn seal(mut body: Vec<u8>) -> Vec<u8> {
    let version =
        if body.first() == Some(&tag::EXPIRING_HASH) { VALKEY_VERSION } else { COMMON_VERSION };
    body.extend(version.to_le_bytes());
    body.extend(crc_fast::checksum(Crc64Redis, &body).to_le_bytes());
    body
}
