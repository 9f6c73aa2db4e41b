//! A member's side of the replies that workers build for clients. None of it is replicated.
//!
//! Every member builds each such reply, since no one member's is believed. It keeps the signed receipt until the
//! client's hellos no longer ask for it, and gives up the work if they stop.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_machine::{Cancellation, SlowReply};

use crate::interface::{ClientConnection, Output, Priority};
use crate::ordering::services::Outbox;
use crate::protocol::{ClientId, Hello, SessionId, SlowId, SlowKey};
use crate::storage::{ReceiptOrder, Recipient, ReplyTask, Task};
use crate::work::UnbuiltReply;

/// A member builds no further reply while it holds this many.
const HELD_MAX: usize = 4096;

/// A client says hello several times a second, so after this long it has gone.
const SILENCE_MAX: Duration = Duration::from_secs(5);

/// A receipt that is still asked for is sent again after this long, and the time to pass it at this rate. Each time
/// doubles the pause.
const RESEND_AFTER: Duration = Duration::from_secs(1);
const RESEND_BYTES_PER_SECOND: f64 = 8e6;

const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// Work that is cancelled when this is dropped.
struct Work {
    cancellation: Cancellation,
    deadline: Instant,
}

impl Drop for Work {
    fn drop(&mut self) {
        self.cancellation.cancel();
    }
}

/// A receipt that has been sent.
struct Sent {
    message: Bytes,
    at: Instant,
    pause: Duration,
}

/// How far a reply has come.
enum Stage {
    Building(Work),
    Sent(Sent),
}

/// One reply that a client is thought to want.
struct Held {
    stage: Stage,
    connection: ClientConnection,
    wanted_at: Instant,
}

/// The slow replies that this member builds or keeps.
#[derive(Default)]
pub(super) struct SlowReplies {
    held: BTreeMap<SlowKey, Held>,
    review_at: Instant,
}

fn keys_of(client: ClientId, session: SessionId) -> RangeInclusive<SlowKey> {
    let key = |sequence, index| SlowKey { client, session, id: SlowId { sequence, index } };
    key(0, 0)..=key(u64::MAX, u32::MAX)
}

impl SlowReplies {
    /// Has a worker build the reply, for the client on `connection`.
    pub(super) fn begin(
        &mut self,
        order: ReceiptOrder,
        UnbuiltReply { reply, checkpoint, .. }: UnbuiltReply,
        connection: ClientConnection,
        now: Instant,
        outbox: &mut Outbox,
    ) {
        if self.held.len() >= HELD_MAX {
            return;
        }
        let (key, handle) = (order.key, reply.handle().clone());
        let work = Work {
            cancellation: handle.cancellation.clone(),
            deadline: now + SlowReply::TIME_LIMIT,
        };
        self.held.insert(key, Held { stage: Stage::Building(work), connection, wanted_at: now });
        if reply.is_refusal() {
            return self.on_built(key, order.fill(reply.build_vouched()), now, outbox);
        }
        outbox.tell_host(Output::SlowReceipt(handle));
        let recipient = Recipient::Client(order.into());
        outbox.start_job(Task::Reply(ReplyTask { recipient, reply, checkpoint }.into()));
    }

    /// Sends a receipt, unless its work was given up. Its reply would then blame the time limit.
    pub(super) fn on_built(
        &mut self,
        key: SlowKey,
        message: Bytes,
        now: Instant,
        outbox: &mut Outbox,
    ) {
        let Some(held) = self.held.get_mut(&key) else {
            return outbox.start_job(Task::Release(Box::new(message)));
        };
        outbox.send_encoded_to_client(held.connection, message.clone(), Priority::Bulk);
        let passing = Duration::from_secs_f64(message.len() as f64 / RESEND_BYTES_PER_SECOND);
        held.stage = Stage::Sent(Sent { message, at: now, pause: RESEND_AFTER + passing });
    }

    /// Follows what a session wants, and returns which of its replies this member then holds.
    pub(super) fn on_hello(
        &mut self,
        client: ClientId,
        hello: &Hello,
        connection: ClientConnection,
        now: Instant,
        outbox: &mut Outbox,
    ) -> Vec<SlowId> {
        let keys = keys_of(client, hello.session);
        let awaited = BTreeSet::from_iter(hello.awaits.iter().take(HELD_MAX));
        let is_wanted = |id: &SlowId| id.sequence >= hello.first_unanswered || awaited.contains(id);
        self.held.extract_if(keys.clone(), |key, _| !is_wanted(&key.id)).for_each(drop);
        let mut holds = Vec::new();
        for (key, held) in self.held.range_mut(keys) {
            let has_reconnected = std::mem::replace(&mut held.connection, connection) != connection;
            held.wanted_at = now;
            if let Stage::Sent(sent) = &mut held.stage
                && (has_reconnected || now >= sent.at + sent.pause)
            {
                outbox.send_encoded_to_client(connection, sent.message.clone(), Priority::Bulk);
                sent.at = now;
                sent.pause *= 2;
            }
            holds.push(key.id);
        }
        holds
    }

    /// Gives up the replies of silent clients, and stops work whose time is up. That still gets its receipt.
    pub(super) fn review(&mut self, now: Instant) {
        if self.held.is_empty() || now < self.review_at {
            return;
        }
        self.review_at = now + REVIEW_INTERVAL;
        self.held.retain(|_, held| now < held.wanted_at + SILENCE_MAX);
        for held in self.held.values() {
            if let Stage::Building(work) = &held.stage
                && now >= work.deadline
            {
                work.cancellation.cancel();
            }
        }
    }
}
