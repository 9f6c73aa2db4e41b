//! The processes of a local cluster or network, which never outlive this one.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use crate::output::say;

const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// One that does not stop when asked is killed after this long, which loses nothing.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// One child process.
struct Process {
    /// Begins a sentence about it, before its name.
    title: &'static str,
    name: String,
    /// How it was started.
    arguments: Vec<OsString>,
    /// How to reach it.
    ports: String,
    child: Child,
}

/// The child processes, which it ends when it is dropped.
#[derive(Default)]
pub(crate) struct Supervisor(Vec<Process>);

impl Supervisor {
    /// Runs this program with `arguments`.
    pub(crate) fn spawn(
        &mut self,
        (title, name): (&'static str, &str),
        arguments: Vec<OsString>,
        ports: String,
    ) -> anyhow::Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        // Settings that are meant for one process would make several collide.
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|it| it.starts_with("HEDGEROW_") && !it.contains("_LOG_"))
            {
                command.env_remove(name);
            }
        }
        let child = command.args(&arguments).arg("--supervised").stdin(Stdio::piped()).spawn();
        let child = child.with_context(|| format!("cannot start {name}"))?;
        self.0.push(Process { title, name: name.to_owned(), arguments, ports, child });
        Ok(())
    }

    /// Prints the banner and the processes once they are ready, and stops them all at the end.
    pub(crate) async fn run(
        mut self,
        are_ready: impl AsyncFnMut() -> anyhow::Result<bool>,
        banner: (String, String),
        stop_requested: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let outcome = tokio::select! {
            biased;
            () = stop_requested => Ok(()),
            outcome = self.watch(are_ready, banner) => outcome,
        };
        self.0.iter_mut().for_each(|process| drop(process.child.stdin.take()));
        for Process { child, .. } in &mut self.0 {
            if tokio::time::timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
                child.kill().await?;
            }
        }
        outcome
    }

    /// Returns only when they cannot start, or none is left.
    async fn watch(
        &mut self,
        mut are_ready: impl AsyncFnMut() -> anyhow::Result<bool>,
        (head, foot): (String, String),
    ) -> anyhow::Result<()> {
        loop {
            let are_ready = are_ready().await?;
            for Process { name, child, .. } in &mut self.0 {
                if child.try_wait()?.is_some() {
                    bail!("{name} could not start");
                }
            }
            if are_ready {
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        say!("{head}\n");
        for Process { name, ports, child, .. } in &self.0 {
            say!("  {name}  {ports}pid {}", child.id().unwrap_or_default());
        }
        say!("\n{foot}");

        let mut exits = signal(SignalKind::child())?;
        loop {
            self.0.retain_mut(|Process { title, name, arguments, child, .. }| {
                let Ok(Some(exit)) = child.try_wait() else { return true };
                say!("{title} {name} stopped ({exit}). To bring it back:");
                let words = arguments.iter().map(|word| word.to_string_lossy());
                say!("  hedgerow {}", shell_words::join(words));
                false
            });
            ensure!(!self.0.is_empty(), "every member has stopped");
            exits.recv().await;
        }
    }
}

/// For a process that is supervised.
pub(crate) async fn supervisor_gone() {
    let _ = tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await;
}
