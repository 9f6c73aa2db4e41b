//! The budget, its accounts, and the choice of who gives way.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;

/// An account with no more than this never gives way. The limit on clients keeps all of those within their third.
const MODEST_BYTES: usize = 20 << 10;
const BYTES_PER_CLIENT: usize = 64 << 10;

/// A command is held many times on every member, and all members may be sent one at once. So it may take only
/// one part in this many.
const PARTS_PER_REQUEST: usize = 32;

/// How operators know a client.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Where it has connected from.
    pub address: String,
    /// What it calls itself, if anything.
    pub name: String,
}

/// What one client holds.
#[derive(Clone, Debug)]
pub struct ClientMemory {
    /// The client.
    pub identity: Identity,
    /// Its own bytes, and all those that it shares with others.
    pub bytes: usize,
}

/// One account's counts.
struct Usage {
    bytes: AtomicUsize,
    is_cut_off: AtomicBool,
    on_cut_off: OnceLock<Waker>,
    identify: Box<dyn Fn() -> Identity + Send + Sync>,
}

impl Usage {
    fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

/// All accounts, by their numbers.
#[derive(Default)]
struct Accounts {
    open: BTreeMap<u64, Arc<Usage>>,
    /// These have yet to let go of their memory.
    cut_off: BTreeMap<u64, Arc<Usage>>,
    last_number: u64,
}

/// What the clones of a budget share.
struct Pool {
    total_bytes: usize,
    /// Shared bytes count once.
    used_bytes: AtomicUsize,
    cut_off_count: AtomicU64,
    accounts: Mutex<Accounts>,
}

/// How much memory one member may take. Clones share it, and the default one is unlimited.
#[derive(Clone)]
pub struct MemoryBudget(Arc<Pool>);

impl Default for MemoryBudget {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl MemoryBudget {
    /// A budget of that size.
    pub fn new(total_bytes: usize) -> Self {
        let (used_bytes, cut_off_count, accounts) = Default::default();
        Self(Arc::new(Pool { total_bytes, used_bytes, cut_off_count, accounts }))
    }

    /// Its size.
    pub fn total_bytes(&self) -> usize {
        self.0.total_bytes
    }

    /// The part that clients may hold together.
    pub fn client_bytes_max(&self) -> usize {
        self.total_bytes() / 3
    }

    /// How much they do hold.
    pub fn client_bytes(&self) -> usize {
        self.0.used_bytes.load(Relaxed)
    }

    /// Whether they hold so much that connections should make do with small buffers.
    pub fn is_tight(&self) -> bool {
        self.client_bytes() > self.client_bytes_max() / 2
    }

    /// How many clients it has room for.
    pub fn clients_max(&self) -> usize {
        self.total_bytes() / BYTES_PER_CLIENT
    }

    /// The largest request that it has room for.
    pub fn request_bytes_max(&self) -> usize {
        self.total_bytes() / PARTS_PER_REQUEST
    }

    /// How many clients have been cut off.
    pub fn cut_off_count(&self) -> u64 {
        self.0.cut_off_count.load(Relaxed)
    }

    /// Up to `count` of the clients that hold more than a modest amount, the largest first.
    pub fn largest_clients(&self, count: usize) -> Vec<ClientMemory> {
        let is_large = |usage: &&Arc<Usage>| usage.bytes() > MODEST_BYTES;
        let mut large = Vec::from_iter(self.accounts().open.values().filter(is_large).cloned());
        large.sort_by_cached_key(|usage| Reverse(usage.bytes()));
        let show = |it: &Arc<Usage>| ClientMemory { identity: (it.identify)(), bytes: it.bytes() };
        large.iter().take(count).map(show).collect()
    }

    /// Opens a client's account. `identify` is called only when operators are told of the client.
    pub fn open(&self, identify: impl Fn() -> Identity + Send + Sync + 'static) -> Account {
        let (bytes, is_cut_off, on_cut_off) = Default::default();
        let usage = Arc::new(Usage { bytes, is_cut_off, on_cut_off, identify: Box::new(identify) });
        let mut accounts = self.accounts();
        accounts.last_number += 1;
        let number = accounts.last_number;
        accounts.open.insert(number, usage.clone());
        Account(Arc::new(OpenAccount { budget: self.clone(), number, usage }))
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.0.accounts.lock().expect("no holder of the lock panics")
    }

    pub(super) fn used_bytes(&self) -> &AtomicUsize {
        &self.0.used_bytes
    }

    /// Cuts off the largest accounts until the others fit.
    pub(super) fn make_room(&self) {
        if self.client_bytes() > self.client_bytes_max() {
            self.make_room_for(None, 0);
        }
    }

    /// Likewise, until `bytes` more fit. If it comes to the `asker`, it returns false instead. What is asked for
    /// counts only afterwards, so that no other thread cuts anybody off for an estimate that is then refused.
    pub(super) fn make_room_for(&self, asker: Option<Asker<'_>>, bytes: usize) -> bool {
        let needed = || self.client_bytes() + bytes;
        let is_cut_off = || asker.is_some_and(|it| it.account.is_cut_off());
        if needed() <= self.client_bytes_max() {
            return !is_cut_off();
        }
        let accounts = &mut *self.accounts();
        let asked = |number| asker.filter(|it| it.account.0.number == number).map(|it| it.bytes);
        let mut leaving: usize = accounts.cut_off.values().map(|usage| usage.bytes()).sum();
        while !is_cut_off() && needed().saturating_sub(leaving) > self.client_bytes_max() {
            let sizes = accounts
                .open
                .iter()
                .map(|(&number, it)| (it.bytes() + asked(number).unwrap_or(0), number));
            let Some((size, number)) = sizes.max().filter(|&(size, _)| size > MODEST_BYTES) else {
                break;
            };
            if asked(number).is_some() {
                return false;
            }
            let usage = accounts.open.remove(&number).expect("it has just been found");
            leaving += size;
            usage.is_cut_off.store(true, Relaxed);
            usage.on_cut_off.get().inspect(|waker| waker.wake_by_ref());
            self.0.cut_off_count.fetch_add(1, Relaxed);
            accounts.cut_off.insert(number, usage);
        }
        !is_cut_off()
    }
}

/// An account, and how much more it would hold.
#[derive(Clone, Copy)]
pub(super) struct Asker<'a> {
    pub(super) account: &'a Account,
    pub(super) bytes: usize,
}

impl std::fmt::Debug for MemoryBudget {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("MemoryBudget").field(&self.total_bytes()).finish()
    }
}

/// What the clones of an account share. It closes with the last of them.
struct OpenAccount {
    budget: MemoryBudget,
    number: u64,
    usage: Arc<Usage>,
}

impl Drop for OpenAccount {
    fn drop(&mut self) {
        let mut accounts = self.budget.accounts();
        accounts.open.remove(&self.number);
        accounts.cut_off.remove(&self.number);
        drop(accounts);
        // What it has shared with others is still held, so they may have to go too.
        self.budget.make_room();
    }
}

/// One client's part of a [`MemoryBudget`]. Clones share it, and the default one is unlimited.
#[derive(Clone)]
pub struct Account(Arc<OpenAccount>);

impl Default for Account {
    fn default() -> Self {
        MemoryBudget::default().open(Identity::default)
    }
}

impl Account {
    /// The budget that it is part of.
    pub fn budget(&self) -> &MemoryBudget {
        &self.0.budget
    }

    /// Whose it is.
    pub fn identity(&self) -> Identity {
        (self.0.usage.identify)()
    }

    /// The client's own bytes, and all those that it shares with others.
    pub fn bytes(&self) -> usize {
        self.0.usage.bytes()
    }

    /// Whether the client's connection must be closed at once. The budget already counts on that.
    pub fn is_cut_off(&self) -> bool {
        self.0.usage.is_cut_off.load(Relaxed)
    }

    /// Has `waker` woken when it is cut off. Only the first call counts.
    pub fn wake_on_cut_off(&self, waker: Waker) {
        self.0.usage.on_cut_off.get_or_init(|| waker);
    }

    pub(super) fn used_bytes(&self) -> &AtomicUsize {
        &self.0.usage.bytes
    }
}

impl std::fmt::Debug for Account {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Account").field(&self.bytes()).finish()
    }
}
