//! Consistency checks: members compare digests of their state.
//!
//! A command in the log names the moment. Each member that is not busy then saves a checkpoint,
//! reads all of it in the background, which also finds rot, and puts the digest in its heartbeats.
//! A member asks for a check soon after a restart or a repair, and then whenever its last has grown old.

mod provenance;
mod schedule;

use std::time::Duration;

use hedgerow_consensus::{Instant, LogPosition, QuorumConfig};
use hedgerow_store::Checkpoint;

pub(super) use self::provenance::ProvenanceLog;
use self::schedule::Schedule;
use super::checkpoints::Checkpoints;
use super::log::ReplicatedLog;
use super::peers::ClusterHealth;
use super::seams::FaultModel;
use super::services::Services;
use crate::protocol::{CheckReport, Control, StateDigest};
use crate::work::CheckPlan;

/// A majority has found another state than this member, at that position.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Diverged {
    /// A peer's state can take its place.
    Replaceable(LogPosition),
    /// The member must stop, and keep its data. Either it has just copied a peer's and differs again, so its machine is
    /// not deterministic. Or the majority may be one wrong state and its copies, so that this is the last right one.
    InDoubt(LogPosition),
}

/// This member's part in consistency checks.
pub(super) struct ConsistencyChecks {
    schedule: Schedule,
    report: CheckReport,
    /// Whether delivery waits, so that a check can begin where it is.
    is_waiting: bool,
    confirmed: Option<LogPosition>,
    /// The first check at which a peer has found otherwise, until a quorum shows who is right.
    disputed_since: Option<LogPosition>,
    /// Whether the last verdict was that this member's state differs.
    has_diverged: bool,
    /// A digest from before this position is of a state that a snapshot has replaced.
    installed_at: LogPosition,
    provenance: ProvenanceLog,
    /// How many commands this boot had delivered at the latest check.
    commands: u64,
    /// How many it had delivered at the confirmed check. `None` while what the disk held at the start is unchecked.
    confirmed_commands: Option<u64>,
}

impl ConsistencyChecks {
    pub(super) fn new(
        interval: Duration,
        is_restart: bool,
        provenance: ProvenanceLog,
        now: Instant,
    ) -> Self {
        Self {
            schedule: Schedule::new(interval, is_restart, now),
            report: CheckReport::default(),
            is_waiting: false,
            confirmed: None,
            disputed_since: None,
            has_diverged: false,
            installed_at: 0,
            provenance,
            commands: 0,
            confirmed_commands: (!is_restart).then_some(0),
        }
    }

    pub(super) fn report(&self) -> &CheckReport {
        &self.report
    }

    /// The last position at which a quorum had the state of this boot.
    pub(super) fn confirmed(&self) -> Option<LogPosition> {
        self.confirmed
    }

    /// Whether a peer has found otherwise, and no quorum shows who is right.
    pub(super) fn is_disputed(&self) -> bool {
        self.disputed_since.is_some()
    }

    pub(super) fn holds_delivery(&self) -> bool {
        self.is_waiting
    }

    /// Leaves the check that is under way, so that the peers' next one does not wait for it.
    pub(super) fn abandon(&mut self) {
        self.report.is_running = false;
        self.is_waiting = false;
    }

    /// Compares the results so far, once in each heartbeat interval. Returns the command by which this
    /// member calls for another check, if one is due.
    pub(super) fn review(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        model: &mut dyn FaultModel,
        health: &ClusterHealth,
        services: &mut Services,
    ) -> Result<Option<Control>, Diverged> {
        let (point, now) = (log.delivery_point(), services.now());
        let others = Vec::from_iter(
            point.quorums.others().iter().map(|peer| services.peers.check_report(peer)),
        );
        self.judge(point.quorums, &others, now)?;
        model.follow_checks(point, &self.report, health, services);

        let is_due_at_rest = model.is_check_due_at_rest(point, &self.report, health, services);
        if self.report.is_running {
            return Ok(None);
        }
        if is_due_at_rest && checkpoints.is_idle() && self.schedule.has_rested(now) {
            self.join(log, checkpoints, model, services);
            return Ok(None);
        }
        let motions = log.control_state().check_motions;
        let running =
            health.reachable.iter().filter(|&peer| services.peers.check_report(peer).is_running);
        let is_calm = health.has_quorum
            && services.readiness.is_caught_up()
            && !motions.contains(point.quorums.me())
            && running.count() <= point.quorums.max_byzantine();
        let has_changed = self.confirmed_commands != Some(log.delivery.commands());
        let is_asked = model.needs_check(point.epoch, now) || !motions.is_empty();
        let is_due = is_calm
            && ((checkpoints.is_idle() && has_changed && self.schedule.take_turn(now))
                || (is_asked && self.schedule.take_extra_turn(now)));
        Ok(is_due.then_some(Control::Check { asked_at: point.position }))
    }

    /// Begins a check of what has been delivered. A member that is busy sits it out, since waiting would
    /// stall all members at once, unless a peer may need its signature.
    pub(super) fn join(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        model: &mut dyn FaultModel,
        services: &mut Services,
    ) {
        let now = services.now();
        self.schedule.hold_back(now);
        self.is_waiting = false;
        if self.report.is_running {
            return;
        }
        if !checkpoints.is_idle() {
            self.is_waiting = model.joins_every_check() && !services.full_disk.is_full();
            return;
        }
        let plan = CheckPlan { epoch: log.epoch.number, scope: model.digest_scope() };
        checkpoints.begin_for_check(plan, log, model, services);
        model.on_check_begun(log.delivery_point(), now);
        self.schedule.on_begun(now);
        self.report.is_running = true;
        self.commands = log.delivery.commands();
    }

    /// Joins the check that delivery waits for, once the checkpoint before it is done.
    pub(super) fn poll(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        model: &mut dyn FaultModel,
        services: &mut Services,
    ) {
        if self.is_waiting && (checkpoints.is_idle() || services.full_disk.is_full()) {
            self.join(log, checkpoints, model, services);
            services.outbox.request_turn();
        }
    }

    /// The position that delivery waited at has been skipped, and the state that was digested is gone.
    pub(super) fn on_installed(&mut self, position: LogPosition) {
        self.is_waiting = false;
        self.installed_at = position;
        self.provenance.current.computed_since = position;
        self.provenance.current.is_copy = true;
    }

    /// Logs whether a peer's snapshot is on its way. Returns whether it may be installed, which it must not be before
    /// a restart would know of it.
    pub(super) fn follow_transfer(&mut self, is_copying: bool, services: &mut Services) -> bool {
        self.provenance.current.is_copying = is_copying;
        self.provenance.sync(services) && is_copying
    }

    pub(super) fn log_live_records(&self, services: &mut Services) {
        self.provenance.log_live_records(services);
    }

    /// What has taken the place of damage should be compared soon.
    pub(super) fn on_repaired(&mut self, now: Instant) {
        self.confirmed_commands = None;
        self.schedule.hasten(now);
    }

    pub(super) fn on_digested(
        &mut self,
        checkpoint: Checkpoint,
        digest: StateDigest,
        model: &mut dyn FaultModel,
        now: Instant,
    ) {
        let signature = model.on_digested(checkpoint, digest);
        self.report = CheckReport {
            latest: Some(digest),
            signature,
            is_running: false,
            is_copy: self.provenance.current.is_copy,
            computed_since: self.provenance.current.computed_since,
        };
        self.schedule.on_finished(now);
    }

    /// Holds this member's latest digest against those of the other voters.
    fn judge(
        &mut self,
        quorums: QuorumConfig,
        others: &[&CheckReport],
        now: Instant,
    ) -> Result<(), Diverged> {
        let Some(own) = self.report.latest.filter(|it| it.position >= self.installed_at) else {
            return Ok(());
        };
        let majority = quorums.size() / 2 + 1;
        let finders = |digest| others.iter().filter(move |other| other.latest == Some(digest));
        let digests = others.iter().filter_map(|other| other.latest);
        let mut rivals = digests.filter(|it| it.position == own.position && *it != own);
        if let Some(rival) = rivals.clone().find(|&rival| finders(rival).count() >= majority) {
            // One that has sat out a dispute may have copied the other side at any time since this member was last
            // confirmed, and then have been confirmed by that side.
            let was_disputed = self.disputed_since.is_some_and(|position| position < own.position);
            let agreed_until = self.provenance.current.agreed_until;
            let is_witness = |it: &&&CheckReport| {
                !it.is_copy && (!was_disputed || it.computed_since <= agreed_until)
            };
            let is_independent = finders(rival).filter(is_witness).count() >= majority;
            let is_first = !std::mem::replace(&mut self.has_diverged, true);
            return Err(match is_independent && is_first {
                true => Diverged::Replaceable(own.position),
                false => Diverged::InDoubt(own.position),
            });
        }
        let is_confirmed = finders(own).count() + usize::from(quorums.is_voter()) >= majority;
        self.has_diverged &= !is_confirmed;
        if is_confirmed {
            self.provenance.current.is_copy = false;
            self.provenance.current.agreed_until = own.position;
        }
        self.disputed_since =
            self.disputed_since.or(rivals.next().map(|it| it.position)).filter(|_| !is_confirmed);
        if is_confirmed
            && !self.report.is_running
            && self.confirmed.replace(own.position) != Some(own.position)
        {
            self.schedule.on_confirmed(quorums.me(), now);
            self.confirmed_commands = Some(self.commands);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Marks a digest as that of a copy.
    const COPY: u8 = 0x80;

    fn first_boot() -> ConsistencyChecks {
        let interval = Duration::from_secs(60);
        ConsistencyChecks::new(interval, false, ProvenanceLog::default(), Instant::default())
    }

    /// The verdict of the first of three, and whether it is confirmed and disputed, if the others have
    /// found those digests and it has found 0.
    fn judged(others: &[u8]) -> (Result<(), Diverged>, bool, bool) {
        let digest = |byte| StateDigest { epoch: 1, position: 7, bytes: 0, digest: [byte; 32] };
        let mut checks = first_boot();
        checks.report.latest = Some(digest(0));
        let report = |&byte: &u8| CheckReport {
            latest: Some(digest(byte & !COPY)),
            is_copy: byte & COPY != 0,
            ..CheckReport::default()
        };
        let others = Vec::from_iter(others.iter().map(report));
        let verdict =
            checks.judge(QuorumConfig::new(0, 3), &Vec::from_iter(&others), Instant::default());
        (verdict, checks.confirmed().is_some(), checks.is_disputed())
    }

    #[test]
    fn only_a_majority_confirms_a_state_or_finds_it_wrong() {
        assert_eq!(judged(&[]), (Ok(()), false, false));
        assert_eq!(judged(&[1, 0]), (Ok(()), true, false));
        assert_eq!(judged(&[1, 2]), (Ok(()), false, true));
        assert_eq!(judged(&[1, 1]).0, Err(Diverged::Replaceable(7)));
    }

    #[test]
    fn one_that_has_sat_out_a_dispute_settles_it_unless_it_may_have_copied_the_other_side() {
        let digest =
            |byte| Some(StateDigest { epoch: 1, position: 7, bytes: 0, digest: [byte; 32] });
        for (computed_since, verdict) in [(3, Diverged::Replaceable(7)), (4, Diverged::InDoubt(7))]
        {
            let mut checks = first_boot();
            (checks.report.latest, checks.disputed_since) = (digest(0), Some(5));
            checks.provenance.current.agreed_until = 3;
            let others = [0, computed_since].map(|computed_since| CheckReport {
                latest: digest(1),
                computed_since,
                ..CheckReport::default()
            });
            assert_eq!(
                checks.judge(QuorumConfig::new(0, 3), &others.each_ref(), Instant::default()),
                Err(verdict)
            );
        }
    }

    #[test]
    fn a_state_is_not_given_up_for_one_other_and_its_copy() {
        assert_eq!(judged(&[1, 1 | COPY]).0, Err(Diverged::InDoubt(7)));
    }
}
