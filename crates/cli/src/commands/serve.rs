use std::io;
use std::time::Duration;

use hedgerow::{Node, Options};
use hedgerow_redis::{Keyspace, ServerInfo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;

use crate::arguments::Serve;
use crate::listen::ListenAddress;
use crate::{http, signal};

const CLIENTS_MAX: u64 = 65_536;

/// Clients must never take the descriptors that the log, the peers and the HTTP port need.
const DESCRIPTORS_RESERVED: u64 = 384;

pub(crate) async fn run(serve: Serve) -> anyhow::Result<()> {
    let level = if serve.supervised { tracing::Level::WARN } else { tracing::Level::INFO };
    let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    logs.with_writer(io::stderr).log_internal_errors(false).init();
    let mut stop_requested = std::pin::pin!(signal::stop_requested()?);
    let clients_max = clients_max();

    let mut options = Options::default();
    if let Some(address) = &serve.peer_listen {
        options = options.peer_listen(address.to_string());
    }
    if let Some(millis) = serve.hedge_delay {
        options = options.hedge_delay(Duration::from_millis(millis.into()));
    }
    let bind = async |address: &Option<ListenAddress>, whom| match address {
        Some(address) => address.bind(whom).await.map(Some),
        None => Ok(None),
    };
    // A port in use is reported before recovery, which can take a while.
    let (redis, http) =
        (bind(&serve.redis, "Redis clients").await?, bind(&serve.http, "HTTP").await?);
    let node = tokio::select! {
        node = Node::start(&serve.dir, Keyspace::default(), options) => node?,
        () = &mut stop_requested => return Ok(()),
    };
    let member = node.status().await.map(|status| status.name).unwrap_or_default();
    let mut doors = JoinSet::new();
    if let Some(listener) = redis {
        let port = listener.local_addr()?.port();
        let server = ServerInfo { member: member.clone(), port, clients_max };
        doors.spawn(hedgerow_redis::serve(listener, node.clone(), server));
    }
    if let Some(listener) = http {
        doors.spawn(http::serve(listener, node.clone()));
    }
    tracing::info!("member {member} is running");

    tokio::select! {
        outcome = node.stopped() => return Ok(outcome?),
        () = stop_requested => {}
        () = supervisor_gone(), if serve.supervised => {}
    }
    doors.shutdown().await;
    Ok(node.stop().await?)
}

/// Raises the limit on descriptors as far as it may, and returns how many clients fit.
fn clients_max() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(CLIENTS_MAX + DESCRIPTORS_RESERVED);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(wanted);
    (allowed - DESCRIPTORS_RESERVED.min(allowed / 2)).min(CLIENTS_MAX) as usize
}

async fn supervisor_gone() {
    let _ = tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await;
}
