//! What the etcd port counts, for its metrics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hedgerow::{Status, Timings};
use hedgerow_etcd::{Code, Error, Progress};

use super::LocalView;
use super::members::leader_of;
use super::methods::{METHODS, Method, Service};

/// One more than the highest of gRPC's codes.
const CODES: usize = 17;

/// The store keeps up to twice its contents and this much, to write into.
const STORE_SLACK_BYTES: u64 = 32 << 20;

/// The port's figures at one moment.
#[derive(Debug)]
pub struct Figures {
    /// The id of the member that etcd's API names as the leader.
    pub leader: Option<u64>,
    /// How far the history reaches.
    pub progress: Progress,
    /// How much data there is.
    pub sizes: Sizes,
    /// How many watchers this member has.
    pub watchers: usize,
    /// How many of those are behind.
    pub slow_watchers: usize,
    /// The size of all requests.
    pub received_bytes: u64,
    /// The size of all responses.
    pub sent_bytes: u64,
    /// The calls of each method.
    pub calls: Vec<CallFigures>,
    /// The round trips to each peer, by its id, as they were twice a second.
    pub round_trips: BTreeMap<u64, Timings>,
}

/// The sizes that etcd's tools compare with each other. Both keyspaces count.
#[derive(Debug)]
pub struct Sizes {
    /// The data, as the quota counts it.
    pub used_bytes: u64,
    /// That, and the space that the store has yet to give back.
    pub total_bytes: u64,
    /// The quota, if there is one.
    pub quota_bytes: Option<u64>,
}

/// The calls of one method.
#[derive(Clone, Debug, Default)]
pub struct CallFigures {
    /// Its gRPC service.
    pub service: &'static str,
    /// Its name.
    pub method: &'static str,
    /// `unary`, `server_stream` or `bidi_stream`.
    pub kind: &'static str,
    /// How many have begun.
    pub started: u64,
    /// How many have ended with each code.
    pub ended: [u64; CODES],
    /// How long those took.
    pub times: Timings,
}

/// The counters that calls and connections share.
pub(super) struct CallCounters {
    methods: Mutex<Vec<CallFigures>>,
    round_trips: Mutex<BTreeMap<u64, Timings>>,
    received_bytes: AtomicU64,
    sent_bytes: AtomicU64,
}

fn lock<T>(counters: &Mutex<T>) -> MutexGuard<'_, T> {
    counters.lock().expect("counting does not panic")
}

impl Default for CallCounters {
    fn default() -> Self {
        let blank = |method: &Method| CallFigures {
            service: method.group,
            method: method.name,
            kind: match method.service {
                Service::Stream(it) if it.is_bidirectional() => "bidi_stream",
                Service::Stream(_) => "server_stream",
                _ => "unary",
            },
            ..CallFigures::default()
        };
        let (round_trips, received_bytes, sent_bytes) = Default::default();
        Self {
            methods: Mutex::new(METHODS.iter().map(blank).collect()),
            round_trips,
            received_bytes,
            sent_bytes,
        }
    }
}

impl CallCounters {
    pub(super) fn count_received(&self, bytes: usize) {
        self.received_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn count_sent(&self, bytes: usize) {
        self.sent_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn sample_round_trips(&self, status: &Status) {
        let mut round_trips = lock(&self.round_trips);
        round_trips.retain(|&id, _| status.members.iter().any(|member| member.number() == id));
        for peer in status.members.iter().filter(|it| it.reachable && it.id != status.id) {
            round_trips
                .entry(peer.number())
                .or_default()
                .add(Duration::from_micros(peer.round_trip_us), false);
        }
    }
}

/// A call that is under way. It counts as cancelled if this is dropped before its end.
pub(super) struct CountedCall {
    view: Arc<LocalView>,
    method: usize,
    began: Instant,
    code: Code,
}

impl CountedCall {
    pub(super) fn begin(view: Arc<LocalView>, method: &Method) -> Self {
        lock(&view.calls.methods)[method.index()].started += 1;
        Self { view, method: method.index(), began: Instant::now(), code: Code::CANCELLED }
    }

    pub(super) fn end(mut self, error: Option<&Error>) {
        self.code = error.map_or(Code::OK, |error| error.code);
    }
}

impl Drop for CountedCall {
    fn drop(&mut self) {
        let figures = &mut lock(&self.view.calls.methods)[self.method];
        figures.ended[usize::from(self.code.0)] += 1;
        figures.times.add(self.began.elapsed(), self.code != Code::OK);
    }
}

impl LocalView {
    pub(super) fn sizes(&self, status: &Status) -> Sizes {
        let gauges = self.gauges.borrow();
        let unreturned =
            status.store_file_bytes.saturating_sub(2 * status.stored_bytes + STORE_SLACK_BYTES);
        Sizes {
            used_bytes: gauges.used_bytes,
            total_bytes: gauges.used_bytes + unreturned,
            quota_bytes: gauges.quota_bytes,
        }
    }

    /// How many calls have begun.
    pub fn calls_started(&self) -> u64 {
        lock(&self.calls.methods).iter().map(|method| method.started).sum()
    }

    /// The figures of the member that has this `status`.
    pub fn figures(&self, status: &Status) -> Figures {
        let (watchers, slow_watchers) =
            self.with_hub(|hub| (hub.watchers(), hub.watchers_behind()));
        let progress = self.gauges.borrow().progress;
        Figures {
            leader: leader_of(status).map(|it| it.number()),
            progress,
            sizes: self.sizes(status),
            watchers,
            slow_watchers,
            received_bytes: self.calls.received_bytes.load(Relaxed),
            sent_bytes: self.calls.sent_bytes.load(Relaxed),
            calls: lock(&self.calls.methods).clone(),
            round_trips: lock(&self.calls.round_trips).clone(),
        }
    }
}
