//! Commands for the replicas themselves. They travel in lanes, among the state machine's.

use bytes::Bytes;
use hedgerow_consensus::{Position, Signature};
use serde::{Deserialize, Serialize};

use crate::Refusal;
use crate::roster::{Amendment, EpochNumber};
use crate::wire::encode;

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
}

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
