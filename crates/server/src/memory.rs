//! A connection's end, once the memory budget has cut it off.

use std::pin::Pin;
use std::sync::Arc;

use hedgerow::memory::Account;

use crate::bell::Bell;

/// Runs `conversation` until it ends, or drops it when `account` is cut off. It comes in a box, since an async
/// function would keep room for it twice, and a conversation takes kilobytes.
pub(crate) async fn until_cut_off(account: &Account, mut conversation: Pin<Box<impl Future>>) {
    let bell = Arc::new(Bell::default());
    account.wake_on_cut_off(bell.waker());
    let warn = || {
        tracing::warn!(
            client = account.identity().address,
            bytes = account.bytes(),
            "closed a connection: memory is short, and it held the most"
        );
    };
    // The conversation must outlive the warning, since it knows who the client is.
    tokio::select! {
        biased;
        () = bell.rung() => warn(),
        _ = &mut conversation => {}
    }
}
