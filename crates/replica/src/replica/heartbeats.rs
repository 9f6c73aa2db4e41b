//! Sending and reading heartbeats.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Engine, MemberId, MemberSet};

use super::Replica;
use crate::charter::Meeting;
use crate::peers::Weather;
use crate::ranking::Survey;
use crate::rollback::SyncMark;
use crate::roster::EpochNumber;
use crate::trust::Charge;
use crate::wire::{Heartbeat, Message, Progress};
use crate::{PeerId, StateMachine};

/// A newcomer learns of decisions only from heartbeats, and writes may wait for it to make up its
/// lag once it votes.
const NEWCOMER_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);

impl<E: Engine, M: StateMachine> Replica<E, M> {
    pub(super) fn beat(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let newcomers = self.peers.newcomers_among(weather.reachable);
        if alarm.is_due(self.heartbeat_at) {
            self.heartbeat_at = alarm.after(self.peers.heartbeat_interval());
            self.peers.rank(alarm.now(), self.survey());
            self.audit(weather);
            self.steer_clock();
            self.watch_date();
            self.send_heartbeats(self.peers.others());
        } else if !newcomers.is_empty() && alarm.is_due(self.newcomer_heartbeat_at) {
            self.newcomer_heartbeat_at = alarm.after(NEWCOMER_HEARTBEAT_INTERVAL);
            self.send_heartbeats(newcomers);
        }
    }

    pub(super) fn survey(&self) -> Survey {
        let now = self.time.now;
        let survey =
            self.peers.survey(now, self.journal.sync_time(now), self.epoch.history.decided());
        let is_disk_full = self.full_disk.is_full();
        Survey {
            is_unfit: survey.is_unfit || is_disk_full || self.is_retiring,
            is_disk_full,
            is_lagging: !self.readiness.is_caught_up(),
            ..survey
        }
    }

    pub(super) fn progress(&self) -> Progress {
        Progress {
            decided: self.epoch.history.decided(),
            applied: self.applier.position(),
            recoverable: self.recoverable.synced(),
        }
    }

    pub(super) fn send_heartbeats(&mut self, to: MemberSet) {
        if self.is_isolated() {
            return self.send_fork_notice(to);
        }
        let (survey, wants_vote) = (self.survey(), self.wants_vote());
        for peer in to.iter() {
            let testimony = self.testimony_for(peer);
            let roster = Some(self.applier.roster()).filter(|it| !it.is_blank());
            let roster = roster.unwrap_or(self.charter.founders());
            let has_roster = self.peers.has_reached(peer, roster.epoch, self.time.now);
            let is_needed = !has_roster || !self.charter.is_founded();
            let heartbeat = Heartbeat {
                credentials: self.charter.credentials(is_needed.then(|| roster.clone())),
                pulse: self.peers.pulse_for(peer, self.time, self.clock.report(self.time)),
                survey: survey.clone(),
                progress: self.progress(),
                history: self.applier.history_point(),
                marks: self.marks.report_for(self.peers.id(peer)),
                lanes: self.epoch.lanes.reports(),
                audit: self.auditor.report().clone(),
                wants_vote,
                testimony,
            };
            self.post.send(peer, Message::Heartbeat(heartbeat.into()));
        }
    }

    pub(super) fn on_heartbeat(
        &mut self,
        sender: PeerId,
        mark: SyncMark,
        epoch: EpochNumber,
        heartbeat: &Heartbeat,
    ) {
        let Heartbeat { credentials, pulse, testimony, marks, history, .. } = heartbeat;
        testimony.iter().for_each(|it| self.follow_handovers(sender, &it.handovers));
        match self.charter.meet(sender, credentials, self.applier.roster()) {
            // Heartbeats to one that is unreachable carry the roster, which will tell it.
            Meeting::Stranger => return self.peers.lose(sender),
            Meeting::Disowned => return self.hear_charge(Charge::Lost, sender),
            _ if self.shows_our_future(epoch, heartbeat) => {
                return self.hear_charge(Charge::Lost, sender);
            }
            Meeting::Learned => self.log_charter(),
            Meeting::Known => {}
        }
        if self.finds_fork(sender, *history) {
            return;
        }
        marks.seen.into_iter().for_each(|mark| self.marks.confirm(sender, mark));
        // It may have just learned that the cluster is founded, with a batch right behind.
        self.advance_charter();
        if let Some(roster) = credentials.roster.as_ref().filter(|_| self.guard.is_none()) {
            self.hear_of(roster);
        }
        let Some(from) = self.peers.find(sender) else { return };
        // Only a voter has made promises that it could forget, and only its disk is known.
        if self.applier.roster().disk_of(sender) == Some(credentials.disk) {
            self.marks.observe_heartbeat(sender, mark, marks.confirmed);
        }
        if self.peers.observe(from, self.time, epoch, heartbeat) {
            self.on_standing(from, epoch, heartbeat);
            self.steer_clock();
            // The peer ignores this boot until it has the confirmation.
            let awaits_confirmation = marks.seen.is_some_and(|it| it.boot != self.sync_mark().boot);
            if (pulse.wants_echo || awaits_confirmation) && self.may_serve(sender) {
                self.send_heartbeats(from.into());
            }
        }
    }

    fn on_standing(&mut self, from: MemberId, epoch: EpochNumber, heartbeat: &Heartbeat) {
        let is_in_step = epoch == self.epoch.number;
        self.epoch.lanes.on_reports(from, if is_in_step { &heartbeat.lanes } else { &[] });
        if let Some(testimony) = heartbeat.testimony.as_ref().filter(|_| is_in_step) {
            self.on_testimony(from, testimony);
        }
        if is_in_step && heartbeat.wants_vote {
            self.promote(self.peers.id(from), heartbeat.credentials.disk);
        }
    }
}
