//! Following an etcd by a watch of all its keys, until the cut-over.
//!
//! A change sets a key to what it was at the source, so applying one twice does no harm. The target notes the revision that
//! it has reached together with the changes, and refuses a request that comes after a later one.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use hedgerow_etcd::proto::follow_request::Action;
use hedgerow_etcd::proto::{Follower, Header, ImportRequest};
use hedgerow_etcd::{Error, Revision};
use tokio::time::sleep;

use super::leases::{self, LeaseId, Leases};
use super::link::{Link, is};
use super::pages::{Keys, LATEST};
use super::target::{self, BATCH_BYTES, Target, batches};
use super::watch::{Batch, Compacted, Watch};
use super::{Copier, ensure_vacant, lack_of_oversized, list_besides_keys};
use crate::report::has_lost_data;
use crate::{Address, Fatal, Import, Progress, RETRY_PAUSE, Report, Tls};

/// How often the source is asked for its revision, which also shows that it is still there.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// How often the leases that have ended at the source are removed.
const PRUNING_INTERVAL: Duration = Duration::from_secs(60);

/// An idle follower notices within this that it should stop.
const IDLE_PAUSE: Duration = Duration::from_millis(10);

/// The refusals that trying again cannot mend.
const FINAL: [Error; 6] = [
    Error::SUPERSEDED,
    Error::NO_SPACE,
    Error::CORRUPT,
    Error::DENIED,
    Error::LOGIN_FAILED,
    Error::EMPTY_USER,
];

/// An import that follows.
struct Following<'a> {
    sources: Vec<Address>,
    targets: Vec<Address>,
    import: &'a Import,
    target: Target,
    /// The leases that the target is known to have.
    leases: BTreeSet<LeaseId>,
    /// What the copy lacks of each key that is too large.
    oversized: BTreeMap<Bytes, String>,
    changes: u64,
    bytes: u64,
}

pub(super) async fn run(
    sources: Vec<Address>,
    targets: Vec<Address>,
    link: Link,
    source: Header,
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<()> {
    match target::follow(&link, Action::Show, 0).await? {
        Some(earlier)
            if earlier.revision == 0 || earlier.source_cluster_id == source.cluster_id => {}
        _ => ensure_vacant(&link, import).await?,
    }
    report.announce_missing();
    let run = rand::random::<u64>().max(1);
    let earlier = target::follow(&link, Action::Begin, run)
        .await?
        .filter(|it| it.source_cluster_id == source.cluster_id);
    (report.has_begun, report.is_target_closed) = (true, true);
    let revision = earlier.map_or(0, |it| it.revision);
    let follower = Follower { run, sequence: 0, source_cluster_id: source.cluster_id, revision };
    let target = Target { link, revision, follower: Cell::new(Some(follower)) };
    let (leases, oversized) = Default::default();
    let mut following =
        Following { sources, targets, import, target, leases, oversized, changes: 0, bytes: 0 };
    loop {
        let is_last = report.is_stopping();
        match following.attempt(report).await {
            Ok(()) => return Ok(()),
            Err(error) if FINAL.iter().any(|it| is(&error, it)) || !report.is_target_closed => {
                return Err(error);
            }
            Err(error) if error.is::<Compacted>() => {
                following.claim(0);
                report.bear(error)?;
            }
            Err(error) if is_last => return Err(error.context("cannot drain the source")),
            Err(error) => report.bear(error)?,
        }
        // The server that has failed may still take connections.
        [&mut following.sources, &mut following.targets]
            .into_iter()
            .for_each(|it| it.rotate_left(1));
        sleep(RETRY_PAUSE).await;
    }
}

pub(crate) async fn end(targets: &[Address], tls: &Tls, report: &mut Report) -> anyhow::Result<()> {
    let link = Link::open_any(targets, tls).await?;
    match target::follow(&link, Action::End, 0).await? {
        None => {
            report.summary.push("No import follows another cluster, so clients can write.".into())
        }
        Some(Follower { revision: 0, .. }) => {
            report.missing.push("any number of keys, since the copy was not whole".into())
        }
        Some(Follower { revision, .. }) => report.summary.push(format!(
            "The copy has the source's writes up to revision {revision}. Clients can write."
        )),
    }
    Ok(())
}

impl Following<'_> {
    fn follower(&self) -> Follower {
        self.target.follower.get().expect("it has been set from the start")
    }

    /// Each request from now on says that the copy has every change up to `revision`.
    fn claim(&self, revision: Revision) {
        self.target.follower.set(Some(Follower { revision, ..self.follower() }));
    }

    /// Goes on until the cut-over, for as long as both connections last.
    async fn attempt(&mut self, report: &mut Report) -> anyhow::Result<()> {
        self.target.link = Link::open_any(&self.targets, &self.import.tls).await?;
        let source = &Link::open_any(&self.sources, &self.import.tls).await?;
        let (header, follower) = (source.header().await?, self.follower());
        ensure!(
            header.cluster_id == follower.source_cluster_id,
            Fatal(format!("{} is now of another cluster", source.name))
        );
        ensure!(header.revision >= follower.revision, Fatal(has_lost_data(&source.name)));
        let can_resume = follower.revision > 0
            && Watch::after(follower.revision, source)
                .await?
                .has_same_history(&self.target.link, header.revision)
                .await?;
        if !can_resume {
            self.copy(source, report).await?;
        }
        self.watch(source, report).await?;
        self.cut_over(source, report).await
    }

    async fn copy(&mut self, source: &Link, report: &mut Report) -> anyhow::Result<()> {
        report.notice(format!("Copying all keys of {}.", source.name));
        let census = source.census(LATEST).await?;
        self.target.revision = census.header.unwrap_or_default().revision;
        self.claim(0);
        self.oversized.clear();
        let (mut copier, keys) =
            (Copier::new(&self.target), Keys::of_server(source, self.target.revision));
        let outcome = copier.copy_keys(keys, census.count as u64, report).await;
        report.announce_missing();
        outcome?;
        // No lease ends while the import follows. Those that the source no longer has go with their keys' deletions.
        self.target.set_leases(&copier.leases.read_all(source, &self.target).await?).await?;
        self.leases.clear();
        self.reach(self.target.revision, ImportRequest::default()).await
    }

    /// Sends the `last` request up to that `revision`.
    async fn reach(&mut self, revision: Revision, last: ImportRequest) -> anyhow::Result<()> {
        let reached = self.follower().revision;
        self.claim(revision);
        self.target.import(last).await.inspect_err(|_| self.claim(reached))
    }

    /// Returns once it has been stopped, and has applied all that the source had by then.
    async fn watch(&mut self, source: &Link, report: &mut Report) -> anyhow::Result<()> {
        let mut watch = Watch::after(self.follower().revision, source).await?;
        let (mut latest, mut looked_at, mut pruned_at) =
            (source.header().await?.revision, Instant::now(), Instant::now());
        let (mut is_in_step, mut is_draining) = (false, false);
        loop {
            if !is_draining && (report.is_stopping() || looked_at.elapsed() >= LOOK_INTERVAL) {
                is_draining = report.is_stopping();
                (latest, looked_at) = (source.header().await?.revision, Instant::now());
            } else if pruned_at.elapsed() >= PRUNING_INTERVAL {
                self.prune_leases(source).await?;
                pruned_at = Instant::now();
            }
            let reached = self.follower().revision;
            let lag = (latest - reached).max(0) as u64;
            report.show(Progress::Following {
                changes: self.changes,
                bytes: self.bytes,
                lag,
                unit: "revisions",
            });
            if lag == 0 && is_draining {
                return Ok(());
            } else if lag == 0 && !std::mem::replace(&mut is_in_step, true) {
                report.say_in_step(&format!("revision {reached}"));
            }
            let batch = watch.receive(IDLE_PAUSE).await?;
            if batch.events > 0 {
                self.apply(batch, source).await?;
                looked_at = if is_draining { Instant::now() } else { looked_at };
            }
            ensure!(looked_at.elapsed() < crate::TIMEOUT, "{} sends no changes", source.name);
        }
    }

    async fn apply(&mut self, batch: Batch, source: &Link) -> anyhow::Result<()> {
        self.target.revision = batch.last_revision;
        let reached = batch.whole_revision();
        let (mut kvs, mut deleted) = (Vec::new(), Vec::new());
        for (key, change) in batch.changes {
            self.oversized.remove(&key);
            if let Some(kv) = change { kvs.push(kv) } else { deleted.push(key) }
        }
        let new = BTreeSet::from_iter(
            kvs.iter().map(|kv| kv.lease).filter(|id| *id != 0 && !self.leases.contains(id)),
        );
        self.target
            .set_leases(&leases::read_or_hold(source, &Vec::from_iter(new.iter().copied())).await?)
            .await?;
        self.leases.extend(new);
        let is_one_request = batch.bytes <= BATCH_BYTES
            && batches(&kvs).nth(1).is_none()
            && batches(&deleted).nth(1).is_none();
        if !is_one_request {
            self.target.delete(&std::mem::take(&mut deleted)).await?;
            let oversized = self.target.put(&kvs).await?;
            self.oversized
                .extend(oversized.into_iter().map(|kv| (kv.key.clone(), lack_of_oversized(kv))));
            kvs.clear();
        }
        self.reach(reached, ImportRequest { kvs, deleted, ..Default::default() }).await?;
        (self.changes, self.bytes) = (self.changes + batch.events, self.bytes + batch.bytes as u64);
        Ok(())
    }

    /// Their keys go early if the watch is behind. A change that still names one of them brings it back.
    async fn prune_leases(&mut self, source: &Link) -> anyhow::Result<()> {
        let (ours, theirs) = (leases::list(&self.target.link).await?, leases::list(source).await?);
        self.leases = &ours & &theirs;
        leases::revoke(&ours - &theirs, &self.target).await
    }

    async fn cut_over(&mut self, source: &Link, report: &mut Report) -> anyhow::Result<()> {
        let Follower { run, revision, .. } = self.follower();
        let (keys, mut leases) = (self.target.link.census(LATEST).await?.count, Leases::new());
        let alive = leases.read_all(source, &self.target).await?;
        self.leases.clear();
        leases.settle(alive, &self.target, true).await?;
        // Its answer can be lost, and another attempt would then find that it is no longer the follower.
        while let Err(error) = target::follow(&self.target.link, Action::End, run).await {
            ensure!(!FINAL.iter().any(|it| is(&error, it)), error);
            report.bear(error)?;
            self.targets.rotate_left(1);
            match Link::open_any(&self.targets, &self.import.tls).await {
                Ok(link) => self.target.link = link,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
        report.is_target_closed = false;
        report
            .summary
            .push(format!("Ended at revision {revision}. Clients can write to the cluster."));
        let unnamed = source.census(revision).await?.count - keys - self.oversized.len() as i64;
        report.missing.extend(std::mem::take(&mut self.oversized).into_values());
        report.missing.extend((unnamed != 0).then(|| {
            format!("{} keys, by their count; `hedgerow import --verify` names them", unnamed.abs())
        }));
        list_besides_keys(source, &self.target.link, &self.import.tls, report).await?;
        super::changes::list(source, revision, report).await
    }
}
