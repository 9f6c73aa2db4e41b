//! The experiments.

mod byzantine;
mod checkpoints;
mod collections;
mod curve;
mod distance;
mod engines;
mod etcd;
mod everyday;
mod failover;
mod figures;
mod healing;
mod idle;
mod kubernetes;
mod latency;
mod membership;
mod moving;
mod neighbours;
mod overload;
mod payments;
mod regions;
mod restart;
mod simulated;
mod slow_leader;
mod tenfold;
mod throughput;
mod timeline;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use hedgerow::Engine;
use indicatif::{ProgressBar, ProgressStyle};

pub use self::byzantine::{authenticators, certificates, hotstuff};
pub use self::checkpoints::checkpoints;
pub use self::collections::collections;
pub use self::curve::{Curve, curve};
pub use self::distance::distance;
pub use self::engines::engines;
pub use self::etcd::etcd;
pub use self::everyday::everyday;
pub use self::failover::failover;
pub use self::healing::healing;
pub use self::idle::idle;
pub use self::kubernetes::kubernetes;
pub use self::latency::latency;
pub use self::membership::membership;
pub use self::moving::{files, following};
pub use self::neighbours::neighbours;
pub use self::overload::overload;
pub use self::payments::{double_spends, payments, thousands};
pub use self::regions::{attack, tuning};
pub use self::restart::restart;
pub use self::simulated::{hedging, scale, unequal};
pub use self::slow_leader::slow_leader;
pub use self::tenfold::tenfold;
pub use self::throughput::{growth, throughput, writes};
use crate::targets::Deployment;
use crate::{Cluster, Network, Outcome, System, disk};

/// What every experiment is given.
pub struct Lab {
    binary: PathBuf,
    engine: Engine,
    rounds: usize,
    systems: Vec<System>,
    progress: ProgressBar,
}

impl Lab {
    /// Runs the `hedgerow` program `binary` for one of `experiments` after another, beside the other
    /// `systems`. A progress bar shows on standard error, if that is a terminal.
    pub fn new(
        binary: PathBuf,
        engine: Engine,
        rounds: usize,
        systems: Vec<System>,
        experiments: usize,
    ) -> Self {
        let style =
            ProgressStyle::with_template("{elapsed_precise} {bar:24} {pos}/{len} {prefix} {msg}");
        let progress = ProgressBar::new(experiments as u64).with_style(style.expect("it is valid"));
        progress.enable_steady_tick(Duration::from_secs(1));
        Self { binary, engine, rounds, systems, progress }
    }

    /// Shows the experiment's progress under `name`, and has `report` print clear of the bar.
    pub fn run(
        &self,
        name: String,
        experiment: impl FnOnce(&Self) -> anyhow::Result<Outcome>,
        report: impl FnOnce(&Outcome),
    ) -> anyhow::Result<Outcome> {
        self.progress.set_prefix(name);
        self.note("waiting for a quiet disk");
        disk::wait_until_quiet().context("cannot sync a temporary file")?;
        self.note("");
        let outcome = experiment(self)?;
        self.progress.inc(1);
        self.progress.suspend(|| report(&outcome));
        Ok(outcome)
    }

    /// HotStuff needs one more member to bear one fault.
    fn size_for(&self, size: usize) -> usize {
        size + usize::from(self.engine == Engine::HotStuff)
    }

    fn start(&self, size: usize) -> anyhow::Result<Cluster> {
        Cluster::start_with(&self.binary, self.size_for(size), None, self.engine)
    }

    /// `links` has the network, if one is emulated, and the usual round trip that it will have.
    fn deploy(
        &self,
        system: System,
        size: usize,
        links: Option<(&Network, Duration)>,
    ) -> anyhow::Result<Box<dyn Deployment>> {
        let size = if system == System::Hedgerow { self.size_for(size) } else { size };
        system.deploy((&self.binary, self.engine), size, links)
    }

    fn note(&self, step: impl ToString) {
        self.progress.set_message(step.to_string());
    }

    fn systems(&self) -> impl Iterator<Item = System> {
        self.systems.iter().copied().inspect(|system| self.note(system))
    }

    /// Those that keep their writes through a fault.
    fn consensus_systems(&self) -> impl Iterator<Item = System> {
        self.systems().filter(|&system| system != System::Valkey)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}
