//! One member's watchers, without I/O.
//!
//! Events are never queued for a watcher: the keyspace's history is the queue. The hub gets it in
//! *live* pages, each once for all the watchers that have kept up. Those come as the keyspace's events, and
//! the hub asks only for what it has missed. A watcher that starts in the
//! past, or whose stream is full, is *behind*: it remembers only its next revision, and gets pages
//! of the past when there is room. So it has every event in order, or finds them compacted.
//!
//! A large revision comes in pieces, as pages of the past. All watchers fall behind for it, and each gathers the events
//! that it wants until the revision is whole.

mod by_key;
mod index;
mod runs;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::task::Waker;

use hedgerow_machine::memory::Account;

use self::by_key::ByKey;
use self::index::Index;
use self::runs::Runs;
pub use self::stream::EncodedResponse;
use self::stream::{Stream, Watcher, weight};
use crate::proto::{Admission, Event, Page, PageRequest, WatchCreate, WatchResponse};
use crate::span::Span;
use crate::{Error, Revision, header};

/// For the weight of all watchers, which bounds the work of an event. Users who may write no key
/// get no further watcher once half of it is taken, since writers need watchers to wait for locks.
const WATCHERS_BYTES_MAX: usize = 256 << 20;

/// In a response, it stands for all watchers of a stream or for one that was refused.
const NO_WATCHER: i64 = -1;

/// One call of Watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(u64);

type WatcherId = (StreamId, i64);

/// A page of the past, made ready for many watchers.
struct PastPage<'a> {
    request: PageRequest,
    page: &'a Page,
    /// The last revision whose events they are offered.
    last: Revision,
    by_key: ByKey<'a>,
    runs: Runs<'a>,
}

/// Tell it what clients ask, read the pages that it wants, and [`take`](Self::take) its responses.
#[derive(Default)]
pub struct Hub {
    /// The watchers that are not behind have had all through this.
    revision: Revision,
    streams: BTreeMap<StreamId, Stream>,
    opened: u64,
    /// Of those that are not behind.
    index: Index,
    bytes: usize,
    /// The streams that have watchers behind, and the one whose turn it last was.
    lagging: BTreeSet<StreamId>,
    turn: u64,
    /// Those that wait for a notice of progress.
    awaiting: BTreeSet<StreamId>,
}

impl Hub {
    /// Opens a stream, which wakes `waker` whenever it has a response. Its memory counts against `account`.
    pub fn open(&mut self, waker: Waker, account: Account) -> StreamId {
        self.opened += 1;
        let id = StreamId(self.opened);
        self.streams.insert(id, Stream::new(waker, account));
        id
    }

    /// Ends its watchers.
    pub fn close(&mut self, stream: StreamId) {
        let ids = Vec::from_iter(self.stream(stream).watchers.keys().copied());
        ids.into_iter().for_each(|id| _ = self.remove((stream, id)));
        self.streams.remove(&stream);
        self.lagging.remove(&stream);
        self.awaiting.remove(&stream);
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.streams.get_mut(&id).expect("no stream is used once it is closed")
    }

    /// The stream's next response.
    pub fn take(&mut self, stream: StreamId) -> Option<EncodedResponse> {
        self.stream(stream).take()
    }

    /// How many responses wait to be taken.
    pub fn unsent(&mut self, stream: StreamId) -> usize {
        self.stream(stream).unsent()
    }

    /// The options of every watcher whose events the stream may yet yield.
    pub fn watched(&mut self, stream: StreamId) -> Vec<WatchCreate> {
        let Stream { watchers, ended, .. } = self.stream(stream);
        watchers.values().map(|watcher| &watcher.options).chain(&*ended).cloned().collect()
    }

    /// `admission` is what [`Op::MayRead`](crate::Op::MayRead) made of `options`.
    pub fn create(
        &mut self,
        stream_id: StreamId,
        mut options: WatchCreate,
        admission: Result<Admission, Error>,
    ) {
        let Admission { header: admitted_at, is_reader } = admission.clone().unwrap_or_default();
        let revision = admitted_at.map_or(self.revision, |it| it.revision);
        let bytes_max = if is_reader { WATCHERS_BYTES_MAX / 2 } else { WATCHERS_BYTES_MAX };
        let is_full = self.bytes + weight(&options) > bytes_max;
        self.skip_unwatched(revision);
        let stream = self.stream(stream_id);
        let refusal = match admission {
            _ if options.start_revision < 0 => Some(Error::COMPACTED.to_string()),
            Err(Error { code, message }) => Some(format!(
                "rpc error: code = {} desc = {message}",
                code.name_and_http_status().0
            )),
            _ if Span(&options.key, &options.range_end).is_empty() => {
                Some("mvcc: watcher range is empty".into())
            }
            _ if options.watch_id != 0 && stream.watchers.contains_key(&options.watch_id) => {
                Some("mvcc: duplicate watch ID provided on the WatchStream".into())
            }
            _ => {
                (is_full || !stream.reserve(&options)).then(|| Error::TOO_MANY_WATCHERS.to_string())
            }
        };
        let created =
            WatchResponse { header: header(revision), created: true, ..Default::default() };
        if let Some(cancel_reason) = refusal {
            return stream.send(&WatchResponse {
                watch_id: NO_WATCHER,
                canceled: true,
                cancel_reason,
                ..created
            });
        }
        let mut id = options.watch_id;
        if id == 0 {
            id =
                (stream.next_id..).find(|it| !stream.watchers.contains_key(it)).unwrap_or_default();
            stream.next_id = id + 1;
        }
        stream.send(&WatchResponse { watch_id: id, ..created });
        let next = if options.start_revision == 0 { revision + 1 } else { options.start_revision };
        // The request's buffer may be far larger than its keys.
        (options.key, options.range_end) =
            (options.key.to_vec().into(), options.range_end.to_vec().into());
        options.filters = [0, 1].into_iter().filter(|it| options.filters.contains(it)).collect();
        self.bytes += weight(&options);
        self.stream(stream_id).watchers.insert(id, Watcher::new(options, next));
        self.file((stream_id, id));
    }

    fn skip_unwatched(&mut self, revision: Revision) {
        if self.bytes == 0 {
            self.revision = self.revision.max(revision);
        }
    }

    /// Ends a watcher, if there is one of that id.
    pub fn cancel(&mut self, stream: StreamId, id: i64) {
        self.end((stream, id), 0);
        self.report_progress();
    }

    /// Tells the client once all its watchers have come to `revision`, or further.
    pub fn request_progress(&mut self, id: StreamId, revision: Revision) {
        self.skip_unwatched(revision);
        let stream = self.stream(id);
        // Moving an earlier request on could put the notice off for ever.
        stream.awaited = stream.awaited.or(Some(revision));
        self.awaiting.insert(id);
        self.report_progress();
    }

    /// Gives a notice to each watcher that asked for them, and has had no event since the last call.
    pub fn notify_quiet(&mut self) {
        for stream in self.streams.values_mut() {
            let mut due = Vec::new();
            for (&id, watcher) in
                stream.watchers.iter_mut().filter(|(_, it)| it.options.progress_notify)
            {
                let is_live = !stream.behind.contains(&(watcher.next, id))
                    && watcher.next <= self.revision + 1;
                due.extend(
                    (std::mem::replace(&mut watcher.is_quiet, true) && is_live).then_some(id),
                );
            }
            for watch_id in due {
                if stream.has_room() {
                    stream.send(&WatchResponse {
                        header: header(self.revision),
                        watch_id,
                        ..Default::default()
                    });
                }
            }
        }
    }

    /// The next live page, if any watcher lacks one of a member that has come to `revision`.
    pub fn live_page(&self, revision: Revision) -> Option<PageRequest> {
        let is_needed = (self.bytes > 0 || !self.awaiting.is_empty()) && revision > self.revision;
        is_needed.then_some(PageRequest::live(self.revision + 1))
    }

    /// Whether any watcher is behind.
    pub fn is_lagging(&self) -> bool {
        !self.lagging.is_empty()
    }

    /// How many watchers there are.
    pub fn watchers(&self) -> usize {
        self.streams.values().map(|stream| stream.watchers.len()).sum()
    }

    /// How many of those are behind.
    pub fn watchers_behind(&self) -> usize {
        self.lagging.iter().map(|id| self.streams[id].behind.len()).sum()
    }

    /// Whether no stream is open.
    pub fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    /// A page for watchers that are behind and have room. The streams take turns.
    pub fn past_page(&mut self) -> Option<PageRequest> {
        let later = self.lagging.range((Bound::Excluded(StreamId(self.turn)), Bound::Unbounded));
        let mut streams = later.chain(&self.lagging).map(|id| (id, &self.streams[id]));
        let (id, request) = streams.find_map(|(id, stream)| {
            let (_, furthest_behind) = stream.behind.first().filter(|_| stream.has_room())?;
            Some((id, stream.watchers[furthest_behind].past_page()))
        })?;
        self.turn = id.0;
        Some(request)
    }

    /// Takes a page that it has asked for, or that has come as an event.
    pub fn on_page(&mut self, request: PageRequest, page: &Page) {
        match request.is_live {
            true if request.first > self.revision + 1 => {}
            true if page.compact_revision > self.revision + 1 => {
                self.skip_to(page.compact_revision)
            }
            true if page.last > self.revision => self.on_live_page(page),
            true if page.next_event > 0 && page.last == self.revision => self.fall_behind(),
            true => {}
            false => {
                // No watcher may get ahead of the notices of progress.
                let last =
                    if page.next_event > 0 { request.first } else { page.last.min(self.revision) };
                let (by_key, runs) = (ByKey::new(&page.events, last), Runs::of(&page.events));
                let mut page = PastPage { request, page, last, by_key, runs };
                for id in Vec::from_iter(self.lagging.iter().copied()) {
                    self.on_past_page(id, &mut page);
                }
            }
        }
        self.report_progress();
    }

    fn on_live_page(&mut self, page: &Page) {
        let mut wanted = BTreeMap::<WatcherId, Vec<_>>::new();
        // A page that was asked for may overlap one that has come as an event.
        let is_new =
            |event: &Event| event.kv.as_ref().is_some_and(|kv| kv.mod_revision > self.revision);
        for (place, event) in page.events.iter().enumerate().filter(|(_, event)| is_new(event)) {
            for id in self.index.candidates(event.kv.as_ref().map_or(&[], |kv| &kv.key)) {
                if self.streams[&id.0].watchers[&id.1].wants(event) {
                    wanted.entry(id).or_default().push(place);
                }
            }
        }
        let before = std::mem::replace(&mut self.revision, page.last);
        let mut runs = Runs::of(&page.events);
        for (id, places) in wanted {
            let stream = self.stream(id.0);
            if stream.has_room() {
                stream.gather(id.1, &places, &mut runs);
                stream.deliver(id.1, page.last);
            } else {
                stream.watchers.entry(id.1).and_modify(|it| it.next = it.next.max(before + 1));
                self.file(id);
            }
        }
    }

    /// Passes the next revision, which comes in pieces, and leaves it to the watchers to catch up.
    fn fall_behind(&mut self) {
        self.revision += 1;
        let mut left = Vec::new();
        for (&stream_id, stream) in &mut self.streams {
            for (&id, watcher) in &mut stream.watchers {
                if watcher.next <= self.revision && !stream.behind.contains(&(watcher.next, id)) {
                    watcher.next = self.revision;
                    watcher.is_excused = true;
                    left.push((stream_id, id));
                }
            }
        }
        left.into_iter().for_each(|id| self.file(id));
    }

    fn on_past_page(&mut self, stream_id: StreamId, past: &mut PastPage<'_>) {
        let PastPage { request, page, last, .. } = *past;
        let Stream { behind, watchers, .. } = &self.streams[&stream_id];
        let can_use = |(_, id): &(Revision, i64)| watchers[id].can_use(request);
        if page.compact_revision > 0 {
            let lost = behind.range(..(page.compact_revision, i64::MIN)).copied();
            return Vec::from_iter(lost.filter(can_use))
                .into_iter()
                .for_each(|(_, id)| self.end((stream_id, id), page.compact_revision));
        }
        let within =
            behind.range((request.first, i64::MIN)..).copied().take_while(|it| it.0 <= last);
        for (next, id) in Vec::from_iter(within.filter(can_use)) {
            let stream = self.stream(stream_id);
            if !stream.has_room() {
                break;
            }
            let wanted = past.by_key.wanted_by(&stream.watchers[&id]);
            // If it were cut off instead, its client would come back for the same revision for ever.
            if request.skipped > 0 && !stream.has_memory_for(id, &wanted, &past.runs) {
                self.end((stream_id, id), next + 1);
                continue;
            }
            stream.gather(id, &wanted, &mut past.runs);
            if page.next_event > 0 {
                stream.end_piece(id, page.next_event);
            } else {
                stream.behind.remove(&(next, id));
                stream.deliver(id, last);
                self.file((stream_id, id));
            }
        }
        if self.streams[&stream_id].behind.is_empty() {
            self.lagging.remove(&stream_id);
        }
    }

    /// Everything before `oldest` went before the hub could read it.
    fn skip_to(&mut self, oldest: Revision) {
        let all = self.streams.iter().flat_map(|(&stream, it)| {
            it.watchers.iter().filter(|(_, it)| it.next < oldest).map(move |(&id, _)| (stream, id))
        });
        Vec::from_iter(all).into_iter().for_each(|id| self.end(id, oldest));
        self.revision = oldest - 1;
    }

    /// Puts a watcher whose next revision is exact among those that are behind, or those that are not.
    fn file(&mut self, id @ (stream_id, number): WatcherId) {
        let stream = self.streams.get_mut(&stream_id).expect("a watcher has a stream");
        let watcher = stream.watchers.get_mut(&number).expect("it has not ended");
        let is_live = watcher.next > self.revision;
        watcher.is_excused &= !is_live;
        self.index.set(watcher.span().prefix(), id, is_live);
        if !is_live {
            stream.behind.insert((watcher.next, number));
            self.lagging.insert(stream_id);
        }
    }

    fn remove(&mut self, id: WatcherId) -> Option<Watcher> {
        let watcher = self.stream(id.0).remove(id.1)?;
        self.index.set(watcher.span().prefix(), id, false);
        self.bytes -= weight(&watcher.options);
        Some(watcher)
    }

    fn end(&mut self, id: WatcherId, compact_revision: Revision) {
        if let Some(watcher) = self.remove(id) {
            self.stream(id.0).ended.push(watcher.options);
            let (header, watch_id) = (header(self.revision), id.1);
            let response = WatchResponse {
                header,
                watch_id,
                canceled: true,
                compact_revision,
                ..Default::default()
            };
            self.stream(id.0).send(&response);
        }
    }

    fn report_progress(&mut self) {
        self.awaiting.retain(|id| {
            let stream = self.streams.get_mut(id).expect("a stream that is closed awaits nothing");
            // A client takes up again after the notice, which must not be before a watcher's start.
            let is_due = stream.behind.is_empty()
                && stream.awaited <= Some(self.revision)
                && stream.watchers.values().all(|watcher| watcher.next <= self.revision + 1);
            if is_due {
                stream.awaited = None;
                stream.send(&WatchResponse {
                    header: header(self.revision),
                    watch_id: NO_WATCHER,
                    ..Default::default()
                });
            }
            !is_due
        });
    }
}
