use std::fmt;
use std::time::Duration;

use hedgerow_consensus::{CommitRule, EngineKind, QuorumConfig, Scheme, Timing};
use hedgerow_redis::Slices;
use hedgerow_replica::Limits;
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::Bug;

/// From a client to its member and back, for the lane's certificate, and for two blocks.
const HOTSTUFF_ROUNDS: u32 = 4;

/// Takes the lines of a trace.
#[derive(Clone, Copy)]
pub struct Tracer(pub fn(fmt::Arguments));

/// Without the function's address, which would make two traces of one seed differ.
impl fmt::Debug for Tracer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Tracer")
    }
}

/// What stays the same for the whole of a simulation.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Decides everything that is left to chance.
    pub seed: u64,
    /// How many found the cluster.
    pub members: usize,
    /// What they found it with.
    pub engine: EngineKind,
    /// For HotStuff.
    pub commit_rule: CommitRule,
    /// What HotStuff's certificates are.
    pub scheme: Scheme,
    /// The usual time for a message to pass one way.
    pub latency: Duration,
    /// The usual time for a sync.
    pub sync_time: Duration,
    /// How long execution rests after a batch, while ordering goes on.
    pub batch_time: Duration,
    /// Whether each command and query ends a turn of execution, as slow ones do.
    pub interrupts_batches: bool,
    /// The bytes a second that each member can send, and receive.
    pub bandwidth: Option<u64>,
    /// The bytes a second that each member's log can take.
    pub disk_bandwidth: u64,
    /// The size of each member's disk. Without one it has no end, and no reserve.
    pub disk_bytes: Option<u64>,
    /// A hedging delay to force.
    pub hedge_delay: Option<Duration>,
    /// Whether members' tables are compared, which is slow for large ones.
    pub audits_tables: bool,
    /// The replicas' sizes.
    pub limits: Limits,
    /// What a Redis command may take before a worker runs it.
    pub slices: Slices,
    /// About how long a worker takes for a slow reply. Without it, most are quick and a few take seconds.
    pub worker_time: Option<Duration>,
    /// How many positions a leader may have in flight.
    pub window: u64,
    /// A bug to plant.
    pub bug: Option<Bug>,
    /// What to show every event to.
    pub tracer: Option<Tracer>,
}

impl Setup {
    /// A cluster on a local network, with the server's settings but for smaller segments.
    pub fn local(members: usize) -> Self {
        Self {
            seed: 0,
            members,
            engine: EngineKind::default(),
            commit_rule: CommitRule::default(),
            scheme: Scheme::Simulated,
            latency: Duration::from_micros(100),
            sync_time: Duration::from_micros(300),
            batch_time: Duration::ZERO,
            interrupts_batches: false,
            bandwidth: None,
            disk_bandwidth: 500_000_000,
            disk_bytes: None,
            hedge_delay: None,
            audits_tables: true,
            limits: Limits { segment_bytes: 32 << 10, ..Limits::default() },
            slices: Slices::default(),
            worker_time: None,
            window: Timing::default().window,
            bug: None,
            tracer: None,
        }
    }

    /// Any cluster, mostly small, and mostly with limits so low that a short run reaches them.
    pub(crate) fn random(rng: &mut impl RngExt) -> Self {
        fn pick<T: Copy>(rng: &mut impl RngExt, choices: &[T]) -> T {
            *choices.choose(rng).expect("there are choices")
        }
        let members = match rng.random_bool(0.97) {
            true => pick(rng, &[1, 2, 3, 3, 3, 3, 3, 3, 4, 4, 5, 5]),
            false => rng.random_range(6..=13),
        };
        Self {
            seed: rng.random(),
            latency: Duration::from_micros(pick(rng, &[30, 200, 1_000, 5_000, 40_000])),
            sync_time: Duration::from_micros(pick(rng, &[100, 500, 3_000, 15_000])),
            batch_time: Duration::from_micros(pick(rng, &[0, 0, 20, 1_000])),
            limits: Limits {
                batch_bytes: pick(rng, &[100, 4 << 10]),
                page_bytes: pick(rng, &[200, 4 << 10, 64 << 10]),
                chunk_bytes: pick(rng, &[1 << 10, 4 << 10, 1 << 20]),
                lane_window_bytes: pick(rng, &[300, 4 << 10, 1 << 20]),
                backlog_bytes: pick(rng, &[2 << 10, 1 << 20, 1 << 20]),
                checkpoint_bytes: pick(rng, &[40 << 10, 300 << 10, 64 << 20]),
                unsaved_bytes: pick(rng, &[300, 1 << 20, 1 << 20]),
                segment_bytes: pick(rng, &[12 << 10, 64 << 10]),
                check_interval: Duration::from_millis(pick(rng, &[100, 3_600_000])),
                scrub_interval: Duration::from_millis(pick(rng, &[200, 600_000])),
                checkpoint_interval: Duration::from_millis(pick(rng, &[300, 20_000])),
                reserve_bytes: pick(rng, &[64 << 10, 1 << 20]),
            },
            bandwidth: rng.random_bool(0.2).then_some(2_000_000),
            hedge_delay: rng
                .random_bool(0.2)
                .then(|| Duration::from_millis(pick(rng, &[0, 1, 9000]))),
            window: pick(rng, &[1, 2, 4, 8, Timing::default().window]),
            slices: Slices {
                allowance: pick(rng, &[400, 400, 3_000, Slices::default().allowance]),
                changes_per_piece: pick(rng, &[1, 1, 3, Slices::default().changes_per_piece]),
                reply_piece_bytes: 4,
            },
            disk_bytes: rng.random_bool(0.5).then_some(1 << 30),
            interrupts_batches: rng.random_bool(0.25),
            ..Self::local(members)
        }
    }

    /// About how long a write takes.
    pub(crate) fn round(&self) -> Duration {
        let rounds = if self.engine == EngineKind::HotStuff { HOTSTUFF_ROUNDS } else { 1 };
        rounds * (2 * self.latency + self.sync_time)
    }

    /// The quorums among that many voters.
    pub fn quorums(&self, voters: usize) -> QuorumConfig {
        self.engine.quorums(0, voters, 0)
    }
}
