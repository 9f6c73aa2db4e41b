//! Blocks, and the certificates that link them.

use serde::{Deserialize, Serialize};

use crate::{
    Certificate, Cut, Decision, Digest, LogPosition, MemberSet, SigningContext, Statement, Tip,
    Topic, digest_of,
};

/// One leader's time in office.
pub(super) type Term = u64;

/// A view has at most one certified block. Its leader is that of its term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ViewNumber {
    pub(super) term: Term,
    pub(super) step: u64,
}

impl ViewNumber {
    /// Whether no view lies between the two.
    pub(super) fn follows(self, earlier: Self) -> bool {
        self.term == earlier.term && self.step.checked_sub(1) == Some(earlier.step)
    }
}

/// Names a block, and says where it stands in the chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct BlockId {
    pub(super) view: ViewNumber,
    pub(super) position: LogPosition,
    pub(super) digest: Digest,
}

impl BlockId {
    /// What comes before an epoch's first block. It needs no certificate.
    pub(super) fn genesis(position: LogPosition) -> Self {
        Self { position, ..Self::default() }
    }

    pub(super) fn statement(&self, epoch: u32, topic: Topic) -> Statement {
        Statement { epoch, topic, slot: (self.view.term, self.view.step), digest: digest_of(self) }
    }
}

/// What HotStuff decides at one position. It holds no signatures, since those differ by member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub(super) view: ViewNumber,
    pub(super) parent: BlockId,
    /// In microseconds since the Unix epoch.
    pub time: u64,
    /// The lanes that it moves on, sorted by member.
    pub tips: Vec<Tip>,
}

impl Block {
    /// The block of a decision that HotStuff has made or vetted.
    pub fn of(decision: &Decision) -> Self {
        Self::decode(&decision.payload).expect("the engine wrote the note")
    }

    pub(super) fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(payload).ok()
    }

    pub(super) fn id(&self) -> BlockId {
        let position = self.parent.position.saturating_add(1);
        BlockId { view: self.view, position, digest: digest_of(self) }
    }

    pub(super) fn cut(&self) -> Cut {
        self.tips.iter().map(Tip::entry).collect()
    }

    pub(super) fn decision(&self, proof: Option<&CommitProof>) -> Decision {
        let proof = proof.map(|proof| postcard::to_stdvec(proof).expect("it is plain data"));
        let payload = postcard::to_stdvec(self).expect("it is plain data");
        Decision { cut: self.cut(), payload, proof: proof.unwrap_or_default() }
    }
}

/// A quorum's votes for one block.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct QuorumCertificate {
    pub(super) block: BlockId,
    pub(super) votes: Certificate,
}

impl QuorumCertificate {
    pub(super) fn is_valid(&self, signing_context: &SigningContext) -> bool {
        signing_context
            .is_certified(&self.block.statement(signing_context.epoch, Topic::Vote), &self.votes)
    }
}

/// A quorum's timeouts in one term, grouped by the highest certified view that each reported.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct TimeoutCertificate {
    pub(super) term: Term,
    pub(super) groups: Vec<(ViewNumber, Certificate)>,
}

pub(super) fn timeout_statement(epoch: u32, term: Term, reported: ViewNumber) -> Statement {
    Statement { epoch, topic: Topic::Timeout, slot: (term, 0), digest: digest_of(&reported) }
}

impl TimeoutCertificate {
    pub(super) fn highest(&self) -> ViewNumber {
        self.groups.iter().map(|(view, _)| *view).max().unwrap_or_default()
    }

    pub(super) fn is_valid(&self, signing_context: &SigningContext) -> bool {
        let mut signers = MemberSet::default();
        let is_valid = |(reported, group): &(ViewNumber, Certificate)| {
            let statement = timeout_statement(signing_context.epoch, self.term, *reported);
            group.signers().iter().all(|member| signers.insert(member))
                && signing_context.keyring.verify(&statement, group, 1)
        };
        self.groups.iter().all(is_valid) && signers.len() >= signing_context.quorums.quorum()
    }
}

/// Shows anyone that a block is committed: its descendants, last first, and the votes for the last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CommitProof {
    pub(super) descendants: Vec<Block>,
    pub(super) votes: Certificate,
}

impl CommitProof {
    pub(super) fn of(decision: &Decision) -> Option<Self> {
        postcard::from_bytes(&decision.proof).ok()
    }

    pub(super) fn certificate(&self) -> Option<QuorumCertificate> {
        Some(QuorumCertificate { block: self.descendants.first()?.id(), votes: self.votes.clone() })
    }
}
