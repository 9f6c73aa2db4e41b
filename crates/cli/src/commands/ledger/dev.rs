//! A local network of real processes.

use anyhow::{Error, ensure};
use hedgerow_ledger::bitcoin::Network;
use hedgerow_ledger::rpc::Client;
use hedgerow_ledger::{Genesis, GenesisConfig, Grant, Key, Kind, Stakeholder, Wallet};
use hedgerow_net::free_ports;

use crate::arguments::ledger::Dev;

use crate::listen::{ListenAddress, hold_ports};
use crate::signal;
use crate::supervisor::Supervisor;

const NODES_DEFAULT: u8 = 12;
const WALLET_FILE: &str = "wallet.toml";
const WALLET_SATOSHIS: u64 = 5_000_000_000;

pub(super) async fn run(dev: Dev) -> anyhow::Result<()> {
    let stop_requested = signal::stop_requested()?;
    let existing = hedgerow_settings::files::check_vacant(&dev.dir)
        .is_err()
        .then(|| reopen(&dev))
        .transpose()?;
    let wanted = dev.nodes.unwrap_or(NODES_DEFAULT).into();
    let count = existing.as_ref().map_or(wanted, |it| it.genesis_config().validators.len());
    let (rpc_ports, held) = hold_ports(dev.port, count, "JSON-RPC").await?;
    let genesis = existing.map_or_else(|| create(&dev, count), Ok)?;
    let http_ports = free_ports(count)?;
    drop(held);

    let (mut supervisor, mut clients) = (Supervisor::default(), Vec::new());
    for ((validator, rpc), http) in
        genesis.genesis_config().validators.iter().zip(rpc_ports).zip(http_ports)
    {
        let mut arguments =
            vec!["ledger".into(), "serve".into(), dev.dir.join(&validator.name).into()];
        arguments.extend(["--rpc", &rpc.to_string(), "--http", &http.to_string()].map(Into::into));
        let ports = format!("JSON-RPC on 127.0.0.1:{rpc}  http://127.0.0.1:{http}/  ");
        supervisor.spawn(("Validator", &validator.name), arguments, ports)?;
        clients.push(Client::new(ListenAddress::loopback(rpc).to_string(), None));
    }
    let are_ready = async || {
        for client in &mut clients {
            if !client.status().await.is_ok_and(|it| it.obstacle().is_none()) {
                return Ok(false);
            }
        }
        Ok(true)
    };
    let head = format!(
        "The ledger is ready, with its data in {}. Any validator takes any payment:",
        dev.dir.display()
    );
    let (wallet, port) = (dev.dir.join(WALLET_FILE), dev.port);
    let coins = match wallet.exists() {
        true => format!(
            "To pay: hedgerow ledger wallet --rpc {port} --file {} pay ADDRESS SATOSHIS",
            wallet.display()
        ),
        false => format!("The first coins are the outputs of {}.", genesis.txid()),
    };
    supervisor
        .run(are_ready, (head, format!("{coins}\nCtrl-C stops the network.")), stop_requested)
        .await
}

fn reopen(dev: &Dev) -> anyhow::Result<Genesis> {
    let (genesis, dir) = (Genesis::within(&dev.dir)?, dev.dir.display());
    let GenesisConfig { validators, coins, .. } = genesis.genesis_config();
    let count = validators.len();
    ensure!(
        dev.nodes.is_none_or(|nodes| usize::from(nodes) == count),
        "{dir} holds a network of {count} validators; leave out --nodes, or choose another --dir"
    );
    ensure!(
        dev.fund.is_empty() || dev.fund == *coins,
        "{dir} holds a network with other first coins; leave out --fund, or choose another --dir"
    );
    Ok(genesis)
}

fn create(dev: &Dev, count: usize) -> anyhow::Result<Genesis> {
    let holder = |(port, number)| Stakeholder {
        name: format!("n{number}"),
        address: format!("127.0.0.1:{port}"),
        stake: 1,
    };
    let validators = free_ports(count)?.into_iter().zip(1..).map(holder).collect();
    let key = dev.fund.is_empty().then(|| Key::new(Kind::Segwit, &mut rand::rng()));
    let grant = |key: &Key| Grant {
        address: key.address(Network::Regtest).to_string(),
        satoshis: WALLET_SATOSHIS,
    };
    let coins = key.iter().map(grant).chain(dev.fund.clone()).collect();
    let genesis = Genesis::new(GenesisConfig::new(validators, coins)).map_err(Error::msg)?;
    hedgerow_ledger::init(&dev.dir, &genesis)?;
    key.map(|key| Wallet::add_key(&dev.dir.join(WALLET_FILE), &key, None)).transpose()?;
    Ok(genesis)
}
