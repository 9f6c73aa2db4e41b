//! What the ledger keeps in its store. A key is a tag and then, like a value, postcard.

use bitcoin::{OutPoint, TxOut, Txid};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Fault;
use crate::vertex::VertexId;
use crate::wire::Answer;

/// Rises with each change to these records.
pub(crate) const FORMAT: u32 = 1;

const KEY_BYTES_MAX: usize = 48;

pub(crate) type Key = SmallVec<[u8; KEY_BYTES_MAX]>;

/// A kind of value in the store, which has a tag of its own.
pub(crate) trait Record: Serialize + DeserializeOwned {
    const TAG: u8;
    type Name: Serialize + DeserializeOwned;

    fn key(name: &Self::Name) -> Key {
        let mut key = [Self::TAG; KEY_BYTES_MAX];
        let length = 1 + postcard::to_slice(name, &mut key[1..]).expect("a name is short").len();
        Key::from_buf_and_len(key, length)
    }

    fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        postcard::from_bytes(bytes).map_err(|_| Fault::Unreadable(Self::TAG.into()))
    }
}

macro_rules! records {
    ($($tag:literal $name:ty => $record:ty,)*) => {$(
        impl Record for $record {
            const TAG: u8 = $tag;
            type Name = $name;
        }
    )*};
}

records! {
    b'i' () => Identity,
    b's' () => Summary,
    b'c' OutPoint => TxOut,
    b'h' OutPoint => Claim,
    b'f' Txid => Fate,
    b'n' u64 => Txid,
    b'v' VertexId => Bytes,
    b'l' u32 => Live,
    b'r' VertexId => Retired,
}

/// Whose data this is. It keeps its layout in every format.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) format: u32,
    pub(crate) genesis: [u8; 32],
    pub(crate) validator: u32,
}

/// The record that has the store's totals.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// Accepted payments are numbered from 0, in this node's order.
    pub(crate) accepted: u64,
    pub(crate) burnt_satoshis: u64,
    /// Every [`Live`] record has a lower number.
    pub(crate) live_numbers: u32,
    pub(crate) is_bootstrapped: bool,
}

/// This node's preference among the spenders of a coin. It outlives them in memory.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) holder: Option<Txid>,
    pub(crate) is_contested: bool,
}

/// What has become of a payment, for good.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fate {
    /// With the stored vertex that has it, unless it is the genesis.
    Accepted(Option<VertexId>),
    Rejected,
}

/// A vertex to take up again after a restart.
#[derive(Serialize, Deserialize)]
pub(crate) struct Live {
    pub(crate) vertex: VertexId,
    pub(crate) is_own: bool,
}

/// What it takes to answer for a vertex that has left memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Retired {
    pub(crate) answer: Answer,
    pub(crate) is_all_accepted: bool,
    /// The slots that were undecided.
    pub(crate) open: Vec<(u8, Txid)>,
}
