//! Tells the Sentinel clients that only listen, such as Jedis's pool, when a member has gone.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hedgerow::Node;
use hedgerow_redis::ConnectionRegistry;

const INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn announce_switches(node: Node, registry: Arc<ConnectionRegistry>) {
    let mut reached = BTreeSet::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        if registry.has_subscribers()
            && let Some(status) = node.status().await.filter(|it| it.quorum)
        {
            let now = BTreeSet::from_iter(
                status.members.into_iter().filter(|it| it.reachable).map(|it| it.name),
            );
            if !std::mem::replace(&mut reached, now).is_subset(&reached) {
                registry.announce_switch();
            }
        }
    }
}
