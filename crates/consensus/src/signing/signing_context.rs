use serde::{Deserialize, Serialize};

use crate::{
    Certificate, CutEntry, Digest, Evidence, Height, Keyring, LaneId, MemberIndex, QuorumConfig,
    Signature, Signer, Statement, Topic,
};

/// What one member signs and checks with in one epoch.
#[derive(Debug)]
pub struct SigningContext {
    /// The epoch.
    pub epoch: u32,
    /// The epoch's quorums, and this member's place in them.
    pub quorums: QuorumConfig,
    /// This member's key.
    pub signer: Signer,
    /// The voters'.
    pub keyring: Keyring,
}

impl SigningContext {
    /// Whether a quorum has signed `statement`.
    pub(crate) fn is_certified(&self, statement: &Statement, certificate: &Certificate) -> bool {
        self.keyring.verify(statement, certificate, self.quorums.quorum())
    }

    /// Whether a quorum has synced what the certificate names.
    pub fn is_held(&self, lane: &LaneCertificate) -> bool {
        self.is_certified(&lane.tip.statement(self.epoch, Topic::Custody), &lane.certificate)
    }

    /// Whether `evidence` shows that `member` has lied.
    pub fn convicts(&self, member: MemberIndex, evidence: &Evidence) -> bool {
        self.keyring.key(member).is_some_and(|key| evidence.convicts(key))
    }

    /// Whether `member` has signed `statement`. This one's own messages need no check.
    pub fn is_signed(
        &self,
        member: MemberIndex,
        statement: &Statement,
        signature: &Signature,
    ) -> bool {
        member == self.quorums.me() || self.keyring.verify_one(member, statement, signature)
    }
}

/// A member's lane up to some height. Its digest covers every batch so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tip {
    /// The origin.
    pub member: MemberIndex,
    /// The last batch.
    pub height: Height,
    /// The end of a hash chain.
    pub digest: Digest,
}

impl Tip {
    /// Among members that sign, each has one lane for the whole of an epoch.
    pub fn lane_of(member: MemberIndex) -> LaneId {
        LaneId { member, incarnation: 1 }
    }

    /// As a cut names it.
    pub fn entry(&self) -> CutEntry {
        CutEntry { lane: Self::lane_of(self.member), height: self.height, certified: true }
    }

    /// A [claim](Topic::Claim) to it, or [custody](Topic::Custody) of it.
    pub fn statement(&self, epoch: u32, topic: Topic) -> Statement {
        Statement { epoch, topic, slot: (self.member.0.into(), self.height), digest: self.digest }
    }
}

/// Shows that a lane has no other batches up to its tip, and that honest members hold these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaneCertificate {
    /// How far.
    pub tip: Tip,
    /// A quorum's custody of it.
    pub certificate: Certificate,
}
