//! Ranges by name in a sorted set whose scores differ.
//!
//! Such a set is not ordered by name. Redis finds the first member within the range, and walks on
//! until it meets one beyond it. That gives exactly the range if names rise with the scores, as
//! they often do.

use std::ops::Range;

use crate::budget::{Budget, cost};
use crate::commands::popping::directed;
use crate::error::CommandError;
use crate::keyspace::View;

/// Redis looks for the first member from one end in a set of up to this many. In a larger one it
/// searches a skip list, so that its answer is a matter of chance unless the names are in order.
const SCANNED_MEMBERS_MAX: usize = 128;

/// A place in the order of names.
#[derive(Clone, Copy)]
pub(super) enum NameBound<'a> {
    Start,
    End,
    Before(&'a [u8]),
    After(&'a [u8]),
}

impl NameBound<'_> {
    fn is_above(self, name: &[u8]) -> bool {
        match self {
            Self::Start => false,
            Self::End => true,
            Self::Before(bound) => name < bound,
            Self::After(bound) => name <= bound,
        }
    }
}

/// A walk through a range. A *position* counts members from the end of the set where it sets out.
pub(super) struct Walk<'a> {
    set: &'a View<'a>,
    near: NameBound<'a>,
    far: NameBound<'a>,
    is_reversed: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        set: &'a View<'a>,
        low: NameBound<'a>,
        high: NameBound<'a>,
        is_reversed: bool,
    ) -> Self {
        let (near, far) = if is_reversed { (high, low) } else { (low, high) };
        Self { set, near, far, is_reversed }
    }

    fn names_from(&self, position: usize) -> impl Iterator<Item = &'a [u8]> {
        let len = self.set.len();
        let ranks = if self.is_reversed { 0..len - position } else { position..len };
        directed(self.set.ranked(ranks), self.is_reversed).map(|(name, _)| name)
    }

    fn is_past(&self, bound: NameBound<'_>, name: &[u8]) -> bool {
        bound.is_above(name) == self.is_reversed
    }

    fn is_past_at(&self, bound: NameBound<'_>, position: usize) -> bool {
        self.names_from(position).next().is_none_or(|name| self.is_past(bound, name))
    }

    /// The first position from `start` on that is past `bound`, or else the set's length.
    fn search(&self, bound: NameBound<'_>, mut start: usize) -> usize {
        let mut end = self.set.len();
        if end <= SCANNED_MEMBERS_MAX {
            let short = self.names_from(start).take_while(|name| !self.is_past(bound, name));
            return start + short.count();
        }
        while start < end {
            let middle = start.midpoint(end);
            if self.is_past_at(bound, middle) { end = middle } else { start = middle + 1 }
        }
        start
    }

    /// Where the range starts. Like Redis, it first judges by the set's two ends whether it does.
    fn first(&self) -> Option<usize> {
        let last = self.set.len().checked_sub(1)?;
        let overlaps = self.is_past_at(self.near, last) && !self.is_past_at(self.far, 0);
        let first = overlaps.then(|| self.search(self.near, 0))?;
        (!self.is_past_at(self.far, first)).then_some(first)
    }

    /// It takes no time in proportion to the result.
    pub(super) fn count(&self) -> usize {
        self.first().map_or(0, |first| self.search(self.far, first) - first)
    }

    /// The positions of up to `taken` members, after `skipped` others.
    pub(super) fn positions(
        &self,
        skipped: usize,
        taken: usize,
        budget: &Budget,
    ) -> Result<Range<usize>, CommandError> {
        let Some(first) = self.first() else { return Ok(0..0) };
        let start = first.saturating_add(skipped).min(self.set.len());
        let count = match self.far {
            NameBound::Start | NameBound::End => taken.min(self.set.len() - start),
            far => {
                let names = self.names_from(start).take(taken);
                names
                    .take_while(|name| !self.is_past(far, name) && budget.affords(cost::ELEMENT))
                    .count()
            }
        };
        budget.check_allowance().map(|()| start..start + count)
    }
}
