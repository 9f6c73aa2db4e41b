//! What takes the place of BLS in a build without it: no key can be made or read.

/// Whether this build has BLS.
pub(super) const IS_BUILT: bool = false;

/// No value of this type exists.
#[derive(Clone)]
pub(super) enum SecretKey {}

impl SecretKey {
    pub(super) fn derive(_: &[u8; 32]) -> Option<Self> {
        None
    }

    pub(super) fn public_key_with_proof(&self, _: &[u8]) -> Vec<u8> {
        match *self {}
    }

    pub(super) fn sign(&self, _: &[u8]) -> Vec<u8> {
        match *self {}
    }
}

/// No value of this type exists.
#[derive(Clone, Copy, Debug)]
pub(super) enum PublicKey {}

impl PublicKey {
    pub(super) fn parse(_: &[u8], _: &[u8]) -> Option<Self> {
        None
    }
}

pub(super) fn verify(_: &[PublicKey], _: &[u8], _: &[u8]) -> bool {
    false
}

pub(super) fn aggregate(_: &[&[u8]]) -> Option<Vec<u8>> {
    None
}
