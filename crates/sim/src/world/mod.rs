//! A cluster on a simulated clock, network and disk.

mod clocks;
mod controls;
mod identity;
mod keys;
mod liars;
mod mail;
mod membership;
pub(crate) mod network;
mod process;
mod setup;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_disk::MemoryDirectory;
use hedgerow_replica::{ClientId, Contacts, Input, Liar, Lineage, Priority};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use siphasher::sip::SipHasher13;

use self::clocks::Clocks;
pub use self::controls::Crash;
pub use self::membership::Petition;
pub use self::network::Link;
use self::network::{Card, Wire, around};
use self::process::{Channel, Process, Worker};
pub use self::setup::{Setup, Tracer};
use crate::Violation;
use crate::audit::{Audited, Record, lock};

const CLUSTER: u128 = 1;

/// The longest that a member takes to notice an input. Inputs that come meanwhile share its turn.
const REACTION_MAX: Duration = Duration::from_micros(30);

/// Names a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) usize);

#[derive(Debug, Hash)]
enum Event {
    /// Something has reached a member, and has yet to pass its network card.
    Arrival {
        to: usize,
        size: (usize, Priority),
        event: Box<Event>,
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
        worker: Worker,
    },
    Request(ConnectionId, Vec<u8>),
    Response(ConnectionId, Bytes),
    Hangup(ConnectionId),
}

/// A machine, which outlives the boots of its member.
struct Host {
    /// The number of its member, which is its own unless it is a twin.
    identity: usize,
    liar: Option<Liar>,
    process: Option<Process>,
    boot: u64,
    disk: MemoryDirectory,
    may_found: bool,
    /// Whether its disk was erased or rolled back.
    has_lost_data: bool,
    has_been_ready: bool,
    /// Whether it lost data after it had been ready. A newcomer may start again on a blank disk.
    has_lost_promises: bool,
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
            liar: None,
            process: None,
            boot: 0,
            disk: MemoryDirectory::default(),
            may_found,
            has_lost_data: false,
            has_been_ready: false,
            has_lost_promises: false,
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
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    hosts: Vec<Host>,
    latest_roster: (u32, Vec<usize>),
    /// Under HotStuff, what the administrator would know.
    lineage: Option<Lineage>,
    client: ClientId,
    clients: Vec<ClientEnd>,
    record: Arc<Mutex<Record>>,
    trace: SipHasher13,
    last_disk_work: Duration,
    bytes_sent: u64,
    /// The sum of all steps of all wall clocks.
    clock_steps: Duration,
    stops: Vec<(usize, String)>,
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
            latest_roster: (1, Vec::from_iter(0..setup.members)),
            lineage: setup
                .first_lineup()
                .zip(setup.realm())
                .map(|(it, realm)| Lineage::new(it, realm)),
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
    pub(crate) fn disks_idle_for(&self) -> Duration {
        let honest = self.hosts.iter().filter(|host| host.liar.is_none());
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

    /// Fails if members have disagreed, or if one has stopped without good cause.
    pub fn check(&self) -> Result<(), Violation> {
        let record = self.record();
        if let Some(step) = record.first_fork {
            return Err(Violation::Agreement(format!("members differ at step {step}")));
        }
        if let Some(finding) = &record.time.finding {
            return Err(Violation::Time(finding.clone()));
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

    fn schedule(&mut self, at: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn schedule_arrival(&mut self, at: Duration, to: usize, size: (usize, Priority), event: Event) {
        match self.setup.bandwidth {
            Some(_) => self.schedule(at, Event::Arrival { to, size, event: event.into() }),
            None => self.schedule(at, event),
        }
    }

    fn departure(&mut self, member: usize, size: (usize, Priority)) -> Duration {
        self.bytes_sent += size.0 as u64;
        self.hosts[member].outgoing.pass(self.now, size, self.setup.bandwidth)
    }

    fn happen(&mut self, event: Event) -> Option<ConnectionId> {
        self.note(&event);
        match event {
            Event::Arrival { to, size, event } => {
                let passed = self.hosts[to].incoming.pass(self.now, size, self.setup.bandwidth);
                self.schedule(passed, *event);
            }
            Event::Message { from, to, channel, bytes } => self.deliver((from, to), channel, bytes),
            Event::Turn(member) => self.take_turn(member),
            Event::Work { member, worker: Worker::Log, .. } if self.hosts[member].is_log_stuck => {}
            Event::Work { member, boot, worker } if boot == self.hosts[member].boot => {
                let (completion, more) = self.hosts[member].process.as_mut()?.work(worker)?;
                self.last_disk_work =
                    if self.is_liar(member) { self.last_disk_work } else { self.now };
                self.give(member, Input::Completion(completion));
                if more {
                    self.start_work(member, worker);
                }
            }
            Event::Work { .. } => {}
            Event::Request(id, bytes) => {
                let member = self.clients[id.0].member;
                let connection = self.hosts[member].process.as_mut()?.connections.get_mut(&id)?;
                connection.session.input().extend_from_slice(&bytes);
                self.wake(member, Duration::ZERO);
            }
            Event::Response(id, bytes) => {
                self.clients[id.0].received.extend_from_slice(&bytes);
                return Some(id);
            }
            Event::Hangup(id) => {
                self.clients[id.0].is_open = false;
                return Some(id);
            }
        }
        None
    }

    fn give(&mut self, member: usize, input: Input<Audited>) {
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
            self.schedule(at, Event::Turn(member));
        }
    }

    fn start_work(&mut self, member: usize, worker: Worker) {
        let Host { sync_time, boot, .. } = self.hosts[member];
        let bytes = self.hosts[member].process.as_ref().map_or(0, |it| it.bytes_to_write(worker));
        let writing = Duration::from_secs_f64(bytes as f64 / self.setup.disk_bandwidth as f64);
        let done_at = self.now + writing + around(sync_time, &mut self.rng);
        self.schedule(done_at, Event::Work { member, boot, worker });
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
        // Benchmarks send too many commands to remember them all.
        let checker = self.setup.audits_tables.then_some(&*self.record);
        let turn = process.take_turn(time, checker);
        self.watch_clock(member, turn.first_reading);
        self.watch_identity(member);
        turn.contacts.into_iter().for_each(|contacts| self.follow(member, contacts));
        for (to, bytes, priority) in turn.messages {
            self.dispatch(member, to, bytes, priority);
        }
        for (connection, bytes) in turn.client_bytes {
            let departure = self.departure(member, (bytes.len(), Priority::Bulk));
            self.schedule(departure + Self::CLIENT_LATENCY, Event::Response(connection, bytes));
        }
        turn.started.into_iter().for_each(|worker| self.start_work(member, worker));
        self.wake(member, turn.sleep);
        if let Some(fault) = turn.fault {
            self.stops.extend(
                (!self.excuses(member, &fault)).then(|| (member, format!("stopped: {fault}"))),
            );
            self.crash(member, Crash { disk_steps: 0, loses_power: false });
        }
    }
}
