use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::{AnyEngine, Timing};
use hedgerow_disk::{Directory, memory_limit};
use hedgerow_machine::memory::MemoryBudget;
use hedgerow_net::listen_as;
use hedgerow_replica::{Config, EngineMaker, Limits, Replica};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::admin::{BackupStream, Service};
use crate::cluster::NodeDirectory;
use crate::host::{Call, Clock, HostTask, Resources, WeakCalls};
use crate::{Cause, Client, Error, Pending, Request, RequestError, StateMachine, Status};

/// A smaller memory budget counts as this one.
pub const MEMORY_BYTES_MIN: u64 = 128 << 20;

/// How to run a node. The default suits a member that can bind the address its peers dial.
#[derive(Clone, Debug, Default)]
pub struct Options {
    peer_listen: Option<String>,
    data: Option<PathBuf>,
    hedge_delay: Option<Duration>,
    threads: Option<NonZeroUsize>,
    memory_bytes: Option<u64>,
    is_salvaging: bool,
}

impl Options {
    /// Binds `address` for peers, instead of the address that they dial.
    pub fn peer_listen(mut self, address: impl Into<String>) -> Self {
        self.peer_listen = Some(address.into());
        self
    }

    /// Keeps the log and the store in `directory`, instead of in `data` among the member's files.
    pub fn data(mut self, directory: impl Into<PathBuf>) -> Self {
        self.data = Some(directory.into());
        self
    }

    /// Builds each queue of [slow replies](crate::SlowReply) on that many threads, instead of one for each core.
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Sizes the node's queues and unsaved changes for a process that has this many bytes, instead of all that its
    /// cgroup or machine has.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory_bytes = Some(bytes);
        self
    }

    /// Talks to no peer, and only lets [`Administrator::salvage`](crate::Administrator::salvage) copy
    /// the data. A member that has stopped after a fork or a rollback starts only so.
    pub fn salvage(mut self) -> Self {
        self.is_salvaging = true;
        self
    }

    pub(crate) fn data_of(&self, node_directory: &NodeDirectory) -> PathBuf {
        self.data.clone().unwrap_or_else(|| node_directory.default_data())
    }

    pub(crate) fn engine_maker(&self) -> EngineMaker {
        let timing = Timing { forced_delay: self.hedge_delay, ..Timing::default() };
        Box::new(move |config| Box::new(AnyEngine::new(config, timing, rand::random())))
    }

    /// Hedges after `delay` instead of a measured time, or under RACS complains then. It is for
    /// experiments: any delay is safe, and none is better.
    #[doc(hidden)]
    pub fn hedge_delay(mut self, delay: Duration) -> Self {
        self.hedge_delay = Some(delay);
        self
    }
}

/// A running member. Clones share it, and it stops when the last is dropped.
#[derive(Clone, Debug)]
pub struct Node {
    client: Client,
    hash_key: [u8; 16],
    outcome: watch::Receiver<Option<Result<(), Error>>>,
}

impl Node {
    /// Starts the member whose files [`init`](crate::init) wrote to `directory`, on the current
    /// Tokio runtime. `machine` must be in its initial state; the node brings it up to date.
    ///
    /// A new cluster answers requests once all of its members have started.
    pub async fn start(
        directory: impl AsRef<Path>,
        machine: impl StateMachine,
        options: Options,
    ) -> Result<Self, Error> {
        Self::start_boxed(directory.as_ref(), Box::new(machine), options).await
    }

    async fn start_boxed(
        directory: &Path,
        machine: Box<dyn StateMachine>,
        options: Options,
    ) -> Result<Self, Error> {
        let node_directory = NodeDirectory::read(directory)?;
        node_directory.check_not_superseded()?;
        let (endpoint, data_path) = (node_directory.endpoint()?, options.data_of(&node_directory));
        let data = Arc::new(node_directory.lock_data(&data_path)?.surviving_read_faults());
        let owns_directory = node_directory.has_claimed(&data_path);
        let address = options.peer_listen.as_ref().unwrap_or(&node_directory.me.address);
        let listener = match options.peer_listen {
            Some(_) => TcpListener::bind(address).await,
            None => listen_as(address).await,
        };
        let listener = listener.map_err(|cause| {
            Error::Network(Cause::within(&format!("cannot listen for peers on {address}"), cause))
        })?;

        if let Ok(address) = listener.local_addr() {
            tracing::info!(%address, "listening for peers");
        }
        let memory_bytes = options.memory_bytes.unwrap_or_else(memory_limit).max(MEMORY_BYTES_MIN);
        if options.memory_bytes > Some(memory_limit()) {
            tracing::warn!("the memory budget is more than this machine or cgroup has");
        }
        let memory = MemoryBudget::new(memory_bytes as usize);
        let disk_bytes = data.space().map_or(u64::MAX, |space| space.total_bytes);
        let limits = Limits::within(memory.total_bytes()).on_disk(disk_bytes);
        let config = Config {
            is_salvaging: options.is_salvaging,
            owns_directory,
            limits,
            ..node_directory.config()?
        };
        let (clock, hash_key) = (Clock::start(), node_directory.settings.hash_key());
        let make_engine = options.engine_maker();
        let recover = move || Replica::open(config, make_engine, machine, data, &|| clock.read());
        let opened = tokio::task::spawn_blocking(recover).await.map_err(|_| Error::Panicked)?;
        let opened =
            opened.map_err(|fault| node_directory.with_remedy(Error::from_fault(fault)))?;
        if !owns_directory {
            node_directory.claim(&data_path)?;
        }

        let cores = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let resources = Resources { threads: options.threads.unwrap_or_else(cores), memory };
        let (task, host) =
            HostTask::for_member(node_directory, clock, opened, endpoint, listener, resources)?;
        Ok(Self { client: Client { host }, hash_key, outcome: task.spawn() })
    }

    pub(crate) fn calls(&self) -> WeakCalls {
        WeakCalls(self.client.host.calls.downgrade())
    }

    /// Sends requests through this member. Under HotStuff it refuses them, as they are not signed.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// See [`Client::propose`].
    pub async fn propose(&self, command: impl Into<Vec<u8>>) -> Result<Vec<u8>, RequestError> {
        self.client.propose(command).await
    }

    /// See [`Client::query`].
    pub async fn query(&self, query: impl Into<Vec<u8>>) -> Result<Vec<u8>, RequestError> {
        self.client.query(query).await
    }

    /// See [`Client::submit`].
    pub async fn submit(&self, request: Request) -> Pending {
        self.client.submit(request).await
    }

    /// This member's view of the cluster, or `None` once it has stopped.
    pub async fn status(&self) -> Option<Status> {
        self.calls().ask(Call::Status).await
    }

    /// A backup for [`restore`](crate::restore), with every command that was answered before it is
    /// first read. While it is held, the store reuses no space.
    /// Under HotStuff it rests on this member's word, which [`Administrator::backup`](crate::Administrator::backup)
    /// does not.
    pub fn backup(&self) -> BackupStream {
        BackupStream::new(Service::new(self.calls(), self.hash_key))
    }

    /// Waits until the node has stopped, and returns why. A node stops by itself when its disk
    /// fails, when it finds its data lost, and when it is removed.
    pub async fn stopped(&self) -> Result<(), Error> {
        let mut outcome = self.outcome.clone();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|set| set.clone());
        outcome.unwrap_or(Err(Error::Panicked))
    }

    /// Gives the node two seconds to hand over the lead and answer its requests, stops it, and
    /// waits until its port and its directory are free. Nothing is lost without this call.
    pub async fn stop(&self) -> Result<(), Error> {
        let _ = self.calls().send(Call::Stop);
        self.stopped().await
    }
}
