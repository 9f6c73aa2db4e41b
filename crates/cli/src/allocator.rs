//! The binary's allocator. A gRPC call allocates dozens of times, and with thousands under way the
//! system's allocator took a fifth of a member's time.

use std::time::{Duration, Instant};

use hedgerow::memory::MemoryBudget;
use mimalloc::sys::mi_option_purge_delay;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECTION_INTERVAL: Duration = Duration::from_secs(2);
const BUDGET_INTERVAL: Duration = Duration::from_millis(100);

/// Clients hold much from one part in this many of what they may.
const EAGER_FROM_PARTS: usize = 8;

/// It returns memory only in the course of its work, so an idle process would keep its peak.
pub(crate) async fn return_free_memory() {
    loop {
        tokio::time::sleep(COLLECTION_INTERVAL).await;
        mimalloc::collect(false);
    }
}

/// It keeps freed memory for seconds, which spares page faults. But what greedy clients leave behind would then
/// come on top of the budget. So while clients hold much, it gives memory back at once.
pub(crate) async fn follow_budget(budget: MemoryBudget) {
    let usual_delay = mimalloc::option_get(mi_option_purge_delay);
    let mut eager_until = Instant::now();
    loop {
        tokio::time::sleep(BUDGET_INTERVAL).await;
        let now = Instant::now();
        if budget.client_bytes() > budget.client_bytes_max() / EAGER_FROM_PARTS {
            if eager_until <= now {
                mimalloc::collect(true);
            }
            eager_until = now + COLLECTION_INTERVAL;
        }
        mimalloc::option_set(
            mi_option_purge_delay,
            if now < eager_until { 0 } else { usual_delay },
        );
    }
}
