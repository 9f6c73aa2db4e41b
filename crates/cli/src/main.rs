//! The `hedgerow` binary.

mod allocator;
mod arguments;
mod commands;
mod http;
mod listen;
mod logging;
mod output;
mod process;
mod settings;
mod signal;
mod supervisor;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::arguments::{Arguments, Command};

fn main() -> ExitCode {
    let outcome = match Arguments::parse_from(words()).command {
        Command::Dev(dev) => block_on(commands::dev::run(dev)),
        Command::Init(init) => commands::init::run(&init),
        Command::Serve(serve) => block_on(commands::serve::run(serve)),
        Command::Etcd { flags } => block_on(commands::etcd::run(flags)),
        Command::Proxy(proxy) => block_on(commands::proxy::run(proxy)),
        Command::Keygen { file } => commands::keys::keygen(&file),
        Command::Client(command) => block_on(commands::keys::client(command)),
        Command::Status(status) => block_on(commands::status::run(status)),
        Command::Member(command) => block_on(commands::member::run(command)),
        Command::Engine(command) => block_on(commands::engine::run(command)),
        Command::Upgrade(upgrade) => block_on(commands::upgrade::run(upgrade)),
        Command::Skip { dir, position, force } => {
            block_on(commands::skip::run(&dir, position, force))
        }
        Command::Backup { dir, file, encrypt_to } => {
            block_on(commands::backup::backup(&dir, &file, &encrypt_to))
        }
        Command::Verify(backup) => commands::backup::verify(&backup),
        Command::Restore { backup, new } => commands::backup::restore(&backup, &new),
        Command::Rebuild { old, new } => block_on(commands::backup::rebuild(&old, &new)),
        Command::Import(import) => commands::import::run(import),
        Command::Export(export) => block_on(commands::export::run(export)),
        Command::User(command) => block_on(commands::users::user(command)),
        Command::Lost { dir, delete } => block_on(commands::lost::run(&dir, delete)),
        Command::Quota { dir, limit, evict } => {
            block_on(commands::users::quota(&dir, limit, evict))
        }
        Command::Found { dir } => block_on(commands::init::found(&dir)),
        Command::Renew { dir } => block_on(commands::member::renew(&dir)),
        Command::Check(check) => commands::check::run(check),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "hedgerow", &mut script);
            output::say!("{}", String::from_utf8_lossy(&script));
            Ok(())
        }
        #[cfg(feature = "ledger")]
        Command::Ledger(command) => block_on(commands::ledger::run(command)),
        #[cfg(feature = "sim")]
        Command::Sim(sim) => commands::sim::run(&sim),
        #[cfg(feature = "bench")]
        Command::Bench(bench) => commands::bench::run(&bench),
    };
    let error = outcome.and_then(|()| output::ensure_nothing_was_lost()).err();
    logging::finish(error.as_ref().map(|error| format!("error: {}", output::describe(error))));
    if error.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// The command line. A program that is called `etcd` has that as its subcommand.
fn words() -> Vec<OsString> {
    let mut words = Vec::from_iter(std::env::args_os());
    if words.first().is_some_and(|program| Path::new(program).file_name() == Some("etcd".as_ref()))
    {
        words.insert(1, "etcd".into());
    }
    words
}

/// One thread carries a member's clients, peers and replica, since waking another core costs
/// more than most of the steps between them.
fn block_on(task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(allocator::return_free_memory());
    let outcome = runtime.block_on(task);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
