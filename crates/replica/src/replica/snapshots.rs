//! Taking, serving and installing checkpoints.

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Engine, MemberSet, Position, WriteId};

use super::Replica;
use crate::journal::Record;
use crate::peers::Weather;
use crate::snapshot::{
    ChunkId, ChunkRead, ChunkToRead, Download, DownloadStep, Kind, Manifest, Offer, SnapshotDone,
    SnapshotTask, UploadStep,
};
use crate::storage::{LogTask, ReadTask};
use crate::underway::Part;
use crate::wire::{Message, Nonce, Transfer};
use crate::{Attestation, LogJob, Output, PeerId, ReadJob, SnapshotJob, StateMachine};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    pub(super) fn start_job(&mut self, task: SnapshotTask<M>) {
        self.outputs.push(Output::Snapshot(SnapshotJob(task)));
    }

    pub(super) fn start_reading(&mut self, task: ReadTask) {
        self.outputs.push(Output::Read(ReadJob { task, bytes: self.config.limits.chunk_bytes }));
    }

    pub(super) fn checkpoint(&mut self, alarm: &mut Alarm) {
        if self.is_audit_waiting && (self.checkpoints.is_idle() || self.full_disk.is_full()) {
            self.join_audit();
            alarm.after(super::AT_ONCE);
        }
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

    pub(super) fn freeze(&mut self, kind: Kind) {
        let manifest = self.applier.manifest(&self.epoch.lanes);
        // This member may be alone in holding the proof of what it has applied.
        let awaited =
            if self.guard.is_some() { self.journal.last_write() } else { WriteId::default() };
        if awaited == self.journal.open_id() {
            self.journal.flush_by(self.time.now);
        }
        self.checkpoints.begin(
            kind,
            (&self.journal, awaited),
            &manifest,
            self.applier.machine_at_hand(),
        );
        self.applier.on_frozen();
    }

    fn log_live_records(&mut self) {
        self.log_charter();
        self.log(Record::Epoch(self.epoch.number));
        let marks = self.marks.for_log();
        self.log(Record::Marks(marks));
        if let Some(anchor) = self.clock.logged_anchor() {
            self.log(Record::Clock(anchor));
        }
        let unapplied = self.epoch.history.after(self.applier.position());
        let decisions = unapplied.map(|(at, decision)| Record::Decision(at, decision.clone()));
        let anchors = self.anchors.all().map(|(epoch, at, it)| Record::Anchor(epoch, at, it));
        let exhibits = self.conduct.exhibits().iter().map(|it| Record::Exhibit(it.clone().into()));
        for record in
            self.epoch.lanes.live_records().chain(decisions).chain(anchors).chain(exhibits)
        {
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
        let mut offer = |offer| self.post.send(to, Message::Transfer(Transfer::Offer(offer)));
        if let Some(guard) = &mut self.guard {
            guard.exhibitor.on_wanted(self.time.now);
            if let Some((_, it)) = guard.exhibitor.exhibit(self.epoch.number) {
                offer(Offer { position: it.finding.position, floor, attestation: Some(it) });
            }
        } else if position >= floor {
            offer(Offer { position, floor, attestation: None });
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
            _ if self.download.as_ref().is_none_or(|download| download.donor() != from) => {}
            Transfer::Chunk(id, bytes) => {
                if let Some(download) = self.download_of(id.transfer)
                    && download.on_chunk(id.index, bytes.len())
                {
                    let expected = download.expected();
                    self.start_job(SnapshotTask::WriteChunk(id, bytes, expected));
                }
            }
            Transfer::Gone(transfer) => self.abandon_download(transfer),
        }
    }

    fn send_transfer(&mut self, to: PeerId, message: Transfer) {
        self.post.send(MemberSet::from_iter(self.peers.find(to)), Message::Transfer(message));
    }

    fn send_chunk(&mut self, to: PeerId, id: ChunkId, bytes: Bytes) {
        self.underway.on_sent(to, Part::of_chunk(id), bytes.len(), self.time.now);
        self.send_transfer(to, Transfer::Chunk(id, bytes));
    }

    fn on_fetch_chunk(&mut self, to: PeerId, id: ChunkId) {
        if !self.may_serve(to) {
            return;
        }
        self.conduct.on_served(to, self.config.limits.chunk_bytes);
        let (source, latest) = match &self.guard {
            Some(guard) => (guard.exhibitor.exhibit(self.epoch.number).map(|it| it.0), None),
            None => (Some(self.checkpoints.latest()), Some(self.checkpoints.latest().clone())),
        };
        match self.uploads.on_request(to, id, source, self.time.now) {
            UploadStep::Read(export) => {
                self.start_reading(ReadTask::Upload(ChunkToRead { to, id, export, latest }));
            }
            UploadStep::Resend(_) if self.underway.has(to, Part::of_chunk(id), self.time.now) => {}
            UploadStep::Resend(bytes) => self.send_chunk(to, id, bytes),
            UploadStep::Refuse => self.send_transfer(to, Transfer::Gone(id.transfer)),
            UploadStep::Ignore => {}
        }
    }

    pub(super) fn on_chunk_read(&mut self, chunk: ChunkRead) {
        self.send_chunk(chunk.to, chunk.id, chunk.bytes.clone());
        self.uploads.on_read(chunk);
    }

    fn on_offer(&mut self, donor: PeerId, offer: Offer) {
        let needed = self.applier.position() < offer.floor && self.applier.machine.is_some();
        let is_ahead = self.applier.position() < offer.position;
        if !(needed && is_ahead) || self.download.is_some() || self.full_disk.is_full() {
            return;
        }
        let mut terms = None;
        if let Some(guard) = &self.guard {
            let is_known = |it: &Attestation| guard.lineage.witnesses(it.finding.epoch).is_some();
            let Some(attestation) = offer.attestation.filter(is_known) else { return };
            let (finding, now) = (attestation.finding, self.time.now);
            if attestation.position_under(&guard.lineage) != Some(offer.position) {
                return self.reject(donor, None);
            }
            let Some(deadline) = guard.donors.deadline(donor, finding.bytes, now) else { return };
            terms = Some((finding, deadline));
        }
        self.last_transfer.round += 1;
        self.download = Some(Download::new(donor, self.last_transfer, offer.position, terms));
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
        if let Some(download) = self.download.take_if(|it| it.transfer() == transfer) {
            if let Some(guard) = &mut self.guard {
                guard.donors.on_tried(download.donor(), self.time.now);
            }
            self.start_job(SnapshotTask::EndImport);
        }
    }

    pub(super) fn poll_transfers(&mut self, weather: &Weather, alarm: &mut Alarm) {
        if let Some(expired) = self.uploads.expire(alarm.now()) {
            self.start_job(SnapshotTask::Release(Box::new(expired)));
        }
        if let Some(guard) =
            self.guard.as_mut().filter(|_| self.readiness.is_caught_up() && weather.has_quorum)
        {
            guard.donors = Default::default();
        }
        let Some(download) = &mut self.download else { return };
        match download.poll(self.applier.position(), (&self.peers, weather), alarm) {
            DownloadStep::Ask(donor, id) => {
                self.post.send(donor, Message::Transfer(Transfer::Fetch(id)))
            }
            DownloadStep::Install if self.checkpoints.is_idle() => {
                let donor = self.download.take().expect("it is whole").donor();
                self.guard.iter_mut().for_each(|guard| guard.donors.on_tried(donor, alarm.now()));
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
                    self.start_reading(ReadTask::Audit(digester));
                }
                let served = self.checkpoints.take_served().into_iter();
                self.outputs
                    .extend(served.map(|id| Output::Saved(id, saved.clone(), position, None)));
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
        if let Some(guard) = &mut self.guard {
            guard.exhibitor.forget();
        }
        self.is_audit_waiting = false;
        if manifest.agenda.roster.epoch > self.epoch.number {
            self.origin.abandon_all(&mut self.post);
            self.enter_epoch();
        }
        self.epoch.skip_to(manifest);
    }
}
