//! Sending snapshots of this member's store: one to each peer at most, and a chunk at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_store::{Checkpoint, Export};

use crate::protocol::{ChunkId, MemberId, Nonce};
use crate::storage::ChunkRead;

/// An upload keeps the store from reusing space, so one that nobody asks for is ended.
const SILENCE_MAX: Duration = Duration::from_secs(60);

/// The chunk that one peer has last asked for.
struct Upload {
    id: ChunkId,
    /// The chunk, which is kept in case it gets lost. `None` while it is being read.
    chunk: Option<ChunkRead>,
    asked_at: Instant,
}

/// The snapshots that peers are fetching from this member.
#[derive(Default)]
pub(super) struct Uploads(BTreeMap<MemberId, Upload>);

/// What to do about a request for a chunk.
pub(super) enum UploadStep {
    Ignore,
    Read(Box<Export>),
    Resend(Bytes),
    /// The transfer cannot go on from there.
    Refuse,
}

impl Uploads {
    pub(super) fn on_request(
        &mut self,
        from: MemberId,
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
            // No peer may have more than one chunk in the reader's queue.
            Some(Upload { chunk: None, .. }) => return UploadStep::Ignore,
            Some(upload) if id == ChunkId { index: upload.id.index + 1, ..upload.id } => {
                upload.chunk.as_mut().and_then(|chunk| chunk.export.take())
            }
            _ => None,
        };
        let salt = u64::from(id.transfer.incarnation) << 32 ^ id.transfer.round;
        let begin = || {
            source
                .filter(|_| id.index == 0)
                .map(|it| Export::of_difference(it.clone(), salt).into())
        };
        let Some(export) = export.or_else(begin) else { return UploadStep::Refuse };
        self.0.insert(from, Upload { id, chunk: None, asked_at: now });
        UploadStep::Read(export)
    }

    pub(super) fn on_read(&mut self, chunk: ChunkRead) {
        if let Some(upload) = self.0.get_mut(&chunk.to).filter(|upload| upload.id == chunk.id) {
            upload.chunk = Some(chunk);
        }
    }

    pub(super) fn on_not_read(&mut self, to: MemberId, transfer: Nonce) {
        self.0.retain(|&peer, upload| (peer, upload.id.transfer) != (to, transfer));
    }

    /// Ends an upload whose peer has stopped asking, and returns what it held.
    pub(super) fn expire(&mut self, now: Instant) -> Option<ChunkRead> {
        let is_dead = |_: &MemberId, upload: &mut Upload| now - upload.asked_at > SILENCE_MAX;
        self.0.extract_if(.., is_dead).next()?.1.chunk
    }
}
