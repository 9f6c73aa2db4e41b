//! The task that gives a [`Driver`] real time, real disks and a real network. A member and a client of a
//! HotStuff cluster each run one.

mod admission;
mod call;
mod chores;
mod clock;
mod io;
mod pacing;
mod requester;
mod slow_requests;
mod unloaded_round;
mod workers;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_disk::memory_limit;
use hedgerow_machine::memory::MemoryBudget;
use hedgerow_net::{AdminConnection, Mesh};
use hedgerow_replica::{
    ClientConnection, ClientId, ClientMessage, Driver, Event, GroupId, MemberId, Opened, Operation,
    Time,
};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

pub(crate) use self::admission::Admission;
pub(crate) use self::call::{Answered, Call, WeakCalls};
pub(crate) use self::clock::Clock;
use self::io::{Caller, Directory, Io};
pub use self::requester::Requester;
use self::slow_requests::SlowRequests;
use self::workers::{Panicked, Workers};
use crate::admin::Service;
use crate::cluster::{ClientDirectory, NodeDirectory};
use crate::{Error, SlowLog, Status};

/// The most inputs of one kind between two polls, so that none starves the others.
const INPUTS_PER_TURN_MAX: usize = 1024;

/// The messages for a peer that does not read may take one part in this many of the memory budget.
const MEMORY_PARTS_PER_PEER: usize = 16;

const ADMIN_CONNECTIONS_MAX: usize = 64;

/// A member of another cluster dials several times a second.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The way to a running host. It stops once every clone is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub(crate) calls: mpsc::UnboundedSender<Call>,
    pub(crate) admission: Admission,
    pub(crate) slow_log: Arc<SlowLog>,
    pub(crate) memory: MemoryBudget,
}

/// What a member may use of its machine.
pub(crate) struct Resources {
    /// For each queue of slow replies.
    pub(crate) threads: NonZeroUsize,
    pub(crate) memory: MemoryBudget,
}

/// A driver, its I/O, and the queues that feed it.
pub(crate) struct HostTask {
    driver: Driver<Caller>,
    io: Io,
    network: mpsc::Receiver<hedgerow_net::Event>,
    calls: mpsc::UnboundedReceiver<Call>,
    completions: mpsc::UnboundedReceiver<Result<Event, Panicked>>,
    admin_connections: JoinSet<()>,
    /// Until then, callers from other clusters are not logged.
    next_warning_at: Instant,
}

impl HostTask {
    fn new(
        directory: Directory,
        clock: Clock,
        mut mesh: Mesh,
        network: mpsc::Receiver<hedgerow_net::Event>,
        memory: MemoryBudget,
    ) -> (Self, Handle) {
        mesh.limit_queues(memory.total_bytes() / MEMORY_PARTS_PER_PEER);
        let (send_call, calls) = mpsc::unbounded_channel();
        let (report_completion, completions) = mpsc::unbounded_channel();
        let (admission, window) = admission::open(memory.request_bytes_max());
        let io = Io {
            directory,
            clock,
            mesh,
            memory: memory.clone(),
            window,
            pacing: Default::default(),
            slow_requests: SlowRequests::default(),
            workers: Workers::new(report_completion),
            calls: WeakCalls(send_call.downgrade()),
            chores: JoinSet::new(),
            writes: Default::default(),
            reads: Default::default(),
            pending_writes: 0,
            traffic: Default::default(),
            polled_at: Instant::default(),
            outcome: None,
        };
        let (driver, admin_connections) = (Driver::default(), JoinSet::new());
        let slow_log = io.slow_requests.log.clone();
        let handle = Handle { calls: send_call, admission, slow_log, memory };
        let next_warning_at = Instant::default();
        (
            Self { driver, io, network, calls, completions, admin_connections, next_warning_at },
            handle,
        )
    }

    /// The host of a member whose replica has been opened with `clock`.
    pub(crate) fn for_member(
        directory: NodeDirectory,
        clock: Clock,
        opened: Opened,
        endpoint: hedgerow_net::Endpoint,
        listener: TcpListener,
        Resources { threads, memory }: Resources,
    ) -> Result<(Self, Handle), Error> {
        let me = directory.me.id;
        let (mesh, network) = Mesh::start(endpoint, listener);
        let (mut task, handle) =
            Self::new(Directory::Node(directory), clock, mesh, network, memory);
        task.io.workers.threads_per_queue = threads;
        for worker in opened.workers {
            task.io.workers.spawn(GroupId::ROOT, None, vec![worker])?;
        }
        task.driver.add_replica(opened.replica);
        task.io.chores.spawn(chores::announce_keys(
            me,
            task.io.mesh.endpoint(),
            task.io.calls.clone(),
        ));
        Ok((task, handle))
    }

    /// The host of a client of a HotStuff cluster.
    pub(crate) fn for_client(directory: ClientDirectory) -> Result<(Self, Handle), Error> {
        let clock = Clock::start();
        let (mesh, network) = Mesh::dial_only(directory.endpoint()?);
        let (signer, validators) = (directory.signer.clone(), directory.validator_set());
        let client = hedgerow_replica::Client::new(
            GroupId::ROOT,
            signer,
            validators,
            clock.read(),
            rand::random(),
        );
        let settings = directory.settings.clone();
        let directory = Directory::Client { settings, files: Arc::new(Mutex::new(directory)) };
        let memory = MemoryBudget::new(memory_limit() as usize);
        let (mut task, handle) = Self::new(directory, clock, mesh, network, memory);
        task.driver.add_client(client);
        Ok((task, handle))
    }

    /// Runs the host on the current Tokio runtime. The channel tells why it has stopped, once it has let go of
    /// the port and the directory.
    pub(crate) fn spawn(self) -> watch::Receiver<Option<Result<(), Error>>> {
        let (report, outcome) = watch::channel(None);
        tokio::spawn(async move { report.send(Some(self.run().await)) });
        outcome
    }

    async fn run(mut self) -> Result<(), Error> {
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        // The first poll says which keys are refused, so it comes before any connection is served.
        let outcome = loop {
            let wake_at = self.poll();
            if let Some(outcome) = self.io.outcome.take() {
                break outcome;
            }
            if wake_at <= self.io.polled_at {
                tokio::task::yield_now().await;
            } else {
                self.stay_awake().await;
                self.io.clock.ring_by(timer.as_mut(), wake_at);
                tokio::select! {
                    biased;
                    Some(done) = self.completions.recv() => self.on_completion(self.io.clock.read(), done),
                    Some(event) = self.network.recv() => self.on_network(self.io.clock.read(), event),
                    call = self.calls.recv() => self.on_call(self.io.clock.read(), call),
                    () = &mut timer => {}
                }
            }
            self.take_ready_inputs();
            self.gather_requests().await;
            if let Some(outcome) = self.io.outcome.take() {
                break outcome;
            }
        };
        self.close(outcome).await
    }

    fn has_input(&self) -> bool {
        !(self.completions.is_empty() && self.network.is_empty() && self.calls.is_empty())
    }

    /// Any other task or thread that has work goes first.
    async fn stay_awake(&mut self) {
        let Some(until) = self.io.pacing.stay_awake_until() else { return };
        while !self.has_input() && self.io.clock.now() < until {
            tokio::task::yield_now().await;
            if !self.has_input() {
                std::thread::yield_now();
            }
        }
    }

    async fn gather_requests(&mut self) {
        let Some(until) = self.io.pacing.gather_until(self.io.clock.now()) else { return };
        loop {
            // The first has the runtime look at the sockets, and the second lets their connections run.
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
            let has_more = !self.calls.is_empty();
            self.take_ready_inputs();
            if !has_more || self.io.clock.now() >= until {
                return;
            }
        }
    }

    fn poll(&mut self) -> Instant {
        let time = self.io.clock.read();
        self.io.polled_at = time.now;
        self.io.window.set_round_time(self.driver.round_time(GroupId::ROOT));
        let wake_at = self.driver.poll(time, &mut self.io).unwrap_or(time.now);
        self.io.slow_requests.end_remote();
        wake_at
    }

    async fn close(mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        drop(self.calls);
        drop(self.driver);
        self.admin_connections.shutdown().await;
        self.io.chores.shutdown().await;
        self.io.mesh.close().await;
        self.io.workers.finish().await;
        match &self.io.directory {
            Directory::Node(directory) => outcome.map_err(|error| directory.with_remedy(error)),
            Directory::Client { .. } => outcome,
        }
    }

    /// Everything that is ready goes in before one poll, which is what makes batches grow.
    fn take_ready_inputs(&mut self) {
        let time = self.io.clock.read();
        while let Ok(done) = self.completions.try_recv() {
            self.on_completion(time, done);
        }
        for _ in 0..INPUTS_PER_TURN_MAX {
            let Ok(event) = self.network.try_recv() else { break };
            self.on_network(time, event);
        }
        for _ in 0..INPUTS_PER_TURN_MAX {
            let Ok(call) = self.calls.try_recv() else { break };
            self.on_call(time, Some(call));
        }
    }

    fn on_completion(&mut self, time: Time, done: Result<Event, Panicked>) {
        self.io.pacing.on_completion(time.now);
        match done {
            Ok(completion) => self.driver.handle(time, completion),
            Err(Panicked) => self.io.outcome = Some(Err(Error::Panicked)),
        }
    }

    fn on_network(&mut self, time: Time, event: hedgerow_net::Event) {
        use hedgerow_net::Event as Network;

        let event = match event {
            Network::Message(from, bytes) => {
                self.io.traffic_with(MemberId(from)).received_bytes += bytes.len() as u64;
                Event::Message(MemberId(from), bytes)
            }
            Network::LinkUp(peer) => Event::LinkUp(MemberId(peer)),
            Network::LinkDown(peer) => Event::LinkDown(MemberId(peer)),
            Network::Dismissed(by) => Event::Dismissed(MemberId(by)),
            Network::Client { connection, client, message } => Event::Client(ClientMessage {
                connection: ClientConnection(connection),
                client: ClientId(client),
                bytes: message,
            }),
            Network::OtherCluster(caller) => return self.on_other_cluster(time, caller),
            Network::Admin(connection) => return self.serve_administrator(connection),
        };
        self.driver.handle(time, event);
    }

    /// A lone founder's clients would see an empty database, and write to it, beside the cluster that has their data.
    /// Any other cluster goes on, since one forgotten machine must not stop it.
    fn on_other_cluster(&mut self, time: Time, caller: SocketAddr) {
        match &self.io.directory {
            Directory::Node(directory) if directory.has_founded_unasked() => {
                self.io.outcome = Some(Err(directory.supersede(caller)));
            }
            _ if time.now < self.next_warning_at => {}
            _ => {
                self.next_warning_at = time.now + WARNING_INTERVAL;
                tracing::warn!(
                    caller = %caller.ip(),
                    "refused a member of another cluster; if this cluster's founders have lost their volumes, that one has the data"
                );
            }
        }
    }

    fn serve_administrator(&mut self, connection: Box<AdminConnection>) {
        while self.admin_connections.try_join_next().is_some() {}
        if self.admin_connections.len() < ADMIN_CONNECTIONS_MAX {
            let service =
                Service::new(self.io.calls.clone(), self.io.directory.settings().hash_key());
            self.admin_connections.spawn(async { _ = service.run(connection).await });
        }
    }

    /// `None` means that every handle has been dropped.
    fn on_call(&mut self, time: Time, call: Option<Call>) {
        let replica = self.driver.replica(GroupId::ROOT);
        match call {
            Some(Call::Request { operation, respond, ticket }) => {
                self.io.pacing.on_request();
                self.io.pending_writes += u64::from(matches!(operation, Operation::Command(_)));
                let caller = Caller::new(&operation, respond, ticket);
                self.driver.request(time, GroupId::ROOT, operation, caller);
            }
            Some(Call::EpochChangeProofs { after_epoch, respond }) => {
                let _ = respond
                    .send(replica.map(|it| it.proofs_after(after_epoch)).unwrap_or_default());
            }
            Some(Call::Status(respond)) => {
                if let (Some(replica), Directory::Node(directory)) = (replica, &self.io.directory) {
                    let _ =
                        respond.send(self.io.complete(Status::new(directory, replica.status())));
                }
            }
            Some(Call::Directory(respond)) => {
                if let Directory::Node(directory) = &self.io.directory {
                    let _ = respond.send(directory.clone());
                }
            }
            Some(Call::Found(group)) => self.driver.handle(time, Event::Found(group)),
            Some(Call::Stop) => self.driver.handle(time, Event::Shutdown),
            None => self.io.outcome = Some(Ok(())),
        }
    }
}
