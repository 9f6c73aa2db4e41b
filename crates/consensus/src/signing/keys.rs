//! One holder's keys. A secret of 32 bytes is an Ed25519 key, and the seed of a BLS12-381 key.

use std::fmt;
use std::hash::Hasher;
use std::str::FromStr;

use blst::BLST_ERROR::BLST_SUCCESS;
use blst::min_pk as bls;
use ed25519_dalek::{Signer as _, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use crate::members::SEATS_MAX;
use crate::names::{UnknownName, choose};
use crate::{Statement, Topic};

/// The suite with proofs of possession, from the IRTF's draft on BLS signatures.
pub(super) const BLS_DOMAIN: &[u8] = b"BLS_SIG_BLS12381G2_XMD:SHA-256_SSWU_RO_POP_";
const BLS_POSSESSION_DOMAIN: &[u8] = b"BLS_POP_BLS12381G2_XMD:SHA-256_SSWU_RO_POP_";
const BLS_KEY_BYTES: usize = 48;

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
pub struct Realm {
    /// The cluster's id.
    pub cluster: u128,
    /// Its scheme.
    pub scheme: Scheme,
}

impl Realm {
    /// For one that checks no votes, and so needs no BLS keys.
    pub fn plain(self) -> Self {
        Self { scheme: self.scheme.for_topic(Topic::Parcel), ..self }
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
        let longest_list = SEATS_MAX * Scheme::Ed25519.signature_bytes();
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

    /// Without the proof, a member could choose a key that cancels the others' in an aggregate.
    fn parse_bls(&self) -> Option<bls::PublicKey> {
        let (bytes, proof) = self.bls.split_at_checked(BLS_KEY_BYTES)?;
        let (key, proof) =
            (bls::PublicKey::key_validate(bytes).ok()?, bls::Signature::uncompress(proof).ok()?);
        let verdict = proof.verify(true, bytes, BLS_POSSESSION_DOMAIN, &self.ed25519, &key, false);
        (verdict == BLST_SUCCESS).then_some(key)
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
        let scheme = if bls.is_empty() { Scheme::Ed25519 } else { Scheme::Bls };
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
    realm: Realm,
    ed25519: SigningKey,
    bls: Option<bls::SecretKey>,
}

impl Signer {
    /// `secret` must be random.
    pub fn new(secret: [u8; 32], realm: Realm) -> Self {
        let derive = || {
            let seed = blake3::derive_key("hedgerow BLS key 1", &secret);
            bls::SecretKey::key_gen(&seed, &[]).expect("the seed is long enough")
        };
        let bls = (realm.scheme == Scheme::Bls).then(derive);
        Self { realm, ed25519: SigningKey::from_bytes(&secret), bls }
    }

    /// Where its signatures count.
    pub fn realm(&self) -> Realm {
        self.realm
    }

    /// What checks them.
    pub fn public_key(&self) -> PublicKey {
        let ed25519 = self.ed25519.verifying_key().to_bytes();
        // The proof names the Ed25519 key too, so that nobody can pass it off as their own.
        let with_proof = |secret: &bls::SecretKey| {
            let key = secret.sk_to_pk().compress();
            [&key[..], &secret.sign(&key, BLS_POSSESSION_DOMAIN, &ed25519).compress()].concat()
        };
        PublicKey { ed25519, bls: self.bls.as_ref().map(with_proof).unwrap_or_default() }
    }

    /// The same statement always gets the same signature.
    pub fn sign(&self, statement: &Statement) -> Signature {
        let message = statement.bytes(self.realm.cluster);
        Signature(match (self.realm.scheme.for_topic(statement.topic), &self.bls) {
            (Scheme::Bls, Some(key)) => key.sign(&message, BLS_DOMAIN, &[]).compress().into(),
            (Scheme::Simulated, _) => {
                simulate(self.ed25519.verifying_key().as_bytes(), &message).into()
            }
            _ => self.ed25519.sign(&message).to_bytes().into(),
        })
    }
}

#[cfg(test)]
impl Signer {
    /// The same, with the BLS key that cancels this one's.
    pub(super) fn negated(&self) -> Self {
        let order = hex::decode("73eda753299d7d483339d80809a1d80553bda402fffe5bfeffffffff00000001")
            .unwrap();
        let (mut bytes, mut borrow) = (self.bls.as_ref().unwrap().to_bytes(), false);
        for (byte, limit) in bytes.iter_mut().zip(order).rev() {
            (*byte, borrow) = limit.borrowing_sub(*byte, borrow);
        }
        Self { bls: bls::SecretKey::from_bytes(&bytes).ok(), ..self.clone() }
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Signer").field("realm", &self.realm).finish_non_exhaustive()
    }
}

/// Checks one holder's signatures. With a key that is unsound, it takes none.
#[derive(Clone, Debug)]
pub struct Verifier {
    realm: Realm,
    ed25519: Option<VerifyingKey>,
    pub(super) bls: Option<bls::PublicKey>,
}

impl Verifier {
    /// Under BLS this takes a pairing.
    pub fn new(key: &PublicKey, realm: Realm) -> Self {
        let bls = (realm.scheme == Scheme::Bls).then(|| key.parse_bls()).flatten();
        Self { realm, ed25519: key.parse_ed25519(), bls }
    }

    /// Whether the holder has signed `statement`.
    pub fn verify(&self, statement: &Statement, signature: &Signature) -> bool {
        self.verify_bytes(statement, &signature.0)
    }

    pub(super) fn verify_bytes(&self, statement: &Statement, signature: &[u8]) -> bool {
        let message = statement.bytes(self.realm.cluster);
        match self.realm.scheme.for_topic(statement.topic) {
            Scheme::Bls => self.bls.is_some_and(|key| verify_bls(&[&key], &message, signature)),
            Scheme::Simulated => {
                self.ed25519.is_some_and(|key| simulate(key.as_bytes(), &message) == signature)
            }
            // Only the strict rule gives one verdict everywhere.
            Scheme::Ed25519 => (self.ed25519.zip(signature.try_into().ok()))
                .is_some_and(|(key, signature)| key.verify_strict(&message, &signature).is_ok()),
        }
    }
}

pub(super) fn verify_bls(keys: &[&bls::PublicKey], message: &[u8], signature: &[u8]) -> bool {
    bls::Signature::uncompress(signature)
        .is_ok_and(|it| it.fast_aggregate_verify(true, message, BLS_DOMAIN, keys) == BLST_SUCCESS)
}
