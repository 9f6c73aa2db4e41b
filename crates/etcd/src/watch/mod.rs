//! One member's watchers, without I/O.
//!
//! Events are never queued for a watcher: the keyspace's history is the queue. The hub gets it in
//! *live* pages, each once for all the watchers that have kept up. Those come as the keyspace's events, and
//! the hub asks only for what it has missed. A watcher that starts in the
//! past, or whose stream is full, is *behind*: it remembers only its next revision, and gets pages
//! of the past when there is room. So it has every event in order, or finds them compacted.

mod by_key;
mod index;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::task::Waker;

use self::by_key::ByKey;
use self::index::Index;
use self::stream::{Stream, Watcher};
use crate::proto::{Admission, Event, Page, PageRequest, WatchCreate, WatchResponse};
use crate::span::Span;
use crate::{Error, Revision, header};

/// For the keys of all watchers, with [`WATCHER_BYTES`] more for each. Users who may write no key
/// get no further watcher once half of it is taken, since writers need watchers to wait for locks.
const WATCHERS_BYTES_MAX: usize = 256 << 20;
const WATCHER_BYTES: usize = 512;

/// In a response, it stands for all watchers of a stream or for one that was refused.
const NO_WATCHER: i64 = -1;

/// One call of Watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(u64);

type WatcherId = (StreamId, i64);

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

fn weight(options: &WatchCreate) -> usize {
    WATCHER_BYTES + options.key.len() + options.range_end.len()
}

impl Hub {
    /// Opens a stream, which wakes `waker` whenever it has a response.
    pub fn open(&mut self, waker: Waker) -> StreamId {
        self.opened += 1;
        let id = StreamId(self.opened);
        self.streams.entry(id).or_default().waker = Some(waker);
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

    /// The stream's next response, encoded.
    pub fn take(&mut self, stream: StreamId) -> Option<Vec<u8>> {
        self.stream(stream).take()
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
            _ => is_full.then(|| Error::TOO_MANY_WATCHERS.to_string()),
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
        let next =
            if options.start_revision == 0 { revision + 1 } else { options.start_revision.max(-1) };
        // The request's buffer may be far larger than its keys.
        (options.key, options.range_end) =
            (options.key.to_vec().into(), options.range_end.to_vec().into());
        options.filters = [0, 1].into_iter().filter(|it| options.filters.contains(it)).collect();
        self.bytes += weight(&options);
        self.stream(stream_id).watchers.insert(id, Watcher { options, next, is_quiet: true });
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
        is_needed.then_some(PageRequest { first: self.revision + 1, is_live: true })
    }

    /// Whether any watcher is behind.
    pub fn is_lagging(&self) -> bool {
        !self.lagging.is_empty()
    }

    /// Whether no stream is open.
    pub fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    /// A page for watchers that are behind and have room. The streams take turns.
    pub fn past_page(&mut self) -> Option<PageRequest> {
        let later = self.lagging.range((Bound::Excluded(StreamId(self.turn)), Bound::Unbounded));
        let mut streams = later.chain(&self.lagging).map(|id| (id, &self.streams[id]));
        let (id, first) = streams
            .find_map(|(id, it)| Some((id, it.behind.first().filter(|_| it.has_room())?.0)))?;
        self.turn = id.0;
        Some(PageRequest { first, is_live: false })
    }

    /// Takes a page that it has asked for, or that has come as an event.
    pub fn on_page(&mut self, request: PageRequest, page: &Page) {
        match request.is_live {
            true if request.first > self.revision + 1 => {}
            true if page.compact_revision > self.revision + 1 => {
                self.skip_to(page.compact_revision)
            }
            true if page.last > self.revision => self.on_live_page(page),
            true => {}
            false => {
                // No watcher may get ahead of the notices of progress.
                let events = ByKey::new(&page.events, page.last.min(self.revision));
                for id in Vec::from_iter(self.lagging.iter().copied()) {
                    self.on_past_page(id, request.first, page, &events);
                }
            }
        }
        self.report_progress();
    }

    fn on_live_page(&mut self, page: &Page) {
        let mut wanted = BTreeMap::<WatcherId, Vec<_>>::new();
        // A page that was asked for may overlap one that has come as an event.
        let is_new =
            |event: &&Event| event.kv.as_ref().is_some_and(|kv| kv.mod_revision > self.revision);
        for event in page.events.iter().filter(is_new) {
            for id in self.index.candidates(event.kv.as_ref().map_or(&[], |kv| &kv.key)) {
                if self.streams[&id.0].watchers[&id.1].wants(event) {
                    wanted.entry(id).or_default().push(event);
                }
            }
        }
        let before = std::mem::replace(&mut self.revision, page.last);
        for (id, events) in wanted {
            let stream = self.stream(id.0);
            if stream.has_room() {
                stream.deliver(id.1, events.into_iter(), page.last);
            } else {
                stream.watchers.entry(id.1).and_modify(|it| it.next = it.next.max(before + 1));
                self.file(id);
            }
        }
    }

    fn on_past_page(&mut self, stream_id: StreamId, first: Revision, page: &Page, events: &ByKey) {
        let behind = self.streams[&stream_id].behind.iter().copied();
        if page.compact_revision > 0 {
            let lost = Vec::from_iter(behind.take_while(|it| it.0 < page.compact_revision));
            return lost
                .into_iter()
                .for_each(|(_, id)| self.end((stream_id, id), page.compact_revision));
        }
        let last = events.last;
        let served =
            Vec::from_iter(behind.skip_while(|it| it.0 < first).take_while(|it| it.0 <= last));
        for (next, id) in served {
            let stream = self.stream(stream_id);
            if !stream.has_room() {
                break;
            }
            let wanted = events.wanted_by(&stream.watchers[&id]);
            stream.behind.remove(&(next, id));
            stream.deliver(id, wanted, last);
            self.file((stream_id, id));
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
        let watcher = &stream.watchers[&number];
        let is_live = watcher.next > self.revision;
        self.index.set(watcher.span().prefix(), id, is_live);
        if !is_live {
            stream.behind.insert((watcher.next, number));
            self.lagging.insert(stream_id);
        }
    }

    fn remove(&mut self, id: WatcherId) -> Option<Watcher> {
        let stream = self.stream(id.0);
        let watcher = stream.watchers.remove(&id.1)?;
        stream.behind.remove(&(watcher.next, id.1));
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
