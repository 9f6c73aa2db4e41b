use hedgerow::Client;
use hedgerow_redis::{ConnectionRegistry, ServerInfo};

use crate::arguments::Proxy;
use crate::process::clients_max;
use crate::supervisor::supervisor_gone;
use crate::{allocator, logging, signal};

pub(crate) async fn run(Proxy { dir, settings, supervised }: Proxy) -> anyhow::Result<()> {
    settings.check_for_proxy()?;
    logging::start(settings.log_level, settings.log_format, supervised)?;
    let stop_requested = signal::stop_requested()?;
    let ports = settings.open_redis_ports().await?.expect("the flag is required");
    let client = Client::connect(&dir).await?;
    tokio::spawn(allocator::follow_budget(client.memory().clone()));
    let server = ServerInfo {
        member: "proxy".into(),
        port: ports.redis.local_addr()?.port(),
        clients_max: clients_max().min(client.memory().clients_max()),
        registry: ConnectionRegistry::for_proxy(rand::random()).into(),
        slow_log: client.slow_log(),
        memory: client.memory().clone(),
        ..settings.server_info()
    };
    tracing::info!(port = server.port, version = env!("CARGO_PKG_VERSION"), "running");
    let closed = async {
        tokio::select! {
            () = stop_requested => tracing::info!("stopping"),
            () = supervisor_gone(), if supervised => {}
        }
    };
    hedgerow_server::redis::serve(ports, client, None, server, closed).await;
    Ok(())
}
