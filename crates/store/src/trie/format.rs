//! The blocks of the trie. Numbers are least significant byte first.
//!
//! ```text
//! pointer:  offset u48 | length u31, and 1 above it for a node | checksum u32     zeros for none
//! node:     a pointer for each digit
//! bucket:   (hash u64 | pointer to a record)...       sorted by hash, then by key
//! record:   key length u32 | key | value
//! ```
//!
//! The [`Catalogue`] is one more block, encoded with postcard.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use crate::Options;

pub(super) const POINTER_BYTES: usize = 14;
pub(super) const SLOT_BYTES: usize = 8 + POINTER_BYTES;
const NODE_FLAG: u32 = 1 << 31;

/// The low half of XXH3, which on blocks this short is several times quicker than a CRC.
pub(super) fn checksum(block: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(block) as u32
}

/// The parameters that a store is made with, and keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(super) digit_bits: u32,
    pub(super) sluggishness: usize,
    pub(crate) hash_key: [u8; 16],
    pub(super) hash_mask: u64,
}

impl Shape {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            digit_bits: options.branching.ilog2(),
            sluggishness: options.sluggishness.into(),
            hash_key: options.hash_key.unwrap_or_else(rand::random),
            hash_mask: options.hash_mask,
        }
    }

    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        SipHasher13::new_with_key(&self.hash_key).hash(key) & self.hash_mask
    }

    pub(super) fn branching(&self) -> usize {
        1 << self.digit_bits
    }

    /// The child that `hash` leads to from a node below `used_bits` of it.
    pub(super) fn digit(&self, hash: u64, used_bits: u32) -> usize {
        (hash << used_bits >> (u64::BITS - self.digit_bits)) as usize
    }
}

/// What a block holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Node,
    Bucket,
    /// A record, the catalogue or a part of the metadata.
    Data,
}

impl Kind {
    pub(super) fn is_index(self) -> bool {
        self != Self::Data
    }
}

/// Where a block is, with its checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pointer {
    pub(super) offset: u64,
    pub(super) len: u32,
    pub(super) is_node: bool,
    pub(super) checksum: u32,
}

impl Pointer {
    /// The part of the file that it points to.
    pub(super) fn bytes(self) -> std::ops::Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    /// Whether it has the length and the checksum of the record of this key and value.
    pub(super) fn fits(self, key: &[u8], value: &[u8]) -> bool {
        let record = [&(key.len() as u32).to_le_bytes(), key, value].concat();
        (self.len as usize, self.checksum) == (record.len(), checksum(&record))
    }

    pub(super) fn encode(pointer: Option<Self>) -> [u8; POINTER_BYTES] {
        let mut bytes = [0; POINTER_BYTES];
        if let Some(Self { offset, len, is_node, checksum }) = pointer {
            bytes[..6].copy_from_slice(&offset.to_le_bytes()[..6]);
            bytes[6..10]
                .copy_from_slice(&(len | if is_node { NODE_FLAG } else { 0 }).to_le_bytes());
            bytes[10..].copy_from_slice(&checksum.to_le_bytes());
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8; POINTER_BYTES]) -> Option<Self> {
        let mut wide = [0; 16];
        wide[..POINTER_BYTES].copy_from_slice(bytes);
        let packed = u128::from_le_bytes(wide);
        let (offset, field, checksum) =
            (packed as u64 & ((1 << 48) - 1), (packed >> 48) as u32, (packed >> 80) as u32);
        (field != 0).then_some(Self {
            offset,
            len: field & !NODE_FLAG,
            is_node: field & NODE_FLAG != 0,
            checksum,
        })
    }
}

/// The top of one table's trie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Root {
    pub(super) block: Option<Pointer>,
    pub(super) keys: u64,
    /// The size of all that `block` leads to.
    pub(super) bytes: u64,
}

/// All that a checkpoint holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Catalogue {
    pub(super) tables: BTreeMap<String, Root>,
    /// The blocks of the owner's metadata, in order.
    pub(super) metadata: Vec<Pointer>,
}

/// One key of a bucket, as stored.
pub(crate) type Slot = [u8; SLOT_BYTES];

pub(super) fn slot(hash: u64, record: Pointer) -> Slot {
    let mut slot = [0; SLOT_BYTES];
    slot[..8].copy_from_slice(&hash.to_le_bytes());
    slot[8..].copy_from_slice(&Pointer::encode(Some(record)));
    slot
}

pub(super) fn hash_in(slot: &Slot) -> u64 {
    u64::from_le_bytes(*slot.first_chunk().expect("a slot starts with a hash"))
}

/// A slot whose page has turned into zeros leads to an empty block, which fails its checksum.
pub(super) fn record_in(slot: &Slot) -> Pointer {
    slot.last_chunk().and_then(Pointer::decode).unwrap_or_default()
}

/// A record's key and value.
pub(super) fn split_record(record: &[u8]) -> Option<(&[u8], &[u8])> {
    let (key_len, rest) = record.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*key_len) as usize)
}
