//! The fault model of HotStuff. Each seam has its state and its rules in a module of its own, and this
//! one lends them the keys that they share.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    CommitRule, Instant, Keyring, LogPosition, MemberIndex, Signature, Signer, SigningContext,
};
use hedgerow_machine::RequestError;
use hedgerow_store::Checkpoint;

use super::admission::SignedRequests;
use super::attestation::AttestedCheckpoints;
use super::authority::{self, Accusations, Endorsements};
use super::certificates::Certificates;
use super::light_client::LightClient;
use crate::config::ByzantineConfig;
use crate::error::Forged;
use crate::interface::{ClientMessage, RequestId};
use crate::ordering::peers::{ClusterHealth, Peers};
use crate::ordering::retry::Rotation;
use crate::ordering::seams::{
    Accusation, Admission, Authority, DeliveryPoint, DownloadTerms, EpochParts, FaultModel,
    MemberView, Offering, SnapshotSource, SnapshotTrust,
};
use crate::ordering::services::{PeerLimits, Services};
use crate::protocol::{
    Change, CheckReport, ConfigChange, Control, ControlState, EpochNumber, MemberId, Membership,
    MembershipProofs, Offer, Refusal, Sessions, SlowKey, StateDigest, encode,
};
use crate::work::{BundleOutcome, DigestScope, Entry};

const PEER_LIMITS: PeerLimits = PeerLimits {
    // A forgery costs a check, and nothing else bounds how many a peer sends.
    mute: Duration::from_secs(1),
    // It is above what catching up takes.
    ration_bytes: 256 << 20,
};

/// Each control command costs far more than its bytes. No honest member has so many at once.
const CONTROLS_PER_BATCH_MAX: usize = 16;

/// The fault model in which less than a third of the voters may do anything at all.
pub(crate) struct ByzantineFaults {
    me: MemberId,
    signer: Signer,
    rule: CommitRule,
    /// The latest validator set that is known to be true. It may be ahead of the membership.
    light_client: LightClient,
    requests: SignedRequests,
    checkpoints: AttestedCheckpoints,
    endorsements: Endorsements,
    accusations: Accusations,
    /// How many heartbeats have gone to peers that are out of reach.
    blind_heartbeats: usize,
}

impl ByzantineFaults {
    pub(crate) fn new(me: MemberId, config: &ByzantineConfig) -> Self {
        let signer = config.signer.clone();
        Self {
            me,
            rule: config.rule,
            light_client: LightClient::new(config.validator_set.clone(), signer.domain()),
            requests: SignedRequests::new(signer.clone()),
            checkpoints: AttestedCheckpoints::default(),
            endorsements: Endorsements::new(signer.clone(), &config.administrator),
            accusations: Accusations::default(),
            blind_heartbeats: 0,
            signer,
        }
    }
}

impl FaultModel for ByzantineFaults {
    fn begin_epoch(&self, membership: &Membership) -> EpochParts {
        let context = Arc::new(SigningContext {
            epoch: membership.epoch,
            quorums: membership.quorums_for(self.me),
            signer: self.signer.clone(),
            keyring: Keyring::new(membership.validator_set().keys(), self.signer.domain()),
        });
        EpochParts {
            certifier: Box::new(Certificates::new(context.clone())),
            signing: Some((context, self.rule)),
            rotation: Rotation::RoundRobin,
        }
    }

    fn peer_limits(&self) -> PeerLimits {
        PEER_LIMITS
    }
}

impl Admission for ByzantineFaults {
    fn check_unsigned(&self) -> Result<(), RequestError> {
        Err(RequestError::Unsigned)
    }

    fn on_client_message(
        &mut self,
        message: ClientMessage,
        member: &MemberView<'_>,
        services: &mut Services,
    ) -> Option<Bytes> {
        self.requests.on_message(message, member, self.light_client.latest(), services)
    }

    fn admit(
        &mut self,
        command: Bytes,
        _: Option<RequestId>,
        position: LogPosition,
        membership: &Membership,
    ) -> Result<Option<Entry>, Forged> {
        self.requests.admit(&command, position, membership)
    }

    fn on_bundle_done(&mut self, outcome: BundleOutcome, services: &mut Services) {
        self.requests.on_done(outcome, services);
    }

    fn on_bundle_replayed(&mut self, outcome: BundleOutcome) {
        self.requests.keep(outcome.id, outcome.replies);
    }

    fn on_receipt_built(&mut self, key: SlowKey, message: Option<Bytes>, services: &mut Services) {
        self.requests.slow_replies.on_built(key, message, services.now(), &mut services.outbox);
    }

    fn review_slow_replies(&mut self, now: Instant) {
        self.requests.slow_replies.review(now);
    }

    fn sessions(&self) -> Sessions {
        self.requests.sessions.clone()
    }

    fn restore_sessions(&mut self, sessions: Sessions) {
        self.requests.sessions = sessions;
    }
}

impl SnapshotTrust for ByzantineFaults {
    /// Nothing that a snapshot holds may be left out of what is signed.
    fn digest_scope(&self) -> DigestScope {
        DigestScope::WholeMetadata
    }

    fn believes_one_peer(&self) -> bool {
        false
    }

    fn joins_every_check(&self) -> bool {
        true
    }

    fn needs_check(&self, epoch: EpochNumber, now: Instant) -> bool {
        self.checkpoints.is_wanted(epoch, now)
    }

    fn is_check_due_at_rest(
        &mut self,
        point: DeliveryPoint,
        own: &CheckReport,
        health: &ClusterHealth,
        services: &Services,
    ) -> bool {
        self.checkpoints.is_check_due_at_rest(point, own, health, services)
    }

    fn on_check_begun(&mut self, point: DeliveryPoint, now: Instant) {
        self.checkpoints.on_check_begun(point, now);
    }

    fn on_digested(&mut self, checkpoint: Checkpoint, digest: StateDigest) -> Option<Signature> {
        self.checkpoints.on_digested(checkpoint, digest);
        Some(self.signer.sign(&digest.statement()))
    }

    fn follow_checks(
        &mut self,
        point: DeliveryPoint,
        own: &CheckReport,
        health: &ClusterHealth,
        services: &mut Services,
    ) {
        self.checkpoints.gather_signatures(point, own, &self.light_client, services);
        self.checkpoints.answer_backups(point.epoch, &mut services.outbox);
        self.checkpoints.release_unneeded(point, own, health, services);
    }

    fn retained(&self) -> LogPosition {
        self.checkpoints.retained()
    }

    fn defer_until_attested(&mut self, id: RequestId, position: LogPosition) -> bool {
        self.checkpoints.request_for_backup(id, position);
        true
    }

    fn offer(
        &mut self,
        _: LogPosition,
        floor: LogPosition,
        epoch: EpochNumber,
        now: Instant,
    ) -> Offering {
        self.checkpoints.offer(floor, epoch, now).map_or(Offering::NeedsCheck, Offering::Offer)
    }

    fn source<'a>(&'a self, _: &'a Checkpoint, epoch: EpochNumber) -> SnapshotSource<'a> {
        SnapshotSource {
            checkpoint: self.checkpoints.attested_checkpoint(epoch),
            follows_latest: false,
        }
    }

    fn accept(
        &self,
        offer: &Offer,
        sender: MemberId,
        now: Instant,
    ) -> Result<Option<DownloadTerms>, Forged> {
        self.checkpoints.senders.accept(offer, sender, &self.light_client, now)
    }

    fn on_download_ended(&mut self, sender: MemberId, now: Instant) {
        self.checkpoints.senders.on_tried(sender, now);
    }

    fn on_installed(&mut self) {
        self.checkpoints.forget();
    }

    fn on_caught_up(&mut self) {
        self.checkpoints.senders = Default::default();
    }
}

impl Authority for ByzantineFaults {
    fn is_authorised(
        &self,
        change: &Change,
        epoch: EpochNumber,
        signature: Option<&Signature>,
    ) -> bool {
        signature.is_some_and(|it| self.endorsements.is_administrators(change, epoch, it))
    }

    fn check_change(
        &self,
        _: &ConfigChange,
        current: &Membership,
        next: &Membership,
    ) -> Result<(), Refusal> {
        authority::check_change(current, next)
    }

    fn enact(&self, state: &mut ControlState, next: Membership) {
        Endorsements::begin(state, next);
    }

    fn endorsement(
        &mut self,
        state: &ControlState,
        me: MemberIndex,
        now: Instant,
    ) -> Option<Control> {
        self.endorsements.own(state, me, now)
    }

    fn on_endorsed(
        &self,
        state: &mut ControlState,
        voter: MemberIndex,
        signature: Signature,
    ) -> Result<(), Forged> {
        self.endorsements.add(state, voter, signature)
    }

    /// Whoever has a member's key could otherwise end one epoch after another.
    fn readmits(&self) -> bool {
        false
    }

    /// These keys are never renewed, and a Byzantine member could otherwise lock anybody out.
    fn check_key_revocation(&self) -> Result<(), Forged> {
        Err(Forged)
    }

    fn controls_per_batch_max(&self) -> usize {
        CONTROLS_PER_BATCH_MAX
    }

    fn on_forgery(&self, state: &mut ControlState, origin: MemberIndex) {
        state.discredited.insert(origin);
    }

    fn trusted_membership(&self) -> Option<Membership> {
        Some(self.light_client.latest().into())
    }

    fn on_delivered(&mut self, membership: &Membership) {
        self.light_client.skip_to(membership.validator_set());
    }

    fn proofs_for(
        &mut self,
        peer: MemberIndex,
        state: &ControlState,
        peers: &Peers,
        now: Instant,
    ) -> MembershipProofs {
        let after = if peers.is_reachable(peer, now) {
            peers.known_epoch(peer)
        } else {
            self.blind_heartbeats += 1;
            authority::page_for_stranger(state, self.blind_heartbeats / (peers.others().len() + 1))
        };
        MembershipProofs {
            known_epoch: self.light_client.latest().epoch,
            proofs: state.proofs_after(after),
        }
    }

    fn follow_proofs(&mut self, proofs: &MembershipProofs) -> Result<(), Forged> {
        self.light_client.follow(&proofs.proofs).map(drop)
    }

    fn later_membership(&self, known: EpochNumber, _: Option<&Membership>) -> Option<Membership> {
        Some(self.light_client.latest()).filter(|latest| latest.epoch > known).map(Membership::from)
    }

    fn upholds(&mut self, accusation: Accusation, by: MemberId) -> bool {
        self.accusations.upholds(accusation, by, self.light_client.latest())
    }

    fn reconcile_founders(&self, ours: &mut Membership, founder: MemberId, theirs: &Membership) {
        authority::take_address(ours, founder, theirs);
    }

    /// Members sign their validator sets and their checkpoints, so those must be equal to the byte.
    fn founders_agree(&self, ours: &Membership, theirs: &Membership) -> bool {
        encode(ours) == encode(theirs)
    }
}
