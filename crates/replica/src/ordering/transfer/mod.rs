//! Snapshot transfer, for a member that has fallen behind what its peers have trimmed, or whose state is wrong.
//!
//! A peer answers its fetch with an offer. The member then asks for one chunk after another, which hold what differs
//! from its own store. It writes them into a draft there, and has execution install the whole. A download that is
//! interrupted leaves the draft, so the next has less to fetch.

mod download;
mod upload;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Incarnation, LogPosition, MemberSet};

use self::download::{Download, DownloadStep};
use self::upload::{UploadStep, Uploads};
use super::checkpoints::Checkpoints;
use super::in_flight::{InFlightAnswers, Part};
use super::log::ReplicatedLog;
use super::peers::ClusterHealth;
use super::seams::{Offering, SnapshotSource, SnapshotTrust};
use super::services::{Retry, Services};
use crate::error::Forged;
use crate::protocol::{ChunkId, MemberId, Message, Nonce, Offer, StoreHealth, Transfer};
use crate::storage::{ChunkToRead, ImportTask, Task, TransferDone};
use crate::work::Work;

/// The snapshots that this member is sending, and the one that it is receiving.
pub(super) struct Transfers {
    download: Option<Download>,
    /// The name of the latest download.
    latest: Nonce,
    /// If the store may hold a draft, it is of no more use once this position is delivered.
    draft_for: Option<LogPosition>,
    /// A snapshot from before this position is of an epoch that may know this member by a disk that it has lost.
    admitted_at: LogPosition,
    uploads: Uploads,
    in_flight: InFlightAnswers,
}

impl Transfers {
    pub(super) fn new(incarnation: Incarnation, admitted_at: LogPosition) -> Self {
        Self {
            download: None,
            latest: Nonce { incarnation, round: 0 },
            draft_for: Some(0),
            admitted_at,
            uploads: Uploads::default(),
            in_flight: InFlightAnswers::default(),
        }
    }

    /// Whether a snapshot is on its way into the state machine.
    pub(super) fn is_busy(&self, log: &ReplicatedLog) -> bool {
        self.download.is_some() || log.execution.is_installing()
    }

    /// Answers members that need a snapshot at `wanted` or later.
    pub(super) fn offer(
        to: MemberSet,
        wanted: LogPosition,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        trust: &mut dyn SnapshotTrust,
        services: &mut Services,
    ) {
        if services.store_health != StoreHealth::Sound || log.delivered() < wanted {
            return;
        }
        let floor = log.epoch.archive.floor().max(wanted);
        match trust.offer(checkpoints.point().position, floor, log.epoch.number, services.now()) {
            Offering::Offer(offer) => {
                services.outbox.send(to, &Message::Transfer(Transfer::Offer(offer)))
            }
            Offering::NeedsCheckpoint => checkpoints.request(),
            Offering::NeedsCheck => {}
        }
    }

    pub(super) fn on_new_link(&mut self, peer: MemberId) {
        self.in_flight.on_new_link(peer);
    }

    pub(super) fn handle(
        &mut self,
        from: MemberId,
        message: Transfer,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        trust: &mut dyn SnapshotTrust,
        services: &mut Services,
    ) {
        match message {
            Transfer::Offer(offer) => self.on_offer(from, &offer, log, trust, services),
            Transfer::Want(wanted) => {
                let to = MemberSet::from_iter(services.peers.find(from));
                Self::offer(to, wanted, log, checkpoints, trust, services);
            }
            // The state may have been found wrong since the offer.
            Transfer::Fetch(id, _) if services.is_paused() => {
                send(from, Transfer::Gone(id.transfer), services)
            }
            Transfer::Fetch(id, answer) => {
                let source = trust.source(checkpoints.latest(), log.epoch.number);
                self.on_fetch(from, id, answer, source, services);
            }
            _ if self.download.as_ref().is_none_or(|download| download.sender != from) => {}
            Transfer::Chunk(id, bytes) => {
                if let Some(download) = self.download_of(id.transfer)
                    && download.on_chunk(id.index, bytes.len())
                {
                    let (expected, supported) = (download.terms.expected, log.config().supported);
                    let task = ImportTask::WriteChunk { id, bytes, expected, supported };
                    services.outbox.start_job(Task::Import(task));
                }
            }
            Transfer::Gone(transfer) => self.abandon(transfer, trust, services),
        }
    }

    pub(super) fn on_done(
        &mut self,
        done: TransferDone,
        checkpoints: &mut Checkpoints,
        trust: &mut dyn SnapshotTrust,
        services: &mut Services,
    ) {
        match done {
            TransferDone::ChunkRead(chunk) => {
                self.send_chunk(chunk.to, chunk.id, chunk.bytes.clone(), services);
                self.uploads.on_read(chunk);
            }
            TransferDone::ChunkNotRead { to, transfer } => {
                self.uploads.on_not_read(to, transfer);
                send(to, Transfer::Gone(transfer), services);
                // If the damage is in the metadata, the next checkpoint replaces that.
                checkpoints.request_for_repair();
            }
            TransferDone::ChunkWritten(transfer, arrived) => {
                if let Some(download) = self.download_of(transfer) {
                    download.on_written(arrived);
                }
            }
            TransferDone::Refused(transfer) => self.abandon(transfer, trust, services),
            TransferDone::NoRoom => self.on_no_room(None, trust, services),
        }
    }

    /// Some write has found the disk full. A download may hold the very space that it waits for.
    pub(super) fn on_no_room(
        &mut self,
        retry: Option<Retry>,
        trust: &mut dyn SnapshotTrust,
        services: &mut Services,
    ) {
        self.abandon_download(trust, services);
        self.discard_draft(services);
        services.full_disk.on_failure(retry, services.time.now);
    }

    fn discard_draft(&mut self, services: &mut Services) {
        if self.draft_for.take().is_some() {
            services.outbox.start_job(Task::Import(ImportTask::Discard));
        }
    }

    /// This member is level with a quorum, so a draft that it has got past only takes up space.
    pub(super) fn on_level(&mut self, log: &ReplicatedLog, services: &mut Services) {
        if !self.is_busy(log) && self.draft_for.is_some_and(|position| log.delivered() >= position)
        {
            self.discard_draft(services);
        }
    }

    pub(super) fn abandon_download(
        &mut self,
        trust: &mut dyn SnapshotTrust,
        services: &mut Services,
    ) {
        self.abandon(self.latest, trust, services);
    }

    /// A snapshot that is complete waits until it is given the `checkpoints`, which must be idle.
    pub(super) fn poll(
        &mut self,
        log: &mut ReplicatedLog,
        checkpoints: Option<&mut Checkpoints>,
        trust: &mut dyn SnapshotTrust,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        if let Some(expired) = self.uploads.expire(alarm.now()) {
            services.outbox.start_job(Task::Release(Box::new(expired)));
        }
        if services.readiness.is_caught_up() && health.has_quorum {
            trust.on_caught_up();
        }
        let Some(download) = &mut self.download else { return };
        match download.poll(log.delivered(), &services.peers, health, alarm) {
            DownloadStep::Ask(sender, id, answer) => {
                services.outbox.send(sender, &Message::Transfer(Transfer::Fetch(id, answer)));
            }
            DownloadStep::Install => {
                let Some(checkpoints) = checkpoints else { return };
                trust.on_download_ended(download.sender, alarm.now());
                self.download = None;
                self.draft_for = None;
                checkpoints.begin_install();
                log.execution.on_installing();
                services.outbox.execute(Work::Install);
            }
            DownloadStep::Wait => {}
            DownloadStep::Abandon => self.abandon_download(trust, services),
        }
    }

    fn on_fetch(
        &mut self,
        to: MemberId,
        id: ChunkId,
        answer: Bytes,
        source: SnapshotSource<'_>,
        services: &mut Services,
    ) {
        let (now, bytes_max) = (services.now(), services.limits.chunk_bytes);
        if !services.penalties.may_serve(to, now) {
            return;
        }
        services.penalties.on_served(to, bytes_max);
        match self.uploads.on_request(to, id, source.checkpoint, now) {
            UploadStep::Read(export) => {
                let latest = source.checkpoint.filter(|_| source.follows_latest).cloned();
                services.outbox.start_job(Task::ReadChunk(ChunkToRead {
                    to,
                    id,
                    export,
                    latest,
                    answer,
                    bytes_max,
                }));
            }
            UploadStep::Resend(_) if self.in_flight.has(to, Part::of_chunk(id), now) => {}
            UploadStep::Resend(bytes) => self.send_chunk(to, id, bytes, services),
            UploadStep::Refuse => send(to, Transfer::Gone(id.transfer), services),
            UploadStep::Ignore => {}
        }
    }

    fn send_chunk(&mut self, to: MemberId, id: ChunkId, bytes: Bytes, services: &mut Services) {
        self.in_flight.on_sent(to, Part::of_chunk(id), bytes.len(), services.now());
        send(to, Transfer::Chunk(id, bytes), services);
    }

    fn on_offer(
        &mut self,
        sender: MemberId,
        offer: &Offer,
        log: &ReplicatedLog,
        trust: &dyn SnapshotTrust,
        services: &mut Services,
    ) {
        let is_needed = log.delivered() < offer.floor.min(offer.position);
        if !is_needed || self.is_busy(log) || services.full_disk.is_full() {
            return;
        }
        if offer.position < self.admitted_at {
            return send(sender, Transfer::Want(self.admitted_at), services);
        }
        match trust.accept(offer, sender, services.now()) {
            Ok(Some(terms)) => {
                self.latest.round += 1;
                self.draft_for = Some(offer.position);
                self.download = Some(Download::new(sender, self.latest, offer.position, terms));
            }
            Ok(None) => {}
            Err(Forged) => services.reject(sender, None),
        }
    }

    fn download_of(&mut self, transfer: Nonce) -> Option<&mut Download> {
        self.download.as_mut().filter(|download| download.transfer == transfer)
    }

    fn abandon(&mut self, transfer: Nonce, trust: &mut dyn SnapshotTrust, services: &mut Services) {
        if let Some(download) = self.download.take_if(|download| download.transfer == transfer) {
            trust.on_download_ended(download.sender, services.now());
        }
    }
}

fn send(to: MemberId, message: Transfer, services: &mut Services) {
    let to = MemberSet::from_iter(services.peers.find(to));
    services.outbox.send(to, &Message::Transfer(message));
}
