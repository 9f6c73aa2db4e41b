use std::collections::BTreeMap;

use crate::LogPosition;

/// Which positions are decided, and what an engine keeps of those that came out of turn.
#[derive(Clone, Debug)]
pub(crate) struct Prefix<T> {
    end: LogPosition,
    ahead: BTreeMap<LogPosition, T>,
}

impl<T> Default for Prefix<T> {
    fn default() -> Self {
        Self { end: 0, ahead: BTreeMap::new() }
    }
}

impl<T> Prefix<T> {
    /// Every position up to this one is decided.
    pub(crate) fn end(&self) -> LogPosition {
        self.end
    }

    /// The highest position that is decided.
    pub(crate) fn furthest(&self) -> LogPosition {
        self.ahead.last_key_value().map_or(self.end, |(&position, _)| position)
    }

    pub(crate) fn is_decided(&self, position: LogPosition) -> bool {
        position <= self.end || self.ahead.contains_key(&position)
    }

    /// Returns whether the position is newly decided.
    pub(crate) fn insert(&mut self, position: LogPosition, kept: T) -> bool {
        position > self.end && self.ahead.insert(position, kept).is_none()
    }

    /// Returns whether that is beyond the end.
    pub(crate) fn skip_to(&mut self, position: LogPosition) -> bool {
        self.ahead.retain(|&later, _| later > position);
        let end = self.end.max(position);
        std::mem::replace(&mut self.end, end) < end
    }

    /// Moves the end on by one, if the next position is decided.
    pub(crate) fn grow(&mut self) -> Option<T> {
        self.ahead.remove(&(self.end + 1)).inspect(|_| self.end += 1)
    }
}
