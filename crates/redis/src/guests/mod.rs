//! Clients that wait for an element or listen to a channel. Every member knows them all, so a
//! write through one member reaches the guests of another.
//!
//! Each belongs to a *door*: one start of one member's port. A door holds a lease while it has
//! guests, and they all go when that lapses.

mod subscribers;
mod waiters;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub(crate) use self::subscribers::Scope;
use self::subscribers::Subscribers;
use self::waiters::Waiters;
pub(crate) use self::waiters::{Turn, Wait, Want};
use crate::Switchboard;
use crate::keyspace::Millis;

pub(crate) const LEASE_MILLIS: Millis = 15_000;

/// The most that all waits may take, and all subscriptions, counting `ENTRY_BYTES` for each name.
const NAMES_BYTES_MAX: usize = 64 << 20;
const ENTRY_BYTES: usize = 64;

pub(crate) type DoorId = u64;

/// One wait, or one spell of subscriptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Guest {
    pub(crate) door: DoorId,
    pub(crate) number: u64,
}

impl Guest {
    fn all_of(door: DoorId) -> RangeInclusive<Self> {
        Self { door, number: 0 }..=Self { door, number: u64::MAX }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Guests {
    /// The last millisecond of each.
    leases: BTreeMap<DoorId, Millis>,
    pub(crate) waiters: Waiters,
    pub(crate) subscribers: Subscribers,
}

impl Guests {
    pub(crate) fn renew(&mut self, door: DoorId, now: Millis) {
        self.leases.insert(door, now + LEASE_MILLIS);
    }

    /// Forgets `guests`, and tells those that are here: a waiter tries again, and a subscriber is
    /// cut off.
    pub(crate) fn dismiss(&mut self, guests: RangeInclusive<Guest>, switchboard: &Switchboard) {
        let (waiters, subscribers) =
            (self.waiters.dismiss(&guests), self.subscribers.dismiss(&guests));
        waiters.into_iter().chain(subscribers).for_each(|guest| switchboard.interrupt(guest));
    }

    pub(crate) fn advance(&mut self, now: Millis, switchboard: &Switchboard) {
        for (door, _) in Vec::from_iter(self.leases.extract_if(.., |_, last| *last < now)) {
            self.dismiss(Guest::all_of(door), switchboard);
        }
        while let Some(door) = self.waiters.silent_door(now) {
            let waiters = self.waiters.dismiss(&Guest::all_of(door));
            waiters.into_iter().for_each(|guest| switchboard.interrupt(guest));
        }
    }

    /// So that an idle cluster has no lapse to log.
    pub(crate) fn drop_unused_leases(&mut self) {
        self.leases.retain(|&door, _| {
            self.waiters.has_any(Guest::all_of(door))
                || self.subscribers.has_any(Guest::all_of(door))
        });
    }

    /// The last millisecond in which `advance` has nothing to do.
    pub(crate) fn idle_until(&self) -> Option<Millis> {
        self.leases.values().copied().chain(self.waiters.idle_until()).min()
    }
}
