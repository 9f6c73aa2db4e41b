use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use hedgerow::{Engine, Error, Node, Options, Status};
use hedgerow_database::{AdminCommand, Database, RedisSessions};
use hedgerow_redis::ServerInfo;
use hedgerow_server::Servers;
use hedgerow_server::etcd::Port;
use hedgerow_server::redis::{OwnAddress, Ports};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::arguments::Serve;
use crate::http::Monitor;
use crate::listen::ListenAddress;
use crate::output::describe;
use crate::process::{clients_max, start_again};
use crate::settings::{LogFormat, NO_ETCD_UNDER_HOTSTUFF, Settings};
use crate::supervisor::supervisor_gone;
use crate::{allocator, logging, signal};

const QUOTA_RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A member to run, whose ports are open. A mistake in those is so reported before recovery, which can take a while.
#[derive(Default)]
pub(super) struct Launch {
    pub(super) directory: PathBuf,
    pub(super) options: Options,
    pub(super) redis: Option<Ports>,
    pub(super) server_info: ServerInfo,
    pub(super) etcd: Option<Port>,
    pub(super) http: Option<TcpListener>,
    /// Sets the cluster's quota, once there is a quorum.
    pub(super) quota: Option<AdminCommand>,
    pub(super) is_supervised: bool,
}

pub(crate) async fn run(mut serve: Serve) -> anyhow::Result<()> {
    let settings =
        std::mem::take(&mut serve.settings).or_from_file(&serve.dir, serve.config.as_deref())?;
    logging::start(settings.log_level, settings.log_format, serve.supervised)?;
    run_member(prepare(serve, &settings), settings.log_format).await
}

async fn prepare(serve: Serve, settings: &Settings) -> anyhow::Result<Launch> {
    let hedge_delay = serve.hedge_delay.map(|millis| Duration::from_millis(millis.into()));
    let options =
        hedge_delay.into_iter().fold(settings.node_options(), |it, delay| it.hedge_delay(delay));
    Ok(Launch {
        directory: serve.dir,
        options: if serve.salvage { options.salvage() } else { options },
        redis: settings.open_redis_ports().await?,
        server_info: settings.server_info(),
        etcd: settings.open_etcd_port().await?,
        http: ListenAddress::bind_if_given(&settings.http, "HTTP").await?,
        quota: None,
        is_supervised: serve.supervised,
    })
}

/// Runs a member until it is told to stop, or must. The log must have been started in that `format`.
pub(super) async fn run_member(
    launch: impl Future<Output = anyhow::Result<Launch>>,
    format: Option<LogFormat>,
) -> anyhow::Result<()> {
    let mut stop_requested = Box::pin(signal::stop_requested()?);
    let outcome = async {
        let launch = tokio::select! {
            launch = launch => launch?,
            () = &mut stop_requested => return Ok(()),
        };
        serve(launch, stop_requested).await
    };
    let Err(error) = outcome.await else { return Ok(()) };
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
    if format == Some(LogFormat::Json) {
        tracing::error!("{}", describe(&error));
    }
    Err(error)
}

async fn serve(
    launch: Launch,
    mut stop_requested: impl Future<Output = ()> + Unpin,
) -> anyhow::Result<()> {
    let Launch { directory, options, redis, server_info, etcd, http, quota, is_supervised } =
        launch;
    match hedgerow_redis::check_lua() {
        Err(error) if redis.is_none() => tracing::warn!("no member may serve Redis: {error}"),
        checked => checked?,
    }
    let descriptors_for_clients = clients_max();
    let servers = Servers::default();
    let database = Database::new(servers.clone());
    let RedisSessions { registry, gauges, .. } = servers.redis;
    let monitor = Monitor::new(gauges.clone(), etcd.is_some().then(|| servers.etcd.clone()));
    let node = tokio::select! {
        node = Node::start(&directory, database, options) => node?,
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
    let server =
        ServerInfo { member, clients_max, gauges, registry, slow_log, memory, ..server_info };
    if let Some(listener) = http {
        tokio::spawn(monitor.clone().serve(listener, node.clone()));
    }
    // Units that were written for etcd wait for this.
    if let Err(error) = sd_notify::notify(false, &[NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell systemd that this member runs");
    }

    let is_open = watch::Sender::new(true);
    let closed = async || _ = is_open.subscribe().wait_for(|is_open| !is_open).await;
    let close = async {
        tokio::select! {
            _ = node.stopped() => {}
            () = stop_requested => tracing::info!("stopping"),
            () = supervisor_gone(), if is_supervised => {}
        }
        is_open.send_replace(false);
    };
    let (own_address, registry) =
        (redis.as_ref().map(|ports| OwnAddress::of(ports, &server)), server.registry.clone());
    let set_quota = async {
        let Some(command) = quota else { return };
        while node.propose(command.encode()).await.is_err() {
            tokio::time::sleep(QUOTA_RETRY_PAUSE).await;
        }
    };
    let set_quota = async {
        tokio::select! {
            () = set_quota => {}
            () = closed() => {}
        }
    };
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
        let (view, metrics) = (servers.etcd, monitor.metrics_page());
        hedgerow_server::etcd::serve(port, clients_max, node.clone(), view, metrics, closed())
            .await;
    };
    tokio::join!(close, set_quota, announce, serve_redis, serve_etcd);
    Ok(node.stop().await?)
}
