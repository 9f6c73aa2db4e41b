//! Taking, serving and installing checkpoints.

use hedgerow_consensus::{Alarm, Engine, MemberSet, Position};

use super::Replica;
use crate::audit::Digested;
use crate::journal::Record;
use crate::peers::Weather;
use crate::snapshot::{
    ChunkId, ChunkRead, ChunkToRead, Download, DownloadStep, Kind, Manifest, Offer, SnapshotDone,
    SnapshotTask, UploadStep,
};
use crate::storage::{LogTask, ReadTask};
use crate::wire::{Message, Nonce, Transfer};
use crate::{LogJob, Output, PeerId, ReadJob, SnapshotJob, StateMachine};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    fn start_job(&mut self, task: SnapshotTask<M>) {
        self.outputs.push(Output::Snapshot(SnapshotJob(task)));
    }

    fn start_reading(&mut self, task: ReadTask) {
        self.outputs.push(Output::Read(ReadJob { task, bytes: self.config.limits.chunk_bytes }));
    }

    pub(super) fn checkpoint(&mut self, alarm: &mut Alarm) {
        if let Some(frozen) = self.checkpoints.take_synced(&self.journal) {
            self.start_job(SnapshotTask::Save(frozen));
        }
        let (unsaved, backlog) =
            (self.applier.unsaved_bytes(), || self.epoch.lanes.unapplied_bytes());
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
        self.freeze(kind);
        self.flush(alarm);
        // Applying may have been waiting for room.
        alarm.after(super::AT_ONCE);
    }

    fn freeze(&mut self, kind: Kind) {
        let manifest = self.applier.manifest(&self.epoch.lanes);
        self.checkpoints.begin(kind, &self.journal, &manifest, self.applier.machine_at_hand());
        self.applier.on_frozen();
    }

    /// A member that is busy sits the audit out, since waiting would stall all members at once.
    pub(super) fn join_audit(&mut self) {
        self.auditor.hold_back(self.time.now);
        if self.checkpoints.is_idle() && self.auditor.is_idle() {
            self.freeze(Kind::Relieving);
            self.checkpoints.stagger(self.epoch.seat);
            self.auditor.begin(self.applier.machine_at_hand().digest(), self.applier.commands());
        }
    }

    pub(super) fn on_digested(&mut self, digested: Digested) {
        match digested {
            Digested::Partly(digester) => self.start_reading(ReadTask::Audit(digester)),
            Digested::Wholly(finding) => self.auditor.on_finding(finding),
        }
    }

    fn log_live_records(&mut self) {
        self.log_charter();
        self.log(Record::Epoch(self.epoch.number));
        let unapplied = self.epoch.history.after(self.applier.position());
        let decisions = unapplied.map(|(at, decision)| Record::Decision(at, decision.clone()));
        for record in self.epoch.lanes.live_records().chain(decisions) {
            self.journal.append(self.time.now, &record);
        }
        for record in self.epoch.engine.live_records() {
            self.journal.append(self.time.now, &Record::Engine(record));
        }
    }

    /// A member that has applied less than this may need batches that are gone from here.
    pub(super) fn floor(&self) -> Position {
        self.epoch.history.floor().max(self.applier.restored_into())
    }

    /// Answers members that asked for something trimmed.
    pub(super) fn offer_snapshot(&mut self, to: MemberSet) {
        let (position, floor) = (self.checkpoints.position(), self.floor());
        if position >= floor {
            self.post.send(to, Message::Transfer(Transfer::Offer(Offer { position, floor })));
        } else {
            // History would not lead on from this checkpoint. They will ask again.
            self.checkpoints.request();
        }
    }

    pub(super) fn on_transfer(&mut self, from: PeerId, message: Transfer) {
        match message {
            _ if !self.charter.is_founded() => {}
            Transfer::Offer(offer) => self.on_offer(from, offer),
            Transfer::Fetch(id) => self.on_fetch_chunk(from, id),
            Transfer::Chunk(id, bytes) => {
                if self.download_of(id.transfer).is_some_and(|it| it.on_chunk(id.index)) {
                    self.start_job(SnapshotTask::WriteChunk(id, bytes));
                }
            }
            Transfer::Gone(transfer) => self.abandon_download(transfer),
        }
    }

    fn send_transfer(&mut self, to: PeerId, message: Transfer) {
        self.post.send(MemberSet::from_iter(self.peers.find(to)), Message::Transfer(message));
    }

    fn on_fetch_chunk(&mut self, to: PeerId, id: ChunkId) {
        match self.uploads.on_request(to, id, self.time.now) {
            UploadStep::Read(export) => {
                let latest = self.checkpoints.latest().clone();
                self.start_reading(ReadTask::Upload(ChunkToRead { to, id, export, latest }));
            }
            UploadStep::Resend(bytes) => self.send_transfer(to, Transfer::Chunk(id, bytes)),
            UploadStep::Refuse => self.send_transfer(to, Transfer::Gone(id.transfer)),
            UploadStep::Ignore => {}
        }
    }

    pub(super) fn on_chunk_read(&mut self, chunk: ChunkRead) {
        self.send_transfer(chunk.to, Transfer::Chunk(chunk.id, chunk.bytes.clone()));
        self.uploads.on_read(chunk);
    }

    fn on_offer(&mut self, donor: PeerId, offer: Offer) {
        let needed = self.applier.position() < offer.floor && self.applier.machine.is_some();
        if needed && self.download.is_none() && !self.full_disk.is_full() {
            self.last_transfer.round += 1;
            self.download = Some(Download::new(donor, self.last_transfer, offer));
        }
    }

    fn download_of(&mut self, transfer: Nonce) -> Option<&mut Download> {
        self.download.as_mut().filter(|download| download.transfer() == transfer)
    }

    /// A copy may hold the very space that the log or a checkpoint waits for.
    pub(super) fn on_no_room(&mut self, job: Option<Output<M>>) {
        self.abandon_download(self.last_transfer);
        self.full_disk.on_failure(job, self.time.now);
    }

    fn abandon_download(&mut self, transfer: Nonce) {
        if self.download.take_if(|download| download.transfer() == transfer).is_some() {
            self.start_job(SnapshotTask::EndImport);
        }
    }

    pub(super) fn poll_transfers(&mut self, weather: &Weather, alarm: &mut Alarm) {
        if let Some(expired) = self.uploads.expire(alarm.now()) {
            self.start_job(SnapshotTask::Release(Box::new(expired)));
        }
        let Some(download) = &mut self.download else { return };
        match download.poll(self.applier.position(), (&self.peers, weather), alarm) {
            DownloadStep::Ask(donor, id) => {
                self.post.send(donor, Message::Transfer(Transfer::Fetch(id)))
            }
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
                if let Some(digester) = self.auditor.on_saved(&saved, position) {
                    self.start_reading(ReadTask::Audit(digester.into()));
                }
                let served = self.checkpoints.take_served().into_iter();
                self.outputs.extend(served.map(|id| Output::Saved(id, saved.clone(), position)));
                let older = self.checkpoints.advance(saved, position);
                self.start_job(SnapshotTask::Release(Box::new((older, changes))));
            }
            SnapshotDone::ChunkWritten(transfer, whole_at) => {
                self.download_of(transfer).into_iter().for_each(|it| it.on_written(whole_at));
            }
            SnapshotDone::Refused(transfer) => self.abandon_download(transfer),
            SnapshotDone::Installed(machine, installed, manifest) => {
                tracing::info!(position = manifest.position, "installed a peer's checkpoint");
                self.applier.machine = Some(*machine);
                let older = self.checkpoints.advance(installed, manifest.position);
                self.start_job(SnapshotTask::Release(Box::new(older)));
                self.skip_to(&manifest);
            }
            SnapshotDone::NoRoomToSave(frozen) => {
                let job = Output::Snapshot(SnapshotJob(SnapshotTask::Save(frozen)));
                self.on_no_room(Some(job));
            }
            SnapshotDone::NoRoomToImport => self.on_no_room(None),
            SnapshotDone::NoRoomToInstall(machine) => {
                self.applier.machine = Some(*machine);
                self.checkpoints.cancel_install();
                self.on_no_room(None);
            }
        }
    }

    fn skip_to(&mut self, manifest: &Manifest) {
        self.recoverable.raise_synced(manifest.position);
        self.applier.skip_to(manifest);
        if manifest.roster.epoch > self.epoch.number {
            self.origin.abandon_all(&mut self.post);
            self.enter_epoch();
        }
        self.epoch.skip_to(manifest);
    }
}
