//! What validators say to each other.

use bitcoin::Txid;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::vertex::{Slots, VertexId};

/// Rises with each change to the messages or to their meaning.
pub(crate) const PROTOCOL_VERSION: u32 = 2;
pub(crate) const MESSAGE_BYTES_MAX: usize = 1 << 20;

/// The longest list of vertices, and of transaction ids.
pub(crate) const NAMES_MAX: usize = 8192;
pub(crate) const PAGE: usize = 2048;
pub(crate) const WANTS_MAX: usize = 256;
pub(crate) const RIVALS_NAMED_MAX: usize = 16;

/// A voter's word on one vertex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The payments that it prefers or has accepted.
    pub votes: Slots,
    /// It also votes for every payment in every ancestor of this height or more.
    pub floor: u64,
}

impl Answer {
    /// For a vertex that the voter does not know.
    pub const NONE: Self = Self { votes: 0, floor: u64::MAX };
}

/// Something to send a vertex for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Want {
    /// This one.
    Vertex(VertexId),
    /// One that holds this payment.
    Payment(Txid),
}

/// Any may be lost, repeated or false. An answer repeats the number of its question.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Gossip, or the answer to a fetch.
    Vertex(Bytes),
    /// Asks for vertices.
    Fetch(Vec<Want>),
    /// Asks for an answer on each of these vertices, which the sender holds.
    Query(u64, Vec<VertexId>),
    /// The answers, and some vertices with payments that the voter prefers instead.
    Votes(u64, Vec<Answer>, Vec<VertexId>),
    /// Names vertices to a bystander, since one with little stake is seldom asked.
    Offer(Vec<VertexId>),
    /// How many payments the sender has accepted.
    Standing {
        /// That many.
        accepted: u64,
        /// Whether it wants to hear the same, even of one that is not ahead.
        asks: bool,
    },
    /// Asks for a page of payments in the order of their acceptance, from this position.
    List(u64, u64),
    /// That page, and how many there are in all.
    Listed(u64, Vec<Txid>, u64),
    /// Asks which of these have been accepted.
    Confirm(u64, Vec<Txid>),
    /// That, for each.
    Confirmed(u64, Vec<bool>),
}

impl Message {
    /// Its bytes.
    pub fn encode(&self) -> Bytes {
        postcard::to_stdvec(self).expect("a message is plain data").into()
    }

    /// `None` if it is malformed or beyond a limit.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let message = postcard::from_bytes((bytes.len() <= MESSAGE_BYTES_MAX).then_some(bytes)?);
        message.ok().filter(|message| match message {
            Self::Fetch(wants) => wants.len() <= WANTS_MAX,
            Self::Query(_, names) | Self::Offer(names) => names.len() <= NAMES_MAX,
            Self::Votes(_, _, rivals) => rivals.len() <= RIVALS_NAMED_MAX,
            Self::Listed(_, ids, _) | Self::Confirm(_, ids) => ids.len() <= PAGE,
            Self::Vertex(_) | Self::Standing { .. } | Self::List(..) | Self::Confirmed(..) => true,
        })
    }

    /// About how many records it takes to answer.
    pub(crate) fn lookups(&self) -> usize {
        match self {
            Self::Fetch(wants) => wants.len(),
            Self::Query(_, names) | Self::Offer(names) => names.len(),
            Self::List(..) => PAGE,
            Self::Confirm(_, ids) => ids.len(),
            _ => 0,
        }
    }

    /// Whether it should overtake vertices, which may be large.
    pub(crate) fn is_urgent(&self) -> bool {
        !matches!(self, Self::Vertex(_) | Self::Listed(..) | Self::Confirm(..))
    }
}
