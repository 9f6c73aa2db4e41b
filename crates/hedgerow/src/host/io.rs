//! The real sockets, threads and files that a driver's outputs go to.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_machine::SlowHandle;
use hedgerow_machine::memory::{Account, Charge, Identity, MemoryBudget};
use hedgerow_net::{Mesh, Principal};
use hedgerow_replica::{
    Answer, ClientConnection, Contacts, Fault, FoundersMet, GroupId, Host, Job, KeyHolder,
    MemberId, Operation, Priority, Reply, ValidatorSet,
};
use tokio::task::JoinSet;

use super::admission::{Ticket, Window};
use super::call::{Answered, Respond, WeakCalls};
use super::chores;
use super::clock::Clock;
use super::pacing::Pacing;
use super::requester::Requester;
use super::slow_requests::SlowRequests;
use super::workers::{DiskTimings, Workers};
use crate::cluster::{ClientDirectory, NodeDirectory, Settings, is_unstarted};
use crate::{Error, MemoryStatus, Status, Timings, Traffic};

/// Execution lets ordering and the sockets have their turn after this long.
const EXECUTION_TURN: Duration = Duration::from_millis(1);

/// Only after this long is a batch interrupted, which ordinary ones never are.
const EXECUTION_TURN_MAX: Duration = Duration::from_millis(10);

/// A connection has few enough requests that replies this small need not count against it.
const UNCHARGED_BYTES_MAX: usize = 512;

/// The files that a host was started from.
pub(super) enum Directory {
    Node(NodeDirectory),
    /// The lock orders the writes, which other threads make.
    Client {
        settings: Settings,
        files: Arc<Mutex<ClientDirectory>>,
    },
}

/// Who waits for an operation.
pub(super) struct Caller {
    respond: Respond,
    ticket: Option<Ticket>,
    counts_as: Option<RequestKind>,
    /// Its number among the slow requests, if it has become one.
    slow_number: Option<u64>,
}

/// Which of a member's timings a request counts in.
enum RequestKind {
    Write,
    Read,
}

impl Caller {
    pub(super) fn new(operation: &Operation, respond: Respond, ticket: Option<Ticket>) -> Self {
        let counts_as = match operation {
            Operation::Command(_) => Some(RequestKind::Write),
            Operation::Query(_) | Operation::LocalQuery(_) => Some(RequestKind::Read),
            _ => None,
        };
        Self { respond, ticket, counts_as, slow_number: None }
    }

    fn requester(&self) -> Option<&Requester> {
        self.ticket.as_ref()?.requester.as_deref()
    }

    /// Counts a reply towards its client's share and memory.
    fn count_reply(&self, bytes: usize) -> Option<Charge> {
        let requester = self.requester()?;
        if self.slow_number.is_none() {
            requester.on_reply(bytes);
        }
        (bytes > UNCHARGED_BYTES_MAX).then(|| Charge::own(requester.account()).of(bytes))
    }
}

/// The I/O of a real process.
pub(super) struct Io {
    pub(super) directory: Directory,
    pub(super) clock: Clock,
    pub(super) mesh: Mesh,
    pub(super) memory: MemoryBudget,
    pub(super) window: Window,
    pub(super) pacing: Pacing,
    pub(super) slow_requests: SlowRequests,
    pub(super) workers: Workers,
    pub(super) calls: WeakCalls,
    pub(super) chores: JoinSet<()>,
    pub(super) writes: Timings,
    pub(super) reads: Timings,
    pub(super) pending_writes: u64,
    pub(super) traffic: BTreeMap<MemberId, Traffic>,
    /// When the poll that is under way began.
    pub(super) polled_at: Instant,
    /// Why the host stops, once it does.
    pub(super) outcome: Option<Result<(), Error>>,
}

impl Directory {
    pub(super) fn settings(&self) -> &Settings {
        match self {
            Self::Node(directory) => &directory.settings,
            Self::Client { settings, .. } => settings,
        }
    }
}

impl Io {
    pub(super) fn traffic_with(&mut self, peer: MemberId) -> &mut Traffic {
        self.traffic.entry(peer).or_default()
    }

    /// Adds what the host has measured to a replica's status.
    pub(super) fn complete(&self, mut status: Status) -> Status {
        for member in &mut status.members {
            member.traffic = self.traffic.get(&member.contact().id).copied().unwrap_or_default();
        }
        let DiskTimings { log_syncs, checkpoints } = self.workers.disk_timings();
        Status {
            writes: self.writes.clone(),
            reads: self.reads.clone(),
            pending_writes: self.pending_writes,
            log_syncs,
            checkpoints,
            large_commands: self.slow_requests.list(),
            memory: MemoryStatus::new(&self.memory),
            ..status
        }
    }
}

impl Host for Io {
    type Caller = Caller;

    fn send(&mut self, to: MemberId, message: Bytes, priority: Priority) {
        let bytes = message.len() as u64;
        match self.mesh.send(to.0, message, priority == Priority::Urgent) {
            true => self.traffic_with(to).sent_bytes += bytes,
            false => self.traffic_with(to).unsent_messages += 1,
        }
    }

    fn send_to_client(&mut self, connection: ClientConnection, message: Bytes, priority: Priority) {
        self.mesh.send_to_client(connection.0, message, priority == Priority::Urgent);
    }

    fn set_contacts(&mut self, Contacts { peers, refused, key_generations }: Contacts) {
        let principal = |holder| match holder {
            KeyHolder::Administrator => Principal::Administrator,
            KeyHolder::Member(MemberId(id)) => Principal::Member(id),
        };
        let generations =
            key_generations.into_iter().map(|(holder, oldest)| (principal(holder), oldest));
        self.mesh.accept_only(generations.collect());
        self.traffic.retain(|id, _| peers.iter().any(|peer| peer.id == *id));
        if let Directory::Node(directory) = &mut self.directory
            && !peers.is_empty()
            && let Some(record) = directory.on_peers()
        {
            self.chores.spawn_blocking(record);
        }
        let started = peers.into_iter().filter(|peer| !is_unstarted(&peer.name, peer.id));
        let routes = started.map(|peer| self.directory.settings().route_to(peer));
        self.mesh.set_peers(routes.collect(), refused.into_iter().map(|id| id.0).collect());
    }

    fn start_job(&mut self, group: GroupId, job: Job) {
        if job.log_bytes() > 0 {
            self.pacing.on_sync_begun(job.log_bytes(), self.polled_at);
        }
        if let Err(error) = self.workers.submit(group, job) {
            self.outcome = Some(Err(error));
        }
    }

    fn answer(&mut self, Answer { caller, result, elapsed }: Answer<Caller>) {
        if caller.slow_number.is_none() {
            self.pacing.on_request_done();
        }
        match caller.counts_as {
            Some(RequestKind::Write) => {
                self.pending_writes -= 1;
                self.writes.add(elapsed, result.is_err());
            }
            Some(RequestKind::Read) => self.reads.add(elapsed, result.is_err()),
            None => {}
        }
        // Whoever gets the reply must find it in the slow log.
        if let Some(number) = caller.slow_number {
            self.slow_requests.end(number);
        }
        let charge = match &result {
            Ok(Reply::Machine(reply)) => caller.count_reply(reply.len()),
            _ => None,
        };
        if result.is_err() && self.is_waiting(&caller) {
            caller.requester().inspect(|it| it.on_failure());
        }
        let _ = caller.respond.send(Answered { result, _charge: charge });
        if let Some(ticket) = caller.ticket {
            self.window.on_answered(ticket);
        }
    }

    fn on_slow_reply(&mut self, caller: &mut Caller, handle: &SlowHandle) {
        if caller.slow_number.is_none() {
            self.pacing.on_request_done();
        }
        let account = caller.requester().map(Requester::account);
        account.inspect(|account| handle.memory.charge_to(account));
        let client = account.map(Account::identity).unwrap_or_default();
        caller.slow_number = Some(self.slow_requests.begin(handle.summary.clone(), client));
        if let Some(ticket) = &mut caller.ticket {
            self.window.on_slow_reply(ticket);
        }
    }

    /// A proxy serves many clients, so each of its slow requests gives way on its own.
    fn on_slow_receipt(&mut self, handle: SlowHandle) {
        let account =
            self.memory.open(|| Identity { address: "proxy".into(), name: String::new() });
        handle.memory.charge_to(&account);
        self.slow_requests.begin_remote(handle, account.identity());
    }

    fn is_waiting(&self, caller: &Caller) -> bool {
        !caller.respond.is_closed()
    }

    fn record_founding(&mut self, group: GroupId, met: FoundersMet) {
        if let Directory::Node(directory) = &self.directory {
            self.chores.spawn(chores::record_founding(
                directory.clone(),
                group,
                met,
                self.calls.clone(),
            ));
        }
    }

    fn record_validators(&mut self, validators: ValidatorSet) {
        if let Directory::Client { files, .. } = &self.directory {
            let files = files.clone();
            tokio::task::spawn_blocking(move || chores::record_validators(&files, &validators));
        }
    }

    fn pause_execution(&mut self, executed_bytes: usize) -> Option<Instant> {
        // A turn always gets something done, however late it began.
        let is_over = executed_bytes > 0 && self.clock.now() >= self.polled_at + EXECUTION_TURN;
        is_over.then_some(self.polled_at)
    }

    fn interrupts_execution(&mut self) -> bool {
        self.clock.now() >= self.polled_at + EXECUTION_TURN_MAX
    }

    fn on_stopped(&mut self, _: GroupId, outcome: Result<(), Fault>) {
        self.outcome = Some(outcome.map_err(Error::from_fault));
    }
}
