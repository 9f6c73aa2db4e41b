//! The seam that authorises changes, and weighs what peers say about the members.

use hedgerow_consensus::{Instant, LogPosition, MemberIndex, Signature};

use crate::error::Forged;
use crate::ordering::peers::Peers;
use crate::protocol::{
    Change, ConfigChange, Control, ControlState, EpochNumber, MemberId, Membership,
    MembershipProofs, Refusal,
};

/// Why a peer says that this member must stop.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Accusation {
    Lost,
    Removed,
    Forked(LogPosition),
}

/// Decides which control commands count, and whose word about the membership is believed.
pub(crate) trait Authority {
    /// Whether the administrator wants `change` made in `epoch`.
    fn is_authorised(
        &self,
        change: &Change,
        epoch: EpochNumber,
        signature: Option<&Signature>,
    ) -> bool;

    /// Whether `change`, which leads from `current` to `next`, suits this fault model.
    fn check_change(
        &self,
        change: &ConfigChange,
        current: &Membership,
        next: &Membership,
    ) -> Result<(), Refusal>;

    /// Sets a membership that is agreed on under way.
    fn enact(&self, state: &mut ControlState, next: Membership);

    /// The control command by which the voter `me` helps that membership on, if one is due.
    fn endorsement(
        &mut self,
        state: &ControlState,
        me: MemberIndex,
        now: Instant,
    ) -> Option<Control>;

    /// Takes a voter's [`Control::Endorse`] of this epoch.
    fn on_endorsed(
        &self,
        state: &mut ControlState,
        voter: MemberIndex,
        signature: Signature,
    ) -> Result<(), Forged>;

    /// Whether a member that has lost its data is taken back on its own word.
    fn readmits(&self) -> bool;

    /// Whether a member's word is enough to revoke a key.
    fn check_key_revocation(&self) -> Result<(), Forged>;

    /// How many control commands of one batch are run.
    fn controls_per_batch_max(&self) -> usize;

    /// Deals with a lane that holds what no honest member puts there.
    fn on_forgery(&self, state: &mut ControlState, origin: MemberIndex);

    /// The membership to start from, for a member that is not a founder.
    fn trusted_membership(&self) -> Option<Membership>;

    /// Takes the membership that has been delivered.
    fn on_delivered(&mut self, membership: &Membership);

    /// What leads `peer` on from the membership that it knows.
    fn proofs_for(
        &mut self,
        peer: MemberIndex,
        state: &ControlState,
        peers: &Peers,
        now: Instant,
    ) -> MembershipProofs;

    /// Follows a peer's proofs, as far as they are true.
    fn follow_proofs(&mut self, proofs: &MembershipProofs) -> Result<(), Forged>;

    /// The latest membership that may be believed, if it is beyond `known`. `claimed` is the one that
    /// a peer says it has.
    fn later_membership(
        &self,
        known: EpochNumber,
        claimed: Option<&Membership>,
    ) -> Option<Membership>;

    /// Counts an accusation, and returns whether this member must now act on it.
    fn upholds(&mut self, accusation: Accusation, by: MemberId) -> bool;

    /// Takes from the list of founders that `founder` has what this member's own must share with it.
    fn reconcile_founders(&self, ours: &mut Membership, founder: MemberId, theirs: &Membership);

    /// Whether two founders' lists, which name the same disks, are alike enough to start from.
    fn founders_agree(&self, ours: &Membership, theirs: &Membership) -> bool;
}
