//! Signs payments for simulations, benchmarks and tests.

use std::sync::Arc;

use hedgerow_ledger::bitcoin::{Amount, Network, OutPoint, Transaction, TxOut, Witness};
use hedgerow_ledger::{Genesis, Grant, Key, Kind, Payment, sign};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

const GRANT_SATOSHIS: u64 = 100_000_000;
const FEE: Amount = Amount::from_sat(1000);

/// A coin's name and contents.
pub type Coin = (OutPoint, TxOut);

/// The owner of all coins.
pub struct Payer {
    key: Key,
    payments: u64,
}

impl Payer {
    /// Its key is always the same, and no secret.
    pub fn new(kind: Kind) -> Self {
        Self { key: Key::new(kind, &mut ChaCha8Rng::seed_from_u64(0)), payments: 0 }
    }

    /// This many coins of one bitcoin, for a genesis.
    pub fn grants(&self, count: usize) -> Vec<Grant> {
        let address = self.key.address(Network::Regtest).to_string();
        vec![Grant { address, satoshis: GRANT_SATOSHIS }; count]
    }

    /// The coins of a genesis.
    pub fn first_coins(genesis: &Genesis) -> Vec<Coin> {
        genesis.coins().map(|(name, coin)| (name, coin.clone())).collect()
    }

    /// One of a payment's two.
    pub fn coin(payment: &Payment, number: usize) -> Coin {
        let (name, coin) = payment.coins().nth(number).expect("it has that output");
        (name, coin.clone())
    }

    /// Spends the coins to two new ones. No two calls make the same transaction.
    pub fn transaction(&mut self, coins: &[&Coin]) -> Transaction {
        self.payments += 1;
        let left = coins.iter().map(|(_, coin)| coin.value).sum::<Amount>() - FEE;
        let first = left / 2 - Amount::from_sat(self.payments);
        let output = |value| TxOut { value, script_pubkey: coins[0].1.script_pubkey.clone() };
        let inputs =
            Vec::from_iter(coins.iter().map(|(name, coin)| (*name, coin.clone(), &self.key)));
        sign(&inputs, vec![output(first), output(left - first)])
    }

    /// Spends `coins` in a payment.
    pub fn pay(&mut self, coins: &[&Coin]) -> Arc<Payment> {
        Payment::new(&self.transaction(coins)).expect("it is well formed")
    }

    /// A copy with the same id and a signature that is wrong.
    pub fn corrupt(payment: &Payment) -> Arc<Payment> {
        let decoded = hedgerow_ledger::bitcoin::consensus::deserialize(payment.bytes());
        let mut transaction: Transaction = decoded.expect("it is a transaction");
        let mut items = transaction.input[0].witness.to_vec();
        items[0][20] ^= 1;
        transaction.input[0].witness = Witness::from_slice(&items);
        Payment::new(&transaction).expect("it is as well formed as before")
    }
}
