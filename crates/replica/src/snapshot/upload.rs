//! Serving copies of this member's store: one to each peer at most, and a chunk at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_store::{Checkpoint, Error, Export};
use serde::{Deserialize, Serialize};

use crate::PeerId;
use crate::wire::Nonce;

/// An upload keeps the store from reusing space, so one that nobody asks for is ended.
const SILENCE_MAX: Duration = Duration::from_secs(60);

/// A chunk of some copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ChunkId {
    pub(crate) transfer: Nonce,
    pub(crate) index: u64,
}

pub(crate) struct ChunkToRead {
    pub(crate) to: PeerId,
    pub(crate) id: ChunkId,
    pub(crate) export: Box<Export>,
    /// What the copy should move on to, if to anything.
    pub(crate) latest: Option<Checkpoint>,
}

pub(crate) struct ChunkRead {
    pub(crate) to: PeerId,
    pub(crate) id: ChunkId,
    pub(crate) bytes: Bytes,
    /// `None` after the last chunk.
    export: Option<Box<Export>>,
}

impl ChunkToRead {
    pub(crate) fn read(self, bytes_max: usize) -> Result<ChunkRead, Error> {
        let Self { to, id, mut export, latest } = self;
        let latest = latest.unwrap_or_else(|| export.target().clone());
        let bytes = export.next_chunk(&latest, bytes_max)?.into();
        Ok(ChunkRead { to, id, bytes, export: Some(export).filter(|export| !export.is_done()) })
    }
}

struct Upload {
    id: ChunkId,
    /// Kept in case it gets lost. `None` while it is being read.
    chunk: Option<ChunkRead>,
    asked_at: Instant,
}

#[derive(Default)]
pub(crate) struct Uploads(BTreeMap<PeerId, Upload>);

pub(crate) enum UploadStep {
    Ignore,
    Read(Box<Export>),
    Resend(Bytes),
    /// The copy cannot go on from there.
    Refuse,
}

impl Uploads {
    pub(crate) fn on_request(
        &mut self,
        from: PeerId,
        id: ChunkId,
        source: Option<&Checkpoint>,
        now: Instant,
    ) -> UploadStep {
        let export = match self.0.get_mut(&from) {
            Some(upload) if id < upload.id => return UploadStep::Ignore,
            Some(upload) if id == upload.id => {
                upload.asked_at = now;
                let bytes = upload.chunk.as_ref().map(|chunk| chunk.bytes.clone());
                return bytes.map_or(UploadStep::Ignore, UploadStep::Resend);
            }
            // So no peer has more than one chunk in the reader's queue.
            Some(Upload { chunk: None, .. }) => return UploadStep::Ignore,
            Some(upload) if id == ChunkId { index: upload.id.index + 1, ..upload.id } => {
                upload.chunk.as_mut().and_then(|chunk| chunk.export.take())
            }
            _ => None,
        };
        let begin = || source.filter(|_| id.index == 0).map(|it| Export::new(it.clone()).into());
        let Some(export) = export.or_else(begin) else { return UploadStep::Refuse };
        self.0.insert(from, Upload { id, chunk: None, asked_at: now });
        UploadStep::Read(export)
    }

    pub(crate) fn on_read(&mut self, chunk: ChunkRead) {
        if let Some(upload) = self.0.get_mut(&chunk.to).filter(|upload| upload.id == chunk.id) {
            upload.chunk = Some(chunk);
        }
    }

    /// Ends an upload whose peer has stopped asking, and returns what it held.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<ChunkRead> {
        let is_dead = |_: &PeerId, upload: &mut Upload| now - upload.asked_at > SILENCE_MAX;
        self.0.extract_if(.., is_dead).next()?.1.chunk
    }
}
