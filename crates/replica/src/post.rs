//! What leaves a replica at its next poll.

use bytes::Bytes;
use hedgerow_consensus::{MemberSet, Urgency};
use serde::Serialize;

use crate::rollback::SyncMark;
use crate::roster::EpochNumber;
use crate::trust::Outcome;
use crate::wire::{Body, Envelope, Message, Transfer, encode};
use crate::{Priority, RequestError, RequestId};

const REPLY_BYTES_PER_POLL: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Letter {
    pub(crate) to: MemberSet,
    pub(crate) bytes: Bytes,
    pub(crate) urgency: Urgency,
    pub(crate) priority: Priority,
}

/// Messages and replies that are free to leave.
#[derive(Debug, Default)]
pub(crate) struct Post {
    pub(crate) epoch: EpochNumber,
    pub(crate) mark: SyncMark,
    pub(crate) messages: Vec<Letter>,
    pub(crate) replies: Vec<(RequestId, Result<Vec<u8>, RequestError>)>,
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) reply_bytes: usize,
}

impl Post {
    pub(crate) fn send(&mut self, to: impl Into<MemberSet>, message: Message) {
        self.send_in(self.epoch, to, message);
    }

    pub(crate) fn send_in(
        &mut self,
        epoch: EpochNumber,
        to: impl Into<MemberSet>,
        message: Message,
    ) {
        let urgency = match message {
            Message::Batches { fetched: false, .. } | Message::Stored { .. } => Urgency::Routine,
            _ => Urgency::Prompt,
        };
        let priority = match message {
            Message::Batches { .. }
            | Message::Links(_)
            | Message::Transfer(Transfer::Chunk(..)) => Priority::Bulk,
            _ => Priority::Urgent,
        };
        self.push(
            to.into(),
            &Envelope { mark: self.mark, epoch, body: Body::<()>::Replica(message) },
            urgency,
            priority,
        );
    }

    pub(crate) fn send_for_engine(
        &mut self,
        to: MemberSet,
        message: impl Serialize,
        urgency: Urgency,
    ) {
        self.push(
            to,
            &Envelope { mark: self.mark, epoch: self.epoch, body: Body::Engine(message) },
            urgency,
            Priority::Urgent,
        );
    }

    fn push(
        &mut self,
        to: MemberSet,
        envelope: &impl Serialize,
        urgency: Urgency,
        priority: Priority,
    ) {
        if !to.is_empty() {
            self.messages.push(Letter { to, bytes: encode(envelope).into(), urgency, priority });
        }
    }

    pub(crate) fn reply(&mut self, id: RequestId, result: Result<Vec<u8>, RequestError>) {
        if id != RequestId::OWN {
            self.reply_bytes += result.as_ref().map_or(0, Vec::len);
            self.replies.push((id, result));
        }
    }

    /// Whether to build no more replies until the driver has passed these on. Small requests can
    /// ask for large replies, and their clients may be about to be cut off.
    pub(crate) fn is_laden(&self) -> bool {
        self.reply_bytes >= REPLY_BYTES_PER_POLL
    }
}
