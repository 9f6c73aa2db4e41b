//! One seed, from start to verdict.

use std::time::Duration;

use hedgerow_consensus::{CommitRule, EngineKind};
use hedgerow_database::AdminCommand;
use hedgerow_machine::Request;
use hedgerow_replica::StoreHealth;
use hedgerow_replica::{Change, Lie};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::operator::Operator;
use crate::upgrade::Upgrade;
use crate::{
    Action, Bug, ConnectionId, Crash, DiskFault, History, Setup, Tracer, Violation, Workload,
    World, etcd, faults,
};

const FAULTS: usize = 30;
const BURSTS_PER_FAULT: usize = 14;

/// How long a healed cluster may take to answer, or to settle.
const PATIENCE: Duration = Duration::from_secs(120);
const QUIET: Duration = Duration::from_millis(1500);

/// What is not left to the seed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scenario {
    /// The first engine.
    pub engine: EngineKind,
    /// Whether others follow it.
    pub switches_engines: bool,
    /// How many found the cluster.
    pub members: Option<usize>,
    /// For HotStuff.
    pub commit_rule: Option<CommitRule>,
    /// How many of its members lie.
    pub liars: Option<usize>,
    /// Whether etcd clients work beside the Redis ones.
    pub has_etcd_clients: bool,
    /// A bug to plant.
    pub bug: Option<Bug>,
    /// What to show every event to.
    pub tracer: Option<Tracer>,
}

impl Scenario {
    /// The flags with which `hedgerow sim` plays it.
    pub fn flags_for(self, seed: u64) -> String {
        let flags = [
            Some(format!("--engine {} --seed {seed}", self.engine)),
            self.switches_engines.then(|| "--switch-engines".into()),
            self.members.map(|members| format!("--members {members}")),
            self.commit_rule.map(|rule| format!("--commit-rule {rule}")),
            self.liars.map(|liars| format!("--liars {liars}")),
            self.has_etcd_clients.then(|| "--etcd".into()),
            self.bug.map(|bug| format!("--plant {bug}")),
        ];
        Vec::from_iter(flags.into_iter().flatten()).join(" ")
    }
}

/// What a run that passed went through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// How often the members or the engine changed.
    pub changes: u32,
    /// Whether the cluster version rose amid the faults.
    pub has_upgraded: bool,
    /// How often a member went back to the earlier release, while the version was held.
    pub rollbacks: u32,
    /// The client operations that succeeded.
    pub operations: usize,
    /// The snapshots that members loaded, from their own disks or from peers.
    pub snapshots_loaded: u64,
    /// The replies that workers built, to large reads and for reservations.
    pub slow_replies: u64,
    /// Whether keys were left without a good copy, so that only the members' agreement and progress were checked.
    pub has_lost_keys: bool,
    /// Whether it ended with no more sound members than may lie, so that nobody could believe them.
    pub is_beyond_repair: bool,
    /// The blocks that were damaged under members' stores.
    pub disk_faults: u64,
    /// How often a member that had lost its data came back by itself.
    pub rejoins: u64,
    /// A digest of every event. The same seed gives the same digest.
    pub trace: u64,
}

/// Simulates the cluster, load and faults that `seed` stands for.
pub fn run(seed: u64, scenario: Scenario) -> Result<Report, Violation> {
    let Scenario { engine, members, commit_rule, bug, tracer, .. } = scenario;
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut drawn = Setup::random(&mut rng);
    if engine == EngineKind::HotStuff {
        drawn.members = [4, 4, 4, 4, 5, 5, 7][rng.random_range(0..7)];
        drawn.commit_rule =
            if rng.random() { CommitRule::TwoChain } else { CommitRule::ThreeChain };
    }
    let (members, commit_rule) =
        (members.unwrap_or(drawn.members), commit_rule.unwrap_or(drawn.commit_rule));
    let setup = Setup { members, engine, commit_rule, bug, tracer, ..drawn };
    if let Some(Tracer(show)) = tracer {
        show(format_args!("{setup:?}"));
    }
    let play = || {
        let clients = vec![Client::default(); rng.random_range(2..=6)];
        let (history, workload) = Default::default();
        Run { world: World::new(setup), rng, history, workload, clients }.play(scenario)
    };
    Violation::unless_panic(play)
}

/// One Redis client of the load.
#[derive(Clone, Default)]
struct Client {
    connection: Option<ConnectionId>,
    is_waiting: bool,
}

/// One seed's world, and its load.
struct Run {
    world: World,
    rng: ChaCha8Rng,
    history: History,
    workload: Workload,
    clients: Vec<Client>,
}

impl Run {
    fn play(
        mut self,
        Scenario { switches_engines, liars, has_etcd_clients, .. }: Scenario,
    ) -> Result<Report, Violation> {
        self.corrupt(liars);
        let round = self.world.setup().round();
        let mut operator = self.rng.random_bool(0.6).then(Operator::default);
        let mut upgrade = self.rng.random_bool(0.5).then(|| Upgrade::new(&mut self.rng));
        let mut etcd = has_etcd_clients.then(etcd::Load::default);
        // An operator could remove every member that has a good copy.
        let failing_disks =
            if operator.is_none() { self.choose_failing_disks() } else { Vec::new() };
        self.world.allow_reruns(true);
        for _ in 0..FAULTS {
            for _ in 0..self.rng.random_range(0..2 * BURSTS_PER_FAULT) {
                self.send_burst();
                etcd.iter_mut().for_each(|load| load.step(&mut self.world, &mut self.rng));
                let pause = round.mul_f64(self.rng.random());
                self.pass(pause);
                if let Some(operator) = operator.as_mut().filter(|_| self.rng.random_bool(0.06)) {
                    operator.act(&mut self.world, &mut self.rng);
                }
                if let Some(upgrade) = upgrade.as_mut().filter(|_| self.rng.random_bool(0.06)) {
                    upgrade.act(&mut self.world, &mut self.rng)?;
                }
                if let Some(&member) =
                    failing_disks.choose(&mut self.rng).filter(|_| self.rng.random_bool(0.08))
                {
                    self.world.damage(
                        member,
                        DiskFault::ALL[self.rng.random_range(0..DiskFault::ALL.len())],
                    );
                }
                if switches_engines && self.rng.random_bool(0.06) {
                    let engine = *EngineKind::CRASH_TOLERANT
                        .choose(&mut self.rng)
                        .expect("there are engines");
                    let through = self.rng.random_range(0..self.world.hosts());
                    self.world.ask_for(through, Change::Engine(engine));
                }
            }
            // Once this has gone through, clients can change the users and eviction.
            let grant =
                AdminCommand::SetAdministrator { name: "default".into(), is_administrator: true };
            self.world.submit(
                self.rng.random_range(0..self.world.hosts()),
                Request::Command(grant.encode()),
            );
            faults::strike(&mut self.world, &mut self.rng)?;
            // Now and then, long enough for peers to be given up on and for requests to fail.
            if self.rng.random_bool(0.05) {
                let pause = Duration::from_millis(self.rng.random_range(100..4000));
                self.pass(pause);
            }
            self.world.check()?;
        }

        let has_upgraded = self.world.version() == World::NEXT_VERSION;
        let has_settled = operator.is_some();
        if let Some(operator) = operator {
            self.finish_changes(operator)?;
        }
        let members = loop {
            let planned_for = self.world.members();
            match self.recover(has_settled) {
                // A change whose outcome was unknown has come, so others make the majority now.
                Err(Violation::Progress(_)) if self.world.members() != planned_for => {}
                Err(Violation::Progress(_)) if self.is_beyond_repair() => {
                    self.check_loss(&failing_disks)?;
                    // The history cannot be checked without its final reads.
                    self.world.check()?;
                    return Ok(Report { is_beyond_repair: true, ..self.report() });
                }
                members => break members?,
            }
        };
        if upgrade.is_some() {
            self.finish_upgrade()?;
        }
        let reader = members.iter().copied().find(|it| self.world.members().contains(it));
        let reader = reader.unwrap_or_else(|| self.world.members()[0]);
        self.world.allow_reruns(false);
        if self.world.has_lost_keys() {
            // The members' digests are compared with their next step.
            self.insist(reader, |run| run.workload.burst(&mut run.rng))?;
            self.settle()?;
        }
        self.insist(reader, |run| run.history.final_reads())?;
        self.world.check()?;
        let mut etcd_operations = 0;
        if self.world.has_lost_keys() {
            self.check_loss(&failing_disks)?;
        } else {
            self.history.check()?;
            etcd_operations = etcd.map_or(Ok(0), |load| self.finish_etcd(load, reader))?;
        }
        let report = self.report();
        Ok(Report {
            has_upgraded,
            rollbacks: upgrade.map_or(0, |upgrade| upgrade.rollbacks),
            operations: report.operations + etcd_operations,
            ..report
        })
    }

    fn report(&self) -> Report {
        Report {
            changes: self.world.epoch() - 1,
            has_upgraded: false,
            rollbacks: 0,
            operations: self.history.successes(),
            snapshots_loaded: self.world.snapshots_loaded(),
            slow_replies: self.world.slow_replies(),
            disk_faults: self.world.disk_faults(),
            rejoins: self.world.rejoins(),
            has_lost_keys: self.world.has_lost_keys(),
            is_beyond_repair: false,
            trace: self.world.trace_digest(),
        }
    }

    /// Whether damage has left no more honest members with a whole and current state than may lie. To the others, their
    /// word is then no better than a liar's, so no repair is possible without an operator who knows whom to trust.
    fn is_beyond_repair(&self) -> bool {
        let status = |member| Some((member, self.world.status(member)?));
        let honest = Vec::from_iter(self.honest_members().into_iter().filter_map(status));
        let furthest = honest.iter().map(|(_, it)| it.delivered).max().unwrap_or(0);
        let leading = honest.iter().filter(|(_, it)| it.delivered == furthest);
        let floor = leading.map(|(_, it)| it.history_floor).min().unwrap_or(0);
        let (sound, damaged): (Vec<_>, Vec<_>) =
            honest.iter().partition(|(member, it)| it.members[*member].store == StoreHealth::Sound);
        let current = sound.iter().filter(|(_, it)| it.applied >= floor).count();
        let liars = self.world.setup().quorums(self.world.members().len()).max_byzantine();
        liars > 0 && !damaged.is_empty() && current <= liars
    }

    /// A member with a sound disk that comes to a loss by itself has had a good copy of the keys until then.
    fn check_loss(&self, failing_disks: &[usize]) -> Result<(), Violation> {
        match self
            .world
            .members_that_gave_up_keys()
            .into_iter()
            .find(|it| !failing_disks.contains(it))
        {
            None => Ok(()),
            Some(member) => Err(Violation::Durability(format!(
                "keys were given up, of which member {member} had a good copy"
            ))),
        }
    }

    /// Installs the next release everywhere and lifts any hold. The version must then rise by itself, unless a
    /// Byzantine member keeps it back by its silence.
    fn finish_upgrade(&mut self) -> Result<(), Violation> {
        let members = self.world.members();
        if members != self.honest_members() {
            return Ok(());
        }
        for member in members {
            if self.world.release(member) < World::NEXT_VERSION {
                self.world.install(member, World::NEXT_VERSION);
                faults::restart(&mut self.world, member, &mut self.rng)?;
            }
        }
        let deadline = self.world.now() + PATIENCE;
        while self.world.version() < World::NEXT_VERSION {
            let through = *self.world.members().choose(&mut self.rng).expect("there are members");
            self.world.ask_for(through, Change::ReleaseVersion);
            self.pass(QUIET / 3);
            if self.world.now() > deadline {
                self.world.check()?;
                self.world.note_statuses();
                return Err(Violation::Version(
                    "it does not rise, although every member supports the next".into(),
                ));
            }
        }
        Ok(())
    }

    fn finish_etcd(&mut self, mut load: etcd::Load, member: usize) -> Result<usize, Violation> {
        let deadline = self.world.now() + PATIENCE;
        while self.world.members().contains(&member)
            && !load.catch_up(&mut self.world, &mut self.rng, member)
        {
            self.pass(self.world.setup().round());
            if self.world.now() > deadline {
                return Err(Violation::Progress("a watcher does not catch up".into()));
            }
        }
        load.check(&self.world)
    }

    /// Heals a majority, which must answer, and then all, who must settle. Returns the honest ones.
    fn recover(&mut self, has_settled: bool) -> Result<Vec<usize>, Violation> {
        let mut members = self.honest_members();
        members.shuffle(&mut self.rng);
        let (size, quorum) =
            (members.len(), self.world.setup().quorums(self.world.members().len()).quorum());
        // A cluster is founded by all its members, and only then is a majority enough.
        let founded =
            |member| has_settled || self.world.status(member).is_some_and(|it| it.founded);
        // The only good copy of a damaged block may be outside the majority.
        let is_majority_enough =
            members.iter().copied().all(founded) && self.world.disk_faults() == 0;
        let healed = if is_majority_enough { quorum.min(size) } else { size };
        for group in [&members[..healed], &members] {
            faults::heal(&mut self.world, group, &mut self.rng)?;
            for &member in group {
                self.insist(member, |run| run.workload.burst(&mut run.rng))?;
            }
        }
        self.settle().map(|()| members)
    }

    /// As many members as a quorum can do without. Where none may lie, it can also be all but one.
    fn choose_failing_disks(&mut self) -> Vec<usize> {
        let (voters, mut members) = (self.world.members().len(), self.honest_members());
        members.shuffle(&mut self.rng);
        let quorums = self.world.setup().quorums(voters);
        let spares_one =
            quorums.max_byzantine() == 0 && voters > quorums.quorum() && self.rng.random();
        members.truncate(if spares_one { voters - 1 } else { voters - quorums.quorum() });
        members
    }

    fn honest_members(&self) -> Vec<usize> {
        self.world
            .members()
            .into_iter()
            .filter(|&member| !self.world.is_byzantine(member))
            .collect()
    }

    /// Makes Byzantine members of `count` members, or of as many as the seed says. Founding takes all, so they
    /// wait until that is done.
    fn corrupt(&mut self, count: Option<usize>) {
        let mut members = self.world.members();
        let borne = self.world.setup().quorums(members.len()).max_byzantine();
        if count.unwrap_or(borne) == 0 || (count.is_none() && self.rng.random_bool(0.2)) {
            return;
        }
        while !members.iter().all(|&it| self.world.status(it).is_some_and(|it| it.founded)) {
            self.pass(self.world.setup().round());
        }
        members.shuffle(&mut self.rng);
        // The first leader has the most chances.
        members.sort_by_cached_key(|&member| member > 0 || self.rng.random_bool(0.5));
        for member in members.into_iter().take(count.unwrap_or(borne)) {
            let has_twin = self.rng.random_bool(0.4);
            let share = if has_twin { 0.05 } else { 0.3 };
            let lies =
                Vec::from_iter(Lie::ALL.iter().copied().filter(|_| self.rng.random_bool(share)));
            self.world.corrupt(member, &lies);
            if has_twin {
                self.world.add_twin(member);
            }
        }
    }

    /// Only once all is healed and has settled is it known who makes a majority. Every learner
    /// must vote by then, and all then lose power, to come back a majority at a time.
    fn finish_changes(&mut self, mut operator: Operator) -> Result<(), Violation> {
        let (hosts, deadline) =
            (Vec::from_iter(0..self.world.hosts()), self.world.now() + PATIENCE);
        faults::heal(&mut self.world, &hosts, &mut self.rng)?;
        while let Some(&through) = self.honest_members().choose(&mut self.rng)
            && operator.mend(&mut self.world, through)
        {
            self.pass(QUIET / 3);
            if self.world.now() > deadline {
                self.world.check()?;
                self.world.note_statuses();
                return Err(Violation::Progress(
                    "a member that has lost its data does not come back".into(),
                ));
            }
        }
        self.settle()?;
        hosts
            .into_iter()
            .for_each(|host| self.world.crash(host, Crash { disk_steps: 0, loses_power: true }));
        Ok(())
    }

    /// Has a random client send more. One that still waits pipelines it, or moves on.
    fn send_burst(&mut self) {
        let index = self.rng.random_range(0..self.clients.len());
        let client = &mut self.clients[index];
        let moves_on = self.rng.random_bool(if client.is_waiting { 0.15 } else { 0.03 });
        if moves_on || client.connection.is_none_or(|connection| !self.world.is_open(connection)) {
            let member = self.rng.random_range(0..self.world.hosts());
            *client = Client { connection: self.world.connect(member), is_waiting: false };
        }
        if let Some(connection) = client.connection
            && (!client.is_waiting || self.rng.random_bool(0.3))
        {
            client.is_waiting = true;
            let burst = self.workload.burst(&mut self.rng);
            self.send(connection, burst);
        }
    }

    fn send(&mut self, connection: ConnectionId, actions: Vec<Action>) {
        let bytes = self.history.call(connection.0, actions, self.world.now());
        self.world.send(connection, bytes);
    }

    /// Runs until `deadline`, or until a connection has all its replies or is closed, and returns that.
    fn run_until(&mut self, deadline: Duration) -> Option<ConnectionId> {
        loop {
            let connection = self.world.run_until(deadline)?;
            let bytes = self.world.receive(connection);
            let is_answered = self.history.receive(connection.0, &bytes, self.world.now());
            if is_answered || !self.world.is_open(connection) {
                let owner =
                    self.clients.iter_mut().find(|client| client.connection == Some(connection));
                owner.into_iter().for_each(|client| client.is_waiting = false);
                return Some(connection);
            }
        }
    }

    /// Returns how many bursts were answered meanwhile.
    fn pass(&mut self, span: Duration) -> usize {
        let deadline = self.world.now() + span;
        std::iter::from_fn(|| self.run_until(deadline)).count()
    }

    /// Sends bursts to `member` until all of one succeeds.
    fn insist(
        &mut self,
        member: usize,
        burst: fn(&mut Self) -> Vec<Action>,
    ) -> Result<(), Violation> {
        let (deadline, mut pause) = (self.world.now() + PATIENCE, self.world.setup().round());
        while self.world.now() < deadline
            && let Some(connection) = self.world.connect(member)
        {
            if self.world.has_lost_keys() {
                self.world.submit(member, Request::Command(AdminCommand::DeleteLost.encode()));
            }
            let actions = burst(self);
            self.send(connection, actions);
            while self.run_until(deadline).is_some_and(|answered| answered != connection) {}
            if self.history.all_succeeded_on(connection.0) {
                return Ok(());
            }
            // A member may refuse at once, and every connection adds to the work of its turns.
            self.pass(pause);
            pause = QUIET.min(2 * pause);
        }
        self.world.check()?;
        // A change whose outcome was unknown may have removed it only now.
        if !self.world.members().contains(&member) {
            return Ok(());
        }
        self.world.note_statuses();
        Err(Violation::Progress(format!("member {member} does not answer, in a healed majority")))
    }

    /// Waits until all members are ready, at one position, and have stopped writing.
    fn settle(&mut self) -> Result<(), Violation> {
        let mut deadline = self.world.now() + PATIENCE;
        // An engine with work left may be sitting out a delay that was forced.
        let quiet = QUIET + self.world.setup().hedge_delay.unwrap_or_default();
        let mut active_liars =
            Vec::from_iter((0..self.world.hosts()).filter(|&it| self.world.is_byzantine(it)));
        loop {
            // No client sends more, but reservations of one key take turns, each for many rounds.
            if self.pass(QUIET / 3) > 0 {
                deadline = self.world.now() + PATIENCE;
            }
            let position =
                |member| Some(self.world.status(member).filter(|status| status.ready)?.applied);
            let positions: Vec<_> = self.honest_members().into_iter().map(position).collect();
            let converged = positions.iter().all(|&at| at.is_some() && at == positions[0]);
            if converged && self.world.disks_idle_for() >= quiet {
                return Ok(());
            }
            // A Byzantine member can always keep the others writing, with its batches or by asking for copies.
            // So they need fall silent only once it has, and they keep a checkpoint for it a minute longer.
            if converged && self.world.now() + PATIENCE / 2 > deadline && !active_liars.is_empty() {
                active_liars.drain(..).for_each(|liar| self.world.set_paused(liar, true));
                deadline = self.world.now() + PATIENCE;
            }
            if self.world.now() > deadline {
                self.world.check()?;
                self.world.note_statuses();
                return Err(Violation::Progress(format!(
                    "the cluster does not settle: {positions:?}"
                )));
            }
        }
    }
}
