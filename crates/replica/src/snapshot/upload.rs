//! Serving copies of this member's store: one to each peer at most, and a chunk at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Instant, MemberId};

use crate::wire::Nonce;

/// An upload keeps the store from reusing space, so one that nobody asks for is ended.
const SILENCE_MAX: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Upload {
    transfer: Nonce,
    index: u64,
    /// Kept in case it gets lost. `None` while it is being read.
    chunk: Option<Bytes>,
    asked_at: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Uploads(BTreeMap<MemberId, Upload>);

pub(crate) enum UploadStep {
    Ignore,
    Read,
    Resend(Bytes),
    /// The copy cannot go on from there.
    Refuse,
}

impl Uploads {
    pub(crate) fn on_request(
        &mut self,
        from: MemberId,
        transfer: Nonce,
        index: u64,
        now: Instant,
    ) -> UploadStep {
        let is_next = match self.0.get_mut(&from) {
            Some(upload) if (transfer, index) < (upload.transfer, upload.index) => {
                return UploadStep::Ignore;
            }
            Some(upload) if (transfer, index) == (upload.transfer, upload.index) => {
                upload.asked_at = now;
                return upload.chunk.clone().map_or(UploadStep::Ignore, UploadStep::Resend);
            }
            Some(upload) if transfer == upload.transfer => index == upload.index + 1,
            _ => index == 0,
        };
        if !is_next {
            return UploadStep::Refuse;
        }
        self.0.insert(from, Upload { transfer, index, chunk: None, asked_at: now });
        UploadStep::Read
    }

    pub(crate) fn on_read(&mut self, to: MemberId, transfer: Nonce, index: u64, chunk: &Bytes) {
        let upload = self.0.get_mut(&to).filter(|it| (it.transfer, it.index) == (transfer, index));
        upload.into_iter().for_each(|upload| upload.chunk = Some(chunk.clone()));
    }

    /// Ends an upload whose peer has stopped asking, and returns that peer.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<MemberId> {
        let is_dead = |_: &MemberId, upload: &mut Upload| now - upload.asked_at > SILENCE_MAX;
        self.0.extract_if(.., is_dead).next().map(|(peer, _)| peer)
    }
}
