use serde::{Deserialize, Serialize};

use super::block::{Block, BlockId, QuorumCertificate, Term, TimeoutCertificate, ViewNumber};
use super::safety::{Justification, Safety};
use crate::{Certificate, LogPosition, Signature, Signer, Topic};

/// What HotStuff's members say to each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message(pub(super) Body);

/// What one member says to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    Proposal(Box<Proposal>),
    /// To the leader.
    Vote(BlockId, Signature),
    Timeout(Box<Timeout>),
    /// From a leader that has no more to propose, or to a member that is in an earlier term.
    SyncInfo(Box<SyncInfo>),
    /// Asks for a block and its ancestors, from a member that has committed so far.
    Fetch(BlockId, LogPosition),
    /// The answer, last first.
    Blocks(Vec<Block>),
}

/// A leader's block, with all that a voter needs to judge it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Proposal {
    pub(super) block: Block,
    pub(super) justification: Justification,
    /// One for each of the block's tips.
    pub(super) custody: Vec<Certificate>,
    pub(super) signature: Signature,
}

/// A member's signed word that it gives up on a term.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Timeout {
    pub(super) term: Term,
    pub(super) reported: ViewNumber,
    pub(super) signature: Signature,
    pub(super) sync_info: SyncInfo,
}

/// The certificates that have brought a member into its term.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SyncInfo {
    pub(super) high: QuorumCertificate,
    pub(super) entry: Option<TimeoutCertificate>,
}

/// What a member of HotStuff logs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record(pub(super) Kept);

/// What a member writes to its log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Kept {
    /// One that this member has voted for, or an ancestor.
    Block(Block),
    State(Box<State>),
}

/// What a member must remember across a restart, besides blocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) safety: Safety,
    pub(super) entry: Option<TimeoutCertificate>,
    /// The last term in which this member may have proposed.
    pub(super) led: Option<Term>,
}

impl Message {
    /// How many signatures it carries if certificates are lists, and how many if they are aggregates.
    pub fn authenticators(&self) -> [usize; 2] {
        let (own, high, timeouts, custody) = match &self.0 {
            Body::Proposal(it) => {
                let Justification { parent, timeouts } = &it.justification;
                (1, parent, timeouts, &it.custody[..])
            }
            Body::Timeout(it) => (1, &it.sync_info.high, &it.sync_info.entry, &[][..]),
            Body::SyncInfo(it) => (0, &it.high, &it.entry, &[][..]),
            Body::Vote(..) => return [1, 1],
            Body::Fetch(..) | Body::Blocks(_) => return [0, 0],
        };
        let groups = timeouts.iter().flat_map(|it| &it.groups).map(|(_, group)| group);
        let sizes = groups.chain(custody).chain([&high.votes]).map(|it| it.signers().len());
        [own + sizes.clone().sum::<usize>(), own + sizes.filter(|&size| size > 0).count()]
    }

    /// A rival to this proposal or vote, which a Byzantine member in the simulator sends as well.
    pub fn contradicted(&self, epoch: u32, signer: &Signer) -> Option<Self> {
        match self.0.clone() {
            Body::Vote(mut block, _) => {
                block.digest[0] ^= 1;
                Some(Self(Body::Vote(block, signer.sign(&block.statement(epoch, Topic::Vote)))))
            }
            _ => self.restamped(1, epoch, signer),
        }
    }

    /// This proposal with its time moved by that many `micros`, for a Byzantine member likewise.
    pub fn restamped(&self, micros: i64, epoch: u32, signer: &Signer) -> Option<Self> {
        let Body::Proposal(mut proposal) = self.0.clone() else { return None };
        proposal.block.time = proposal.block.time.saturating_add_signed(micros);
        proposal.signature = signer.sign(&proposal.block.id().statement(epoch, Topic::Proposal));
        Some(Self(Body::Proposal(proposal)))
    }
}
