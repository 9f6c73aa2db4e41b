//! Counting bytes for as long as they are held.

use std::sync::atomic::Ordering::Relaxed;

use super::accounts::{Account, Asker, MemoryBudget};

/// Whom a charge counts against.
#[derive(Debug)]
enum Payer {
    Client(Account),
    Sharer(Account),
    Budget(MemoryBudget),
}

/// Some bytes that count until this is dropped.
///
/// Bytes that many clients share take one [common](Self::common) charge, which counts towards the budget, and a
/// [share](Self::share) for each client, which only decides who is the largest.
#[derive(Debug)]
pub struct Charge {
    payer: Payer,
    bytes: usize,
}

impl Charge {
    /// For bytes that are held for this client alone. It starts empty, as the other kinds do.
    pub fn own(account: &Account) -> Self {
        Self { payer: Payer::Client(account.clone()), bytes: 0 }
    }

    /// For bytes that this client keeps in memory, and others may too.
    pub fn share(account: &Account) -> Self {
        Self { payer: Payer::Sharer(account.clone()), bytes: 0 }
    }

    /// For bytes that clients share.
    pub fn common(budget: &MemoryBudget) -> Self {
        Self { payer: Payer::Budget(budget.clone()), bytes: 0 }
    }

    /// How much it counts.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether its client has been cut off.
    pub fn is_cut_off(&self) -> bool {
        self.account().is_some_and(Account::is_cut_off)
    }

    /// The same charge, [set](Self::set) to `bytes`.
    pub fn of(mut self, bytes: usize) -> Self {
        self.set(bytes);
        self
    }

    /// Counts bytes that are held already. If they do not fit, the largest clients are cut off.
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        // Who must give way for common bytes is known only once their sharers have been charged.
        if bytes != self.bytes && self.count(bytes) && self.account().is_some() {
            self.budget().make_room();
        }
    }

    /// Counts bytes that are about to be taken. If they do not fit, larger clients are cut off. Returns false,
    /// and stays as it was, if its own client would be.
    #[must_use]
    pub fn try_set(&mut self, bytes: usize) -> bool {
        let growth = bytes.saturating_sub(self.bytes);
        let asker = self.account().map(|account| Asker { account, bytes: growth });
        let new_bytes = if matches!(self.payer, Payer::Sharer(_)) { 0 } else { growth };
        let fits = growth == 0 || self.budget().make_room_for(asker, new_bytes);
        if fits {
            self.count(bytes);
        }
        fits
    }

    /// Returns whether it has grown.
    fn count(&mut self, bytes: usize) -> bool {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let change = bytes.wrapping_sub(before);
        self.account().inspect(|account| _ = account.used_bytes().fetch_add(change, Relaxed));
        if !matches!(self.payer, Payer::Sharer(_)) {
            self.budget().used_bytes().fetch_add(change, Relaxed);
        }
        bytes > before
    }

    fn account(&self) -> Option<&Account> {
        match &self.payer {
            Payer::Client(account) | Payer::Sharer(account) => Some(account),
            Payer::Budget(_) => None,
        }
    }

    fn budget(&self) -> &MemoryBudget {
        match &self.payer {
            Payer::Client(account) | Payer::Sharer(account) => account.budget(),
            Payer::Budget(budget) => budget,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.count(0);
    }
}

/// Bytes with their charge, to be the owner of a buffer that others will drop.
pub struct Charged<T> {
    bytes: T,
    _charge: Charge,
}

impl<T: AsRef<[u8]>> Charged<T> {
    /// Adds the size of `bytes` to `charge`.
    pub fn new(bytes: T, charge: Charge) -> Self {
        let total = charge.bytes() + bytes.as_ref().len();
        Self { bytes, _charge: charge.of(total) }
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Charged<T> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}
