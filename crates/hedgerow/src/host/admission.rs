//! Keeps a node's queue short under overload, so that the excess waits with its callers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::requester::Requester;
use super::unloaded_round::{Load, UnloadedRound};

/// Callers wait while this much is in unanswered requests, or less if memory is short.
const UNANSWERED_BYTES_MAX: usize = 256 << 20;

/// Requests whose replies workers build count against this instead, so that they keep no others out. Each holds a
/// clone of the state too.
const SLOW_BYTES_MAX: usize = 512 << 20;
const SLOW_OVERHEAD_BYTES: usize = 64 << 10;

/// The largest request leaves this much for others.
const SHARED_RESERVE_BYTES: usize = 1 << 20;

/// What a request costs beyond its bytes, which bounds the number of empty ones.
const REQUEST_OVERHEAD_BYTES: usize = 512;

/// No request takes more of the window than this.
const REQUEST_SHARE_BYTES_MAX: usize = 16 << 10;

/// The window always has room for one request that is being applied, and one on its way.
const WINDOW_BYTES_MIN: usize = 2 * REQUEST_SHARE_BYTES_MAX;

/// The window at the start, when a quorum returns, and when only light clients have been served for a while.
const FIRST_WINDOW_BYTES: usize = 16 * REQUEST_SHARE_BYTES_MAX;

/// A request this small needs no room in the window. Its connection's own limit bounds how many there are.
const SMALL_BYTES_MAX: usize = 1 << 10;

/// The window is right if its requests take this long, and this many rounds.
const QUEUE_TIME: Duration = Duration::from_millis(120);
const QUEUE_ROUNDS: u32 = 4;

/// A light client's small request waits behind all that are in the window. So for this long after one, the
/// window is right if its requests take this long, and this many rounds. Where those are short, that costs a flood
/// about half of its throughput.
const SHARING_LASTS: Duration = Duration::from_millis(250);
const SHARED_QUEUE_TIME: Duration = Duration::from_micros(500);
const SHARED_QUEUE_ROUNDS: u32 = 2;

/// After this long without use, the window is taken to add nothing to a round.
const CALM_AFTER: Duration = Duration::from_secs(1);

/// The callers' side.
#[derive(Clone, Debug)]
pub(crate) struct Admission {
    memory: Arc<Semaphore>,
    /// Small requests have as much again, so that they never wait behind a large one.
    small_memory: Arc<Semaphore>,
    memory_bytes: usize,
    window: Arc<Semaphore>,
    /// Only the holders of these two wait for the window, so heavy and light clients take turns at it.
    heavy_turn: Arc<Mutex<()>>,
    light_turn: Arc<Mutex<()>>,
    /// Of all requests so far.
    offered_bytes: Arc<AtomicU64>,
}

/// A request's room, until it is answered.
pub(crate) struct Ticket {
    memory: OwnedSemaphorePermit,
    window: Option<(OwnedSemaphorePermit, Instant)>,
    /// Whether it is of a light client that sends only small requests.
    wants_short_queue: bool,
    /// Its part of the replies that its client is owed.
    owed: Option<OwnedSemaphorePermit>,
    pub(super) requester: Option<Arc<Requester>>,
}

/// The node's side, which sizes the window by how long requests take.
pub(crate) struct Window {
    permits: Arc<Semaphore>,
    slow_memory: Arc<Semaphore>,
    bytes: usize,
    /// Permits that are out, and are not to come back.
    excess: usize,
    /// `None` without a quorum.
    round_time: Option<Duration>,
    unloaded_round: UnloadedRound,
    period_start: Instant,
    /// Of this period. A queue that stands slows even the quickest, where a hiccup does not.
    quickest: Duration,
    was_full: bool,
    /// Until when the queue is kept short for light clients.
    shared_until: Instant,
}

/// Unanswered requests take no more than `memory_bytes`, but for a single one that is larger.
pub(crate) fn open(memory_bytes: usize) -> (Admission, Window) {
    let window = Arc::new(Semaphore::new(FIRST_WINDOW_BYTES));
    let node_side = Window {
        permits: window.clone(),
        slow_memory: Arc::new(Semaphore::new(SLOW_BYTES_MAX)),
        bytes: FIRST_WINDOW_BYTES,
        excess: 0,
        round_time: Some(Duration::ZERO),
        unloaded_round: UnloadedRound::default(),
        period_start: Instant::now(),
        quickest: Duration::MAX,
        was_full: false,
        shared_until: Instant::now(),
    };
    let memory_bytes = UNANSWERED_BYTES_MAX.min(memory_bytes);
    (
        Admission {
            memory: Arc::new(Semaphore::new(memory_bytes + SHARED_RESERVE_BYTES)),
            small_memory: Arc::new(Semaphore::new(memory_bytes)),
            memory_bytes,
            window,
            heavy_turn: Arc::default(),
            light_turn: Arc::default(),
            offered_bytes: Arc::default(),
        },
        node_side,
    )
}

async fn take(semaphore: &Arc<Semaphore>, bytes: usize) -> OwnedSemaphorePermit {
    let permit = semaphore.clone().acquire_many_owned(bytes as u32).await;
    permit.expect("the semaphore is never closed")
}

impl Admission {
    pub(crate) async fn admit(&self, bytes: usize, requester: Option<Arc<Requester>>) -> Ticket {
        let is_small = bytes <= SMALL_BYTES_MAX;
        let (is_light, owed) = match &requester {
            Some(it) => (it.charge(bytes as u64, &self.offered_bytes), it.expect_reply().await),
            None => (false, None),
        };
        let wants_short_queue =
            requester.as_ref().is_some_and(|it| it.count_request(is_small)) && is_light;
        let weight = bytes.min(self.memory_bytes) + REQUEST_OVERHEAD_BYTES;
        if is_small {
            let memory = take(&self.small_memory, weight).await;
            return Ticket { memory, window: None, wants_short_queue, owed, requester };
        }
        let turn = if is_light { &self.light_turn } else { &self.heavy_turn };
        let _turn = turn.lock().await;
        let memory = take(&self.memory, weight).await;
        let window =
            Some((take(&self.window, bytes.min(REQUEST_SHARE_BYTES_MAX)).await, Instant::now()));
        Ticket { memory, window, wants_short_queue, owed, requester }
    }
}

impl Window {
    /// Without a quorum the window is wide open, so that every request fails in its stated time.
    pub(crate) fn set_round_time(&mut self, round_time: Option<Duration>) {
        // It is zero until it has been measured.
        if let Some(round_time) = round_time.filter(|it| !it.is_zero()) {
            let load = match self.permits.available_permits() {
                free if free == self.bytes && self.period_start.elapsed() >= CALM_AFTER => {
                    Load::None
                }
                _ if self.bytes == WINDOW_BYTES_MIN => Load::Least,
                _ => Load::Any,
            };
            self.unloaded_round.observe(round_time, load);
            // Otherwise the next flood would fill all that the last one had, ahead of the light clients.
            if load == Load::None
                && self.bytes > FIRST_WINDOW_BYTES
                && Instant::now() < self.shared_until
            {
                self.resize(FIRST_WINDOW_BYTES);
            }
        }
        match (std::mem::replace(&mut self.round_time, round_time), round_time) {
            (Some(_), None) => self.resize(UNANSWERED_BYTES_MAX),
            (None, Some(_)) => self.resize(FIRST_WINDOW_BYTES),
            _ => {}
        }
    }

    pub(crate) fn on_answered(&mut self, mut ticket: Ticket) {
        self.leave(&mut ticket);
    }

    /// A worker builds the request's reply, which may take minutes.
    pub(crate) fn on_slow_reply(&mut self, ticket: &mut Ticket) {
        self.leave(ticket);
        ticket.owed = None;
        let bytes = ticket.memory.num_permits() + SLOW_OVERHEAD_BYTES;
        if let Ok(memory) = self.slow_memory.clone().try_acquire_many_owned(bytes as u32) {
            ticket.memory = memory;
        }
    }

    /// The request has been through the group's queues.
    fn leave(&mut self, ticket: &mut Ticket) {
        if std::mem::take(&mut ticket.wants_short_queue) {
            self.shared_until = Instant::now() + SHARING_LASTS;
        }
        let Some((mut permit, admitted)) = ticket.window.take() else { return };
        if self.round_time.is_some() {
            self.adapt(admitted);
        }
        if let Some(retired) = permit.split(self.excess.min(permit.num_permits())) {
            self.excess -= retired.num_permits();
            retired.forget();
        }
    }

    fn adapt(&mut self, admitted: Instant) {
        let (now, round) = (Instant::now(), self.unloaded_round.estimate());
        let target = QUEUE_TIME + QUEUE_ROUNDS * round;
        self.quickest = self.quickest.min(now - admitted);
        self.was_full |= self.permits.available_permits() == 0;
        if now - self.period_start >= target.min(4 * self.quickest) {
            let shared_target = SHARED_QUEUE_TIME + SHARED_QUEUE_ROUNDS * round;
            self.resize(self.bytes_for(if now < self.shared_until {
                shared_target
            } else {
                target
            }));
            (self.period_start, self.quickest, self.was_full) = (now, Duration::MAX, false);
        }
    }

    /// The next step towards the size at which requests take `target`.
    fn bytes_for(&self, target: Duration) -> usize {
        let most = if self.was_full { 2.0 } else { 1.0 };
        (self.bytes as f64 * target.div_duration_f64(self.quickest).clamp(0.5, most)) as usize
    }

    fn resize(&mut self, bytes: usize) {
        let out = self.bytes + self.excess;
        self.bytes = bytes.clamp(WINDOW_BYTES_MIN, UNANSWERED_BYTES_MAX);
        self.permits.add_permits(self.bytes.saturating_sub(out));
        let excess = out.saturating_sub(self.bytes);
        self.excess = excess - self.permits.forget_permits(excess);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use tokio::time::error::Elapsed;

    use super::*;

    const REQUEST_BYTES: usize = 64 << 10;

    /// Fails if `admission` has to wait. Tokio would also make it wait just to let other tasks run.
    fn at_once<F: Future>(admission: F) -> impl Future<Output = Result<F::Output, Elapsed>> {
        tokio::time::timeout(Duration::ZERO, tokio::task::unconstrained(admission))
    }

    /// One whose replies have proved small.
    fn new_requester() -> Arc<Requester> {
        let requester = Requester::new(Default::default());
        (0..64).for_each(|_| requester.on_reply(0));
        requester
    }

    /// Offers endless load to a server that takes `round_time` for any request, and `service` more
    /// for each in turn. Returns every latency, and the share of time that it was busy. `requester`
    /// sends small requests meanwhile.
    async fn overload(
        round_time: Duration,
        service: Duration,
        requester: Option<Arc<Requester>>,
    ) -> (Vec<Duration>, f64) {
        let ((admission, mut window), start) = (open(usize::MAX), Instant::now());
        let (mut queue, mut free_at, mut latencies) = (VecDeque::new(), start, Vec::new());
        let (light, heavy) = (admission.clone(), new_requester());
        let (tickets, mut admitted) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(async move {
            while tickets.send(admission.admit(REQUEST_BYTES, Some(heavy.clone())).await).is_ok() {}
        });
        loop {
            let next_done =
                queue.front().map_or(start + Duration::from_secs(999), |&(_, done, _)| done);
            tokio::select! {
                Some(ticket) = admitted.recv() => {
                    free_at = free_at.max(Instant::now() + round_time) + service;
                    queue.push_back((Instant::now(), free_at, ticket));
                }
                () = tokio::time::sleep_until(next_done) => {
                    let (sent, done, ticket) = queue.pop_front().unwrap();
                    window.set_round_time(Some(round_time));
                    window.on_answered(ticket);
                    latencies.push(done - sent);
                    let small = light.admit(100, requester.clone());
                    window.on_answered(at_once(small).await.unwrap());
                    if done - start > Duration::from_secs(30) {
                        let busy = (service * latencies.len() as u32).div_duration_f64(done - start);
                        return (latencies, busy);
                    }
                }
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn without_a_quorum_no_request_waits_for_the_window() {
        let ((admission, mut window), mut tickets) = (open(usize::MAX), Vec::new());
        let admit = || at_once(admission.admit(REQUEST_BYTES, None));
        window.set_round_time(None);
        for _ in 0..1000 {
            tickets.push(admit().await.unwrap());
        }
        window.set_round_time(Some(Duration::ZERO));
        assert!(admit().await.is_err());
        tickets.into_iter().for_each(|ticket| window.on_answered(ticket));
        assert_eq!(window.permits.available_permits(), window.bytes);
    }

    #[tokio::test(start_paused = true)]
    async fn the_window_fills_a_near_or_a_far_cluster_and_keeps_its_queue_short() {
        for (round_time, service) in [(1, 2), (200, 2), (1, 30)] {
            let [round_time, service] = [round_time, service].map(Duration::from_millis);
            let (latencies, busy) = overload(round_time, service, None).await;
            let target = QUEUE_TIME + QUEUE_ROUNDS * round_time;
            let mean = latencies.iter().sum::<Duration>() / latencies.len() as u32;
            // The first window is far too wide for the slow server, and takes a few queues to shrink.
            let first_requests = FIRST_WINDOW_BYTES / REQUEST_SHARE_BYTES_MAX;
            let is_too_wide = service * first_requests as u32 > target;
            let skipped = if is_too_wide { 4 * first_requests } else { 0 };
            let longest = latencies.into_iter().skip(skipped).max().unwrap();
            // The window swings, as it learns of a change one queue later.
            assert!(mean < 2 * target && longest < 3 * target, "{mean:?}, {longest:?}");
            assert!(busy > 0.9, "{round_time:?}: {busy}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_queue_is_far_shorter_beside_a_light_client_and_the_cluster_stays_busy() {
        for (round_millis, most_millis) in [(1, 15), (50, 300)] {
            let light = Some(new_requester());
            let [round_time, service] = [round_millis, 2].map(Duration::from_millis);
            let (latencies, busy) = overload(round_time, service, light).await;
            let mean = latencies.iter().sum::<Duration>() / latencies.len() as u32;
            assert!(mean < Duration::from_millis(most_millis) && busy > 0.9, "{mean:?}, {busy}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_window_that_a_flood_has_left_wide_narrows_in_a_calm_if_there_is_a_light_client() {
        for (requester, bytes) in [(None, 1 << 24), (Some(new_requester()), FIRST_WINDOW_BYTES)] {
            let (admission, mut window) = open(usize::MAX);
            window.resize(1 << 24);
            tokio::time::sleep(CALM_AFTER).await;
            for _ in 0..10 {
                window.on_answered(admission.admit(100, requester.clone()).await);
                window.set_round_time(Some(Duration::from_millis(1)));
            }
            assert_eq!(window.permits.available_permits(), bytes);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_odd_small_request_among_large_ones_does_not_narrow_the_window() {
        let ((admission, _window), requester) = (open(usize::MAX), new_requester());
        let mut wishes = Vec::new();
        for bytes in [100, 2000].into_iter().chain([100; 8]) {
            wishes.push(admission.admit(bytes, Some(requester.clone())).await.wants_short_queue);
        }
        assert_eq!(wishes.iter().position(|&it| it), Some(9));
    }

    #[tokio::test(start_paused = true)]
    async fn a_light_client_waits_for_the_window_behind_only_one_heavy_request() {
        let (admission, _window) = open(usize::MAX);
        let (tickets, mut admitted) = tokio::sync::mpsc::unbounded_channel();
        let window_requests = FIRST_WINDOW_BYTES / REQUEST_SHARE_BYTES_MAX;
        for bytes in [REQUEST_BYTES; 100].into_iter().chain([4 << 10]) {
            let (admission, tickets) = (admission.clone(), tickets.clone());
            tokio::spawn(async move {
                tickets.send(admission.admit(bytes, Some(new_requester())).await)
            });
        }
        // The paused clock moves only once every task waits.
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mut heavy_before = 0;
        while admitted.recv().await.unwrap().memory.num_permits() > REQUEST_BYTES {
            heavy_before += 1;
        }
        assert_eq!(heavy_before, window_requests + 1);
    }
}
