//! The rights of calls that the keyspace does not see, or that outlast the check at their start.

use hedgerow_etcd::{Code, Error, LocalAuth, Op};
use tokio::sync::watch;

use super::Server;
use super::caller::Caller;

/// Tells a long call when to check its caller's rights again: after each change of users or roles.
pub(super) struct Recheck {
    auth: watch::Receiver<LocalAuth>,
    /// The revision of users and roles that the call was last checked against.
    checked: u64,
}

impl Recheck {
    pub(super) fn is_due(&self) -> bool {
        self.auth.borrow().revision != self.checked
    }

    pub(super) async fn due(&mut self) {
        // The server holds a sender, so the channel stays open.
        _ = self.auth.wait_for(|auth| auth.revision != self.checked).await;
    }

    /// Runs `check` if it is due. If this is cancelled or fails, it stays due.
    pub(super) async fn run(
        &mut self,
        check: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let revision = self.auth.borrow().revision;
        if revision != self.checked {
            check.await?;
            self.checked = revision;
        }
        Ok(())
    }
}

impl Server {
    /// Call it before the call's first check, so that no change falls between the two.
    pub(super) fn recheck(&self) -> Recheck {
        let auth = self.view.auth.subscribe();
        let checked = auth.borrow().revision;
        Recheck { auth, checked }
    }

    /// For calls that must work without a quorum. This member's own view decides while it has none,
    /// and while authentication is off.
    pub(super) async fn check_login(&self, caller: &Caller) -> Result<(), Error> {
        let asks = self.view.auth.borrow().is_enabled && self.standing.borrow().has_quorum;
        if asks && self.check_not_learner().await.is_ok() {
            match self.command(Op::MayEnter, caller, &[]).await {
                Err(error) if error.code == Code::UNAVAILABLE => {}
                outcome => return outcome.map(drop),
            }
        }
        self.view.auth.borrow().check_login(&caller.credentials)
    }
}
