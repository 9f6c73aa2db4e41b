//! Whether this member may take part: its founding, and its fencing once its history is found not to
//! be the one that its peers know.

use std::cmp::Ordering;
use std::time::Duration;

use hedgerow_consensus::{Incarnation, Instant, LogPosition, MemberSet, WriteId};

use super::founding::{Founding, Meeting, learn_disk};
use super::seams::Authority;
use super::services::Services;
use crate::config::Config;
use crate::interface::{FoundersMet, Output};
use crate::protocol::{
    Admission, BootId, Credentials, DiskId, FenceReason, MemberId, Membership, Message,
    NodeIdentity, Record, Stage, SyncMark,
};
use crate::storage::{FenceFile, LogTask, Task};

const FORK_NOTICE_MIN: Duration = Duration::from_secs(2);
const FORK_NOTICE_MAX: Duration = Duration::from_secs(120);

/// A member that finds a fork tells its peers before it stops, for as long as any goes on unaware.
/// They all stop, so that no more is written to a history that may be given up.
struct ForkNotice {
    ends_at: Instant,
    ends_at_last: Instant,
}

/// This member's [`NodeIdentity`], and the workflows that change it.
pub(super) struct Identity {
    record: NodeIdentity,
    /// The write that holds the record's latest change.
    write: WriteId,
    founding: Founding,
    has_announced_meeting: bool,
    fork_notice: Option<ForkNotice>,
    is_salvaging: bool,
    may_rejoin: bool,
    fence_file: FenceFile,
}

/// The identity of a member whose disk is blank, or holds only a backup at `position`.
fn first_identity(
    config: &Config,
    trusted: Option<Membership>,
    position: LogPosition,
) -> NodeIdentity {
    let is_founder = !config.founders.is_empty();
    let founders = Membership {
        clients: trusted.map(|membership| membership.clients).unwrap_or_default(),
        version: config.supported,
        ..Membership::of_founders(&config.founders, config.engine, position)
    };
    NodeIdentity {
        cluster: config.cluster,
        member: config.me,
        admission: Admission { disk: config.entropy as DiskId, ..Admission::default() },
        incarnation: 0,
        stage: if is_founder { Stage::Meeting } else { Stage::Founded },
        founders: if is_founder { founders } else { Membership::default() },
        boots: Default::default(),
    }
}

/// Whether the member may give up its data, once it is found to be lost and its peers have taken it back.
pub(crate) fn may_rejoin(config: &Config, authority: &dyn Authority) -> bool {
    authority.readmits() && config.owns_directory && !config.is_salvaging
}

impl Identity {
    /// The identity of this boot, given the last one in the log, whose next frame is `first_frame`.
    /// `delivered` and `position` are what the checkpoint and the log have led to.
    pub(super) fn for_boot(
        logged: Option<NodeIdentity>,
        config: &Config,
        authority: &dyn Authority,
        delivered: &Membership,
        position: LogPosition,
        first_frame: u64,
        fence_file: FenceFile,
    ) -> Self {
        let mut record = logged
            .unwrap_or_else(|| first_identity(config, authority.trusted_membership(), position));
        learn_disk(&mut record.founders, record.member, record.admission.disk);
        record.incarnation += 1;
        record.boots.begin((config.entropy >> 96) as BootId, first_frame);
        // A checkpoint can hold state of a founded cluster before the log has caught up with that.
        if !delivered.is_blank() && record.fence_reason().is_none() {
            record.stage = Stage::Founded;
        }
        let identity = Self {
            record,
            write: WriteId::default(),
            founding: Founding::default(),
            has_announced_meeting: false,
            fork_notice: None,
            is_salvaging: config.is_salvaging,
            may_rejoin: may_rejoin(config, authority),
            fence_file,
        };
        identity.announce_rejoining();
        identity
    }

    pub(super) fn record(&self) -> &NodeIdentity {
        &self.record
    }

    pub(super) fn incarnation(&self) -> Incarnation {
        self.record.incarnation
    }

    pub(super) fn is_founded(&self) -> bool {
        self.record.is_founded()
    }

    /// Whether all the founders have met, and wait for permission.
    pub(super) fn awaits_founding(&self) -> bool {
        self.founding.awaits_permission(&self.record)
    }

    /// Whether this member listens to no other.
    pub(super) fn is_isolated(&self) -> bool {
        self.is_salvaging || self.record.fence_reason().is_some()
    }

    /// Whether this member has lost its data, and waits for its peers to take it back.
    pub(super) fn is_rejoining(&self) -> bool {
        self.may_rejoin && self.record.fence_reason() == Some(FenceReason::Lost)
    }

    pub(super) fn credentials(&self, membership: Option<Membership>) -> Credentials {
        Credentials { admission: self.record.admission, stage: self.record.stage, membership }
    }

    /// How far this member's log is synced.
    pub(super) fn sync_mark(&self, services: &Services) -> SyncMark {
        self.record.mark(services.journal.last_synced())
    }

    /// Whether a peer has seen this member's log at a `mark` that is not in its history.
    pub(super) fn has_forgotten(&self, mark: SyncMark, services: &Services) -> bool {
        match mark.admission.cmp(&self.record.admission.number) {
            Ordering::Less => false,
            Ordering::Equal => !self.record.boots.contains(mark, services.journal.last_synced()),
            Ordering::Greater => true,
        }
    }

    pub(super) fn log(&mut self, services: &mut Services) {
        self.write = services.log(&Record::Identity(self.record.clone()));
    }

    pub(super) fn permit_founding(&mut self) {
        self.founding.permit();
    }

    /// Takes the credentials of `peer`. `delivered` is the membership that this member has delivered.
    pub(super) fn meet(
        &mut self,
        peer: MemberId,
        credentials: &Credentials,
        delivered: &Membership,
        authority: &dyn Authority,
        services: &mut Services,
    ) -> Meeting {
        let meeting = self.founding.meet(&mut self.record, peer, credentials, delivered, authority);
        if meeting == Meeting::Learned {
            self.log(services);
        }
        meeting
    }

    /// Takes the next step, once the last is on disk: to the next stage of founding, or to a stop if
    /// this member is fenced. Returns whether its stage has changed.
    pub(super) fn advance(&mut self, services: &mut Services) -> bool {
        if !services.journal.is_synced(self.write) || self.is_salvaging || self.is_rejoining() {
            return false;
        }
        if let Some(reason) = self.record.fence_reason()
            && self.fork_notice.as_ref().is_none_or(|notice| services.now() >= notice.ends_at)
        {
            services.outbox.stop(reason.into());
        }
        let Some(stage) = self.founding.next_stage(&self.record) else { return false };
        self.record.stage = stage;
        self.log(services);
        true
    }

    /// Tells the host, once in each boot, that the founders have met. They have if this member
    /// `has_state`.
    pub(super) fn announce_meeting(&mut self, has_state: bool, services: &mut Services) {
        if !self.has_announced_meeting && (has_state || self.awaits_founding()) {
            self.has_announced_meeting = true;
            let met =
                FoundersMet { disk: self.record.admission.disk, is_founded: self.is_founded() };
            services.outbox.tell_host(Output::FoundersMet(met));
        }
    }

    /// Takes no more part. Once the disk has that it stops, unless it may rejoin.
    pub(super) fn fence(&mut self, reason: FenceReason, services: &mut Services) {
        // A member that waits to rejoin must still stop at a fork.
        let takes_precedence = self.is_rejoining() && matches!(reason, FenceReason::Forked(_));
        if self.record.fence_reason().is_some() && !takes_precedence {
            return;
        }
        if self.may_rejoin && reason != FenceReason::Lost {
            services
                .outbox
                .start_job(Task::Log(LogTask::SaveFence(self.fence_file.clone(), reason)));
        }
        self.record.stage = Stage::Fenced(reason);
        self.log(services);
        self.announce_rejoining();
        if let FenceReason::Forked(position) = reason {
            tracing::error!(position, "found a fork, and tells its peers before it stops");
            let now = services.now();
            self.fork_notice = Some(ForkNotice {
                ends_at: now + FORK_NOTICE_MIN,
                ends_at_last: now + FORK_NOTICE_MAX,
            });
            self.send_fork_notice(services.peers.others(), services);
        }
    }

    fn announce_rejoining(&self) {
        if self.is_rejoining() {
            tracing::error!(
                "this member's data was erased, rolled back or damaged, so it votes no more until a quorum of the \
                 others takes it back; if they have none for good, run `hedgerow rebuild`"
            );
        }
    }

    /// Sends what an isolated member sends in the place of heartbeats.
    pub(super) fn send_fork_notice(&self, to: MemberSet, services: &mut Services) {
        if let Some(FenceReason::Forked(position)) = self.record.fence_reason()
            && !self.is_salvaging
        {
            services.outbox.send(to, &Message::Forked(position));
        }
    }

    /// A peer has shown that it goes on unaware of the fork.
    pub(super) fn prolong_fork_notice(&mut self, now: Instant) {
        if let Some(notice) = &mut self.fork_notice {
            notice.ends_at = notice.ends_at_last.min(now + FORK_NOTICE_MIN);
        }
    }
}
