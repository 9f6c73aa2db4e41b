//! Several members' signatures on one statement.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::bls;
use super::keys::Signature;
use crate::{MemberIndex, MemberSet, PublicKey, Scheme, SigningDomain, Statement, Verifier};

/// The signatures in the order of their signers, or their aggregate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    signers: MemberSet,
    signatures: Signature,
}

impl Certificate {
    /// Who is said to have signed.
    pub(crate) fn signers(&self) -> MemberSet {
        self.signers
    }
}

/// The keys of an epoch's voters, in the order of their indexes.
#[derive(Clone, Debug)]
pub struct Keyring {
    domain: SigningDomain,
    keys: Vec<Verifier>,
}

impl Keyring {
    /// Checks each key once.
    pub fn new<'a>(keys: impl IntoIterator<Item = &'a PublicKey>, domain: SigningDomain) -> Self {
        Self { domain, keys: keys.into_iter().map(|key| Verifier::new(key, domain)).collect() }
    }

    /// The key of a voter.
    pub fn key(&self, member: MemberIndex) -> Option<&Verifier> {
        self.keys.get(member.index())
    }

    /// Whether `member` has signed `statement`.
    pub fn verify_one(
        &self,
        member: MemberIndex,
        statement: &Statement,
        signature: &Signature,
    ) -> bool {
        self.key(member).is_some_and(|key| key.verify(statement, signature))
    }

    /// Whether all the certificate's signers have signed `statement`, and they are `needed` or more.
    pub fn verify(&self, statement: &Statement, certificate: &Certificate, needed: usize) -> bool {
        let Certificate { signers, signatures: Signature(bytes) } = certificate;
        let keys: Option<Vec<_>> = signers.iter().map(|member| self.key(member)).collect();
        let Some(keys) = keys.filter(|keys| keys.len() >= needed.max(1)) else { return false };
        let scheme = self.domain.scheme.for_topic(statement.topic);
        if scheme == Scheme::Bls {
            let keys: Option<Vec<_>> = keys.iter().map(|key| key.bls).collect();
            let message = statement.bytes(self.domain.cluster);
            return keys.is_some_and(|keys| bls::verify(&keys, &message, bytes));
        }
        let signatures = bytes.chunks(scheme.signature_bytes());
        signatures.len() == keys.len()
            && keys.iter().zip(signatures).all(|(key, it)| key.verify_bytes(statement, it))
    }

    /// Joins signatures that have been checked, into one certificate if that is valid. Byzantine members can have
    /// BLS keys that cancel each other, whose signatures count only apart.
    pub(crate) fn join_checked(
        &self,
        statement: &Statement,
        shares: &[(MemberIndex, &Signature)],
    ) -> Vec<Certificate> {
        let join =
            |shares: &[_]| self.join(statement, shares.iter().copied()).expect("each is checked");
        let whole = join(shares);
        match self.domain.scheme != Scheme::Bls || self.verify(statement, &whole, 1) {
            true => vec![whole],
            false => shares.chunks(1).map(join).collect(),
        }
    }

    /// Joins signatures on `statement`, without checking them. `None` if one is no signature at all.
    pub fn join<'a>(
        &self,
        statement: &Statement,
        shares: impl IntoIterator<Item = (MemberIndex, &'a Signature)>,
    ) -> Option<Certificate> {
        let shares = BTreeMap::from_iter(shares);
        let parts = shares.values().map(|signature| &signature.0[..]);
        let bytes = if self.domain.scheme.for_topic(statement.topic) == Scheme::Bls {
            bls::aggregate(&Vec::from_iter(parts))?
        } else {
            parts.flatten().copied().collect()
        };
        Some(Certificate { signers: shares.into_keys().collect(), signatures: Signature(bytes) })
    }
}

/// One member's signature, which is checked by itself only if the whole fails.
#[derive(Clone, Debug)]
struct Share {
    signature: Signature,
    is_checked: bool,
}

/// Gathers signatures on one statement, and checks none until there are enough.
#[derive(Clone, Debug)]
pub struct SignatureCollector {
    statement: Statement,
    shares: BTreeMap<MemberIndex, Share>,
}

impl SignatureCollector {
    /// An empty one.
    pub fn new(statement: Statement) -> Self {
        Self { statement, shares: BTreeMap::new() }
    }

    /// Takes a member's first signature. One's own `is_checked` already.
    pub fn add(&mut self, member: MemberIndex, signature: Signature, is_checked: bool) {
        self.shares.entry(member).or_insert(Share { signature, is_checked });
    }

    /// The certificate, if `needed` signatures are good. Those that are not get dropped, and their
    /// senders are added to `forgers`.
    pub fn certify(
        &mut self,
        keyring: &Keyring,
        needed: usize,
        forgers: &mut MemberSet,
    ) -> Option<Certificate> {
        let statement = self.statement;
        let join = |shares: &BTreeMap<MemberIndex, Share>| {
            let first = shares.iter().take(needed).map(|(&member, it)| (member, &it.signature));
            (shares.len() >= needed).then(|| keyring.join(&statement, first))
        };
        let hopeful = join(&self.shares)?;
        // One pairing serves all, unless somebody has lied.
        if keyring.domain.scheme.for_topic(statement.topic) == Scheme::Bls
            && let Some(whole) = hopeful.filter(|it| keyring.verify(&statement, it, needed))
        {
            return Some(whole);
        }
        self.shares.retain(|&member, share| {
            share.is_checked =
                share.is_checked || keyring.verify_one(member, &statement, &share.signature);
            if !share.is_checked {
                forgers.insert(member);
            }
            share.is_checked
        });
        join(&self.shares)?
    }
}
