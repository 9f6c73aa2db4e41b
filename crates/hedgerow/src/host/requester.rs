//! One client's connection, and its share of a node.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use hedgerow_machine::memory::Account;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

/// A client is light while it sends at most one byte in this many of all clients', but for a burst.
const LIGHT_SHARE: u64 = 64;
const LIGHT_BURST_BYTES: u64 = 16 << 10;

/// A flood has small requests too, where it begins or a read ends amid a pipeline. It has not this many in a row.
const SMALL_IN_A_ROW_MIN: usize = 8;

/// Small requests can ask for large replies, which other clients' requests wait behind. So a connection's
/// requests wait while the replies that it is owed are expected to take this much.
const OWED_BYTES_MAX: usize = 16 << 20;

/// What is expected of a new connection's replies.
const FIRST_REPLY_BYTES: usize = 256 << 10;

/// No request waits for replies that are expected to be smaller than this.
const SMALL_REPLY_BYTES: usize = 1 << 10;

/// One client's connection, as a node sees it.
#[derive(Debug)]
pub struct Requester {
    account: Account,
    /// The node's count of all clients' bytes at which this one will be within its share again.
    within_share_at: AtomicU64,
    /// How many of its latest requests have been small.
    small_in_a_row: AtomicUsize,
    owed: Arc<Semaphore>,
    /// Only its holder waits for that, so the others go by what is expected when their turn comes.
    turn: Mutex<()>,
    /// It rises at once with a large reply, and falls by an eighth with each smaller one.
    expected_reply_bytes: AtomicUsize,
}

impl Requester {
    /// For the connection whose memory `account` counts.
    pub fn new(account: Account) -> Arc<Self> {
        Arc::new(Self {
            account,
            within_share_at: AtomicU64::new(0),
            small_in_a_row: AtomicUsize::new(0),
            owed: Semaphore::new(OWED_BYTES_MAX).into(),
            turn: Mutex::default(),
            expected_reply_bytes: FIRST_REPLY_BYTES.into(),
        })
    }

    /// Who it is, and what it holds of the member's memory.
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// Counts a request against its share of the `offered_bytes` of all clients, and returns whether it is light.
    /// It is a leaky bucket with those as its clock. The bucket holds two bursts, so an old flood is soon forgotten.
    pub(super) fn charge(&self, bytes: u64, offered_bytes: &AtomicU64) -> bool {
        let now = offered_bytes.fetch_add(bytes, Relaxed);
        let owed = self.within_share_at.load(Relaxed).saturating_sub(now) + bytes * LIGHT_SHARE;
        let burst = LIGHT_BURST_BYTES * LIGHT_SHARE;
        self.within_share_at.store(now + owed.min(2 * burst), Relaxed);
        owed <= burst
    }

    /// Counts a request, and returns whether the client has lately sent only small ones.
    pub(super) fn count_request(&self, is_small: bool) -> bool {
        let count = if is_small { self.small_in_a_row.load(Relaxed) + 1 } else { 0 };
        self.small_in_a_row.store(count, Relaxed);
        count >= SMALL_IN_A_ROW_MIN
    }

    /// Waits until it may be owed one more reply.
    pub(super) async fn expect_reply(&self) -> Option<OwnedSemaphorePermit> {
        let expected =
            || Some(self.expected_reply_bytes.load(Relaxed)).filter(|&it| it >= SMALL_REPLY_BYTES);
        expected()?;
        let _turn = self.turn.lock().await;
        self.owed.clone().acquire_many_owned(expected()?.min(OWED_BYTES_MAX) as u32).await.ok()
    }

    /// A request has failed. Those that wait behind it must fail in their stated time too.
    pub(super) fn on_failure(&self) {
        self.expected_reply_bytes.store(0, Relaxed);
    }

    /// The node has built it a reply of that size, on its own thread.
    pub(super) fn on_reply(&self, bytes: usize) {
        let expected = self.expected_reply_bytes.load(Relaxed);
        self.expected_reply_bytes.store(bytes.max(expected - expected / 8), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// How many requests it may have under way, up to a thousand.
    async fn concurrency(requester: &Requester) -> usize {
        let mut permits = Vec::new();
        while permits.len() < 1000
            && let Ok(permit) =
                tokio::time::timeout(Duration::from_secs(1), requester.expect_reply()).await
        {
            permits.push(permit);
        }
        permits.len()
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_has_few_requests_under_way_until_its_replies_prove_small() {
        let requester = Requester::new(Account::default());
        assert_eq!(concurrency(&requester).await, 64);
        (0..64).for_each(|_| requester.on_reply(100));
        assert_eq!(concurrency(&requester).await, 1000);
        requester.on_reply(4 << 20);
        assert_eq!(concurrency(&requester).await, 4);
    }
}
