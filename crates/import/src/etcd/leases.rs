//! Copying leases.
//!
//! Their holders refresh them at the source, if at all, so at the target they would end before a
//! long import does. Each is therefore first *held*, with a long time left. Once all keys are there
//! it is *settled*: it gets its true TTL and time left, or is revoked if it has ended at the source.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hedgerow_etcd::proto::{
    ImportedLease, KeyValue, LeaseList, LeaseRequest, LeaseResponse, StoredLease,
};
use tokio::task::JoinSet;

use super::link::Link;
use super::target::Target;

/// How long a held lease lasts, and so how long it outlives an import that is killed.
const HOLD_SECONDS: i64 = 600;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(120);

/// A holder gets this long to find the new cluster, or its lease's whole TTL if that is shorter.
const GRACE_SECONDS: i64 = 60;

/// How many leases the source is asked about at once.
const QUESTIONS_MAX: usize = 256;

pub(super) type LeaseId = i64;

/// The leases that an import keeps alive at the target while it copies their keys.
pub(super) struct Leases {
    /// How many keys each held lease has.
    held: BTreeMap<LeaseId, u64>,
    renewed_at: Instant,
}

/// What has become of the leases by the end of an import.
pub(super) struct Settled {
    /// How many are alive.
    pub(super) leases: usize,
    /// How many keys went with those that had ended.
    pub(super) ended_keys: u64,
}

/// What the source said of a lease.
struct Reading {
    id: LeaseId,
    response: LeaseResponse,
    read_at: Instant,
}

impl Reading {
    /// `None` if it had ended.
    fn lease(&self) -> Option<ImportedLease> {
        let LeaseResponse { id, ttl: left, granted_ttl: ttl, .. } = self.response;
        (ttl > 0 && left >= 0).then(|| {
            // etcd rounds down, and a lease must not end early.
            let left = left.saturating_add(1) - self.read_at.elapsed().as_secs() as i64;
            ImportedLease { id, ttl, seconds_left: left.max(GRACE_SECONDS).min(ttl) }
        })
    }
}

fn held(id: LeaseId) -> ImportedLease {
    ImportedLease { id, ttl: HOLD_SECONDS, seconds_left: HOLD_SECONDS }
}

pub(super) async fn list(link: &Link) -> anyhow::Result<BTreeSet<LeaseId>> {
    let LeaseList { leases, .. } = link.call("etcdserverpb.Lease/LeaseLeases", &()).await?;
    Ok(leases.into_iter().map(|lease| lease.id).collect())
}

async fn read(source: Link, id: LeaseId) -> anyhow::Result<Reading> {
    let request = LeaseRequest { id, keys: false };
    let response = source.call("etcdserverpb.Lease/LeaseTimeToLive", &request).await?;
    Ok(Reading { id, response, read_at: Instant::now() })
}

async fn read_some(source: &Link, ids: &[LeaseId]) -> anyhow::Result<Vec<Reading>> {
    JoinSet::from_iter(ids.iter().map(|&id| read(source.clone(), id)))
        .join_all()
        .await
        .into_iter()
        .collect()
}

/// These leases as the source has them. One that has ended there is held.
pub(super) async fn read_or_hold(
    source: &Link,
    ids: &[LeaseId],
) -> anyhow::Result<Vec<ImportedLease>> {
    let mut leases = Vec::new();
    for ids in ids.chunks(QUESTIONS_MAX) {
        leases.extend(
            read_some(source, ids).await?.iter().map(|it| it.lease().unwrap_or(held(it.id))),
        );
    }
    Ok(leases)
}

/// A lease in a file gets its whole TTL, as it does when etcd starts.
pub(super) fn renewed(&StoredLease { id, ttl, .. }: &StoredLease) -> ImportedLease {
    ImportedLease { id, ttl, seconds_left: ttl }
}

pub(super) async fn revoke(ids: BTreeSet<LeaseId>, target: &Target) -> anyhow::Result<()> {
    let revocation = |id| ImportedLease { id, ..ImportedLease::default() };
    target.set_leases(&Vec::from_iter(ids.into_iter().map(revocation))).await
}

impl Leases {
    pub(super) fn new() -> Self {
        Self { held: BTreeMap::new(), renewed_at: Instant::now() }
    }

    /// Holds the leases of these keys, which must come before the keys.
    pub(super) async fn hold(&mut self, kvs: &[KeyValue], target: &Target) -> anyhow::Result<()> {
        self.renew_if_due(target).await?;
        let mut new = Vec::new();
        for id in kvs.iter().map(|kv| kv.lease).filter(|&id| id != 0) {
            if !self.held.contains_key(&id) {
                new.push(held(id));
            }
            *self.held.entry(id).or_default() += 1;
        }
        target.set_leases(&new).await
    }

    /// For a key that was not copied after all.
    pub(super) fn forget_key(&mut self, id: LeaseId) {
        self.held.entry(id).and_modify(|keys| *keys -= 1);
    }

    async fn renew_if_due(&mut self, target: &Target) -> anyhow::Result<()> {
        if self.renewed_at.elapsed() >= RENEWAL_INTERVAL {
            self.renewed_at = Instant::now();
            target.set_leases(&Vec::from_iter(self.held.keys().copied().map(held))).await?;
        }
        Ok(())
    }

    /// All that are alive at the source, with or without keys.
    pub(super) async fn read_all(
        &mut self,
        source: &Link,
        target: &Target,
    ) -> anyhow::Result<Vec<ImportedLease>> {
        let mut readings = Vec::new();
        for ids in Vec::from_iter(list(source).await?).chunks(QUESTIONS_MAX) {
            self.renew_if_due(target).await?;
            readings.extend(read_some(source, ids).await?);
        }
        Ok(readings.iter().filter_map(Reading::lease).collect())
    }

    /// Gives the target those that are `alive`, and revokes the other held ones.
    pub(super) async fn settle(
        self,
        mut alive: Vec<ImportedLease>,
        target: &Target,
        revokes_others: bool,
    ) -> anyhow::Result<Settled> {
        let mut ended = if revokes_others { list(&target.link).await? } else { BTreeSet::new() };
        ended.extend(self.held.keys());
        alive.iter().for_each(|lease| _ = ended.remove(&lease.id));

        let ended_keys = ended.iter().filter_map(|id| self.held.get(id)).sum();
        revoke(ended, target).await?;
        // The shortest go last, so that they have the most time left when the import ends.
        alive.sort_by_key(|lease| std::cmp::Reverse(lease.seconds_left));
        target.set_leases(&alive).await?;
        Ok(Settled { leases: alive.len(), ended_keys })
    }
}
