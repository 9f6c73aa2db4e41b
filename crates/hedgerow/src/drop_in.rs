//! What a server needs to take etcd's place: members that find their own settings, and that are managed by their
//! clients. It is internal.

pub use hedgerow_replica::Refusal;
use hedgerow_replica::{Change, MemberId, Operation, Reply};

pub use crate::admin::Bootstrap;
use crate::cluster::unstarted_name;
use crate::{Member, MemberStatus, Node, RequestError};

/// A change of the members, which needs no key to be written.
#[derive(Clone, Debug)]
pub struct MemberChange(Change);

impl MemberChange {
    /// Takes in a member with a new `id` at `HOST:PORT`. A `learner` gets no vote until it is promoted.
    pub fn add(id: u64, address: &str, learner: bool) -> Result<Self, crate::Error> {
        let new = Member::new(&unstarted_name(MemberId(id)), address)?.with_id(MemberId(id));
        Ok(Self(if learner { Change::AddHeld(new) } else { Change::Add(new) }))
    }

    /// Takes a member out.
    pub fn remove(member: &MemberStatus) -> Self {
        Self(Change::Remove(member.contact().id))
    }

    /// Lets a learner get its vote.
    pub fn promote(member: &MemberStatus) -> Self {
        Self(Change::Release(member.contact().id))
    }

    /// Has its peers dial a member at `HOST:PORT`.
    pub fn update(member: &MemberStatus, address: &str) -> Result<Self, crate::Error> {
        let moved = Member::new(&member.name, address)?;
        Ok(Self(Change::Move(member.contact().id, moved.address().into())))
    }
}

async fn request(node: &Node, operation: Operation) -> Result<Reply, RequestError> {
    node.calls().request(operation).await.unwrap_or(Err(RequestError::OutcomeUnknown))
}

/// Makes a change through this member, unless it is refused.
pub async fn change_members(
    node: &Node,
    change: MemberChange,
) -> Result<Result<(), Refusal>, RequestError> {
    let MemberChange(change) = change;
    tracing::info!(?change, "a client asks for a change of the members");
    Ok(match request(node, Operation::Change(change, None)).await? {
        Reply::Refused(refusal) => Err(refusal),
        _ => Ok(()),
    })
}

/// Asks the members to let this voter lead for five minutes, or until the member that was asked stops.
pub async fn nominate(node: &Node, member: &MemberStatus) -> Result<(), RequestError> {
    request(node, Operation::Nominate(member.contact().id)).await.map(drop)
}

/// Returns once the member has given the space of all that is deleted back to its disk.
pub async fn shrink(node: &Node) -> Result<(), RequestError> {
    request(node, Operation::Checkpoint { wants_attestation: false }).await?;
    request(node, Operation::Shrink).await.map(drop)
}
