//! Keys, and signing payments with them.

use std::sync::LazyLock;

use bitcoin::key::{Keypair, Secp256k1, TapTweak};
use bitcoin::secp256k1::{All, SecretKey};
use bitcoin::sighash::{Prevouts, SighashCache};
use bitcoin::transaction::Version;
use bitcoin::{
    Address, CompressedPublicKey, EcdsaSighashType, Network, OutPoint, ScriptBuf, TapSighashType,
    Transaction, TxIn, TxOut, Witness, absolute, ecdsa, taproot,
};
use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};

static CURVE: LazyLock<Secp256k1<All>> = LazyLock::new(Secp256k1::new);

/// How a key's coins are locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// P2WPKH.
    Segwit,
    /// P2TR, with no scripts.
    Taproot,
}

/// A private key.
#[derive(Clone)]
pub struct Key {
    pub(crate) kind: Kind,
    pair: Keypair,
}

impl Key {
    /// Draws one.
    pub fn new(kind: Kind, rng: &mut impl Rng) -> Self {
        let mut draws = std::iter::repeat_with(|| SecretKey::from_slice(&rng.random::<[u8; 32]>()));
        Self::from_secret(kind, draws.find_map(Result::ok).expect("the draws never end"))
    }

    pub(crate) fn from_secret(kind: Kind, secret: SecretKey) -> Self {
        Self { kind, pair: secret.keypair(&CURVE) }
    }

    pub(crate) fn secret(&self) -> SecretKey {
        self.pair.secret_key()
    }

    /// Where to pay it.
    pub fn address(&self, network: Network) -> Address {
        match self.kind {
            Kind::Segwit => Address::p2wpkh(&CompressedPublicKey(self.pair.public_key()), network),
            Kind::Taproot => Address::p2tr(&CURVE, self.pair.x_only_public_key().0, None, network),
        }
    }

    /// What locks its coins.
    pub fn script(&self) -> ScriptBuf {
        self.address(Network::Regtest).script_pubkey()
    }
}

/// What [`sign`] makes, without the witnesses.
pub(crate) fn unsigned(inputs: &[(OutPoint, TxOut, &Key)], output: Vec<TxOut>) -> Transaction {
    let input = inputs.iter().map(|it| TxIn { previous_output: it.0, ..TxIn::default() }).collect();
    Transaction { version: Version::TWO, lock_time: absolute::LockTime::ZERO, input, output }
}

/// A transaction that spends each coin with its key. The same arguments give the same bytes.
pub fn sign(inputs: &[(OutPoint, TxOut, &Key)], output: Vec<TxOut>) -> Transaction {
    let mut cache = SighashCache::new(unsigned(inputs, output));
    let spent = Vec::from_iter(inputs.iter().map(|(_, coin, _)| coin));
    for (at, (_, coin, Key { kind, pair })) in inputs.iter().enumerate() {
        let witness = match kind {
            Kind::Segwit => {
                let hash = cache.p2wpkh_signature_hash(
                    at,
                    &coin.script_pubkey,
                    coin.value,
                    EcdsaSighashType::All,
                );
                let signature = CURVE
                    .sign_ecdsa(&hash.expect("the coin is the key's").into(), &pair.secret_key());
                Witness::p2wpkh(&ecdsa::Signature::sighash_all(signature), &pair.public_key())
            }
            Kind::Taproot => {
                let sighash_type = TapSighashType::Default;
                let hash = cache.taproot_key_spend_signature_hash(
                    at,
                    &Prevouts::All(&spent),
                    sighash_type,
                );
                let tweaked = pair.tap_tweak(&CURVE, None).to_keypair();
                let signature = CURVE.sign_schnorr_no_aux_rand(
                    &hash.expect("each input has a coin").into(),
                    &tweaked,
                );
                Witness::p2tr_key_spend(&taproot::Signature { signature, sighash_type })
            }
        };
        *cache.witness_mut(at).expect("the input is there") = witness;
    }
    cache.into_transaction()
}
