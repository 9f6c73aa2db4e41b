//! Who sends a request.

use std::sync::atomic::AtomicU64;

/// How operators know a client.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Where it has connected from.
    pub address: String,
    /// What it calls itself, if anything.
    pub name: String,
}

/// One client's connection, as a node sees it.
pub struct Requester {
    identify: Box<dyn Fn() -> Identity + Send + Sync>,
    /// The node's count of all clients' bytes at which this one will be within its share again.
    pub within_share_at: AtomicU64,
}

impl Requester {
    /// `identify` is called only when a request of the client's is slow.
    pub fn new(identify: impl Fn() -> Identity + Send + Sync + 'static) -> Self {
        Self { identify: Box::new(identify), within_share_at: AtomicU64::new(0) }
    }

    /// Who it is now.
    pub fn identity(&self) -> Identity {
        (self.identify)()
    }
}

impl std::fmt::Debug for Requester {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Requester").finish_non_exhaustive()
    }
}
