//! Coming back after this member's data was erased, rolled back or damaged beyond reading.
//!
//! Such a member has forgotten promises, so it is fenced. It answers its peers' heartbeats only by asking them to take
//! it back with a new disk id. They end the epoch and make it a learner, which takes a quorum of those that have kept
//! their data. Its old promises bind nobody in a later epoch. Only then does it give up its files, and start anew.
//!
//! A member that was rolled back may have gone on in a fork, and hold the only copy of acknowledged writes. So the request
//! and its answer both show their sender's history, and whoever is ahead compares them.

use super::services::Outbox;
use crate::config::Config;
use crate::protocol::{Admission, DiskId, HistoryPoint, Message};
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

    pub(super) fn request(&self, history: HistoryPoint) -> Message {
        Message::Rejoin(self.disk, history)
    }

    /// Has the member start again, once the `admission` is on its disk.
    pub(super) fn on_readmitted(&mut self, admission: Admission, outbox: &mut Outbox) {
        if let Some(file) = self.file.take_if(|_| admission.disk == self.disk) {
            tracing::warn!(
                "the other members have taken this one back, and it starts anew as a learner"
            );
            outbox.start_job(Task::Log(LogTask::SaveAdmission(file, admission)));
        }
    }
}
