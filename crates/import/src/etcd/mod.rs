//! Copies an etcd as it was at one revision, and can follow it from there. The keys keep their revisions, versions and leases.

mod changes;
mod file;
mod follow;
mod leases;
mod link;
mod pages;
mod rights;
mod target;
mod verify;
mod version2;
mod watch;

use std::ops::Range;

use anyhow::ensure;
use bytes::Bytes;
use hedgerow_etcd::proto::follow_request::Action;
use hedgerow_etcd::proto::{ImportedLease, KeyValue};
use prost::Message;

pub(super) use self::file::{check_file, fill, run_on_file};
pub(super) use self::follow::end;
use self::leases::Leases;
use self::link::Link;
use self::pages::{Keys, LATEST, Page};
use self::target::Target;
use crate::report::fraction;
use crate::{Import, Mode, Progress, Protocol, Quoted, Report, Tls};

/// As a range's key a zero byte is the first of all, and as its end it stands for no end.
const ALL_KEYS: Range<Bytes> = Bytes::from_static(&[0])..Bytes::from_static(&[0]);

pub(super) async fn run(import: &Import, report: &mut Report) -> anyhow::Result<()> {
    let (sources, targets) = (import.sources(Protocol::Etcd)?, import.targets(Protocol::Etcd)?);
    let (source, target) = (
        Link::open_any(&sources, &import.tls).await?,
        Link::open_any(&targets, &import.tls).await?,
    );
    let there = source.census(LATEST).await?;
    let (header, total) = (there.header.unwrap_or_default(), there.count as u64);
    let is_other = header.cluster_id != target.header().await?.cluster_id;
    ensure!(is_other, "{} and {} are of one cluster", source.name, target.name);
    list_besides_keys(&source, &target, &import.tls, report).await?;
    match import.mode {
        Mode::Verify => {
            return verify::server(&source, &target, header.revision, total, report).await;
        }
        Mode::Follow => return follow::run(sources, targets, target, header, import, report).await,
        Mode::Copy => {}
    }
    let target = open_target(target, header.revision, import, report).await?;
    let mut copier = Copier::new(&target);
    copier.copy_keys(Keys::of_server(&source, header.revision), total, report).await?;
    let alive = copier.leases.read_all(&source, &target).await?;
    copier.finish(alive, import.replace, report).await?;
    // This comes last, so that it finds a key that was put again as its old lease ended.
    changes::list(&source, header.revision, report).await
}

/// Lists the users and roles that the target lacks, and the keys of the v2 API.
async fn list_besides_keys(
    source: &Link,
    target: &Link,
    tls: &Tls,
    report: &mut Report,
) -> anyhow::Result<()> {
    rights::list_missing(source, target, report).await?;
    version2::list_keys(&source.address, tls, report).await;
    Ok(())
}

async fn ensure_vacant(target: &Link, import: &Import) -> anyhow::Result<()> {
    let is_allowed = import.replace || target.census(LATEST).await?.count == 0;
    ensure!(
        is_allowed,
        "{} has keys; give --replace to leave only the source's there",
        target.name
    );
    Ok(())
}

/// For an import that does not follow.
async fn open_target(
    link: Link,
    revision: i64,
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<Target> {
    let is_open = target::follow(&link, Action::Show, 0).await?.is_none();
    ensure!(
        is_open,
        "{} takes the writes of another import; stop that, or run `hedgerow import --end`",
        link.name
    );
    ensure_vacant(&link, import).await?;
    report.ensure_not_stopped()?;
    Target::open(link, revision).await.inspect(|_| report.has_begun = true)
}

fn lack_of_oversized(kv: &KeyValue) -> String {
    format!(
        "{}: with its value it is over the 1.5 MiB that the member takes without --max-request-bytes",
        Quoted(&kv.key)
    )
}

/// A copy of all keys that is under way.
struct Copier<'a> {
    target: &'a Target,
    leases: Leases,
    /// How many keys the target has taken.
    copied: u64,
    /// How many of the target's keys the source did not have.
    removed: u64,
}

impl<'a> Copier<'a> {
    fn new(target: &'a Target) -> Self {
        Self { target, leases: Leases::new(), copied: 0, removed: 0 }
    }

    /// Each page of the source stands for a span of keys, in which it replaces the target's.
    async fn copy_keys(
        &mut self,
        mut keys: Keys<'_>,
        total: u64,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let (link, mut bytes) = (&self.target.link, 0);
        let has_old_keys = link.census(LATEST).await?.count > 0;
        while let Some(Page { span, kvs }) = keys.next().await? {
            report.ensure_not_stopped()?;
            if has_old_keys {
                self.removed += self.target.remove_all_but(span, &kvs).await?;
            }
            self.leases.hold(&kvs, self.target).await?;
            let oversized = self.target.put(&kvs).await?;
            self.copied += (kvs.len() - oversized.len()) as u64;
            for kv in oversized {
                self.leases.forget_key(kv.lease);
                report.missing.push(lack_of_oversized(kv));
            }
            bytes += kvs.iter().map(Message::encoded_len).sum::<usize>() as u64;
            let fraction = fraction(self.copied, total);
            report.show(Progress::Walking {
                doing: "Copying",
                keys: self.copied,
                bytes: Some(bytes),
                fraction,
            });
        }
        // No lease can end yet, so the target has exactly what was sent.
        let (found, copied) = (link.census(LATEST).await?.count as u64, self.copied);
        ensure!(
            found == copied,
            "{} has {found} keys where {copied} were copied; stop whatever else writes to it",
            link.name
        );
        Ok(())
    }

    /// Settles the leases, of which these are `alive`, and sums up.
    async fn finish(
        self,
        alive: Vec<ImportedLease>,
        replace: bool,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let settled = self.leases.settle(alive, self.target, replace).await?;
        let (keys, leases, revision) =
            (self.copied - settled.ended_keys, settled.leases, self.target.revision);
        report
            .summary
            .push(format!("Copied {keys} keys and {leases} leases, as of revision {revision}."));
        if replace {
            report
                .summary
                .push(format!("Removed {} keys that the source does not have.", self.removed));
        }
        if let keys @ 1.. = settled.ended_keys {
            report
                .summary
                .push(format!("The leases of {keys} more keys ended at the source meanwhile."));
        }
        Ok(())
    }
}
