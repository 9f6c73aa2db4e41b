//! The memory that a worker gathers while it builds a reply.
//!
//! The code that gathers it also runs on every member for logged commands, which the budget must never fail. So it
//! asks through its thread, and only a thread that builds a slow reply can be refused.

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::accounts::Account;
use super::charge::Charge;
use crate::cancellation::Cancellation;

/// Memory is asked for this much at a time, and the first step is free.
const STEP_BYTES: usize = 256 << 10;

/// Who pays for some work, and for what it holds from the start.
#[derive(Debug)]
struct Payer {
    account: Account,
    _start: Charge,
}

/// The memory of one slow reply. It is unlimited until a host names who pays.
#[derive(Debug)]
pub struct WorkMemory {
    start_bytes: usize,
    cancellation: Cancellation,
    payer: OnceLock<Payer>,
    is_refused: AtomicBool,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<WorkMemory>>> = const { RefCell::new(None) };
}

impl WorkMemory {
    /// For work that holds `start_bytes` while it waits for a worker, and is cancelled if it is refused more.
    pub(crate) fn new(start_bytes: usize, cancellation: Cancellation) -> Arc<Self> {
        let (payer, is_refused) = Default::default();
        Arc::new(Self { start_bytes, cancellation, payer, is_refused })
    }

    /// Makes it count against that client. Only the first call counts.
    pub fn charge_to(&self, account: &Account) {
        let start = || Charge::own(account).of(self.start_bytes);
        self.payer.get_or_init(|| Payer { account: account.clone(), _start: start() });
    }

    /// A charge against whoever pays, for what outlasts the work.
    pub fn new_charge(&self) -> Option<Charge> {
        self.payer.get().map(|payer| Charge::own(&payer.account))
    }

    /// Whether the payer has had to give way.
    pub fn is_cut_off(&self) -> bool {
        self.payer.get().is_some_and(|payer| payer.account.is_cut_off())
    }

    /// Has all that `work` gathers on this thread count here.
    pub(crate) fn during<T>(self: Arc<Self>, work: impl FnOnce() -> T) -> T {
        let _outer = Outer(CURRENT.replace(Some(self)));
        work()
    }
}

/// Puts back what its thread was working on before, also after a panic.
struct Outer(Option<Arc<WorkMemory>>);

impl Drop for Outer {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

/// Whether this thread builds a slow reply that has been refused memory, and has been cancelled for that.
pub fn is_work_refused() -> bool {
    CURRENT.with_borrow(|work| work.as_ref().is_some_and(|it| it.is_refused.load(Relaxed)))
}

/// Memory that the work on this thread has gathered. It counts until this is dropped.
#[derive(Debug, Default)]
pub struct Gathered {
    bytes: usize,
    /// How much it may reach before it asks again, beyond the free step.
    granted_bytes: usize,
    charge: Option<Box<Charge>>,
}

impl Gathered {
    /// Returns whether the work may take `bytes` more. If not, it has been cancelled.
    #[inline]
    #[must_use]
    pub fn add(&mut self, bytes: usize) -> bool {
        self.reach(self.bytes.saturating_add(bytes))
    }

    /// As [`add`](Self::add), for `bytes` in all.
    #[inline]
    #[must_use]
    pub fn reach(&mut self, bytes: usize) -> bool {
        self.bytes = bytes;
        bytes <= self.granted_bytes + STEP_BYTES || self.ask()
    }

    #[cold]
    fn ask(&mut self) -> bool {
        // An estimate can be absurd, and must not overflow the counts.
        let wanted = self.bytes.min(1 << 48);
        let is_granted = CURRENT.with_borrow(|work| {
            let Some(work) = work else { return true };
            let Some(Payer { account, .. }) = work.payer.get() else { return true };
            let charge = self.charge.get_or_insert_with(|| Charge::own(account).into());
            let fits = !work.is_refused.load(Relaxed) && charge.try_set(wanted + STEP_BYTES);
            if !fits {
                work.is_refused.store(true, Relaxed);
                work.cancellation.cancel();
            }
            fits
        });
        if is_granted {
            self.granted_bytes = wanted;
        }
        is_granted
    }
}
