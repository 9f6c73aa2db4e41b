//! ECDSA on the curve P-521, which ring lacks. Only users' own certificates need it.

use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};

use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::pkcs8::{DecodePrivateKey, EncodePublicKey};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, alg_id,
};
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;

/// Checks signatures over a digest of that kind, which the identifier names.
#[derive(Debug)]
struct Verification<Hash>(AlgorithmIdentifier, PhantomData<Hash>);

impl<Hash: Digest + Send + Sync + std::fmt::Debug> SignatureVerificationAlgorithm
    for Verification<Hash>
{
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let key = VerifyingKey::from_sec1_bytes(key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(&Hash::digest(message), &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.0
    }
}

/// The first is the one that handshakes use.
static VERIFICATIONS: [&dyn SignatureVerificationAlgorithm; 3] = [
    &Verification::<Sha512>(alg_id::ECDSA_SHA512, PhantomData),
    &Verification::<Sha384>(alg_id::ECDSA_SHA384, PhantomData),
    &Verification::<Sha256>(alg_id::ECDSA_SHA256, PhantomData),
];

/// The [usual provider](crate::provider), which also checks these signatures.
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let usual = Arc::unwrap_or_clone(crate::provider());
    let WebPkiSupportedAlgorithms { all, mapping } = usual.signature_verification_algorithms;
    let signature_verification_algorithms = WebPkiSupportedAlgorithms {
        all: [all, &VERIFICATIONS].concat().leak(),
        mapping: [mapping, &[(SCHEME, &VERIFICATIONS[..1])]].concat().leak(),
    };
    CryptoProvider { signature_verification_algorithms, ..usual }.into()
});

/// A private key on this curve.
#[derive(Clone, Debug)]
struct Key(p521::SecretKey);

/// Loads a key on this curve, or of any kind that ring has.
pub(crate) fn load_key(key: &PrivateKeyDer<'_>) -> Result<Arc<dyn SigningKey>, rustls::Error> {
    let own = match key {
        PrivateKeyDer::Pkcs8(key) => p521::SecretKey::from_pkcs8_der(key.secret_pkcs8_der()).ok(),
        PrivateKeyDer::Sec1(key) => p521::SecretKey::from_sec1_der(key.secret_sec1_der()).ok(),
        _ => None,
    };
    let usual = PROVIDER.key_provider.load_private_key(key.clone_key());
    usual.or_else(|error| Ok(Arc::new(Key(own.ok_or(error)?))))
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.0.public_key().to_public_key_der().ok()?.into_vec().into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature: Signature = p521::ecdsa::SigningKey::from(&self.0).sign(message);
        Ok(signature.to_der().as_bytes().into())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}
