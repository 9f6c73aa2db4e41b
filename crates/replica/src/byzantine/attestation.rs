//! Checkpoints that more members have signed than may lie. No other is sent as a snapshot.
//!
//! Signing every checkpoint would take a scan of the whole store each time. So only that of a consistency
//! check is signed, and a member that a peer has asked for a snapshot calls for a check.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Certificate, Instant, LogPosition, MemberSet, SignatureCollector};
use hedgerow_store::Checkpoint;

use super::light_client::LightClient;
use crate::error::Forged;
use crate::interface::{Reply, RequestId, SavedCheckpoint};
use crate::ordering::peers::ClusterHealth;
use crate::ordering::seams::{DeliveryPoint, DownloadTerms};
use crate::ordering::services::{Outbox, Services};
use crate::protocol::{Attestation, CheckReport, EpochNumber, MemberId, Offer, StateDigest};
use crate::storage::Task;

/// A checkpoint is kept this long after any peer has seemed to need it.
const KEEP: Duration = Duration::from_secs(60);

/// A peer that still needs a snapshot asks again within this time.
const WANT: Duration = Duration::from_secs(5);

/// After this long and this many rounds at one position, members take it that all are there.
const REST: Duration = Duration::from_millis(200);
const REST_ROUNDS: u32 = 8;

/// An attested checkpoint is let go once the history behind it weighs this many lane windows.
const RETAINED_WINDOWS_MAX: u64 = 16;

/// The blocks and proofs that a check itself brings must never weigh that much, however small the window.
const RETAINED_BYTES_MIN: u64 = 64 << 10;

/// A sender that is there but has not answered this many requests, about a minute's worth, is
/// given up. It may be saving a checkpoint of its own before it reads the chunk.
const UNANSWERED_CHUNKS_MAX: u32 = 60;

/// A sender gets this long, and a second for each megabyte. Each try doubles it.
const ALLOWANCE: Duration = Duration::from_secs(300);

/// For each snapshot of one sender's that has not caught this member up, the others get this long to
/// make an offer.
const HANDICAP: Duration = Duration::from_secs(2);

/// The checkpoint of the latest check, and the signatures on its digest.
struct Pinned {
    checkpoint: Checkpoint,
    digest: StateDigest,
    signatures: SignatureCollector,
    certificate: Option<Certificate>,
}

/// The position of a check, and the weight of all that this boot had delivered by then.
#[derive(Clone, Copy, Default)]
struct CheckMoment {
    position: LogPosition,
    bytes: u64,
}

/// A backup that waits for an attested checkpoint at `position` or later.
struct WaitingBackup {
    id: RequestId,
    position: LogPosition,
}

/// Keeps the latest check's checkpoint, gathers its signatures, and has the history behind it kept.
#[derive(Default)]
pub(super) struct AttestedCheckpoints {
    pinned: Option<Pinned>,
    /// The first check that a transfer may still be under way for.
    retained: Option<CheckMoment>,
    latest: CheckMoment,
    needed_at: Instant,
    wanted_at: Option<Instant>,
    /// The position that the checkpoint must then have reached.
    wanted_from: LogPosition,
    backups: Vec<WaitingBackup>,
    /// The position that is delivered, and since when it has been.
    resting_at: LogPosition,
    resting_since: Instant,
    pub(super) senders: Senders,
}

impl AttestedCheckpoints {
    pub(super) fn on_check_begun(&mut self, point: DeliveryPoint, now: Instant) {
        self.latest = CheckMoment { position: point.position, bytes: point.bytes };
        self.retained.get_or_insert(self.latest);
        self.needed_at = now;
    }

    pub(super) fn on_digested(&mut self, checkpoint: Checkpoint, digest: StateDigest) {
        let signatures = SignatureCollector::new(digest.statement());
        self.pinned =
            self.retained.map(|_| Pinned { checkpoint, digest, signatures, certificate: None });
    }

    /// Takes the signatures in the voters' heartbeats, and rejects those that are forged.
    pub(super) fn gather_signatures(
        &mut self,
        DeliveryPoint { epoch, quorums, .. }: DeliveryPoint,
        own: &CheckReport,
        light_client: &LightClient,
        services: &mut Services,
    ) {
        // In another epoch, indexes mean other members.
        let is_open =
            |pinned: &&mut Pinned| pinned.certificate.is_none() && pinned.digest.epoch == epoch;
        let Some(pinned) = self.pinned.as_mut().filter(is_open) else { return };
        let Some(witnesses) = light_client.witnesses(epoch) else { return };
        for voter in quorums.all().iter() {
            let report =
                if voter == quorums.me() { own } else { services.peers.check_report(voter) };
            if let Some(signature) = &report.signature
                && report.latest == Some(pinned.digest)
            {
                pinned.signatures.add(voter, signature.clone(), false);
            }
        }
        let mut forgers = MemberSet::default();
        pinned.certificate =
            pinned.signatures.certify(&witnesses.keyring, witnesses.needed, &mut forgers);
        forgers.iter().for_each(|forger| services.reject_peer(forger, None));
    }

    /// The checkpoint that may be sent in `epoch`.
    pub(super) fn attested_checkpoint(&self, epoch: EpochNumber) -> Option<&Checkpoint> {
        self.attestation(epoch).and(self.pinned.as_ref()).map(|pinned| &pinned.checkpoint)
    }

    fn attestation(&self, epoch: EpochNumber) -> Option<Attestation> {
        let pinned = self.pinned.as_ref().filter(|pinned| pinned.digest.epoch == epoch)?;
        Some(Attestation { digest: pinned.digest, certificate: pinned.certificate.clone()? })
    }

    fn pinned_at(&self) -> Option<LogPosition> {
        self.pinned.as_ref().map(|pinned| pinned.digest.position)
    }

    /// Notes that a peer needs a snapshot, and returns what there is to offer.
    pub(super) fn offer(
        &mut self,
        floor: LogPosition,
        epoch: EpochNumber,
        now: Instant,
    ) -> Option<Offer> {
        let is_recent = self.wanted_at.replace(now).is_some_and(|at| now - at < WANT);
        self.wanted_from = floor.max(if is_recent { self.wanted_from } else { 0 });
        self.needed_at = now;
        let attestation = self.attestation(epoch).filter(|it| it.digest.position >= floor)?;
        Some(Offer { position: attestation.digest.position, floor, attestation: Some(attestation) })
    }

    pub(super) fn request_for_backup(&mut self, id: RequestId, position: LogPosition) {
        self.backups.push(WaitingBackup { id, position });
    }

    pub(super) fn answer_backups(&mut self, epoch: EpochNumber, outbox: &mut Outbox) {
        let Some((pinned, attestation)) = self.pinned.as_ref().zip(self.attestation(epoch)) else {
            return;
        };
        let position = pinned.digest.position;
        let saved = SavedCheckpoint {
            checkpoint: pinned.checkpoint.clone(),
            position,
            attestation: Some(attestation),
        };
        for backup in self.backups.extract_if(.., |backup| backup.position <= position) {
            outbox.reply(backup.id, Ok(Reply::Checkpoint(saved.clone().into())));
        }
    }

    /// Whether a backup or a peer waits for a checkpoint that is not attested yet.
    pub(super) fn is_wanted(&self, epoch: EpochNumber, now: Instant) -> bool {
        let is_peer_waiting = self.wanted_at.is_some_and(|at| now - at < WANT);
        let is_lacking =
            || self.attestation(epoch).is_none_or(|it| it.digest.position < self.wanted_from);
        !self.backups.is_empty() || (is_peer_waiting && is_lacking())
    }

    /// The log may be stalled for want of the very member that needs a snapshot. The others then come to
    /// rest at one position, and need no command to name it.
    pub(super) fn is_check_due_at_rest(
        &mut self,
        point: DeliveryPoint,
        own: &CheckReport,
        health: &ClusterHealth,
        services: &Services,
    ) -> bool {
        let now = services.now();
        if self.resting_at != point.position || !point.is_between_cuts {
            self.resting_at = point.position;
            self.resting_since = now;
        }
        let is_here =
            |report: &CheckReport| report.latest.is_some_and(|it| it.position == point.position);
        let mut others =
            point.quorums.others().iter().map(|peer| services.peers.check_report(peer));
        let is_due = match self.is_wanted(point.epoch, now) {
            true => self.pinned_at() != Some(point.position),
            false => !is_here(own) && others.any(is_here),
        };
        is_due
            && point.quorums.is_voter()
            && now - self.resting_since >= REST + REST_ROUNDS * health.round_time
    }

    /// The history after this position must stay.
    pub(super) fn retained(&self) -> LogPosition {
        self.retained.map_or(LogPosition::MAX, |check| check.position)
    }

    /// Lets go of what nobody needs, or what has come to hold back too much history.
    pub(super) fn release_unneeded(
        &mut self,
        point: DeliveryPoint,
        own: &CheckReport,
        health: &ClusterHealth,
        services: &mut Services,
    ) {
        let lacks_it = |peer| Some(services.peers.progress_of(peer).recoverable) < self.pinned_at();
        if own.is_running || health.reachable.iter().any(lacks_it) {
            self.needed_at = services.now();
        }
        let is_idle = services.now() - self.needed_at > KEEP;
        let bytes_max =
            RETAINED_BYTES_MIN.max(RETAINED_WINDOWS_MAX * services.limits.lane_window_bytes as u64);
        let is_over = |check: &CheckMoment| is_idle || point.bytes - check.bytes > bytes_max;
        if !self.retained.as_ref().is_some_and(is_over) {
            return;
        }
        // Dropping a fresh checkpoint too would call for a check, whose bytes would make the next
        // member drop its own, without end.
        self.retained = Some(self.latest).filter(|latest| !is_over(latest));
        let kept_from = self.retained();
        if let Some(pinned) = self.pinned.take_if(|pinned| pinned.digest.position < kept_from) {
            services.outbox.start_job(Task::Release(Box::new(pinned.checkpoint)));
        }
    }

    /// The history has skipped ahead, and no longer leads on from the checkpoint.
    pub(super) fn forget(&mut self) {
        self.pinned = None;
        self.retained = None;
        self.wanted_at = None;
    }
}

/// Keeps a Byzantine member from taking up every download.
#[derive(Debug, Default)]
pub(super) struct Senders {
    tries: BTreeMap<MemberId, u32>,
    tried_at: Instant,
}

impl Senders {
    pub(super) fn on_tried(&mut self, sender: MemberId, now: Instant) {
        *self.tries.entry(sender).or_default() += 1;
        self.tried_at = now;
    }

    /// The terms for an offer that is attested. `None` if that cannot be checked yet, or it is not the
    /// sender's turn.
    pub(super) fn accept(
        &self,
        offer: &Offer,
        sender: MemberId,
        light_client: &LightClient,
        now: Instant,
    ) -> Result<Option<DownloadTerms>, Forged> {
        let is_checkable = |it: &&Attestation| light_client.witnesses(it.digest.epoch).is_some();
        let Some(attestation) = offer.attestation.as_ref().filter(is_checkable) else {
            return Ok(None);
        };
        if light_client.attested_position(attestation) != Some(offer.position) {
            return Err(Forged);
        }
        let tries = self.tries.get(&sender).copied().unwrap_or(0).min(8);
        let allowance =
            (ALLOWANCE + Duration::from_secs(attestation.digest.bytes >> 20)) * (1 << tries);
        let terms = DownloadTerms {
            expected: Some(attestation.digest),
            deadline: Some(now + allowance),
            unanswered_max: UNANSWERED_CHUNKS_MAX,
        };
        Ok((now >= self.tried_at + HANDICAP * tries).then_some(terms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_outlasts_its_checks_own_blocks_however_small_the_window_but_not_a_long_history()
    {
        let mut services = Services::for_test();
        services.limits.lane_window_bytes = 30;
        let health = services.peers.health(services.now(), Duration::ZERO, Default::default());
        let quorums = hedgerow_consensus::QuorumConfig::new(0, 3);
        let point =
            DeliveryPoint { epoch: 1, quorums, position: 7, is_between_cuts: true, bytes: 0 };
        let mut checkpoints = AttestedCheckpoints::default();
        checkpoints.on_check_begun(point, services.now());
        for (bytes, retained) in [(10 << 10, 7), (1 << 20, LogPosition::MAX)] {
            let later = DeliveryPoint { bytes, ..point };
            checkpoints.release_unneeded(later, &CheckReport::default(), &health, &mut services);
            assert_eq!(checkpoints.retained(), retained);
        }
    }
}
