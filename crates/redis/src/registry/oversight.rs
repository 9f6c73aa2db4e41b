//! CLIENT PAUSE and MONITOR, by which a client acts on the other connections of its user.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;

use super::{ConnectionRegistry, Mailbox, lock};
use crate::users::UserId;

/// A time during which one user's commands wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pause {
    /// Since the member started.
    pub(crate) until: Duration,
    pub(crate) holds_reads: bool,
}

impl ConnectionRegistry {
    /// A pause that is under way is never shortened or loosened.
    pub(crate) fn pause(&self, user: UserId, new: Pause, now: Duration) {
        let old = self.pause_of(user, now).unwrap_or(new);
        let pause = Pause {
            until: new.until.max(old.until),
            holds_reads: new.holds_reads || old.holds_reads,
        };
        let mut entries = lock(&self.entries);
        entries.pauses.insert(user, pause);
        self.has_pauses.store(true, Relaxed);
    }

    pub(crate) fn unpause(&self, user: UserId) {
        lock(&self.entries).pauses.remove(&user);
        self.wake_all();
    }

    #[inline]
    pub(crate) fn has_pauses(&self) -> bool {
        self.has_pauses.load(Relaxed)
    }

    #[inline]
    pub(crate) fn pause_of(&self, user: UserId, now: Duration) -> Option<Pause> {
        if !self.has_pauses() {
            return None;
        }
        let pauses = &mut lock(&self.entries).pauses;
        pauses.retain(|_, pause| now < pause.until);
        self.has_pauses.store(!pauses.is_empty(), Relaxed);
        pauses.get(&user).copied()
    }

    pub(crate) fn set_monitor(&self, mailbox: &Arc<Mailbox>, is_monitor: bool) {
        let id = {
            let mut profile = mailbox.profile();
            profile.is_monitor = is_monitor;
            profile.id
        };
        let monitors = &mut lock(&self.entries).monitors;
        match is_monitor {
            true => monitors.insert(id, mailbox.clone()),
            false => monitors.remove(&id),
        };
        self.has_monitors.store(!monitors.is_empty(), Relaxed);
    }

    #[inline]
    pub(crate) fn has_monitors(&self) -> bool {
        self.has_monitors.load(Relaxed)
    }

    /// Sends `line` to the monitors of that user, and to those of administrators.
    pub(crate) fn tell_monitors(&self, user: UserId, line: Bytes) {
        let entries = lock(&self.entries);
        let is_administrator = |id| entries.users.get(id).is_some_and(|it| it.is_administrator);
        for monitor in entries.monitors.values() {
            let own = monitor.profile().user_id;
            if own == user || is_administrator(own) {
                monitor.send_after_replies(line.clone());
            }
        }
    }
}
