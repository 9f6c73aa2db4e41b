//! Taking, serving and installing checkpoints.

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Engine, MemberId, MemberSet, Position};

use super::Replica;
use crate::journal::Record;
use crate::peers::Weather;
use crate::snapshot::{
    ChunkId, ChunkRead, Download, DownloadStep, Kind, Offer, SnapshotDone, SnapshotTask, UploadStep,
};
use crate::storage::LogTask;
use crate::wire::{Message, Nonce};
use crate::{LogJob, Output, SnapshotJob, StateMachine, UploadJob};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    fn start_job(&mut self, task: SnapshotTask<M>) {
        self.outputs.push(Output::Snapshot(SnapshotJob(task)));
    }

    pub(super) fn checkpoint(&mut self, alarm: &mut Alarm) {
        if let Some(frozen) = self.checkpoints.take_synced(&self.journal) {
            self.start_job(SnapshotTask::Save(frozen));
        }
        let (unsaved, backlog) = (self.applier.unsaved_bytes(), || self.lanes.unapplied_bytes());
        let Some(kind) = self.checkpoints.due(&self.journal, unsaved, backlog) else { return };
        if kind == Kind::Trimming {
            // Recovery starts at the live records, so nothing may come before them in their frame.
            if !self.journal.is_open_empty() {
                self.journal.flush_by(alarm.now());
                self.flush(alarm);
            }
            if !self.journal.is_open_empty() {
                return;
            }
            self.log_live_records();
        }
        let manifest = self.applier.manifest(&self.lanes);
        self.checkpoints.begin(kind, &self.journal, &manifest, self.applier.machine_at_hand());
        self.applier.on_frozen();
        self.flush(alarm);
        // Applying may have been waiting for room.
        alarm.after(super::AT_ONCE);
    }

    fn log_live_records(&mut self) {
        self.log_charter();
        let unapplied = self.history.after(self.applier.position());
        let decisions = unapplied.map(|(at, decision)| Record::Decision(at, decision.clone()));
        for record in self.lanes.live_records().chain(decisions) {
            self.journal.append(self.time.now, &record);
        }
        for record in self.engine.live_records() {
            self.journal.append(self.time.now, &Record::Engine(record));
        }
    }

    /// A member that has applied less than this may need batches that are gone from here.
    pub(super) fn floor(&self) -> Position {
        self.history.floor().max(self.applier.restored_into())
    }

    /// Answers members that asked for something trimmed.
    pub(super) fn offer_snapshot(&mut self, to: MemberSet) {
        let (position, floor) = (self.checkpoints.position(), self.floor());
        if position >= floor {
            self.post.send(to, Message::Offer(Offer { position, floor }));
        } else {
            // History would not lead on from this checkpoint. They will ask again.
            self.checkpoints.request();
        }
    }

    pub(super) fn on_fetch_chunk(&mut self, to: MemberId, transfer: Nonce, index: u64) {
        let id = ChunkId { transfer, index };
        match self.uploads.on_request(to, id, self.time.now) {
            UploadStep::Read(export) => {
                let latest = self.checkpoints.latest().clone();
                let bytes_max = self.config.limits.chunk_bytes;
                self.outputs.push(Output::Upload(UploadJob { to, id, export, latest, bytes_max }));
            }
            UploadStep::Resend(bytes) => {
                self.post.send(to, Message::Chunk { transfer, index, bytes });
            }
            UploadStep::Refuse => self.post.send(to, Message::Gone(transfer)),
            UploadStep::Ignore => {}
        }
    }

    pub(super) fn on_chunk_read(&mut self, chunk: ChunkRead) {
        let ChunkId { transfer, index } = chunk.id;
        self.post.send(chunk.to, Message::Chunk { transfer, index, bytes: chunk.bytes.clone() });
        self.uploads.on_read(chunk);
    }

    pub(super) fn on_offer(&mut self, donor: MemberId, offer: Offer) {
        let needed = self.applier.position() < offer.floor && self.applier.machine.is_some();
        if needed && self.download.is_none() {
            self.last_transfer.round += 1;
            self.download = Some(Download::new(donor, self.last_transfer, offer));
        }
    }

    fn download_of(&mut self, transfer: Nonce) -> Option<&mut Download> {
        self.download.as_mut().filter(|download| download.transfer() == transfer)
    }

    pub(super) fn on_chunk(&mut self, transfer: Nonce, index: u64, bytes: Bytes) {
        if self.download_of(transfer).is_some_and(|download| download.on_chunk(index)) {
            self.start_job(SnapshotTask::WriteChunk { transfer, index, bytes });
        }
    }

    pub(super) fn abandon_download(&mut self, transfer: Nonce) {
        if self.download.take_if(|download| download.transfer() == transfer).is_some() {
            self.start_job(SnapshotTask::EndImport);
        }
    }

    pub(super) fn poll_transfers(&mut self, weather: &Weather, alarm: &mut Alarm) {
        if let Some(expired) = self.uploads.expire(alarm.now()) {
            self.start_job(SnapshotTask::Release(Box::new(expired)));
        }
        let Some(download) = &mut self.download else { return };
        match download.poll(self.applier.position(), weather, alarm) {
            DownloadStep::Ask(donor, request) => self.post.send(donor, request),
            DownloadStep::Install if self.checkpoints.is_idle() => {
                self.download = None;
                let machine = self.applier.machine.take().expect("no other install is running");
                self.checkpoints.begin_install();
                self.start_job(SnapshotTask::Install(machine));
            }
            DownloadStep::Install | DownloadStep::Wait => {}
            DownloadStep::Abandon => self.abandon_download(self.last_transfer),
        }
    }

    pub(super) fn on_snapshot_work(&mut self, done: SnapshotDone<M>) {
        match done {
            SnapshotDone::Saved(saved, position, changes) => {
                saved.rebase(self.applier.machine_at_hand().tables());
                self.outputs.push(Output::Log(LogJob(LogTask::Trim(saved.replay_from()))));
                let older = self.checkpoints.advance(saved, position);
                self.start_job(SnapshotTask::Release(Box::new((older, changes))));
            }
            SnapshotDone::ChunkWritten(transfer, whole_at) => {
                self.download_of(transfer).into_iter().for_each(|it| it.on_written(whole_at));
            }
            SnapshotDone::Refused(transfer) => self.abandon_download(transfer),
            SnapshotDone::Installed(machine, installed, manifest) => {
                tracing::info!("installed a peer's checkpoint of position {}", manifest.position);
                self.applier.machine = Some(*machine);
                let older = self.checkpoints.advance(installed, manifest.position);
                self.start_job(SnapshotTask::Release(Box::new(older)));
                self.recoverable.raise_synced(manifest.position);
                let Self { engine, history, lanes, .. } = self;
                self.applier.skip_to(manifest, engine, history, lanes);
            }
        }
    }
}
