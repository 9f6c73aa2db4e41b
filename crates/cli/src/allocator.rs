//! The binary's allocator. A gRPC call allocates dozens of times, and with thousands under way the
//! system's allocator took a fifth of a member's time.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECTION_INTERVAL: Duration = Duration::from_secs(2);

/// It returns memory only in the course of its work, so an idle process would keep its peak.
pub(crate) async fn return_free_memory() {
    loop {
        tokio::time::sleep(COLLECTION_INTERVAL).await;
        mimalloc::collect(false);
    }
}
