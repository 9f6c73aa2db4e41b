use std::time::Duration;

use anyhow::ensure;
use hedgerow::{Engine, Error, Node, Status};
use hedgerow_database::{Database, RedisSessions};
use hedgerow_redis::ServerInfo;
use hedgerow_server::Servers;
use hedgerow_server::redis::OwnAddress;
use tokio::sync::watch;

use crate::arguments::Serve;
use crate::listen::ListenAddress;
use crate::output::describe;
use crate::process::{clients_max, start_again};
use crate::settings::{LogFormat, NO_ETCD_UNDER_HOTSTUFF, Settings};
use crate::supervisor::supervisor_gone;
use crate::{allocator, http, logging, signal};

pub(crate) async fn run(mut serve: Serve) -> anyhow::Result<()> {
    let settings =
        std::mem::take(&mut serve.settings).or_from_file(&serve.dir, serve.config.as_deref())?;
    logging::start(settings.log_level, settings.log_format, serve.supervised)?;
    let Err(error) = run_member(&serve, &settings).await else { return Ok(()) };
    // A supervisor should not start it again.
    if let Some(removal @ Error::Removed) = error.downcast_ref() {
        tracing::warn!("{removal}");
        return Ok(());
    }
    if let Some(Error::MustRestart) = error.downcast_ref() {
        tracing::warn!("{error}");
        logging::finish(None);
        return Err(error.context(start_again()));
    }
    if settings.log_format == Some(LogFormat::Json) {
        tracing::error!("{}", describe(&error));
    }
    Err(error)
}

async fn run_member(serve: &Serve, settings: &Settings) -> anyhow::Result<()> {
    let mut stop_requested = std::pin::pin!(signal::stop_requested()?);
    let hedge_delay = serve.hedge_delay.map(|millis| Duration::from_millis(millis.into()));
    let options =
        hedge_delay.into_iter().fold(settings.node_options(), |it, delay| it.hedge_delay(delay));
    let options = if serve.salvage { options.salvage() } else { options };
    // A mistake is reported before recovery, which can take a while.
    let redis = settings.open_redis_ports().await?;
    match hedgerow_redis::check_lua() {
        Err(error) if redis.is_none() => tracing::warn!("no member may serve Redis: {error}"),
        checked => checked?,
    }
    let descriptors_for_clients = clients_max();
    let etcd = settings.open_etcd_port().await?;
    let http = ListenAddress::bind_if_given(&settings.http, "HTTP").await?;

    let servers = Servers::default();
    let database = Database::new(servers.clone());
    let RedisSessions { registry, gauges, .. } = servers.redis;
    let node = tokio::select! {
        node = Node::start(&serve.dir, database, options) => node?,
        () = &mut stop_requested => return Ok(()),
    };
    let Status { name: member, engine, .. } = node.status().await.unwrap_or_default();
    let may_lie = engine.parse() == Ok(Engine::HotStuff);
    ensure!(etcd.is_none() || !may_lie, NO_ETCD_UNDER_HOTSTUFF);
    if redis.is_some() && may_lie {
        tracing::warn!("under hotstuff a member refuses Redis commands; run `hedgerow proxy`");
    }
    tracing::info!(
        member,
        version = env!("CARGO_PKG_VERSION"),
        memory_mib = node.client().memory().total_bytes() >> 20,
        "running"
    );
    let (slow_log, memory) = (node.client().slow_log(), node.client().memory().clone());
    hedgerow_redis::limit_script_caches(&memory);
    tokio::spawn(allocator::follow_budget(memory.clone()));
    let ports = if redis.is_some() && etcd.is_some() { 2 } else { 1 };
    let clients_max = descriptors_for_clients.min(memory.clients_max()) / ports;
    let server = ServerInfo {
        member,
        clients_max,
        gauges,
        registry,
        slow_log,
        memory,
        ..settings.server_info()
    };
    if let Some(listener) = http {
        tokio::spawn(http::monitor_member(listener, node.clone(), server.gauges.clone()));
    }

    let is_open = watch::Sender::new(true);
    let closed = async || _ = is_open.subscribe().wait_for(|is_open| !is_open).await;
    let close = async {
        tokio::select! {
            _ = node.stopped() => {}
            () = stop_requested => tracing::info!("stopping"),
            () = supervisor_gone(), if serve.supervised => {}
        }
        is_open.send_replace(false);
    };
    let (own_address, registry) =
        (redis.as_ref().map(|ports| OwnAddress::of(ports, &server)), server.registry.clone());
    let announce = async {
        tokio::select! {
            () = hedgerow_server::redis::announce(&node, &registry, own_address), if !may_lie => {}
            () = closed() => {}
        }
    };
    let serve_redis = async {
        let Some(ports) = redis else { return };
        let port = ports.redis.local_addr().expect("it is bound").port();
        hedgerow_server::redis::serve(
            ports,
            node.client().clone(),
            Some(node.clone()),
            ServerInfo { port, ..server },
            closed(),
        )
        .await;
    };
    let serve_etcd = async {
        let Some(port) = etcd else { return };
        hedgerow_server::etcd::serve(port, clients_max, node.clone(), servers.etcd, closed()).await;
    };
    tokio::join!(close, announce, serve_redis, serve_etcd);
    Ok(node.stop().await?)
}
