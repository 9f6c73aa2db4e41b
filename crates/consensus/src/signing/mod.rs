//! Signatures and certificates, for members that do not trust each other.

mod certificate;
mod keys;
mod notary;
mod statement;
#[cfg(test)]
mod tests;

pub use self::certificate::{Certificate, Keyring, Tally};
pub use self::keys::{PublicKey, Realm, Scheme, Signature, Signer, Verifier};
pub use self::notary::{LaneCertificate, Notary, Tip};
pub use self::statement::{Digest, Evidence, Statement, Topic, digest_of};
