//! Reading keys a page at a time, from a server or from a file.

use std::fs::File;
use std::ops::{Range, RangeInclusive};

use anyhow::Context;
use bytes::Bytes;
use hedgerow_etcd::Revision;
use hedgerow_etcd::proto::{KeyValue, RangeRequest, RangeResponse};
use hedgerow_etcd::snapshot::SnapshotFile;
use prost::Message;

use super::ALL_KEYS;
use super::link::Link;

/// etcd counts all the keys that are left for each page, so pages grow while their values are small.
const PAGE_KEYS: RangeInclusive<i64> = 64..=8192;
pub(super) const PAGE_BYTES: usize = 8 << 20;

/// As a revision to read at, this stands for the latest.
pub(super) const LATEST: Revision = 0;

/// The keys of one part of a span.
pub(super) struct Page {
    /// The spans of all pages together make up the one that was asked for.
    pub(super) span: Range<Bytes>,
    /// Every key in the span, in order.
    pub(super) kvs: Vec<KeyValue>,
}

/// A reader of one span's pages.
pub(super) struct Pages {
    /// For the next page, or `None` after the last.
    request: Option<RangeRequest>,
}

impl Pages {
    pub(super) fn with_values(span: Range<Bytes>, revision: Revision) -> Self {
        Self::new(span, RangeRequest { revision, ..Default::default() })
    }

    pub(super) fn without_values(span: Range<Bytes>, revision: Revision) -> Self {
        Self::new(span, RangeRequest { revision, keys_only: true, ..Default::default() })
    }

    fn new(span: Range<Bytes>, options: RangeRequest) -> Self {
        let (key, range_end, limit) = (span.start, span.end, *PAGE_KEYS.start());
        Self { request: Some(RangeRequest { key, range_end, limit, ..options }) }
    }

    pub(super) async fn next(&mut self, link: &Link) -> anyhow::Result<Option<Page>> {
        let Some(request) = self.request.take() else { return Ok(None) };
        let response = link.range(&request).await.with_context(|| match request.revision {
            LATEST => "cannot read the keys".into(),
            revision => format!("cannot read revision {revision}"),
        });
        let RangeResponse { kvs, more, .. } = response?;
        let mut span = request.key.clone()..request.range_end.clone();
        if let Some(last) = kvs.last().filter(|_| more) {
            span.end = key_after(&last.key);
            let is_light = kvs.iter().map(Message::encoded_len).sum::<usize>() < PAGE_BYTES;
            let limit = if is_light { request.limit * 2 } else { request.limit / 2 };
            let limit = limit.clamp(*PAGE_KEYS.start(), *PAGE_KEYS.end());
            self.request = Some(RangeRequest { key: span.end.clone(), limit, ..request });
        }
        Ok(Some(Page { span, kvs }))
    }
}

/// All the keys of a source, in order.
pub(super) enum Keys<'a> {
    Server(&'a Link, Pages),
    /// With the first key that is left, if any may be.
    File(&'a mut SnapshotFile<File>, Option<Bytes>),
}

impl<'a> Keys<'a> {
    pub(super) fn of_server(link: &'a Link, revision: Revision) -> Self {
        Self::Server(link, Pages::with_values(ALL_KEYS, revision))
    }

    pub(super) fn of_file(file: &'a mut SnapshotFile<File>) -> Self {
        Self::File(file, Some(ALL_KEYS.start))
    }

    pub(super) async fn next(&mut self) -> anyhow::Result<Option<Page>> {
        match self {
            Self::Server(link, pages) => pages.next(link).await,
            Self::File(file, next) => {
                let Some(first) = next.take() else { return Ok(None) };
                let kvs = file.read_from(&first, PAGE_BYTES)?;
                *next = kvs.last().map(|last| key_after(&last.key));
                Ok(Some(Page { span: first..next.clone().unwrap_or(ALL_KEYS.end), kvs }))
            }
        }
    }
}

/// The first key that sorts after `key`.
pub(super) fn key_after(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}
