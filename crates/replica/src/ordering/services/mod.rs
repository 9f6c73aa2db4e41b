//! What every workflow of ordering uses: the time, the journal, the peers and the outbox.

mod coalescer;
mod full_disk;
mod journal;
mod outbox;
mod penalties;
mod rollback;

use hedgerow_consensus::{
    Alarm, Evidence, Incarnation, Instant, LogPosition, MemberIndex, QuorumConfig, WriteId,
};

pub(crate) use self::full_disk::{FullDisk, Retry};
pub(crate) use self::journal::{Journal, Watermark};
pub(crate) use self::outbox::Outbox;
pub(crate) use self::penalties::{PeerLimits, Penalties};
pub(crate) use self::rollback::Marks;
use super::peers::{Peers, Readiness};
use crate::config::Limits;
use crate::interface::Time;
use crate::protocol::{Equivocation, MemberId, PeerStats, Record, StoreHealth};
use crate::storage::{LogTask, Task};

/// The surroundings of ordering's workflows. It has no workflow of its own.
pub(crate) struct Services {
    pub(crate) me: MemberId,
    /// The clocks, as of the input or the poll that is being handled.
    pub(crate) time: Time,
    pub(crate) limits: Limits,
    pub(crate) journal: Journal,
    pub(crate) full_disk: FullDisk,
    pub(crate) marks: Marks,
    pub(crate) peers: Peers,
    pub(crate) penalties: Penalties,
    pub(crate) readiness: Readiness,
    pub(crate) is_shutting_down: bool,
    /// Whether the disk has been full, so that writes go into the space that was set aside.
    pub(crate) is_on_reserve: bool,
    pub(crate) store_health: StoreHealth,
    pub(crate) outbox: Outbox,
}

/// The parts of the [`Services`] that recovery rebuilds from the log.
pub(crate) struct Recovered {
    pub(crate) journal: Journal,
    pub(crate) marks: Marks,
    pub(crate) penalties: Penalties,
    pub(crate) outbox: Outbox,
}

impl Services {
    pub(crate) fn new(
        me: MemberId,
        time: Time,
        limits: Limits,
        quorums: QuorumConfig,
        incarnation: Incarnation,
        Recovered { journal, marks, penalties, outbox }: Recovered,
    ) -> Self {
        Self {
            me,
            time,
            limits,
            journal,
            full_disk: FullDisk::default(),
            marks,
            peers: Peers::new(quorums, incarnation),
            penalties,
            readiness: Readiness::default(),
            is_shutting_down: false,
            is_on_reserve: false,
            store_health: StoreHealth::Sound,
            outbox,
        }
    }

    pub(crate) fn now(&self) -> Instant {
        self.time.now
    }

    /// Whether this member applies nothing until it has a peer's snapshot.
    pub(crate) fn is_paused(&self) -> bool {
        self.store_health == StoreHealth::Paused
    }

    /// Appends a record to the journal, and returns the write that it is part of.
    pub(crate) fn log(&mut self, record: &Record) -> WriteId {
        self.journal.append(self.time.now, record)
    }

    pub(crate) fn log_marks(&mut self) {
        let marks = self.marks.for_log();
        self.log(&Record::Marks(marks));
    }

    /// Has the open frame written, if that is due. The peers' marks ride along.
    pub(crate) fn flush(&mut self, alarm: &mut Alarm) {
        if self.journal.is_due(alarm) && self.marks.has_unlogged() {
            self.log_marks();
        }
        if let Some((write, frame)) = self.journal.flush(alarm) {
            self.outbox.start_job(Task::Log(LogTask::Append { write, frame }));
        }
    }

    /// Counts a message that no honest member sends, and keeps any proof of that.
    pub(crate) fn reject(&mut self, culprit: MemberId, evidence: Option<Box<Evidence>>) {
        self.penalties.count_dropped();
        if culprit != self.me {
            self.penalties.mute(culprit, self.time.now);
        }
        let Some(evidence) = evidence else { return };
        let equivocation = Equivocation { culprit, evidence: *evidence };
        if self.penalties.keep(&equivocation) {
            tracing::error!(member = culprit.0, "a member has signed two conflicting messages");
            self.log(&Record::Equivocation(equivocation.into()));
        }
    }

    /// As [`reject`](Self::reject), for a member that is known by its index.
    pub(crate) fn reject_peer(&mut self, culprit: MemberIndex, evidence: Option<Box<Evidence>>) {
        self.reject(self.peers.id(culprit), evidence);
    }

    /// What this member says of itself, knowing the decisions up to `decided`.
    pub(crate) fn own_stats(&self, decided: LogPosition) -> PeerStats {
        let now = self.time.now;
        let measured = self.peers.stats(now, self.journal.sync_time(now), decided);
        let is_disk_full = self.full_disk.is_full();
        PeerStats {
            is_unfit: measured.is_unfit
                || is_disk_full
                || self.is_shutting_down
                || self.is_paused(),
            is_on_reserve: self.is_on_reserve,
            store: self.store_health,
            is_disk_full,
            is_lagging: !self.readiness.is_caught_up(),
            ..measured
        }
    }
}

#[cfg(test)]
impl Services {
    /// The services of the first of three voters, in epoch 1, at time zero.
    pub(crate) fn for_test() -> Self {
        use crate::protocol::tests::{contact, time_at};
        use crate::protocol::{GroupId, Membership};

        let members = [0, 1, 2].map(contact);
        let membership = Membership::of_founders(&members, Default::default(), 0);
        let recovered = Recovered {
            journal: Journal::new(1, 0, usize::MAX),
            marks: Marks::default(),
            penalties: Penalties::new(PeerLimits::NONE),
            outbox: Outbox::new(GroupId::ROOT),
        };
        let (me, quorums) = (members[0].id, membership.quorums());
        let mut services = Self::new(me, time_at(0), Limits::default(), quorums, 1, recovered);
        let ids = members.map(|member| member.id).into();
        services.peers.renumber(quorums, &membership, ids, Instant::default());
        services.outbox.renumber(&[], quorums, 3);
        services.outbox.epoch = 1;
        services
    }

    /// Syncs all that has been logged.
    pub(crate) fn sync_for_test(&mut self) {
        self.journal.flush(&mut Alarm::new(Instant(u64::MAX))).expect("something waits for a sync");
        self.journal.on_synced(self.time.now);
    }
}
