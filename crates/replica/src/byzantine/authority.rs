//! Changing the members where any of them may lie.
//!
//! A change needs the administrator's signature, and anything else needs more voters to move it than
//! may lie. As many then sign the next validator set before the epoch ends, so that anyone who knew this
//! epoch's voters can check who follows them.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use hedgerow_consensus::{
    EngineKind, Instant, MemberIndex, PublicKey, Signature, Signer, Verifier,
};
use hedgerow_machine::Version;

use crate::error::Forged;
use crate::ordering::seams::Accusation;
use crate::protocol::{
    Change, Control, ControlState, EpochChangeProof, EpochNumber, HOTSTUFF_MEMBERS_MIN, MemberId,
    Membership, Refusal, UnsignedMembership, ValidatorSet,
};

/// How long a signature on the next validator set may take before it is submitted again.
const ENDORSEMENT_PAUSE: Duration = Duration::from_secs(1);

/// The longest host name, with a port.
const ADDRESS_BYTES_MAX: usize = 259;

/// Refuses a membership that would leave HotStuff, or have too few voters to bear one that lies.
pub(super) fn check_change(current: &Membership, next: &Membership) -> Result<(), Refusal> {
    if next.engine != EngineKind::HotStuff || next.members().any(|member| member.key.is_none()) {
        return Err(Refusal::OtherFaultModel);
    }
    let size = |of: &Membership| of.voters.len() + usize::from(of.vacancies);
    // Version 1 let a cluster shrink that far, and its logs must replay as they ran.
    let has_floor = current.version >= Version::V2;
    if has_floor && size(next) < size(current).min(HOTSTUFF_MEMBERS_MIN) {
        return Err(Refusal::TooFewVoters);
    }
    Ok(())
}

/// Founders must have equal memberships, though their files may have other addresses. So each
/// founder's own counts.
pub(super) fn take_address(ours: &mut Membership, founder: MemberId, theirs: &Membership) {
    let taken = Vec::from_iter(ours.members().map(|member| member.address.to_ascii_lowercase()));
    let is_fit =
        |it: &str| it.len() <= ADDRESS_BYTES_MAX && !taken.contains(&it.to_ascii_lowercase());
    let own = theirs.members().find(|member| member.id == founder && is_fit(&member.address));
    let listed = ours.voters.iter_mut().find(|voter| voter.contact.id == founder);
    if let Some((listed, own)) = listed.zip(own) {
        listed.contact.address.clone_from(&own.address);
    }
}

/// The epoch after which to send proofs, on that `turn`, to a peer that is out of reach. It may know
/// none of today's members, and so cannot say what it lacks. It is sent every page in turn.
pub(super) fn page_for_stranger(state: &ControlState, turn: usize) -> EpochNumber {
    let pages = state.epoch_change_proofs.len().div_ceil(EpochChangeProof::PER_PAGE).max(1);
    (turn % pages * EpochChangeProof::PER_PAGE) as EpochNumber
}

/// Checks the administrator's signatures, and gathers the voters' on each next validator set.
pub(super) struct Endorsements {
    signer: Signer,
    administrator: Verifier,
    /// The epoch in which this member last submitted its own signature.
    submitted_in: EpochNumber,
    submit_again_at: Instant,
}

impl Endorsements {
    pub(super) fn new(signer: Signer, administrator: &PublicKey) -> Self {
        Self {
            administrator: Verifier::new(administrator, signer.domain().plain()),
            signer,
            submitted_in: 0,
            submit_again_at: Instant::default(),
        }
    }

    pub(super) fn is_administrators(
        &self,
        change: &Change,
        epoch: EpochNumber,
        signature: &Signature,
    ) -> bool {
        self.administrator.verify(&change.statement(epoch), signature)
    }

    pub(super) fn begin(state: &mut ControlState, next: Membership) {
        state.unsigned = Some(UnsignedMembership { next, signatures: BTreeMap::new() });
    }

    /// The signature of the voter `me`, if the next membership lacks it and it is not on its way.
    pub(super) fn own(
        &mut self,
        state: &ControlState,
        me: MemberIndex,
        now: Instant,
    ) -> Option<Control> {
        let unsigned = state.unsigned.as_ref().filter(|it| !it.signatures.contains_key(&me))?;
        let epoch = state.membership.epoch;
        if epoch == self.submitted_in && now < self.submit_again_at {
            return None;
        }
        self.submitted_in = epoch;
        self.submit_again_at = now + ENDORSEMENT_PAUSE;
        let signature = self.signer.sign(&unsigned.next.validator_set().statement());
        Some(Control::Endorse { epoch, signature })
    }

    /// Counts a voter's signature. With enough of them, the epoch ends after this cut.
    pub(super) fn add(
        &self,
        state: &mut ControlState,
        voter: MemberIndex,
        signature: Signature,
    ) -> Result<(), Forged> {
        let unsigned = state.unsigned.as_mut().filter(|it| !it.signatures.contains_key(&voter));
        let Some(UnsignedMembership { next, signatures }) = unsigned else { return Ok(()) };
        let validator_set = next.validator_set();
        let statement = validator_set.statement();
        let keyring = state.membership.validator_set().keyring(self.signer.domain());
        if !keyring.verify_one(voter, &statement, &signature) {
            return Err(Forged);
        }
        signatures.insert(voter, signature);
        if signatures.len() > state.membership.quorums().max_byzantine() {
            let shares = signatures.iter().map(|(&member, signature)| (member, signature));
            let certificate = keyring.join(&statement, shares).expect("each is checked");
            state.epoch_change_proofs.push(EpochChangeProof { validator_set, certificate });
            state.next_membership = state.unsigned.take().map(|unsigned| unsigned.next);
        }
        Ok(())
    }
}

/// Each kind of accusation against this member, with each peer that has made it.
#[derive(Default)]
pub(super) struct Accusations(Vec<(Discriminant<Accusation>, MemberId)>);

impl Accusations {
    /// Counts an accusation, and returns whether more voters have made it than may lie.
    pub(super) fn upholds(
        &mut self,
        accusation: Accusation,
        by: MemberId,
        validators: &ValidatorSet,
    ) -> bool {
        let kind = discriminant(&accusation);
        if !self.0.contains(&(kind, by)) {
            self.0.push((kind, by));
        }
        let accusers = validators.voters.iter().filter(|voter| self.0.contains(&(kind, voter.id)));
        accusers.count() > validators.max_byzantine()
    }
}
