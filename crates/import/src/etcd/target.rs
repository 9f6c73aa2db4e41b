//! The writes that an import makes.

use std::ops::Range;

use anyhow::Context;
use bytes::Bytes;
use hedgerow_etcd::proto::request_op::Request;
use hedgerow_etcd::proto::{
    DeleteRequest, Done, ImportRequest, ImportedLease, KeyValue, RequestOp, TxnRequest,
};
use hedgerow_etcd::{REQUEST_BYTES_MAX, Revision};
use prost::Message;

use super::link::Link;
use super::pages::{LATEST, Page, Pages};

/// A request takes no more than fits in this, unless it is a single item.
const BATCH_BYTES: usize = 512 << 10;
const BATCH_LEASES: usize = 4096;

/// The most that one transaction may hold.
const BATCH_DELETIONS: usize = 128;

/// Splits `items` into runs of at most `count_max`, whose encodings fit in [`BATCH_BYTES`].
fn batches<T: Message>(mut items: &[T], count_max: usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = items.iter().take(count_max).take_while(|item| {
            bytes += item.encoded_len();
            bytes <= BATCH_BYTES
        });
        items.split_off(..fitting.count().max(1))
    })
}

/// The cluster that an import writes to.
pub(super) struct Target {
    pub(super) link: Link,
    /// The source's revision that is being copied.
    pub(super) revision: Revision,
}

impl Target {
    /// Moves the cluster above `revision`, which shows that it takes imports.
    pub(super) async fn open(link: Link, revision: Revision) -> anyhow::Result<Self> {
        let target = Self { link, revision };
        let outcome = target.import(&target.request(&[], &[])).await;
        outcome.context("--into must be a member of Hedgerow that has room, and a login with the role root if it has users")?;
        Ok(target)
    }

    fn request(&self, kvs: &[KeyValue], leases: &[ImportedLease]) -> ImportRequest {
        ImportRequest { revision: self.revision, kvs: kvs.into(), leases: leases.into() }
    }

    async fn import(&self, request: &ImportRequest) -> anyhow::Result<()> {
        self.link.call::<Done>("hedgerow.Import/Import", request).await.map(drop)
    }

    /// Returns those that no request can hold. The target is left without them.
    pub(super) async fn put<'a>(&self, kvs: &'a [KeyValue]) -> anyhow::Result<Vec<&'a KeyValue>> {
        let mut oversized = Vec::new();
        for batch in batches(kvs, usize::MAX) {
            let request = self.request(batch, &[]);
            if request.encoded_len() <= REQUEST_BYTES_MAX {
                self.import(&request).await?;
            } else {
                oversized.extend(batch);
            }
        }
        // An old value would pass for the source's. A key that no request holds cannot be there.
        let keys = oversized.iter().map(|kv| kv.key.clone());
        self.delete(keys.filter(|key| key.len() < REQUEST_BYTES_MAX).collect()).await?;
        Ok(oversized)
    }

    pub(super) async fn set_leases(&self, leases: &[ImportedLease]) -> anyhow::Result<()> {
        for batch in batches(leases, BATCH_LEASES) {
            self.import(&self.request(&[], batch)).await?;
        }
        Ok(())
    }

    /// Deletes the keys in `span` that are not among `kept`, which is sorted. Returns how many.
    pub(super) async fn remove_all_but(
        &self,
        span: Range<Bytes>,
        kept: &[KeyValue],
    ) -> anyhow::Result<u64> {
        let (mut pages, mut removed) = (Pages::without_values(span, LATEST), 0);
        while let Some(Page { kvs, .. }) = pages.next(&self.link).await? {
            let is_surplus = |key: &Bytes| kept.binary_search_by(|kv| kv.key.cmp(key)).is_err();
            let surplus = Vec::from_iter(kvs.iter().map(|kv| kv.key.clone()).filter(is_surplus));
            removed += surplus.len() as u64;
            self.delete(surplus).await?;
        }
        Ok(removed)
    }

    async fn delete(&self, keys: Vec<Bytes>) -> anyhow::Result<()> {
        let deletion = |key| RequestOp {
            request: Some(Request::RequestDeleteRange(DeleteRequest { key, ..Default::default() })),
        };
        let deletions = Vec::from_iter(keys.into_iter().map(deletion));
        for batch in batches(&deletions, BATCH_DELETIONS) {
            let txn = TxnRequest { success: batch.into(), ..Default::default() };
            self.link.call::<Done>("etcdserverpb.KV/Txn", &txn).await?;
        }
        Ok(())
    }
}
