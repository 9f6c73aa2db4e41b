//! Who the members are and which engine they run, and how that changes.
//!
//! A change is a command like any other. The first one applied ends its *epoch*, after the rest of
//! its cut. The next epoch has a fresh engine and fresh lanes, and its positions go on from there.
//! So no engine knows of membership, and its quorums never change under it.

use hedgerow_consensus::{
    EngineKind, MEMBERS_MAX, Position, PublicKey, Seat, Signature, Statement, Topic, digest_of,
};
use serde::{Deserialize, Serialize};

use crate::{CLIENTS_MAX, ClientId, ClientKey, Lineup, Version};

/// A host's name and a port.
const ADDRESS_BYTES_MAX: usize = 259;

/// Fewer could not bear even one liar.
pub const HOTSTUFF_MEMBERS_MIN: usize = 4;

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
    /// What checks its signatures, under HotStuff.
    pub key: Option<PublicKey>,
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
    /// Under HotStuff, lets a key sign commands.
    Admit(ClientKey),
    /// Takes that back from the key of this name.
    Revoke(String),
}

impl Change {
    /// What the administrator signs. It counts in that epoch alone.
    pub fn statement(&self, epoch: u32) -> Statement {
        Statement { epoch, topic: Topic::Change, slot: (0, 0), digest: digest_of(self) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Amendment {
    /// Under HotStuff, with the administrator's signature.
    Ordered(Change, Option<Signature>),
    Promote(PeerId, DiskId),
    /// Raises the cluster version.
    Upgrade(Version),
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
    /// The name, the address or the key is another's.
    #[error("{0} already has that name, address or key")]
    Taken(String),
    /// The cluster is as large as it can be.
    #[error("a cluster has at most {MEMBERS_MAX} members and {CLIENTS_MAX} client keys")]
    Full,
    /// The cluster runs HotStuff, and the administrator has not signed it. Nothing else is in its way.
    #[error("the administrator has not signed that")]
    Unsigned,
    /// HotStuff's members and clients have keys, and those of other engines have none.
    #[error("no running cluster changes to or from hotstuff; take a backup, and restore it")]
    OtherTrust,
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
    /// The rest of a HotStuff cluster would have to believe a single member.
    #[error(
        "hotstuff needs {HOTSTUFF_MEMBERS_MIN} members to bear one that lies; add one first, or use \
         `hedgerow member replace`"
    )]
    TooFewSeats,
    /// A voter that works would be replaced while this newcomer has yet to get its vote.
    #[error(
        "{0} has no vote yet, so that would leave one voter fewer again; serve, replace or remove it first"
    )]
    NewcomerWaits(String),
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
    /// Under HotStuff: the seats of voters that newcomers are to replace.
    pub(crate) vacancies: u8,
    pub(crate) clients: Vec<ClientKey>,
    pub(crate) version: Version,
}

impl From<&Lineup> for Roster {
    fn from(lineup: &Lineup) -> Self {
        let Lineup { epoch, voters, vacancies, newcomers, clients } = lineup.clone();
        let founders = Self::of_founders(&voters, EngineKind::HotStuff, 0);
        Self { epoch, vacancies, newcomers, clients, ..founders }
    }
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
            && usize::from(self.vacancies) <= self.newcomers.len()
            && self.clients.len() <= CLIENTS_MAX
    }

    /// Members that sign must have equal rosters, though their files may have other addresses. So
    /// each founder's own counts.
    pub(crate) fn take_address(&mut self, founder: PeerId, its: &Self) {
        let others = Vec::from_iter(self.members().map(|it| it.address.to_ascii_lowercase()));
        let is_fit =
            |it: &str| it.len() <= ADDRESS_BYTES_MAX && !others.contains(&it.to_ascii_lowercase());
        let own = its.members().filter(|it| it.id == founder && is_fit(&it.address));
        let ours = self.voters.iter_mut().filter(|it| it.contact.id == founder);
        ours.zip(own).for_each(|(ours, own)| ours.contact.address.clone_from(&own.address));
    }

    pub(crate) fn is_signed(&self) -> bool {
        self.engine == EngineKind::HotStuff
    }

    pub(crate) fn lineup(&self) -> Lineup {
        let voters = self.voters.iter().map(|voter| voter.contact.clone()).collect();
        let (newcomers, clients) = (self.newcomers.clone(), self.clients.clone());
        Lineup { epoch: self.epoch, voters, vacancies: self.vacancies, newcomers, clients }
    }

    pub(crate) fn liars(&self) -> usize {
        self.seat(0).liars()
    }

    pub(crate) fn seat(&self, place: usize) -> Seat {
        match self.is_signed() {
            true => Seat::among_liars(place, self.voters.len(), self.vacancies.into()),
            false => Seat::new(place, self.voters.len()),
        }
    }

    pub(crate) fn disk_of(&self, id: PeerId) -> Option<DiskId> {
        self.voters.iter().find(|voter| voter.contact.id == id)?.disk
    }

    pub(crate) fn is_newcomer(&self, id: PeerId) -> bool {
        self.newcomers.iter().any(|newcomer| newcomer.id == id)
    }

    /// One that is no member sits behind all that are.
    pub(crate) fn seat_of(&self, id: PeerId) -> Seat {
        self.seat(self.members().take_while(|member| member.id != id).count())
    }

    /// The next roster, but for its `since`. `None` if this one is as the amendment wants it.
    pub(crate) fn amended(&self, amendment: &Amendment) -> Result<Option<Self>, Refusal> {
        let mut next = Self { epoch: self.epoch + 1, leaver: None, ..self.clone() };
        match amendment {
            Amendment::Ordered(change, _) if self.has_had(change) => return Ok(None),
            Amendment::Ordered(change, _) => next.change(change)?,
            &Amendment::Promote(id, disk) => {
                let newcomer = next.newcomers.extract_if(.., |it| it.id == id).next();
                let contact = newcomer.ok_or(Refusal::Unknown)?;
                next.voters.push(Voter { contact, disk: Some(disk) });
                next.vacancies = next.vacancies.saturating_sub(1);
            }
            &Amendment::Upgrade(version) if version <= self.version => return Ok(None),
            &Amendment::Upgrade(version) => next.version = version,
        }
        next.vacancies = next.vacancies.min(next.newcomers.len() as u8);
        let has_floor = self.is_signed() && self.version >= Version::V2;
        if has_floor && next.seats() < self.seats().min(HOTSTUFF_MEMBERS_MIN) {
            return Err(Refusal::TooFewSeats);
        }
        next.is_well_formed().then_some(Some(next)).ok_or(Refusal::Full)
    }

    fn seats(&self) -> usize {
        self.voters.len() + usize::from(self.vacancies)
    }

    fn has_had(&self, change: &Change) -> bool {
        match change {
            Change::Add(new) | Change::Replace(_, new) => {
                self.removed.contains(&new.id) || self.members().any(|it| it.id == new.id)
            }
            Change::Remove(id) => self.removed.contains(id),
            Change::Engine(kind) => *kind == self.engine,
            Change::Admit(client) => self.clients.contains(client),
            Change::Revoke(name) => self.clients.iter().all(|client| client.name != *name),
        }
    }

    fn change(&mut self, change: &Change) -> Result<(), Refusal> {
        match change {
            Change::Add(new) => self.add(new)?,
            Change::Remove(id) => self.remove(*id)?,
            Change::Replace(id, new) => {
                let bears_liars = self.liars() > 0;
                self.remove(*id).and(self.add(new))?;
                self.vacancies += u8::from(bears_liars && self.leaver.is_some());
            }
            Change::Engine(kind) if self.is_signed() || *kind == EngineKind::HotStuff => {
                return Err(Refusal::OtherTrust);
            }
            Change::Engine(kind) => self.engine = *kind,
            Change::Admit(_) if !self.is_signed() => return Err(Refusal::OtherTrust),
            Change::Admit(new) => {
                let clashes = |old: &&ClientKey| {
                    old.name.eq_ignore_ascii_case(&new.name)
                        || ClientId::of(&old.key) == ClientId::of(&new.key)
                };
                if let Some(old) = self.clients.iter().find(clashes) {
                    return Err(Refusal::Taken(format!("client {}", old.name)));
                }
                self.clients.push(new.clone());
            }
            Change::Revoke(name) => self.clients.retain(|client| client.name != *name),
        }
        Ok(())
    }

    fn add(&mut self, new: &Contact) -> Result<(), Refusal> {
        let key = |contact: &Contact| contact.key.as_ref().map(PublicKey::ed25519);
        let clashes = |old: &&Contact| {
            old.name.eq_ignore_ascii_case(&new.name)
                || old.address.eq_ignore_ascii_case(&new.address)
                || (key(new).is_some() && key(new) == key(old))
        };
        if let Some(old) = self.members().find(clashes) {
            return Err(Refusal::Taken(format!("member {}", old.name)));
        }
        self.newcomers.push(new.clone());
        (new.key.is_some() == self.is_signed()).then_some(()).ok_or(Refusal::OtherTrust)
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
        Contact { id: PeerId(id), name: format!("m{id}"), address: format!("host:{id}"), key: None }
    }

    fn after(roster: &Roster, change: Change) -> Result<Option<Roster>, Refusal> {
        roster.amended(&Amendment::Ordered(change, None))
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
    fn no_removal_takes_hotstuff_below_four_seats_but_one_that_version_1_has_logged() {
        let five = Roster::of_founders(&[0, 1, 2, 3, 4].map(contact), EngineKind::HotStuff, 0);
        let four = after(&five, Change::Remove(PeerId(4))).unwrap().unwrap();
        assert_eq!(after(&four, Change::Remove(PeerId(3))), Err(Refusal::TooFewSeats));
        let old = Roster { version: Version::V1, ..four };
        assert_eq!(after(&old, Change::Remove(PeerId(3))).unwrap().unwrap().voters.len(), 3);
    }

    #[test]
    fn a_change_that_makes_no_sense_is_refused() {
        let (one, thirteen) = ([contact(0)], Vec::from_iter((0..13).map(contact)));
        let namesake = Contact { name: "M0".into(), ..contact(1) };
        for (founders, change, refusal) in [
            (&one[..], Change::Remove(PeerId(0)), Refusal::LastVoter),
            (&one, Change::Replace(PeerId(0), contact(1)), Refusal::LastVoter),
            (&one, Change::Remove(PeerId(1)), Refusal::Unknown),
            (&one, Change::Add(namesake), Refusal::Taken("member m0".into())),
            (&one, Change::Engine(EngineKind::HotStuff), Refusal::OtherTrust),
            (&thirteen, Change::Add(contact(13)), Refusal::Full),
        ] {
            assert_eq!(
                after(&Roster::of_founders(founders, EngineKind::QuePaxa, 0), change),
                Err(refusal)
            );
        }
    }
}
