//! A connection's end, once the memory budget has cut it off.

use std::sync::Arc;

use hedgerow::memory::Account;

use crate::bell::Bell;

/// Runs `conversation` until it ends, or drops it when `account` is cut off.
pub(crate) async fn until_cut_off(account: &Account, conversation: impl Future<Output = ()>) {
    let bell = Arc::new(Bell::default());
    account.wake_on_cut_off(bell.waker());
    let warn = || {
        tracing::warn!(
            client = account.identity().address,
            bytes = account.bytes(),
            "closed a connection: memory is short, and it held the most"
        );
    };
    // It must outlive the warning, since it knows who the client is.
    let mut conversation = std::pin::pin!(conversation);
    tokio::select! {
        biased;
        () = bell.rung() => warn(),
        () = &mut conversation => {}
    }
}
