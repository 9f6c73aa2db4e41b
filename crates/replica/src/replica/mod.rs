//! The replica itself: it owns the parts, and passes work between them.

mod check;
mod messages;
mod recovery;
mod snapshots;

use std::time::Duration;

use hedgerow_consensus::{
    Alarm, Decision, Effect, Engine, Instant, Outbox, Position, View, WriteId,
};

pub use self::check::{Checked, check};
pub use self::recovery::Opened;
use crate::apply::Applier;
use crate::charter::Charter;
use crate::chase::Chase;
use crate::courier::Courier;
use crate::gate::Gate;
use crate::history::History;
use crate::journal::{HeldMessages, Journal, Record, Watermark};
use crate::lanes::Lanes;
use crate::origin::Origin;
use crate::peers::{Peers, Weather};
use crate::readiness::Readiness;
use crate::reads::Reads;
use crate::snapshot::{Checkpoints, Download, Uploads};
use crate::storage::{Done, LogTask};
use crate::wire::{Message, Nonce, Post};
use crate::{
    COMMAND_BYTES_MAX, Config, Fault, Input, LogJob, Output, PeerStatus, RequestError,
    StateMachine, Status, Time,
};

/// With this many decisions unapplied, a member takes no more until it has caught up.
const UNAPPLIED_DECISIONS_MAX: Position = 16_384;

/// How long after a deadline the first member appends a tick, and each member after the last.
const TICK_STAGGER: Duration = Duration::from_millis(10);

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
    peers: Peers,
    heartbeat_at: Instant,
    round_time: Option<Duration>,
    readiness: Readiness,

    origin: Origin,
    lanes: Lanes,
    gate: Gate<E>,
    engine: E,
    history: History,
    decision_chase: Chase,
    applier: Applier<M>,
    reads: Reads,

    journal: Journal,
    held: HeldMessages<E::Message>,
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
            Input::Command(id, command) => {
                self.peers.count_command();
                self.origin.enqueue(id, command, time.now);
            }
            Input::Query(id, query) => self.reads.enqueue(id, query, time.now),
            Input::Message(from, bytes) => self.on_bytes(from, &bytes),
            Input::LinkUp(peer) => self.send_heartbeats(peer.into()),
            Input::LinkDown(peer) => self.peers.lose(peer),
            Input::Completion(completion) => match completion.0 {
                Ok(Done::Synced) => self.on_synced(),
                Ok(Done::Snapshot(done)) => self.on_snapshot_work(done),
                Ok(Done::ChunkRead(chunk)) => self.on_chunk_read(chunk),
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
        let weather = &self.weather();
        self.round_time = weather.has_quorum.then_some(weather.round_time);
        self.origin.give_up(weather, &self.lanes, alarm, &mut self.post);
        self.reads.give_up(weather, alarm, &mut self.post);
        if self.charter.is_founded() {
            self.replicate(weather, alarm);
            self.catch_up(weather, alarm);
        }
        // The machine may have gone on after a failed read, so nothing that it did may get out.
        if let Some(damage) = self.checkpoints.latest().damage() {
            carry_out(Output::Stop(damage.into()));
            return time.now;
        }
        if alarm.is_due(self.heartbeat_at) {
            self.heartbeat_at = alarm.after(self.peers.heartbeat_interval());
            self.peers.rank(time.now, self.survey());
            self.send_heartbeats(self.config.seat.others());
        }
        self.flush(alarm);
        self.checkpoint(alarm);

        // Jobs first: a sync is the longest thing that a write waits for.
        self.outputs.drain(..).for_each(&mut carry_out);
        let (letters, leader) = (self.post.messages.drain(..), self.engine.leader());
        let send = |peer, bytes, priority| carry_out(Output::Send(peer, bytes, priority));
        self.courier.deliver(letters, leader, weather, alarm, send);
        self.post.replies.drain(..).for_each(|(id, result)| carry_out(Output::Reply(id, result)));
        self.post.reply_bytes = 0;
        alarm.earliest().expect("the next heartbeat is always scheduled")
    }

    /// This member's view, as of the last call.
    pub fn status(&self) -> Status {
        let (seat, now) = (self.config.seat, self.time.now);
        let has_quorum = self.weather().has_quorum;
        let booted = self.lanes.applied_height(self.origin.lane()) > 0;
        let sync_time = self.journal.sync_time(now);
        let member = |member| match member == seat.me() {
            true => PeerStatus { reachable: true, round_trip: Duration::ZERO, sync_time },
            false => self.peers.status(member, now),
        };
        Status {
            leader: self.engine.leader(),
            engine: self.engine.report(),
            applied: self.applier.position(),
            checkpointed: self.checkpoints.position(),
            is_checkpointing: !self.checkpoints.is_idle(),
            founded: self.charter.is_founded(),
            has_quorum,
            ready: has_quorum && booted && self.readiness.is_caught_up(),
            members: seat.all().iter().map(member).collect(),
        }
    }

    /// The time to have a quorum sync something and say so, as of the last poll. `None` if
    /// there was no quorum.
    pub fn round_time(&self) -> Option<Duration> {
        self.round_time
    }

    fn weather(&self) -> Weather {
        let weather = self.peers.weather(self.time, self.journal.sync_time(self.time.now));
        Weather { has_quorum: weather.has_quorum && self.charter.is_founded(), ..weather }
    }

    fn replicate(&mut self, weather: &Weather, alarm: &mut Alarm) {
        for (from, message) in self.gate.release(&self.lanes) {
            self.with_engine(|engine, out| engine.handle(from, message, out));
        }
        self.release_held();
        self.apply(alarm);
        let decided = self.history.decided();

        self.reads.probe(&self.engine, weather, alarm, &mut self.post);
        let own_lane = (&mut self.origin, &self.lanes);
        self.reads.serve(&mut self.engine, &self.applier, own_lane, weather, &mut self.post);
        self.tick_at_deadline(weather, alarm);
        self.origin.seal(weather, &mut self.lanes, &mut self.journal, alarm, &mut self.post);
        self.origin.announce(&self.lanes, &mut self.post);

        let (pending, ordered) = (self.lanes.pending(alarm.now(), weather), self.lanes.ordered());
        let Weather { round_time, absent, .. } = *weather;
        let mut out = Outbox::new(self.journal.open_id());
        let candidates = self.peers.candidates();
        let view = View { pending: &pending, ordered, round_time, absent, candidates };
        self.engine.poll(view, alarm, &mut out);
        self.carry_out(out);
        self.release_held();
        if self.history.decided() > decided || self.post.is_laden() {
            alarm.after(AT_ONCE);
        }
    }

    /// Applies about a full batch at a time, and attends to peers between.
    fn apply(&mut self, alarm: &mut Alarm) {
        let before = self.applier.position();
        let mut budget = self.config.limits.batch_bytes;
        while let Some(bytes) = self.applier.step(
            &self.history,
            &mut self.lanes,
            |lane, height| self.origin.take_clients(lane, height),
            &mut self.post,
        ) {
            let Some(left) = budget.checked_sub(bytes).filter(|_| !self.post.is_laden()) else {
                alarm.after(AT_ONCE);
                break;
            };
            budget = left;
        }
        let applied = self.applier.position();
        if applied > before {
            self.recoverable.raise_after(self.journal.last_write(), applied);
        }
        self.recoverable.settle(&self.journal);

        let unneeded = self.peers.recoverable_by_all().max(self.checkpoints.older_position());
        for decision in self.history.trim(unneeded.min(applied)) {
            self.lanes.trim(&decision.cut);
        }
    }

    /// Appends an empty batch once a deadline has passed with nothing else to advance log time.
    fn tick_at_deadline(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let deadline = self.applier.machine.as_ref().and_then(M::next_deadline);
        let Some(deadline) = deadline.map(|due| due.max(self.applier.log_time())) else { return };
        if !weather.has_quorum || self.origin.is_busy(&self.lanes) {
            return;
        }
        let turn = u32::from(self.config.seat.me().0);
        let delay = TICK_STAGGER + (TICK_STAGGER + 2 * weather.round_time) * turn;
        let wait =
            (deadline.since(weather.clock) + delay).saturating_sub(weather.clock.since(deadline));
        if alarm.is_due(alarm.now() + wait) {
            self.origin.tick();
        }
    }

    fn catch_up(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let (applied, decided) = (self.applier.position(), self.history.decided());
        let ahead = self.peers.ahead_of(decided, weather.reachable);
        if ahead.is_empty() || decided - applied > UNAPPLIED_DECISIONS_MAX / 2 {
            self.decision_chase.rest();
        } else if let Some(peer) = self.decision_chase.poll(decided, ahead, weather, alarm) {
            self.post.send(peer, Message::FetchDecisions { first: decided + 1 });
        }
        if !self.journal.is_full() {
            self.lanes.fetch(applied, weather, alarm, &mut self.post);
        }
        self.poll_transfers(weather, alarm);
        let decided_elsewhere = self.peers.furthest_decided(weather.reachable);
        self.readiness.observe(alarm.now(), applied, decided_elsewhere);
    }

    fn is_far_behind(&self) -> bool {
        self.history.decided() - self.applier.position() > UNAPPLIED_DECISIONS_MAX
    }

    fn with_engine(&mut self, call: impl FnOnce(&mut E, &mut Outbox<E>)) {
        let mut out = Outbox::new(self.journal.open_id());
        call(&mut self.engine, &mut out);
        self.carry_out(out);
    }

    fn carry_out(&mut self, out: Outbox<E>) {
        for effect in out.into_effects() {
            match effect {
                Effect::Persist(record) => {
                    self.journal.append(self.time.now, &Record::Engine(record));
                }
                Effect::Send { to, after, message } => self.held.hold(after, to, message),
                Effect::Decide(position, decision) => self.keep_decision(position, decision),
                Effect::Share(position, to) => self.share_decision(position, to),
            }
        }
    }

    /// Sends the engine's messages whose writes are synced. Its own vote reaches it no sooner.
    fn release_held(&mut self) {
        let me = self.config.seat.me();
        while let Some((to, message)) = self.held.release(&self.journal) {
            self.post.send_for_engine(to.without(me), &message, E::is_routine(&message));
            if to.contains(me) {
                self.with_engine(|engine, out| engine.handle(me, message, out));
            }
        }
    }

    fn keep_decision(&mut self, position: Position, decision: Decision) {
        if self.history.insert(position, &decision) {
            self.lanes.on_decided(&decision.cut);
            self.log(Record::Decision(position, decision));
        }
    }

    fn log(&mut self, record: Record) -> WriteId {
        self.journal.append(self.time.now, &record)
    }

    fn flush(&mut self, alarm: &mut Alarm) {
        if let Some((write, frame)) = self.journal.flush(alarm) {
            self.outputs.push(Output::Log(LogJob(LogTask::Append(write, frame))));
        }
    }

    fn on_synced(&mut self) {
        self.journal.on_synced(self.time.now);
        self.release_held();
        self.lanes.on_synced(&self.journal, &mut self.post);
    }

    fn advance_charter(&mut self) {
        if !self.journal.is_synced(self.charter_write) {
            return;
        }
        if self.charter.is_lost() {
            self.stop(Fault::LostData);
        } else if self.charter.advance(self.config.seat) {
            self.log_charter();
            self.send_heartbeats(self.config.seat.others());
        }
    }

    fn log_charter(&mut self) {
        self.charter_write = self.log(Record::Charter(self.charter.clone()));
    }

    fn stop(&mut self, fault: Fault) {
        self.outputs.push(Output::Stop(fault));
    }
}
