//! What a user logs in with. No password is stored or logged, only its hash.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// Any one of them logs the user in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Passwords {
    /// The rule `nopass`.
    pub(crate) takes_any: bool,
    /// Those that rules have set, as their SHA-256 in hexadecimal. Rules name and show them so.
    pub(crate) digests: Vec<String>,
    /// The slow and salted hash of the one that `hedgerow user add` has set. No client is shown it.
    pub salted: Option<String>,
}

pub(super) fn digest(password: &[u8]) -> String {
    hex::encode(Sha256::digest(password))
}

impl Passwords {
    /// Whether `password` is right, leaving aside the salted one.
    pub fn match_unsalted(&self, password: &[u8]) -> bool {
        let given = digest(password);
        let is_given = |own: &String| bool::from(own.as_bytes().ct_eq(given.as_bytes()));
        self.takes_any || self.digests.iter().any(is_given)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.digests.len() + usize::from(self.salted.is_some())
    }

    pub(super) fn add(&mut self, digest: String) {
        self.takes_any = false;
        if !self.digests.contains(&digest) {
            self.digests.push(digest);
        }
    }

    /// Returns whether it was there.
    pub(super) fn remove(&mut self, digest: &str) -> bool {
        self.digests.extract_if(.., |own| own == digest).count() > 0
    }
}
