//! A validator with real time, a store and a network.

mod driver;

use std::sync::Arc;
use std::time::Duration;

use bitcoin::{FeeRate, Txid};
use hedgerow_net::{Member, Mesh};
use hedgerow_store::{Options, Store};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, oneshot};

use self::driver::{Driver, Request};
use crate::{
    Accounts, Error, Fault, Genesis, Payment, Refusal, Standing, Validator, ValidatorDirectory,
};

const REQUESTS_MAX: usize = 1024;
const STORE_MEMORY_BYTES: usize = 64 << 20;

/// Where a payment stands on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    /// For good.
    Accepted,
    /// For good: another payment has one of its coins.
    Rejected,
    /// It is being polled.
    Pending,
    /// This node has not met it, or has shelved it.
    Unknown,
}

/// A node at a glance.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The validator's.
    pub name: String,
    /// The id of the transaction that made the first coins.
    pub genesis: Txid,
    /// How many there are.
    pub validators: usize,
    /// The share of the stake that it is connected to, with its own.
    pub stake_reached: f64,
    /// How it polls.
    pub snow: hedgerow_consensus::snow::Parameters,
    /// The rest.
    #[serde(flatten)]
    pub standing: Standing,
}

impl Status {
    /// Why the node should get no clients.
    pub fn obstacle(&self) -> Option<&'static str> {
        if !self.standing.ready {
            Some("bootstrapping")
        } else if self.stake_reached * f64::from(self.snow.k) < self.snow.alpha_confidence.into() {
            Some("too little stake is in reach")
        } else {
            None
        }
    }
}

/// A handle on a running validator. It stops when the last clone is dropped.
#[derive(Clone)]
pub struct Node {
    pub(crate) genesis: Arc<Genesis>,
    store: Arc<Store>,
    requests: mpsc::Sender<Request>,
    /// One scan of the coins runs at a time.
    pub(crate) scans: Arc<Semaphore>,
}

pub(crate) fn stopped() -> Error {
    Error::Network("the node has stopped".into())
}

impl Node {
    /// Recovers the validator's data, and returns it with the future that runs it. That ends only
    /// at a fault or once no handle is left, and may be dropped at any time.
    pub fn start(
        home: &ValidatorDirectory,
        peers: TcpListener,
    ) -> Result<(Self, impl Future<Output = Result<(), Error>> + use<>), Error> {
        let (endpoint, genesis) = (home.endpoint()?, home.genesis.clone());
        let mut options = Options::default();
        (options.memory_bytes, options.checkpoint_bytes_min) =
            (STORE_MEMORY_BYTES, STORE_MEMORY_BYTES / 4);
        let store = Arc::new(Store::open(home.path.join("data"), options).map_err(Fault::from)?);
        let validator = Validator::open(
            genesis.clone(),
            home.me,
            store.clone(),
            rand::random(),
            Default::default(),
        )?;

        let (mut mesh, events) = Mesh::start(endpoint, peers);
        let others = (0..)
            .zip(&genesis.genesis_config.validators)
            .filter(|(id, _)| *id != u64::from(home.me.0));
        let member = |(id, it): (_, &crate::Stakeholder)| Member {
            id,
            name: it.name.clone(),
            address: it.address.clone(),
        };
        mesh.set_peers(others.map(member).collect(), Vec::new());
        let (requests, receiver) = mpsc::channel(REQUESTS_MAX);
        let driver = Driver::new(home, validator, store.clone(), mesh);
        Ok((
            Self { genesis, store, requests, scans: Semaphore::new(1).into() },
            driver.run(events, receiver),
        ))
    }

    /// What is accepted and on disk.
    pub fn accounts(&self) -> Accounts {
        Accounts(self.store.snapshot())
    }

    /// Hands the request over, and returns the wait for its answer.
    async fn ask<T, F: FnOnce(oneshot::Sender<T>) -> Request>(
        &self,
        request: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(request(reply)).await;
        async { answer.await.map_err(|_| stopped()) }
    }

    /// Takes payments in the order of the calls. The second future ends once the payment is on this
    /// node's disk, or refused.
    pub async fn submit(
        &self,
        payment: Arc<Payment>,
        fee_rate_max: Option<FeeRate>,
    ) -> impl Future<Output = Result<Result<Txid, Refusal>, Error>> + use<> {
        self.ask(move |reply| Request::Submit(payment, fee_rate_max, reply)).await
    }

    /// The second future ends once the payment is decided, or after `patience`.
    pub async fn wait_for(
        &self,
        id: Txid,
        patience: Duration,
    ) -> impl Future<Output = Result<Fate, Error>> + use<> {
        let deadline = tokio::time::Instant::now() + patience;
        self.ask(move |reply| Request::Wait(id, deadline, reply)).await
    }

    /// How it is doing.
    pub async fn status(&self) -> Result<Status, Error> {
        self.ask(Request::Status).await.await
    }
}
