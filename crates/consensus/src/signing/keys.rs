//! One holder's keys. A secret of 32 bytes is an Ed25519 key, and the seed of a BLS12-381 key.

use std::fmt;
use std::hash::Hasher;
use std::str::FromStr;

use ed25519_dalek::{Signer as _, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::bls;
use crate::members::INDEXES_MAX;
use crate::names::{UnknownName, choose};
use crate::{Statement, Topic};

/// How a quorum's signatures make a certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheme {
    /// A list of Ed25519 signatures.
    #[default]
    Ed25519,
    /// One BLS aggregate, whatever the number of signers.
    Bls,
    /// A list of hashes that anyone could forge. It makes simulations quick, and no name parses to it.
    #[doc(hidden)]
    Simulated,
}

impl Scheme {
    /// Whether this build can sign and check under the scheme. BLS needs the `bls` feature.
    pub fn is_built(self) -> bool {
        self != Self::Bls || bls::IS_BUILT
    }

    /// Only what is gathered into a quorum's certificate is worth a pairing.
    pub(super) fn for_topic(self, topic: Topic) -> Self {
        match topic {
            Topic::Vote | Topic::Timeout | Topic::Custody => self,
            _ if self == Self::Bls => Self::Ed25519,
            _ => self,
        }
    }

    pub(super) fn signature_bytes(self) -> usize {
        match self {
            Self::Ed25519 => 64,
            Self::Bls => 96,
            Self::Simulated => 8,
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["ed25519", "bls", "simulated"][*self as usize])
    }
}

impl FromStr for Scheme {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        choose("kind of certificate", &[Self::Ed25519, Self::Bls], name)
    }
}

/// Where a signature counts.
#[derive(Clone, Copy, Debug)]
pub struct SigningDomain {
    /// The cluster's id.
    pub cluster: u128,
    /// Its scheme.
    pub scheme: Scheme,
}

impl SigningDomain {
    /// For one that checks no votes, and so needs no BLS keys.
    pub fn plain(self) -> Self {
        Self { scheme: self.scheme.for_topic(Topic::SignedRequest), ..self }
    }
}

/// One signer's signature, or an aggregate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct Signature(pub(super) Vec<u8>);

impl TryFrom<Vec<u8>> for Signature {
    type Error = &'static str;

    /// Some are kept before they are checked.
    fn try_from(bytes: Vec<u8>) -> Result<Self, Self::Error> {
        let longest_list = INDEXES_MAX * Scheme::Ed25519.signature_bytes();
        (bytes.len() <= longest_list).then_some(Self(bytes)).ok_or("a signature is too long")
    }
}

/// The half of a key that may be shown. It is written in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey {
    ed25519: [u8; 32],
    /// The BLS key and the proof that its holder has the secret, or nothing.
    bls: Vec<u8>,
}

impl PublicKey {
    /// The Ed25519 key, which names the holder.
    pub fn ed25519(&self) -> [u8; 32] {
        self.ed25519
    }

    /// The same key, without what `scheme` has no use for.
    pub fn for_scheme(self, scheme: Scheme) -> Self {
        if scheme == Scheme::Bls { self } else { Self { bls: Vec::new(), ..self } }
    }

    /// Whether it has all that `scheme` needs, and that is sound.
    pub fn suits(&self, scheme: Scheme) -> bool {
        self.parse_ed25519().is_some() && (scheme != Scheme::Bls || self.parse_bls().is_some())
    }

    fn parse_ed25519(&self) -> Option<VerifyingKey> {
        VerifyingKey::from_bytes(&self.ed25519).ok().filter(|key| !key.is_weak())
    }

    fn parse_bls(&self) -> Option<bls::PublicKey> {
        bls::PublicKey::parse(&self.bls, &self.ed25519)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", hex::encode(self.ed25519), hex::encode(&self.bls))
    }
}

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = String::from_iter(text.split_whitespace());
        let bytes = hex::decode(digits).unwrap_or_default();
        let (&ed25519, bls) = bytes.split_first_chunk().ok_or("expected a public key")?;
        let key = Self { ed25519, bls: bls.into() };
        let scheme =
            if bls.is_empty() || !Scheme::Bls.is_built() { Scheme::Ed25519 } else { Scheme::Bls };
        key.suits(scheme).then_some(key).ok_or("the public key is damaged")
    }
}

fn simulate(key: &[u8; 32], message: &[u8]) -> [u8; 8] {
    let mut hasher = SipHasher13::new();
    [key, message].into_iter().for_each(|part| hasher.write(part));
    hasher.finish().to_le_bytes()
}

/// Signs for one holder in one cluster.
#[derive(Clone)]
pub struct Signer {
    domain: SigningDomain,
    ed25519: SigningKey,
    bls: Option<bls::SecretKey>,
}

impl Signer {
    /// `secret` must be random.
    pub fn new(secret: [u8; 32], domain: SigningDomain) -> Self {
        let bls = (domain.scheme == Scheme::Bls).then(|| bls::SecretKey::derive(&secret)).flatten();
        Self { domain, ed25519: SigningKey::from_bytes(&secret), bls }
    }

    /// Where its signatures count.
    pub fn domain(&self) -> SigningDomain {
        self.domain
    }

    /// What checks them.
    pub fn public_key(&self) -> PublicKey {
        let ed25519 = self.ed25519.verifying_key().to_bytes();
        let bls = self.bls.as_ref().map(|secret| secret.public_key_with_proof(&ed25519));
        PublicKey { ed25519, bls: bls.unwrap_or_default() }
    }

    /// The same statement always gets the same signature.
    pub fn sign(&self, statement: &Statement) -> Signature {
        let message = statement.bytes(self.domain.cluster);
        Signature(match (self.domain.scheme.for_topic(statement.topic), &self.bls) {
            (Scheme::Bls, Some(key)) => key.sign(&message),
            (Scheme::Simulated, _) => {
                simulate(self.ed25519.verifying_key().as_bytes(), &message).into()
            }
            _ => self.ed25519.sign(&message).to_bytes().into(),
        })
    }
}

#[cfg(all(test, feature = "bls"))]
impl Signer {
    /// A signer with the BLS key that cancels this one's.
    pub(super) fn negated(&self) -> Self {
        Self { bls: self.bls.as_ref().map(bls::SecretKey::negated), ..self.clone() }
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Signer").field("realm", &self.domain).finish_non_exhaustive()
    }
}

/// Checks one holder's signatures. With a key that is unsound, it takes none.
#[derive(Clone, Debug)]
pub struct Verifier {
    domain: SigningDomain,
    ed25519: Option<VerifyingKey>,
    pub(super) bls: Option<bls::PublicKey>,
}

impl Verifier {
    /// Under BLS this takes a pairing.
    pub fn new(key: &PublicKey, domain: SigningDomain) -> Self {
        let bls = (domain.scheme == Scheme::Bls).then(|| key.parse_bls()).flatten();
        Self { domain, ed25519: key.parse_ed25519(), bls }
    }

    /// Whether the holder has signed `statement`.
    pub fn verify(&self, statement: &Statement, signature: &Signature) -> bool {
        self.verify_bytes(statement, &signature.0)
    }

    pub(super) fn verify_bytes(&self, statement: &Statement, signature: &[u8]) -> bool {
        let message = statement.bytes(self.domain.cluster);
        match self.domain.scheme.for_topic(statement.topic) {
            Scheme::Bls => self.bls.is_some_and(|key| bls::verify(&[key], &message, signature)),
            Scheme::Simulated => {
                self.ed25519.is_some_and(|key| simulate(key.as_bytes(), &message) == signature)
            }
            // Only the strict rule gives one verdict everywhere.
            Scheme::Ed25519 => (self.ed25519.zip(signature.try_into().ok()))
                .is_some_and(|(key, signature)| key.verify_strict(&message, &signature).is_ok()),
        }
    }
}
