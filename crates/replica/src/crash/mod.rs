//! The seams for members that may crash, but never lie.

mod acknowledgements;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use hedgerow_consensus::{EngineKind, Instant, LogPosition, MemberIndex, Signature};
use hedgerow_machine::RequestError;
use hedgerow_store::Checkpoint;

pub(crate) use self::acknowledgements::Acknowledgements;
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
    MembershipProofs, Offer, Refusal, Sessions, StateDigest,
};
use crate::work::{DigestScope, Entry};

/// A sender says so if it has no answer, so one that is silent is only slow, or its link is. It gets
/// about a quarter of an hour.
const UNANSWERED_CHUNKS_MAX: u32 = 900;

/// The fault model of QuePaxa, RACS and Rabia, in which every member is believed.
pub(crate) struct CrashFaults {
    pub(crate) me: MemberId,
}

impl FaultModel for CrashFaults {
    fn begin_epoch(&self, membership: &Membership) -> EpochParts {
        let certifier = Box::new(Acknowledgements::new(membership.quorums_for(self.me)));
        EpochParts { certifier, signing: None, rotation: Rotation::Sticky }
    }

    fn peer_limits(&self) -> PeerLimits {
        PeerLimits::NONE
    }
}

/// Commands come only from the host, and run as they are.
impl Admission for CrashFaults {
    fn check_unsigned(&self) -> Result<(), RequestError> {
        Ok(())
    }

    fn on_client_message(
        &mut self,
        _: ClientMessage,
        _: &MemberView<'_>,
        _: &mut Services,
    ) -> Option<Bytes> {
        None
    }

    fn admit(
        &mut self,
        command: Bytes,
        caller: Option<RequestId>,
        _: LogPosition,
        _: &Membership,
    ) -> Result<Option<Entry>, Forged> {
        Ok(Some(Entry::Command { command, caller }))
    }

    fn sessions(&self) -> Sessions {
        Sessions::default()
    }

    fn restore_sessions(&mut self, _: Sessions) {}
}

/// Any peer's latest checkpoint is a true one, so consistency checks play no part in transfers.
impl SnapshotTrust for CrashFaults {
    fn digest_scope(&self) -> DigestScope {
        DigestScope::MachineDigest
    }

    fn believes_one_peer(&self) -> bool {
        true
    }

    fn joins_every_check(&self) -> bool {
        false
    }

    fn needs_check(&self, _: EpochNumber, _: Instant) -> bool {
        false
    }

    fn is_check_due_at_rest(
        &mut self,
        _: DeliveryPoint,
        _: &CheckReport,
        _: &ClusterHealth,
        _: &Services,
    ) -> bool {
        false
    }

    fn on_check_begun(&mut self, _: DeliveryPoint, _: Instant) {}

    fn on_digested(&mut self, _: Checkpoint, _: StateDigest) -> Option<Signature> {
        None
    }

    fn follow_checks(
        &mut self,
        _: DeliveryPoint,
        _: &CheckReport,
        _: &ClusterHealth,
        _: &mut Services,
    ) {
    }

    fn retained(&self) -> LogPosition {
        LogPosition::MAX
    }

    fn defer_until_attested(&mut self, _: RequestId, _: LogPosition) -> bool {
        false
    }

    fn offer(
        &mut self,
        latest: LogPosition,
        floor: LogPosition,
        _: EpochNumber,
        _: Instant,
    ) -> Offering {
        match latest >= floor {
            true => Offering::Offer(Offer { position: latest, floor, attestation: None }),
            // The history would not lead on from this checkpoint.
            false => Offering::NeedsCheckpoint,
        }
    }

    fn source<'a>(&'a self, latest: &'a Checkpoint, _: EpochNumber) -> SnapshotSource<'a> {
        SnapshotSource { checkpoint: Some(latest), follows_latest: true }
    }

    fn accept(&self, _: &Offer, _: MemberId, _: Instant) -> Result<Option<DownloadTerms>, Forged> {
        Ok(Some(DownloadTerms {
            expected: None,
            deadline: None,
            unanswered_max: UNANSWERED_CHUNKS_MAX,
        }))
    }

    fn on_download_ended(&mut self, _: MemberId, _: Instant) {}

    fn on_installed(&mut self) {}

    fn on_caught_up(&mut self) {}
}

/// The member that proposes a change has checked the administrator's key, and its word is enough.
impl Authority for CrashFaults {
    fn is_authorised(&self, _: &Change, _: EpochNumber, _: Option<&Signature>) -> bool {
        true
    }

    fn check_change(
        &self,
        _: &ConfigChange,
        _: &Membership,
        next: &Membership,
    ) -> Result<(), Refusal> {
        let needs_keys = next.engine == EngineKind::HotStuff
            || !next.clients.is_empty()
            || next.members().any(|member| member.key.is_some());
        if needs_keys { Err(Refusal::OtherFaultModel) } else { Ok(()) }
    }

    fn enact(&self, state: &mut ControlState, next: Membership) {
        state.next_membership = Some(next);
    }

    fn endorsement(&mut self, _: &ControlState, _: MemberIndex, _: Instant) -> Option<Control> {
        None
    }

    fn on_endorsed(
        &self,
        _: &mut ControlState,
        _: MemberIndex,
        _: Signature,
    ) -> Result<(), Forged> {
        Err(Forged)
    }

    fn readmits(&self) -> bool {
        true
    }

    fn check_key_revocation(&self) -> Result<(), Forged> {
        Ok(())
    }

    fn controls_per_batch_max(&self) -> usize {
        usize::MAX
    }

    fn on_forgery(&self, _: &mut ControlState, origin: MemberIndex) {
        panic!("member {} has logged a command that its cluster version does not have", origin.0)
    }

    fn trusted_membership(&self) -> Option<Membership> {
        None
    }

    fn on_delivered(&mut self, _: &Membership) {}

    fn proofs_for(
        &mut self,
        _: MemberIndex,
        _: &ControlState,
        _: &Peers,
        _: Instant,
    ) -> MembershipProofs {
        MembershipProofs::default()
    }

    fn follow_proofs(&mut self, _: &MembershipProofs) -> Result<(), Forged> {
        Ok(())
    }

    fn later_membership(
        &self,
        known: EpochNumber,
        claimed: Option<&Membership>,
    ) -> Option<Membership> {
        claimed.filter(|claimed| claimed.epoch > known).cloned()
    }

    fn upholds(&mut self, _: Accusation, _: MemberId) -> bool {
        true
    }

    fn reconcile_founders(&self, _: &mut Membership, _: MemberId, _: &Membership) {}

    fn founders_agree(&self, _: &Membership, _: &Membership) -> bool {
        true
    }
}
