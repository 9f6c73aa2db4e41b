//! A local cluster of real processes.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hedgerow::{Engine, Member, Status};
use hedgerow_bench::free_ports;
use tokio::process::{Child, Command};

use super::say;
use crate::arguments::Dev;
use crate::listen::ListenAddress;
use crate::signal;

const NODES_DEFAULT: u8 = 3;
const NODES_DEFAULT_UNDER_HOTSTUFF: u8 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// A member that does not stop when asked is killed after this long, which loses nothing.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

struct Process {
    name: String,
    /// How it was started.
    arguments: Vec<OsString>,
    /// How to reach it.
    doors: String,
    child: Child,
}

pub(crate) async fn run(dev: Dev) -> anyhow::Result<()> {
    let stop_requested = signal::stop_requested()?;
    let is_new = super::init::is_empty(&dev.dir);
    let existing = if is_new { Vec::new() } else { hedgerow::members(&dev.dir)? };
    let has_proxy = match is_new {
        true => dev.engine == Some(Engine::HotStuff),
        false => existing.iter().any(|member| member.key().is_some()),
    };
    let nodes_default = if has_proxy { NODES_DEFAULT_UNDER_HOTSTUFF } else { NODES_DEFAULT };
    let count = if is_new { dev.nodes.unwrap_or(nodes_default).into() } else { existing.len() };
    if let Some(nodes) = dev.nodes {
        let dir = dev.dir.display();
        let advice = "leave out --nodes, or choose another --dir";
        ensure!(count == usize::from(nodes), "{dir} holds a cluster of {count} members; {advice}");
    }
    let last_port = dev.port.checked_add(if has_proxy { 0 } else { count as u16 - 1 });
    let redis_ports = dev.port..=last_port.context("the last member's port would be over 65535")?;

    // Holding the Redis ports keeps them from being chosen for something else.
    let mut held = Vec::new();
    for port in redis_ports.clone() {
        held.push(ListenAddress::loopback(port).bind("Redis clients").await?);
    }
    let members = if is_new { create(&dev, count)? } else { existing };
    let http_ports = free_ports(count)?;
    drop(held);

    let mut processes = Vec::new();
    let mut redis_ports = redis_ports;
    if has_proxy {
        processes.push(spawn("proxy", ("proxy", &dev.dir), redis_ports.next(), None)?);
    }
    for (member, http_port) in members.iter().zip(http_ports) {
        let command = ("serve", &*dev.dir.join(member.name()));
        processes.push(spawn(member.name(), command, redis_ports.next(), Some(http_port))?);
    }
    let outcome = tokio::select! {
        biased;
        () = stop_requested => Ok(()),
        outcome = supervise(&dev, &mut processes) => outcome,
    };
    processes.iter_mut().for_each(|process| drop(process.child.stdin.take()));
    for Process { child, .. } in &mut processes {
        if tokio::time::timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            child.kill().await?;
        }
    }
    outcome
}

fn create(dev: &Dev, count: usize) -> anyhow::Result<Vec<Member>> {
    let member = |(port, number)| Member::new(&format!("n{number}"), &format!("127.0.0.1:{port}"));
    let members =
        free_ports(count)?.into_iter().zip(1..).map(member).collect::<Result<Vec<_>, _>>()?;
    hedgerow::init(&dev.dir, &members, dev.engine.unwrap_or_default())?;
    Ok(members)
}

fn spawn(
    name: &str,
    (command, dir): (&str, &Path),
    redis_port: Option<u16>,
    http_port: Option<u16>,
) -> anyhow::Result<Process> {
    let mut arguments = vec![command.into(), dir.into()];
    for (flag, port) in [("--redis", redis_port), ("--http", http_port)] {
        arguments.extend(port.into_iter().flat_map(|port| [flag.into(), port.to_string().into()]));
    }
    let redis = redis_port.map(|port| format!("redis-cli -p {port}  "));
    let http = http_port.map(|port| format!("http://127.0.0.1:{port}/  "));
    let doors = redis.into_iter().chain(http).collect();
    let mut serve = Command::new(std::env::current_exe()?);
    // Settings that are meant for one member would make several collide.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|it| it.starts_with("HEDGEROW_") && !it.contains("_LOG_")) {
            serve.env_remove(name);
        }
    }
    let child = serve
        .args(&arguments)
        .arg("--supervised")
        .stdin(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start {name}"))?;
    Ok(Process { name: name.to_owned(), arguments, doors, child })
}

/// Returns only when the cluster cannot start, or no member is left.
async fn supervise(dev: &Dev, processes: &mut Vec<Process>) -> anyhow::Result<()> {
    let dir = &dev.dir;
    loop {
        let answers = hedgerow::survey(dir).await?;
        for Process { name, child, .. } in processes.iter_mut() {
            if child.try_wait()?.is_some() {
                bail!("{name} could not start");
            }
        }
        if super::status::are_ready(&answers) {
            check_engine(dev, answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()))?;
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    announce(dir, processes);

    let mut exits = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::child())?;
    loop {
        processes.retain_mut(|Process { name, arguments, child, .. }| {
            let Ok(Some(exit)) = child.try_wait() else { return true };
            let who = if name == "proxy" { "The" } else { "Member" };
            say!("{who} {name} stopped ({exit}). To bring it back:");
            say!("  hedgerow {}", arguments.join(" ".as_ref()).display());
            false
        });
        ensure!(!processes.is_empty(), "every member has stopped");
        exits.recv().await;
    }
}

/// Only a cluster that runs can say which engine it has.
fn check_engine<'a>(dev: &Dev, statuses: impl Iterator<Item = &'a Status>) -> anyhow::Result<()> {
    if let Some((wanted, status)) = dev.engine.zip(statuses.max_by_key(|status| status.epoch)) {
        let (dir, engine) = (dev.dir.display(), &status.engine);
        let advice = match wanted == Engine::HotStuff || status.liars_borne > 0 {
            true => "choose another --dir".into(),
            false => {
                format!("leave out --engine, and then run `hedgerow engine set {dir} {wanted}`")
            }
        };
        ensure!(
            *engine == wanted.to_string(),
            "{dir} holds a cluster that runs {engine}; {advice}"
        );
    }
    Ok(())
}

fn announce(dir: &Path, processes: &[Process]) {
    let who = if processes[0].arguments[0] == "proxy" { "The proxy" } else { "Any member" };
    say!("Hedgerow is ready, with its data in {}. {who} serves any request:\n", dir.display());
    for Process { name, doors, child, .. } in processes {
        say!("  {name}  {doors}pid {}", child.id().unwrap_or_default());
    }
    say!("\nCtrl-C stops the cluster.");
}
