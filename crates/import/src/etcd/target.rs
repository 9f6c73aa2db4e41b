//! The writes that an import makes.

use std::cell::Cell;
use std::ops::Range;

use anyhow::Context;
use bytes::Bytes;
use hedgerow_etcd::proto::follow_request::Action;
use hedgerow_etcd::proto::{
    Accounts, Done, FollowRequest, FollowResponse, Follower, ImportRequest, ImportedLease, KeyValue,
};
use hedgerow_etcd::{Error, Revision};
use prost::Message;

use super::link::{Link, is};
use super::pages::{LATEST, Page, Pages};

/// A request takes no more than fits in this, unless it is a single item.
pub(super) const BATCH_BYTES: usize = 512 << 10;

/// Nor more items than this.
const BATCH_ITEMS: usize = 4096;

const NOT_A_TARGET: &str = "--into must be a member of Hedgerow that has room, and a login with the role root if it has users";

/// Splits `items` into runs that each fit a request.
pub(super) fn batches<T: Message>(mut items: &[T]) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = items.iter().take(BATCH_ITEMS).take_while(|item| {
            bytes += item.encoded_len();
            bytes <= BATCH_BYTES
        });
        items.split_off(..fitting.count().max(1))
    })
}

/// Shows, begins or ends a run of following. Returns the follower from before.
pub(super) async fn follow(
    link: &Link,
    action: Action,
    run: u64,
) -> anyhow::Result<Option<Follower>> {
    let response =
        link.call("hedgerow.Import/Follow", &FollowRequest { action: action.into(), run }).await;
    let FollowResponse { follower, .. } = response.context(NOT_A_TARGET)?;
    Ok(follower)
}

/// The cluster that an import writes to.
pub(super) struct Target {
    pub(super) link: Link,
    /// The source's revision that is being copied.
    pub(super) revision: Revision,
    /// What each request says of the follower, if the import is one.
    pub(super) follower: Cell<Option<Follower>>,
}

impl Target {
    /// Moves the cluster above `revision`, which shows that it takes imports.
    pub(super) async fn open(link: Link, revision: Revision) -> anyhow::Result<Self> {
        let target = Self { link, revision, follower: Cell::new(None) };
        target.import(ImportRequest::default()).await.context(NOT_A_TARGET)?;
        Ok(target)
    }

    pub(super) async fn import(&self, request: ImportRequest) -> anyhow::Result<()> {
        self.follower
            .update(|follower| follower.map(|it| Follower { sequence: it.sequence + 1, ..it }));
        let request =
            ImportRequest { revision: self.revision, follower: self.follower.get(), ..request };
        self.link.call::<Done>("hedgerow.Import/Import", &request).await.map(drop)
    }

    /// Returns those that no request can hold. The target is left without them.
    pub(super) async fn put<'a>(&self, kvs: &'a [KeyValue]) -> anyhow::Result<Vec<&'a KeyValue>> {
        let mut oversized = Vec::new();
        for batch in batches(kvs) {
            match self.import(ImportRequest { kvs: batch.into(), ..Default::default() }).await {
                Err(error) if batch.len() == 1 && is(&error, &Error::TOO_LARGE) => {
                    oversized.extend(batch)
                }
                outcome => outcome?,
            }
        }
        // An old value would pass for the source's.
        self.delete(&Vec::from_iter(oversized.iter().map(|kv| kv.key.clone()))).await?;
        Ok(oversized)
    }

    pub(super) async fn set_leases(&self, leases: &[ImportedLease]) -> anyhow::Result<()> {
        for batch in batches(leases) {
            self.import(ImportRequest { leases: batch.into(), ..Default::default() }).await?;
        }
        Ok(())
    }

    pub(super) async fn set_accounts(&self, accounts: Accounts) -> anyhow::Result<()> {
        self.import(ImportRequest { accounts: Some(accounts), ..Default::default() }).await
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
            self.delete(&surplus).await?;
        }
        Ok(removed)
    }

    pub(super) async fn delete(&self, keys: &[Bytes]) -> anyhow::Result<()> {
        for batch in batches(keys) {
            match self.import(ImportRequest { deleted: batch.into(), ..Default::default() }).await {
                // A key that no request holds cannot be there.
                Err(error) if batch.len() == 1 && is(&error, &Error::TOO_LARGE) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
