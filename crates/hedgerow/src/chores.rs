//! A member's work on its own files, which the replica must not wait for.

use std::sync::Arc;
use std::time::Duration;

use hedgerow_net::Endpoint;
use hedgerow_replica::{KeyHolder, PeerId};
use tokio::task::spawn_blocking;

use crate::call::{Call, Task, WeakCalls};
use crate::cluster::Home;

const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Lets the founders start the cluster, once this member's directory says that they have. Otherwise
/// they would start it again, empty, if they all lost their data.
pub(crate) async fn record_founding(home: Home, disk: u64, is_founded: bool, calls: WeakCalls) {
    // Those that start from a backup refuse to start without its data.
    let is_restored = home.settings.restored;
    let Ok(recorded) = spawn_blocking(move || home.record_founding(disk)).await else { return };
    if is_restored || matches!(recorded, Ok(true)) {
        calls.send(Call::Found);
    } else if !is_founded {
        tracing::warn!(
            error = recorded.err().map(|error| error.to_string()),
            "this member has no data, and cannot record that it founds the cluster. If the cluster \
             is new, run `hedgerow found DIR` once. If it has run before, its volumes are missing"
        );
    }
}

/// Has the cluster revoke this member's old key, whenever it has been given a new one.
pub(crate) async fn announce_keys(me: PeerId, endpoint: Arc<Endpoint>, calls: WeakCalls) {
    loop {
        let endpoint = endpoint.clone();
        if let Ok(Some(generation)) =
            spawn_blocking(move || endpoint.unannounced_generation()).await
        {
            let task = Task::KeyUsed(KeyHolder::Member(me), generation);
            if let Some(Ok(_)) = calls.ask(|respond| Call::Task(task, respond, None)).await {
                tracing::info!("this member's old key is now refused");
            }
        }
        tokio::time::sleep(KEY_CHECK_INTERVAL).await;
    }
}
