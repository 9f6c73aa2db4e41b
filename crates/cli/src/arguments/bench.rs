//! The command line of `hedgerow bench`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use hedgerow::Engine;

#[derive(Args)]
pub(crate) struct Bench {
    /// What to measure [default: all]
    pub(crate) experiments: Vec<Experiment>,
    /// Hedgerow's consensus engine: quepaxa, racs, rabia, or for a few experiments hotstuff
    #[arg(long, default_value_t)]
    pub(crate) engine: Engine,
    /// How many rounds each median is taken over
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) rounds: u16,
    /// The systems to put through curve, failover, distance, slow-leader and attack
    #[arg(long, value_delimiter = ',', default_value = "hedgerow,etcd,etcd-tuned,valkey")]
    pub(crate) systems: Vec<hedgerow_bench::System>,
    /// How many pods kubernetes has; each million takes about 5 GB of disk
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1000..=100_000_000))]
    pub(crate) objects: u64,
    /// Write the tables and the plots' points to this file
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
    /// Write a page with the tables and the plots to this file
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,
    /// Write each plot to EXPERIMENT.svg in this directory
    #[arg(long, value_name = "DIR")]
    pub(crate) plots: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) curve: Curve,
}

#[derive(Args)]
#[command(next_help_heading = "For curve")]
pub(crate) struct Curve {
    /// Open loops: writes a second, at random times
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    #[arg(default_value = "1000,4000,16000,64000,128000,192000,256000,384000,512000")]
    pub(crate) rates: Vec<u32>,
    /// Closed loops instead: writes in flight
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) clients: Vec<u32>,
    /// The delay of each link, one way
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 0)]
    pub(crate) delay: u16,
    /// Up to this much more, at random
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 0)]
    pub(crate) jitter: u16,
    /// The bandwidth of each link, one way
    #[arg(long, value_name = "MEGABITS", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) bandwidth: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Experiment {
    /// One client's writes beside three etcd members; needs etcd
    Latency,
    /// The longest gap between writes when the leader is killed or frozen
    Failover,
    /// Writes and reads with 100 ms between the members
    Distance,
    /// Whoever leads sends everything 500 ms late
    SlowLeader,
    /// Five regions, of which a changing two send everything 500 ms late
    Attack,
    /// The time from the worst leader to the best, in five regions
    Tuning,
    /// The slowest writes while members are added, removed, replaced and restarted
    Membership,
    /// SET and GET beside three Valkey servers; needs valkey-server and valkey-benchmark
    Throughput,
    /// Single commands, deadlines, scripts and messages, beside three Valkey servers
    Everyday,
    /// Pipelined writes of every type, beside three Valkey servers
    Writes,
    /// SET and GET with 1M keys and with 10M; needs valkey-benchmark
    Growth,
    /// Time and memory at ten times the size of values, pipelines, transactions, watchers and data
    Tenfold,
    /// Operations on one collection of 1M members and of 10M
    Collections,
    /// Small clients beside commands over a million elements; needs valkey-server and etcd
    Neighbours,
    /// The etcd port beside three etcd members; needs etcd
    Etcd,
    /// Node leases, pods, lists, watches and compactions as in Kubernetes, beside etcd; needs etcd
    Kubernetes,
    /// The engines side by side; needs valkey-benchmark
    Engines,
    /// Four members of HotStuff and a proxy, beside QuePaxa; needs valkey-benchmark
    Hotstuff,
    /// The time to check a certificate of each kind, and its size
    Certificates,
    /// Simulated: the signatures that 4 to 128 members of HotStuff receive
    Authenticators,
    /// Latency against throughput
    Curve,
    /// Twice the load that the cluster can take
    Overload,
    /// Simulated: hedging delays that are forced
    Hedging,
    /// Simulated: the leader is the slowest machine
    Unequal,
    /// Simulated: 3 to 13 members whose bandwidth is the limit
    Scale,
    /// The slowest writes while checkpoints are saved and copied
    Checkpoints,
    /// The time until a killed member is ready again, with 1M and 10M keys
    Restart,
    /// Importing RDB files of 10M keys, beside Valkey loading them; needs valkey-server
    Files,
    /// A follower's lag behind a Valkey under full load, and its cut-over; needs valkey-server and valkey-benchmark
    Following,
    /// The bytes moved to repair 10M keys and to catch up on them, and how their file shrinks
    Healing,
    /// An idle member's memory, processor time and disk writes
    Idle,
    /// Twelve validators of the ledger, beside the ceiling that signatures set
    Payments,
    /// Simulated: the ledger with 125 to 2,000 validators in twenty cities
    Thousands,
    /// Simulated: the ledger's honest payments beside double spends
    DoubleSpends,
}
