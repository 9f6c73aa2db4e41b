//! Freezing the machine's state, saving it, and digesting what was saved.

use std::io::{Cursor, Read};

use hedgerow_consensus::LogPosition;
use hedgerow_machine::StateMachine;
use hedgerow_store::{Changes, Checkpoint};

use crate::protocol::{EpochNumber, metadata_header};
use crate::storage::{CheckpointTask, Digester, Frozen, NonTableState, Task};
use crate::work::{CheckPlan, CheckpointPlan, DigestScope};

/// A digest that begins once its checkpoint is saved.
struct PlannedDigest {
    epoch: EpochNumber,
    non_table_state: NonTableState,
}

/// The checkpoint that the machine's tables rest on, and the next one on its way to the disk.
pub(super) struct MachineCheckpoints {
    latest: Checkpoint,
    /// A state that waits to be saved. While a worker saves it, that has it.
    frozen: Option<Frozen>,
    digest: Option<PlannedDigest>,
    digest_slice_bytes: usize,
    /// The jobs that the host has yet to be given.
    pub(super) tasks: Vec<Task>,
}

impl MachineCheckpoints {
    pub(super) fn new(latest: Checkpoint, digest_slice_bytes: usize) -> Self {
        Self { latest, frozen: None, digest: None, digest_slice_bytes, tasks: Vec::new() }
    }

    pub(super) fn freeze(&mut self, plan: CheckpointPlan, machine: &mut dyn StateMachine) {
        let header = Cursor::new(metadata_header(&plan.manifest));
        self.frozen = Some(Frozen {
            position: plan.manifest.position,
            replay_from: plan.replay_from,
            metadata: Box::new(header.chain(machine.snapshot())),
            changes: self.latest.freeze(machine.tables()),
        });
        self.digest = plan.check.map(|CheckPlan { epoch, scope }| {
            let non_table_state = match scope {
                DigestScope::MachineDigest => NonTableState::Digest(machine.digest()),
                DigestScope::WholeMetadata => NonTableState::WholeMetadata,
            };
            PlannedDigest { epoch, non_table_state }
        });
    }

    /// Returns false if no state is frozen.
    pub(super) fn save(&mut self) -> bool {
        let task = self.frozen.take().map(|frozen| Task::Checkpoint(CheckpointTask::Save(frozen)));
        task.map(|task| self.tasks.push(task)).is_some()
    }

    /// Forgets a state that is wrong.
    pub(super) fn unfreeze(&mut self) {
        self.frozen = None;
    }

    pub(super) fn on_no_room(&mut self, frozen: Frozen) {
        self.frozen = Some(frozen);
    }

    pub(super) fn on_saved(&mut self, saved: &Checkpoint, position: LogPosition, changes: Changes) {
        if let Some(PlannedDigest { epoch, non_table_state }) = self.digest.take() {
            let slice_bytes = self.digest_slice_bytes;
            let digester =
                Digester::new(saved.clone(), epoch, position, non_table_state, slice_bytes);
            self.tasks.push(Task::Digest(digester));
        }
        self.tasks.push(Task::Release(Box::new(changes)));
    }

    /// Takes `latest` as the checkpoint that the tables rest on.
    pub(super) fn advance(&mut self, latest: &Checkpoint) {
        let older = std::mem::replace(&mut self.latest, latest.clone());
        self.tasks.push(Task::Release(Box::new(older)));
    }
}
