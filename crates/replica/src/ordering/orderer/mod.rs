//! The owner of ordering's workflows, which passes each input to the one that it concerns.

mod early;
mod gaps;
mod heartbeats;
mod messages;
mod news;
mod recovery;
mod rejoins;
mod reports;
mod status;

use std::time::Duration;

use hedgerow_consensus::{Alarm, Cut};
use hedgerow_machine::{COMMAND_BYTES_MAX, LogTime, RequestError};

use self::early::EarlyMessages;
use self::heartbeats::HeartbeatTimers;
use self::news::News;
pub(crate) use self::recovery::Recovery;
pub use self::status::{PeerStatus, Status};
use super::batcher::{Batcher, OwnLane};
use super::catch_up::CatchUp;
use super::checkpoints::Checkpoints;
use super::consistency::ConsistencyChecks;
use super::contacts::ContactTracker;
use super::disk_space::DiskSpace;
use super::identity::Identity;
use super::log::{Delivered, ReplicatedLog};
use super::peers::{ClusterHealth, QuorumWatch, Readiness};
use super::reads::{ReadPoint, Reads};
use super::reconfiguration::Reconfiguration;
use super::rejoining::Rejoining;
use super::repair::Repair;
use super::seams::FaultModel;
use super::services::Services;
use super::shrinking::Shrinking;
use super::skips::Skips;
use super::timekeeper::Timekeeper;
use super::transfer::Transfers;
use crate::config::NO_QUORUM_TIMEOUT;
use crate::interface::{Operation, Output, Reply, RequestId, Time};
use crate::protocol::{Command, Contact, Control, FenceReason, Record};
use crate::work::Work;

/// How long after a deadline the first member appends a tick, and each member after the last.
const TICK_STAGGER: Duration = Duration::from_millis(10);

/// The most of a sync that the next member waits for.
const TICK_SYNC_MAX: Duration = Duration::from_millis(50);

/// The ordering half of a replica.
///
/// After any number of inputs, a turn is [`begin_turn`](Self::begin_turn), then
/// [`deliver_next`](Self::deliver_next) for as long as execution should go on, then
/// [`poll`](Self::poll) and [`end_turn`](Self::end_turn).
pub(crate) struct Orderer {
    model: Box<dyn FaultModel>,
    services: Services,
    log: ReplicatedLog,

    batcher: Batcher,
    reads: Reads,
    catch_up: CatchUp,
    checkpoints: Checkpoints,
    transfers: Transfers,
    checks: ConsistencyChecks,
    repair: Repair,
    shrinking: Shrinking,
    disk_space: DiskSpace,
    reconfiguration: Reconfiguration,
    contacts: ContactTracker,
    identity: Identity,
    rejoining: Rejoining,
    timekeeper: Timekeeper,
    skips: Skips,

    heartbeats: HeartbeatTimers,
    early: EarlyMessages,
    quorum: QuorumWatch,
    news: News,
}

impl Orderer {
    /// Sets the time of the calls that follow.
    pub(crate) fn set_time(&mut self, time: Time) {
        self.services.time = time;
    }

    pub(crate) fn on_request(&mut self, id: RequestId, operation: Operation) {
        if let Err(error) = self.accept(id, operation) {
            self.services.outbox.reply(id, Err(error));
        }
    }

    fn accept(&mut self, id: RequestId, operation: Operation) -> Result<(), RequestError> {
        let now = self.services.now();
        match operation {
            Operation::Skip(position) => {
                self.skips.promise(id, position, &mut self.services.outbox)
            }
            _ if !self.is_applying() => return Err(RequestError::NotExecuted),
            Operation::Command(bytes) | Operation::Query(bytes) | Operation::LocalQuery(bytes)
                if bytes.len() > COMMAND_BYTES_MAX =>
            {
                return Err(RequestError::TooLarge);
            }
            Operation::Command(command) => {
                self.model.check_unsigned()?;
                self.services.peers.count_command();
                self.batcher.enqueue(Some(id), Command::Machine(command), now);
            }
            Operation::Query(query) => {
                self.model.check_unsigned()?;
                self.reads.enqueue(id, query, now);
            }
            Operation::LocalQuery(query) => {
                self.model.check_unsigned()?;
                self.reads.enqueue_local(id, query, now);
            }
            Operation::Shrink => self.shrinking.request_for(id),
            Operation::Nominate(member) => {
                self.model.check_unsigned()?;
                self.services.peers.nominate(member, self.timekeeper.read(self.services.time), now);
                self.heartbeats.send_now();
                self.services.outbox.reply(id, Ok(Reply::Done(self.log.delivered())));
            }
            Operation::Change(change, warrant) => {
                match Reconfiguration::request(
                    change,
                    warrant,
                    &self.log,
                    &*self.model,
                    &self.services,
                ) {
                    Ok(control) => self.batcher.enqueue_control(Some(id), &control, now),
                    Err(refusal) => self.services.outbox.reply(id, Ok(Reply::Refused(refusal))),
                }
            }
            Operation::Barrier => self.batcher.enqueue_control(Some(id), &Control::Barrier, now),
            Operation::KeyUsed { holder, generation } => {
                self.model.check_key_revocation().map_err(|_| RequestError::Unsigned)?;
                self.batcher.enqueue_control(
                    Some(id),
                    &Control::KeyUsed { holder, generation },
                    now,
                );
            }
            Operation::Checkpoint { wants_attestation } => {
                if !(wants_attestation && self.model.defer_until_attested(id, self.log.delivered()))
                {
                    self.checkpoints.request_for(id);
                }
            }
        }
        Ok(())
    }

    /// False after a panic, and while the state waits to be replaced.
    fn is_applying(&self) -> bool {
        self.skips.halt().is_none() && !self.services.is_paused()
    }

    pub(crate) fn permit_founding(&mut self) {
        self.identity.permit_founding();
    }

    /// Peers choose the next leader from this member's heartbeats, so one goes at once.
    pub(crate) fn shut_down(&mut self) {
        self.services.is_shutting_down = true;
        self.heartbeats.send_now();
    }

    /// Submits a control command of this member's own, if there is one.
    fn propose(&mut self, control: Option<Control>) {
        if let Some(control) = control {
            self.batcher.enqueue_control(None, &control, self.services.now());
        }
    }

    /// Takes up what had to wait, so that this turn can deliver what follows from it.
    pub(crate) fn begin_turn(&mut self) {
        self.advance_identity();
        for (sender, bytes) in self.early.take_due(self.log.epoch.number) {
            self.on_message(sender, bytes);
        }
        if self.identity.is_founded() {
            self.skips.poll(self.contacts.known(&self.log), &self.log, &mut self.services);
            self.log.release_parked(&mut self.services);
            self.follow_engine();
        }
        if !self.services.readiness.is_caught_up() {
            self.log.execution.hurry();
        }
    }

    /// Gives execution the next batch of the log. Returns false if there is none, or it must wait.
    pub(crate) fn deliver_next(&mut self) -> bool {
        let may_go_on = match self.services.is_paused() {
            true => {
                self.repair.keeps_delivering(self.services.now())
                    && !self.transfers.is_busy(&self.log)
            }
            false => self.log.execution.has_room(),
        };
        if !self.identity.is_founded()
            || !may_go_on
            || self.checks.holds_delivery()
            || self.skips.holds_delivery()
            || self.services.outbox.is_removed()
        {
            return false;
        }
        let callers_of = |lane, height| self.batcher.take_callers(lane, height);
        let Some(Delivered { ended, calls_for_check }) =
            self.log.deliver_next(callers_of, &mut *self.model, &mut self.services.outbox)
        else {
            return false;
        };
        if let Some(ran) = ended {
            self.enter_epoch(Some(&ran));
        }
        self.repair.follow_losses(&self.log, &mut self.checkpoints, &mut self.services);
        if calls_for_check && !self.services.is_paused() {
            self.checks.join(
                &self.log,
                &mut self.checkpoints,
                &mut *self.model,
                &mut self.services,
            );
        }
        true
    }

    pub(crate) fn has_work(&self) -> bool {
        self.services.outbox.has_work()
    }

    /// The next message for execution.
    pub(crate) fn take_work(&mut self) -> Option<Work> {
        self.services.outbox.take_work()
    }

    /// Lets every workflow act, and returns the state of the cluster that they have acted on.
    pub(crate) fn poll(&mut self, alarm: &mut Alarm) -> ClusterHealth {
        // Whatever has asked for another turn so far gets it now.
        self.services.outbox.take_turn_request();
        self.follow_delivery();
        let mut health = self.quorum.observe(self.health(), self.log.quorums(), alarm.now());
        if self.services.is_paused() {
            // No request can be answered here, so its client should try elsewhere at once.
            health.patience = Duration::ZERO;
        }
        if self.disk_space.poll(&mut self.services) {
            self.heartbeats.send_now();
        }
        self.batcher.give_up(self.log.lanes(), &health, alarm, &mut self.services.outbox);
        self.reads.give_up(&health, alarm, &mut self.services.outbox);
        if self.identity.is_founded() {
            if self.log.quorums().is_voter() {
                self.replicate(&health, alarm);
                let (voters, leader) =
                    (&self.log.membership().voters, self.log.epoch.engine.leader());
                self.news.follow(health.has_quorum, leader.map(|it| &voters[it.index()].contact));
            }
            self.catch_up(&health, alarm);
        }
        self.beat(&health, alarm);
        self.model.review_slow_replies(alarm.now());
        self.identity.announce_meeting(self.log.epoch.number > 0, &mut self.services);
        self.services.full_disk.poll(alarm, &mut self.services.outbox);
        self.services.flush(alarm);
        if self.skips.halt().is_none() {
            self.checkpoint(alarm);
        }
        health
    }

    /// Sends the messages that may not wait. Returns whether this member needs another turn at once.
    pub(crate) fn end_turn(&mut self, health: &ClusterHealth, alarm: &mut Alarm) -> bool {
        let Services { outbox, peers, .. } = &mut self.services;
        outbox.send_due(peers.ids(), self.log.epoch.engine.leader(), health, alarm);
        outbox.take_turn_request() || self.early.is_due(self.log.epoch.number)
    }

    pub(crate) fn outputs(&mut self) -> impl Iterator<Item = Output> {
        self.services.outbox.outputs()
    }

    /// Brings all that depends on how far the log is delivered up to date.
    fn follow_delivery(&mut self) {
        let Self { log, services, model, .. } = self;
        self.contacts.refresh(log, &mut **model, services);
        self.quorum.has_booted |= self.batcher.has_run(log.lanes());
        if self.quorum.has_booted {
            self.skips.on_booted(log.delivered() + u64::from(log.delivery.is_amid_cut()));
        }
        log.settle_recoverable(&services.journal);
        let checkpointed = self.checkpoints.older_position().min(model.retained());
        log.trim(services.peers.recoverable_by_all().max(checkpointed));
        let round_time = self.quorum.round_time().unwrap_or_default();
        self.timekeeper.follow_log_time(log.delivery.log_time(), round_time, services.time);
    }

    /// The state of the cluster, in which a member that cannot serve has no quorum.
    fn health(&self) -> ClusterHealth {
        let Services { peers, journal, time, me, .. } = &self.services;
        let health =
            peers.health(time.now, journal.sync_time(time.now), self.timekeeper.read(*time));
        if self.log.quorums().is_voter() {
            return ClusterHealth {
                has_quorum: health.has_quorum && !self.timekeeper.is_guess(),
                ..health
            };
        }
        let is_removed = self.log.membership().removed.contains(me);
        let patience = if is_removed { Duration::ZERO } else { NO_QUORUM_TIMEOUT };
        ClusterHealth { has_quorum: false, patience, ..health }
    }

    /// Whether a quorum of voters is reachable. Learners can ask too, unlike [`ClusterHealth::has_quorum`].
    fn reaches_quorum(&self) -> bool {
        let health =
            self.services.peers.health(self.services.now(), Duration::ZERO, LogTime::default());
        health.has_quorum && !self.identity.is_isolated()
    }

    /// A voter's part of a turn: reads, batches, certificates and the engine.
    fn replicate(&mut self, health: &ClusterHealth, alarm: &mut Alarm) {
        if !self.log.membership().is_migrating() && !self.timekeeper.is_guess() {
            self.read(health, alarm);
            self.tick_at_deadline(health, alarm);
            let motion = self.disk_space.motion(&self.log, health, &self.services);
            self.propose(motion);
            let motion = self.repair.motion(&mut self.checkpoints, health.clock, &self.services);
            self.propose(motion);
        }
        let upgrade = self.reconfiguration.upgrade(&self.log, health, &*self.model, &self.services);
        self.propose(upgrade);
        let endorsement =
            self.model.endorsement(self.log.control_state(), self.log.quorums().me(), alarm.now());
        self.propose(endorsement);

        let Self { log, services, batcher, .. } = self;
        let (leader, archive) = (log.epoch.engine.leader(), &mut log.epoch.archive);
        batcher.seal(&mut archive.lanes, &mut *archive.certifier, health, alarm, services);
        archive.certifier.poll(&mut archive.lanes, batcher.lane(), leader, health, alarm, services);
        log.poll_engine(health, self.timekeeper.is_guess(), alarm, services);
        self.follow_engine();
    }

    fn read(&mut self, health: &ClusterHealth, alarm: &mut Alarm) {
        let Self { log, reads, services, .. } = self;
        reads.ask(|| log.epoch.engine.read_index(), health, alarm, &mut services.outbox);
        if log.execution.is_installing() {
            return;
        }
        let delivered = ReadPoint {
            position: log.delivered(),
            own_height: self.batcher.delivered(log.lanes()),
            log_time: log.delivery.log_time(),
        };
        let resolve = |read_index| log.epoch.engine.resolve(read_index);
        reads.release(resolve, delivered, health.clock, &mut services.outbox);
    }

    /// Appends an empty batch once a deadline has passed with nothing else to advance log time.
    fn tick_at_deadline(&mut self, health: &ClusterHealth, alarm: &mut Alarm) {
        let Some(deadline) = self.log.execution.next_deadline() else { return };
        if !health.has_quorum || self.batcher.is_busy(self.log.lanes()) {
            return;
        }
        let deadline = deadline.max(self.log.delivery.log_time());
        let turn = u32::from(self.log.quorums().me().0);
        // A stuck disk would spread the turns over its stall, and etcd's leases would count each gap.
        let round_time = health.round_time.min(health.round_trip + TICK_SYNC_MAX);
        let delay = TICK_STAGGER + (TICK_STAGGER + 2 * round_time) * turn;
        let wait =
            (deadline.since(health.clock) + delay).saturating_sub(health.clock.since(deadline));
        if alarm.is_due(alarm.now() + wait) {
            self.batcher.tick();
        }
    }

    fn catch_up(&mut self, health: &ClusterHealth, alarm: &mut Alarm) {
        let Self { log, services, checkpoints, model, .. } = self;
        CatchUp::fetch(log, health, alarm, services);
        if self.skips.halt().is_some() {
            // A snapshot could not be installed into the machine.
            self.transfers.abandon_download(&mut **model, services);
        } else {
            self.repair.poll(
                log,
                checkpoints,
                self.transfers.is_busy(log),
                health,
                alarm,
                services,
            );
        }
        if self.quorum.has_booted
            && health.has_quorum
            && services.readiness.is_caught_up()
            && !services.is_paused()
        {
            self.transfers.on_level(log, services);
        }
        let may_install = self.checks.follow_transfer(self.transfers.is_busy(log), services);
        let idle = (may_install && checkpoints.is_idle()).then_some(&mut *checkpoints);
        self.transfers.poll(log, idle, &mut **model, health, alarm, services);
        let decided_elsewhere = services.peers.furthest_decided(health.reachable);
        services.readiness.observe(
            alarm.now(),
            log.execution.applied(),
            decided_elsewhere,
            health.round_trip,
        );
        // A learner that hears too few voters cannot tell how far behind it is.
        if !self.log.quorums().is_voter() && !self.reaches_quorum() {
            self.services.readiness = Readiness::default();
        }
    }

    fn checkpoint(&mut self, alarm: &mut Alarm) {
        let Self { log, services, checkpoints, model, identity, timekeeper, .. } = self;
        self.checks.poll(log, checkpoints, &mut **model, services);
        if !self.transfers.is_busy(log) {
            self.shrinking.poll(checkpoints, services);
        }
        checkpoints.poll(log, &**model, alarm, services, |services| {
            identity.log(services);
            timekeeper.log_live_records(services);
            self.repair.log_live_records(services);
            self.checks.log_live_records(services);
            services.log_marks();
            for equivocation in services.penalties.equivocations().to_vec() {
                services.log(&Record::Equivocation(equivocation.into()));
            }
        });
        services.flush(alarm);
    }

    fn advance_identity(&mut self) {
        if !self.identity.advance(&mut self.services) {
            return;
        }
        let founders = &self.identity.record().founders;
        if self.identity.is_founded()
            && self.log.found(founders, &*self.model, &mut self.services.outbox)
        {
            self.enter_epoch(None);
            self.checkpoints.stagger(self.log.quorums());
        }
        self.send_heartbeats(self.services.peers.others());
    }

    /// Starts every workflow in the epoch that the log has moved on to. `ran` is how much of each lane
    /// the last epoch ran, if that is known.
    fn enter_epoch(&mut self, ran: Option<&Cut>) {
        let Self { log, services, identity, .. } = self;
        let membership = log.membership();
        let names = |members: &mut dyn Iterator<Item = &Contact>| {
            Vec::from_iter(members.map(|member| member.name.clone())).join(",")
        };
        tracing::info!(
            epoch = membership.epoch,
            engine = %membership.engine,
            version = %membership.version,
            voters = names(&mut membership.voters.iter().map(|voter| &voter.contact)),
            learners = names(&mut membership.learners.iter()),
            "entered an epoch"
        );
        if identity.record().is_disowned_by(membership) {
            identity.fence(FenceReason::Lost, services);
        }
        if let Err(fault) = log.check_version() {
            services.outbox.stop(fault);
        }
        log.epoch.engine.start(identity.incarnation());
        services.log(&Record::Epoch(log.epoch.number));
        self.batcher.move_to(own_lane(log, identity), ran, &mut services.outbox);
        self.reads.start_over(log.quorums());
        self.reconfiguration = Reconfiguration::default();
        self.contacts.update(log, &mut *self.model, services);
        self.timekeeper.steer(log.quorums(), services);
        services.outbox.epoch = log.epoch.number;
        self.heartbeats.send_now();
    }

    /// The time to have a quorum sync something and say so, as of the last poll. `None` if there was
    /// no quorum.
    pub(crate) fn round_time(&self) -> Option<Duration> {
        self.quorum.round_time()
    }

    /// Whether this member leads, and another could.
    pub(crate) fn has_lead_to_hand_over(&self) -> bool {
        let (quorums, now) = (self.log.quorums(), self.services.now());
        let has_heir = quorums.others().iter().any(|peer| self.services.peers.is_well(peer, now));
        self.log.epoch.engine.leader() == Some(quorums.me())
            && has_heir
            && self.round_time().is_some()
    }
}

/// The lane that this boot writes in the log's present epoch.
fn own_lane(log: &ReplicatedLog, identity: &Identity) -> OwnLane {
    let id = log.epoch.archive.certifier.own_lane(identity.incarnation());
    OwnLane {
        id,
        opened_at: log.lanes().held_height(id),
        is_migrating: log.membership().is_migrating(),
    }
}
