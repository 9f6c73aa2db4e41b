//! Making the keyspace whole again after keys of its tables have been lost, and refusing requests for what is missing.
//!
//! Only the events and the leases' times exist once. The heads and all the ordered maps are worked out from those.
//! A key whose latest event is gone stays, as a version that no request may read or replace, until it is deleted.
//! A history with gaps would mislead watchers, so all of it is compacted then.

use std::collections::{BTreeMap, BTreeSet};

use hedgerow_machine::{LostHashes, OrderedMap, Table};

use super::history::{EventId, History, Record, Summary, Version};
use super::machine::EVENTS_TABLE;
use super::{Keyspace, decode, unless_damaged};
use crate::error::{Error, quoted};
use crate::proto::request_op::Request;
use crate::span::Span;

type Key = Vec<u8>;

fn all_pairs(table: &Table) -> impl Iterator<Item = (&[u8], &[u8])> {
    table.scan(0..=u64::MAX).map_while(Result::ok)
}

/// What is known of each key after a loss.
#[derive(Default)]
struct Inventory {
    /// The latest events of the keys that are whole.
    heads: BTreeMap<Key, EventId>,
    lost: BTreeSet<Key>,
}

impl History {
    /// All the changes that are stored, in no order.
    fn stored_changes(&self) -> impl Iterator<Item = (EventId, Version<'_>)> {
        all_pairs(&self.events).filter_map(|(address, record)| match decode(record) {
            Record::Change(version) => Some((EventId::at(address), version)),
            Record::Jump(_) => None,
        })
    }

    fn take_inventory(&self, has_gaps: bool) -> Inventory {
        let keys_of = |map| {
            BTreeSet::from_iter(OrderedMap::surviving_entries(map, &self.order).map(|it| it.0))
        };
        let (live, dead) = (keys_of(&self.summary.live), keys_of(&self.summary.dead));
        let mut latest = BTreeMap::new();
        for (id, version) in self.stored_changes() {
            latest
                .entry(version.key)
                .and_modify(|it: &mut EventId| *it = id.max(*it))
                .or_insert(id);
        }
        let mut keys = live;
        keys.extend(latest.keys().copied().chain(all_pairs(&self.heads).map(|it| it.0)));
        let mut inventory = Inventory::default();
        for key in keys {
            // With gaps, the latest event that is left need not be the key's last.
            let head = self.head(key).or_else(|| latest.get(key).copied().filter(|_| !has_gaps));
            match head.filter(|&id| self.version(id).is_some()) {
                Some(id) => _ = inventory.heads.insert(key.into(), id),
                None if dead.contains(key) => {}
                None => _ = inventory.lost.insert(key.into()),
            }
        }
        inventory
    }

    /// Makes the table of heads and the ordered maps hold exactly these keys.
    fn index(&mut self, heads: &BTreeMap<Key, EventId>) {
        let stale = all_pairs(&self.heads).map(|it| it.0).filter(|key| !heads.contains_key(*key));
        Vec::from_iter(stale.map(Vec::from)).iter().for_each(|key| self.heads.delete(key));
        self.order.clear();
        let Summary { live, dead, lost, .. } = Summary::default();
        (self.summary.live, self.summary.dead, self.summary.lost) = (live, dead, lost);
        for (key, &id) in heads {
            if self.head(key).is_none() {
                self.set_head(key, id);
            }
            let version = self.version(id).unwrap_or_default();
            let (exists, is_lost) = (version.exists(), version.is_lost());
            let Summary { live, dead, lost, .. } = &mut self.summary;
            for map in [if exists { live } else { dead }].into_iter().chain(is_lost.then_some(lost))
            {
                unless_damaged(map.insert(&mut self.order, key, &[]));
            }
        }
    }

    /// Forgets all but the latest version of each key that exists, at once, and goes on at a new revision.
    fn compact_all(&mut self) {
        let is_kept = |(id, version): &(EventId, Version<'_>)| {
            version.exists() && self.head(version.key) == Some(*id)
        };
        let (mut heads, mut used_bytes) = (BTreeMap::new(), 0);
        for (id, version) in self.stored_changes().filter(is_kept) {
            heads.insert(version.key.to_vec(), id);
            used_bytes += version.weight();
        }
        let kept = BTreeSet::from_iter(heads.values().copied());
        let ids = all_pairs(&self.events).map(|(address, _)| EventId::at(address));
        for id in Vec::from_iter(ids.filter(|id| !kept.contains(id))) {
            self.events.delete(&id.address());
        }
        self.index(&heads);
        self.summary.used_bytes = used_bytes;
        self.jump(self.revision());
        self.summary.compaction.cursor = EventId(self.revision(), 0);
    }

    /// Refuses a span that has a lost key.
    fn check_not_lost(&self, span: Span<'_>) -> Result<(), Error> {
        let lost = &self.summary.lost;
        let first = lost.range(&self.order, self.ranks(lost, span)).map_while(Result::ok).next();
        first.map_or(Ok(()), |(key, _)| Err(Error::lost(key)))
    }
}

impl Keyspace {
    /// It reads all of the keyspace's tables.
    pub(super) fn rebuild(&mut self, lost: &[LostHashes]) {
        let has_gaps = lost.iter().any(|it| it.table == EVENTS_TABLE);
        let Inventory { mut heads, mut lost } = self.history.take_inventory(has_gaps);
        let former_leases = self.leases.rebuild(self.lease_time(self.metadata.clock));
        heads.retain(|key, id| {
            let lease = self.history.version(*id).map_or(0, |version| version.lease);
            // Nobody could tell when a key should go whose lease is lost.
            let is_whole =
                lease == 0 || self.leases.get(lease).is_some() || self.deletions.has_lease(lease);
            if is_whole {
                self.leases.move_key(key, 0, lease)
            } else {
                _ = lost.insert(key.clone())
            }
            is_whole
        });
        lost.extend(former_leases.keys().filter(|key| !heads.contains_key(*key)).cloned());
        self.history.index(&heads);
        if !has_gaps && lost.is_empty() {
            return;
        }
        let former_lease = |key: &Key| former_leases.get(key).copied().unwrap_or(0);
        lost.retain(|key| self.deletions.position_of(key, former_lease(key)).is_none());
        // Their events belong to revisions that are about to be compacted.
        while !self.deletions.is_empty() {
            self.delete_slice();
        }
        for key in &lost {
            let lease = Some(former_lease(key)).filter(|&id| self.leases.get(id).is_some());
            let (id, lease) = (self.history.next_id(), lease.unwrap_or(0));
            self.leases.move_key(key, 0, lease);
            self.history.write(id, Version::lost(key, id.0, lease), false);
        }
        self.history.compact_all();
    }

    fn names_of_lost_keys(&self) -> impl Iterator<Item = &[u8]> {
        let all = self.history.summary.lost.range(&self.history.order, 0..usize::MAX);
        all.map_while(Result::ok).map(|(key, _)| key)
    }

    /// One line of text for each key that is lost.
    pub fn describe_lost_keys(&self) -> impl Iterator<Item = String> {
        self.names_of_lost_keys().map(|key| format!("etcd: the key {}", quoted(key)))
    }

    /// Deletes as many lost keys as one request may, in one revision.
    pub fn delete_lost_keys(&mut self) {
        let keys = self.names_of_lost_keys().take(self.history.meter.deletions_max().max(1));
        for key in Vec::from_iter(keys.map(Vec::from)) {
            self.remove(&key, self.history.latest(&key).map_or(0, |version| version.lease));
        }
        self.history.commit();
        self.collect_changes();
    }

    /// How many keys are lost, and have not been deleted since.
    pub fn lost_keys(&self) -> u64 {
        self.history.summary.lost.len() as u64
    }

    /// Refuses a request that may read or replace a lost key. It may delete one.
    pub(super) fn check_not_lost(&self, request: &Request) -> Result<(), Error> {
        match request {
            _ if self.history.summary.lost.is_empty() => Ok(()),
            Request::RequestRange(range) => self.history.check_not_lost(range.span()),
            Request::RequestPut(put) => self.history.check_not_lost(Span(&put.key, &[])),
            Request::RequestDeleteRange(delete) if delete.prev_kv => {
                self.history.check_not_lost(delete.span())
            }
            Request::RequestDeleteRange(_) => Ok(()),
            Request::RequestTxn(txn) => {
                txn.compare.iter().try_for_each(|it| self.history.check_not_lost(it.span()))?;
                txn.both_branches().try_for_each(|request| self.check_not_lost(request))
            }
        }
    }
}
