//! Sending and reading heartbeats, to which every workflow adds its part.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, MemberIndex, MemberSet};

use super::Orderer;
use crate::error::Forged;
use crate::ordering::consistency::Diverged;
use crate::ordering::founding::Meeting;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::seams::Accusation;
use crate::protocol::{
    EpochNumber, FenceReason, Heartbeat, LaneReport, MemberId, Message, Progress, Stamp, SyncMark,
};

/// A learner hears of decisions only from heartbeats, and writes may wait for it to make up its
/// lag once it votes.
const LEARNER_INTERVAL: Duration = Duration::from_millis(10);

/// When the next heartbeats go.
#[derive(Default)]
pub(super) struct HeartbeatTimers {
    to_all: Instant,
    to_learners: Instant,
}

impl HeartbeatTimers {
    pub(super) fn send_now(&mut self) {
        self.to_all = Instant::default();
    }
}

impl Orderer {
    /// Sends the heartbeats that are due, after the work that is done once in each interval.
    pub(super) fn beat(&mut self, health: &ClusterHealth, alarm: &mut Alarm) {
        let learners = self.services.peers.learners_among(health.reachable);
        if alarm.is_due(self.heartbeats.to_all) {
            self.offer_manifest(health);
            let Self { log, services, checkpoints, model, timekeeper, .. } = self;
            self.heartbeats.to_all = alarm.after(services.peers.heartbeat_interval());
            services.peers.rank(alarm.now(), &services.own_stats(log.decided()));
            self.repair.review(checkpoints, services);
            let review = match self.skips.halt().is_some() || services.is_paused() {
                true => Ok(None),
                false => self.checks.review(log, checkpoints, &mut **model, health, services),
            };
            timekeeper.steer(log.quorums(), services);
            let step = timekeeper.watch_date(log.quorums(), log.control_state(), services);
            match review {
                Ok(call_for_check) => self.propose(call_for_check),
                Err(Diverged::Replaceable(position)) => {
                    tracing::error!(position, "this member's state differs from that of a quorum");
                    self.checks.abandon();
                    self.repair.on_diverged(log.delivered(), checkpoints, services);
                }
                Err(Diverged::InDoubt(position)) => {
                    self.identity.fence(FenceReason::Diverged(position), services)
                }
            }
            self.propose(step);
            self.send_heartbeats(self.services.peers.others());
        } else if !learners.is_empty() && alarm.is_due(self.heartbeats.to_learners) {
            self.heartbeats.to_learners = alarm.after(LEARNER_INTERVAL);
            self.send_heartbeats(learners);
        }
    }

    pub(super) fn progress(&self) -> Progress {
        Progress {
            decided: self.log.decided(),
            applied: self.log.execution.applied(),
            recoverable: self.log.recoverable(),
        }
    }

    /// Whether this member is a learner that would not slow the voters.
    fn wants_vote(&self) -> bool {
        let services = &self.services;
        self.log.membership().is_learner(services.me)
            && services.readiness.is_close(services.now(), self.health().round_time)
            && services.own_stats(self.log.decided()).is_well()
    }

    pub(super) fn send_heartbeats(&mut self, to: MemberSet) {
        if self.identity.is_isolated() {
            return self.identity.send_fork_notice(to, &mut self.services);
        }
        for peer in to.iter() {
            let heartbeat = self.heartbeat_for(peer);
            self.services.outbox.send(peer, &Message::Heartbeat(heartbeat.into()));
        }
    }

    fn heartbeat_for(&mut self, peer: MemberIndex) -> Heartbeat {
        let (peers, time) = (&self.services.peers, self.services.time);
        let delivered = Some(self.log.membership()).filter(|membership| !membership.is_blank());
        let membership = delivered.unwrap_or(&self.identity.record().founders);
        let needs_membership =
            !peers.has_reached(peer, membership.epoch, time.now) || !self.identity.is_founded();
        let archive = &self.log.epoch.archive;
        Heartbeat {
            supported: self.log.config().supported,
            credentials: self.identity.credentials(needs_membership.then(|| membership.clone())),
            pulse: peers.pulse_for(peer, time, self.timekeeper.report(time)),
            stats: self.services.own_stats(self.log.decided()),
            progress: self.progress(),
            history: self.log.delivery.history_point(),
            marks: self.services.marks.report_for(peers.id(peer)),
            lanes: archive.lanes.reports(),
            check: self.checks.report().clone(),
            wants_vote: self.wants_vote(),
            skip: self.skips.latest(),
            lane_proofs: archive.certifier.proofs(&archive.lanes),
            membership_proofs: self.model.proofs_for(
                peer,
                self.log.control_state(),
                peers,
                time.now,
            ),
        }
    }

    pub(super) fn on_heartbeat(
        &mut self,
        sender: MemberId,
        mark: SyncMark,
        epoch: EpochNumber,
        heartbeat: &Heartbeat,
    ) {
        // Proofs count whoever passes them on.
        if let Err(Forged) = self.model.follow_proofs(&heartbeat.membership_proofs) {
            self.services.reject(sender, None);
        }
        self.contacts.hear(None, &self.log, &mut *self.model, &mut self.services);
        if !self.shares_history_with(sender, epoch, heartbeat) {
            return;
        }
        let Heartbeat { credentials, pulse, marks, .. } = heartbeat;
        if let Some(seen) = marks.seen {
            self.services.marks.confirm(sender, seen);
        }
        // This member may have just learned that the cluster is founded, with a batch right behind.
        self.advance_identity();
        let Self { log, services, model, .. } = self;
        self.contacts.hear(credentials.membership.as_ref(), log, &mut **model, services);
        let Some(from) = services.peers.find(sender) else { return };
        // Only a voter has made promises that it could forget, and only its disk is known.
        let (membership, disk) = (log.membership(), credentials.admission.disk);
        let is_readmitted_since = mark.admission > membership.admissions;
        if membership
            .voter(sender)
            .is_some_and(|voter| voter.disk == Some(disk) || is_readmitted_since)
        {
            services.marks.observe_heartbeat(sender, mark, marks.confirmed);
        }
        if !services.peers.observe(from, services.time, epoch, heartbeat) {
            return;
        }
        self.skips.on_heartbeat(sender, heartbeat.skip);
        let archive = &mut log.epoch.archive;
        archive.lanes.forget_holdings_of(from);
        if epoch == log.epoch.number {
            archive.certifier.on_heartbeat(&mut archive.lanes, from, heartbeat, services);
            if heartbeat.wants_vote {
                let motion = self.reconfiguration.promote(sender, disk, log, &**model, services);
                self.propose(motion);
            }
        }
        self.timekeeper.steer(self.log.quorums(), &mut self.services);
        // The peer ignores this boot until it has the confirmation.
        let own = self.identity.sync_mark(&self.services);
        let awaits_confirmation =
            marks.seen.is_some_and(|seen| seen.admission == own.admission && seen.boot != own.boot);
        let now = self.services.now();
        if (pulse.wants_echo || awaits_confirmation)
            && self.services.penalties.may_serve(sender, now)
        {
            self.send_heartbeats(from.into());
        }
    }

    /// Whether the sender and this member are who the other takes them for, and have one history. If
    /// not, it acts on that.
    fn shares_history_with(
        &mut self,
        sender: MemberId,
        epoch: EpochNumber,
        heartbeat: &Heartbeat,
    ) -> bool {
        let Self { log, services, model, identity, .. } = self;
        let meeting =
            identity.meet(sender, &heartbeat.credentials, log.membership(), &**model, services);
        if meeting == Meeting::Stranger {
            // Heartbeats to one that is unreachable carry the membership, which will tell it.
            services.peers.lose(sender);
        } else if self.has_forked_from(sender, heartbeat.history) {
            // This comes first, since a member that is only found to be lost goes on to give up its data.
        } else if meeting == Meeting::Disowned || self.shows_our_future(epoch, heartbeat) {
            self.on_accusation(Accusation::Lost, sender);
        } else {
            return true;
        }
        false
    }

    /// Whether a peer has heard things from this member that it has not said yet, as happens when
    /// an old copy of its data directory is put back. Stamps and lanes show that too, for a copy that
    /// was resumed with its memory, or one from before there were marks.
    fn shows_our_future(&self, epoch: EpochNumber, heartbeat: &Heartbeat) -> bool {
        let own = self.batcher.lane();
        // In an epoch that this member has not reached, it has sealed nothing.
        let own_place = match &heartbeat.credentials.membership {
            _ if epoch == self.log.epoch.number => Some((own.member, self.batcher.sealed())),
            Some(later) if epoch > self.log.epoch.number => {
                Some((later.quorums_for(self.services.me).me(), 0))
            }
            _ => None,
        };
        let is_unsealed = |report: &LaneReport| {
            own_place.is_some_and(|(member, sealed)| {
                report.lane.member == member
                    && (report.lane.incarnation, report.held) > (own.incarnation, sealed)
            })
        };
        let now = Stamp { incarnation: self.identity.incarnation(), sent: self.services.now() };
        heartbeat.marks.seen.is_some_and(|mark| self.identity.has_forgotten(mark, &self.services))
            || heartbeat.pulse.echo.is_some_and(|echo| echo.stamp > now)
            || heartbeat.lanes.iter().any(is_unsealed)
    }
}
