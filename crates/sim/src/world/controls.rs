//! What a scenario can do to a world, and see of it.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::{AnyEngine, Instant, Timing};
use hedgerow_database::{Database, RedisSessions};
use hedgerow_disk::MemoryDirectory;
use hedgerow_machine::{LogTime, Request, RequestError};
use hedgerow_redis::{ConnectionRegistry, ServerInfo};
use hedgerow_replica::{
    Client, Config, EngineMaker, Event, Fault, GroupId, MemberId, Operation, Priority, Replica,
    Status, WorkerKind,
};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::process::{Input, Process, RequestId, machine_reply};
use super::{
    CLUSTER, ClientEnd, ConnectionId, Link, Occurrence, RequestTicket, Setup, World, keys,
};
use crate::audit::Audited;
use crate::bugs::Planted;
use crate::etcd::Chronicle;

/// How a member dies.
#[derive(Clone, Copy, Debug)]
pub struct Crash {
    /// How many more disk operations its workers get done.
    pub disk_steps: u32,
    /// Whether unsynced writes may be lost, and its peers get no word.
    pub loses_power: bool,
}

impl World {
    /// Boots a member that is down. On failure it stays down.
    pub fn start(&mut self, member: usize) -> Result<(), Fault> {
        assert!(!self.is_up(member), "member {member} is running");
        self.note(("start", member));
        let Setup { engine, limits, window, hedge_delay, bug, .. } = self.setup;
        let founders =
            if self.hosts[member].may_found { self.setup.founders() } else { Vec::new() };
        let (me, entropy) = (self.id(member), self.rng.random());
        let byzantine = self.byzantine_config_of(self.hosts[member].identity);
        let config = Config {
            cluster: CLUSTER,
            group: GroupId::ROOT,
            hash_key: [1; 16],
            me,
            founders,
            engine,
            entropy,
            limits,
            byzantine,
            supported: self.claimed_version(member),
            is_salvaging: false,
            has_peers: self.hosts() > 1,
            owns_directory: true,
        };
        let mut seeds = ChaCha8Rng::from_rng(&mut self.rng);
        let timing = Timing { window, forced_delay: hedge_delay };
        let make_engine: EngineMaker = Box::new(move |config| {
            Box::new(Planted { engine: AnyEngine::new(config, timing, seeds.random()), bug })
        });
        let time = self.time_of(member, self.now);
        let host = &mut self.hosts[member];
        self.setup.disk_bytes.into_iter().for_each(|bytes| host.disk.set_size(bytes));
        let disk = Arc::new(host.disk.clone());
        // Each proxy begins with the member on its own host.
        let proxy =
            self.setup.signer(keys::CLIENT).zip(self.light_client.as_ref()).map(|(signer, it)| {
                let entropy = self.rng.random::<u64>() << 8 | member as u64;
                Client::new(GroupId::ROOT, signer, it.latest().clone(), time, entropy)
            });
        let record = if host.adversary.is_some() { Arc::default() } else { self.record.clone() };
        let server_id = NonZeroU64::MIN.saturating_add(host.boot << 16 | member as u64);
        let sessions = RedisSessions::new(server_id);
        let registry = match proxy {
            Some(_) => ConnectionRegistry::for_proxy(server_id).into(),
            None => sessions.registry.clone(),
        };
        let server = ServerInfo { registry, ..ServerInfo::default() };
        let mut database = Database::new(sessions);
        database.set_slices(self.setup.slices);
        let machine =
            Box::new(Audited::new(member, database, record, self.setup.audits_tables, bug));
        let opened = Replica::open(config, make_engine, machine, disk, &|| time);
        host.process = Some(Process::new(opened?, proxy, server, self.now));
        host.boot += 1;
        self.watch_clock(member, None);
        self.wake(member, Duration::ZERO);
        self.tell_peers(member, Event::LinkUp);
        (0..self.hosts()).for_each(|it| self.give_proxy(member, Event::LinkUp(self.id(it))));
        Ok(())
    }

    /// Kills a member if it is running, part of the way through its workers' jobs.
    pub fn crash(&mut self, member: usize, crash: Crash) {
        self.note(("crash", member, crash.disk_steps, crash.loses_power));
        let host = &mut self.hosts[member];
        let mut process = host.process.take();
        host.disk.fail_after(Some(crash.disk_steps));
        let mut workers = [WorkerKind::Log, WorkerKind::Store];
        workers.shuffle(&mut self.rng);
        for worker in workers {
            while process.as_mut().is_some_and(|process| process.work(worker).is_some()) {}
        }
        host.disk.fail_after(None);
        if crash.loses_power {
            host.disk.lose_power(&mut self.rng);
            self.reboot(member);
        } else {
            self.tell_peers(member, Event::LinkDown);
        }
        for &connection in process.iter().flat_map(|process| process.connections.keys()) {
            self.schedule(self.now + self.setup.latency, Occurrence::Hangup(connection));
        }
    }

    fn tell_peers(&mut self, member: usize, news: fn(MemberId) -> Event) {
        for peer in (0..self.hosts()).filter(|&peer| peer != member) {
            self.give(peer, news(self.id(member)));
            self.give_proxy(peer, news(self.id(member)));
        }
    }

    /// Has a member hand over its lead, answer its requests and stop.
    pub fn retire(&mut self, member: usize) {
        self.note(("retire", member));
        self.give(member, Event::Shutdown);
    }

    /// Keeps a member from executing anything for `span`, as a slow command does. Its ordering goes on.
    pub fn stall_execution(&mut self, member: usize, span: Duration) {
        self.note(("stall", member, span));
        if let Some(process) = &mut self.hosts[member].process {
            process.execution_resumes_at =
                Instant::default() + (self.now - process.booted_at) + span;
        }
    }

    /// Freezes or thaws a member. What is sent to it meanwhile waits.
    pub fn set_paused(&mut self, member: usize, paused: bool) {
        self.note(("pause", member, paused));
        if let Some(process) = &mut self.hosts[member].process {
            process.paused = paused;
            self.wake(member, Duration::ZERO);
        }
    }

    /// Changes one direction between two members. A delay is lifted from what is under way too.
    pub fn set_link(&mut self, from: usize, to: usize, link: Link) {
        self.note(("link", from, to, (link.loss * 100.0) as u8, link.delay, link.jitter));
        let lifted = self.hosts[from].wires[to].set(link);
        let is_on_link = |_: &_, event: &mut Occurrence| matches!(*event, Occurrence::Message { from: a, to: b, .. } if (a, b) == (from, to));
        if !lifted.is_zero() {
            for ((at, _), event) in Vec::from_iter(self.events.extract_if(.., is_on_link)) {
                self.schedule(self.now.max(at.saturating_sub(lifted)), event);
            }
        }
    }

    /// Changes both directions between `member` and every other.
    pub fn set_links_of(&mut self, member: usize, link: Link) {
        for other in (0..self.hosts()).filter(|&other| other != member) {
            self.set_link(member, other, link);
            self.set_link(other, member, link);
        }
    }

    /// Changes how long a member's storage jobs take.
    pub fn set_sync_time(&mut self, member: usize, sync_time: Duration) {
        self.note(("disk", member, sync_time));
        self.hosts[member].sync_time = sync_time;
    }

    /// Makes a member's log jobs hang, or go on, while its checkpoints go on.
    pub fn set_log_stuck(&mut self, member: usize, is_stuck: bool) {
        self.note(("stuck", member, is_stuck));
        self.hosts[member].is_log_stuck = is_stuck;
    }

    /// Makes a member take this much longer to notice anything, as a weak or busy machine does.
    pub fn set_slowness(&mut self, member: usize, slowness: Duration) {
        self.note(("slowness", member, slowness));
        self.hosts[member].slowness = slowness;
    }

    /// A member's disk, to damage or replace while the member is down.
    pub fn disk(&mut self, member: usize) -> &mut MemoryDirectory {
        &mut self.hosts[member].disk
    }

    /// Whether a member is running, frozen or not.
    pub fn is_up(&self, member: usize) -> bool {
        self.hosts[member].process.is_some()
    }

    /// How often a member that is running has started.
    pub fn boot(&self, member: usize) -> Option<u64> {
        self.is_up(member).then_some(self.hosts[member].boot)
    }

    /// Hands a member a request, as a server does.
    pub fn submit(&mut self, member: usize, request: Request) -> RequestTicket {
        let id = self.own_request_id();
        if let Request::Command(command) = &request {
            self.record().time.on_submitted(command);
        }
        self.queue_input(member, Input::Request(id, request.into()));
        RequestTicket { member, id }
    }

    /// Has every machine panic on any command that contains `word`.
    pub fn poison(&mut self, word: &'static str) {
        self.record().poison = Some(word.as_bytes());
    }

    /// Asks a member to skip the command at which it has halted, as the administrator does.
    pub fn skip(&mut self, member: usize, position: u64) -> RequestTicket {
        let id = self.own_request_id();
        self.queue_input(member, Input::Request(id, Operation::Skip(position)));
        RequestTicket { member, id }
    }

    /// Its reply, once.
    pub fn take_reply(
        &mut self,
        RequestTicket { member, id }: RequestTicket,
    ) -> Option<Result<Vec<u8>, RequestError>> {
        Some(self.hosts[member].process.as_mut()?.replies.remove(&id)?.map(machine_reply))
    }

    /// Far from the numbers that sessions use.
    pub(super) fn own_request_id(&mut self) -> RequestId {
        self.scheduled += 1;
        RequestId(u64::MAX / 2 + self.scheduled - 1)
    }

    /// The time of the latest batch that any member has applied.
    pub fn log_time(&self) -> LogTime {
        self.record().latest_time
    }

    pub(crate) fn with_chronicle<T>(&self, read: impl FnOnce(&Chronicle) -> T) -> T {
        read(&self.record().chronicle)
    }

    /// Whether a member is saving, serving, downloading or installing a snapshot.
    pub fn has_snapshot_work(&self, member: usize) -> bool {
        self.hosts[member].process.as_ref().is_some_and(Process::has_snapshot_work)
    }

    /// A running member's view.
    pub fn status(&self, member: usize) -> Option<Status> {
        Some(self.hosts[member].process.as_ref()?.replica().status())
    }

    /// The leader according to the member that has applied most.
    pub fn leader(&self) -> Option<usize> {
        let honest = (0..self.hosts()).filter(|&host| !self.is_byzantine(host));
        let statuses = honest.filter_map(|member| self.status(member));
        let status = statuses.max_by_key(|status| status.applied)?;
        Some(status.members[status.leader?.index()].contact.id.0 as usize)
    }

    /// Opens a client's connection, unless the member is down.
    pub fn connect(&mut self, member: usize) -> Option<ConnectionId> {
        let id = ConnectionId(self.clients.len());
        self.hosts[member].process.as_mut()?.accept(id);
        self.clients.push(ClientEnd { member, received: Vec::new(), is_open: true });
        Some(id)
    }

    /// Sends bytes on a client's connection.
    pub fn send(&mut self, connection: ConnectionId, bytes: impl Into<Vec<u8>>) {
        let (bytes, member) = (bytes.into(), self.clients[connection.0].member);
        let (at, size) = (self.now + Self::CLIENT_LATENCY, (bytes.len(), Priority::Bulk));
        self.schedule_arrival(at, member, size, Occurrence::Request(connection, bytes));
    }

    /// Takes the bytes that have reached a client.
    pub fn receive(&mut self, connection: ConnectionId) -> Vec<u8> {
        std::mem::take(&mut self.clients[connection.0].received)
    }

    /// Whether a client's connection is still open.
    pub fn is_open(&self, connection: ConnectionId) -> bool {
        self.clients[connection.0].is_open
    }
}
