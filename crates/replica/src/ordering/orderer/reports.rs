//! Passing execution's reports and the workers' results to the workflows.

use bytes::Bytes;
use hedgerow_store::ShrinkProgress;

use super::Orderer;
use crate::error::Fault;
use crate::ordering::services::Retry;
use crate::protocol::SlowKey;
use crate::storage::{LogDone, RewriteOutcome, TransferDone, UpkeepDone};
use crate::work::Report;

impl Orderer {
    pub(crate) fn stop(&mut self, fault: Fault) {
        self.services.outbox.stop(fault);
    }

    pub(crate) fn on_log_done(&mut self, done: LogDone) {
        let services = &mut self.services;
        match done {
            LogDone::Synced => {
                services.journal.on_synced(services.time.now);
                services.outbox.mark = self.identity.sync_mark(services);
                self.log.on_synced(services);
                self.follow_engine();
            }
            LogDone::SkipsSaved(record) => {
                self.skips.on_saved(record, &mut services.outbox);
                self.heartbeats.send_now();
            }
            LogDone::Damaged => {
                // All that it holds is still in memory, and a checkpoint logs or saves that again.
                tracing::warn!("the log is damaged, and is written anew");
                self.checkpoints.request_for_repair();
            }
            LogDone::SavedForRestart => services.outbox.stop(Fault::MustRestart),
            LogDone::NoRoom(task) => {
                self.transfers.on_no_room(Some(Retry::Append(task)), &mut *self.model, services);
            }
        }
    }

    pub(crate) fn on_transfer_done(&mut self, done: TransferDone) {
        self.transfers.on_done(done, &mut self.checkpoints, &mut *self.model, &mut self.services);
    }

    pub(crate) fn on_upkeep_done(&mut self, done: UpkeepDone) {
        let services = &mut self.services;
        match done {
            UpkeepDone::Scrubbed { rest, is_metadata_damaged } => {
                self.repair.on_scrubbed(rest, services);
                if is_metadata_damaged {
                    tracing::warn!("the checkpoint's metadata is damaged, and is written anew");
                    self.checkpoints.request_for_repair();
                }
            }
            UpkeepDone::ExcerptsRead(to, excerpts) => self.repair.answer(to, excerpts, services),
            UpkeepDone::Refilled { disk_bytes } => {
                self.disk_space.on_refilled(disk_bytes, services.now())
            }
        }
    }

    pub(crate) fn on_receipt_built(&mut self, key: SlowKey, message: Option<Bytes>) {
        self.model.on_receipt_built(key, message, &mut self.services);
    }

    pub(crate) fn on_report(&mut self, report: Report) {
        let Self { log, services, checkpoints, transfers, model, .. } = self;
        let model = &mut **model;
        match report {
            Report::Applied(machine) => {
                log.execution.on_applied(machine);
                // Delivery may have waited for room, and the machine may have a new deadline.
                services.outbox.request_turn();
            }
            Report::EnvironmentSet(machine) => {
                log.execution.on_environment_set(machine);
                services.outbox.request_turn();
            }
            Report::BundleDone(outcome) => model.on_bundle_done(*outcome, services),
            Report::Read(rest) => {
                if self.reads.on_executed(rest, || self.batcher.tick()) {
                    services.outbox.request_turn();
                }
            }
            Report::Frozen => {
                log.execution.on_frozen();
                services.outbox.request_turn();
            }
            Report::Saved(checkpoint) => {
                checkpoints.on_saved(checkpoint, services);
                self.repair.on_checkpoint(checkpoints, services);
                self.shrinking.on_changed(services.now());
            }
            Report::NotSaved => checkpoints.on_not_saved(),
            Report::Rewritten(checkpoint, outcome) => {
                checkpoints.on_rewritten(checkpoint, services);
                match outcome {
                    RewriteOutcome::Patched => {
                        self.repair.on_patched(checkpoints, services);
                        self.checks.on_repaired(services.now());
                    }
                    RewriteOutcome::Shrunk(progress) => {
                        self.shrinking.on_step(progress, checkpoints, services)
                    }
                    RewriteOutcome::Failed => {
                        self.shrinking.fail_requests(services);
                        self.shrinking.on_step(ShrinkProgress::Waiting, checkpoints, services)
                    }
                }
            }
            Report::NoRoomToSave => {
                transfers.on_no_room(Some(Retry::SaveCheckpoint), model, services)
            }
            Report::Digested { checkpoint, digest } => {
                self.checks.on_digested(checkpoint, digest, model, services.now());
                // Peers may wait for the signature.
                if self.checks.report().signature.is_some() {
                    self.heartbeats.send_now();
                }
            }
            Report::NotDigested => self.checks.abandon(),
            Report::Installed { checkpoint, manifest, state } => {
                tracing::info!(position = manifest.position, "installed a peer's checkpoint");
                checkpoints.on_installed(checkpoint, manifest.point(), services);
                if self.repair.on_installed(checkpoints, services) {
                    self.checks.on_repaired(services.now());
                }
                self.shrinking.on_changed(services.now());
                self.reads.on_installed();
                model.on_installed();
                self.checks.on_installed(manifest.position);
                if log.skip_to(&manifest, state, model, &mut services.outbox) {
                    self.enter_epoch(None);
                }
            }
            Report::Halted(halt) => {
                checkpoints.fail_requests(services);
                self.shrinking.fail_requests(services);
                self.checks.abandon();
                self.skips.on_halted(halt);
            }
            Report::Paused => {
                self.checks.abandon();
                self.repair.pause(checkpoints, services);
                self.heartbeats.send_now();
            }
            Report::Stuck(point) => self.repair.on_stuck(point),
        }
    }
}
