//! A Bitcoin transaction, and the rules that it must keep whatever the ledger holds.

use std::collections::BTreeSet;
use std::sync::Arc;

use bitcoin::consensus::{deserialize, serialize};
use bitcoin::{Amount, FeeRate, OutPoint, Script, Transaction, TxIn, TxOut, Txid};
use bytes::Bytes;

use crate::Refusal;

/// Bitcoin Core's limit for relaying: 100,000 virtual bytes. No payment has more bytes than weight.
pub(crate) const WEIGHT_MAX: usize = 400_000;

/// A transaction that is well formed. Its id does not cover its witnesses, so two of them may
/// have one id while only one is signed.
#[derive(Debug)]
pub struct Payment {
    id: Txid,
    bytes: Bytes,
    inputs: Vec<OutPoint>,
    outputs: Vec<TxOut>,
    virtual_bytes: u64,
}

impl Payment {
    /// Reads and checks one.
    pub fn decode(bytes: Bytes) -> Result<Arc<Self>, Refusal> {
        require(bytes.len() <= WEIGHT_MAX, "tx-size")?;
        let transaction: Transaction = deserialize(&bytes).map_err(|_| Refusal::Undecodable)?;
        check(&transaction)?;
        Ok(Arc::new(Self {
            id: transaction.compute_txid(),
            bytes,
            inputs: transaction.input.iter().map(|input| input.previous_output).collect(),
            virtual_bytes: transaction.vsize() as u64,
            outputs: transaction.output,
        }))
    }

    /// Checks one.
    pub fn new(transaction: &Transaction) -> Result<Arc<Self>, Refusal> {
        Self::decode(serialize(transaction).into())
    }

    /// Its transaction id.
    pub fn id(&self) -> Txid {
        self.id
    }

    /// As Bitcoin writes it.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The coins that it spends.
    pub fn inputs(&self) -> &[OutPoint] {
        &self.inputs
    }

    /// Its outputs that can be spent.
    pub fn coins(&self) -> impl Iterator<Item = (OutPoint, &TxOut)> {
        let numbered = (0..).map(|number| OutPoint::new(self.id, number)).zip(&self.outputs);
        numbered.filter(|(_, output)| is_spendable(&output.script_pubkey))
    }

    pub(crate) fn coin(&self, number: u32) -> Option<&TxOut> {
        self.outputs.get(number as usize).filter(|output| is_spendable(&output.script_pubkey))
    }

    /// What it pays to `OP_RETURN` outputs.
    pub(crate) fn unspendable(&self) -> Amount {
        self.outputs.iter().filter(|it| !is_spendable(&it.script_pubkey)).map(|it| it.value).sum()
    }

    pub(crate) fn fee_at(&self, rate: FeeRate) -> Amount {
        rate.fee_vb(self.virtual_bytes).unwrap_or(Amount::MAX)
    }

    /// What is left of `spent`, which has a coin for each input.
    pub(crate) fn fee(&self, spent: &[TxOut], rate_min: FeeRate) -> Result<Amount, Refusal> {
        let taken = total(spent).ok_or(Refusal::Malformed("bad-txns-inputvalues-outofrange"))?;
        let paid = total(&self.outputs).expect("the outputs were checked");
        let fee =
            taken.checked_sub(paid).ok_or(Refusal::Overdrawn(taken.to_sat(), paid.to_sat()))?;
        let least = self.fee_at(rate_min);
        if fee < least { Err(Refusal::FeeTooLow(fee.to_sat(), least.to_sat())) } else { Ok(fee) }
    }

    /// Runs Bitcoin Core's script engine on every input. `spent` has a coin for each.
    pub fn verify(&self, spent: &[TxOut]) -> Result<(), Refusal> {
        let view = |coin: &TxOut| bitcoinconsensus::Utxo {
            script_pubkey: coin.script_pubkey.as_bytes().as_ptr(),
            script_pubkey_len: coin.script_pubkey.len() as u32,
            value: coin.value.to_sat() as i64,
        };
        // Without all the coins, the engine would let anybody spend a Taproot output.
        let all = Vec::from_iter(spent.iter().map(view));
        spent.iter().enumerate().try_for_each(|(input, TxOut { value, script_pubkey })| {
            let (script, value) = (script_pubkey.as_bytes(), value.to_sat());
            bitcoinconsensus::verify(script, value, &self.bytes, Some(&all), input)
                .map_err(|_| Refusal::BadScript(input))
        })
    }
}

/// Whether a coin with this script could be spent here. Paying to any other would lose it.
pub(crate) fn is_spendable(script: &Script) -> bool {
    script.is_p2wpkh() || script.is_p2wsh() || script.is_p2tr() || script.is_p2sh()
}

/// `None` above all the money that Bitcoin can have.
pub(crate) fn total(coins: &[TxOut]) -> Option<Amount> {
    let sum = coins.iter().try_fold(Amount::ZERO, |sum, coin| sum.checked_add(coin.value));
    sum.filter(|&sum| sum <= Amount::MAX_MONEY)
}

fn require(holds: bool, rule: &'static str) -> Result<(), Refusal> {
    holds.then_some(()).ok_or(Refusal::Malformed(rule))
}

fn check(transaction: &Transaction) -> Result<(), Refusal> {
    let Transaction { version, lock_time, input: inputs, output: outputs } = transaction;
    require(!inputs.is_empty(), "bad-txns-vin-empty")?;
    require(!outputs.is_empty(), "bad-txns-vout-empty")?;
    require(transaction.weight().to_wu() <= WEIGHT_MAX as u64, "tx-size")?;
    for output in outputs {
        require(output.value.to_signed().is_ok(), "bad-txns-vout-negative")?;
        require(output.value <= Amount::MAX_MONEY, "bad-txns-vout-toolarge")?;
    }
    require(total(outputs).is_some(), "bad-txns-txouttotal-toolarge")?;
    let coins = BTreeSet::from_iter(inputs.iter().map(|input| input.previous_output));
    require(coins.len() == inputs.len(), "bad-txns-inputs-duplicate")?;
    require(!coins.iter().any(OutPoint::is_null), "bad-txns-prevout-null")?;
    require((1..=3).contains(&version.0), "version")?;

    require(
        lock_time.to_consensus_u32() == 0 || !transaction.is_lock_time_enabled(),
        "non-final (the ledger has no clock or height, so the lock time must be 0)",
    )?;
    let waits = |it: &TxIn| it.sequence.is_relative_lock_time() && it.sequence.0 as u16 != 0;
    require(
        version.0 < 2 || !inputs.iter().any(waits),
        "non-BIP68-final (the ledger has no clock or height, so no input may wait)",
    )?;
    require(
        inputs.iter().all(|input| is_fixed(&input.script_sig)),
        "scriptsig-not-segwit (a stranger could change the id of any other spend)",
    )?;
    require(
        outputs.iter().all(|it| is_spendable(&it.script_pubkey) || it.script_pubkey.is_op_return()),
        "scriptpubkey (only segwit and Taproot outputs can be spent here)",
    )
}

/// Empty, or the one push that wraps segwit in P2SH. Neither can be written in another way.
fn is_fixed(script_sig: &Script) -> bool {
    script_sig.as_bytes().split_first().is_none_or(|(&length, rest)| {
        let wrapped = Script::from_bytes(rest);
        usize::from(length) == rest.len() && (wrapped.is_p2wpkh() || wrapped.is_p2wsh())
    })
}
