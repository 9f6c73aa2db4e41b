//! The clients that are blocked or subscribed. Every member knows them all, so a write through one member
//! reaches the clients of another.
//!
//! Each is registered by one start of one member's server. A server holds a lease while it has
//! registrations, and they all go when that lapses.

mod subscribers;
mod waiters;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::subscribers::{Scope, Subscribers};
pub(crate) use self::waiters::{Turn, Wait, Waiters, Want};
use crate::events::Events;
use crate::keyspace::Millis;
pub(crate) use crate::registration::{Registration, ServerId};

const LEASE_MILLIS: Millis = 15_000;

/// How long a server's registrations outlast its last renewal.
pub const LEASE: Duration = Duration::from_millis(LEASE_MILLIS as u64);

/// The most that all waits may take, and all subscriptions, counting `ENTRY_BYTES` for each name.
const NAMES_BYTES_MAX: usize = 64 << 20;
const ENTRY_BYTES: usize = 64;

/// All the clients that are blocked or subscribed, and the leases of their servers.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Registrations {
    /// The last millisecond of each.
    leases: BTreeMap<ServerId, Millis>,
    pub(crate) waiters: Waiters,
    /// Clones share them, until they change.
    pub(crate) subscribers: Arc<Subscribers>,
}

impl Registrations {
    /// Those that commands on a worker can see.
    pub(crate) fn cow_clone(&self) -> Self {
        Self { subscribers: self.subscribers.clone(), ..Self::default() }
    }

    pub(crate) fn renew(&mut self, server_id: ServerId, now: Millis) {
        self.leases.insert(server_id, now + LEASE_MILLIS);
    }

    /// Forgets `registrations`, and tells those that are here: a waiter tries again, and a subscriber is
    /// cut off.
    pub(crate) fn dismiss(
        &mut self,
        registrations: RangeInclusive<Registration>,
        events: &mut Events,
    ) {
        let waiters = self.waiters.dismiss(&registrations);
        let subscribers = match self.subscribers.has_any(registrations.clone()) {
            true => Arc::make_mut(&mut self.subscribers).dismiss(&registrations),
            false => Vec::new(),
        };
        waiters
            .into_iter()
            .chain(subscribers)
            .for_each(|registration| events.interrupt(registration));
    }

    pub(crate) fn advance(&mut self, now: Millis, events: &mut Events) {
        for (server_id, _) in Vec::from_iter(self.leases.extract_if(.., |_, last| *last < now)) {
            self.dismiss(Registration::all_of(server_id), events);
        }
        while let Some(server_id) = self.waiters.silent_server(now) {
            let waiters = self.waiters.dismiss(&Registration::all_of(server_id));
            waiters.into_iter().for_each(|registration| events.interrupt(registration));
        }
    }

    /// So that an idle cluster has no lapse to log.
    pub(crate) fn drop_unused_leases(&mut self) {
        self.leases.retain(|&server_id, _| {
            self.waiters.has_any(Registration::all_of(server_id))
                || self.subscribers.has_any(Registration::all_of(server_id))
        });
    }

    /// The last millisecond in which `advance` has nothing to do.
    pub(crate) fn idle_until(&self) -> Option<Millis> {
        self.leases.values().copied().chain(self.waiters.idle_until()).min()
    }
}
