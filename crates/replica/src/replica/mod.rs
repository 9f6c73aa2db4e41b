//! The replica itself: it owns the parts, and passes work between them.

mod audits;
mod check;
mod clients;
mod guard;
mod heartbeats;
mod identity;
mod membership;
mod messages;
mod recovery;
mod snapshots;
mod status;
mod timekeeping;

use std::time::Duration;

use hedgerow_consensus::{
    Alarm, Decision, Effect, Engine, Instant, Outbox, Position, View, WriteId,
};

pub use self::check::{Checked, check};
use self::guard::Guard;
use self::identity::ForkNotice;
pub use self::recovery::Opened;
pub use self::status::{PeerStatus, Status};
pub use self::timekeeping::ClockState;
use crate::apply::{Applier, Step};
use crate::audit::Auditor;
use crate::batch::Command;
use crate::charter::Charter;
use crate::clock::{Clock, DateWatch};
use crate::config::QUORUM_HICCUP;
use crate::control::Control;
use crate::courier::Courier;
use crate::epoch::{EarlyMail, Epoch, Past};
use crate::full_disk::FullDisk;
use crate::history::Anchors;
use crate::journal::{Journal, Record, Watermark};
use crate::origin::Origin;
use crate::peers::{Peers, Weather};
use crate::post::Post;
use crate::readiness::Readiness;
use crate::reads::Reads;
use crate::rollback::Marks;
use crate::roster::Roster;
use crate::snapshot::{Checkpoints, Download, Uploads};
use crate::storage::{Done, LogTask};
use crate::trust::{Charge, Conduct};
use crate::underway::Underway;
use crate::wire::{Fetch, Message, Nonce};
use crate::{
    COMMAND_BYTES_MAX, Config, EngineMaker, Fault, Input, KeyGenerations, LogJob, LogTime,
    NO_QUORUM_TIMEOUT, Output, REQUEST_TIMEOUT, RequestError, RequestId, StateMachine, Time,
};

/// With this many decisions unapplied, a member takes no more until it has caught up.
const UNAPPLIED_DECISIONS_MAX: Position = 16_384;

/// How long after a deadline the first member appends a tick, and each member after the last.
const TICK_STAGGER: Duration = Duration::from_millis(10);

/// The most of a sync that the next member waits for.
const TICK_SYNC_MAX: Duration = Duration::from_millis(50);

const AT_ONCE: Duration = Duration::from_micros(1);

/// One member of a cluster, ordering with `E` and replicating `M`.
///
/// Feed it inputs with [`handle`](Self::handle), then [`poll`](Self::poll) it and carry out its
/// outputs. The more inputs come between two polls, the larger its batches grow.
pub struct Replica<E: Engine, M> {
    config: Config,
    time: Time,
    charter: Charter,
    charter_write: WriteId,
    fork_notice: Option<ForkNotice>,
    marks: Marks,
    clock: Clock,
    clock_write: WriteId,
    date_watch: DateWatch,
    peers: Peers,
    heartbeat_at: Instant,
    newcomer_heartbeat_at: Instant,
    round_time: Option<Duration>,
    quorum_lost_at: Option<Instant>,
    readiness: Readiness,
    /// Whether a batch of this boot has been applied.
    has_booted: bool,
    is_retiring: bool,

    make_engine: EngineMaker<E>,
    epoch: Epoch<E>,
    past: Past,
    underway: Underway,
    early_mail: EarlyMail,
    /// Whether its epoch has come.
    has_early_mail: bool,
    /// The latest that a peer has shown, until it is applied here.
    later_roster: Option<Roster>,
    has_leaver: bool,
    /// When this member may next propose a promotion or an upgrade.
    propose_at: Instant,
    /// Those that the driver was last told of.
    key_generations: KeyGenerations,

    origin: Origin,
    applier: Applier<M>,
    reads: Reads,
    auditor: Auditor,
    /// Whether applying waits, so that an audit can begin where it is.
    is_audit_waiting: bool,

    guard: Option<Guard>,
    conduct: Conduct,
    anchors: Anchors,

    journal: Journal,
    full_disk: FullDisk<M>,
    /// The position that this member could reach again from its own disk.
    recoverable: Watermark,
    checkpoints: Checkpoints,
    download: Option<Download>,
    last_transfer: Nonce,
    uploads: Uploads,

    post: Post,
    courier: Courier,
    /// Jobs and faults; messages and replies are in `post`.
    outputs: Vec<Output<M>>,
}

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// Takes one input.
    pub fn handle(&mut self, time: Time, input: Input<M>) {
        self.time = time;
        match input {
            Input::Command(id, bytes) | Input::Query(id, bytes)
                if bytes.len() > COMMAND_BYTES_MAX =>
            {
                self.post.reply(id, Err(RequestError::TooLarge));
            }
            Input::Command(id, _) | Input::Query(id, _) if self.guard.is_some() => {
                self.post.reply(id, Err(RequestError::Unsigned));
            }
            Input::Client(line, client, bytes) => self.on_client(line, client, &bytes),
            Input::Command(id, command) => {
                self.peers.count_command();
                self.origin.enqueue(id, Command::Machine(command), time.now);
            }
            Input::Query(id, query) => self.reads.enqueue(id, query, time.now),
            Input::Change(id, change, warrant) => self.on_change(id, change, warrant),
            Input::Barrier(id) => self.submit(id, &Control::Barrier),
            Input::KeyUsed(id, ..) if self.guard.is_some() => {
                self.post.reply(id, Err(RequestError::Unsigned));
            }
            Input::KeyUsed(id, holder, it) => self.submit(id, &Control::KeyUsed(holder, it)),
            Input::Found => self.charter.permit_founding(),
            Input::Save(id, is_attested) => match self.guard.as_mut().filter(|_| is_attested) {
                Some(guard) => guard.savers.push((id, self.applier.position())),
                None => self.checkpoints.request_for(id),
            },
            Input::Message(from, bytes) => self.on_bytes(from, bytes),
            Input::LinkUp(peer) => {
                self.underway.on_new_link(peer);
                self.send_heartbeats(self.peers.find(peer).into_iter().collect())
            }
            Input::LinkDown(peer) => self.peers.lose(peer),
            Input::Dismissed(by) => self.hear_charge(Charge::Removed, by),
            Input::Retire => (self.is_retiring, self.heartbeat_at) = (true, Instant::default()),
            Input::Completion(completion) => match completion.0 {
                Ok(Done::Synced) => self.on_synced(),
                Ok(Done::Snapshot(done)) => self.on_snapshot_work(done),
                Ok(Done::ChunkRead(chunk)) => self.on_chunk_read(chunk),
                Ok(Done::Digested(digested)) => self.on_digested(digested),
                Ok(Done::NoRoom(job)) => self.on_no_room(Some(Output::Log(job))),
                Ok(Done::Nothing) => {}
                Err(fault) => self.stop(fault),
            },
        }
    }

    /// Does all that can be done now, and hands the outputs to `carry_out`. Returns when to poll
    /// again if no input comes first.
    pub fn poll(&mut self, time: Time, mut carry_out: impl FnMut(Output<M>)) -> Instant {
        self.time = time;
        let alarm = &mut Alarm::new(time.now);
        self.advance_charter();
        if std::mem::take(&mut self.has_early_mail) {
            self.early_mail.take().into_iter().for_each(|(from, bytes)| self.on_bytes(from, bytes));
        }
        if self.charter.is_founded() {
            self.release_parked();
            self.apply(alarm);
            if let Some(machine) = &mut self.applier.machine
                && self.checkpoints.latest().damage().is_none()
            {
                machine.release_events();
            }
        }
        // From here on, the epoch stays.
        self.follow_log_time();
        let weather = &self.weather_for_requests();
        self.round_time = weather.has_quorum.then_some(weather.round_time);
        self.origin.give_up(weather, &self.epoch.lanes, alarm, &mut self.post);
        self.reads.give_up(weather, alarm, &mut self.post);
        if self.charter.is_founded() {
            if self.epoch.seat.is_voter() {
                self.replicate(weather, alarm);
            }
            self.catch_up(weather, alarm);
        }
        // The machine may have gone on after a failed read, so nothing that it did may get out.
        if let Some(damage) = self.checkpoints.latest().damage() {
            carry_out(Output::Stop(damage.into()));
            return time.now;
        }
        self.beat(weather, alarm);
        self.full_disk.poll(alarm, &mut self.outputs);
        self.flush(alarm);
        self.checkpoint(alarm);

        // Jobs first: a sync is the longest thing that a write waits for.
        self.outputs.drain(..).for_each(&mut carry_out);
        let (letters, leader) = (self.post.messages.drain(..), self.epoch.engine.leader());
        let send =
            |peer, bytes, priority| carry_out(Output::Send(self.peers.id(peer), bytes, priority));
        self.courier.deliver(letters, leader, weather, alarm, send);
        self.post.replies.drain(..).for_each(|(id, result)| carry_out(Output::Reply(id, result)));
        self.send_receipts(&mut carry_out);
        self.post.reply_bytes = 0;
        alarm.earliest().expect("the next heartbeat is always scheduled")
    }

    /// The time to have a quorum sync something and say so, as of the last poll. `None` if
    /// there was no quorum.
    pub fn round_time(&self) -> Option<Duration> {
        self.round_time
    }

    /// Whether this member leads, and another could.
    pub fn has_lead_to_hand_over(&self) -> bool {
        let seat = self.epoch.seat;
        let has_heir = seat.others().iter().any(|peer| self.peers.is_well(peer, self.time.now));
        self.epoch.engine.leader() == Some(seat.me()) && has_heir && self.round_time.is_some()
    }

    /// Unlike the weather, it holds for a member without a vote too.
    fn reaches_quorum(&self) -> bool {
        let weather = self.peers.weather(self.time.now, Duration::ZERO, LogTime::default());
        weather.has_quorum && !self.is_isolated()
    }

    fn weather(&self) -> Weather {
        let (now, clock) = (self.time.now, self.clock.read(self.time));
        let weather = self.peers.weather(now, self.journal.sync_time(now), clock);
        if self.epoch.seat.is_voter() {
            return Weather { has_quorum: weather.has_quorum && !self.clock.is_guess(), ..weather };
        }
        let is_removed = self.applier.roster().removed.contains(&self.config.me);
        let patience = if is_removed { Duration::ZERO } else { NO_QUORUM_TIMEOUT };
        Weather { has_quorum: false, patience, ..weather }
    }

    fn weather_for_requests(&mut self) -> Weather {
        let (weather, now) = (self.weather(), self.time.now);
        self.quorum_lost_at = (!weather.has_quorum).then(|| self.quorum_lost_at.unwrap_or(now));
        match self.quorum_lost_at.filter(|_| self.epoch.seat.is_voter()) {
            Some(lost) if now - lost < QUORUM_HICCUP => {
                Weather { patience: REQUEST_TIMEOUT, ..weather }
            }
            _ => weather,
        }
    }

    fn submit(&mut self, id: RequestId, control: &Control) {
        self.origin.enqueue(id, Command::Control(control.encode()), self.time.now);
    }

    fn release_parked(&mut self) {
        for (from, message) in self.epoch.gate.release(&self.epoch.lanes) {
            self.with_engine(|engine, out| engine.handle(from, message, out));
        }
        self.release_held();
    }

    fn replicate(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let decided = self.epoch.history.decided();

        if self.origin.is_upgrading() {
            self.propose_upgrade(weather);
        } else if !self.clock.is_guess() {
            self.reads.probe(&self.epoch.engine, weather, alarm, &mut self.post);
            let (engine, own_lane) =
                (&mut self.epoch.engine, (&mut self.origin, &self.epoch.lanes));
            self.reads.serve(engine, &self.applier, own_lane, weather, &mut self.post);
            self.tick_at_deadline(weather, alarm);
        }
        self.endorse();
        self.origin.seal(weather, &mut self.epoch.lanes, &mut self.journal, alarm, &mut self.post);
        self.origin.announce(&self.epoch.lanes, &mut self.post);
        self.vouch(weather.round_time, alarm);
        // HotStuff stamps and judges blocks by the clock.
        if self.guard.is_some() && self.clock.is_guess() {
            return;
        }

        let Weather { round_time, mut absent, clock, .. } = *weather;
        let (pending, certified) = match &self.epoch.vouching {
            None => (self.epoch.lanes.pending(alarm.now(), weather), Vec::new()),
            Some(vouching) => {
                // A member is believed about itself, and not about who else would lead well.
                absent = absent.iter().chain(self.peers.unfit()).collect();
                let certified = vouching.unordered(&self.epoch.lanes);
                (certified.iter().map(|it| it.tip.entry()).collect(), certified)
            }
        };
        let clock = clock.as_micros();
        let (ordered, certified) = (self.epoch.lanes.ordered(), &certified);
        let mut out = Outbox::new(self.journal.open_id());
        let candidates = self.peers.candidates();
        let view =
            View { pending: &pending, ordered, round_time, absent, candidates, certified, clock };
        self.epoch.engine.poll(view, alarm, &mut out);
        self.carry_out(out);
        if self.release_held() || self.epoch.history.decided() > decided || self.post.is_laden() {
            alarm.after(AT_ONCE);
        }
    }

    /// Applies about a full batch at a time, and attends to peers between.
    fn apply(&mut self, alarm: &mut Alarm) {
        let before = self.applier.position();
        if !self.readiness.is_caught_up() {
            self.applier.hurry();
        }
        let mut budget = self.config.limits.batch_bytes;
        while self.applier.has_room()
            && !self.is_audit_waiting
            && let Some(Step { bytes, calls_for_audit }) = self.applier.step(
                &self.epoch.history,
                &mut self.epoch.lanes,
                |lane, height| self.origin.take_clients(lane, height),
                &mut self.post,
            )
        {
            if self.applier.roster().epoch > self.epoch.number {
                let ended = self.enter_epoch();
                self.past.push(ended, self.applier.restored_into(), self.applier.position());
                alarm.after(AT_ONCE);
            }
            if calls_for_audit {
                self.join_audit();
            }
            let goes_on = !self.post.is_laden() && self.charter.is_founded();
            let Some(left) = budget.checked_sub(bytes).filter(|_| goes_on) else {
                alarm.after(AT_ONCE);
                break;
            };
            budget = left;
        }
        self.refresh_contacts();
        self.has_booted |= self.origin.has_run(&self.epoch.lanes);
        let applied = self.applier.position();
        if applied > before {
            self.recoverable.raise_after(self.journal.last_write(), applied);
        }
        self.recoverable.settle(&self.journal);

        let retained = self.guard.as_ref().map_or(Position::MAX, |it| it.exhibitor.retained());
        let unneeded =
            self.peers.recoverable_by_all().max(self.checkpoints.older_position().min(retained));
        self.past.trim(unneeded);
        for decision in self.epoch.history.trim(unneeded.min(applied)) {
            self.epoch.lanes.trim(&decision.cut);
        }
    }

    /// Appends an empty batch once a deadline has passed with nothing else to advance log time.
    fn tick_at_deadline(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let deadline = self.applier.machine.as_ref().and_then(M::next_deadline);
        let Some(deadline) = deadline.map(|due| due.max(self.applier.log_time())) else { return };
        if !weather.has_quorum || self.origin.is_busy(&self.epoch.lanes) {
            return;
        }
        let turn = u32::from(self.epoch.seat.me().0);
        // A stuck disk would spread the turns over its stall, and etcd's leases would count each gap.
        let round_time = weather.round_time.min(weather.round_trip + TICK_SYNC_MAX);
        let delay = TICK_STAGGER + (TICK_STAGGER + 2 * round_time) * turn;
        let wait =
            (deadline.since(weather.clock) + delay).saturating_sub(weather.clock.since(deadline));
        if alarm.is_due(alarm.now() + wait) {
            self.origin.tick();
        }
    }

    fn catch_up(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let (applied, decided) = (self.applier.position(), self.epoch.history.decided());
        let ahead = self.peers.ahead_of(decided, weather.reachable);
        if ahead.is_empty() || decided - applied > UNAPPLIED_DECISIONS_MAX / 2 {
            self.epoch.decision_chase.rest();
        } else if let Some(peer) = self.epoch.decision_chase.poll(decided, ahead, weather, alarm) {
            self.post.send(peer, Message::Fetch(Fetch::Decisions { first: decided + 1 }));
        }
        if !self.journal.is_full() {
            self.epoch.lanes.fetch(applied, weather, alarm, &mut self.post);
        }
        self.poll_transfers(weather, alarm);
        let decided_elsewhere = self.peers.furthest_decided(weather.reachable);
        self.readiness.observe(alarm.now(), applied, decided_elsewhere, weather.round_trip);
        // A newcomer that hears too few voters cannot tell how far behind it is.
        if !self.epoch.seat.is_voter() && !self.reaches_quorum() {
            self.readiness = Readiness::default();
        }
    }

    fn is_far_behind(&self) -> bool {
        self.epoch.history.decided() - self.applier.position() > UNAPPLIED_DECISIONS_MAX
    }

    fn with_engine(&mut self, call: impl FnOnce(&mut E, &mut Outbox<E>)) {
        let mut out = Outbox::new(self.journal.open_id());
        call(&mut self.epoch.engine, &mut out);
        self.carry_out(out);
    }

    fn carry_out(&mut self, out: Outbox<E>) {
        for effect in out.into_effects() {
            match effect {
                Effect::Persist(record) => {
                    self.journal.append(self.time.now, &Record::Engine(record));
                }
                Effect::Send { to, after, message } => self.epoch.held.hold(after, to, message),
                Effect::Decide(position, decision) => self.keep_decision(position, decision),
                Effect::Share(positions, to) => self.share_decisions(positions, to),
                Effect::Reject(member, evidence) => self.reject(self.peers.id(member), evidence),
            }
        }
    }

    /// Sends the engine's messages whose writes are synced. Its own vote reaches it no sooner.
    /// Returns whether the engine got any.
    fn release_held(&mut self) -> bool {
        let (me, mut has_heard_itself) = (self.epoch.seat.me(), false);
        while let Some((to, message)) = self.epoch.held.release(&self.journal) {
            self.post.send_for_engine(to.without(me), &message, E::urgency(&message));
            if to.contains(me) {
                self.with_engine(|engine, out| engine.handle(me, message, out));
                has_heard_itself = true;
            }
        }
        has_heard_itself
    }

    fn keep_decision(&mut self, position: Position, decision: Decision) {
        if !self.finds_rival(position, &decision) && self.epoch.keep(position, &decision) {
            self.anchors.offer(self.epoch.number, position, &decision);
            self.log(Record::Decision(position, decision));
        }
    }

    fn log(&mut self, record: Record) -> WriteId {
        self.journal.append(self.time.now, &record)
    }

    fn flush(&mut self, alarm: &mut Alarm) {
        if self.journal.is_due(alarm) && self.marks.has_unlogged() {
            let marks = self.marks.for_log();
            self.log(Record::Marks(marks));
        }
        if let Some((write, frame)) = self.journal.flush(alarm) {
            self.outputs.push(Output::Log(LogJob(LogTask::Append(write, frame))));
        }
    }

    fn on_synced(&mut self) {
        self.journal.on_synced(self.time.now);
        self.post.mark = self.sync_mark();
        self.release_held();
        self.epoch.lanes.on_synced(&self.journal, &mut self.post);
    }

    fn stop(&mut self, fault: Fault) {
        self.outputs.push(Output::Stop(fault));
    }
}
