//! Which of a wallet's coins can be spent, by its own records and by what a node has seen.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use bitcoin::{Amount, OutPoint, TxOut, Txid};

use super::progress::Progress;
use super::{SignedPayment, Wallet};
use crate::records::Claim;
use crate::rpc::Client;
use crate::{Error, Fate};

/// Whether a coin can be spent, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoinState {
    /// No spend of it is known.
    Free,
    /// An undecided payment without a rival spends it.
    Pending,
    /// A payment that spends it has a rival, and the node is polling for the winner.
    Contested,
    /// The node has stopped polling for the payments that spend it, and none has won.
    Frozen,
    /// A payment that spends it is accepted, and the node has yet to show that.
    Spent,
}

impl fmt::Display for CoinState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Free => "free",
            Self::Pending => "pending",
            Self::Contested => "contested",
            Self::Frozen => "frozen",
            Self::Spent => "spent",
        })
    }
}

/// One of the wallet's coins that a node has accepted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Coin {
    /// The payment that made it, and its place there.
    pub name: OutPoint,
    /// Its value and its lock.
    pub output: TxOut,
    /// Whether it can be spent.
    pub state: CoinState,
    /// The wallet's own payment that spends it.
    pub own_spend: Option<Txid>,
    /// A spend of it that the wallet has no record of, and that the node prefers.
    pub other_spend: Option<Txid>,
}

/// A wallet's coins and unfinished payments, as one node sees them.
pub struct Holdings {
    /// In the order of their names.
    pub coins: Vec<Coin>,
    pub(super) genesis: Txid,
    pub(super) payments: Vec<(SignedPayment, Progress)>,
}

impl Wallet {
    /// Asks `node`. This sends no payment and writes nothing.
    pub async fn holdings(&self, node: &mut Client) -> Result<Holdings, Error> {
        let genesis = node.status().await?.genesis;
        let listed = node.coins_of(&self.addresses()).await?;
        let claims = node.claims_on(&Vec::from_iter(listed.iter().map(|(name, _)| *name))).await?;
        let holders = BTreeSet::from_iter(claims.iter().filter_map(|claim| claim.holder));
        let holders = Vec::from_iter(holders);
        let holders_fates = node.fates(&holders).await?;
        let mut spends = Spends {
            fates: holders.into_iter().zip(holders_fates).collect(),
            own: BTreeMap::new(),
            spent: self.spent.iter().copied().collect(),
        };
        let mut payments = Vec::new();
        for signed in self.payments.iter().filter(|signed| signed.genesis == genesis) {
            let progress = Progress::of(&signed.payment, node, Duration::ZERO).await?;
            spends.add_own(signed, &progress);
            payments.push((signed.clone(), progress));
        }
        Ok(Holdings { coins: spends.classify(listed, &claims), genesis, payments })
    }
}

impl Holdings {
    /// The wallet's unfinished payments on this ledger, oldest first.
    pub fn payments(&self) -> impl Iterator<Item = (&SignedPayment, Fate)> {
        self.payments.iter().map(|(signed, progress)| (signed, progress.fate))
    }

    /// The value of the coins in one state.
    pub fn total(&self, state: CoinState) -> Amount {
        sum(self.coins_in(state).map(|coin| coin.output.value))
    }

    /// The value of all the coins.
    pub fn balance(&self) -> Amount {
        sum(self.coins.iter().map(|coin| coin.output.value))
    }

    pub(super) fn coins_in(&self, state: CoinState) -> impl Iterator<Item = &Coin> {
        self.coins.iter().filter(move |coin| coin.state == state)
    }

    /// The most that can become free by waiting. Of the wallet's own uncontested payments that is
    /// the change, unless they pay the wallet itself. Of any other, it may be the whole coin.
    pub(super) fn expected(&self, wallet: &Wallet) -> Amount {
        let mut own = BTreeSet::new();
        let mut amounts = Vec::new();
        for coin in &self.coins {
            match (coin.state, coin.own_spend) {
                (CoinState::Free | CoinState::Frozen, _) => {}
                (CoinState::Pending, Some(id)) => _ = own.insert(id),
                _ => amounts.push(coin.output.value),
            }
        }
        for (signed, _) in self.payments().filter(|(signed, _)| own.contains(&signed.id())) {
            amounts.push(signed.change());
            if wallet.keys.iter().any(|key| key.script() == signed.paid().script_pubkey) {
                amounts.push(signed.amount());
            }
        }
        sum(amounts.into_iter())
    }
}

/// It saturates, since the amounts are whatever a node says.
fn sum(amounts: impl Iterator<Item = Amount>) -> Amount {
    Amount::from_sat(amounts.map(Amount::to_sat).fold(0, u64::saturating_add))
}

/// All that is known of the spends of a wallet's coins.
struct Spends {
    fates: BTreeMap<Txid, Fate>,
    /// The wallet's undecided payment for each coin that has one.
    own: BTreeMap<OutPoint, Txid>,
    spent: BTreeSet<OutPoint>,
}

impl Spends {
    fn add_own(&mut self, signed: &SignedPayment, progress: &Progress) {
        self.fates.insert(signed.id(), progress.fate);
        self.spent.extend(&progress.spent);
        if matches!(progress.fate, Fate::Pending | Fate::Unknown) {
            self.own.extend(signed.payment.inputs().iter().map(|&coin| (coin, signed.id())));
        }
    }

    /// `claims` has one for each coin of `listed`.
    fn classify(&self, listed: Vec<(OutPoint, TxOut)>, claims: &[Claim]) -> Vec<Coin> {
        let has_fate = |id: Txid, fate| self.fates.get(&id) == Some(&fate);
        let mut coins = Vec::new();
        // A contest over one coin holds up every coin of the payments that are in it.
        let mut in_contest = BTreeSet::new();
        for ((name, output), claim) in listed.into_iter().zip(claims) {
            let own_spend = self.own.get(&name).copied();
            let other_spend =
                claim.holder.filter(|&id| Some(id) != own_spend && !has_fate(id, Fate::Rejected));
            if claim.is_contested || (own_spend.is_some() && other_spend.is_some()) {
                in_contest.extend(own_spend.into_iter().chain(other_spend));
            }
            coins.push(Coin { name, output, state: CoinState::Free, own_spend, other_spend });
        }
        let is_polled = in_contest.iter().any(|&id| !has_fate(id, Fate::Unknown));
        let contest = if is_polled { CoinState::Contested } else { CoinState::Frozen };

        for (coin, claim) in coins.iter_mut().zip(claims) {
            let is_taken = coin.other_spend.is_some_and(|id| has_fate(id, Fate::Accepted));
            coin.state = match coin.own_spend.or(coin.other_spend) {
                _ if is_taken || self.spent.contains(&coin.name) => CoinState::Spent,
                Some(id) if in_contest.contains(&id) => contest,
                Some(id) if coin.own_spend.is_none() && has_fate(id, Fate::Unknown) => {
                    CoinState::Frozen
                }
                Some(_) => CoinState::Pending,
                // The node names no spend that it does not prefer. Such a one lost another coin to
                // a rival, and may still win for as long as there is a contest.
                None if claim.is_contested && !in_contest.is_empty() => contest,
                None => CoinState::Free,
            };
        }
        coins
    }
}
