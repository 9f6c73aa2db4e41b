use anyhow::{Context, ensure};
use hedgerow_ledger::{Node, ValidatorDirectory};
use hedgerow_net::listen_as;

use crate::arguments::ledger::Serve;
use crate::listen::ListenAddress;
use crate::process::clients_max;
use crate::supervisor::supervisor_gone;
use crate::{http, logging, signal};

pub(super) async fn run(serve: Serve) -> anyhow::Result<()> {
    logging::start(serve.log_level, serve.log_format, serve.supervised)?;
    let stop_requested = signal::stop_requested()?;
    let (home, password) = (ValidatorDirectory::read(&serve.dir)?, serve.password.read()?);
    if let Some(address) = &serve.rpc {
        let advice = "give --rpc-password-file, or listen on loopback";
        let is_safe = password.is_some() || address.is_loopback().await?;
        ensure!(is_safe, "JSON-RPC on {address} would be open to anybody; {advice}");
    }
    let dialled = &home.validator().address;
    let peers = match serve.peer_listen {
        Some(address) => address.bind("peers").await?,
        None => listen_as(dialled)
            .await
            .with_context(|| format!("cannot listen for peers on {dialled}"))?,
    };
    let (rpc, monitor) = (
        ListenAddress::bind_if_given(&serve.rpc, "JSON-RPC").await?,
        ListenAddress::bind_if_given(&serve.http, "HTTP").await?,
    );

    // There is a connection to each peer, and one from it.
    let clients_max =
        clients_max().saturating_sub(2 * home.genesis().genesis_config().validators.len());
    ensure!(
        clients_max > 0,
        "the limit on open files is too low for so many peers; raise `ulimit -n`"
    );
    let (node, running) = Node::start(&home, peers)?;
    tracing::info!(
        validator = home.validator().name,
        version = env!("CARGO_PKG_VERSION"),
        "running"
    );
    rpc.map(|listener| {
        tokio::spawn(http::serve_rpc(listener, node.clone(), password, clients_max))
    });
    monitor.map(|listener| tokio::spawn(http::monitor_validator(listener, node.clone())));
    tokio::select! {
        ended = running => ended?,
        () = stop_requested => tracing::info!("stopping"),
        () = supervisor_gone(), if serve.supervised => {}
    }
    Ok(())
}
