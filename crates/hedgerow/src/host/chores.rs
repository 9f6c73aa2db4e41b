//! A host's work on its own files, which the driver must not wait for.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hedgerow_net::Endpoint;
use hedgerow_replica::{FoundersMet, GroupId, KeyHolder, MemberId, Operation, ValidatorSet};
use tokio::task::spawn_blocking;

use super::call::{Call, WeakCalls};
use crate::cluster::{ClientDirectory, NodeDirectory};

const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Lets the founders start the cluster, once this member's directory says that they have. Otherwise
/// they would start it again, empty, if they all lost their data.
pub(crate) async fn record_founding(
    node_directory: NodeDirectory,
    group: GroupId,
    met: FoundersMet,
    calls: WeakCalls,
) {
    // Those that start from a backup refuse to start without its data.
    let is_restored = node_directory.settings.restored;
    let Ok(recorded) = spawn_blocking(move || node_directory.record_founding(met.disk)).await
    else {
        return;
    };
    if is_restored || matches!(recorded, Ok(true)) {
        calls.send(Call::Found(group));
    } else if !met.is_founded {
        tracing::warn!(
            error = recorded.err().map(|error| error.to_string()),
            "this member has no data, and cannot record that it founds the cluster. If the cluster \
             is new, run `hedgerow found DIR` once. If it has run before, its volumes are missing"
        );
    }
}

/// Has the cluster revoke this member's old key, whenever it has been given a new one.
pub(crate) async fn announce_keys(me: MemberId, endpoint: Arc<Endpoint>, calls: WeakCalls) {
    loop {
        let endpoint = endpoint.clone();
        if let Ok(Some(generation)) =
            spawn_blocking(move || endpoint.unannounced_generation()).await
        {
            let announcement = Operation::KeyUsed { holder: KeyHolder::Member(me), generation };
            if let Some(Ok(_)) = calls.request(announcement).await {
                tracing::info!("this member's old key is now refused");
            }
        }
        tokio::time::sleep(KEY_CHECK_INTERVAL).await;
    }
}

/// Writes a client's validator set to its settings, unless they have a later one by now.
pub(crate) fn record_validators(directory: &Mutex<ClientDirectory>, validators: &ValidatorSet) {
    let mut directory = directory.lock().expect("recording does not panic");
    if validators.epoch > directory.validator_set().epoch
        && let Err(error) = directory.record(validators)
    {
        tracing::warn!(%error, "cannot note that the members have changed");
    }
}
