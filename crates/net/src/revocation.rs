//! Turning away keys that have been renewed, on connections that are open too.

use std::collections::BTreeMap;

use tokio::sync::watch;

use crate::Principal;

/// The oldest generation of each holder's key that is still accepted.
pub type Generations = BTreeMap<Principal, u64>;

/// The key that the other end of a connection has shown.
pub(crate) struct PeerKey {
    pub(crate) holder: Principal,
    pub(crate) generation: u64,
    accepted: watch::Receiver<Generations>,
}

impl PeerKey {
    pub(crate) fn new(
        holder: Principal,
        generation: u64,
        accepted: watch::Receiver<Generations>,
    ) -> Self {
        Self { holder, generation, accepted }
    }

    fn is_revoked_by(&self, accepted: &Generations) -> bool {
        accepted.get(&self.holder).is_some_and(|&oldest| self.generation < oldest)
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.is_revoked_by(&self.accepted.borrow())
    }

    /// Returns once it is.
    pub(crate) async fn revoked(&self) {
        if self.accepted.clone().wait_for(|accepted| self.is_revoked_by(accepted)).await.is_err() {
            std::future::pending().await
        }
    }
}
