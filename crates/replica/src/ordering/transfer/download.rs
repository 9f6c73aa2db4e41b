//! Fetching a snapshot of a peer's store, one chunk in memory at a time.

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Instant, LogPosition, MemberIndex};

use crate::ordering::peers::{ClusterHealth, Peers};
use crate::ordering::retry::FetchRetry;
use crate::ordering::seams::DownloadTerms;
use crate::protocol::{ChunkId, MemberId, Nonce};
use crate::storage::Arrived;

/// A sender that is away gets about ten seconds if it has sent anything, since another would have to
/// compare the whole store again.
const UNANSWERED_WHILE_AWAY_MAX: u32 = 16;

/// A snapshot that is being fetched.
#[derive(Debug)]
pub(super) struct Download {
    pub(super) sender: MemberId,
    pub(super) transfer: Nonce,
    pub(super) terms: DownloadTerms,
    /// What was offered, and once the snapshot is whole, what it holds.
    position: LogPosition,
    is_whole: bool,
    chunks: u64,
    bytes: u64,
    is_writing: bool,
    /// To the last chunk.
    answer: Bytes,
    retry: FetchRetry,
}

/// What a download needs next.
pub(super) enum DownloadStep {
    Wait,
    Ask(MemberIndex, ChunkId, Bytes),
    Install,
    Abandon,
}

impl Download {
    pub(super) fn new(
        sender: MemberId,
        transfer: Nonce,
        position: LogPosition,
        terms: DownloadTerms,
    ) -> Self {
        let mut retry = FetchRetry::default();
        retry.on_answer();
        Self {
            sender,
            transfer,
            terms,
            position,
            is_whole: false,
            chunks: 0,
            bytes: 0,
            is_writing: false,
            answer: Bytes::new(),
            retry,
        }
    }

    fn breaks_terms(&self, now: Instant) -> bool {
        self.terms.expected.is_some_and(|expected| self.bytes > expected.snapshot_bytes_max())
            || self.terms.deadline.is_some_and(|deadline| now > deadline)
    }

    /// Returns whether the chunk is the next one, and must be written.
    pub(super) fn on_chunk(&mut self, index: u64, bytes: usize) -> bool {
        let is_next = index == self.chunks && !self.is_writing && !self.is_whole;
        if is_next {
            self.chunks += 1;
            self.bytes += bytes as u64;
            self.is_writing = true;
            self.retry.on_answer();
        }
        is_next
    }

    pub(super) fn on_written(&mut self, arrived: Arrived) {
        self.is_writing = false;
        match arrived {
            Arrived::Partly(answer) => self.answer = answer,
            Arrived::Wholly(position) => (self.is_whole, self.position) = (true, position),
        }
    }

    pub(super) fn poll(
        &mut self,
        delivered: LogPosition,
        peers: &Peers,
        health: &ClusterHealth,
        alarm: &mut Alarm,
    ) -> DownloadStep {
        let sender = peers.find(self.sender);
        let unanswered_max = match self.chunks {
            _ if sender.is_some_and(|it| health.reachable.contains(it)) => {
                self.terms.unanswered_max
            }
            0 => 1,
            _ => UNANSWERED_WHILE_AWAY_MAX,
        };
        // A slow disk here must slow the sender.
        if self.is_writing {
            DownloadStep::Wait
        } else if delivered >= self.position {
            DownloadStep::Abandon
        } else if self.is_whole {
            DownloadStep::Install
        } else if let Some(sender) = sender.filter(|_| self.retry.unanswered() <= unanswered_max)
            && !self.breaks_terms(alarm.now())
        {
            let next = ChunkId { transfer: self.transfer, index: self.chunks };
            let sender = self.retry.poll(self.chunks, sender.into(), health, alarm);
            sender.map_or(DownloadStep::Wait, |sender| {
                DownloadStep::Ask(sender, next, self.answer.clone())
            })
        } else {
            DownloadStep::Abandon
        }
    }
}
