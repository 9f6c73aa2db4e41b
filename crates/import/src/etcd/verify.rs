//! Comparing a source with its copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use bytes::Bytes;
use hedgerow_etcd::Revision;
use hedgerow_etcd::proto::KeyValue;
use hedgerow_etcd::proto::follow_request::Action;
use hedgerow_etcd::snapshot::SnapshotFile;

use super::leases::{self, LeaseId};
use super::link::Link;
use super::pages::{Keys, LATEST, Page, Pages};
use super::target;
use crate::report::fraction;
use crate::{Progress, Quoted, Report, SECOND_LOOKS};

/// How each key differs.
type Differences = BTreeMap<Bytes, &'static str>;

fn difference(ours: Option<&KeyValue>, copy: Option<&KeyValue>) -> Option<&'static str> {
    Some(match (ours, copy) {
        _ if ours == copy => return None,
        (_, None) => "the copy lacks it",
        (None, _) => "only the copy has it",
        (Some(ours), Some(copy)) if ours.value != copy.value => "its value differs",
        (Some(ours), Some(copy)) if ours.lease != copy.lease => "its lease differs",
        _ => "its revisions or its version differ",
    })
}

async fn compare(
    mut keys: Keys<'_>,
    target: &Link,
    total: u64,
    report: &mut Report,
) -> anyhow::Result<Differences> {
    let (mut differences, mut compared) = (Differences::new(), 0);
    while let Some(Page { span, kvs }) = keys.next().await? {
        compared += kvs.len() as u64;
        let (mut ours, mut pages) = (
            BTreeMap::from_iter(kvs.iter().map(|kv| (&kv.key, kv))),
            Pages::with_values(span, LATEST),
        );
        while let Some(page) = pages.next(target).await? {
            let differ = |copy: &KeyValue| {
                Some((copy.key.clone(), difference(ours.remove(&copy.key), Some(copy))?))
            };
            differences.extend(page.kvs.iter().filter_map(differ));
        }
        differences.extend(
            ours.into_values().filter_map(|kv| Some((kv.key.clone(), difference(Some(kv), None)?))),
        );
        report.show(Progress::Walking {
            doing: "Comparing",
            keys: compared,
            bytes: None,
            fraction: fraction(compared, total),
        });
    }
    report.summary.push(format!("Keys compared: {compared}"));
    Ok(differences)
}

fn list(differences: Differences, report: &mut Report) {
    report.missing.extend(differences.iter().map(|(key, how)| format!("{}: {how}", Quoted(key))));
}

async fn compare_leases(
    ours: BTreeSet<LeaseId>,
    target: &Link,
    report: &mut Report,
) -> anyhow::Result<()> {
    // A follower brings the leases up to date only at the cut-over.
    if target::follow(target, Action::Show, 0).await?.is_none() {
        let theirs = leases::list(target).await?;
        report.missing.extend(
            ours.difference(&theirs).map(|id| format!("the lease {id:x}: the copy lacks it")),
        );
        report.missing.extend(
            theirs.difference(&ours).map(|id| format!("the lease {id:x}: only the copy has it")),
        );
    }
    Ok(())
}

pub(super) async fn server(
    source: &Link,
    target: &Link,
    revision: Revision,
    total: u64,
    report: &mut Report,
) -> anyhow::Result<()> {
    let mut differences = compare(Keys::of_server(source, revision), target, total, report).await?;
    let is_following = target::follow(target, Action::Show, 0).await?.is_some();
    for pause in SECOND_LOOKS {
        if differences.is_empty() || !is_following {
            break;
        }
        tokio::time::sleep(pause).await;
        for key in std::mem::take(&mut differences).into_keys() {
            let how =
                difference(source.get(&key).await?.as_ref(), target.get(&key).await?.as_ref());
            differences.extend(how.map(|how| (key, how)));
        }
    }
    list(differences, report);
    compare_leases(leases::list(source).await?, target, report).await
}

pub(super) async fn file(
    file: &mut SnapshotFile<File>,
    target: &Link,
    report: &mut Report,
) -> anyhow::Result<()> {
    let total = file.keys() as u64;
    list(compare(Keys::of_file(file), target, total, report).await?, report);
    compare_leases(file.leases.iter().map(|it| it.id).collect(), target, report).await
}
