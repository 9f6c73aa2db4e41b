//! Deleting many keys, a slice before each batch.
//!
//! Such a deletion takes effect at once, in a revision of its own, and its events are written later. Until a key
//! has had its event, a request that touches it is refused with [`Error::BEING_DELETED`], and its server sends it
//! again. So nobody sees a deletion half done. Watchers and compaction stop before its revision.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Keyspace;
use super::history::{EventId, Version};
use crate::proto::request_op::Request;
use crate::span::Span;
use crate::{Error, Revision};

/// A slice is this share of what a command may delete at once, since every batch pays for one.
const SLICES_PER_ALLOWANCE: usize = 12;

/// Keys that have been deleted, and have yet to have their events.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum DeletedKeys {
    /// From the first key on, up to an end as in a [`Span`].
    Range { first: Vec<u8>, end: Vec<u8> },
    /// Those of a lease that has ended.
    Lease(i64),
}

/// One revision that lacks events.
#[derive(Clone, Serialize, Deserialize)]
struct Deletion {
    next_id: EventId,
    /// One lease, or sorted ranges that do not overlap.
    parts: VecDeque<DeletedKeys>,
}

impl Deletion {
    /// The first part that may have keys from `key` on.
    fn part_from(&self, key: &[u8]) -> Option<&DeletedKeys> {
        let is_before = |it: &DeletedKeys| matches!(it, DeletedKeys::Range { first, end } if Span(first, end).is_before(key));
        self.parts.get(self.parts.partition_point(is_before))
    }
}

/// The deletions that are under way, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Deletions(VecDeque<Deletion>);

impl Deletions {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first revision from `first` on that lacks events.
    pub(super) fn first_unfinished(&self, first: Revision) -> Option<Revision> {
        self.0.iter().map(|it| it.next_id.0).find(|&revision| revision >= first)
    }

    fn parts(&self) -> impl Iterator<Item = &DeletedKeys> {
        self.0.iter().flat_map(|it| &it.parts)
    }

    pub(super) fn has_lease(&self, id: i64) -> bool {
        self.0
            .iter()
            .any(|it| matches!(it.parts.front(), Some(DeletedKeys::Lease(lease)) if *lease == id))
    }

    /// Which of these has deleted a key with that lease, if any has.
    pub(super) fn position_of(&self, key: &[u8], lease: i64) -> Option<usize> {
        let has_it = |part: &DeletedKeys| match part {
            DeletedKeys::Range { first, end } => Span(first, end).contains(key),
            DeletedKeys::Lease(id) => *id == lease,
        };
        self.0.iter().position(|it| it.part_from(key).is_some_and(has_it))
    }

    /// The id of the event for such a key.
    fn take_id(&mut self, key: &[u8], lease: i64) -> Option<EventId> {
        let position = self.position_of(key, lease)?;
        let EventId(revision, number) = &mut self.0[position].next_id;
        *number += 1;
        Some(EventId(*revision, *number - 1))
    }
}

impl Keyspace {
    /// Deletes those keys in the revision that is being made. Nothing else may be added to that afterwards.
    pub(super) fn begin_deletion(&mut self, parts: impl IntoIterator<Item = DeletedKeys>) {
        let next_id = self.history.begin_revision();
        self.deletions.0.push_back(Deletion { next_id, parts: parts.into_iter().collect() });
    }

    /// Writes the event that deletes a key, which must exist with that lease. If a deletion that is under way has
    /// the key, the event is that one's.
    pub(super) fn remove(&mut self, key: &[u8], lease: i64) {
        let id = self.deletions.take_id(key, lease).unwrap_or_else(|| self.history.next_id());
        self.leases.move_key(key, lease, 0);
        self.history.write(id, Version { key, modified: id.0, ..Version::default() }, true);
    }

    pub(super) fn delete_slice(&mut self) {
        let mut left = (self.history.meter.deletions_max() / SLICES_PER_ALLOWANCE).max(1);
        while left > 0
            && let Some(part) = self.deletions.0.front().and_then(|it| it.parts.front())
        {
            let keys: Vec<_> = match part {
                DeletedKeys::Range { first, end } => {
                    let versions = self.history.scan(Span(first, end), self.revision());
                    versions.take(left + 1).map(|it| (it.key.to_vec(), it.lease)).collect()
                }
                &DeletedKeys::Lease(id) => {
                    self.leases.keys(id).take(left + 1).map(|key| (key.to_vec(), id)).collect()
                }
            };
            keys.iter().take(left).for_each(|(key, lease)| self.remove(key, *lease));
            let deletion = &mut self.deletions.0[0];
            match (keys.get(left), &mut deletion.parts[0]) {
                // The keys before it are free again.
                (Some((next, _)), DeletedKeys::Range { first, .. }) => first.clone_from(next),
                (Some(_), DeletedKeys::Lease(_)) => {}
                (None, _) => _ = deletion.parts.pop_front(),
            }
            self.deletions.0.pop_front_if(|it| it.parts.is_empty());
            left = left.saturating_sub(keys.len().max(1));
        }
    }

    fn check_span(&self, span: Span<'_>) -> Result<(), Error> {
        let is_touched = |part: &DeletedKeys| match part {
            DeletedKeys::Range { first, end } => Span(first, end).overlaps(span),
            &DeletedKeys::Lease(id) => self.leases.count_keys(id, span) > 0,
        };
        if self.deletions.0.iter().filter_map(|it| it.part_from(span.0)).any(is_touched) {
            Err(Error::BEING_DELETED)
        } else {
            Ok(())
        }
    }

    /// Refuses a request that may touch a key which has yet to have its event.
    pub(super) fn check_not_being_deleted(&self, request: &Request) -> Result<(), Error> {
        match request {
            _ if self.deletions.is_empty() => Ok(()),
            Request::RequestRange(range) => self.check_span(range.span()),
            Request::RequestPut(put) => self.check_span(Span(&put.key, &[])),
            Request::RequestDeleteRange(delete) => self.check_span(delete.span()),
            Request::RequestTxn(txn) => {
                txn.compare.iter().try_for_each(|compare| self.check_span(compare.span()))?;
                txn.both_branches().try_for_each(|request| self.check_not_being_deleted(request))
            }
        }
    }

    /// Refuses what depends on a lease's keys, if any of them has yet to have its event.
    pub(super) fn check_lease_not_being_deleted(&self, id: i64) -> Result<(), Error> {
        let has_its_keys = |part: &DeletedKeys| match part {
            DeletedKeys::Range { first, end } => self.leases.count_keys(id, Span(first, end)) > 0,
            DeletedKeys::Lease(_) => false,
        };
        if self.deletions.parts().any(has_its_keys) { Err(Error::BEING_DELETED) } else { Ok(()) }
    }
}
