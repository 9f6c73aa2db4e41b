use hedgerow::Client;
use hedgerow_redis::ServerInfo;

use super::serve::{clients_max, start_logging};
use crate::arguments::Proxy;
use crate::signal;
use crate::supervisor::supervisor_gone;

pub(crate) async fn run(Proxy { dir, settings, supervised }: Proxy) -> anyhow::Result<()> {
    settings.check_for_proxy()?;
    start_logging((settings.log_level, settings.log_format), supervised);
    let stop_requested = signal::stop_requested()?;
    settings.check_exposure().await?;
    let (tls, client) = (settings.client_tls()?, Client::connect(&dir).await?);
    let listener =
        settings.redis.as_ref().expect("the flag is required").bind("Redis clients").await?;
    let server = ServerInfo {
        member: "proxy".into(),
        port: listener.local_addr()?.port(),
        clients_max: clients_max(),
        requires_auth: settings.requires_auth(),
        ..ServerInfo::default()
    };
    tracing::info!(port = server.port, version = env!("CARGO_PKG_VERSION"), "running");
    let closed = async {
        tokio::select! {
            () = stop_requested => tracing::info!("stopping"),
            () = supervisor_gone(), if supervised => {}
        }
    };
    hedgerow_redis::serve((listener, tls), client, server, closed).await;
    Ok(())
}
