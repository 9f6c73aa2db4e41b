//! Which commands need not wait while a key's elements are offered to waiters.
//!
//! Handing an element over takes an entry of the log. Producers that took turns with their consumers would add one
//! element in each round trip, so one that cannot change what a waiter gets goes ahead.

use super::Command;
use super::words::double;
use crate::keyspace::{Database, DbIndex, Keyspace, Kind, Millis};

impl Command {
    /// Whether it leaves each waiter the element that it would have got without it.
    pub(crate) fn spares_offers(
        &self,
        words: &[&[u8]],
        keyspace: &Keyspace,
        db: DbIndex,
        now: Millis,
    ) -> bool {
        let is_free =
            |is_last| !keyspace.metadata.registrations.waiters.pops_at(db, words[1], is_last);
        match (self.name, words) {
            ("lpush" | "lpushx", _) => is_free(false),
            ("rpush" | "rpushx", _) => is_free(true),
            ("zadd", [_, key, score, name]) => {
                double(score).is_ok_and(|score| {
                    match effect_of_zadd(keyspace.db(db), key, name, score, now) {
                        Insertion::None => true,
                        Insertion::AtEnd { is_last } => is_free(is_last),
                        Insertion::Elsewhere => false,
                    }
                })
            }
            ("xadd" | "xack", _) => true,
            _ => false,
        }
    }
}

/// Where a ZADD puts its one member.
enum Insertion {
    /// It is there already, with that score.
    None,
    AtEnd {
        is_last: bool,
    },
    Elsewhere,
}

fn effect_of_zadd(db: &Database, key: &[u8], name: &[u8], score: f64, now: Millis) -> Insertion {
    // A reserved set may be half installed.
    if db.held_since(key).is_some() {
        return Insertion::Elsewhere;
    }
    let Ok(set) = db.read(key, Kind::SortedSet, now) else { return Insertion::Elsewhere };
    match (set.score(name), set.rank(name, score)) {
        (Some(old), _) if old == score => Insertion::None,
        (None, 0) => Insertion::AtEnd { is_last: false },
        (None, rank) if rank == set.len() => Insertion::AtEnd { is_last: true },
        _ => Insertion::Elsewhere,
    }
}
