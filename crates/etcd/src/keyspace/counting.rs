//! How many keys a range had at a revision, which each page of a list must tell.
//!
//! The ordered map counts the keys that exist now. For an earlier revision, all changes since must be undone, and there
//! are ever more of those while a long list goes on. So a member remembers what each page has left, and the next need
//! only count the keys from there to its own start. Those are none, unless other members have served pages between.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use super::history::History;
use crate::Revision;
use crate::span::Span;

/// So many lists can go on at a time.
const COUNTS_MAX: usize = 256;
const KEY_BYTES_MAX: usize = 1024;

/// How many keys there were from `first` to `end`, at a revision.
#[derive(Clone)]
struct KnownCount {
    at: Revision,
    first: Vec<u8>,
    end: Vec<u8>,
    count: usize,
}

/// The counts that recent pages have left, the latest last. Clones share them. They are this member's own, so no
/// command may use them: its work would then differ between members.
#[derive(Clone, Default)]
pub(super) struct KnownCounts(Arc<Mutex<VecDeque<KnownCount>>>);

impl KnownCounts {
    fn lock(&self) -> MutexGuard<'_, VecDeque<KnownCount>> {
        self.0.lock().expect("no holder of the counts panics")
    }

    /// The one whose span is the least that covers `span`.
    fn nearest(&self, span: Span<'_>, at: Revision) -> Option<KnownCount> {
        let covers = |it: &&KnownCount| it.at == at && it.end == span.1 && *it.first <= *span.0;
        self.lock().iter().filter(covers).max_by_key(|it| &it.first).cloned()
    }

    /// Notes that a page of `span` has ended with the key `last`, and that `count` keys follow.
    pub(super) fn remember(&self, span: Span<'_>, at: Revision, last: &[u8], count: usize) {
        if last.len().max(span.1.len()) <= KEY_BYTES_MAX {
            let mut counts = self.lock();
            counts.retain(|it| !(it.at == at && it.end == span.1 && *it.first <= *span.0));
            if counts.len() == COUNTS_MAX {
                counts.pop_front();
            }
            counts.push_back(KnownCount {
                at,
                first: [last, &[0]].concat(),
                end: span.1.into(),
                count,
            });
        }
    }
}

impl History {
    /// How many keys a scan of `span` at an earlier revision looks at.
    fn scan_length(&self, span: Span<'_>) -> usize {
        [&self.summary.live, &self.summary.dead].iter().map(|it| self.ranks(it, span).len()).sum()
    }

    /// It takes the shortest way that it knows.
    pub(super) fn count(&self, span: Span<'_>, at: Revision, known: Option<&KnownCounts>) -> usize {
        let revisions_since = (self.revision() - at) as usize;
        if let Some(known) = known.and_then(|it| it.nearest(span, at)) {
            let between = Span(&known.first, span.0);
            if between.0 == between.1 {
                return known.count;
            } else if self.scan_length(between) < revisions_since {
                return known.count.saturating_sub(self.count_by_heads(between, at));
            }
        }
        if revisions_since > self.scan_length(span) {
            return self.scan(span, at).count();
        }
        let mut count = self.count_live(span);
        let later = (at + 1..=self.revision()).rev().take_while(|_| !self.meter.is_spent());
        for event in later.flat_map(|it| self.events_of(it)) {
            match event.number {
                0 if span.contains(event.key) => count += 1,
                1 if span.contains(event.key) => count = count.saturating_sub(1),
                _ => {}
            }
        }
        count
    }
}
