//! Making the keyspace whole again after keys of its tables have been lost, and refusing commands on what is missing.
//!
//! A key is lost if its record is, or any of its parts. The counts and the index of deadlines are worked out anew.

use std::collections::BTreeSet;

use hedgerow_machine::{LostHashes, Table};

use super::collection::Shape;
use super::record::{Body, Record};
use super::{
    DATABASES, Database, DbIndex, Keyspace, Phase, Reservation, piece_key, unless_damaged, value,
};
use super::{PIECES_TABLE, SCRIPTS_TABLE, TableNames};
use crate::error::{CommandError, Outcome};
use crate::slow_commands::Abort;

fn all_pairs(table: &Table) -> impl Iterator<Item = (&[u8], &[u8])> {
    table.scan(0..=u64::MAX).map_while(Result::ok)
}

impl Record<'_> {
    /// The ids under which it has parts, or `None` if any of those is missing.
    fn ids_if_whole(self, parts: &Table) -> Option<Vec<u64>> {
        match self.head.body {
            Body::Short => Some(Vec::new()),
            Body::Long { id, .. } => value::has_all_pieces(parts, id, self.tail).then(|| vec![id]),
            Body::Collection { .. } | Body::ExpiringHash { .. } => {
                let shape = Shape::decode(self.tail);
                shape.is_whole(parts).then(|| (shape.id..shape.id + Shape::IDS).collect())
            }
        }
    }
}

impl Database {
    /// Refuses a key that is lost.
    #[inline]
    pub(crate) fn check_not_lost(&self, key: &[u8]) -> Outcome {
        if self.has_lost_keys() && self.summary.lost.contains(self.records.hash(key)) {
            let advice = "' was damaged on every member; delete it to use its name again";
            return Err(CommandError::quoting("LOST the key '", key, advice));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn has_lost_keys(&self) -> bool {
        !self.summary.lost.is_empty()
    }

    /// Deletes a key that is lost. Returns whether it was.
    pub(crate) fn remove_lost(&mut self, key: &[u8]) -> bool {
        let was_lost = self.has_lost_keys() && self.summary.lost.remove(self.records.hash(key));
        if was_lost {
            self.summary.count_unknown_removal();
            // This is how a worker's clone tells the members of it.
            self.records.delete(key);
        }
        was_lost
    }

    /// Removes the keys that are lost or lack parts, and the parts that no key has. It reads the whole database.
    fn rebuild(&mut self) {
        let (mut broken, mut deadlines, mut ids) = (Vec::new(), Vec::new(), BTreeSet::new());
        self.summary.forget_contents();
        self.summary.count_unknown_removal();
        for (key, record) in all_pairs(&self.records) {
            let record = Record::decode(record);
            let is_lost = self.check_not_lost(key).is_err();
            let Some(own_ids) = record.ids_if_whole(&self.parts).filter(|_| !is_lost) else {
                broken.push(key.to_vec());
                continue;
            };
            ids.extend(own_ids);
            let expires = record.head.deadline.or(record.head.field_deadline()).is_some();
            deadlines.extend(expires.then(|| (self.records.hash(key), record.head)));
            self.summary.keys += 1;
            self.summary.used_bytes += record.weight(key);
        }
        for key in broken {
            self.summary.lost.insert_named(self.records.hash(&key), &key);
            self.records.delete(&key);
        }
        let addresses = all_pairs(&self.parts).map(|(address, _)| address);
        let unowned = addresses.filter(|address| !ids.contains(&value::id_in(address)));
        for address in Vec::from_iter(unowned.map(Vec::from)) {
            self.parts.delete(&address);
        }
        for (hash, head) in deadlines {
            self.move_deadlines(hash, None, Some(head));
        }
    }
}

impl Keyspace {
    /// As [`StateMachine::on_loss`](hedgerow_machine::StateMachine::on_loss).
    pub fn on_loss(&mut self, lost: &[LostHashes]) {
        let is_hit = |table: &str| lost.iter().any(|it| it.table == table);
        let mut is_broken: [bool; DATABASES] = std::array::from_fn(|slot| {
            let TableNames { records, parts } = TableNames::of(slot);
            is_hit(records) || is_hit(parts)
        });
        for (slot, db) in self.databases.iter_mut().enumerate() {
            let records = lost.iter().filter(|it| it.table == TableNames::of(slot).records);
            records.for_each(|it| db.summary.lost.insert(it.hashes.clone()));
        }
        if is_broken.contains(&true) || is_hit(PIECES_TABLE) {
            self.end_reservations(&mut is_broken);
        }
        for (db, _) in self.databases.iter_mut().zip(is_broken).filter(|it| it.1) {
            db.rebuild();
        }
        if is_hit(SCRIPTS_TABLE) {
            // It is a cache, and clients load their scripts again.
            self.scripts.clear();
            self.metadata.script_bytes = 0;
        }
        self.invalidate_all();
        // Those who wait for a lost key get its error.
        self.metadata.registrations.waiters.mark_all_ready();
        self.make_offers(self.metadata.clock);
    }

    /// A worker's changes rest on what may be lost, so all that have not committed are aborted. The others are
    /// installed at once. If a piece is missing, all the keys that its command held are lost.
    fn end_reservations(&mut self, is_broken: &mut [bool; DATABASES]) {
        let now = self.metadata.clock;
        for reservation in self.metadata.reservations.all.clone() {
            self.abort(reservation.id, Abort::Lapsed, now);
            let Phase::Installing { next_piece } = reservation.phase else { continue };
            let Reservation { id, pieces, claim, .. } = reservation;
            let has_piece =
                |number| unless_damaged(self.pieces.get(&piece_key(id, number))).is_some();
            let is_whole = (next_piece..pieces).all(has_piece);
            let slots = Vec::from_iter(claim.keys.databases().map(|index| self.slot(index)));
            (next_piece..pieces).for_each(|_| _ = self.install_piece(id, now));
            for slot in slots.into_iter().filter(|_| !is_whole) {
                is_broken[slot] = true;
                let lost = &mut self.databases[slot].summary.lost;
                match claim.keys.hashes() {
                    Some(hashes) => hashes.iter().for_each(|&hash| lost.insert(hash..=hash)),
                    None => lost.insert(0..=u64::MAX),
                }
            }
        }
    }

    /// One line of text for each key that is lost, or range of unknown keys.
    pub fn describe_lost_keys(&self) -> impl Iterator<Item = String> {
        (0..DATABASES as DbIndex).flat_map(|index| {
            self.db(index)
                .summary
                .lost
                .descriptions()
                .map(move |it| format!("Redis database {index}: {it}"))
        })
    }

    /// From now on all the lost keys count as absent.
    pub fn delete_lost_keys(&mut self) {
        for db in self.databases.iter_mut().filter(|db| db.has_lost_keys()) {
            db.summary.lost = Default::default();
            db.summary.count_unknown_removal();
        }
    }

    /// How many keys are lost, and have not been deleted since. A range of unknown keys counts as one.
    pub fn lost_keys(&self) -> u64 {
        self.databases.iter().map(|db| db.summary.lost.count()).sum()
    }
}
