//! Checks what honest nodes decide and store, with no help from their code.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hedgerow_ledger::bitcoin::{Amount, OutPoint, Txid};
use hedgerow_ledger::{Accounts, Fault, Genesis, Payment};

use crate::Violation;

/// What has been signed and decided in a run.
#[derive(Default)]
pub(super) struct Auditor {
    /// Every payment that its owner has signed.
    pub(super) signed: BTreeMap<Txid, Arc<Payment>>,
    /// The first node to decide each, and whether it accepted.
    decisions: BTreeMap<Txid, (usize, bool)>,
    spenders: BTreeMap<OutPoint, Txid>,
}

impl From<Fault> for Violation {
    fn from(fault: Fault) -> Self {
        Self::Invariant(fault.to_string())
    }
}

impl Auditor {
    pub(super) fn on_decided(
        &mut self,
        node: usize,
        id: Txid,
        is_accepted: bool,
    ) -> Result<(), Violation> {
        let &mut (first, was_accepted) = self.decisions.entry(id).or_insert((node, is_accepted));
        if was_accepted != is_accepted {
            return Err(Violation::Agreement(format!(
                "nodes {first} and {node} decide {id} differently"
            )));
        }
        if !is_accepted {
            return Ok(());
        }
        let unsigned =
            || Violation::Invariant(format!("node {node} accepts {id}, which nobody signed"));
        for &coin in self.signed.get(&id).ok_or_else(unsigned)?.inputs() {
            let rival = *self.spenders.entry(coin).or_insert(id);
            if rival != id {
                let other = self.decisions[&rival].0;
                return Err(Violation::Agreement(format!(
                    "node {node} accepts {id}, and node {other} its rival {rival}"
                )));
            }
        }
        Ok(())
    }

    /// The coins on a node's disk must be exactly those that its accepted payments leave.
    pub(super) fn audit(
        &mut self,
        node: usize,
        (accounts, genesis): (&Accounts, &Genesis),
        announced: &BTreeSet<Txid>,
    ) -> Result<(), Violation> {
        let wrong = |what: String| Err(Violation::Durability(format!("node {node} {what}")));
        let (mut made, mut spent) =
            (BTreeMap::from_iter(genesis.coins().map(|(name, it)| (name, it.clone()))), Vec::new());
        for (id, payment) in self.signed.clone() {
            match accounts.payment(id)? {
                Some(stored) if stored.bytes() != payment.bytes() => {
                    return wrong(format!("keeps a forged copy of {id}"));
                }
                None if announced.contains(&id) => return wrong(format!("has lost {id}")),
                None => continue,
                Some(_) => self.on_decided(node, id, true)?,
            }
            made.extend(payment.coins().map(|(name, coin)| (name, coin.clone())));
            spent.extend_from_slice(payment.inputs());
        }
        if let Some(coin) = spent.iter().find(|coin| made.remove(coin).is_none()) {
            return wrong(format!("has spent {coin}, which it never had"));
        }
        let coins: BTreeMap<_, _> = accounts.coins().collect::<Result<_, _>>()?;
        let held = coins.values().map(|coin| coin.value).sum::<Amount>()
            + Amount::from_sat(accounts.burnt_satoshis()?);
        if coins != made || held != genesis.coins().map(|(_, coin)| coin.value).sum() {
            return wrong(format!("has coins and fees of {held}, which do not add up"));
        }
        Ok(())
    }
}
