//! Commands for the replicas themselves, and the replicated state that those act on. They travel
//! in lanes, among the state machine's commands.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hedgerow_consensus::{EngineKind, LogPosition, MemberIndex, MemberSet, Signature};
use hedgerow_machine::{Environment, Version};
use serde::{Deserialize, Serialize};

use super::change::ConfigChange;
use super::ids::{DiskId, EpochNumber, MemberId};
use super::loss::{LossAgreement, LossMotion};
use super::membership::Membership;
use super::validators::EpochChangeProof;

/// A control command.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Does nothing, after every command that was answered before it.
    Barrier,
    /// Members compare their states as of the end of this cut, unless they have since `asked_at`.
    Check { asked_at: LogPosition },
    /// Ends `epoch`, unless another command has.
    Reconfigure { epoch: EpochNumber, change: ConfigChange },
    /// A voter of `epoch` signs the next one's validator set.
    Endorse { epoch: EpochNumber, signature: Signature },
    /// A voter finds that the date is wrong. It counts only while the offset is still `from`.
    SetDateOffset { from: i64, to: i64 },
    /// The holder has a key of this generation, so its older keys are refused from now on.
    KeyUsed { holder: KeyHolder, generation: u64 },
    /// A voter tells the size of its disk.
    SetDiskSize(Option<u64>),
    /// A voter finds that those with disk space left do not make a quorum, or do again.
    SetOutOfSpace(bool),
    /// A voter moves to give up keys that are damaged on all of them.
    DeclareLost(LossMotion),
}

/// One whose key can be renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum KeyHolder {
    /// The administrator.
    Administrator,
    /// A member.
    Member(MemberId),
}

/// The oldest generation of each holder's key that is still accepted.
pub type KeyGenerations = BTreeMap<KeyHolder, u64>;

/// A membership that is agreed on, and takes effect once enough voters have signed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct UnsignedMembership {
    pub(crate) next: Membership,
    pub(crate) signatures: BTreeMap<MemberIndex, Signature>,
}

/// The replicated state that control commands act on.
///
/// What members decide among themselves takes a *motion* from one voter more than may lie, which
/// under crash faults is a single one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ControlState {
    pub(crate) membership: Membership,
    pub(crate) unsigned: Option<UnsignedMembership>,
    /// The membership that follows the cut that is being delivered.
    pub(crate) next_membership: Option<Membership>,
    /// Whether a consistency check follows that cut.
    pub(crate) is_check_due: bool,
    pub(crate) checked_at: LogPosition,
    /// The voters that have moved for a consistency check.
    pub(crate) check_motions: MemberSet,
    /// For each learner and each voter that has moved to promote it, the learner's disk.
    pub(crate) promotion_motions: BTreeMap<(MemberId, MemberIndex), DiskId>,
    /// Each epoch's voters' signatures on the next.
    pub(crate) epoch_change_proofs: Vec<EpochChangeProof>,
    /// The members whose lanes have held a forgery in this epoch. Nothing more of theirs is run.
    pub(crate) discredited: MemberSet,
    /// The version that each voter has moved to go to.
    pub(crate) upgrade_motions: BTreeMap<MemberIndex, Version>,
    /// The microseconds by which the date is ahead of log time.
    pub(crate) date_offset: i64,
    /// The offset that each voter has moved to take instead.
    pub(crate) date_motions: BTreeMap<MemberIndex, i64>,
    pub(crate) key_generations: KeyGenerations,
    /// The size of each voter's disk that has told it.
    pub(crate) disk_sizes: BTreeMap<MemberId, u64>,
    pub(crate) is_out_of_space: bool,
    /// The voters that have moved to change that.
    pub(crate) space_motions: MemberSet,
    pub(crate) losses: LossAgreement,
}

impl ControlState {
    pub(crate) fn environment(&self) -> Environment {
        Environment::new(self.membership.version, self.date_offset)
            .signing_replies(self.membership.engine == EngineKind::HotStuff)
            .on_disks(self.disk_bytes(), self.is_out_of_space)
    }

    /// The size of the smallest disk, leaving out as many as may lie about theirs.
    fn disk_bytes(&self) -> Option<u64> {
        // A blank membership has no quorums.
        if self.disk_sizes.is_empty() {
            return None;
        }
        let sizes = self.disk_sizes.values().copied().map(Reverse);
        self.membership.quorums().credible_high(sizes).map(|Reverse(bytes)| bytes)
    }

    pub(crate) fn has_moved_to_promote(
        &self,
        voter: MemberIndex,
        learner: MemberId,
        disk: DiskId,
    ) -> bool {
        self.promotion_motions.get(&(learner, voter)) == Some(&disk)
    }

    /// Ends the cut at `position`. Returns whether a consistency check follows it.
    pub(crate) fn end_cut(&mut self, position: LogPosition) -> bool {
        let is_check_due = std::mem::take(&mut self.is_check_due);
        if is_check_due {
            self.checked_at = position;
        }
        if let Some(next) = self.next_membership.take() {
            let ended = std::mem::take(self);
            self.membership = Membership { since: position, ..next };
            self.epoch_change_proofs = ended.epoch_change_proofs;
            self.date_offset = ended.date_offset;
            self.key_generations = ended.key_generations;
            self.is_out_of_space = ended.is_out_of_space;
            self.losses = LossAgreement { motions: BTreeMap::new(), ..ended.losses };
            self.disk_sizes = ended.disk_sizes;
            self.disk_sizes.retain(|&member, _| self.membership.voter(member).is_some());
        }
        is_check_due
    }

    /// A page of the proofs that lead on from `epoch`.
    pub(crate) fn proofs_after(&self, epoch: EpochNumber) -> Vec<EpochChangeProof> {
        let proofs = &self.epoch_change_proofs;
        let first = proofs.partition_point(|proof| proof.validator_set.epoch <= epoch);
        proofs[first..].iter().take(EpochChangeProof::PER_PAGE).cloned().collect()
    }
}
