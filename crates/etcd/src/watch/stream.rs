//! One client's watchers, and what waits to be sent to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;

use prost::Message;

use crate::proto::{Event, KeyValue, WatchCreate, WatchResponse};
use crate::span::Span;
use crate::{REQUEST_BYTES_MAX, Revision, header};

/// A stream with this much unsent gets no more. Its watchers fall behind, and read it again later.
const UNSENT_BYTES_MAX: usize = 1 << 20;

/// One watch of some keys, and how far it has come.
pub(super) struct Watcher {
    pub(super) options: WatchCreate,
    /// It wants nothing before this revision.
    pub(super) next: Revision,
    /// Whether it has had no event since the last periodic notice was due.
    pub(super) is_quiet: bool,
}

impl Watcher {
    pub(super) fn span(&self) -> Span<'_> {
        Span(&self.options.key, &self.options.range_end)
    }

    pub(super) fn wants(&self, event: &Event) -> bool {
        // Each filter has the number of the kind that it leaves out.
        let is_wanted =
            |kv: &KeyValue| kv.mod_revision >= self.next && self.span().contains(&kv.key);
        event.kv.as_ref().is_some_and(is_wanted) && !self.options.filters.contains(&event.r#type)
    }
}

/// One call of Watch: its watchers, and its unsent responses.
#[derive(Default)]
pub(super) struct Stream {
    pub(super) watchers: BTreeMap<i64, Watcher>,
    /// The options of watchers that have ended, while their events may still be unsent.
    pub(super) ended: Vec<WatchCreate>,
    /// Those that the live pages are of no use to, by their next revision.
    pub(super) behind: BTreeSet<(Revision, i64)>,
    /// No lower id is given out again.
    pub(super) next_id: i64,
    /// The client waits to hear that all its watchers have come this far.
    pub(super) awaited: Option<Revision>,
    /// Woken whenever there is a response.
    pub(super) waker: Option<Waker>,
    unsent: VecDeque<Vec<u8>>,
    unsent_bytes: usize,
}

impl Stream {
    pub(super) fn has_room(&self) -> bool {
        self.unsent_bytes < UNSENT_BYTES_MAX
    }

    /// It is encoded at once, so it keeps no page in memory.
    pub(super) fn send(&mut self, response: &WatchResponse) {
        self.unsent.push_back(response.encode_to_vec());
        self.unsent_bytes += self.unsent.back().map_or(0, Vec::len);
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    pub(super) fn take(&mut self) -> Option<Vec<u8>> {
        let response = self.unsent.pop_front()?;
        self.unsent_bytes -= response.len();
        if self.unsent.is_empty() {
            self.ended.clear();
        }
        Some(response)
    }

    /// `events` are all that the watcher wants through revision `last`.
    pub(super) fn deliver<'a>(
        &mut self,
        id: i64,
        events: impl Iterator<Item = &'a Event>,
        last: Revision,
    ) {
        let watcher = self.watchers.get_mut(&id).expect("only a watcher gets events");
        let WatchCreate { prev_kv, fragment, .. } = watcher.options;
        let mut events = events.peekable();
        watcher.is_quiet &= events.peek().is_none();
        watcher.next = watcher.next.max(last + 1);
        while events.peek().is_some() {
            let mut response =
                WatchResponse { header: header(last), watch_id: id, ..Default::default() };
            let mut bytes = 0;
            while let Some(event) = events.next_if(|it| {
                !fragment || bytes == 0 || bytes + it.encoded_len() < REQUEST_BYTES_MAX
            }) {
                let shown = Event {
                    prev_kv: event.prev_kv.clone().filter(|_| prev_kv),
                    kv: event.kv.clone(),
                    ..*event
                };
                bytes += shown.encoded_len();
                response.events.push(shown);
            }
            response.fragment = events.peek().is_some();
            self.send(&response);
        }
    }
}
