//! Validators on a simulated clock, network and disk.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::{Parameters, Voter};
use hedgerow_disk::MemoryDirectory;
use hedgerow_ledger::bitcoin::Txid;
use hedgerow_ledger::{
    Genesis, GenesisConfig, Grant, Input, Message, Output, Payment, Refusal, RequestId,
    Stakeholder, Validator, Vertex, VertexId,
};
use hedgerow_replica::Priority;
use hedgerow_store::{Batch, Options, Store};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Conduct;
use super::auditor::Auditor;
use crate::world::network::{Card, Wire, around};
use crate::{Link, Violation};

const SYNC_TIME: Duration = Duration::from_millis(2);
const VERIFY_TIME: Duration = Duration::from_micros(100);

/// What a world is made of.
#[derive(Clone)]
pub struct Setup {
    /// Of all that is random.
    pub seed: u64,
    /// One for each node.
    pub stakes: Vec<u64>,
    /// How they poll.
    pub parameters: Parameters,
    /// The first coins.
    pub coins: Vec<Grant>,
    /// The usual time from one node to another.
    pub latency: fn(usize, usize) -> Duration,
    /// The bytes that each node can send in a second.
    pub bandwidth: Option<u64>,
}

impl Setup {
    /// Equal stakes on a quick network, with the default parameters.
    pub fn local(nodes: usize, coins: Vec<Grant>) -> Self {
        let (stakes, latency) = (vec![1; nodes], |_, _| Duration::from_millis(5));
        Self { seed: 0, stakes, parameters: Parameters::default(), coins, latency, bandwidth: None }
    }
}

/// Something that is due to happen to a node.
enum Event {
    /// For whichever boot of the node is running then.
    Message(usize, Bytes),
    Input(u32, Input),
    Synced(u32, Batch),
    Alarm,
}

/// One node's machine, which outlives its boots.
#[derive(Default)]
struct Process {
    disk: MemoryDirectory,
    running: Option<(Validator, Arc<Store>)>,
    boots: u32,
    alarm: Option<Duration>,
    card: Card,
    conduct: Option<Conduct>,
    /// When it told of each acceptance.
    accepted: BTreeMap<Txid, Duration>,
}

/// A payment network.
pub struct World {
    setup: Setup,
    genesis: Arc<Genesis>,
    processes: Vec<Process>,
    /// Only those that have been set.
    wires: BTreeMap<(usize, usize), Wire>,
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    scheduled: u64,
    now: Duration,
    pub(super) rng: ChaCha8Rng,
    pub(super) auditor: Auditor,
    /// Signatures are real, but each is verified only once for all nodes.
    verdicts: HashMap<Bytes, Result<(), Refusal>>,
    replies: BTreeMap<RequestId, Result<Txid, Refusal>>,
    violation: Option<Violation>,
    messages: u64,
    bytes: u64,
}

impl World {
    /// Starts every node, as one that has bootstrapped.
    pub fn new(setup: Setup) -> Self {
        let holder = |(node, &stake)| Stakeholder {
            name: format!("n{node}"),
            address: format!("n{node}:1"),
            stake,
        };
        let mut genesis_config = GenesisConfig::new(
            setup.stakes.iter().enumerate().map(holder).collect(),
            setup.coins.clone(),
        );
        (genesis_config.id, genesis_config.snow) = (setup.seed.to_string(), setup.parameters);
        let (wires, events, auditor, verdicts, replies) = Default::default();
        let mut world = Self {
            genesis: Genesis::new(genesis_config).expect("the setup is valid").into(),
            processes: setup.stakes.iter().map(|_| Process::default()).collect(),
            rng: ChaCha8Rng::seed_from_u64(setup.seed),
            setup,
            wires,
            events,
            scheduled: 0,
            now: Duration::ZERO,
            auditor,
            verdicts,
            replies,
            violation: None,
            messages: 0,
            bytes: 0,
        };
        for node in world.nodes() {
            world.boot(node);
            world.validator(node).expect("an empty disk opens").skip_bootstrap();
        }
        world
    }

    /// What it started from.
    pub fn genesis(&self) -> &Genesis {
        &self.genesis
    }

    /// All of them.
    pub(crate) fn nodes(&self) -> std::ops::Range<usize> {
        0..self.processes.len()
    }

    /// Those that do not lie.
    pub fn honest(&self) -> Vec<usize> {
        self.nodes().filter(|&node| self.processes[node].conduct.is_none()).collect()
    }

    /// The time since the start.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// How many messages honest nodes have sent, and their bytes.
    pub fn sent(&self) -> (u64, u64) {
        (self.messages, self.bytes)
    }

    /// `None` while it is down.
    pub fn validator(&mut self, node: usize) -> Option<&mut Validator> {
        self.processes[node].running.as_mut().map(|(validator, _)| validator)
    }

    /// When the node said that it has accepted the payment.
    pub fn accepted_at(&self, node: usize, id: Txid) -> Option<Duration> {
        self.processes[node].accepted.get(&id).copied()
    }

    /// Whether the node runs, and has the payment on disk as accepted.
    pub fn has_accepted(&self, node: usize, id: Txid) -> bool {
        let running = self.processes[node].running.as_ref();
        running.is_some_and(|(it, _)| matches!(it.accounts().is_accepted(id), Ok(Some(true))))
    }

    /// Makes a node lie from now on.
    pub fn corrupt(&mut self, node: usize, conduct: Conduct) {
        self.processes[node].conduct = Some(conduct);
    }

    /// Ends its lying.
    pub fn reform(&mut self, node: usize) {
        self.processes[node].conduct = None;
    }

    /// Tells the checkers that a payment is genuine.
    pub fn register(&mut self, payment: &Arc<Payment>) {
        self.auditor.signed.insert(payment.id(), payment.clone());
    }

    /// Hands a node a client's payment, which must be [registered](Self::register) to be accepted.
    pub fn submit(&mut self, node: usize, payment: &Arc<Payment>) -> RequestId {
        self.scheduled += 1;
        let request = self.scheduled;
        self.feed(node, Input::Submit(request, payment.clone(), None));
        request
    }

    /// Registers and submits it.
    pub fn pay(&mut self, node: usize, payment: &Arc<Payment>) -> RequestId {
        self.register(payment);
        self.submit(node, payment)
    }

    /// What a client was told.
    pub fn reply(&self, request: RequestId) -> Option<&Result<Txid, Refusal>> {
        self.replies.get(&request)
    }

    /// Delivers a message in a peer's name, at once.
    pub fn inject(&mut self, from: usize, to: usize, message: &Message) {
        self.feed(to, Input::Message(Voter(from as u32), message.encode()));
    }

    /// Injects a new vertex.
    pub fn inject_vertex(
        &mut self,
        from: usize,
        to: impl IntoIterator<Item = usize>,
        parents: &[VertexId],
        payments: &[Arc<Payment>],
    ) -> VertexId {
        let vertex = Vertex::new(self.rng.random(), parents.into(), payments)
            .expect("it is within the limits");
        let message = Message::Vertex(vertex.bytes().clone());
        to.into_iter().filter(|&to| to != from).for_each(|to| self.inject(from, to, &message));
        vertex.id()
    }

    /// Sets both directions between two nodes. Neither is told.
    pub fn set_link(&mut self, a: usize, b: usize, link: Link) {
        [(a, b), (b, a)]
            .into_iter()
            .for_each(|pair| _ = self.wires.entry(pair).or_default().set(link));
    }

    /// Cuts these nodes off from the rest.
    pub fn partition(&mut self, side: &[usize]) {
        for other in self.nodes().filter(|node| !side.contains(node)) {
            side.iter().for_each(|&node| self.set_link(node, other, Link::CUT));
        }
    }

    /// Mends every link. TCP loses messages only with their connection, so each comes up anew.
    pub fn heal(&mut self) {
        for (from, to) in std::mem::take(&mut self.wires).into_keys() {
            self.feed(from, Input::LinkUp(Voter(to as u32)));
        }
    }

    /// Cuts a node's power, perhaps in the middle of a write.
    pub fn crash(&mut self, node: usize) {
        let process = &mut self.processes[node];
        let Some((validator, store)) = process.running.take() else { return };
        process.disk.fail_after(Some(self.rng.random_range(0..4)));
        let writes = self.events.values().filter(|(at, _)| *at == node);
        for (_, event) in writes {
            if let Event::Synced(boot, batch) = event
                && *boot == process.boots
            {
                let _ = store.write(batch);
            }
        }
        drop((validator, store));
        process.disk.lose_power(&mut self.rng);
        process.disk.fail_after(None);
    }

    /// Crashes a node and gives it an empty disk.
    pub fn wipe(&mut self, node: usize) {
        self.crash(node);
        self.processes[node].disk = MemoryDirectory::default();
        self.processes[node].accepted.clear();
    }

    /// Starts a node that is down.
    pub fn restart(&mut self, node: usize) {
        if self.processes[node].running.is_none() {
            self.boot(node);
            let audit = self.audit(node);
            self.note(audit);
            for peer in self.nodes().filter(|&peer| peer != node) {
                self.feed(node, Input::LinkUp(Voter(peer as u32)));
                self.feed(peer, Input::LinkUp(Voter(node as u32)));
            }
        }
    }

    fn boot(&mut self, node: usize) {
        let mut options = Options::default();
        (options.threads, options.memory_bytes, options.hash_key) =
            (false, 512 << 10, Some(self.rng.random()));
        let (process, seed) = (&mut self.processes[node], self.rng.random());
        (process.boots, process.alarm) = (process.boots + 1, None);
        let open = || {
            let store = Arc::new(Store::open_in(Arc::new(process.disk.clone()), options)?);
            let now = Instant::default() + self.now;
            Validator::open(self.genesis.clone(), Voter(node as u32), store.clone(), seed, now)
                .map(|it| (it, store))
        };
        let opened = open().map(|running| process.running = Some(running));
        self.note(opened.map_err(Violation::from));
    }

    fn audit(&mut self, node: usize) -> Result<(), Violation> {
        let Process { running: Some((validator, _)), conduct: None, accepted, .. } =
            &self.processes[node]
        else {
            return Ok(());
        };
        let announced = BTreeSet::from_iter(accepted.keys().copied());
        self.auditor.audit(node, (&validator.accounts(), &self.genesis), &announced)
    }

    fn note(&mut self, outcome: Result<(), Violation>) {
        self.violation = self.violation.take().or(outcome.err());
    }

    /// The first violation so far, or else one that the disks show now.
    pub fn check(&mut self) -> Result<(), Violation> {
        self.violation
            .clone()
            .map_or_else(|| self.nodes().try_for_each(|node| self.audit(node)), Err)
    }

    /// Lets time pass.
    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((at, _), (node, event)) = entry.remove_entry();
            self.now = at;
            self.happen(node, event);
        }
        self.now = end;
    }

    /// Returns whether `condition` came to hold within `patience`.
    pub fn run_until(
        &mut self,
        patience: Duration,
        mut condition: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end = self.now + patience;
        while !condition(self) {
            if self.now >= end {
                return false;
            }
            self.run_for(Duration::from_millis(10));
        }
        true
    }

    /// Whether nothing is under way, and no node has an alarm set.
    pub fn is_at_rest(&self) -> bool {
        self.events.is_empty()
    }

    fn schedule(&mut self, at: Duration, node: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), (node, event));
    }

    fn happen(&mut self, node: usize, event: Event) {
        let process = &mut self.processes[node];
        match (event, &process.running) {
            (Event::Message(from, _), None) => {
                let (at, boot) =
                    (self.now + (self.setup.latency)(node, from), self.processes[from].boots);
                self.schedule(at, from, Event::Input(boot, Input::Unreachable(Voter(node as u32))));
            }
            (Event::Message(from, bytes), _) => {
                match process.conduct.and_then(|it| self.lie(it, from, Message::decode(&bytes)?)) {
                    Some(lies) => {
                        lies.iter().for_each(|it| self.send(node, from, it.encode(), true))
                    }
                    None => self.feed(node, Input::Message(Voter(from as u32), bytes)),
                }
            }
            (Event::Input(boot, input), _) if boot == process.boots => self.feed(node, input),
            (Event::Synced(boot, batch), Some((_, store))) if boot == process.boots => {
                let written =
                    store.write(&batch).map_err(|it| Violation::Invariant(it.to_string()));
                self.note(written);
                self.feed(node, Input::Written);
            }
            (Event::Alarm, _) if process.alarm == Some(self.now) => {
                process.alarm = None;
                self.poll(node);
            }
            _ => {}
        }
    }

    fn feed(&mut self, node: usize, input: Input) {
        let now = Instant::default() + self.now;
        if let Some(validator) = self.validator(node) {
            validator.handle(now, input);
            self.poll(node);
        }
    }

    fn poll(&mut self, node: usize) {
        let (now, mut outputs) = (Instant::default() + self.now, Vec::new());
        let Some(validator) = self.validator(node) else { return };
        match validator.poll(now, |output| outputs.push(output)) {
            Ok(Some(alarm)) => {
                let at = Duration::from_micros(alarm.0);
                if self.processes[node].alarm.is_none_or(|set| at < set) {
                    self.processes[node].alarm = Some(at);
                    self.schedule(at, node, Event::Alarm);
                }
            }
            other => self.note(other.map(drop).map_err(Violation::from)),
        }
        outputs.into_iter().for_each(|output| self.carry_out(node, output));
    }

    fn carry_out(&mut self, node: usize, output: Output) {
        let Process { boots: boot, conduct, .. } = self.processes[node];
        match output {
            Output::Send { .. } if conduct == Some(Conduct::Silent) => {}
            Output::Send { to, bytes, is_urgent } => {
                self.send(node, to.0 as usize, bytes, is_urgent)
            }
            Output::Verify(mut checks) => {
                for check in &mut checks {
                    check.run(|it, spent| {
                        self.verdicts
                            .entry(it.bytes().clone())
                            .or_insert_with(|| it.verify(spent))
                            .clone()
                    });
                }
                let at = self.now + around(VERIFY_TIME * checks.len() as u32, &mut self.rng);
                self.schedule(at, node, Event::Input(boot, Input::Verified(checks)));
            }
            Output::Write(batch) => {
                let at = self.now + around(SYNC_TIME, &mut self.rng);
                self.schedule(at, node, Event::Synced(boot, batch));
            }
            Output::Reply(request, outcome) => _ = self.replies.insert(request, outcome),
            Output::Decided(..) if conduct.is_some() => {}
            Output::Decided(id, is_accepted) => {
                self.processes[node].accepted.extend(is_accepted.then_some((id, self.now)));
                let agreement = self.auditor.on_decided(node, id, is_accepted);
                self.note(agreement);
            }
        }
    }

    fn send(&mut self, from: usize, to: usize, bytes: Bytes, is_urgent: bool) {
        let (process, priority) =
            (&mut self.processes[from], if is_urgent { Priority::Urgent } else { Priority::Bulk });
        if process.conduct.is_none() {
            (self.messages, self.bytes) = (self.messages + 1, self.bytes + bytes.len() as u64);
        }
        let sent = process.card.pass(self.now, (bytes.len(), priority), self.setup.bandwidth);
        let (way, healthy) = (((self.setup.latency)(from, to), priority), &mut Wire::default());
        for at in self.wires.get_mut(&(from, to)).unwrap_or(healthy).carry(sent, way, &mut self.rng)
        {
            // A node's clock has no finer steps.
            self.schedule(
                Duration::from_micros(at.as_micros() as u64 + 1),
                to,
                Event::Message(from, bytes.clone()),
            );
        }
    }
}
