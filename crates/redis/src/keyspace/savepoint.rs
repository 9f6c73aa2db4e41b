//! Taking back a script or a transaction that is broken off.

use std::sync::Arc;

use super::metadata::Libraries;
use super::registrations::{Registration, Scope};
use super::summary::Summary;
use super::{DATABASES, Follower, Keyspace, unless_damaged};
use crate::settings::Settings;
use crate::users::Users;

/// The state outside the databases that commands can change.
struct Shared {
    slots: [u8; DATABASES],
    libraries: Arc<Libraries>,
    script_bytes: u64,
    settings: Settings,
    users: Arc<Users>,
    follower: Option<Arc<Follower>>,
    requested_quota: Option<u64>,
    events: usize,
}

/// The way back to the state before one item. Most touch one database, so each is saved at its first change.
#[derive(Default)]
pub(crate) struct Savepoint {
    /// `None` while no savepoint is set.
    shared: Option<Shared>,
    /// Each with its slot.
    summaries: Vec<(usize, Summary)>,
    /// Oldest first.
    subscriptions: Vec<EarlierSubscription>,
}

/// What a subscription was before it was changed.
struct EarlierSubscription {
    registration: Registration,
    scope: Scope,
    name: Vec<u8>,
    listened: bool,
}

impl Savepoint {
    /// A copy of all the subscribers could be far too large, so each change is kept instead.
    pub(crate) fn note_subscription(
        &mut self,
        registration: Registration,
        scope: Scope,
        name: &[u8],
        listened: bool,
    ) {
        if self.shared.is_some() {
            let name = name.to_vec();
            self.subscriptions.push(EarlierSubscription { registration, scope, name, listened });
        }
    }
}

impl Keyspace {
    /// It does nothing if one is set already.
    pub(crate) fn set_savepoint(&mut self) {
        self.savepoint.shared.get_or_insert_with(|| Shared {
            slots: self.metadata.slots,
            libraries: self.metadata.libraries.clone(),
            script_bytes: self.metadata.script_bytes,
            settings: self.metadata.settings,
            users: self.metadata.users.clone(),
            follower: self.metadata.follower.clone(),
            requested_quota: self.metadata.requested_quota,
            events: self.events.len(),
        });
        self.scripts.set_savepoint();
        self.reader_scripts.table.set_savepoint();
    }

    pub(crate) fn has_savepoint(&self) -> bool {
        self.savepoint.shared.is_some()
    }

    /// It must come before any change to the database in that slot.
    #[inline]
    pub(super) fn protect(&mut self, slot: usize) {
        if self.has_savepoint() && self.savepoint.summaries.iter().all(|it| it.0 != slot) {
            self.save_database(slot);
        }
    }

    #[inline(never)]
    fn save_database(&mut self, slot: usize) {
        let db = &mut self.databases[slot];
        self.savepoint.summaries.push((slot, db.summary.contents()));
        db.records.set_savepoint();
        db.parts.set_savepoint();
    }

    pub(crate) fn release_savepoint(&mut self) {
        self.savepoint.shared = None;
        self.savepoint.subscriptions.clear();
        for (slot, _) in self.savepoint.summaries.drain(..) {
            self.databases[slot].records.release_savepoint();
            self.databases[slot].parts.release_savepoint();
        }
        self.scripts.release_savepoint();
        self.reader_scripts.table.release_savepoint();
    }

    pub(crate) fn roll_back(&mut self) {
        let Some(shared) = self.savepoint.shared.take() else { return };
        self.metadata.slots = shared.slots;
        self.metadata.libraries = shared.libraries;
        self.metadata.script_bytes = shared.script_bytes;
        self.metadata.settings = shared.settings;
        self.metadata.users = shared.users;
        self.metadata.follower = shared.follower;
        self.metadata.requested_quota = shared.requested_quota;
        self.follow_settings();
        self.events.withdraw_messages_after(shared.events);
        for earlier in self.savepoint.subscriptions.drain(..).rev() {
            let subscribers = Arc::make_mut(&mut self.metadata.registrations.subscribers);
            subscribers.set(earlier.registration, (earlier.scope, &earlier.name), earlier.listened);
        }
        for (slot, summary) in self.savepoint.summaries.drain(..) {
            let db = &mut self.databases[slot];
            db.summary.restore_contents(summary);
            unless_damaged(db.records.roll_back());
            unless_damaged(db.parts.roll_back());
        }
        unless_damaged(self.scripts.roll_back());
        unless_damaged(self.reader_scripts.table.roll_back());
    }
}
