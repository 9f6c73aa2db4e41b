//! Which of a member's clients may have cached which keys.
//!
//! A session lists a key before it sends the read, and passes an invalidation on only after the replies to all that it
//! had sent by then. So a change that comes between the two may end a copy that was good, but none is ever missed.
//! The key stays listed then, since with REDIRECT the message can come before that reply.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use hedgerow_machine::memory::MemoryBudget;

use super::{Activity, Mailbox};
use crate::events::shared_piece;
use crate::keyspace::ConnectionId;
use crate::permissions::INVALIDATION_CHANNEL;
use crate::resp::{Protocol, Reply};

/// What the table takes for a key beyond its bytes, and for each client that has read it.
const KEY_OVERHEAD_BYTES: usize = 192;
const READER_BYTES: usize = 16;

/// A longer key is invalidated as soon as it is read, since listing it would push too many others out.
const LISTED_KEY_BYTES_MAX: usize = 64 << 10;

/// A connection that caches.
#[derive(Debug)]
pub(crate) struct Tracker {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) connection: ConnectionId,
    /// The id of the connection that gets its invalidations, if that is another.
    pub(crate) redirect: Option<u64>,
    /// Whether it is not told of its own writes.
    pub(crate) ignores_own: bool,
    /// If there are any, it is told of all the keys that start with one. None starts with another.
    pub(crate) prefixes: BTreeSet<Vec<u8>>,
}

/// All of a member's connections, by their ids.
type Connections = BTreeMap<u64, Arc<Mailbox>>;

/// The one of `prefixes` that `key` starts with.
pub(crate) fn prefix_of<'a>(key: &[u8], prefixes: &'a BTreeSet<Vec<u8>>) -> Option<&'a Vec<u8>> {
    let below = prefixes.range::<[u8], _>((Bound::Unbounded, Bound::Included(key))).next_back();
    below.filter(|prefix| key.starts_with(prefix))
}

/// The message that a key has changed, which is encoded once for each protocol.
struct Invalidation<'a> {
    /// Without a key, all that a client has cached is out of date.
    key: Option<&'a [u8]>,
    encodings: [Option<Bytes>; 2],
}

impl<'a> Invalidation<'a> {
    fn of(key: Option<&'a [u8]>) -> Self {
        Self { key, encodings: Default::default() }
    }

    fn encoded(&mut self, protocol: Protocol, memory: &MemoryBudget) -> Bytes {
        let (encoding, heading): (_, &[&[u8]]) = match protocol {
            Protocol::Resp2 => (&mut self.encodings[0], &[b"message", INVALIDATION_CHANNEL]),
            Protocol::Resp3 => (&mut self.encodings[1], &[b"invalidate"]),
        };
        let encode = || {
            let mut message = Reply::new(protocol, true);
            message.push(heading.len() + 1);
            heading.iter().for_each(|word| message.bulk(word));
            match self.key {
                Some(key) => message.bulks(&[key]),
                None => message.null(),
            }
            shared_piece(message.into_bytes(), memory)
        };
        encoding.get_or_insert_with(encode).clone()
    }
}

impl Tracker {
    fn tell(&self, invalidation: &mut Invalidation<'_>, connections: &Connections) {
        let recipient = match self.redirect {
            Some(id) => {
                // Either may have logged in as another since.
                let user = self.mailbox.profile().user_id;
                connections.get(&id).filter(|it| it.profile().user_id == user)
            }
            None => Some(&self.mailbox),
        };
        let Some(recipient) = recipient else { return self.tell_of_broken_redirect() };
        let (protocol, is_listening) = {
            let profile = recipient.profile();
            (profile.choices.protocol, profile.is_on(Activity::Listening))
        };
        // In RESP2 only a subscriber can tell a message from a reply.
        if protocol == Protocol::Resp3 || (is_listening && self.redirect.is_some()) {
            recipient.send_after_replies(invalidation.encoded(protocol, &recipient.memory));
        }
    }

    fn tell_of_broken_redirect(&self) {
        let mut profile = self.mailbox.profile();
        profile.tracking.iter_mut().for_each(|it| it.is_redirect_broken = true);
        let protocol = profile.choices.protocol;
        drop(profile);
        if protocol == Protocol::Resp3 {
            let mut message = Reply::new(protocol, true);
            message.push(2);
            message.bulk("tracking-redir-broken");
            message.count(self.redirect.unwrap_or(0) as usize);
            self.mailbox.send_after_replies(message.into_bytes().into());
        }
    }
}

/// The trackers, and the keys that they have read.
#[derive(Debug, Default)]
pub(super) struct Tracking {
    /// By the ids of their connections.
    trackers: BTreeMap<u64, Tracker>,
    /// Those of them that have prefixes.
    broadcast: BTreeSet<u64>,
    /// A tracker that has gone stays here until the key changes, or until none is left.
    readers: BTreeMap<Vec<u8>, BTreeSet<u64>>,
    reader_count: usize,
    key_bytes: usize,
}

/// What INFO shows of tracking.
pub(crate) struct TrackingFigures {
    pub(crate) keys: usize,
    pub(crate) readers: usize,
    pub(crate) prefixes: usize,
}

impl Tracking {
    pub(super) fn is_on(&self) -> bool {
        !self.trackers.is_empty()
    }

    pub(super) fn figures(&self) -> TrackingFigures {
        let prefixes = self.trackers.values().map(|it| it.prefixes.len()).sum();
        TrackingFigures { keys: self.readers.len(), readers: self.reader_count, prefixes }
    }

    /// Starts, changes or ends the tracking of one connection. Returns what is of no more use, to be freed outside the lock.
    pub(super) fn set(&mut self, id: u64, tracker: Option<Tracker>) -> Self {
        self.broadcast.remove(&id);
        self.trackers.remove(&id);
        if let Some(tracker) = tracker {
            self.broadcast.extend((!tracker.prefixes.is_empty()).then_some(id));
            self.trackers.insert(id, tracker);
        }
        if self.is_on() { Self::default() } else { std::mem::take(self) }
    }

    pub(super) fn note_read(&mut self, id: u64, key: &[u8], connections: &Connections) {
        // On another connection the message would be sure to come before the reply.
        if key.len() > LISTED_KEY_BYTES_MAX
            && let Some(tracker) = self.trackers.get(&id).filter(|it| it.redirect.is_none())
        {
            return tracker.tell(&mut Invalidation::of(Some(key)), connections);
        }
        if !self.readers.contains_key(key) {
            self.key_bytes += key.len() + KEY_OVERHEAD_BYTES;
        }
        self.reader_count += usize::from(self.readers.entry(key.to_vec()).or_default().insert(id));
    }

    /// Makes clients drop keys until the table is within these limits.
    pub(super) fn trim(&mut self, keys_max: usize, bytes_max: usize, connections: &Connections) {
        // After a limit has been lowered, each read does only a part of the work.
        const TRIMMED_MAX: usize = 4096;
        let mut trimmed = 0;
        while (self.key_bytes + self.reader_count * READER_BYTES > bytes_max
            || (self.readers.len() > keys_max && trimmed < TRIMMED_MAX))
            && let Some(key) = self.readers.keys().next().cloned()
        {
            let mut invalidation = Invalidation::of(Some(&key));
            for id in self.take_readers(&key) {
                self.trackers[&id].tell(&mut invalidation, connections);
            }
            trimmed += 1;
        }
    }

    /// Takes the key off the table. Returns those of its readers that still track their reads.
    fn take_readers(&mut self, key: &[u8]) -> BTreeSet<u64> {
        let Some(mut readers) = self.readers.remove(key) else { return BTreeSet::new() };
        self.key_bytes -= key.len() + KEY_OVERHEAD_BYTES;
        self.reader_count -= readers.len();
        readers.retain(|id| self.trackers.get(id).is_some_and(|it| it.prefixes.is_empty()));
        readers
    }

    pub(super) fn invalidate(
        &mut self,
        key: &[u8],
        writer: Option<ConnectionId>,
        connections: &Connections,
    ) {
        let mut invalidation = Invalidation::of(Some(key));
        let mut tell = |tracker: &Tracker| {
            if !(tracker.ignores_own && Some(tracker.connection) == writer) {
                tracker.tell(&mut invalidation, connections);
            }
        };
        for id in self.take_readers(key) {
            let tracker = &self.trackers[&id];
            tell(tracker);
            // It may have listed the key for a read that comes after this change.
            if tracker.mailbox.mail().awaits_tracked_read {
                self.note_read(id, key, connections);
            }
        }
        let broadcast = self.broadcast.iter().map(|id| &self.trackers[id]);
        broadcast.filter(|it| prefix_of(key, &it.prefixes).is_some()).for_each(tell);
    }

    /// The keys stay listed, since freeing a million of them would hold up the member's votes.
    pub(super) fn invalidate_all(&self, connections: &Connections) {
        let mut invalidation = Invalidation::of(None);
        self.trackers.values().for_each(|tracker| tracker.tell(&mut invalidation, connections));
    }
}
