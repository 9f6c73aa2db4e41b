//! The queues of clients that are blocked.
//!
//! Nothing is ever handed to a waiter, which may be dead. When elements come, as many waiters
//! from the head of the queue get an *offer*: they are woken, and run their command again. Until
//! they do, no other blocking command takes those elements, and other commands on the key wait. An offer that is not taken up in time
//! passes on, and its element was in the key all along.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{ENTRY_BYTES, NAMES_BYTES_MAX, Registration, ServerId};
use crate::error::Outcome;
use crate::events::{EventKind, Events};
use crate::keyspace::{Database, DbIndex, Kind, Millis, StreamId};
use crate::share::Share;

const OFFER_MILLIS: Millis = 1000;

/// What a blocked client waits for in one key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Want {
    Pop(Kind),
    /// A stream's entries after this one.
    After(StreamId),
    /// Entries that this group has not been given.
    Group(Vec<u8>),
    /// It comes with a `Pop`, and says whether that is from the last element or from the first. Nothing is
    /// offered in its queue, which only shows producers that somebody takes there.
    End {
        is_last: bool,
    },
}

/// Why a command found nothing.
pub(crate) struct Wait {
    /// Any of these would do. Each has its key.
    pub(crate) wants: Vec<(Vec<u8>, Want)>,
    /// In milliseconds, with 0 for ever.
    pub(crate) timeout: i64,
    /// The item to run from now on, if it is not the same.
    pub(crate) retry: Vec<u8>,
}

/// Each has the waiters' tickets, lowest first.
#[derive(Debug, Default, Serialize, Deserialize)]
struct WaitQueue {
    offered: BTreeMap<u64, Registration>,
    waiting: BTreeMap<u64, Registration>,
}

/// One blocked client.
#[derive(Debug, Serialize, Deserialize)]
struct Waiter {
    ticket: u64,
    db: DbIndex,
    wants: Vec<(Vec<u8>, Want)>,
    /// The last millisecond of its first offer.
    offer_ends: Option<Millis>,
}

/// All the blocked clients, in a queue for each key and want.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Waiters {
    queues: BTreeMap<Vec<u8>, BTreeMap<(DbIndex, Want), WaitQueue>>,
    waiters: BTreeMap<Registration, Waiter>,
    offers: BTreeSet<(Millis, Registration)>,
    tickets: u64,
    bytes: usize,
    /// Keys whose queues may have offers due. It is empty between commands.
    #[serde(skip)]
    ready_keys: BTreeSet<Vec<u8>>,
    /// Whether an offer has ended that no event has told of. It is false between commands.
    #[serde(skip)]
    has_ended_offer: bool,
}

/// One attempt of a command that may block.
pub(crate) struct Turn<'a> {
    pub(crate) waiters: &'a Waiters,
    pub(crate) registration: Registration,
    pub(crate) db: DbIndex,
    pub(crate) wait: Cell<Option<Wait>>,
}

impl Turn<'_> {
    /// How many of the `supply` elements this caller may take: those not offered to one ahead of it.
    pub(crate) fn share(&self, key: &[u8], want: Want, supply: usize) -> usize {
        let Waiters { queues, waiters, .. } = self.waiters;
        let Some(queue) = queues.get(key).and_then(|it| it.get(&(self.db, want))) else {
            return supply;
        };
        let ticket = waiters.get(&self.registration).map(|it| it.ticket);
        supply.saturating_sub(match ticket.filter(|it| queue.offered.contains_key(it)) {
            Some(ticket) => queue.offered.range(..ticket).count(),
            None => queue.offered.len(),
        })
    }

    pub(crate) fn wait(&self, wait: Wait) {
        self.wait.set(Some(wait));
    }
}

impl Want {
    /// How many waiters `key` can serve. All are due where they would get an error.
    fn supply(&self, db: &Database, key: &[u8], now: Millis) -> usize {
        let stream = || db.read(key, Kind::Stream, now).ok();
        match self {
            Self::End { .. } => 0,
            _ if db.check_not_lost(key).is_err() => usize::MAX,
            Self::Pop(kind) => db.read(key, *kind, now).map_or(0, |it| it.len()),
            Self::After(id) if stream().is_none_or(|it| it.entries_after(*id).is_empty()) => 0,
            Self::After(_) => usize::MAX,
            Self::Group(name) => stream()
                .and_then(|it| Some(it.entries_after(it.group(name)?.last_id).len()))
                .unwrap_or(usize::MAX),
        }
    }
}

fn weight(wants: &[(Vec<u8>, Want)]) -> usize {
    let name_bytes = |want: &Want| if let Want::Group(name) = want { name.len() } else { 0 };
    wants.iter().map(|(key, want)| key.len() + name_bytes(want) + ENTRY_BYTES).sum()
}

impl Waiters {
    pub(crate) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    #[inline]
    pub(crate) fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    #[inline]
    pub(crate) fn has_ready_keys(&self) -> bool {
        !self.ready_keys.is_empty()
    }

    /// The keys for which [`is_offered`](Self::is_offered) holds.
    pub(crate) fn offered_keys(&self, time: Millis) -> impl Iterator<Item = (DbIndex, &[u8])> {
        let offers = self.offers.iter().take_while(move |(end, _)| end - OFFER_MILLIS <= time);
        let waiters = offers.filter_map(|(_, registration)| self.waiters.get(registration));
        let keys =
            waiters.flat_map(|waiter| waiter.wants.iter().map(|(key, _)| (waiter.db, &key[..])));
        keys.filter(move |&(db, key)| self.is_offered(db, key, time))
    }

    /// Whether a waiter has yet to take an element of `key` that it was offered by that `time`. Offers are made in
    /// the order of the queue, so its first tells.
    pub(crate) fn is_offered(&self, db: DbIndex, key: &[u8], time: Millis) -> bool {
        let queues = self.queues.get(key).into_iter().flatten();
        let takers =
            queues.filter(|((own_db, want), _)| *own_db == db && !matches!(want, Want::After(_)));
        takers
            .filter_map(|(_, queue)| self.waiters.get(queue.offered.values().next()?)?.offer_ends)
            .any(|end| end - OFFER_MILLIS <= time)
    }

    /// Whether any waiter would take the last element of `key`, or else its first.
    pub(crate) fn pops_at(&self, db: DbIndex, key: &[u8], is_last: bool) -> bool {
        self.queues.get(key).is_some_and(|it| it.contains_key(&(db, Want::End { is_last })))
    }

    pub(crate) fn key_count(&self) -> usize {
        self.queues.len()
    }

    pub(super) fn has_any(&self, registrations: RangeInclusive<Registration>) -> bool {
        self.waiters.range(registrations).next().is_some()
    }

    /// Puts `registration` in the queues for `wants`, where it keeps any place that it had.
    pub(crate) fn join(
        &mut self,
        registration: Registration,
        db: DbIndex,
        wants: Vec<(Vec<u8>, Want)>,
        share: Share,
    ) -> Outcome {
        self.tickets += 1;
        let ticket = self.leave(registration).unwrap_or(self.tickets);
        let bytes_max = share.of_limit(NAMES_BYTES_MAX);
        if self.bytes + weight(&wants) > bytes_max {
            let mebibytes = bytes_max >> 20;
            return Err(format!(
                "OOM the keys that clients wait for would take over {mebibytes} MiB"
            )
            .into());
        }
        for (key, want) in &wants {
            let queue = self.queues.entry(key.clone()).or_default().entry((db, want.clone()));
            queue.or_default().waiting.insert(ticket, registration);
        }
        self.bytes += weight(&wants);
        self.waiters.insert(registration, Waiter { ticket, db, wants, offer_ends: None });
        Ok(())
    }

    /// Returns the ticket that it had.
    pub(crate) fn leave(&mut self, registration: Registration) -> Option<u64> {
        let Waiter { ticket, db, wants, offer_ends } = self.waiters.remove(&registration)?;
        self.bytes -= weight(&wants);
        self.has_ended_offer |=
            offer_ends.is_some_and(|end| self.offers.remove(&(end, registration)));
        for (key, want) in wants {
            let (place, Some(queues)) = ((db, want), self.queues.get_mut(&key)) else { continue };
            let Some(queue) = queues.get_mut(&place) else { continue };
            queue.waiting.remove(&ticket);
            if queue.offered.remove(&ticket).is_some() {
                self.ready_keys.insert(key.clone());
            }
            if queue.offered.is_empty() && queue.waiting.is_empty() {
                queues.remove(&place);
            }
            if queues.is_empty() {
                self.queues.remove(&key);
            }
        }
        Some(ticket)
    }

    /// Returns those of `registrations` that waited.
    pub(super) fn dismiss(
        &mut self,
        registrations: &RangeInclusive<Registration>,
    ) -> Vec<Registration> {
        let present = Vec::from_iter(
            self.waiters.range(registrations.clone()).map(|(&registration, _)| registration),
        );
        present.iter().for_each(|&registration| _ = self.leave(registration));
        present
    }

    /// Notes that `key` may have changed, in any database.
    pub(crate) fn mark_ready(&mut self, key: &[u8]) {
        if self.queues.contains_key(key) && !self.ready_keys.contains(key) {
            self.ready_keys.insert(key.to_vec());
        }
    }

    pub(crate) fn mark_all_ready(&mut self) {
        self.ready_keys.extend(self.queues.keys().cloned());
    }

    pub(crate) fn make_offers<'a>(
        &mut self,
        database: impl Fn(DbIndex) -> &'a Database,
        now: Millis,
        events: &mut Events,
    ) {
        if std::mem::take(&mut self.has_ended_offer) {
            events.announce(EventKind::OfferEnded);
        }
        while let Some(key) = self.ready_keys.pop_first() {
            for ((db, want), queue) in self.queues.get_mut(&key).into_iter().flatten() {
                // A reserved key is looked at again once it is free.
                let supply = if queue.waiting.is_empty() || database(*db).held_since(&key).is_some()
                {
                    0
                } else {
                    want.supply(database(*db), &key, now)
                };
                while queue.offered.len() < supply
                    && let Some((ticket, registration)) = queue.waiting.pop_first()
                {
                    queue.offered.insert(ticket, registration);
                    let waiter =
                        self.waiters.get_mut(&registration).expect("who is in a line waits");
                    self.offers.insert((
                        *waiter.offer_ends.get_or_insert(now + OFFER_MILLIS),
                        registration,
                    ));
                    events.interrupt(registration);
                }
            }
        }
    }

    /// A server that has let an offer pass. Its other waiters would too, each in its turn.
    pub(super) fn silent_server(&self, now: Millis) -> Option<ServerId> {
        self.offers
            .first()
            .filter(|(end, _)| *end < now)
            .map(|(_, registration)| registration.server_id)
    }

    pub(super) fn idle_until(&self) -> Option<Millis> {
        self.offers.first().map(|&(end, _)| end)
    }
}
