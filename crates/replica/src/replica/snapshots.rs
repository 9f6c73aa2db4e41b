//! Taking, serving and installing snapshots.

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Engine, MemberId, MemberSet};

use super::Replica;
use crate::journal::Record;
use crate::peers::Weather;
use crate::snapshot::{Download, DownloadStep, Offer, SnapshotId};
use crate::storage::{Done, LogTask, SnapshotTask};
use crate::wire::Message;
use crate::{LogJob, Output, SnapshotJob, StateMachine};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    fn start_job(&mut self, task: SnapshotTask<M>) {
        self.outputs.push(Output::Snapshot(SnapshotJob(task)));
    }

    pub(super) fn checkpoint(&mut self, alarm: &mut Alarm) {
        if let Some(frozen) = self.checkpoints.take_synced(&self.journal) {
            self.start_job(SnapshotTask::Save(frozen));
        }
        if !self.checkpoints.is_due(&self.journal) {
            return;
        }
        // Recovery starts at the live records, so nothing may come before them in their frame.
        if !self.journal.is_open_empty() {
            self.journal.flush_by(alarm.now());
            self.flush(alarm);
        }
        if self.journal.is_open_empty() {
            self.log_live_records();
            let machine = self.applier.machine.as_ref().expect("no snapshot is being installed");
            let manifest = self.applier.manifest(&self.lanes);
            self.checkpoints.begin(&self.journal, manifest, machine.snapshot());
            self.flush(alarm);
        }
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

    /// Answers members that asked for something trimmed.
    pub(super) fn offer_snapshot(&mut self, to: MemberSet) {
        let floor = self.history.floor();
        match self.checkpoints.newest().filter(|newest| newest.id.position >= floor) {
            Some(newest) => {
                let offer = Offer { snapshot: newest.id, size: newest.size, floor };
                self.post.send(to, Message::Offer(offer));
            }
            // History would not lead on from an older snapshot. They will ask again.
            None => self.checkpoints.request(),
        }
    }

    pub(super) fn on_fetch_chunk(&mut self, to: MemberId, snapshot: SnapshotId, offset: u64) {
        let Some(stored) = self.checkpoints.find(snapshot) else {
            self.post.send(to, Message::Gone(snapshot));
            return self.offer_snapshot(to.into());
        };
        if offset < stored.size && self.chunks_being_read.insert(to) {
            let len = (stored.size - offset).min(self.config.limits.chunk_bytes as u64) as usize;
            self.start_job(SnapshotTask::ReadChunk { to, snapshot, offset, len });
        }
    }

    pub(super) fn on_offer(&mut self, donor: MemberId, offer: Offer) {
        let needed = self.applier.position() < offer.floor && self.applier.machine.is_some();
        if needed && self.download.is_none() {
            self.download = Some(Download::new(donor, offer));
        }
    }

    pub(super) fn on_chunk(&mut self, from: MemberId, id: SnapshotId, offset: u64, bytes: Bytes) {
        if let Some(download) = &mut self.download
            && download.on_chunk(from, id, offset, bytes.len())
        {
            self.chunks_being_written += 1;
            self.start_job(SnapshotTask::WriteChunk { offset, bytes });
        }
    }

    pub(super) fn poll_download(&mut self, weather: &Weather, alarm: &mut Alarm) {
        let idle = self.chunks_being_written == 0;
        let Some(download) = self.download.as_mut().filter(|_| idle) else { return };
        match download.poll(self.applier.position(), weather, alarm) {
            DownloadStep::Ask(donor, request) => self.post.send(donor, request),
            DownloadStep::Install(donor, snapshot) if self.checkpoints.is_idle() => {
                self.download = None;
                let machine = self.applier.machine.take().expect("no other install is running");
                let id = self.checkpoints.begin_install(snapshot.position);
                self.start_job(SnapshotTask::Install { id, machine, source: (donor, snapshot) });
            }
            DownloadStep::Install(..) | DownloadStep::Wait => {}
            DownloadStep::Abandon => self.download = None,
        }
    }

    pub(super) fn on_snapshot_work(&mut self, done: Done<M>) {
        match done {
            Done::Nothing | Done::Synced => {}
            Done::Saved(saved) => {
                let (discarded, keep_from) = self.checkpoints.on_saved(saved);
                self.start_job(SnapshotTask::Discard(discarded));
                self.outputs.push(Output::Log(LogJob(LogTask::Trim(keep_from))));
            }
            Done::ChunkRead { to, snapshot, offset, bytes } => {
                self.chunks_being_read = self.chunks_being_read.without(to);
                self.post.send(to, Message::Chunk { snapshot, offset, bytes });
            }
            Done::ChunkWritten => self.chunks_being_written -= 1,
            Done::Installed(machine, stored, manifest) => {
                tracing::info!("installed a peer's snapshot of position {}", manifest.position);
                self.applier.machine = Some(*machine);
                let discarded = self.checkpoints.on_installed(stored);
                self.start_job(SnapshotTask::Discard(discarded));
                self.recoverable.raise_synced(manifest.position);
                self.applier.skip_to(
                    manifest,
                    &mut self.engine,
                    &mut self.history,
                    &mut self.lanes,
                );
            }
            Done::Refused(machine, (donor, snapshot)) => {
                self.applier.machine = Some(*machine);
                self.checkpoints.abandon_install();
                self.post.send(donor, Message::Refused(snapshot));
            }
        }
    }

    /// The file has rotted since it was saved, and a new one takes its place.
    pub(super) fn on_refused(&mut self, snapshot: SnapshotId) {
        if self.checkpoints.newest().is_some_and(|newest| newest.id == snapshot) {
            tracing::warn!("a peer found {} damaged", snapshot.name());
            self.checkpoints.request();
        }
    }
}
