//! A payment's three steps: recording it, sending it until it is decided, and dropping its record.
//! A process may be killed between any two, and another then takes the payment over.

use std::path::Path;
use std::time::Duration;

use bitcoin::{Amount, FeeRate, OutPoint, TxOut, Txid};
use tokio::time::{Instant, sleep};

use super::file::PaymentLock;
use super::progress::Progress;
use super::{CoinState, Holdings, Shortfall, SignedPayment, Wallet};
use crate::genesis::script_for;
use crate::rpc::{Client, FEE_RATE_MAX_DEFAULT, Receipt};
use crate::{Error, Fate};

/// How long a node may be silent about a payment before the wallet sends it, or looks, again.
const WAIT_MAX: Duration = Duration::from_secs(1);
/// The pause before asking again, where there is no payment to wait for.
const PAUSE: Duration = Duration::from_millis(100);

/// What to pay.
pub struct Order<'a> {
    /// The payee's address.
    pub to: &'a str,
    /// What the payee gets.
    pub amount: Amount,
    /// What the payment burns for its size.
    pub fee_rate: FeeRate,
    /// Whether to make a new payment even if an earlier one of this amount to this payee is
    /// unfinished. Otherwise the order counts as a retry of that one.
    pub is_additional: bool,
}

/// A recorded payment for which this process answers, until it is dropped.
pub struct Attempt {
    /// The payment.
    pub signed: SignedPayment,
    /// Whether an earlier process made it.
    pub is_resumed: bool,
    _lock: PaymentLock,
}

/// How an [`Attempt`] has ended.
pub enum Outcome {
    /// For good.
    Accepted,
    /// For good, since another payment has spent one of its coins.
    Rejected {
        /// The coins that it has lost. Its others are free again.
        lost: Vec<OutPoint>,
    },
    /// It breaks this rule of the ledger, so no validator will ever take it.
    Invalid(String),
    /// It may yet be accepted.
    Undecided {
        /// Why the node has not taken it, unless it has.
        obstacle: Option<String>,
    },
}

/// Pays from one wallet through one node, until a deadline. Any number of processes may do so at
/// once. It blocks its thread while it writes the wallet.
pub struct Spender<'a> {
    path: &'a Path,
    node: &'a mut Client,
    deadline: Instant,
}

/// What came of one look at the wallet's coins.
enum Choice {
    Recorded(Attempt),
    /// Another process has taken some, or more have become free.
    Outdated,
    TooFew(Shortfall),
}

impl<'a> Spender<'a> {
    /// Each step is tried once even if `patience` is zero.
    pub fn new(path: &'a Path, node: &'a mut Client, patience: Duration) -> Self {
        Self { path, node, deadline: Instant::now() + patience }
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Signs and records a payment, after waiting for the change of others if it needs that. If
    /// this fails, nothing has been signed for the order.
    pub async fn begin(&mut self, order: &Order<'_>) -> Result<Attempt, Error> {
        loop {
            let wallet = Wallet::open(self.path)?;
            let script_pubkey = script_for(order.to, wallet.network).map_err(Error::Settings)?;
            let paid = TxOut { value: order.amount, script_pubkey };
            let holdings = wallet.holdings(self.node).await?;
            let choice = Wallet::update(self.path, |it| it.choose(order, &paid, &holdings))?;
            // A failure here costs nothing but time, whereas an error would hide the new record.
            let _ = self.send_stranded(&holdings).await;
            match choice {
                Choice::Recorded(attempt) => return Ok(attempt),
                Choice::Outdated => {}
                Choice::TooFew(shortfall) => {
                    let expected = holdings.expected(&wallet);
                    let may_suffice =
                        shortfall.available.to_sat().saturating_add(expected.to_sat())
                            >= order.amount.to_sat().saturating_add(shortfall.fee.to_sat());
                    if !may_suffice || self.time_left().is_zero() {
                        return Err(too_few(order, &shortfall, &holdings, may_suffice));
                    }
                    self.wait_for_change(&holdings).await?;
                }
            }
        }
    }

    /// Sends each recorded payment that the node does not hold. One that is rejected is sent too,
    /// because that makes a node which had shelved it give up its other coins.
    async fn send_stranded(&mut self, holdings: &Holdings) -> Result<(), Error> {
        for (signed, fate) in holdings.payments() {
            if matches!(fate, Fate::Unknown | Fate::Rejected)
                && let Receipt::Invalid(_) = self.node.offer(&signed.payment).await?
            {
                Wallet::update(self.path, |wallet| {
                    wallet.forget(signed.id(), &[]);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    async fn wait_for_change(&mut self, holdings: &Holdings) -> Result<(), Error> {
        let mut pending = holdings.coins_in(CoinState::Pending);
        match pending.find_map(|coin| coin.own_spend.or(coin.other_spend)) {
            Some(id) => _ = self.node.wait_for(&[id], self.time_left().min(WAIT_MAX)).await?,
            None => sleep(self.time_left().min(PAUSE)).await,
        }
        Ok(())
    }

    /// Sends the wallet's unfinished payments again, and returns their ids.
    pub async fn resend(&mut self) -> Result<Vec<Txid>, Error> {
        let holdings = Wallet::open(self.path)?.holdings(self.node).await?;
        // An update makes sure that what was read is durable.
        Wallet::update(self.path, |_| Ok(()))?;
        self.send_stranded(&holdings).await?;
        Ok(holdings.payments().map(|(signed, _)| signed.id()).collect())
    }

    /// Takes a payment over. `None` if another process is waiting for it, or has finished it.
    pub fn resume(&self, id: Txid) -> Result<Option<Attempt>, Error> {
        Wallet::update(self.path, |wallet| wallet.resume(|signed| signed.id() == id))
    }

    /// Sends the payment until it is decided or the time is up, through any failure of the node.
    pub async fn deliver(&mut self, attempt: &Attempt) -> Outcome {
        loop {
            let outcome = match self.send_and_wait(&attempt.signed).await {
                Ok(outcome) => outcome,
                Err(error) => Outcome::Undecided { obstacle: Some(error.to_string()) },
            };
            if !matches!(outcome, Outcome::Undecided { .. }) || self.time_left().is_zero() {
                return outcome;
            }
            sleep(self.time_left().min(PAUSE)).await;
        }
    }

    async fn send_and_wait(&mut self, signed: &SignedPayment) -> Result<Outcome, Error> {
        let obstacle = match self.node.offer(&signed.payment).await? {
            Receipt::Taken => None,
            Receipt::Refused(cause) => Some(cause),
            Receipt::Invalid(cause) => return Ok(Outcome::Invalid(cause)),
        };
        let patience = self.time_left().min(WAIT_MAX);
        let progress = Progress::of(&signed.payment, self.node, patience).await?;
        Ok(match progress.fate {
            Fate::Accepted => Outcome::Accepted,
            Fate::Rejected => Outcome::Rejected { lost: progress.spent },
            Fate::Pending | Fate::Unknown => Outcome::Undecided { obstacle },
        })
    }

    /// Notes that the caller has been told the outcome. Until then, a retry of the order resumes
    /// the payment even if it has been accepted.
    pub fn finish(&self, attempt: Attempt, outcome: &Outcome) -> Result<(), Error> {
        let id = attempt.signed.id();
        Wallet::update(self.path, |wallet| {
            match outcome {
                Outcome::Accepted => wallet.forget(id, attempt.signed.payment.inputs()),
                Outcome::Rejected { lost } => wallet.forget(id, lost),
                Outcome::Invalid(_) => wallet.forget(id, &[]),
                Outcome::Undecided { obstacle: None } => wallet.set_timed_out(id, true),
                // The node may have taken it unseen, so this counts as an interruption.
                Outcome::Undecided { obstacle: Some(_) } => {}
            }
            Ok(())
        })
    }
}

/// These run within an update. `holdings` are from before it, when the file may have been different.
impl Wallet {
    fn choose(
        &mut self,
        order: &Order<'_>,
        paid: &TxOut,
        holdings: &Holdings,
    ) -> Result<Choice, Error> {
        if self.forget_decided(holdings) {
            return Ok(Choice::Outdated);
        }
        let is_same = |it: &SignedPayment| it.genesis == holdings.genesis && it.paid() == paid;
        if !order.is_additional
            && let Some(attempt) = self.resume(is_same)?
        {
            return Ok(Choice::Recorded(attempt));
        }
        let used = self.used_coins();

        // A wallet that kept no record may have made this very payment. Signing is deterministic,
        // so it can be made again, to the byte.
        if !order.is_additional
            && let Ok(plan) = self.plan(holdings.coins.iter(), paid, order.fee_rate)
            && plan.inputs.iter().all(|(name, ..)| !used.contains(name))
            && let id = plan.id()
            && holdings.coins.iter().any(|coin| coin.other_spend == Some(id))
        {
            let signed = plan.sign(holdings.genesis)?;
            return self.start(signed, true).map(Choice::Recorded);
        }

        let free = holdings.coins_in(CoinState::Free).filter(|coin| !used.contains(&coin.name));
        match self.plan(free, paid, order.fee_rate) {
            Ok(plan) => {
                let signed = plan.sign(holdings.genesis)?;
                if signed.fee > signed.payment.fee_at(FEE_RATE_MAX_DEFAULT) {
                    return Err(Error::Refused(format!(
                        "a fee of {} satoshis is over {} for each virtual byte; lower the fee rate",
                        signed.fee.to_sat(),
                        FEE_RATE_MAX_DEFAULT.to_sat_per_vb_floor()
                    )));
                }
                self.start(signed, false).map(Choice::Recorded)
            }
            Err(shortfall) => {
                let mut free = holdings.coins_in(CoinState::Free);
                let is_outdated = free.any(|coin| used.contains(&coin.name));
                Ok(if is_outdated { Choice::Outdated } else { Choice::TooFew(shortfall) })
            }
        }
    }

    /// Drops the payments that a retry has no use for. Returns whether that has freed coins.
    fn forget_decided(&mut self, holdings: &Holdings) -> bool {
        let mut has_freed = false;
        for (signed, progress) in &holdings.payments {
            let Some(now) = self.payments.iter().find(|it| it.id() == signed.id()) else {
                continue;
            };
            let is_rejected = progress.fate == Fate::Rejected;
            if is_rejected || (progress.fate == Fate::Accepted && now.has_timed_out) {
                self.forget(signed.id(), &progress.spent);
                has_freed |= is_rejected;
            }
        }
        has_freed
    }

    /// Takes over the oldest of the wanted payments for which no process is waiting.
    fn resume(
        &mut self,
        is_wanted: impl Fn(&SignedPayment) -> bool,
    ) -> Result<Option<Attempt>, Error> {
        for signed in Vec::from_iter(self.payments.iter().filter(|it| is_wanted(it)).cloned()) {
            if let Some(lock) = self.lock_payment(signed.id())? {
                self.set_timed_out(signed.id(), false);
                return Ok(Some(Attempt { signed, is_resumed: true, _lock: lock }));
            }
        }
        Ok(None)
    }

    fn start(&mut self, signed: SignedPayment, is_resumed: bool) -> Result<Attempt, Error> {
        self.record(signed.clone())?;
        let lock = self.lock_payment(signed.id())?.ok_or_else(|| {
            Error::Locked(format!("another process is waiting for the payment {}", signed.id()))
        })?;
        Ok(Attempt { signed, is_resumed, _lock: lock })
    }
}

fn too_few(
    order: &Order<'_>,
    shortfall: &Shortfall,
    holdings: &Holdings,
    has_waited: bool,
) -> Error {
    let mut cause = format!(
        "the wallet has {} satoshis, too few to pay {} and a fee of {}",
        shortfall.available.to_sat(),
        order.amount.to_sat(),
        shortfall.fee.to_sat()
    );
    if has_waited {
        cause += ", and no more became free in time";
    }
    let states = [CoinState::Pending, CoinState::Contested, CoinState::Frozen, CoinState::Spent];
    let held = states.into_iter().filter(|&state| holdings.total(state) > Amount::ZERO);
    let held = Vec::from_iter(held.map(|it| format!("{} are {it}", holdings.total(it).to_sat())));
    if !held.is_empty() {
        cause += &format!("; another {}, as `wallet coins` explains", held.join(" and "));
    }
    Error::Refused(cause + "; this payment was not made")
}
