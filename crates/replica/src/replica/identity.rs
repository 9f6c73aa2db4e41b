//! Whether this member may take part: its founding, and checks that its history is the one that its
//! peers know.

use std::time::Duration;

use hedgerow_consensus::{Decision, Engine, Instant, MemberSet, Position};

use super::Replica;
use crate::charter::Bar;
use crate::fork::HistoryPoint;
use crate::journal::Record;
use crate::rollback::SyncMark;
use crate::roster::EpochNumber;
use crate::trust::Charge;
use crate::wire::{Heartbeat, Message, Stamp};
use crate::{PeerId, StateMachine};

const FORK_NOTICE_MIN: Duration = Duration::from_secs(2);
const FORK_NOTICE_MAX: Duration = Duration::from_secs(120);

/// A member that finds a fork tells its peers before it stops, for as long as any goes on unaware.
/// They all stop, so that no more is written to a history that may be given up.
pub(super) struct ForkNotice {
    ends_at: Instant,
    ends_at_last: Instant,
}

impl ForkNotice {
    fn begin(now: Instant) -> Self {
        Self { ends_at: now + FORK_NOTICE_MIN, ends_at_last: now + FORK_NOTICE_MAX }
    }

    pub(super) fn prolong(&mut self, now: Instant) {
        self.ends_at = self.ends_at_last.min(now + FORK_NOTICE_MIN);
    }
}

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// Whether all the founders have met. From then on this member must never be given
    /// [founders](crate::Config::founders) again, or they would start a second cluster if they all
    /// lost their disks. The driver sees to that, and then gives [`Input::Found`](crate::Input::Found).
    pub fn has_met_founders(&self) -> bool {
        self.charter.awaits_founding() || self.epoch.number > 0
    }

    /// Tells this member's data directory from any other that it is started with.
    pub fn disk_id(&self) -> u64 {
        self.charter.credentials(None).disk
    }

    /// How far this member's log is synced.
    pub fn sync_mark(&self) -> SyncMark {
        self.charter.boots().mark(self.journal.last_synced())
    }

    /// How far this member's log says that a peer's was synced, unless that is still being written.
    pub fn logged_mark_of(&self, peer: PeerId) -> Option<SyncMark> {
        self.marks.logged(peer).filter(|_| self.journal.is_synced(self.journal.last_write()))
    }

    /// Whether this member listens to no other.
    pub(super) fn is_isolated(&self) -> bool {
        self.config.is_salvaging || self.charter.bar().is_some()
    }

    pub(super) fn advance_charter(&mut self) {
        if !self.journal.is_synced(self.charter_write) || self.config.is_salvaging {
            return;
        }
        if let Some(bar) = self.charter.bar() {
            if self.fork_notice.as_ref().is_none_or(|notice| self.time.now >= notice.ends_at) {
                self.stop(bar.into());
            }
        } else if self.charter.advance() {
            self.log_charter();
            self.applier.found(&self.charter);
            if self.charter.is_founded() {
                self.enter_epoch();
                self.checkpoints.stagger(self.epoch.seat);
            }
            self.send_heartbeats(self.peers.others());
        }
    }

    /// Takes no more part, and stops once the disk has it.
    pub(super) fn bar(&mut self, bar: Bar) {
        if self.charter.bar().is_none() {
            self.charter.set_bar(bar);
            self.log_charter();
            if let Bar::Forked(position) = bar {
                tracing::error!(position, "found a fork, and tells its peers before it stops");
                self.fork_notice = Some(ForkNotice::begin(self.time.now));
                self.send_heartbeats(self.peers.others());
            }
        }
    }

    /// What an isolated member sends in the place of heartbeats.
    pub(super) fn send_fork_notice(&mut self, to: MemberSet) {
        if let Some(Bar::Forked(position)) =
            self.charter.bar().filter(|_| !self.config.is_salvaging)
        {
            self.post.send(to, Message::Forked(position));
        }
    }

    pub(super) fn log_charter(&mut self) {
        self.charter_write = self.log(Record::Charter(self.charter.clone()));
    }

    /// Whether a peer has heard things from this member that it has not said yet, as happens when
    /// an old copy of its data directory is put back. Stamps and lanes show that too, for a copy that
    /// was resumed with its memory, or one from before there were marks.
    pub(super) fn shows_our_future(&self, epoch: EpochNumber, heartbeat: &Heartbeat) -> bool {
        let own = self.origin.lane();
        let now = Stamp { incarnation: self.charter.incarnation(), sent: self.time.now };
        let (member, sealed) = match &heartbeat.credentials.roster {
            _ if epoch == self.epoch.number => (Some(own.member), Some(self.origin.sealed())),
            Some(later) if epoch > self.epoch.number => {
                (Some(later.seat_of(self.config.me).me()), None)
            }
            _ => (None, None),
        };
        // A liar can make a peer report a lane that has no batch.
        let reports = heartbeat.lanes.iter().filter(|it| it.held > 0 || self.guard.is_none());
        let mut ours = reports.filter(|report| Some(report.lane.member) == member);
        let is_forgotten = |mark| !self.charter.boots().contains(mark, self.journal.last_synced());
        heartbeat.marks.seen.is_some_and(is_forgotten)
            || heartbeat.pulse.echo.is_some_and(|(stamp, _)| stamp > now)
            || ours.any(|it| (it.lane.incarnation, Some(it.held)) > (own.incarnation, sealed))
    }

    /// Returns whether the peer's history is another than this member's, and if so stops both.
    pub(super) fn finds_fork(&mut self, peer: PeerId, point: HistoryPoint) -> bool {
        let is_fork = self.applier.contradicts(point);
        if is_fork {
            // Where members may lie, it needs the word of several, who each go on.
            let to = MemberSet::from_iter(self.peers.find(peer));
            self.post.send(to, Message::Forked(point.position));
            self.hear_charge(Charge::Forked(point.position), peer);
        }
        is_fork
    }

    /// Returns whether another decision is known at that position, and if so stops.
    pub(super) fn finds_rival(&mut self, position: Position, decision: &Decision) -> bool {
        let is_rival = self.epoch.history.get(position).is_some_and(|known| known != decision);
        if is_rival {
            self.bar(Bar::Forked(position));
        }
        is_rival
    }
}
