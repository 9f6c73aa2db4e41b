//! The `hedgerow` binary.

mod arguments;
mod commands;
mod http;
mod listen;
mod signal;

use std::process::ExitCode;

use clap::Parser;

use crate::arguments::{Arguments, Command};

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Dev(dev) => block_on(commands::dev::run(dev)),
        Command::Init(init) => commands::init::run(&init),
        Command::Serve(serve) => block_on(commands::serve::run(serve)),
        Command::Status(status) => block_on(commands::status::run(status)),
        Command::Check(check) => commands::check::run(&check),
        Command::Sim(sim) => commands::sim::run(&sim),
        Command::Bench(bench) => commands::bench::run(&bench),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// One thread carries a member's clients, peers and replica, since waking another core costs
/// more than most of the steps between them.
fn block_on(task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(task);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
