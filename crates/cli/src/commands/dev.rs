//! A local cluster of real processes.

use std::path::Path;

use anyhow::ensure;
use hedgerow::{Engine, Member, Status};
use hedgerow_net::free_ports;

use crate::arguments::Dev;
use crate::listen::hold_ports;
use crate::settings::NO_ETCD_UNDER_HOTSTUFF;
use crate::signal;
use crate::supervisor::Supervisor;

const NODES_DEFAULT: u8 = 3;
const NODES_DEFAULT_UNDER_HOTSTUFF: u8 = 4;

pub(crate) async fn run(dev: Dev) -> anyhow::Result<()> {
    let stop_requested = signal::stop_requested()?;
    let is_new = hedgerow_settings::files::check_vacant(&dev.dir).is_ok();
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
    let (mut redis_ports, held) =
        hold_ports(dev.port, if has_proxy { 1 } else { count }, "Redis clients").await?;
    let asked = match dev.etcd_port {
        Some(first) => {
            ensure!(!has_proxy, NO_ETCD_UNDER_HOTSTUFF);
            Some(hold_ports(first, count, "etcd clients").await?)
        }
        None => None,
    };
    let members = if is_new { create(&dev, count)? } else { existing };
    let mut http_ports = free_ports(2 * count)?;
    let etcd_ports = http_ports.split_off(count);
    let etcd_ports = asked.map_or(etcd_ports, |(ports, _)| ports.collect());
    let mut etcd_ports = etcd_ports.into_iter().filter(|_| !has_proxy);
    drop(held);

    let mut supervisor = Supervisor::default();
    if has_proxy {
        spawn(
            &mut supervisor,
            ("The", "proxy"),
            ("proxy", &dev.dir),
            [redis_ports.next(), None, None],
        )?;
    }
    for (member, http_port) in members.iter().zip(http_ports) {
        let command = ("serve", &*dev.dir.join(member.name()));
        spawn(
            &mut supervisor,
            ("Member", member.name()),
            command,
            [redis_ports.next(), etcd_ports.next(), Some(http_port)],
        )?;
    }
    let are_ready = async || {
        let answers = hedgerow::survey(&dev.dir).await?;
        let statuses = answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
        if super::status::are_ready(&answers) {
            check_engine(&dev, statuses).map(|()| true)
        } else {
            Ok(false)
        }
    };
    let (dir, who) = (dev.dir.display(), if has_proxy { "The proxy" } else { "Any member" });
    let head = format!("Hedgerow is ready, with its data in {dir}. {who} serves any request:");
    supervisor.run(are_ready, (head, "Ctrl-C stops the cluster.".into()), stop_requested).await
}

fn create(dev: &Dev, count: usize) -> anyhow::Result<Vec<Member>> {
    let member = |(port, number)| Member::new(&format!("n{number}"), &format!("127.0.0.1:{port}"));
    let members =
        free_ports(count)?.into_iter().zip(1..).map(member).collect::<Result<Vec<_>, _>>()?;
    hedgerow::init(&dev.dir, &members, dev.engine.unwrap_or_default())?;
    Ok(members)
}

fn spawn(
    supervisor: &mut Supervisor,
    who: (&'static str, &str),
    (command, dir): (&str, &Path),
    [redis_port, etcd_port, http_port]: [Option<u16>; 3],
) -> anyhow::Result<()> {
    let mut arguments = vec![command.into(), dir.into()];
    for (flag, port) in [("--redis", redis_port), ("--etcd", etcd_port), ("--http", http_port)] {
        arguments.extend(port.into_iter().flat_map(|port| [flag.into(), port.to_string().into()]));
    }
    let redis = redis_port.map(|port| format!("redis-cli -p {port}  "));
    let etcd = etcd_port.map(|port| format!("etcdctl --endpoints 127.0.0.1:{port}  "));
    let http = http_port.map(|port| format!("http://127.0.0.1:{port}/  "));
    supervisor.spawn(who, arguments, redis.into_iter().chain(etcd).chain(http).collect())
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
