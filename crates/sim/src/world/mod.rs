//! A cluster on a simulated clock, network and disk.

mod byzantine;
mod clocks;
mod controls;
mod damage;
mod identity;
mod keys;
mod mail;
mod membership;
pub(crate) mod network;
mod process;
mod releases;
mod setup;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_disk::MemoryDirectory;
use hedgerow_machine::Version;
use hedgerow_replica::{
    Adversary, ClientId, Contacts, Event, Fault, GroupId, LightClient, Priority, WorkerKind,
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use siphasher::sip::SipHasher13;

use self::clocks::Clocks;
pub use self::controls::Crash;
pub use self::damage::DiskFault;
pub use self::membership::RequestTicket;
pub use self::network::Link;
use self::network::{Card, Wire, around};
pub use self::process::ConnectionId;
use self::process::{Channel, Input, Process};
pub use self::setup::{Setup, Tracer};
use crate::Violation;
use crate::audit::{Record, lock};

const CLUSTER: u128 = 1;

/// The longest that a member takes to notice an input. Inputs that come meanwhile share its turn.
const REACTION_MAX: Duration = Duration::from_micros(30);

/// Something that is due at some time.
#[derive(Debug, Hash)]
enum Occurrence {
    /// Something has reached a member, and has yet to pass its network card.
    Arrival {
        to: usize,
        size: (usize, Priority),
        event: Box<Occurrence>,
    },
    Message {
        from: usize,
        to: usize,
        channel: Channel,
        bytes: Bytes,
    },
    Turn(usize),
    Work {
        member: usize,
        boot: u64,
        worker: WorkerKind,
    },
    Request(ConnectionId, Vec<u8>),
    Response(ConnectionId, Bytes),
    Hangup(ConnectionId),
}

/// A machine, which outlives the boots of its member.
struct Host {
    /// The number of its member, which is its own unless it is a twin.
    identity: usize,
    adversary: Option<Adversary>,
    process: Option<Process>,
    boot: u64,
    /// The highest cluster version that its release supports.
    release: Version,
    disk: MemoryDirectory,
    may_found: bool,
    /// Whether its disk was erased or rolled back.
    has_lost_data: bool,
    /// The latest admission under which it has been ready.
    ready_under: Option<u16>,
    /// That, as of when it last lost data. A learner that has never been ready may start again on a blank disk.
    promises_lost_under: Option<u16>,
    /// Whether the operator never lets it found the cluster.
    is_founding_withheld: bool,
    is_log_stuck: bool,
    contacts: Contacts,
    sync_time: Duration,
    clocks: Clocks,
    /// Added to the time that it takes to notice anything.
    slowness: Duration,
    incoming: Card,
    outgoing: Card,
    /// Indexed by receiver.
    wires: Vec<Wire>,
}

impl Host {
    fn new(identity: usize, sync_time: Duration, may_found: bool) -> Self {
        Self {
            identity,
            adversary: None,
            process: None,
            boot: 0,
            release: Version::LATEST,
            disk: MemoryDirectory::default(),
            may_found,
            has_lost_data: false,
            ready_under: None,
            promises_lost_under: None,
            is_founding_withheld: false,
            is_log_stuck: false,
            contacts: Contacts::default(),
            sync_time,
            clocks: Clocks::default(),
            slowness: Duration::ZERO,
            incoming: Card::default(),
            outgoing: Card::default(),
            wires: Vec::new(),
        }
    }
}

/// A connection, at its client's end.
struct ClientEnd {
    member: usize,
    received: Vec<u8>,
    is_open: bool,
}

/// A simulated cluster. The same setup and the same calls give the same events.
pub struct World {
    setup: Setup,
    rng: ChaCha8Rng,
    now: Duration,
    /// Ordered by time, and then by when they were scheduled.
    events: BTreeMap<(Duration, u64), Occurrence>,
    scheduled: u64,
    hosts: Vec<Host>,
    /// The latest epoch that any member has entered, with its members and its version.
    epoch: u32,
    members: Vec<usize>,
    version: Version,
    /// A member whose release the cluster version has risen beyond.
    left_behind: Option<usize>,
    /// Under HotStuff, what the administrator would know.
    light_client: Option<LightClient>,
    client: ClientId,
    clients: Vec<ClientEnd>,
    record: Arc<Mutex<Record>>,
    trace: SipHasher13,
    last_disk_work: Duration,
    bytes_sent: u64,
    /// The sum of all steps of all wall clocks.
    clock_steps: Duration,
    stops: Vec<(usize, String)>,
    /// How many faults stores have had.
    disk_faults: u64,
    rejoins: u64,
}

impl World {
    const CLIENT_LATENCY: Duration = Duration::from_micros(20);

    /// A new cluster, with every member just started.
    pub fn new(setup: Setup) -> Self {
        let mut world = Self {
            rng: ChaCha8Rng::seed_from_u64(setup.seed),
            now: Duration::ZERO,
            events: BTreeMap::new(),
            scheduled: 0,
            hosts: Vec::new(),
            epoch: 1,
            members: Vec::from_iter(0..setup.members),
            version: Version::LATEST,
            left_behind: None,
            light_client: setup
                .first_validator_set()
                .zip(setup.domain())
                .map(|(it, domain)| LightClient::new(it, domain)),
            client: setup
                .signer(keys::CLIENT)
                .map_or(ClientId(0), |it| ClientId::of(&it.public_key())),
            clients: Vec::new(),
            record: Arc::default(),
            trace: SipHasher13::new(),
            last_disk_work: Duration::ZERO,
            bytes_sent: 0,
            clock_steps: Duration::ZERO,
            stops: Vec::new(),
            disk_faults: 0,
            rejoins: 0,
            setup,
        };
        let founders = Vec::from_iter((0..world.setup.members).map(|_| world.add_host()));
        for member in founders {
            world.start(member).expect("a blank disk opens");
        }
        world
    }

    /// What the world was made from.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// The time since the start.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// How long ago any member's disk last had anything to do.
    pub fn disks_idle_for(&self) -> Duration {
        let honest = self.hosts.iter().filter(|host| host.adversary.is_none());
        let mut processes = honest.filter_map(|host| host.process.as_ref());
        if processes.any(Process::has_work) {
            Duration::ZERO
        } else {
            self.now - self.last_disk_work
        }
    }

    /// How much all members have sent.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// A digest of every event so far.
    pub(crate) fn trace_digest(&self) -> u64 {
        self.trace.finish()
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    /// How often any member has loaded a snapshot.
    pub fn snapshots_loaded(&self) -> u64 {
        self.record().restores
    }

    /// How many replies workers have been given to build.
    pub fn slow_replies(&self) -> u64 {
        self.record().slow_replies
    }

    /// Fails if members have disagreed, or if one has stopped without good cause.
    pub fn check(&self) -> Result<(), Violation> {
        let record = self.record();
        if let Some(step) = record.first_fork {
            return Err(Violation::Agreement(format!("members differ at step {step}")));
        }
        if let Some(finding) = &record.time.finding {
            return Err(Violation::Time(finding.clone()));
        }
        if let Some(member) = self.left_behind {
            return Err(Violation::Version(format!(
                "it rose beyond the release of member {member}"
            )));
        }
        match self.stops.first() {
            Some((member, why)) => Err(Violation::Invariant(format!("member {member} {why}"))),
            None => Ok(()),
        }
    }

    /// Runs until `deadline`, or until something reaches a client, whose connection it returns.
    pub fn run_until(&mut self, deadline: Duration) -> Option<ConnectionId> {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= deadline) {
            let ((time, _), event) = next.remove_entry();
            self.now = time;
            lock(&self.record).time.now = time;
            if let Some(connection) = self.happen(event) {
                return Some(connection);
            }
        }
        self.now = self.now.max(deadline);
        lock(&self.record).time.now = self.now;
        None
    }

    /// Runs for `span`, whatever happens.
    pub fn run_for(&mut self, span: Duration) {
        let deadline = self.now + span;
        while self.run_until(deadline).is_some() {}
    }

    fn note(&mut self, what: impl Hash + Debug) {
        (self.now, &what).hash(&mut self.trace);
        if let Some(Tracer(show)) = self.setup.tracer {
            show(format_args!("{:>12.6} {what:?}", self.now.as_secs_f64()));
        }
    }

    /// Ends a trace with each member's view, which shows why the cluster is stuck.
    pub(crate) fn note_statuses(&mut self) {
        for member in 0..self.hosts() {
            let mut status = self.status(member);
            status.iter_mut().flat_map(|it| &mut it.members).for_each(|it| it.contact.key = None);
            self.note(format!("member {member}: {status:?}"));
        }
    }

    fn schedule(&mut self, at: Duration, event: Occurrence) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn schedule_arrival(
        &mut self,
        at: Duration,
        to: usize,
        size: (usize, Priority),
        event: Occurrence,
    ) {
        match self.setup.bandwidth {
            Some(_) => self.schedule(at, Occurrence::Arrival { to, size, event: event.into() }),
            None => self.schedule(at, event),
        }
    }

    fn departure(&mut self, member: usize, size: (usize, Priority)) -> Duration {
        self.bytes_sent += size.0 as u64;
        self.hosts[member].outgoing.pass(self.now, size, self.setup.bandwidth)
    }

    fn happen(&mut self, event: Occurrence) -> Option<ConnectionId> {
        self.note(&event);
        match event {
            Occurrence::Arrival { to, size, event } => {
                let passed = self.hosts[to].incoming.pass(self.now, size, self.setup.bandwidth);
                self.schedule(passed, *event);
            }
            Occurrence::Message { from, to, channel, bytes } => {
                self.deliver((from, to), channel, bytes)
            }
            Occurrence::Turn(member) => self.take_turn(member),
            Occurrence::Work { member, worker: WorkerKind::Log, .. }
                if self.hosts[member].is_log_stuck => {}
            Occurrence::Work { member, boot, worker } if boot == self.hosts[member].boot => {
                let process = self.hosts[member].process.as_mut()?;
                let is_routine = process.is_at_routine(worker);
                let (completion, more) = (process.work(worker)?, process.has_jobs(worker));
                if !(is_routine || self.is_byzantine(member)) {
                    self.last_disk_work = self.now;
                }
                self.give(member, Event::Completion(GroupId::ROOT, completion));
                if more {
                    self.start_work(member, worker);
                }
            }
            Occurrence::Work { .. } => {}
            Occurrence::Request(id, bytes) => {
                let member = self.clients[id.0].member;
                let connection = self.hosts[member].process.as_mut()?.connections.get_mut(&id)?;
                connection.session.input().extend_from_slice(&bytes);
                self.wake(member, Duration::ZERO);
            }
            Occurrence::Response(id, bytes) => {
                self.clients[id.0].received.extend_from_slice(&bytes);
                return Some(id);
            }
            Occurrence::Hangup(id) => {
                self.clients[id.0].is_open = false;
                return Some(id);
            }
        }
        None
    }

    fn give(&mut self, member: usize, event: Event) {
        self.queue_input(member, Input::Event(event));
    }

    fn queue_input(&mut self, member: usize, input: Input) {
        if let Some(process) = &mut self.hosts[member].process {
            process.inbox.push(input);
            self.wake(member, Duration::ZERO);
        }
    }

    /// Gives the member a turn after `sleep`, unless it has one sooner.
    fn wake(&mut self, member: usize, sleep: Duration) {
        let at = self.now
            + sleep
            + self.hosts[member].slowness
            + REACTION_MAX.mul_f64(self.rng.random());
        if let Some(process) = &mut self.hosts[member].process
            && at < process.next_turn
        {
            process.next_turn = at;
            self.schedule(at, Occurrence::Turn(member));
        }
    }

    fn start_work(&mut self, member: usize, worker: WorkerKind) {
        let Host { sync_time, boot, .. } = self.hosts[member];
        let bytes = self.hosts[member].process.as_ref().map_or(0, |it| it.bytes_to_write(worker));
        let writing = Duration::from_secs_f64(bytes as f64 / self.setup.disk_bandwidth as f64);
        let mut usual = sync_time;
        if worker == WorkerKind::Replies {
            self.record().slow_replies += 1;
            // A few outlast a reservation that is not renewed.
            usual = self.setup.worker_time.unwrap_or_else(|| match self.rng.random_range(0..200) {
                0 => Duration::from_secs(4),
                1..20 => 4 * self.setup.round(),
                _ => Duration::from_micros(200),
            });
        }
        let done_at = self.now + writing + around(usual, &mut self.rng);
        self.schedule(done_at, Occurrence::Work { member, boot, worker });
    }

    fn take_turn(&mut self, member: usize) {
        let Some(booted_at) = self.hosts[member].process.as_ref().map(|it| it.booted_at) else {
            return;
        };
        let time = self.time_of(member, booted_at);
        let host = &mut self.hosts[member];
        let Some(process) = host.process.as_mut().filter(|due| due.next_turn == self.now) else {
            return;
        };
        process.next_turn = Duration::MAX;
        if process.paused {
            return;
        }
        let turn = process.take_turn(time, &self.setup, &self.record);
        self.watch_clock(member, turn.first_reading);
        self.watch_identity(member);
        turn.contacts.into_iter().for_each(|contacts| self.follow(member, contacts));
        for message in turn.messages {
            self.dispatch(member, message);
        }
        for (connection, bytes) in turn.client_bytes {
            let departure = self.departure(member, (bytes.len(), Priority::Bulk));
            self.schedule(
                departure + Self::CLIENT_LATENCY,
                Occurrence::Response(connection, bytes),
            );
        }
        turn.started.into_iter().for_each(|worker| self.start_work(member, worker));
        self.wake(member, turn.sleep);
        if let Some(outcome) = turn.outcome {
            self.on_stopped(member, outcome);
        }
    }

    fn on_stopped(&mut self, member: usize, outcome: Result<(), Fault>) {
        self.crash(member, Crash { disk_steps: 0, loses_power: false });
        match outcome {
            // A learner may have come with an earlier release. Its operator does as it says.
            Err(Fault::UnknownVersion { needed, .. }) if needed > self.release(member) => {
                self.install(member, needed);
                let _ = self.start(member);
            }
            Err(Fault::MustRestart) => _ = self.start(member),
            Err(fault) if !self.excuses(member, &fault) => {
                self.stops.push((member, format!("stopped: {fault}")))
            }
            _ => {}
        }
    }
}
