//! A file of keys, and paying with them through a node.
//!
//! Two spends of one coin can freeze it for good, so the wallet keeps these rules:
//!
//! - A payment's coins are chosen, and its bytes are written to the file, under one lock and before
//!   any node sees it. From then on it is only ever sent again as it is.
//! - Its record stays until it is decided. The coins that it spent are remembered beyond that,
//!   because a node that lags still lists them.
//! - A coin of which the node has seen somebody else's spend is left alone.

mod file;
mod holdings;
mod paying;
mod progress;

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bitcoin::{Address, Amount, FeeRate, Network, OutPoint, ScriptBuf, TxOut, Txid};

pub use self::holdings::{Coin, CoinState, Holdings};
pub use self::paying::{Attempt, Order, Outcome, Spender};
use crate::{Error, Key, Payment, sign};

/// Above the virtual bytes of a transaction with two outputs, and of each input.
const BASE_BYTES: u64 = 11 + 2 * 43;
const INPUT_BYTES: u64 = 69;

/// How many payments may be recorded at once.
const PAYMENTS_MAX: usize = 1000;

/// How many spent coins are remembered, which is how far a node may lag behind the wallet.
const SPENT_MAX: usize = 10_000;

/// Keys that are kept unencrypted, in a file that only its owner can read, and the payments that
/// they have signed. A value is the file as it was at one moment.
pub struct Wallet {
    path: PathBuf,
    network: Network,
    keys: Vec<Key>,
    payments: Vec<SignedPayment>,
    /// Oldest first.
    spent: VecDeque<OutPoint>,
}

/// A payment that the wallet has signed, and of whose outcome its caller has not been told.
#[derive(Clone)]
pub struct SignedPayment {
    payment: Arc<Payment>,
    fee: Amount,
    /// Names the ledger, since the same keys may have coins on several.
    genesis: Txid,
    /// Whether its caller was told that it was undecided, rather than being interrupted.
    has_timed_out: bool,
}

impl SignedPayment {
    /// Its transaction id.
    pub fn id(&self) -> Txid {
        self.payment.id()
    }

    /// What the payee gets.
    pub fn amount(&self) -> Amount {
        self.paid().value
    }

    /// What is burnt.
    pub fn fee(&self) -> Amount {
        self.fee
    }

    fn paid(&self) -> &TxOut {
        self.payment.coin(0).expect("a payment is recorded only if its first output can be spent")
    }

    fn change(&self) -> Amount {
        self.payment.coin(1).map_or(Amount::ZERO, |change| change.value)
    }
}

/// The coins that a payment would spend, and what it would make of them.
struct Plan<'a> {
    inputs: Vec<(OutPoint, TxOut, &'a Key)>,
    outputs: Vec<TxOut>,
    fee: Amount,
}

/// Why there is no [`Plan`].
struct Shortfall {
    available: Amount,
    fee: Amount,
}

impl Plan<'_> {
    /// An id does not cover the signatures, so it is known before anything is signed.
    fn id(&self) -> Txid {
        crate::signing::unsigned(&self.inputs, self.outputs.clone()).compute_txid()
    }

    fn sign(self, genesis: Txid) -> Result<SignedPayment, Error> {
        let payment = Payment::new(&sign(&self.inputs, self.outputs))
            .map_err(|refusal| Error::Refused(refusal.to_string()))?;
        Ok(SignedPayment { payment, fee: self.fee, genesis, has_timed_out: false })
    }
}

impl Wallet {
    /// Adds a key, and makes the file if there is none. A new file's addresses are for `network`.
    pub fn add_key(path: &Path, key: &Key, network: Option<Network>) -> Result<Address, Error> {
        Self::update_or_create(path, Some(network.unwrap_or(Network::Regtest)), |wallet| {
            if network.is_some_and(|network| network != wallet.network) {
                let cause = format!("{} has {} addresses", path.display(), wallet.network);
                return Err(Error::Settings(cause));
            }
            wallet.keys.push(key.clone());
            Ok(key.address(wallet.network))
        })
    }

    /// Oldest first.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// One for each key, oldest first.
    pub fn addresses(&self) -> Vec<Address> {
        self.keys.iter().map(|key| key.address(self.network)).collect()
    }

    /// Whom a payment pays.
    pub fn payee(&self, signed: &SignedPayment) -> Address {
        Address::from_script(&signed.paid().script_pubkey, self.network)
            .expect("every script that can be spent has an address")
    }

    /// The coins that must never be signed for again.
    fn used_coins(&self) -> BTreeSet<OutPoint> {
        let recorded = self.payments.iter().flat_map(|signed| signed.payment.inputs());
        recorded.chain(&self.spent).copied().collect()
    }

    fn record(&mut self, signed: SignedPayment) -> Result<(), Error> {
        if self.payments.len() >= PAYMENTS_MAX {
            return Err(Error::Refused(format!(
                "the wallet has {PAYMENTS_MAX} unfinished payments; finish them with `wallet resend`"
            )));
        }
        self.payments.push(signed);
        Ok(())
    }

    /// Drops the record of a payment that is decided. `spent` are those of its coins that are gone.
    fn forget(&mut self, id: Txid, spent: &[OutPoint]) {
        let Some(place) = self.payments.iter().position(|signed| signed.id() == id) else { return };
        self.payments.remove(place);
        self.spent.extend(spent);
        self.spent.drain(..self.spent.len().saturating_sub(SPENT_MAX));
    }

    fn set_timed_out(&mut self, id: Txid, has_timed_out: bool) {
        if let Some(signed) = self.payments.iter_mut().find(|signed| signed.id() == id) {
            signed.has_timed_out = has_timed_out;
        }
    }

    /// Takes the largest of `coins` first. The change goes back to where the largest came from.
    fn plan<'a>(
        &self,
        coins: impl Iterator<Item = &'a Coin>,
        paid: &TxOut,
        fee_rate: FeeRate,
    ) -> Result<Plan<'_>, Shortfall> {
        let scripts: Vec<ScriptBuf> = self.keys.iter().map(Key::script).collect();
        let mut coins = Vec::from_iter(coins);
        coins.sort_by_key(|coin| coin.output.value);
        let mut inputs = Vec::<(OutPoint, TxOut, &Key)>::new();
        let mut taken = Amount::ZERO;
        loop {
            let bytes = BASE_BYTES + INPUT_BYTES * inputs.len().max(1) as u64;
            let fee = fee_rate.fee_vb(bytes).unwrap_or(Amount::MAX);
            let change = taken.checked_sub(paid.value).and_then(|left| left.checked_sub(fee));
            if let Some(value) = change
                && let Some((_, largest, _)) = inputs.first()
            {
                let mut outputs = vec![paid.clone()];
                if value > Amount::ZERO {
                    outputs.push(TxOut { value, script_pubkey: largest.script_pubkey.clone() });
                }
                return Ok(Plan { inputs, outputs, fee });
            }
            let coin = coins.pop().ok_or(Shortfall { available: taken, fee })?;
            if let Some(owner) = scripts.iter().position(|it| *it == coin.output.script_pubkey) {
                taken = taken.checked_add(coin.output.value).unwrap_or(Amount::MAX);
                inputs.push((coin.name, coin.output.clone(), &self.keys[owner]));
            }
        }
    }
}
