//! All that leaves ordering: messages, replies, jobs, and work for execution.

use std::collections::VecDeque;

use bytes::Bytes;
use hedgerow_consensus::{
    Alarm, AnyEngine, Engine, Instant, MemberIndex, MemberSet, QuorumConfig, Urgency,
};
use hedgerow_machine::RequestError;
use serde::Serialize;

use super::coalescer::{Coalescer, Outgoing};
use crate::error::Fault;
use crate::interface::{ClientConnection, Output, Priority, Reply, RequestId};
use crate::ordering::peers::ClusterHealth;
use crate::protocol::{
    Envelope, EpochNumber, GroupId, LaneMessage, MemberId, Message, SyncMark, Transfer, encode_for,
};
use crate::storage::{Job, Task};
use crate::work::Work;

/// Collects what the workflows produce, until the end of the turn.
pub(crate) struct Outbox {
    group: GroupId,
    /// The epoch that messages are sent in, unless they answer a peer that is in an earlier one.
    pub(crate) epoch: EpochNumber,
    /// How far this member's log is synced.
    pub(crate) mark: SyncMark,
    coalescer: Coalescer,
    outputs: Vec<Output>,
    /// Replies leave last, since jobs and messages are what other writes wait for.
    replies: Vec<Output>,
    work: VecDeque<Work>,
    /// A member that is removed stops only once execution has answered what was delivered.
    is_removed: bool,
    wants_turn: bool,
}

impl Outbox {
    pub(crate) fn new(group: GroupId) -> Self {
        Self {
            group,
            epoch: 0,
            mark: SyncMark::default(),
            coalescer: Coalescer::new(QuorumConfig::new(0, 0), 0),
            outputs: Vec::new(),
            replies: Vec::new(),
            work: VecDeque::new(),
            is_removed: false,
            wants_turn: false,
        }
    }

    pub(crate) fn send(&mut self, to: impl Into<MemberSet>, message: &Message) {
        self.send_in(self.epoch, to.into(), message);
    }

    pub(crate) fn send_lane(&mut self, to: impl Into<MemberSet>, message: LaneMessage) {
        self.send(to, &Message::Lane(message));
    }

    /// Sends a message of `epoch`, and returns its size.
    pub(crate) fn send_in(
        &mut self,
        epoch: EpochNumber,
        to: MemberSet,
        message: &Message,
    ) -> usize {
        if to.is_empty() {
            return 0;
        }
        let bytes = encode_for(self.group, &Envelope { mark: self.mark, epoch, message });
        let message =
            Outgoing { bytes, urgency: urgency_of(message), priority: priority_of(message) };
        self.coalescer.push(to, &message);
        message.bytes.len()
    }

    pub(crate) fn send_to_client(
        &mut self,
        connection: ClientConnection,
        message: &impl Serialize,
        priority: Priority,
    ) {
        self.send_encoded_to_client(connection, encode_for(self.group, message), priority);
    }

    /// Sends a message that already starts with the [group](Self::group).
    pub(crate) fn send_encoded_to_client(
        &mut self,
        connection: ClientConnection,
        bytes: Bytes,
        priority: Priority,
    ) {
        self.replies.push(Output::SendToClient(connection, bytes, priority));
    }

    pub(crate) fn group(&self) -> GroupId {
        self.group
    }

    /// Answers a request, if anybody waits for it.
    pub(crate) fn reply(
        &mut self,
        caller: impl Into<Option<RequestId>>,
        result: Result<Reply, RequestError>,
    ) {
        if let Some(id) = caller.into() {
            self.replies.push(Output::Reply(id, result));
        }
    }

    pub(crate) fn start_job(&mut self, task: Task) {
        self.outputs.push(Output::Job(Job(task)));
    }

    pub(crate) fn tell_host(&mut self, output: Output) {
        self.outputs.push(output);
    }

    pub(crate) fn stop(&mut self, fault: Fault) {
        match fault {
            Fault::Removed => self.is_removed = true,
            fault => self.outputs.push(Output::Stop(fault)),
        }
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.is_removed
    }

    /// Queues work for execution.
    pub(crate) fn execute(&mut self, work: Work) {
        self.work.push_back(work);
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    pub(crate) fn take_work(&mut self) -> Option<Work> {
        self.work.pop_front()
    }

    /// Asks to be polled again at once, since something has become possible late in this turn.
    pub(crate) fn request_turn(&mut self) {
        self.wants_turn = true;
    }

    pub(crate) fn take_turn_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_turn)
    }

    /// Notes that a client of `peer` waits, so that no message to it is held back for a while.
    pub(crate) fn on_client_waiting_at(&mut self, peer: MemberIndex, now: Instant) {
        self.coalescer.on_client_waiting_at(peer, now);
    }

    /// Sends all that is addressed by the indexes of `old_ids`, and goes on with that many `peers`.
    pub(crate) fn renumber(&mut self, old_ids: &[MemberId], quorums: QuorumConfig, peers: usize) {
        self.coalescer.send_all(sender(&mut self.outputs, old_ids));
        self.coalescer = Coalescer::new(quorums, peers);
    }

    /// Moves the messages that may not wait among the outputs.
    pub(crate) fn send_due(
        &mut self,
        ids: &[MemberId],
        leader: Option<MemberIndex>,
        health: &ClusterHealth,
        alarm: &mut Alarm,
    ) {
        self.coalescer.send_due(leader, health, alarm, sender(&mut self.outputs, ids));
    }

    pub(crate) fn outputs(&mut self) -> impl Iterator<Item = Output> {
        let removal = (self.is_removed && !self.has_work()).then_some(Output::Stop(Fault::Removed));
        self.outputs.drain(..).chain(removal).chain(self.replies.drain(..))
    }

    /// Takes every message that has been sent, once for each of its receivers.
    #[cfg(test)]
    pub(crate) fn messages_for_test(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        self.coalescer.send_all(|_, Outgoing { bytes, .. }| {
            let (_, envelope): (GroupId, Envelope) = postcard::from_bytes(&bytes).unwrap();
            messages.push(envelope.message);
        });
        messages
    }

    /// Takes the requests that have failed, with their errors.
    #[cfg(test)]
    pub(crate) fn failures_for_test(&mut self) -> Vec<(u64, RequestError)> {
        let failure = |output| match output {
            Output::Reply(RequestId(id), Err(error)) => Some((id, error)),
            _ => None,
        };
        self.replies.drain(..).filter_map(failure).collect()
    }
}

fn sender(outputs: &mut Vec<Output>, ids: &[MemberId]) -> impl FnMut(MemberIndex, Outgoing) {
    |peer, message| outputs.push(Output::Send(ids[peer.index()], message.bytes, message.priority))
}

fn urgency_of(message: &Message) -> Urgency {
    match message {
        Message::Engine(message) => AnyEngine::urgency(message),
        Message::Lane(LaneMessage::Batches { fetched: false, .. } | LaneMessage::Stored { .. })
        | Message::ReadIndexRequest(_) => Urgency::Routine,
        _ => Urgency::Prompt,
    }
}

fn priority_of(message: &Message) -> Priority {
    match message {
        Message::Lane(LaneMessage::Batches { .. } | LaneMessage::ChainPage(_))
        | Message::Excerpts(_)
        | Message::Transfer(Transfer::Chunk(..)) => Priority::Bulk,
        _ => Priority::Urgent,
    }
}
