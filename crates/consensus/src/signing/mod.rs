//! Signatures and certificates, for members that do not trust each other.

#[cfg_attr(not(feature = "bls"), path = "no_bls.rs")]
mod bls;
mod certificate;
mod keys;
mod signing_context;
mod statement;
#[cfg(all(test, feature = "bls"))]
mod tests;

pub use self::certificate::{Certificate, Keyring, SignatureCollector};
pub use self::keys::{PublicKey, Scheme, Signature, Signer, SigningDomain, Verifier};
pub use self::signing_context::{LaneCertificate, SigningContext, Tip};
pub use self::statement::{Digest, Evidence, Statement, Topic, digest_of};
