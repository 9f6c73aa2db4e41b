//! Who the members are and which engine they run, and how that changes.
//!
//! A change is a command like any other. The first one applied ends its *epoch*, after the rest of
//! its cut. The next epoch has a fresh engine and fresh lanes, and its positions go on from there.
//! So no engine knows of membership, and its quorums never change under it.

use hedgerow_consensus::{EngineKind, MEMBERS_MAX, Position, Seat};
use serde::{Deserialize, Serialize};

/// Numbers rosters. A cluster is founded in epoch 1.
pub(crate) type EpochNumber = u32;

/// Drawn when a member first uses its disk.
pub(crate) type DiskId = u64;

/// Names one member for good. One that takes another's name gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerId(pub u64);

/// A member, and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Its id.
    pub id: PeerId,
    /// Its name.
    pub name: String,
    /// Where its peers dial it.
    pub address: String,
}

/// What an administrator may do to the cluster. Doing it again changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Takes in a newcomer, which gets its vote once it has caught up.
    Add(Contact),
    /// Takes out a voter or a newcomer.
    Remove(PeerId),
    /// Both at once.
    Replace(PeerId, Contact),
    /// Goes on with another engine.
    Engine(EngineKind),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Amendment {
    Ordered(Change),
    Promote(PeerId, DiskId),
}

/// Why a change was not made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// It may be tried again at once.
    #[error("another change to the cluster came first")]
    Overtaken,
    /// The id is nobody's.
    #[error("there is no such member")]
    Unknown,
    /// The name or the address is a member's.
    #[error("member {0} already has that name or address")]
    Taken(String),
    /// The cluster is as large as it can be.
    #[error("a cluster has at most {MEMBERS_MAX} members")]
    Full,
    /// Nobody would be left.
    #[error("it is the only voter")]
    LastVoter,
    /// Too few of those that would be left are well.
    #[error(
        "that would lose the quorum: {needed} of the {voters} voters must be up and caught up, \
         and these are not: {}", unwell.join(", ")
    )]
    NoQuorum {
        /// How many voters there would be.
        voters: usize,
        /// Their quorum.
        needed: usize,
        /// The names of those that are unreachable, behind or out of space.
        unwell: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Voter {
    pub(crate) contact: Contact,
    /// The disk that holds its promises. `None` only while the founders meet.
    pub(crate) disk: Option<DiskId>,
}

/// The default is that of a member that has no state yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub(crate) epoch: EpochNumber,
    /// The last position of the epoch before.
    pub(crate) since: Position,
    pub(crate) engine: EngineKind,
    /// In the order of their seats.
    pub(crate) voters: Vec<Voter>,
    pub(crate) newcomers: Vec<Contact>,
    /// The voter that this epoch does without. It may be alone in knowing that, so it serves
    /// its peers until they have decided something.
    pub(crate) leaver: Option<Contact>,
    pub(crate) removed: Vec<PeerId>,
}

impl Roster {
    pub(crate) fn of_founders(founders: &[Contact], engine: EngineKind, since: Position) -> Self {
        let voters = founders.iter().cloned().map(|contact| Voter { contact, disk: None });
        Self { epoch: 1, since, engine, voters: voters.collect(), ..Self::default() }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.epoch == 0
    }

    /// The voters, and then the newcomers.
    pub(crate) fn members(&self) -> impl Iterator<Item = &Contact> {
        self.voters.iter().map(|voter| &voter.contact).chain(&self.newcomers)
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.members().count() <= MEMBERS_MAX
    }

    pub(crate) fn disk_of(&self, id: PeerId) -> Option<DiskId> {
        self.voters.iter().find(|voter| voter.contact.id == id)?.disk
    }

    pub(crate) fn is_newcomer(&self, id: PeerId) -> bool {
        self.newcomers.iter().any(|newcomer| newcomer.id == id)
    }

    /// One that is no member sits behind all that are.
    pub(crate) fn seat_of(&self, id: PeerId) -> Seat {
        let place = self.members().take_while(|member| member.id != id).count();
        Seat::new(place, self.voters.len())
    }

    /// The next roster, but for its `since`. `None` if this one is as the amendment wants it.
    pub(crate) fn amended(&self, amendment: &Amendment) -> Result<Option<Self>, Refusal> {
        let mut next = Self { epoch: self.epoch + 1, leaver: None, ..self.clone() };
        let has_known = |id| self.removed.contains(&id) || self.members().any(|it| it.id == id);
        match amendment {
            Amendment::Ordered(Change::Add(new) | Change::Replace(_, new)) if has_known(new.id) => {
                return Ok(None);
            }
            Amendment::Ordered(Change::Remove(id)) if self.removed.contains(id) => return Ok(None),
            Amendment::Ordered(Change::Engine(kind)) if *kind == self.engine => return Ok(None),
            Amendment::Ordered(Change::Engine(kind)) => next.engine = *kind,
            Amendment::Ordered(Change::Add(new)) => next.add(new)?,
            Amendment::Ordered(Change::Remove(id)) => next.remove(*id)?,
            Amendment::Ordered(Change::Replace(id, new)) => next.remove(*id).and(next.add(new))?,
            &Amendment::Promote(id, disk) => {
                let newcomer = next.newcomers.extract_if(.., |it| it.id == id).next();
                let contact = newcomer.ok_or(Refusal::Unknown)?;
                next.voters.push(Voter { contact, disk: Some(disk) });
            }
        }
        Ok(Some(next))
    }

    fn add(&mut self, new: &Contact) -> Result<(), Refusal> {
        let clashes = |old: &&Contact| {
            old.name.eq_ignore_ascii_case(&new.name)
                || old.address.eq_ignore_ascii_case(&new.address)
        };
        if let Some(old) = self.members().find(clashes) {
            return Err(Refusal::Taken(old.name.clone()));
        }
        self.newcomers.push(new.clone());
        self.is_well_formed().then_some(()).ok_or(Refusal::Full)
    }

    fn remove(&mut self, id: PeerId) -> Result<(), Refusal> {
        let voter = self.voters.extract_if(.., |it| it.contact.id == id).next();
        self.leaver = voter.map(|voter| voter.contact);
        if self.leaver.is_none() && !self.is_newcomer(id) {
            return Err(Refusal::Unknown);
        }
        self.newcomers.retain(|newcomer| newcomer.id != id);
        self.removed.push(id);
        if self.voters.is_empty() { Err(Refusal::LastVoter) } else { Ok(()) }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn contact(id: u64) -> Contact {
        Contact { id: PeerId(id), name: format!("m{id}"), address: format!("host:{id}") }
    }

    fn after(roster: &Roster, change: Change) -> Result<Option<Roster>, Refusal> {
        roster.amended(&Amendment::Ordered(change))
    }

    #[test]
    fn a_change_that_is_repeated_does_nothing() {
        let founded = Roster::of_founders(&[0, 1].map(contact), EngineKind::QuePaxa, 0);
        let twin = Contact { id: PeerId(9), ..contact(1) };
        for change in [
            Change::Add(contact(2)),
            Change::Remove(PeerId(0)),
            Change::Replace(PeerId(1), twin),
            Change::Engine(EngineKind::Racs),
        ] {
            let next = after(&founded, change.clone()).unwrap().unwrap();
            assert_eq!((next.epoch, after(&next, change)), (2, Ok(None)));
        }
    }

    #[test]
    fn a_change_that_makes_no_sense_is_refused() {
        let (one, thirteen) = ([contact(0)], Vec::from_iter((0..13).map(contact)));
        let namesake = Contact { name: "M0".into(), ..contact(1) };
        for (founders, change, refusal) in [
            (&one[..], Change::Remove(PeerId(0)), Refusal::LastVoter),
            (&one, Change::Replace(PeerId(0), contact(1)), Refusal::LastVoter),
            (&one, Change::Remove(PeerId(1)), Refusal::Unknown),
            (&one, Change::Add(namesake), Refusal::Taken("m0".into())),
            (&thirteen, Change::Add(contact(13)), Refusal::Full),
        ] {
            assert_eq!(
                after(&Roster::of_founders(founders, EngineKind::QuePaxa, 0), change),
                Err(refusal)
            );
        }
    }
}
