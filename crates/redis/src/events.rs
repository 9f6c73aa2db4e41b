//! What commands have for this member's own clients, besides their replies. None of it is replicated.
//!
//! A command may have read a damaged block, which the node finds out only after it. So commands only
//! collect their events, and the node lets them out with the replies.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::HashMap;
use hedgerow_machine::memory::{Charge, Charged, MemoryBudget};

use crate::directory::Directory;
use crate::keyspace::{ConnectionId, DbIndex};
use crate::output::SHARED_BYTES_MIN;
use crate::registration::{Registration, ServerId};
use crate::resp::{Protocol, Reply};
use crate::settings::Settings;
use crate::slow_commands::Abort;
use crate::watched_keys::WatchedKeys;

/// A subscriber that leaves this much unread is cut off, as by Redis's default.
pub(crate) const UNREAD_BYTES_MAX: usize = 32 << 20;

/// About what RESP adds to each word of a message.
const WORD_OVERHEAD_BYTES: usize = 16;

/// A longer word of a message is not copied into each of its encodings.
const COPIED_WORD_BYTES_MAX: usize = 1 << 10;

/// Something for this member's sessions. Its [registry](crate::ConnectionRegistry) takes it to them.
#[derive(Debug)]
pub struct Event(pub(crate) EventKind);

/// Registrations go by their numbers here, since all are this server's.
#[derive(Debug)]
pub(crate) enum EventKind {
    Push {
        subscribers: Vec<u64>,
        push: Push,
    },
    /// A waiter must try again, or a subscriber must be cut off.
    Interrupt(u64),
    /// The state has been replaced, so events may have been missed.
    InterruptAll,
    /// The reservation holds nothing any more, so those who wait for keys may try again.
    ReservationEnded {
        id: u64,
        abort: Option<Abort>,
    },
    /// The read-only scripts on this member's workers must end.
    KillScripts,
    /// The key has changed, at the command of this connection if of any.
    Invalidate {
        key: Vec<u8>,
        writer: Option<ConnectionId>,
    },
    /// The key has come into being, after which its database had this version.
    Created {
        db: DbIndex,
        key: Vec<u8>,
        version: u64,
    },
    /// Any key of that database may have come and gone.
    UnknownCreations(DbIndex),
    /// A transaction begins in which that subscriber subscribes or unsubscribes.
    Subscribing(u64),
    /// A transaction has left the subscriber with so many channels, patterns and shard channels.
    Subscriptions {
        number: u64,
        counts: [usize; 3],
    },
    /// A waiter has taken what it was offered, or has lost it. So the commands that wait for that may try again.
    OfferEnded,
    /// Any key may have changed.
    InvalidateAll,
    /// These hold from now on.
    Settings(Box<Settings>),
    /// Likewise.
    Directory(Arc<Directory>),
}

/// A word of a published message. Its clones share the bytes, and count once against the memory budget.
#[derive(Clone, Debug)]
pub(crate) struct Word(Arc<SharedWord>);

/// What the clones of a word share.
#[derive(Debug)]
struct SharedWord {
    bytes: Box<[u8]>,
    charge: OnceLock<Charge>,
}

impl From<&[u8]> for Word {
    fn from(bytes: &[u8]) -> Self {
        Self(Arc::new(SharedWord { bytes: bytes.into(), charge: OnceLock::new() }))
    }
}

impl AsRef<[u8]> for Word {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Word {
    fn to_piece(&self, memory: &MemoryBudget) -> Bytes {
        self.0.charge.get_or_init(|| Charge::common(memory).of(self.0.bytes.len()));
        Bytes::from_owner(self.clone())
    }
}

/// Bytes for many clients, which count once against `memory`.
pub(crate) fn shared_piece(bytes: Vec<u8>, memory: &MemoryBudget) -> Bytes {
    match bytes.len() {
        ..SHARED_BYTES_MIN => bytes.into(),
        _ => Bytes::from_owner(Charged::new(bytes, Charge::common(memory))),
    }
}

/// What a subscriber is sent.
#[derive(Debug)]
pub(crate) enum Push {
    /// A published message, as its words.
    Message(Vec<Word>),
    /// The reply to a command that subscribes or unsubscribes, with the count of subscriptions after it.
    Confirmation { command: &'static str, topic: Option<Vec<u8>>, count: usize },
}

/// `count` is that of the subscriptions after the `command`.
pub(crate) fn confirm_subscription(
    command: &str,
    topic: Option<&[u8]>,
    count: usize,
    reply: &mut Reply,
) {
    reply.push(3);
    reply.bulk(command);
    reply.bulk_or_null(topic);
    reply.count(count);
}

impl Push {
    /// The pieces that all subscribers who speak `protocol` share. They count against `memory`.
    pub(crate) fn encode(&self, protocol: Protocol, memory: &MemoryBudget) -> Vec<Bytes> {
        let (mut pieces, mut reply) = (Vec::new(), Reply::new(protocol, true));
        match self {
            Self::Message(words) => {
                reply.push(words.len());
                for word in words {
                    if word.as_ref().len() > COPIED_WORD_BYTES_MAX {
                        pieces.extend([
                            shared_piece(reply.split_at_bulk(word.as_ref()), memory),
                            word.to_piece(memory),
                        ]);
                    } else {
                        reply.bulk(word);
                    }
                }
            }
            Self::Confirmation { command, topic, count } => {
                confirm_subscription(command, topic.as_deref(), *count, &mut reply)
            }
        }
        pieces.push(shared_piece(reply.into_bytes(), memory));
        pieces
    }
}

/// The events that have not been let out yet.
#[derive(Default)]
pub(crate) struct Events {
    /// The server whose clients they are for. Without one, nothing is collected.
    pub(crate) server_id: Option<ServerId>,
    /// Whether any of its clients caches keys.
    pub(crate) has_trackers: Arc<AtomicBool>,
    /// The keys that they watch.
    pub(crate) watched: Arc<WatchedKeys>,
    /// The connection whose command is running.
    pub(crate) writer: Option<ConnectionId>,
    collected: Vec<Event>,
    /// How much each subscriber has among them.
    bytes_by_subscriber: HashMap<u64, usize>,
}

impl Events {
    /// Collects what `make` makes of `words`, if any of the subscribers is here. One that would get more than
    /// it may leave unread is cut off instead, which bounds the memory.
    pub(crate) fn push<'a>(
        &mut self,
        subscribers: impl IntoIterator<Item = Registration>,
        words: impl IntoIterator<Item = &'a [u8]>,
        make: impl FnOnce() -> Push,
    ) {
        let bytes: usize = words.into_iter().map(|word| word.len() + WORD_OVERHEAD_BYTES).sum();
        let mut recipients = Vec::new();
        for subscriber in subscribers.into_iter().filter(|it| Some(it.server_id) == self.server_id)
        {
            let total = self.bytes_by_subscriber.entry(subscriber.number).or_default();
            if *total <= UNREAD_BYTES_MAX {
                *total += bytes;
                match *total <= UNREAD_BYTES_MAX {
                    true => recipients.push(subscriber.number),
                    false => self.collected.push(Event(EventKind::Interrupt(subscriber.number))),
                }
            }
        }
        if !recipients.is_empty() {
            self.collected.push(Event(EventKind::Push { subscribers: recipients, push: make() }));
        }
    }

    pub(crate) fn interrupt(&mut self, registration: Registration) {
        if Some(registration.server_id) == self.server_id {
            self.collected.push(Event(EventKind::Interrupt(registration.number)));
        }
    }

    pub(crate) fn begin_subscribing(&mut self, registration: Registration) {
        if Some(registration.server_id) == self.server_id {
            self.announce(EventKind::Subscribing(registration.number));
        }
    }

    pub(crate) fn count_subscriptions(&mut self, registration: Registration, counts: [usize; 3]) {
        if Some(registration.server_id) == self.server_id {
            self.announce(EventKind::Subscriptions { number: registration.number, counts });
        }
    }

    /// Those of this server.
    pub(crate) fn own_registrations(&self) -> Option<RangeInclusive<Registration>> {
        self.server_id.map(Registration::all_of)
    }

    /// A client turns tracking on before it sends the read, so every change that follows the read sees this.
    #[inline]
    pub(crate) fn is_tracked(&self) -> bool {
        self.has_trackers.load(Acquire)
    }

    pub(crate) fn invalidate(&mut self, key: Vec<u8>) {
        self.announce(EventKind::Invalidate { key, writer: self.writer });
    }

    pub(crate) fn interrupt_all(&mut self) {
        self.collected.push(Event(EventKind::InterruptAll));
    }

    /// Collects an event that is for every server.
    pub(crate) fn announce(&mut self, kind: EventKind) {
        if self.server_id.is_some() {
            self.collected.push(Event(kind));
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.collected.len()
    }

    /// Drops the messages but among the first `kept` events. A subscriber that they have cut off stays so.
    pub(crate) fn withdraw_messages_after(&mut self, kept: usize) {
        self.collected
            .extract_if(kept.., |it| matches!(it.0, EventKind::Push { .. }))
            .for_each(drop);
    }

    pub(crate) fn take(&mut self) -> Vec<Event> {
        self.bytes_by_subscriber.clear();
        std::mem::take(&mut self.collected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_cuts_its_subscriber_off_once_and_another_servers_costs_nothing() {
        let mut events = Events { server_id: Some(1), ..Events::default() };
        let subscribers = [1, 2].map(|server_id| Registration { server_id, number: 7 });
        let message = vec![0; UNREAD_BYTES_MAX / 3];
        for _ in 0..10 {
            events.push(subscribers, [&message[..]], || Push::Message(Vec::new()));
        }
        let kinds = Vec::from_iter(events.take().into_iter().map(|event| event.0));
        assert!(
            matches!(&kinds[..], [EventKind::Push { subscribers, .. }, EventKind::Push { .. }, EventKind::Interrupt(7)] if subscribers == &[7]),
            "{kinds:?}"
        );
    }
}
