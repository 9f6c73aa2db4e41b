//! Encoding with postcard.

use bytes::Bytes;
use serde::Serialize;

use super::ids::GroupId;

pub(crate) fn encode_into(bytes: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, bytes).expect("every value of ours can be encoded into memory");
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    encode_into(&mut bytes, value);
    bytes
}

/// Encodes a message behind the id of its group, by which the receiver's driver routes it.
pub(crate) fn encode_for(group: GroupId, message: &impl Serialize) -> Bytes {
    encode(&(group, message)).into()
}
