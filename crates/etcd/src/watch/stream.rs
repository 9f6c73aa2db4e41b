//! One client's watchers, and what waits to be sent to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;

use bytes::Bytes;
use hedgerow_machine::memory::{Account, Charge};
use prost::Message;

use super::runs::Runs;
use crate::proto::{Event, KeyValue, PageRequest, WatchCreate, WatchResponse};
use crate::span::Span;
use crate::{REQUEST_BYTES_MAX, Revision, header};

/// A stream with this much unsent gets no more. Its watchers fall behind, and read it again later.
const UNSENT_BYTES_MAX: usize = 1 << 20;

/// What a watcher takes beyond its keys.
const WATCHER_BYTES: usize = 512;

/// A [`WatchResponse`], encoded, in pieces that other streams may share.
#[derive(Debug)]
pub struct EncodedResponse(pub Vec<Bytes>);

impl EncodedResponse {
    /// The response itself.
    pub fn decode(&self) -> WatchResponse {
        WatchResponse::decode(&self.0.concat()[..]).expect("the hub has encoded it")
    }
}

fn bytes_of(pieces: &[Bytes]) -> usize {
    pieces.iter().map(Bytes::len).sum()
}

pub(super) fn weight(options: &WatchCreate) -> usize {
    WATCHER_BYTES + options.key.len() + options.range_end.len()
}

/// One watch of some keys, and how far it has come.
pub(super) struct Watcher {
    pub(super) options: WatchCreate,
    /// It wants nothing before this revision.
    pub(super) next: Revision,
    /// Whether it has had no event since the last periodic notice was due.
    pub(super) is_quiet: bool,
    /// Whether it is behind only because a revision came in pieces.
    pub(super) is_excused: bool,
    /// How many events of revision `next` it has been offered in pieces, and the runs of those that it wants. A
    /// client gets a revision only whole.
    offered: u32,
    gathered: Vec<Bytes>,
}

impl Watcher {
    pub(super) fn new(options: WatchCreate, next: Revision) -> Self {
        Self { options, next, is_quiet: true, is_excused: false, offered: 0, gathered: Vec::new() }
    }

    /// The page that it needs next, if it is behind.
    pub(super) fn past_page(&self) -> PageRequest {
        PageRequest {
            first: self.next,
            is_live: false,
            is_excused: self.is_excused,
            skipped: self.offered,
        }
    }

    /// Whether it can use the answer to `request`, if that has its next revision.
    pub(super) fn can_use(&self, request: PageRequest) -> bool {
        (self.is_excused, self.offered) == (request.is_excused, request.skipped)
    }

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
    waker: Waker,
    unsent: VecDeque<EncodedResponse>,
    unsent_bytes: usize,
    account: Account,
    /// For the watchers, and the lists of the runs that they hold.
    own: Charge,
    /// For the runs themselves.
    shared: Charge,
}

impl Stream {
    pub(super) fn new(waker: Waker, account: Account) -> Self {
        Self {
            watchers: BTreeMap::new(),
            ended: Vec::new(),
            behind: BTreeSet::new(),
            next_id: 0,
            awaited: None,
            waker,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            own: Charge::own(&account),
            shared: Charge::share(&account),
            account,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.unsent_bytes < UNSENT_BYTES_MAX && !self.account.is_cut_off()
    }

    /// Returns whether there is memory for a watcher with these options, which must then be added.
    pub(super) fn reserve(&mut self, options: &WatchCreate) -> bool {
        self.own.try_set(self.own.bytes() + weight(options))
    }

    pub(super) fn remove(&mut self, id: i64) -> Option<Watcher> {
        let watcher = self.watchers.remove(&id)?;
        self.behind.remove(&(watcher.next, id));
        self.own.set(self.own.bytes() - weight(&watcher.options));
        self.release(&watcher.gathered);
        Some(watcher)
    }

    fn hold(&mut self, pieces: &[Bytes]) {
        self.own.set(self.own.bytes() + size_of_val(pieces));
        self.shared.set(self.shared.bytes() + bytes_of(pieces));
    }

    fn release(&mut self, pieces: &[Bytes]) {
        self.own.set(self.own.bytes() - size_of_val(pieces));
        self.shared.set(self.shared.bytes() - bytes_of(pieces));
    }

    pub(super) fn send(&mut self, response: &WatchResponse) {
        self.send_with(response, &[]);
    }

    /// The `runs` must be held already.
    fn send_with(&mut self, response: &WatchResponse, runs: &[Bytes]) {
        let mut pieces = vec![Bytes::from(response.encode_to_vec())];
        self.hold(&pieces);
        pieces.extend_from_slice(runs);
        self.unsent_bytes += bytes_of(&pieces);
        self.unsent.push_back(EncodedResponse(pieces));
        self.waker.wake_by_ref();
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent.len()
    }

    pub(super) fn take(&mut self) -> Option<EncodedResponse> {
        let response = self.unsent.pop_front()?;
        self.unsent_bytes -= bytes_of(&response.0);
        self.release(&response.0);
        if self.unsent.is_empty() {
            self.ended.clear();
        }
        Some(response)
    }

    fn watcher(&mut self, id: i64) -> &mut Watcher {
        self.watchers.get_mut(&id).expect("only a watcher gets events")
    }

    /// Keeps the events at those `places` of a page for a watcher.
    pub(super) fn gather(&mut self, id: i64, places: &[usize], runs: &mut Runs<'_>) {
        let runs = runs.encode(places, self.watcher(id).options.prev_kv, self.account.budget());
        self.hold(&runs);
        self.watcher(id).gathered.extend(runs);
    }

    /// Whether the budget has room for the events at those `places` too, which it has once larger clients have gone.
    pub(super) fn has_memory_for(&self, id: i64, places: &[usize], runs: &Runs<'_>) -> bool {
        let shows_previous = self.watchers[&id].options.prev_kv;
        Charge::own(&self.account).try_set(runs.bytes(places, shows_previous))
    }

    /// The watcher has been offered that many events of its next revision, which has more.
    pub(super) fn end_piece(&mut self, id: i64, offered: u32) {
        self.watcher(id).offered = offered;
    }

    /// Sends what a watcher has gathered, which is all that it wants through revision `last`.
    pub(super) fn deliver(&mut self, id: i64, last: Revision) {
        let watcher = self.watcher(id);
        let (gathered, may_fragment) =
            (std::mem::take(&mut watcher.gathered), watcher.options.fragment);
        watcher.is_quiet &= gathered.is_empty();
        watcher.next = watcher.next.max(last + 1);
        watcher.offered = 0;
        let mut rest = &gathered[..];
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |run: &&Bytes| {
                bytes += run.len();
                !may_fragment || bytes < REQUEST_BYTES_MAX
            };
            let runs;
            (runs, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let (header, fragment) = (header(last), !rest.is_empty());
            self.send_with(
                &WatchResponse { header, watch_id: id, fragment, ..Default::default() },
                runs,
            );
        }
    }
}
