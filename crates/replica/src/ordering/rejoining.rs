//! Coming back after this member's data was erased, rolled back or damaged beyond reading.
//!
//! Such a member has forgotten promises, so it is fenced. It answers its peers' heartbeats only by asking them to take
//! it back with a new disk id. They end the epoch and make it a learner, which takes a quorum of those that have kept
//! their data. Its old promises bind nobody in a later epoch. Only then does it give up its files, and start anew.

use hedgerow_consensus::MemberSet;

use super::services::Services;
use crate::config::Config;
use crate::protocol::{Admission, DiskId, MemberId, Membership, Message};
use crate::storage::{AdmissionFile, LogTask, Task};

/// This boot's request to be taken back.
pub(super) struct Rejoining {
    /// Each boot asks with another disk id, so that no earlier admission can pass for the answer.
    disk: DiskId,
    /// It goes to the log's worker, once the member is admitted.
    file: Option<AdmissionFile>,
}

impl Rejoining {
    pub(super) fn new(config: &Config, file: AdmissionFile) -> Self {
        Self { disk: (config.entropy >> 32) as DiskId, file: Some(file) }
    }

    /// Takes the `membership` that `peer` has delivered.
    pub(super) fn hear(
        &mut self,
        peer: MemberId,
        membership: &Membership,
        services: &mut Services,
    ) {
        if membership.disk_of(services.me) != Some(self.disk) {
            if self.file.is_some() {
                let to = MemberSet::from_iter(services.peers.find(peer));
                services.outbox.send_in(membership.epoch, to, &Message::Rejoin(self.disk));
            }
        } else if let Some(file) = self.file.take() {
            tracing::warn!(
                "the other members have taken this one back, and it starts anew as a learner"
            );
            let admission = Admission {
                number: membership.admissions,
                disk: self.disk,
                since: membership.since,
            };
            services.outbox.start_job(Task::Log(LogTask::SaveAdmission(file, admission)));
        }
    }
}
