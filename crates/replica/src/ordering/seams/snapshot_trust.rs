//! The seam that decides which snapshots are believed.

use hedgerow_consensus::{Instant, LogPosition, QuorumConfig, Signature};
use hedgerow_store::Checkpoint;

use crate::error::Forged;
use crate::interface::RequestId;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::services::Services;
use crate::protocol::{CheckReport, EpochNumber, MemberId, Offer, StateDigest};
use crate::work::DigestScope;

/// How far this member has delivered the log.
#[derive(Clone, Copy)]
pub(crate) struct DeliveryPoint {
    pub(crate) epoch: EpochNumber,
    pub(crate) quorums: QuorumConfig,
    pub(crate) position: LogPosition,
    /// Whether a checkpoint could be taken at exactly that position.
    pub(crate) is_between_cuts: bool,
    /// The weight of all that this boot has delivered.
    pub(crate) bytes: u64,
}

/// What a member has for a peer that needs a snapshot.
pub(crate) enum Offering {
    Offer(Offer),
    /// The latest checkpoint is too old. The peer will ask again.
    NeedsCheckpoint,
    /// A consistency check must come first, which [`SnapshotTrust::needs_check`] now asks for.
    NeedsCheck,
}

/// The checkpoint that snapshots are read from.
pub(crate) struct SnapshotSource<'a> {
    pub(crate) checkpoint: Option<&'a Checkpoint>,
    /// Whether a transfer moves on to later checkpoints, so that it holds no space for long.
    pub(crate) follows_latest: bool,
}

/// What a download must keep to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DownloadTerms {
    /// What the snapshot must be.
    pub(crate) expected: Option<StateDigest>,
    pub(crate) deadline: Option<Instant>,
    /// A sender that is reachable is given up after this many unanswered requests.
    pub(crate) unanswered_max: u32,
}

/// Decides which checkpoint a member sends, and which it takes. Where that needs signatures, they are
/// made in consistency checks.
pub(crate) trait SnapshotTrust {
    /// What the digest of a consistency check covers.
    fn digest_scope(&self) -> DigestScope;

    /// Whether one peer's word is enough, in any epoch.
    fn believes_one_peer(&self) -> bool;

    /// Whether delivery waits for a checkpoint under way, so that this member misses no check.
    fn joins_every_check(&self) -> bool;

    /// Whether a peer or a backup waits for a consistency check.
    fn needs_check(&self, epoch: EpochNumber, now: Instant) -> bool;

    /// Whether to begin a check here, although no command in the log has called for one.
    fn is_check_due_at_rest(
        &mut self,
        point: DeliveryPoint,
        own: &CheckReport,
        health: &ClusterHealth,
        services: &Services,
    ) -> bool;

    /// A check has begun at `point`.
    fn on_check_begun(&mut self, point: DeliveryPoint, now: Instant);

    /// Takes the result of that check, and returns the signature to show with it.
    fn on_digested(&mut self, checkpoint: Checkpoint, digest: StateDigest) -> Option<Signature>;

    /// Acts on the peers' results, once in each heartbeat interval.
    fn follow_checks(
        &mut self,
        point: DeliveryPoint,
        own: &CheckReport,
        health: &ClusterHealth,
        services: &mut Services,
    );

    /// The history after this position must be kept, since a snapshot may be sent from there.
    fn retained(&self) -> LogPosition;

    /// Takes over a request for an attested checkpoint at `position` or later. Returns false if an
    /// ordinary checkpoint is all that there is to give.
    fn defer_until_attested(&mut self, id: RequestId, position: LogPosition) -> bool;

    /// What to offer, given the position of the `latest` checkpoint and the `floor` of the history.
    fn offer(
        &mut self,
        latest: LogPosition,
        floor: LogPosition,
        epoch: EpochNumber,
        now: Instant,
    ) -> Offering;

    /// What to read a snapshot from.
    fn source<'a>(&'a self, latest: &'a Checkpoint, epoch: EpochNumber) -> SnapshotSource<'a>;

    /// The terms on which to download what is offered. `None` if it is better to wait for another offer.
    fn accept(
        &self,
        offer: &Offer,
        sender: MemberId,
        now: Instant,
    ) -> Result<Option<DownloadTerms>, Forged>;

    /// A download from `sender` has ended, whole or not.
    fn on_download_ended(&mut self, sender: MemberId, now: Instant);

    /// A snapshot has been installed, so the history no longer leads on from earlier checkpoints.
    fn on_installed(&mut self);

    /// This member has caught up with a quorum.
    fn on_caught_up(&mut self);
}
