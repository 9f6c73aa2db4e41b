//! Ranges, and what a comparison asks of a key.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;

use hedgerow_machine::DamageWatch;
use hedgerow_machine::memory::Gathered;

use super::counting::KnownCounts;
use super::history::{History, Version};
use crate::proto::compare::{Relation, Target};
use crate::proto::range_request::{SortOrder, SortTarget};
use crate::proto::{Compare, KeyValue, RangeRequest, RangeResponse};
use crate::span::Span;
use crate::{Error, header};

const BUDGET_BYTES: usize = 512 << 20;

/// Passing a key or an event without showing it costs this much.
pub(super) const PASSING_BYTES: usize = 32;

/// Bounds the response and the work of one request.
#[derive(Default)]
pub(super) struct Budget {
    spent: Cell<usize>,
    gathered: RefCell<Gathered>,
}

impl Budget {
    pub(super) fn spend(&self, bytes: usize) -> Result<(), Error> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        if self.spent.get() > BUDGET_BYTES { Err(Error::TOO_MUCH_WORK) } else { Ok(()) }
    }

    /// Asks for memory until the request is answered. Only a worker is refused.
    pub(super) fn gather(&self, bytes: usize) -> Result<(), Error> {
        self.gathered.borrow_mut().add(bytes).then_some(()).ok_or(Error::OUT_OF_MEMORY)
    }

    /// Copies a key into the response, which holds it once more when it is encoded.
    pub(super) fn show(&self, version: Version<'_>) -> Result<KeyValue, Error> {
        self.spend(version.bytes())?;
        self.gather(size_of::<KeyValue>() + 2 * version.bytes())?;
        Ok(version.show())
    }
}

impl RangeRequest {
    pub(super) fn span(&self) -> Span<'_> {
        Span(&self.key, &self.range_end)
    }

    fn bounds(&self) -> [[i64; 2]; 2] {
        [
            [self.min_mod_revision, self.max_mod_revision],
            [self.min_create_revision, self.max_create_revision],
        ]
    }

    fn admits(&self, version: &Version<'_>) -> bool {
        let is_within =
            |([min, max], it): ([i64; 2], i64)| (min == 0 || it >= min) && (max == 0 || it <= max);
        self.bounds().into_iter().zip([version.modified, version.created]).all(is_within)
    }

    fn order(&self, a: &Version<'_>, b: &Version<'_>) -> Ordering {
        let order = match self.sort_target() {
            SortTarget::Key => a.key.cmp(b.key),
            SortTarget::Version => a.number.cmp(&b.number),
            SortTarget::Create => a.created.cmp(&b.created),
            SortTarget::Mod => a.modified.cmp(&b.modified),
            SortTarget::Value => a.value.cmp(b.value),
        };
        if self.sort_order() == SortOrder::Descend { order.reverse() } else { order }
    }

    /// Whether the first keys may not be the ones to show. As in etcd, a target without an order
    /// sorts only those.
    fn needs_all(&self) -> bool {
        let is_sorted = match self.sort_order() {
            SortOrder::None => false,
            SortOrder::Ascend => self.sort_target() != SortTarget::Key,
            SortOrder::Descend => true,
        };
        is_sorted || self.bounds() != [[0; 2]; 2]
    }
}

impl Compare {
    pub(super) fn span(&self) -> Span<'_> {
        Span(&self.key, &self.range_end)
    }

    pub(super) fn fits(&self, version: &Version<'_>) -> bool {
        let order = match self.target() {
            Target::Version => version.number.cmp(&self.version),
            Target::Create => version.created.cmp(&self.create_revision),
            Target::Mod => version.modified.cmp(&self.mod_revision),
            Target::Value => version.value.cmp(&self.value),
            Target::Lease => version.lease.cmp(&self.lease),
        };
        match self.result() {
            Relation::Equal => order.is_eq(),
            Relation::Greater => order.is_gt(),
            Relation::Less => order.is_lt(),
            Relation::NotEqual => order.is_ne(),
        }
    }
}

impl History {
    /// Only a query may have `known` counts.
    pub(super) fn range(
        &self,
        request: &RangeRequest,
        budget: &Budget,
        known: Option<&KnownCounts>,
    ) -> Result<RangeResponse, Error> {
        budget.spend(0)?;
        self.reads.set(0);
        let watch = DamageWatch::begin();
        let (span, at) = (request.span(), self.resolve(request.revision)?);
        let limit = if request.limit > 0 { request.limit as usize } else { usize::MAX };
        let needed = match request.count_only {
            true => 0,
            false if request.needs_all() => usize::MAX,
            false => limit.saturating_add(1),
        };
        let (mut found, mut passed) = (Vec::new(), 0);
        for version in self.scan(span, at).take(needed) {
            // It has been deleted since, or the request would have been refused.
            if version.is_lost() {
                return Err(Error::lost(version.key));
            }
            passed += 1;
            budget.gather(size_of::<Version<'_>>())?;
            found.extend(request.admits(&version).then_some(version));
        }
        let count = if passed < needed { passed } else { self.count(span, at, known) };
        budget.spend(self.reads.get() * PASSING_BYTES)?;
        // A count that was cut short, or has met damage, is wrong.
        let is_page =
            passed == needed && needed > 1 && !self.meter.is_spent() && !watch.has_met_damage();
        if let Some(known) = known.filter(|_| is_page) {
            known.remember(span, at, found[limit - 1].key, count.saturating_sub(limit));
        }
        found.sort_by(|a, b| request.order(a, b));
        let more = found.len() > limit;
        let show = |version: Version<'_>| {
            budget.show(if request.keys_only { Version { value: &[], ..version } } else { version })
        };
        let kvs = found.into_iter().take(limit).map(show).collect::<Result<_, _>>()?;
        Ok(RangeResponse { header: header(self.revision()), kvs, more, count: count as i64 })
    }
}
