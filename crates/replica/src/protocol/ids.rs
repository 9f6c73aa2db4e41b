//! The names of groups, members, clients and disks.

use hedgerow_consensus::{Incarnation, LogPosition, PublicKey};
use serde::{Deserialize, Serialize};

/// Names one replicated log among those that share a host. Every message starts with one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId(pub u32);

impl GroupId {
    /// The group that every member of a cluster is in. It decides whom the host turns away.
    pub const ROOT: Self = Self(0);
}

/// Numbers memberships. A cluster is founded in epoch 1.
pub(crate) type EpochNumber = u32;

/// A random number that a member draws when it first uses its disk.
pub(crate) type DiskId = u64;

/// Counts the times that a cluster has taken back a member that had lost its data.
pub(crate) type AdmissionNumber = u16;

/// Names one member for good. One that takes another's name gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

/// A member, and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Its id.
    pub id: MemberId,
    /// Its name.
    pub name: String,
    /// Where its peers dial it.
    pub address: String,
    /// What checks its signatures, under HotStuff.
    pub key: Option<PublicKey>,
}

/// The start of a client's public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientId(pub u64);

impl ClientId {
    /// The id of the client that holds `key`.
    pub fn of(key: &PublicKey) -> Self {
        Self(u64::from_be_bytes(*key.ed25519().first_chunk().expect("a key is longer")))
    }
}

/// A key that may sign commands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientKey {
    /// What the administrator calls it.
    pub name: String,
    /// The key.
    pub key: PublicKey,
}

/// Names a round of the read barrier or a snapshot transfer, across restarts too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Nonce {
    pub(crate) incarnation: Incarnation,
    pub(crate) round: u64,
}

/// The driver's name for a request. Each request gets exactly one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(pub(crate) u64);

/// Tells apart the processes that share a client key. A later one draws a higher number.
pub(crate) type SessionId = u128;

/// Where in the log a checkpoint was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogPoint {
    /// The last decision that it holds whole.
    pub(crate) position: LogPosition,
    /// Whether it holds some of the next one too.
    pub(crate) is_amid_cut: bool,
}

impl LogPoint {
    /// Whether a checkpoint at `other` is certain to hold all that one at this point does.
    pub(crate) fn is_covered_by(self, other: Self) -> bool {
        self.position.saturating_add(self.is_amid_cut.into()) <= other.position
    }
}
