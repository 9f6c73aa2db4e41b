//! Copies an etcd as it was at one revision. The keys keep their revisions, versions and leases.

mod leases;
mod link;
mod rights;
mod target;
mod version2;

use anyhow::{Context, ensure};
use bytes::Bytes;
use hedgerow_etcd::proto::{RangeRequest, RangeResponse};
use prost::Message;

use self::leases::Leases;
use self::link::Link;
use self::target::Target;
use super::{ETCD, Quoted, Report, addresses};
use crate::arguments::Import;

/// etcd counts all the keys that are left for each page, so pages grow while their values are small.
const PAGE_KEYS: std::ops::RangeInclusive<i64> = 64..=8192;
const PAGE_BYTES: usize = 8 << 20;

/// As a range's key this is the first of all, and as its end it stands for no end.
const UNBOUNDED: Bytes = Bytes::from_static(&[0]);

/// The first key that sorts after `key`.
fn successor(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

fn everything() -> RangeRequest {
    RangeRequest { key: UNBOUNDED, range_end: UNBOUNDED, ..Default::default() }
}

/// How many keys there are now, with the header.
async fn census(link: &Link) -> anyhow::Result<RangeResponse> {
    link.range(&RangeRequest { count_only: true, ..everything() }).await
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
    let latest = census(&source).await?.header.unwrap_or_default().revision;
    if latest > old.revision {
        report.summary.push(format!(
            "The source has gone on to revision {latest}. To get its later writes, stop its writers \
             and import again with --replace."
        ));
    }
    Ok(())
}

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
        let (revision, limit) = (self.target.revision, *PAGE_KEYS.start());
        let mut page = RangeRequest { revision, limit, ..everything() };
        loop {
            let RangeResponse { kvs, more, .. } = (self.source.range(&page).await)
                .with_context(|| format!("cannot read revision {revision}"))?;
            let next = kvs.last().filter(|_| more).map(|last| successor(&last.key));
            if has_old_keys {
                let span = page.key.clone()..next.clone().unwrap_or(UNBOUNDED);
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

            let Some(next) = next else { return Ok(()) };
            let is_light = kvs.iter().map(Message::encoded_len).sum::<usize>() < PAGE_BYTES;
            let limit = if is_light { page.limit * 2 } else { page.limit / 2 };
            (page.key, page.limit) = (next, limit.clamp(*PAGE_KEYS.start(), *PAGE_KEYS.end()));
        }
    }
}
