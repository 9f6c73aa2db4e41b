//! What goes into a validator, and what comes out.

use std::sync::Arc;

use bitcoin::{FeeRate, TxOut, Txid};
use bytes::Bytes;
use hedgerow_consensus::snow::Voter;
use hedgerow_net::Timings;
use hedgerow_store::Batch;
use serde::{Deserialize, Serialize};

use crate::{Message, Payment, Refusal};

/// The driver's number for a client's payment.
pub type RequestId = u64;

/// Something that happened to a validator.
pub enum Input {
    /// A client's payment, and the highest fee that it means to pay.
    Submit(RequestId, Arc<Payment>, Option<FeeRate>),
    /// A message from an authenticated peer.
    Message(Voter, Bytes),
    /// Messages to this peer go out again, and some may have been lost.
    LinkUp(Voter),
    /// No answer is coming from this peer, so none need be waited for.
    Unreachable(Voter),
    /// These have been run.
    Verified(Vec<Check>),
    /// The batch is in the store, and synced.
    Written,
}

/// Something that a validator needs done.
pub enum Output {
    /// Send a message, or lose it.
    Send {
        /// The peer.
        to: Voter,
        /// The message.
        bytes: Bytes,
        /// Whether it should overtake large ones.
        is_urgent: bool,
    },
    /// Run these, on any thread.
    Verify(Vec<Check>),
    /// Write this to the store, and sync it.
    Write(Batch),
    /// Answer a client. A payment that is taken is on disk, but not decided.
    Reply(RequestId, Result<Txid, Refusal>),
    /// This payment was accepted, or rejected, and that is on disk.
    Decided(Txid, bool),
}

impl Output {
    pub(super) fn send(to: Voter, message: &Message) -> Self {
        Self::Send { to, bytes: message.encode(), is_urgent: message.is_urgent() }
    }
}

/// One payment's signatures, to be verified.
pub struct Check {
    pub(super) payment: Arc<Payment>,
    pub(super) spent: Vec<TxOut>,
    pub(super) sponsor: Sponsor,
    /// `None` until it has been run.
    pub(super) outcome: Option<Result<(), Refusal>>,
}

/// Who has brought a payment that is being verified.
#[derive(Clone, Copy)]
pub(super) enum Sponsor {
    Client(RequestId),
    Slot(crate::dag::Slot),
}

impl Check {
    /// `verify` is [`Payment::verify`], or remembers what that said.
    pub fn run(&mut self, verify: impl FnOnce(&Payment, &[TxOut]) -> Result<(), Refusal>) {
        self.outcome = Some(verify(&self.payment, &self.spent));
    }
}

/// How a validator is doing. Counts are since it started, unless they say otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Standing {
    /// Whether it has bootstrapped.
    pub ready: bool,
    /// Payments accepted since the genesis.
    pub accepted: u64,
    /// Their fees, and their outputs that nobody can spend.
    pub burnt_satoshis: u64,
    /// Payments that are undecided now.
    pub pending: u64,
    /// Vertices in memory now.
    pub vertices: u64,
    /// Their size.
    pub vertex_bytes: u64,
    /// The times from holding a payment to deciding it. A rejection counts as a failure.
    pub decisions: Timings,
    /// Payments that left memory undecided.
    pub shelved: u64,
    /// Clients' payments that were put into a second vertex.
    pub reissued: u64,
    /// Payments whose signatures were verified.
    pub verified: u64,
    /// Polls concluded.
    pub polls: u64,
    /// Those in which some payment's streak grew.
    pub convincing_polls: u64,
    /// How long a poll usually takes, in microseconds.
    pub poll_us: u64,
    /// Messages that were malformed, or for which there was no room.
    pub dropped_messages: u64,
}
