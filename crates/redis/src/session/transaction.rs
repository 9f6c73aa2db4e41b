//! What a session keeps of MULTI and WATCH. A transaction goes to the keyspace as one item, so it runs whole or not
//! at all, and it carries its watches with it, so the keyspace remembers no connection.

use std::collections::BTreeMap;

use super::Verdict;
use crate::error::Outcome;
use crate::item;
use crate::keyspace::{DATABASES, DbIndex, Watch};
use crate::program::{Attempt, Caller, ItemLimit};
use crate::registry::ConnectionRegistry;
use crate::watched_keys::WatchGuard;

fn check_size(bytes: usize, limit: ItemLimit) -> Outcome {
    let refusal =
        || format!("ERR the transaction and its watched keys are larger than {}", limit.for_log());
    limit.logs(bytes).then_some(()).ok_or_else(|| refusal().into())
}

/// What a watch takes in memory beyond its key.
const WATCH_BYTES: usize = 96;

/// What a watch or a queued command may add to the transaction beyond its own bytes.
const FRAMING_BYTES: usize = 24;

/// The commands since MULTI.
#[derive(Debug, Default)]
pub(super) struct Queue {
    pub(super) items: Vec<u8>,
    pub(super) count: usize,
    pub(super) writes: bool,
    pub(super) has_session_commands: bool,
    /// On its logins, in order.
    pub(super) verdicts: Vec<Verdict>,
    /// The database that its latest SELECT has chosen.
    pub(super) db: Option<DbIndex>,
    /// A command was refused, so EXEC will be too.
    pub(super) spoiled: bool,
}

impl Queue {
    pub(super) fn push(&mut self, item: &[u8], watches: &Watches, limit: ItemLimit) -> Outcome {
        check_size(self.items.len() + item.len() + watches.bytes, limit)?;
        if !self.spoiled {
            self.items.extend_from_slice(item);
        }
        self.count += 1;
        Ok(())
    }
}

/// The keys that a connection watches.
#[derive(Debug, Default)]
pub(super) struct Watches {
    /// A key's first watch stands until EXEC.
    keys: BTreeMap<(DbIndex, Vec<u8>), Watch>,
    bytes: usize,
    /// A proxy has none.
    guard: Option<WatchGuard>,
    /// A WATCH failed, so nobody knows whether its keys have changed.
    pub(super) broken: bool,
}

impl Watches {
    pub(super) fn check_room(&mut self, keys: &[&[u8]], limit: ItemLimit) -> Outcome {
        let added: usize = keys.iter().map(|key| key.len() + FRAMING_BYTES).sum();
        check_size(self.bytes + added, limit).inspect_err(|_| self.broken = true)
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    /// The memory that they take.
    pub(super) fn held_bytes(&self) -> usize {
        let followed = self.guard.as_ref().map_or(0, |it| it.key_bytes() + it.len() * WATCH_BYTES);
        self.bytes + self.keys.len() * WATCH_BYTES + followed
    }

    /// Has the member follow keys that are about to be watched.
    pub(super) fn follow(&mut self, registry: &ConnectionRegistry, db: DbIndex, keys: &[&[u8]]) {
        if registry.has_keyspace() {
            self.guard
                .get_or_insert_with(|| WatchGuard::new(registry.watched.clone()))
                .add(db, keys);
        }
    }

    /// Whether the keyspace may be in doubt about any.
    pub(super) fn has_absent_keys(&self) -> bool {
        self.keys.values().any(|watch| !watch.existed)
    }

    /// Moves the watches on absent keys on to these `versions`. Returns false unless they are known to hold until there.
    fn settle_doubts(&mut self, versions: &[u64; DATABASES]) -> bool {
        self.keys.iter_mut().filter(|(_, watch)| !watch.existed).all(|((db, key), watch)| {
            let holds = self.guard.as_ref().is_some_and(|it| it.has_stayed_absent(key, *watch));
            watch.version = versions[usize::from(*db)];
            holds
        })
    }

    /// Takes the keyspace's reply to the WATCH `item`.
    pub(super) fn add(&mut self, item: &[u8], watches: Vec<Watch>) {
        let keys = item::split(item).flatten().skip(1);
        for (key, watch) in keys.zip(watches) {
            self.keys.entry((watch.db, key.to_vec())).or_insert_with(|| {
                self.bytes += key.len() + FRAMING_BYTES;
                watch
            });
        }
    }

    /// The item that runs `items` if every watch holds.
    pub(super) fn guard(&self, items: &[u8], last_word: Option<&[u8]>) -> Vec<u8> {
        let mut watches = Vec::new();
        self.keys
            .iter()
            .for_each(|((_, key), watch)| item::push(&mut watches, &[key, &watch.encode()]));
        match last_word {
            Some(word) => item::encode(&[b"EXEC", &watches[..], items, word]),
            None => item::encode(&[b"EXEC", &watches[..], items]),
        }
    }
}

/// A transaction is given up after this many doubts. Each takes a removal of a similar key within one round trip.
const DOUBTS_MAX: usize = 256;

/// A transaction whose session waits for its reply.
#[derive(Debug)]
pub(super) struct SentTransaction {
    pub(super) caller: Caller,
    pub(super) items: Vec<u8>,
    pub(super) watches: Watches,
    pub(super) writes: bool,
    /// It has one if it subscribes or unsubscribes.
    pub(super) attempt: Option<Attempt>,
    pub(super) logs_in: bool,
    pub(super) doubts: usize,
}

impl SentTransaction {
    pub(super) fn item(&self) -> Vec<u8> {
        let last_word = self.attempt.map(Attempt::encode).or(self.logs_in.then(Vec::new));
        self.watches.guard(&self.items, last_word.as_deref())
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.items.len() + self.watches.held_bytes()
    }

    /// Returns whether it should be sent again, after a doubt at these `versions`.
    pub(super) fn overcome_doubt(&mut self, versions: &[u64; DATABASES]) -> bool {
        self.doubts += 1;
        self.doubts < DOUBTS_MAX && self.watches.settle_doubts(versions)
    }
}
