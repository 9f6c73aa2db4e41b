//! What was written to the source after the revision that was copied.

use std::collections::BTreeMap;

use hedgerow_etcd::Revision;

use super::link::Link;
use super::pages::{Page, Pages};
use super::{ALL_KEYS, leases};
use crate::{Quoted, Report};

/// Beyond this many, changed keys are only counted.
const NAMED_KEYS_MAX: usize = 100;

/// Lists the keys that were put or deleted since `copied`. A key that went with its lease does not
/// count, since the copy's goes the same way.
pub(super) async fn list(
    source: &Link,
    copied: Revision,
    report: &mut Report,
) -> anyhow::Result<()> {
    let latest = source.header().await?.revision;
    if latest == copied {
        return Ok(());
    }
    // This is read after the revision, so it has no lease that had ended by then.
    let live_leases = leases::list(source).await?;
    let mut changed = 0;
    let mut note = |key: &[u8], change: &str| {
        changed += 1;
        if changed <= NAMED_KEYS_MAX {
            let name = Quoted(key);
            report.missing.push(format!("{name}: it was {change} at the source meanwhile"));
        }
    };
    let mut old_pages = Pages::without_values(ALL_KEYS, copied);
    while let Some(Page { span, kvs }) = old_pages.next(source).await? {
        let mut vanished = BTreeMap::from_iter(kvs.into_iter().map(|kv| (kv.key, kv.lease)));
        let mut new_pages = Pages::without_values(span, latest);
        while let Some(page) = new_pages.next(source).await? {
            for kv in page.kvs {
                vanished.remove(&kv.key);
                if kv.mod_revision > copied {
                    note(&kv.key, "put");
                }
            }
        }
        for (key, lease) in vanished {
            if lease == 0 || live_leases.contains(&lease) {
                note(&key, "deleted");
            }
        }
    }
    if changed > NAMED_KEYS_MAX {
        let others = changed - NAMED_KEYS_MAX;
        report.missing.push(format!("{others} more keys that changed at the source meanwhile"));
    }
    if changed > 0 {
        report.summary.push(format!(
            "The source has gone on to revision {latest}. To get its later writes, stop its writers \
             and import again with --replace."
        ));
    }
    Ok(())
}
