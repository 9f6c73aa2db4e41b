//! Who may be believed in an epoch, and how that follows from the epoch before.

use hedgerow_consensus::{
    Certificate, Keyring, MemberId, PublicKey, Realm, Seat, Statement, Topic, digest_of,
};
use serde::{Deserialize, Serialize};

use crate::{Contact, PeerId};

/// How many client keys a cluster takes. Any number of proxies may share one.
pub const CLIENTS_MAX: usize = 64;

/// The start of a client's public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientId(pub u64);

impl ClientId {
    /// That of `key`.
    pub fn of(key: &PublicKey) -> Self {
        Self(u64::from_be_bytes(*key.ed25519().first_chunk().expect("a key is longer")))
    }
}

/// A key that may sign commands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientKey {
    /// What the administrator calls it.
    pub name: String,
    /// The key.
    pub key: PublicKey,
}

/// The public part of a roster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineup {
    /// A cluster is founded in epoch 1.
    pub epoch: u32,
    /// In the order of their seats.
    pub voters: Vec<Contact>,
    /// The seats of voters that are being replaced.
    pub vacancies: u8,
    /// The members that have no vote yet.
    pub newcomers: Vec<Contact>,
    /// Whose commands are run.
    pub clients: Vec<ClientKey>,
}

impl Lineup {
    /// The voters, and then the newcomers.
    pub fn members(&self) -> impl Iterator<Item = &Contact> {
        self.voters.iter().chain(&self.newcomers)
    }

    /// How many voters may lie.
    pub fn liars(&self) -> usize {
        Seat::among_liars(0, self.voters.len(), self.vacancies.into()).liars()
    }

    pub(crate) fn admits(&self, client: ClientId) -> bool {
        self.clients.iter().any(|it| ClientId::of(&it.key) == client)
    }

    pub(crate) fn seat_of(&self, id: PeerId) -> Option<MemberId> {
        self.voters.iter().position(|voter| voter.id == id).map(|at| MemberId(at as u8))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.voters.iter().map(|voter| voter.key.as_ref().expect("members that sign have keys"))
    }

    /// For all but votes.
    pub(crate) fn keyring(&self, realm: Realm) -> Keyring {
        Keyring::new(self.keys(), realm.plain())
    }

    pub(crate) fn statement(&self) -> Statement {
        let epoch = self.epoch.wrapping_sub(1);
        Statement { epoch, topic: Topic::Handover, slot: (0, 0), digest: digest_of(self) }
    }
}

/// A lineup, signed by more voters of the epoch before than may lie.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    pub(crate) lineup: Lineup,
    pub(crate) certificate: Certificate,
}

impl Handover {
    pub(crate) const PER_PAGE: usize = 8;
}

/// Something that no honest member would have sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent something that is forged")]
pub struct Forged;

/// The latest lineup that is known to be true.
#[derive(Clone, Debug)]
pub struct Lineage {
    realm: Realm,
    lineup: Lineup,
    keyring: Keyring,
    /// The epoch before, and how many of its voters may lie. All that are honest may still be in it.
    before: Option<(Keyring, usize)>,
}

impl Lineage {
    /// Starts from a lineup that is trusted.
    pub fn new(lineup: Lineup, realm: Realm) -> Self {
        Self { realm, keyring: lineup.keyring(realm), lineup, before: None }
    }

    /// The lineup.
    pub fn latest(&self) -> &Lineup {
        &self.lineup
    }

    /// Where its voters' signatures count.
    pub fn realm(&self) -> Realm {
        self.realm
    }

    pub(crate) fn keyring(&self) -> &Keyring {
        &self.keyring
    }

    /// The keys of an epoch's voters, if they are known, and how many signatures include an honest one.
    pub(crate) fn witnesses(&self, epoch: u32) -> Option<(&Keyring, usize)> {
        match self.lineup.epoch.checked_sub(epoch)? {
            0 => Some((&self.keyring, self.lineup.liars() + 1)),
            1 => self.before.as_ref().map(|(keyring, liars)| (keyring, liars + 1)),
            _ => None,
        }
    }

    /// Whether more voters than may lie have signed `statement`.
    pub(crate) fn vouches_for(&self, statement: &Statement, certificate: &Certificate) -> bool {
        let witnesses = self.witnesses(statement.epoch);
        witnesses.is_some_and(|(keyring, needed)| keyring.verify(statement, certificate, needed))
    }

    /// Takes one that is trusted, if it is later.
    pub(crate) fn skip_to(&mut self, lineup: Lineup) {
        if lineup.epoch > self.lineup.epoch {
            let is_next = lineup.epoch == self.lineup.epoch + 1;
            let Self { lineup, keyring, .. } =
                std::mem::replace(self, Self::new(lineup, self.realm));
            self.before = is_next.then(|| (keyring, lineup.liars()));
        }
    }

    /// Follows the handovers that lead on from here, and returns whether there were any.
    pub fn follow(&mut self, handovers: &[Handover]) -> Result<bool, Forged> {
        let before = self.lineup.epoch;
        for Handover { lineup, certificate } in handovers {
            if lineup.epoch == self.lineup.epoch + 1 {
                self.vouches_for(&lineup.statement(), certificate).then_some(()).ok_or(Forged)?;
                self.skip_to(lineup.clone());
            }
        }
        Ok(self.lineup.epoch > before)
    }
}
