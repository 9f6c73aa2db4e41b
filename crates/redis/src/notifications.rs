//! Taking the databases' notices to this member's subscribers, and to its clients that cache.
//!
//! Every member makes the same notices in the order of the log, and tells only its own clients. So a subscriber hears
//! of each change once, whichever member it was sent to.

use std::ops::Bound;

use crate::budget::{Budget, cost};
use crate::commands::send_message;
use crate::events::EventKind;
use crate::glob;
use crate::keyspace::registrations::Scope;
use crate::keyspace::{Class, DATABASES, DbIndex, Keyspace, Notice};

/// Only a pattern that starts with one of these can match a notification's channel.
const FIRST_BYTES: &[u8] = b"*?[\\_";

/// Matching one channel is free for this many steps, and this many more for each of its first bytes. That is about ten usual patterns.
const FREE_STEPS: usize = 512;
const FREE_STEPS_PER_BYTE: usize = 8;
const FREE_BYTES_MAX: usize = 1024;

/// What all other matching may take in one batch. A write never fails for it. Those whose patterns have not been
/// tried are cut off instead, as is any subscriber that may have missed a message.
const STEPS_PER_BATCH: usize = 10_000_000;

/// The swaps of one batch look for so many watched keys. Beyond that, a watch on an absent key fails.
const WATCH_LOOKUPS_PER_BATCH: usize = 8192;

/// The matching of patterns and of watched keys that is left to the current batch.
pub(crate) struct Matching {
    budget: Budget,
    watch_lookups: Budget,
    has_cut_off: bool,
}

impl Default for Matching {
    fn default() -> Self {
        let [budget, watch_lookups] = [STEPS_PER_BATCH, WATCH_LOOKUPS_PER_BATCH * cost::LOOKUP]
            .map(|steps| Budget::allowance(steps, Default::default()));
        Self { budget, watch_lookups, has_cut_off: false }
    }
}

impl Matching {
    /// Whether a pattern that is added now would miss notifications.
    pub(crate) fn has_stopped(&self) -> bool {
        self.has_cut_off
    }
}

impl Keyspace {
    pub(crate) fn take_notices(&mut self, index: DbIndex) -> Vec<Notice> {
        let slot = self.slot(index);
        std::mem::take(&mut self.databases[slot].notices.list)
    }

    pub(crate) fn announce_notices(&mut self, db: DbIndex) {
        for Notice { class, event, key } in self.take_notices(db) {
            match class {
                Class::Modified => self.events.invalidate(key),
                Class::Created => {
                    let version = self.db(db).version();
                    self.events.announce(EventKind::Created { db, key, version })
                }
                _ => self.publish_notification(db, event, &key),
            }
        }
    }

    pub(crate) fn announce_all_notices(&mut self) {
        (0..DATABASES as DbIndex).for_each(|db| self.announce_notices(db));
    }

    /// For changes that are no command's own. A worker has sent the notifications of those that it has made.
    pub(crate) fn announce_only_changes(&mut self) {
        for db in self.databases.iter_mut() {
            db.notices
                .list
                .retain(|notice| matches!(notice.class, Class::Modified | Class::Created));
        }
        self.announce_all_notices();
    }

    /// Counts as created those of its clients' watched keys that a swap has brought into `db`.
    pub(crate) fn announce_swapped_keys(&mut self, db: DbIndex) {
        let budget = &self.matching.watch_lookups;
        let affords = |key: &[u8]| budget.affords(cost::LOOKUP + key.len() / cost::BYTES_PER_STEP);
        let Some(keys) = self.events.watched.list(db, affords) else {
            return self.events.announce(EventKind::UnknownCreations(db));
        };
        for key in keys {
            if self.db(db).get(&key, self.metadata.clock).is_some() {
                let version = self.db(db).version();
                self.events.announce(EventKind::Created { db, key: key.to_vec(), version });
            }
        }
    }

    /// Ends every copy that this member's clients have cached.
    pub(crate) fn invalidate_all(&mut self) {
        if self.events.is_tracked() {
            self.events.announce(EventKind::InvalidateAll);
        }
    }

    pub(crate) fn publish_notification(&mut self, db: DbIndex, event: &str, key: &[u8]) {
        let subscribers = &self.metadata.registrations.subscribers;
        if !self.events.own_registrations().is_some_and(|own| subscribers.has_any(own)) {
            return;
        }
        let classes = self.metadata.settings.notifications;
        if classes.has_keyspace_channels() {
            let channel = [format!("__keyspace@{db}__:").as_bytes(), key].concat();
            self.publish_here(&channel, event.as_bytes());
        }
        if classes.has_keyevent_channels() {
            self.publish_here(format!("__keyevent@{db}__:{event}").as_bytes(), key);
        }
    }

    fn publish_here(&mut self, channel: &[u8], message: &[u8]) {
        let subscribers = &*self.metadata.registrations.subscribers;
        let Matching { budget, has_cut_off, .. } = &mut self.matching;
        let candidates = || {
            FIRST_BYTES.iter().flat_map(|&first| {
                let range = (Bound::Included(vec![first]), Bound::Excluded(vec![first + 1]));
                subscribers.patterns_within(range)
            })
        };
        let mut matched = Vec::new();
        let free_steps = FREE_STEPS + FREE_STEPS_PER_BYTE * channel.len().min(FREE_BYTES_MAX);
        let free = Budget::allowance(free_steps, Default::default());
        for pattern in candidates() {
            let matches = |budget: &Budget| {
                budget.spend_on_keys(1).and_then(|()| glob::matches((pattern, channel), 0, budget))
            };
            match matches(&free).or_else(|_| matches(budget)) {
                Ok(is_match) => matched.extend(is_match.then_some(pattern)),
                _ if std::mem::replace(has_cut_off, true) => break,
                _ => {
                    // A later channel of this batch may stop at an earlier pattern.
                    let listeners = |it| subscribers.listening_to((Scope::Pattern, it));
                    candidates().flat_map(listeners).for_each(|it| self.events.interrupt(it));
                    break;
                }
            }
        }
        send_message(subscribers, &mut self.events, (Scope::Channel, channel), &matched, message);
    }
}
