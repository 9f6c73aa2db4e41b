//! A member's side of the replies that workers build for clients. None of it is replicated.
//!
//! Every member builds each such reply, since no one member's is believed. It keeps the signed receipt until the
//! client's hellos no longer ask for it, and gives up the work if they stop.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_machine::{SlowHandle, SlowReply};

use super::routes::time_to_pass;
use crate::interface::{ClientConnection, Output, Priority};
use crate::ordering::services::Outbox;
use crate::protocol::{ClientId, Hello, SessionId, SlowId, SlowKey};
use crate::storage::{ReceiptWriter, Recipient, ReplyTask, Task};
use crate::work::UnbuiltReply;

/// A member builds no further reply for a client key while it holds this many.
const HELD_MAX: usize = 4096;

/// A client says hello several times a second, so after this long it has gone.
const SILENCE_MAX: Duration = Duration::from_secs(5);

/// A receipt that is still asked for is sent again after this long, and the time to pass it. Each time
/// doubles the pause.
const RESEND_AFTER: Duration = Duration::from_secs(1);

const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// A receipt that has been sent.
struct Sent {
    message: Bytes,
    at: Instant,
    pause: Duration,
}

/// How far a reply has come.
enum Stage {
    Building {
        deadline: Instant,
    },
    /// Its work has been cancelled, and still waits for a worker or runs there. Its reply would blame the time limit.
    Abandoned,
    Sent(Sent),
}

/// One reply that takes this member's memory. Its work is cancelled when this is dropped.
struct Held {
    stage: Stage,
    handle: SlowHandle,
    connection: ClientConnection,
    wanted_at: Instant,
}

impl Held {
    /// Returns whether it must stay until its worker is done with it.
    fn abandon(&mut self) -> bool {
        self.handle.cancellation.cancel();
        !matches!(std::mem::replace(&mut self.stage, Stage::Abandoned), Stage::Sent(_))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.handle.cancellation.cancel();
    }
}

/// The slow replies that this member builds or keeps.
#[derive(Default)]
pub(super) struct SlowReplies {
    held: BTreeMap<SlowKey, Held>,
    review_at: Instant,
}

fn keys_of(client: ClientId, sessions: RangeInclusive<SessionId>) -> RangeInclusive<SlowKey> {
    let key =
        |session, sequence, index| SlowKey { client, session, id: SlowId { sequence, index } };
    key(*sessions.start(), 0, 0)..=key(*sessions.end(), u64::MAX, u32::MAX)
}

impl SlowReplies {
    /// How many more replies may be begun for that client key. Work that has had to give way keeps its memory until
    /// a worker comes to it, so none may until then.
    pub(super) fn room_for(&self, client: ClientId) -> usize {
        let held = || self.held.range(keys_of(client, 0..=SessionId::MAX));
        let is_over_budget = held().any(|(_, it)| it.handle.memory.is_cut_off());
        if is_over_budget { 0 } else { HELD_MAX.saturating_sub(held().count()) }
    }

    /// Has a worker build the reply, for the client on `connection`.
    pub(super) fn begin(
        &mut self,
        writer: ReceiptWriter,
        UnbuiltReply { reply, .. }: UnbuiltReply,
        connection: ClientConnection,
        now: Instant,
        outbox: &mut Outbox,
    ) {
        let (key, handle) = (writer.key, reply.handle().clone());
        let stage = Stage::Building { deadline: now + SlowReply::TIME_LIMIT };
        self.held.insert(key, Held { stage, handle: handle.clone(), connection, wanted_at: now });
        if reply.is_refusal() {
            return self.on_built(key, writer.build_and_sign(reply), now, outbox);
        }
        outbox.tell_host(Output::SlowReceipt(handle));
        let recipient = Recipient::Client(writer.into());
        outbox.start_job(Task::Reply(ReplyTask { recipient, reply }.into()));
    }

    /// Sends a receipt that is still wanted.
    pub(super) fn on_built(
        &mut self,
        key: SlowKey,
        message: Option<Bytes>,
        now: Instant,
        outbox: &mut Outbox,
    ) {
        let held = self.held.get_mut(&key).filter(|it| matches!(it.stage, Stage::Building { .. }));
        let (held, message) = match (held, message) {
            (Some(held), Some(message)) => (held, message),
            (_, unwanted) => {
                self.held.remove(&key);
                return outbox.start_job(Task::Release(Box::new(unwanted)));
            }
        };
        // That is how the host hears that the work is over.
        held.handle.cancellation.cancel();
        outbox.send_encoded_to_client(held.connection, message.clone(), Priority::Bulk);
        let pause = RESEND_AFTER + time_to_pass(message.len());
        held.stage = Stage::Sent(Sent { message, at: now, pause });
    }

    /// Follows what a session wants, and returns which of its replies this member then builds or keeps.
    pub(super) fn on_hello(
        &mut self,
        client: ClientId,
        hello: &Hello,
        connection: ClientConnection,
        now: Instant,
        outbox: &mut Outbox,
    ) -> Vec<SlowId> {
        let keys = keys_of(client, hello.session..=hello.session);
        let awaited = BTreeSet::from_iter(hello.awaits.iter().take(HELD_MAX));
        let is_wanted = |id: &SlowId| id.sequence >= hello.first_unanswered || awaited.contains(id);
        self.held
            .extract_if(keys.clone(), |key, held| !is_wanted(&key.id) && !held.abandon())
            .for_each(drop);
        let mut ids = Vec::new();
        for (key, held) in self.held.range_mut(keys) {
            let has_reconnected = std::mem::replace(&mut held.connection, connection) != connection;
            held.wanted_at = now;
            match &mut held.stage {
                Stage::Abandoned => continue,
                Stage::Sent(sent) if has_reconnected || now >= sent.at + sent.pause => {
                    outbox.send_encoded_to_client(connection, sent.message.clone(), Priority::Bulk);
                    sent.at = now;
                    sent.pause = sent.pause.saturating_mul(2).min(SlowReply::TIME_LIMIT);
                }
                Stage::Sent(_) | Stage::Building { .. } => {}
            }
            ids.push(key.id);
        }
        ids
    }

    /// Gives up the replies of silent clients, and those that must give way in the memory budget. Work whose time is
    /// up is stopped, and still gets its receipt.
    pub(super) fn review(&mut self, now: Instant) {
        if self.held.is_empty() || now < self.review_at {
            return;
        }
        self.review_at = now + REVIEW_INTERVAL;
        self.held.retain(|_, held| {
            if matches!(held.stage, Stage::Building { deadline } if now >= deadline) {
                held.handle.cancellation.cancel();
            }
            let is_kept = now < held.wanted_at + SILENCE_MAX && !held.handle.memory.is_cut_off();
            is_kept || held.abandon()
        });
    }
}
