//! The changes of a source, in batches.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use hedgerow_etcd::Revision;
use hedgerow_etcd::proto::{Event, KeyValue, WatchResponse, event};
use hedgerow_server::etcd::{Requests, Responses};
use prost::Message;
use tokio::time::timeout;

use super::link::Link;
use super::target::BATCH_BYTES;
use crate::TIMEOUT;

/// etcd sends the past to new watchers ten times a second.
const PAST_PATIENCE: Duration = Duration::from_secs(1);

/// So many changes of one revision show whether two histories are the same.
const COMPARED_CHANGES: usize = 16;

/// The source no longer has the changes that the copy lacks.
#[derive(Debug, thiserror::Error)]
#[error("the source has compacted the revisions that the copy lacks, so all will be copied again")]
pub(super) struct Compacted;

/// The last change of each key within some revisions. `None` is a deletion.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) changes: BTreeMap<Bytes, Option<KeyValue>>,
    pub(super) events: u64,
    pub(super) bytes: usize,
    pub(super) last_revision: Revision,
    /// Whether more events of that revision may follow.
    is_fragment: bool,
}

impl Batch {
    fn add(&mut self, event: Event) {
        let is_put = event.r#type() == event::Kind::Put;
        let kv = event.kv.unwrap_or_default();
        self.events += 1;
        self.bytes += kv.encoded_len();
        self.last_revision = kv.mod_revision;
        self.changes.insert(kv.key.clone(), is_put.then_some(kv));
    }

    /// The last revision of which no event is still to come.
    pub(super) fn whole_revision(&self) -> Revision {
        self.last_revision - Revision::from(self.is_fragment)
    }
}

fn revision_of(event: &Event) -> Revision {
    event.kv.as_ref().map_or(0, |kv| kv.mod_revision)
}

/// A watch of all keys.
pub(super) struct Watch {
    /// The revision that the copy had when it began.
    reached: Revision,
    responses: Responses<WatchResponse>,
    _requests: Requests,
}

impl Watch {
    /// It starts one revision early. Before 3.5.16, etcd forgets a deletion at the very revision of a compaction, and still
    /// takes a watch from there.
    pub(super) async fn after(reached: Revision, source: &Link) -> anyhow::Result<Self> {
        let (_requests, responses) = source.watch(reached).await?;
        Ok(Self { reached, responses, _requests })
    }

    /// `None` if nothing comes in time.
    async fn next(&mut self, patience: Duration) -> anyhow::Result<Option<WatchResponse>> {
        let Ok(response) = timeout(patience, self.responses.next()).await else { return Ok(None) };
        let response =
            response.context("lost the watch")?.context("the source has ended the watch")?;
        ensure!(response.compact_revision == 0, Compacted);
        ensure!(
            !response.canceled,
            "the source has ended the watch: {}",
            response.cancel_reason.escape_debug()
        );
        Ok(Some(response))
    }

    /// Waits a little for a response, and takes those too that have come behind it.
    pub(super) async fn receive(&mut self, mut patience: Duration) -> anyhow::Result<Batch> {
        let mut batch = Batch::default();
        while batch.bytes < BATCH_BYTES / 2
            && let Some(WatchResponse { events, fragment, .. }) = self.next(patience).await?
        {
            batch.is_fragment = if events.is_empty() { batch.is_fragment } else { fragment };
            events
                .into_iter()
                .filter(|it| revision_of(it) > self.reached)
                .for_each(|event| batch.add(event));
            patience = Duration::ZERO;
        }
        Ok(batch)
    }

    /// Whether the source has changed the same keys at the copy's last revision as the copy has. One that has been restored from
    /// a snapshot keeps its id, and makes that revision anew.
    pub(super) async fn has_same_history(
        mut self,
        copy: &Link,
        latest: Revision,
    ) -> anyhow::Result<bool> {
        // A revision can have no events, as the first has not. But a later one must show.
        let must_come = latest > self.reached;
        let patience = if must_come { TIMEOUT } else { PAST_PATIENCE };
        while let Some(WatchResponse { events, .. }) = self.next(patience).await? {
            for event in
                events.iter().filter(|it| revision_of(it) == self.reached).take(COMPARED_CHANGES)
            {
                let ours = copy
                    .get(&event.kv.as_ref().map(|kv| kv.key.clone()).unwrap_or_default())
                    .await?;
                // The copy may have a part of a later batch.
                let is_later = ours.as_ref().is_some_and(|kv| kv.mod_revision > self.reached);
                if !is_later
                    && ours.as_ref()
                        != event.kv.as_ref().filter(|_| event.r#type() == event::Kind::Put)
                {
                    return Ok(false);
                }
            }
            if !events.is_empty() {
                return Ok(true);
            }
        }
        ensure!(!must_come, "the source sends no changes");
        Ok(true)
    }
}
