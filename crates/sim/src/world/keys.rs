//! The keys of a simulated HotStuff cluster. Each is made from its holder's number.

use hedgerow_consensus::{EngineKind, Realm, Signer};
use hedgerow_replica::{Change, ClientKey, Contact, Lineup, Trust};

use super::{CLUSTER, Setup, World};

const ADMINISTRATOR: usize = 254;
pub(super) const CLIENT: usize = 255;

impl Setup {
    pub(super) fn realm(&self) -> Option<Realm> {
        (self.engine == EngineKind::HotStuff)
            .then_some(Realm { cluster: CLUSTER, scheme: self.scheme })
    }

    pub(super) fn signer(&self, holder: usize) -> Option<Signer> {
        Some(Signer::new([holder as u8; 32], self.realm()?))
    }

    pub(super) fn with_key(&self, contact: Contact) -> Contact {
        Contact { key: self.signer(contact.id.0 as usize).map(|it| it.public_key()), ..contact }
    }

    pub(super) fn founders(&self) -> Vec<Contact> {
        (0..self.members).map(|host| self.with_key(World::contact(host))).collect()
    }

    pub(super) fn first_lineup(&self) -> Option<Lineup> {
        let client = ClientKey { name: "default".into(), key: self.signer(CLIENT)?.public_key() };
        Some(Lineup {
            epoch: 1,
            voters: self.founders(),
            clients: vec![client],
            ..Lineup::default()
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
    pub(super) fn trust_of(&self, member: usize) -> Option<Trust> {
        let lineup = match member < self.setup.members {
            true => self.setup.first_lineup()?,
            false => self.lineage.as_ref()?.latest().clone(),
        };
        let (rule, administrator) =
            (self.setup.commit_rule, self.setup.administrator()?.public_key());
        Some(Trust { signer: self.setup.signer(member)?, rule, administrator, lineup })
    }
}
