//! The keys of a simulated HotStuff cluster. Each is made from its holder's number.

use hedgerow_consensus::{EngineKind, Signer, SigningDomain};
use hedgerow_replica::{ByzantineConfig, Change, ClientKey, Contact, ValidatorSet};

use super::{CLUSTER, Setup, World};

const ADMINISTRATOR: usize = 254;
pub(super) const CLIENT: usize = 255;

impl Setup {
    pub(super) fn domain(&self) -> Option<SigningDomain> {
        (self.engine == EngineKind::HotStuff)
            .then_some(SigningDomain { cluster: CLUSTER, scheme: self.scheme })
    }

    pub(super) fn signer(&self, holder: usize) -> Option<Signer> {
        Some(Signer::new([holder as u8; 32], self.domain()?))
    }

    pub(super) fn with_key(&self, contact: Contact) -> Contact {
        Contact { key: self.signer(contact.id.0 as usize).map(|it| it.public_key()), ..contact }
    }

    pub(super) fn founders(&self) -> Vec<Contact> {
        (0..self.members).map(|host| self.with_key(World::contact(host))).collect()
    }

    pub(super) fn first_validator_set(&self) -> Option<ValidatorSet> {
        let client = ClientKey { name: "default".into(), key: self.signer(CLIENT)?.public_key() };
        Some(ValidatorSet {
            epoch: 1,
            voters: self.founders(),
            clients: vec![client],
            ..ValidatorSet::default()
        })
    }

    pub(super) fn administrator(&self) -> Option<Signer> {
        self.signer(ADMINISTRATOR)
    }

    /// The same change, for members that have keys.
    pub(super) fn with_keys(&self, change: Change) -> Change {
        match change {
            Change::Add(new) => Change::Add(self.with_key(new)),
            Change::Replace(old, new) => Change::Replace(old, self.with_key(new)),
            other => other,
        }
    }
}

impl World {
    pub(super) fn byzantine_config_of(&self, member: usize) -> Option<ByzantineConfig> {
        let validator_set = match member < self.setup.members {
            true => self.setup.first_validator_set()?,
            false => self.light_client.as_ref()?.latest().clone(),
        };
        let (rule, administrator) =
            (self.setup.commit_rule, self.setup.administrator()?.public_key());
        Some(ByzantineConfig {
            signer: self.setup.signer(member)?,
            rule,
            administrator,
            validator_set,
        })
    }
}
