//! Copies an etcd as it was at one revision. The keys keep their revisions, versions and leases.

mod changes;
mod leases;
mod link;
mod pages;
mod rights;
mod target;
mod version2;

use std::ops::Range;

use anyhow::ensure;
use bytes::Bytes;
use hedgerow_etcd::proto::{RangeRequest, RangeResponse};

use self::leases::Leases;
use self::link::Link;
use self::pages::{Page, Pages};
use self::target::Target;
use super::{ETCD, Quoted, Report, addresses};
use crate::Import;

/// As a range's key a zero byte is the first of all, and as its end it stands for no end.
const ALL_KEYS: Range<Bytes> = Bytes::from_static(&[0])..Bytes::from_static(&[0]);

/// How many keys there are now, with the header.
async fn census(link: &Link) -> anyhow::Result<RangeResponse> {
    let Range { start: key, end: range_end } = ALL_KEYS;
    link.range(&RangeRequest { key, range_end, count_only: true, ..Default::default() }).await
}

pub(super) async fn run(
    import: &Import,
    report: &mut Report,
    progress: impl FnMut(u64, u64),
) -> anyhow::Result<()> {
    let (from, into) = addresses(import, ETCD)?;
    let (source, target) = (Link::open(&from, import).await?, Link::open(&into, import).await?);
    let (there, here) = (census(&source).await?, census(&target).await?);
    let [old, new] = [there.header, here.header].map(Option::unwrap_or_default);
    ensure!(old.cluster_id != new.cluster_id, "{from} and {into} are of one cluster");
    ensure!(
        import.replace || here.count == 0,
        "{into} has keys; give --replace to leave only the source's there"
    );
    rights::list_missing(&source, &target, report).await?;
    version2::list_keys(&from, import, report).await;

    let target = Target::open(target, old.revision).await?;
    report.has_begun = true;
    let mut copier = Copier { source, target, leases: Leases::new(), copied: 0, removed: 0 };
    copier.copy_keys(here.count > 0, there.count as u64, report, progress).await?;

    // No lease can end yet, so the target has exactly what was sent.
    let Copier { source, target, leases, copied, removed } = copier;
    let found = census(&target.link).await?.count as u64;
    ensure!(
        found == copied,
        "{into} has {found} keys where {copied} were copied; stop whatever else writes to it"
    );
    let settled = leases.settle(&source, &target, import.replace).await?;
    let (keys, leases) = (copied - settled.ended_keys, settled.leases);
    report
        .summary
        .push(format!("Copied {keys} keys and {leases} leases, as of revision {}.", old.revision));
    if import.replace {
        report.summary.push(format!("Removed {removed} keys that the source does not have."));
    }
    if let keys @ 1.. = settled.ended_keys {
        report
            .summary
            .push(format!("The leases of {keys} more keys ended at the source meanwhile."));
    }
    // This comes last, so that it finds a key that was put again as its old lease ended.
    changes::list(&source, old.revision, report).await
}

/// An import of an etcd that is under way.
struct Copier {
    source: Link,
    target: Target,
    leases: Leases,
    /// How many keys the target has taken.
    copied: u64,
    /// How many of the target's keys the source did not have.
    removed: u64,
}

impl Copier {
    /// Each page of the source stands for a span of keys, in which it replaces the target's.
    async fn copy_keys(
        &mut self,
        has_old_keys: bool,
        total: u64,
        report: &mut Report,
        mut progress: impl FnMut(u64, u64),
    ) -> anyhow::Result<()> {
        let mut pages = Pages::with_values(ALL_KEYS, self.target.revision);
        while let Some(Page { span, kvs }) = pages.next(&self.source).await? {
            if has_old_keys {
                self.removed += self.target.remove_all_but(span, &kvs).await?;
            }
            self.leases.hold(&kvs, &self.target).await?;
            let oversized = self.target.put(&kvs).await?;
            self.copied += (kvs.len() - oversized.len()) as u64;
            for kv in oversized {
                self.leases.forget_key(kv.lease);
                let name = Quoted(&kv.key);
                report.missing.push(format!("{name}: with its value it is over 1.5 MiB"));
            }
            progress(self.copied, total);
        }
        Ok(())
    }
}
