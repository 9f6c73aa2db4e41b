//! BLS12-381 signatures, of which any number on one message add up to one.

use blst::BLST_ERROR::BLST_SUCCESS;
use blst::min_pk as bls;

/// Whether this build has BLS.
pub(super) const IS_BUILT: bool = true;

/// The suite with proofs of possession, from the IRTF's draft on BLS signatures.
const SIGNATURE_SUITE: &[u8] = b"BLS_SIG_BLS12381G2_XMD:SHA-256_SSWU_RO_POP_";
const POSSESSION_SUITE: &[u8] = b"BLS_POP_BLS12381G2_XMD:SHA-256_SSWU_RO_POP_";
const KEY_BYTES: usize = 48;

/// The half of a key that signs.
#[derive(Clone)]
pub(super) struct SecretKey(bls::SecretKey);

impl SecretKey {
    /// `None` only in a build without BLS.
    pub(super) fn derive(secret: &[u8; 32]) -> Option<Self> {
        let seed = blake3::derive_key("hedgerow BLS key 1", secret);
        Some(Self(bls::SecretKey::key_gen(&seed, &[]).expect("the seed is long enough")))
    }

    /// The public half, and the proof that `holder` has the secret. The proof names the holder, so
    /// that nobody else can pass it off as their own.
    pub(super) fn public_key_with_proof(&self, holder: &[u8]) -> Vec<u8> {
        let key = self.0.sk_to_pk().compress();
        [&key[..], &self.0.sign(&key, POSSESSION_SUITE, holder).compress()].concat()
    }

    pub(super) fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(message, SIGNATURE_SUITE, &[]).compress().into()
    }

    /// The key that cancels this one in an aggregate.
    #[cfg(test)]
    pub(super) fn negated(&self) -> Self {
        let order = hex::decode("73eda753299d7d483339d80809a1d80553bda402fffe5bfeffffffff00000001")
            .unwrap();
        let (mut bytes, mut borrow) = (self.0.to_bytes(), false);
        for (byte, limit) in bytes.iter_mut().zip(order).rev() {
            (*byte, borrow) = limit.borrowing_sub(*byte, borrow);
        }
        Self(bls::SecretKey::from_bytes(&bytes).unwrap())
    }
}

/// The half of a key that checks signatures.
#[derive(Clone, Copy, Debug)]
pub(super) struct PublicKey(bls::PublicKey);

impl PublicKey {
    /// Without the proof, a member could choose a key that cancels the others' in an aggregate.
    pub(super) fn parse(key_with_proof: &[u8], holder: &[u8]) -> Option<Self> {
        let (bytes, proof) = key_with_proof.split_at_checked(KEY_BYTES)?;
        let key = bls::PublicKey::key_validate(bytes).ok()?;
        let proof = bls::Signature::uncompress(proof).ok()?;
        let verdict = proof.verify(true, bytes, POSSESSION_SUITE, holder, &key, false);
        (verdict == BLST_SUCCESS).then_some(Self(key))
    }
}

/// Whether `signature` is the sum of the signatures of all the `keys` on `message`.
pub(super) fn verify(keys: &[PublicKey], message: &[u8], signature: &[u8]) -> bool {
    let keys = Vec::from_iter(keys.iter().map(|key| &key.0));
    bls::Signature::uncompress(signature).is_ok_and(|signature| {
        signature.fast_aggregate_verify(true, message, SIGNATURE_SUITE, &keys) == BLST_SUCCESS
    })
}

/// Adds signatures up, without checking them. `None` if one is no signature at all.
pub(super) fn aggregate(signatures: &[&[u8]]) -> Option<Vec<u8>> {
    let sum = bls::AggregateSignature::aggregate_serialized(signatures, false).ok()?;
    Some(sum.to_signature().compress().into())
}
