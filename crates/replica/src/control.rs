//! Commands for the replicas themselves. They travel in lanes, among the state machine's.

use std::collections::BTreeMap;

use bytes::Bytes;
use hedgerow_consensus::{Position, Signature};
use serde::{Deserialize, Serialize};

use crate::roster::{Amendment, EpochNumber};
use crate::wire::encode;
use crate::{PeerId, Refusal};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Does nothing, after every command that was answered before it.
    Barrier,
    /// Members digest their state as of the end of this cut, unless they have since that position.
    Audit(Position),
    /// Ends that epoch, unless another command has.
    Amend(EpochNumber, Amendment),
    /// A voter of that epoch signs the next one's lineup.
    Endorse(EpochNumber, Signature),
    /// A voter finds that the date is wrong. It counts only while the offset is still `from`.
    SetDateOffset { from: i64, to: i64 },
    /// The holder has a key of this generation, so its older keys are refused from now on.
    KeyUsed(KeyHolder, u64),
}

/// One whose key can be renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum KeyHolder {
    /// The administrator.
    Administrator,
    /// A member.
    Member(PeerId),
}

/// The oldest generation of each holder's key that is still accepted.
pub type KeyGenerations = BTreeMap<KeyHolder, u64>;

impl Control {
    pub(crate) fn encode(&self) -> Bytes {
        encode(self).into()
    }
}

impl Refusal {
    pub(crate) fn reply(verdict: Result<(), Self>) -> Vec<u8> {
        encode(&verdict)
    }

    /// Reads the reply to an [`Input::Change`](crate::Input::Change). Under HotStuff the change
    /// takes effect a little after it.
    pub fn check(reply: &[u8]) -> Result<(), Self> {
        postcard::from_bytes(reply).expect("this replica made the reply")
    }
}
