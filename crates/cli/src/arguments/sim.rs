//! The command line of `hedgerow sim`.

use clap::Args;
use hedgerow::{CommitRule, Engine};

#[derive(Args)]
pub(crate) struct Sim {
    /// The consensus engine: quepaxa, racs, rabia or hotstuff
    #[arg(long, default_value_t)]
    pub(crate) engine: Engine,
    /// When hotstuff commits: two-chain or three-chain [default: the seed decides]
    #[arg(long, value_name = "RULE")]
    pub(crate) commit_rule: Option<CommitRule>,
    /// How many of hotstuff's members lie [default: the seed decides, up to what it can bear]
    #[arg(long)]
    pub(crate) liars: Option<u8>,
    /// Change to other engines amid the faults
    #[arg(long)]
    pub(crate) switch_engines: bool,
    /// Add etcd clients, with watches and leases
    #[arg(long)]
    pub(crate) etcd: bool,
    /// How many found each cluster [default: the seed decides]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=13))]
    pub(crate) members: Option<u8>,
    #[command(flatten)]
    pub(crate) seeds: Seeds,
    /// Plant a bug, to see the checkers catch it
    #[arg(long, value_name = "BUG")]
    pub(crate) plant: Option<hedgerow_sim::Bug>,
    /// Print every event
    #[arg(long)]
    pub(crate) trace: bool,
}

#[derive(Args)]
pub(crate) struct Seeds {
    /// The first seed [default: a random one]
    #[arg(long)]
    pub(crate) seed: Option<u64>,
    /// How many consecutive seeds to run [default: 1 with --seed, otherwise 100]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) runs: Option<u64>,
}
