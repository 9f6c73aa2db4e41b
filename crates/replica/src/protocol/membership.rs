//! Who the members are and which engine they run, and how that changes.
//!
//! A change is a command like any other. The first one delivered ends its *epoch*, after the rest of
//! its cut. The next epoch has a fresh engine and fresh lanes, and its positions go on from there.
//! So no engine knows of membership, and its quorums never change under it.

use std::collections::BTreeMap;

use hedgerow_consensus::{EngineKind, LogPosition, MEMBERS_MAX, PublicKey, QuorumConfig};
use hedgerow_machine::Version;
use serde::{Deserialize, Serialize};

use super::change::{Change, ConfigChange, Refusal};
use super::ids::{AdmissionNumber, ClientId, ClientKey, Contact, DiskId, EpochNumber, MemberId};
use super::validators::{CLIENTS_MAX, ValidatorSet};

/// A member that has a vote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Voter {
    pub(crate) contact: Contact,
    /// The disk that holds its promises. `None` only while the founders meet.
    pub(crate) disk: Option<DiskId>,
}

/// The configuration of one epoch. The default is *blank*: a member has it until it has any state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Membership {
    pub(crate) epoch: EpochNumber,
    /// The last position of the epoch before.
    pub(crate) since: LogPosition,
    pub(crate) engine: EngineKind,
    /// The voters, in the order of their indexes.
    pub(crate) voters: Vec<Voter>,
    /// The members that follow the log, and get a vote once they have caught up.
    pub(crate) learners: Vec<Contact>,
    /// The voter that this epoch does without. It may be alone in knowing that, so it serves
    /// its peers until they have decided something.
    pub(crate) leaver: Option<Contact>,
    /// Every member that was ever removed.
    pub(crate) removed: Vec<MemberId>,
    /// How many voters learners are to replace. They still count towards a Byzantine quorum's size.
    pub(crate) vacancies: u8,
    /// The keys that may sign commands.
    pub(crate) clients: Vec<ClientKey>,
    pub(crate) version: Version,
    /// Whether the administrator keeps the version from rising.
    pub(crate) is_version_held: bool,
    /// The learners that have been taken back after losing their data, and the disks that they start anew on.
    pub(crate) readmitted: BTreeMap<MemberId, DiskId>,
    /// How often that has happened.
    pub(crate) admissions: AdmissionNumber,
    /// The learners that get no vote until the administrator says so.
    pub(crate) held: Vec<MemberId>,
}

impl From<&ValidatorSet> for Membership {
    fn from(validators: &ValidatorSet) -> Self {
        let ValidatorSet { epoch, voters, vacancies, learners, clients } = validators.clone();
        let founders = Self::of_founders(&voters, EngineKind::HotStuff, 0);
        Self { epoch, vacancies, learners, clients, ..founders }
    }
}

impl Membership {
    pub(crate) fn of_founders(
        founders: &[Contact],
        engine: EngineKind,
        since: LogPosition,
    ) -> Self {
        let voters = founders.iter().cloned().map(|contact| Voter { contact, disk: None });
        Self { epoch: 1, since, engine, voters: voters.collect(), ..Self::default() }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.epoch == 0
    }

    /// The voters, and then the learners.
    pub(crate) fn members(&self) -> impl Iterator<Item = &Contact> {
        self.voters.iter().map(|voter| &voter.contact).chain(&self.learners)
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.members().count() <= MEMBERS_MAX
            && usize::from(self.vacancies) <= self.learners.len()
            && self.clients.len() <= CLIENTS_MAX
            && self.readmitted.len() <= self.learners.len()
            && self.held.len() <= self.learners.len()
    }

    /// Whether the epoch is of version 1, whose logs are only replayed. Nothing new may happen under
    /// its rules.
    pub(crate) fn is_migrating(&self) -> bool {
        self.version < Version::V2
    }

    pub(crate) fn validator_set(&self) -> ValidatorSet {
        ValidatorSet {
            epoch: self.epoch,
            voters: self.voters.iter().map(|voter| voter.contact.clone()).collect(),
            vacancies: self.vacancies,
            learners: self.learners.clone(),
            clients: self.clients.clone(),
        }
    }

    /// The quorums, where it does not matter which member asks.
    pub(crate) fn quorums(&self) -> QuorumConfig {
        self.engine.quorums(0, self.voters.len(), self.vacancies.into())
    }

    /// The quorums as `member` sees them. One that is no member has an index behind all that are.
    pub(crate) fn quorums_for(&self, member: MemberId) -> QuorumConfig {
        let index = self.members().take_while(|other| other.id != member).count();
        self.engine.quorums(index, self.voters.len(), self.vacancies.into())
    }

    /// The disk that a member is known by. That of a learner is known only if it has been readmitted.
    pub(crate) fn disk_of(&self, id: MemberId) -> Option<DiskId> {
        self.voter(id).map_or_else(|| self.readmitted.get(&id).copied(), |voter| voter.disk)
    }

    pub(crate) fn voter(&self, id: MemberId) -> Option<&Voter> {
        self.voters.iter().find(|voter| voter.contact.id == id)
    }

    pub(crate) fn is_learner(&self, id: MemberId) -> bool {
        self.learners.iter().any(|learner| learner.id == id)
    }

    /// The next membership, but for its `since`. `None` if the change would do nothing.
    pub(crate) fn after(&self, change: &ConfigChange) -> Result<Option<Self>, Refusal> {
        let mut next = Self { epoch: self.epoch + 1, leaver: None, ..self.clone() };
        match change {
            ConfigChange::Requested { change, .. } if self.has_had(change) => return Ok(None),
            ConfigChange::Requested { change, .. } => next.change(change)?,
            &ConfigChange::Promote { learner, disk } => {
                let contact = next.learners.extract_if(.., |it| it.id == learner).next();
                let is_known_disk = self.disk_of(learner).is_none_or(|known| known == disk);
                let may_vote = is_known_disk && !self.held.contains(&learner);
                let contact = contact.filter(|_| may_vote).ok_or(Refusal::Unknown)?;
                next.voters.push(Voter { contact, disk: Some(disk) });
                next.vacancies = next.vacancies.saturating_sub(1);
            }
            &ConfigChange::Upgrade(version) => {
                if version <= self.version || (self.is_version_held && !self.is_migrating()) {
                    return Ok(None);
                }
                next.version = version;
            }
            &ConfigChange::Readmit { member, disk } if self.disk_of(member) == Some(disk) => {
                return Ok(None);
            }
            &ConfigChange::Readmit { member, disk } => next.readmit(member, disk)?,
        }
        next.readmitted.retain(|&id, _| next.learners.iter().any(|learner| learner.id == id));
        next.held.retain(|&id| next.learners.iter().any(|learner| learner.id == id));
        next.vacancies = next.vacancies.min(next.learners.len() as u8);
        next.is_well_formed().then_some(Some(next)).ok_or(Refusal::Full)
    }

    fn has_had(&self, change: &Change) -> bool {
        match change {
            Change::Add(new) | Change::AddHeld(new) | Change::Replace(_, new) => {
                self.removed.contains(&new.id) || self.members().any(|it| it.id == new.id)
            }
            Change::Remove(id) => self.removed.contains(id),
            Change::Engine(kind) => *kind == self.engine,
            Change::Admit(client) => self.clients.contains(client),
            Change::Revoke(name) => self.clients.iter().all(|client| client.name != *name),
            Change::HoldVersion => self.is_version_held,
            Change::ReleaseVersion => !self.is_version_held,
            Change::Release(id) => !self.held.contains(id),
            Change::Rename(id, name) => self.members().any(|it| it.id == *id && it.name == *name),
            Change::Move(id, to) => self.members().any(|it| it.id == *id && it.address == *to),
        }
    }

    fn change(&mut self, change: &Change) -> Result<(), Refusal> {
        match change {
            Change::Add(new) => self.add(new)?,
            Change::Remove(id) => self.remove(*id)?,
            Change::Replace(id, new) => {
                // Without a vacancy, fewer members could lie until the learner has its vote.
                let needs_vacancy = self.quorums().max_byzantine() > 0;
                self.remove(*id).and(self.add(new))?;
                self.vacancies += u8::from(needs_vacancy && self.leaver.is_some());
            }
            Change::Engine(kind) => self.engine = *kind,
            Change::Admit(new) => self.admit(new)?,
            Change::Revoke(name) => self.clients.retain(|client| client.name != *name),
            Change::HoldVersion => self.is_version_held = true,
            Change::ReleaseVersion => self.is_version_held = false,
            Change::AddHeld(new) => self.add(new).map(|()| self.held.push(new.id))?,
            Change::Release(id) => self.held.retain(|held| held != id),
            Change::Rename(id, name) => self.update(*id, |it| it.name.clone_from(name))?,
            Change::Move(id, to) => self.update(*id, |it| it.address.clone_from(to))?,
        }
        Ok(())
    }

    fn admit(&mut self, new: &ClientKey) -> Result<(), Refusal> {
        let clashes = |old: &&ClientKey| {
            old.name.eq_ignore_ascii_case(&new.name)
                || ClientId::of(&old.key) == ClientId::of(&new.key)
        };
        if let Some(old) = self.clients.iter().find(clashes) {
            return Err(Refusal::Taken(format!("client {}", old.name)));
        }
        self.clients.push(new.clone());
        Ok(())
    }

    /// Refuses a contact that shares anything with another member.
    fn check_unique(&self, new: &Contact) -> Result<(), Refusal> {
        let key = |contact: &Contact| contact.key.as_ref().map(PublicKey::ed25519);
        let clashes = |old: &&Contact| {
            old.name.eq_ignore_ascii_case(&new.name)
                || old.address.eq_ignore_ascii_case(&new.address)
                || (key(new).is_some() && key(new) == key(old))
        };
        let other = self.members().filter(|old| old.id != new.id).find(clashes);
        other.map_or(Ok(()), |old| Err(Refusal::Taken(format!("member {}", old.name))))
    }

    fn add(&mut self, new: &Contact) -> Result<(), Refusal> {
        self.check_unique(new)?;
        self.learners.push(new.clone());
        Ok(())
    }

    fn update(&mut self, id: MemberId, edit: impl Fn(&mut Contact)) -> Result<(), Refusal> {
        let mut new = self.members().find(|it| it.id == id).ok_or(Refusal::Unknown)?.clone();
        edit(&mut new);
        self.check_unique(&new)?;
        let voters = self.voters.iter_mut().map(|voter| &mut voter.contact);
        voters.chain(&mut self.learners).filter(|it| it.id == id).for_each(edit);
        Ok(())
    }

    fn readmit(&mut self, id: MemberId, disk: DiskId) -> Result<(), Refusal> {
        let voter = self.voters.extract_if(.., |it| it.contact.id == id).next();
        self.learners.extend(voter.map(|voter| voter.contact));
        if !self.is_learner(id) {
            return Err(Refusal::Unknown);
        }
        self.readmitted.insert(id, disk);
        self.admissions = self.admissions.checked_add(1).ok_or(Refusal::Full)?;
        if self.voters.is_empty() { Err(Refusal::LastVoter) } else { Ok(()) }
    }

    fn remove(&mut self, id: MemberId) -> Result<(), Refusal> {
        let voter = self.voters.extract_if(.., |it| it.contact.id == id).next();
        self.leaver = voter.map(|voter| voter.contact);
        if self.leaver.is_none() && !self.is_learner(id) {
            return Err(Refusal::Unknown);
        }
        self.learners.retain(|learner| learner.id != id);
        self.removed.push(id);
        if self.voters.is_empty() { Err(Refusal::LastVoter) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::tests::{contact, requested};

    fn founded(members: u64) -> Membership {
        Membership::of_founders(&Vec::from_iter((0..members).map(contact)), EngineKind::QuePaxa, 0)
    }

    #[test]
    fn a_change_that_is_repeated_does_nothing() {
        let twin = Contact { id: MemberId(9), ..contact(1) };
        let changes = [
            Change::Add(contact(2)),
            Change::Remove(MemberId(0)),
            Change::Replace(MemberId(1), twin),
            Change::Engine(EngineKind::Racs),
            Change::HoldVersion,
            Change::AddHeld(contact(2)),
            Change::Rename(MemberId(1), contact(2).name),
            Change::Move(MemberId(1), contact(2).address),
        ];
        for change in changes.map(requested) {
            let next = founded(2).after(&change).unwrap().unwrap();
            assert_eq!((next.epoch, next.after(&change)), (2, Ok(None)));
        }
    }

    #[test]
    fn a_change_that_makes_no_sense_is_refused() {
        let namesake = Contact { name: "M0".into(), ..contact(1) };
        for (members, change, refusal) in [
            (1, Change::Remove(MemberId(0)), Refusal::LastVoter),
            (1, Change::Replace(MemberId(0), contact(1)), Refusal::LastVoter),
            (1, Change::Remove(MemberId(1)), Refusal::Unknown),
            (1, Change::Add(namesake), Refusal::Taken("member m0".into())),
            (1, Change::Move(MemberId(1), contact(1).address), Refusal::Unknown),
            (2, Change::Rename(MemberId(1), contact(0).name), Refusal::Taken("member m0".into())),
            (13, Change::Add(contact(13)), Refusal::Full),
        ] {
            assert_eq!(founded(members).after(&requested(change)), Err(refusal));
        }
    }

    #[test]
    fn a_readmitted_member_gets_its_vote_back_only_on_the_disk_that_it_was_admitted_with() {
        let (member, disk) = (MemberId(1), 7);
        let readmit = ConfigChange::Readmit { member, disk };
        let next = founded(3).after(&readmit).unwrap().unwrap();
        assert!(next.is_learner(member) && next.admissions == 1);
        assert_eq!(next.after(&readmit), Ok(None));
        let promote = |disk| next.after(&ConfigChange::Promote { learner: member, disk });
        assert_eq!(promote(8), Err(Refusal::Unknown));
        assert_eq!(promote(disk).unwrap().unwrap().after(&readmit), Ok(None));
        let removed = founded(3).after(&requested(Change::Remove(member))).unwrap().unwrap();
        assert_eq!(removed.after(&readmit), Err(Refusal::Unknown));
    }

    #[test]
    fn a_held_learner_gets_no_vote_until_it_is_released() {
        let (learner, change) = (MemberId(3), |to: &Membership, it| to.after(&requested(it)));
        let promote = ConfigChange::Promote { learner, disk: 7 };
        let held = change(&founded(3), Change::AddHeld(contact(3))).unwrap().unwrap();
        assert_eq!(held.after(&promote), Err(Refusal::Unknown));
        assert_eq!(change(&held, Change::Remove(learner)).unwrap().unwrap().held, []);
        let released = change(&held, Change::Release(learner)).unwrap().unwrap();
        assert_eq!(change(&released, Change::Release(learner)), Ok(None));
        assert_eq!(released.after(&promote).unwrap().unwrap().voters.len(), 4);
    }

    /// A learner logs it, and may then go back to an earlier release.
    #[test]
    fn the_blank_membership_is_of_version_2_in_every_release() {
        assert_eq!(Membership::default().version, Version::V2);
    }

    #[test]
    fn a_hold_keeps_the_version_until_it_is_released_but_never_at_version_1() {
        let upgrade = ConfigChange::Upgrade(Version::LATEST.successor());
        let held = founded(3).after(&requested(Change::HoldVersion)).unwrap().unwrap();
        assert_eq!(held.after(&upgrade), Ok(None));
        let released = held.after(&requested(Change::ReleaseVersion)).unwrap().unwrap();
        assert_eq!(released.after(&upgrade).unwrap().unwrap().version, Version::LATEST.successor());
        let migrating = Membership { version: Version::V1, ..held };
        assert!(migrating.after(&ConfigChange::Upgrade(Version::V2)).unwrap().is_some());
    }
}
