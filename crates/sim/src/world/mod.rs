//! A cluster on a simulated clock, network and disk.

mod controls;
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
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_disk::MemoryDirectory;
use hedgerow_replica::{ClientId, Contacts, Input, Liar, Lineage, LogTime, Priority, Time};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use siphasher::sip::SipHasher13;

pub use self::controls::Crash;
pub use self::membership::Petition;
pub use self::network::Link;
use self::network::{Card, Wire, around};
use self::process::{Channel, Process, Worker};
pub use self::setup::{Setup, Tracer};
use crate::Violation;
use crate::audit::{Audited, Record};

/// The true time at which every simulation starts, in microseconds since the Unix epoch.
const EPOCH_MICROS: u64 = 1_800_000_000_000_000;

const CLUSTER: u128 = 1;

/// No fault sets a clock further ahead.
const SKEW_MAX: Duration = Duration::from_secs(3660);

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
    was_wiped: bool,
    is_log_stuck: bool,
    contacts: Contacts,
    sync_time: Duration,
    skew_micros: i64,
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
            was_wiped: false,
            is_log_stuck: false,
            contacts: Contacts::default(),
            sync_time,
            skew_micros: 0,
            slowness: Duration::ZERO,
            incoming: Card::default(),
            outgoing: Card::default(),
            wires: Vec::new(),
        }
    }

    fn time(&self, now: Duration, booted_at: Duration) -> Time {
        let wall = (EPOCH_MICROS + now.as_micros() as u64).saturating_add_signed(self.skew_micros);
        Time { now: Instant::default() + (now - booted_at), wall: LogTime::from_micros(wall) }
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

    /// How often any member has loaded a snapshot.
    pub fn snapshots_loaded(&self) -> u64 {
        self.record.lock().expect("the simulator has one thread").restores
    }

    /// Fails if members have disagreed, or if one has stopped without good cause.
    pub fn check(&self) -> Result<(), Violation> {
        let record = self.record.lock().expect("the simulator has one thread");
        if let Some(step) = record.first_fork {
            return Err(Violation::Agreement(format!("members differ at step {step}")));
        }
        if record.latest_time.since(LogTime::from_micros(EPOCH_MICROS)) > self.now + SKEW_MAX {
            return Err(Violation::Invariant("log time is ahead of every honest clock".into()));
        }
        match self.stops.first() {
            Some((member, why)) => {
                Err(Violation::Invariant(format!("member {member} stopped: {why}")))
            }
            None => Ok(()),
        }
    }

    /// Runs until `deadline`, or until something reaches a client, whose connection it returns.
    pub fn run_until(&mut self, deadline: Duration) -> Option<ConnectionId> {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= deadline) {
            let ((time, _), event) = next.remove_entry();
            self.now = time;
            if let Some(connection) = self.happen(event) {
                return Some(connection);
            }
        }
        self.now = self.now.max(deadline);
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
        let host = &mut self.hosts[member];
        let Some(booted_at) = host.process.as_ref().map(|process| process.booted_at) else {
            return;
        };
        let time = host.time(self.now, booted_at);
        let Some(process) = host.process.as_mut().filter(|due| due.next_turn == self.now) else {
            return;
        };
        process.next_turn = Duration::MAX;
        if process.paused {
            return;
        }
        let turn = process.take_turn(time);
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
            self.stops.extend((!self.excuses(member, &fault)).then(|| (member, fault.to_string())));
            self.crash(member, Crash { disk_steps: 0, loses_power: false });
        }
    }
}
