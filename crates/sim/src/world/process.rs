//! One boot of one member: its driver, its workers' queues and its clients' sessions. Under HotStuff those go
//! through a proxy with a driver of its own, which lives and dies with the member beside it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_machine::{LogTime, Request, RequestError};
use hedgerow_redis::{ServerInfo, Session};
use hedgerow_replica::{
    Answer, Client, ClientConnection, Completion, Contacts, Driver, Event, Fault, FoundersMet,
    GroupId, Host, Job, MemberId, Opened, Operation, Priority, Replica, Reply, Time, ValidatorSet,
    Worker, WorkerKind,
};

use super::setup::Setup;
use crate::audit::{POISONED, Record, lock};

/// Names a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) usize);

/// Names a request to a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RequestId(pub(super) u64);

/// Stands for every request whose reply nobody wants. The others are numbered from one.
const UNAWAITED: RequestId = RequestId(0);

/// Who on a host sends to whom on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Channel {
    Peer,
    FromProxy,
    ToProxy,
}

/// What waits for a member's next turn.
pub(super) enum Input {
    Event(Event),
    Request(RequestId, Operation),
}

/// A message that a process has sent.
pub(super) struct Outgoing {
    /// A member's number, or for a proxy its host's.
    pub(super) to: usize,
    pub(super) channel: Channel,
    pub(super) bytes: Bytes,
    pub(super) priority: Priority,
}

/// A client's connection, at its member's end.
pub(super) struct Connection {
    pub(super) session: Session,
    in_flight: VecDeque<RequestId>,
    /// The session made it at the end of a turn.
    next: Option<Request>,
}

/// A client of a HotStuff cluster, and what waits for its next turn.
pub(super) struct Proxy {
    driver: Driver<RequestId>,
    pub(super) inbox: Vec<Event>,
}

/// A worker, and the jobs that wait for it.
struct WorkQueue {
    worker: Worker,
    jobs: VecDeque<Job>,
}

/// A member that is running.
pub(super) struct Process {
    driver: Driver<RequestId>,
    pub(super) proxy: Option<Proxy>,
    server: Arc<ServerInfo>,
    pub(super) booted_at: Duration,
    pub(super) paused: bool,
    /// Whether its clock has ceased to be a guess.
    pub(super) knows_time: bool,
    /// Whether it waits for its host to record that the founders have met.
    pub(super) has_met_founders: bool,
    /// Execution does nothing before then, by the process's own clock.
    pub(super) execution_resumes_at: Instant,
    pub(super) inbox: Vec<Input>,
    pub(super) next_turn: Duration,
    pub(super) connections: BTreeMap<ConnectionId, Connection>,
    /// In the order of their kinds.
    queues: [WorkQueue; 4],
    requests: u64,
    pub(super) replies: BTreeMap<RequestId, Result<Reply, RequestError>>,
}

/// What a turn of a process leads to.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) messages: Vec<Outgoing>,
    pub(super) client_bytes: Vec<(ConnectionId, Bytes)>,
    /// The workers that were idle and now have a job.
    pub(super) started: Vec<WorkerKind>,
    pub(super) contacts: Option<Contacts>,
    /// Why the member has stopped, if it has.
    pub(super) outcome: Option<Result<(), Fault>>,
    pub(super) sleep: Duration,
    /// What the steady clock showed as it ceased to be a guess.
    pub(super) first_reading: Option<LogTime>,
}

/// The I/O of the member's driver or the proxy's, during one turn.
struct TurnIo<'a> {
    now: Instant,
    setup: &'a Setup,
    /// On which its messages go to members.
    channel: Channel,
    turn: &'a mut Turn,
    queues: &'a mut [WorkQueue; 4],
    replies: &'a mut BTreeMap<RequestId, Result<Reply, RequestError>>,
    has_met_founders: &'a mut bool,
    execution_resumes_at: &'a mut Instant,
}

impl Host for TurnIo<'_> {
    type Caller = RequestId;

    fn send(&mut self, to: MemberId, bytes: Bytes, priority: Priority) {
        self.turn.messages.push(Outgoing {
            to: to.0 as usize,
            channel: self.channel,
            bytes,
            priority,
        });
    }

    fn send_to_client(&mut self, to: ClientConnection, bytes: Bytes, priority: Priority) {
        self.turn.messages.push(Outgoing {
            to: to.0 as usize,
            channel: Channel::ToProxy,
            bytes,
            priority,
        });
    }

    fn set_contacts(&mut self, contacts: Contacts) {
        // A proxy can reach every host.
        if self.channel == Channel::Peer {
            self.turn.contacts = Some(contacts);
        }
    }

    fn start_job(&mut self, _: GroupId, job: Job) {
        let jobs = &mut self.queues[job.worker() as usize].jobs;
        self.turn.started.extend(jobs.is_empty().then_some(job.worker()));
        jobs.push_back(job);
    }

    fn answer(&mut self, answer: Answer<RequestId>) {
        if answer.caller != UNAWAITED {
            self.replies.insert(answer.caller, answer.result);
        }
    }

    fn record_founding(&mut self, _: GroupId, _: FoundersMet) {
        *self.has_met_founders = true;
    }

    /// A proxy that restarts is given the administrator's validator set.
    fn record_validators(&mut self, _: ValidatorSet) {}

    fn pause_execution(&mut self, executed_bytes: usize) -> Option<Instant> {
        if executed_bytes > 0 {
            *self.execution_resumes_at =
                (*self.execution_resumes_at).max(self.now + self.setup.batch_time);
        }
        let must_wait = *self.execution_resumes_at > self.now
            || executed_bytes >= self.setup.limits.batch_bytes;
        must_wait.then_some(*self.execution_resumes_at)
    }

    fn interrupts_execution(&mut self) -> bool {
        self.setup.interrupts_batches
    }

    fn on_stopped(&mut self, _: GroupId, outcome: Result<(), Fault>) {
        self.turn.outcome = Some(outcome);
    }
}

/// The state machine's part of a reply. Other operations have none.
pub(super) fn machine_reply(reply: Reply) -> Vec<u8> {
    if let Reply::Machine(bytes) = reply { bytes } else { Vec::new() }
}

impl Process {
    pub(super) fn new(
        opened: Opened,
        client: Option<Client>,
        server: ServerInfo,
        now: Duration,
    ) -> Self {
        let mut driver = Driver::default();
        driver.add_replica(opened.replica);
        let [log, store, reader] = opened.workers;
        let proxy = client.map(|client| {
            let mut driver = Driver::default();
            driver.add_client(client);
            Proxy { driver, inbox: Vec::new() }
        });
        Self {
            driver,
            proxy,
            server: Arc::new(server),
            booted_at: now,
            paused: false,
            knows_time: false,
            has_met_founders: false,
            execution_resumes_at: Instant::default(),
            inbox: Vec::new(),
            next_turn: Duration::MAX,
            connections: BTreeMap::new(),
            queues: [log, store, reader, Worker::for_replies()]
                .map(|worker| WorkQueue { worker, jobs: VecDeque::new() }),
            requests: 0,
            replies: BTreeMap::new(),
        }
    }

    pub(super) fn replica(&self) -> &Replica {
        self.driver.replica(GroupId::ROOT).expect("every process has a member")
    }

    pub(super) fn accept(&mut self, id: ConnectionId) {
        let session = Session::new(id.0 as u64, self.server.clone());
        self.connections.insert(id, Connection { session, in_flight: VecDeque::new(), next: None });
    }

    pub(super) fn take_turn(&mut self, time: Time, setup: &Setup, record: &Mutex<Record>) -> Turn {
        let mut turn = Turn::default();
        for input in std::mem::take(&mut self.inbox) {
            match input {
                Input::Event(event) => self.driver.handle(time, event),
                Input::Request(id, operation) => {
                    self.driver.request(time, GroupId::ROOT, operation, id)
                }
            }
            // A later input may correct it, but peers can have been told of it by then.
            if !self.knows_time && turn.first_reading.is_none() {
                turn.first_reading = self.replica().clock_state().reading();
            }
        }
        if let Some(Proxy { driver, inbox }) = &mut self.proxy {
            inbox.drain(..).for_each(|event| driver.handle(time, event));
        }
        // Benchmarks send too many commands to remember them all.
        self.submit_requests(time, setup.audits_tables.then_some(record));

        let mut io = TurnIo {
            now: time.now,
            setup,
            channel: Channel::Peer,
            turn: &mut turn,
            queues: &mut self.queues,
            replies: &mut self.replies,
            has_met_founders: &mut self.has_met_founders,
            execution_resumes_at: &mut self.execution_resumes_at,
        };
        let member_due = self.driver.poll(time, &mut io);
        if let Some(halt) = self.driver.replica(GroupId::ROOT).and_then(Replica::halt) {
            let is_promised = lock(record).poison.is_some() && halt.reason.contains("promised");
            assert!(halt.reason == POISONED || is_promised, "{}", halt.reason);
        }
        io.channel = Channel::FromProxy;
        let proxy_due = self.proxy.as_mut().and_then(|proxy| proxy.driver.poll(time, &mut io));
        turn.sleep = member_due.into_iter().chain(proxy_due).min().unwrap_or(time.now) - time.now;
        self.pass_replies(time.now - Instant::default(), &mut turn);
        turn
    }

    /// Hands the sessions' requests to the proxy if there is one, and otherwise to the member.
    fn submit_requests(&mut self, time: Time, record: Option<&Mutex<Record>>) {
        let driver = self.proxy.as_mut().map_or(&mut self.driver, |proxy| &mut proxy.driver);
        for Connection { session, in_flight, next } in self.connections.values_mut() {
            session.set_time(time.now - Instant::default());
            while let Some(request) = next.take().or_else(|| session.next_request()) {
                self.requests += 1;
                let id = RequestId(self.requests);
                in_flight.push_back(id);
                if let (Request::Command(command), Some(record)) = (&request, record) {
                    lock(record).time.on_submitted(command);
                }
                driver.request(time, GroupId::ROOT, request.into(), id);
            }
        }
        let registry = &self.server.registry;
        let renewal = registry.slow_renewal(time.now - Instant::default());
        for command in renewal.into_iter().chain(registry.reads.take_reports()) {
            driver.request(time, GroupId::ROOT, Request::Command(command).into(), UNAWAITED);
        }
    }

    fn pass_replies(&mut self, uptime: Duration, turn: &mut Turn) {
        for (&id, Connection { session, in_flight, next }) in &mut self.connections {
            session.set_time(uptime);
            while let Some(reply) = in_flight.front().and_then(|id| self.replies.remove(id)) {
                in_flight.pop_front();
                session.on_reply(reply.map(machine_reply));
            }
            // It may have held a request back for a reply, or have been woken.
            *next = session.next_request();
            let due = if next.is_some() { Some(uptime) } else { session.alarm() };
            turn.sleep = due.map_or(turn.sleep, |due| turn.sleep.min(due.saturating_sub(uptime)));
            if !session.output().is_empty() {
                turn.client_bytes.push((id, session.output().take_all()));
            }
        }
    }

    /// Runs the worker's oldest job, if it has any.
    pub(super) fn work(&mut self, kind: WorkerKind) -> Option<Completion> {
        let WorkQueue { worker, jobs } = &mut self.queues[kind as usize];
        Some(worker.run(jobs.pop_front()?))
    }

    /// How much the worker's oldest job appends to the log.
    pub(super) fn bytes_to_write(&self, kind: WorkerKind) -> usize {
        self.queues[kind as usize].jobs.front().map_or(0, Job::log_bytes)
    }

    /// Whether the worker's oldest job is one that an idle member does too.
    pub(super) fn is_at_routine(&self, kind: WorkerKind) -> bool {
        self.queues[kind as usize].jobs.front().is_some_and(Job::is_routine)
    }

    pub(super) fn has_jobs(&self, kind: WorkerKind) -> bool {
        !self.queues[kind as usize].jobs.is_empty()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.queues[WorkerKind::Log as usize].jobs.iter().all(Job::is_routine)
            || self.has_jobs(WorkerKind::Replies)
            || self.has_snapshot_work()
    }

    pub(super) fn has_snapshot_work(&self) -> bool {
        let reads = &self.queues[WorkerKind::Reader as usize].jobs;
        self.has_jobs(WorkerKind::Store) || !reads.iter().all(Job::is_routine)
    }
}
