//! The lines of clients that are blocked.
//!
//! Nothing is ever handed to a waiter, which may be dead. When elements come, as many waiters
//! from the head of the line get an *offer*: they are woken, and run their command again. Until
//! they do, no other blocking command takes those elements. An offer that is not taken up in time
//! passes on, and its element was in the key all along.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{DoorId, ENTRY_BYTES, Guest, NAMES_BYTES_MAX};
use crate::Switchboard;
use crate::error::Outcome;
use crate::keyspace::{Database, DbIndex, Kind, Millis, StreamId};
use crate::share::Share;

const OFFER_MILLIS: Millis = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Want {
    Pop(Kind),
    /// A stream's entries after this one.
    After(StreamId),
    /// Entries that this group has not been given.
    Group(Vec<u8>),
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
struct Line {
    offered: BTreeMap<u64, Guest>,
    waiting: BTreeMap<u64, Guest>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Waiter {
    ticket: u64,
    db: DbIndex,
    wants: Vec<(Vec<u8>, Want)>,
    /// The last millisecond of its first offer.
    offer_ends: Option<Millis>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Waiters {
    lines: BTreeMap<Vec<u8>, BTreeMap<(DbIndex, Want), Line>>,
    waiters: BTreeMap<Guest, Waiter>,
    offers: BTreeSet<(Millis, Guest)>,
    tickets: u64,
    bytes: usize,
    /// Keys whose lines may have offers due. It is empty between commands.
    #[serde(skip)]
    stirred: BTreeSet<Vec<u8>>,
}

/// One attempt of a command that may block.
pub(crate) struct Turn<'a> {
    pub(crate) waiters: &'a Waiters,
    pub(crate) guest: Guest,
    pub(crate) db: DbIndex,
    pub(crate) wait: Cell<Option<Wait>>,
}

impl Turn<'_> {
    /// How many of the `supply` elements this caller may take: those not offered to one ahead of it.
    pub(crate) fn share(&self, key: &[u8], want: Want, supply: usize) -> usize {
        let Waiters { lines, waiters, .. } = self.waiters;
        let Some(line) = lines.get(key).and_then(|it| it.get(&(self.db, want))) else {
            return supply;
        };
        let ticket = waiters.get(&self.guest).map(|it| it.ticket);
        supply.saturating_sub(match ticket.filter(|it| line.offered.contains_key(it)) {
            Some(ticket) => line.offered.range(..ticket).count(),
            None => line.offered.len(),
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

    pub(super) fn has_any(&self, guests: RangeInclusive<Guest>) -> bool {
        self.waiters.range(guests).next().is_some()
    }

    /// Puts `guest` in the lines for `wants`, where it keeps any place that it had.
    pub(crate) fn join(
        &mut self,
        guest: Guest,
        db: DbIndex,
        wants: Vec<(Vec<u8>, Want)>,
        share: Share,
    ) -> Outcome {
        self.tickets += 1;
        let ticket = self.leave(guest).unwrap_or(self.tickets);
        let bytes_max = share.of_limit(NAMES_BYTES_MAX);
        if self.bytes + weight(&wants) > bytes_max {
            let mebibytes = bytes_max >> 20;
            return Err(format!(
                "OOM the keys that clients wait for would take over {mebibytes} MiB"
            )
            .into());
        }
        for (key, want) in &wants {
            let line = self.lines.entry(key.clone()).or_default().entry((db, want.clone()));
            line.or_default().waiting.insert(ticket, guest);
        }
        self.bytes += weight(&wants);
        self.waiters.insert(guest, Waiter { ticket, db, wants, offer_ends: None });
        Ok(())
    }

    /// Returns the ticket that it had.
    pub(crate) fn leave(&mut self, guest: Guest) -> Option<u64> {
        let Waiter { ticket, db, wants, offer_ends } = self.waiters.remove(&guest)?;
        self.bytes -= weight(&wants);
        offer_ends.inspect(|&end| _ = self.offers.remove(&(end, guest)));
        for (key, want) in wants {
            let (place, Some(lines)) = ((db, want), self.lines.get_mut(&key)) else { continue };
            let Some(line) = lines.get_mut(&place) else { continue };
            line.waiting.remove(&ticket);
            if line.offered.remove(&ticket).is_some() {
                self.stirred.insert(key.clone());
            }
            if line.offered.is_empty() && line.waiting.is_empty() {
                lines.remove(&place);
            }
            if lines.is_empty() {
                self.lines.remove(&key);
            }
        }
        Some(ticket)
    }

    /// Returns those of `guests` that waited.
    pub(super) fn dismiss(&mut self, guests: &RangeInclusive<Guest>) -> Vec<Guest> {
        let present = Vec::from_iter(self.waiters.range(guests.clone()).map(|(&guest, _)| guest));
        present.iter().for_each(|&guest| _ = self.leave(guest));
        present
    }

    /// Notes that `key` may have changed, in any database.
    pub(crate) fn stir(&mut self, key: &[u8]) {
        if self.lines.contains_key(key) && !self.stirred.contains(key) {
            self.stirred.insert(key.to_vec());
        }
    }

    pub(crate) fn stir_all(&mut self) {
        self.stirred.extend(self.lines.keys().cloned());
    }

    pub(crate) fn make_offers<'a>(
        &mut self,
        database: impl Fn(DbIndex) -> &'a Database,
        now: Millis,
        switchboard: &Switchboard,
    ) {
        while let Some(key) = self.stirred.pop_first() {
            for ((db, want), line) in self.lines.get_mut(&key).into_iter().flatten() {
                let supply =
                    if line.waiting.is_empty() { 0 } else { want.supply(database(*db), &key, now) };
                while line.offered.len() < supply
                    && let Some((ticket, guest)) = line.waiting.pop_first()
                {
                    line.offered.insert(ticket, guest);
                    let waiter = self.waiters.get_mut(&guest).expect("who is in a line waits");
                    self.offers
                        .insert((*waiter.offer_ends.get_or_insert(now + OFFER_MILLIS), guest));
                    switchboard.interrupt(guest);
                }
            }
        }
    }

    /// A door that has let an offer pass. Its other waiters would too, each in its turn.
    pub(super) fn silent_door(&self, now: Millis) -> Option<DoorId> {
        self.offers.first().filter(|(end, _)| *end < now).map(|(_, guest)| guest.door)
    }

    pub(super) fn idle_until(&self) -> Option<Millis> {
        self.offers.first().map(|&(end, _)| end)
    }
}
