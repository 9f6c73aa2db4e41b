use clap::ValueEnum;

use super::say;
use crate::arguments::{Bench, Experiment};

pub(crate) fn run(bench: &Bench) -> anyhow::Result<()> {
    let (binary, rounds) = (&std::env::current_exe()?, bench.rounds.into());
    let chosen = if bench.experiments.is_empty() {
        Experiment::value_variants()
    } else {
        &bench.experiments
    };
    for experiment in chosen {
        let table = match experiment {
            Experiment::Throughput => hedgerow_bench::throughput(binary, rounds),
            Experiment::Latency => hedgerow_bench::latency(binary, rounds),
            Experiment::Failover => hedgerow_bench::failover(binary, rounds),
            Experiment::Checkpoints => hedgerow_bench::checkpoints(binary, rounds),
            Experiment::Restart => hedgerow_bench::restart(binary, rounds),
            Experiment::Idle => hedgerow_bench::idle(binary),
        };
        say!("{}", table?);
    }
    Ok(())
}
