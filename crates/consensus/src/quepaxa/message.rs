//! QuePaxa's values, messages and log records.

use serde::{Deserialize, Serialize};

use super::proposal::{Proposal, Step};
use super::recorder::{Register, Summary};
use crate::{Cut, Decision, Incarnation, LaneId, LogPosition, MemberIndex, Urgency, View};

pub(super) type Slot = LogPosition;

/// What a slot decides.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Value {
    pub(super) cut: Cut,
    /// A bid to lead. It is part of the value because members can disagree on who finished a slot.
    pub(super) claim: Option<Box<LeadershipClaim>>,
}

/// The part of a value that names the next leader.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct LeadershipClaim {
    pub(super) leader: LaneId,
    /// Who hedges first, and who next. Members that it leaves out come last.
    pub(super) deputies: Vec<MemberIndex>,
    /// Whether the leader before made it, and so fills what is left of its own window.
    pub(super) is_granted: bool,
}

impl LeadershipClaim {
    pub(super) fn new(leader: LaneId, is_granted: bool, view: View<'_>) -> Self {
        let members = view.candidates.iter().map(|it| it.boot.member);
        Self { leader, deputies: members.filter(|&it| it != leader.member).collect(), is_granted }
    }
}

impl From<Value> for Decision {
    fn from(Value { cut, claim }: Value) -> Self {
        let encode = |claim| postcard::to_stdvec(&claim).expect("a claim can be encoded");
        Self { proof: Vec::new(), cut, payload: claim.map(encode).unwrap_or_default() }
    }
}

pub(super) fn claim_in(payload: &[u8]) -> Option<LeadershipClaim> {
    postcard::from_bytes(payload).ok()
}

/// A message about one slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub(super) slot: Slot,
    pub(super) body: Body,
}

/// What a message says about one slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    Record {
        request: Request,
        proposal: Proposal<Value>,
    },
    Recorded {
        request: Request,
        summary: Summary<Value>,
    },
    /// The sender has synced the leader's value as the first that it saw in the slot.
    Vote(Value),
}

/// Echoed in a reply, so that it counts only for the very request that it answers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) incarnation: Incarnation,
    pub(super) step: Step,
}

impl Message {
    pub(super) fn urgency(&self) -> Urgency {
        match &self.body {
            Body::Record { request, proposal } if proposal.is_leaders_opening(request.step) => {
                Urgency::Routine
            }
            Body::Record { .. } | Body::Recorded { .. } => Urgency::Prompt,
            Body::Vote(_) => Urgency::Vote,
        }
    }

    pub(super) fn cuts(&self) -> impl Iterator<Item = &Cut> {
        let (value, other) = match &self.body {
            Body::Record { proposal, .. } => (&proposal.value, None),
            Body::Recorded { summary, .. } => (&summary.first.value, summary.best_before.as_ref()),
            Body::Vote(value) => (value, None),
        };
        std::iter::once(&value.cut).chain(other.map(|proposal| &proposal.value.cut))
    }
}

/// One slot's register, as logged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub(super) slot: Slot,
    pub(super) register: Register<Value>,
}
