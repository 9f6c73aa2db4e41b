//! Who may be believed in an epoch of a HotStuff cluster, and how that follows from the epoch before.

use hedgerow_consensus::{
    Certificate, Keyring, MemberIndex, PublicKey, QuorumConfig, SigningDomain, Statement, Topic,
    digest_of,
};
use serde::{Deserialize, Serialize};

use super::ids::{ClientId, ClientKey, Contact, MemberId};

/// How many client keys a cluster takes. Any number of proxies may share one.
pub const CLIENTS_MAX: usize = 64;

/// Fewer members could not bear even one that lies.
pub const HOTSTUFF_MEMBERS_MIN: usize = 4;

/// The public part of a membership.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ValidatorSet {
    /// A cluster is founded in epoch 1.
    pub epoch: u32,
    /// The voters, in the order of their indexes.
    pub voters: Vec<Contact>,
    /// How many voters are being replaced.
    pub vacancies: u8,
    /// The members that have no vote yet.
    pub learners: Vec<Contact>,
    /// Whose commands are run.
    pub clients: Vec<ClientKey>,
}

impl ValidatorSet {
    /// The voters, and then the learners.
    pub fn members(&self) -> impl Iterator<Item = &Contact> {
        self.voters.iter().chain(&self.learners)
    }

    /// How many voters may lie.
    pub fn max_byzantine(&self) -> usize {
        QuorumConfig::byzantine(0, self.voters.len(), self.vacancies.into()).max_byzantine()
    }

    pub(crate) fn admits(&self, client: ClientId) -> bool {
        self.clients.iter().any(|it| ClientId::of(&it.key) == client)
    }

    pub(crate) fn index_of(&self, id: MemberId) -> Option<MemberIndex> {
        self.voters.iter().position(|voter| voter.id == id).map(|at| MemberIndex(at as u8))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.voters.iter().map(|voter| voter.key.as_ref().expect("members that sign have keys"))
    }

    /// The voters' keys, for checking anything but votes.
    pub(crate) fn keyring(&self, domain: SigningDomain) -> Keyring {
        Keyring::new(self.keys(), domain.plain())
    }

    pub(crate) fn statement(&self) -> Statement {
        let epoch = self.epoch.wrapping_sub(1);
        Statement { epoch, topic: Topic::EpochChangeProof, slot: (0, 0), digest: digest_of(self) }
    }
}

/// A validator set, signed by more voters of the epoch before than may lie.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EpochChangeProof {
    pub(crate) validator_set: ValidatorSet,
    pub(crate) certificate: Certificate,
}

impl EpochChangeProof {
    pub(crate) const PER_PAGE: usize = 8;
}
