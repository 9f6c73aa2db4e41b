//! What a driver needs from its surroundings, and hears from them.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_machine::{RequestError, SlowHandle};

use crate::error::Fault;
use crate::interface::{ClientConnection, ClientMessage, Contacts, FoundersMet, Priority, Reply};
use crate::protocol::{GroupId, MemberId, ValidatorSet};
use crate::storage::{Completion, Job};

/// Something that has happened on a host.
pub enum Event {
    /// A message from an authenticated peer.
    Message(MemberId, Bytes),
    /// A message from an authenticated [`Client`](crate::Client).
    Client(ClientMessage),
    /// Messages can now be sent to this peer.
    LinkUp(MemberId),
    /// The peer's connection closed.
    LinkDown(MemberId),
    /// A peer has this member among those that it [refuses](Contacts::refused).
    Dismissed(MemberId),
    /// A worker has finished one of the group's jobs.
    Completion(GroupId, Completion),
    /// The group's founders may start it, since nothing could make them start it a second time.
    Found(GroupId),
    /// Every group should hand over its lead, answer its requests and stop.
    Shutdown,
}

/// The end of one request.
pub struct Answer<Caller> {
    /// Who has asked.
    pub caller: Caller,
    /// The reply, or why there is none.
    pub result: Result<Reply, RequestError>,
    /// How long it has taken.
    pub elapsed: Duration,
}

/// The I/O of one process, real or simulated. No call may block.
pub trait Host {
    /// What the host gives with a request, and gets back with the answer. It is dropped without an answer
    /// if its group stops first.
    type Caller;

    /// Sends a message, or loses it.
    fn send(&mut self, to: MemberId, message: Bytes, priority: Priority);

    /// Sends a message to a client, or loses it.
    fn send_to_client(&mut self, connection: ClientConnection, message: Bytes, priority: Priority);

    /// Talks to these peers from now on. They are those of all the groups.
    fn set_contacts(&mut self, contacts: Contacts);

    /// Runs a job on a worker of its kind, after that worker's earlier jobs.
    fn start_job(&mut self, group: GroupId, job: Job);

    /// Passes on the end of a request.
    fn answer(&mut self, answer: Answer<Self::Caller>);

    /// A worker builds the caller's reply, so its request no longer stands in any queue of the group's.
    fn on_slow_reply(&mut self, caller: &mut Self::Caller, handle: &SlowHandle) {
        let _ = (caller, handle);
    }

    /// A worker builds a reply for a [`Client`](crate::Client) elsewhere. The handle is cancelled once that is over.
    fn on_slow_receipt(&mut self, handle: SlowHandle) {
        let _ = handle;
    }

    /// Whether anybody still waits for the caller's answer. If not, a query is not run, and a slow reply is cancelled.
    fn is_waiting(&self, caller: &Self::Caller) -> bool {
        let _ = caller;
        true
    }

    /// Makes sure that the group is never founded again, and then gives [`Event::Found`].
    fn record_founding(&mut self, group: GroupId, met: FoundersMet);

    /// Keeps a client's latest validator set, since the members that it knew may all be gone by its next
    /// start.
    fn record_validators(&mut self, validators: ValidatorSet);

    /// Ends a turn of execution, so that ordering and the other groups get theirs. It is asked before
    /// each piece of work, with the weight of the batches that this turn has run. `None` lets that work
    /// run now, and a time says when to poll again for it.
    fn pause_execution(&mut self, executed_bytes: usize) -> Option<Instant>;

    /// Whether this turn has taken so long that even a batch, or a run of queries, must stop part way.
    fn interrupts_execution(&mut self) -> bool {
        false
    }

    /// The group has stopped, after [`Event::Shutdown`] or a fault. Nothing more comes of it.
    fn on_stopped(&mut self, group: GroupId, outcome: Result<(), Fault>);
}
