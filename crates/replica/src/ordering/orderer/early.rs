//! Messages from peers that reached the next epoch a moment sooner. To lose them would be safe, but
//! would cost each change of members a resend.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::protocol::{EpochNumber, MemberId};

/// The most that is kept from each peer.
const BYTES_MAX: usize = 8 << 20;

/// The messages that wait for their epoch, with their senders.
#[derive(Default)]
pub(super) struct EarlyMessages {
    epoch: EpochNumber,
    messages: Vec<(MemberId, Bytes)>,
    bytes: BTreeMap<MemberId, usize>,
}

impl EarlyMessages {
    pub(super) fn keep(&mut self, epoch: EpochNumber, from: MemberId, message: Bytes) {
        if self.bytes.is_empty() {
            self.epoch = epoch;
        }
        let bytes = self.bytes.entry(from).or_default();
        *bytes += message.len() + size_of::<(MemberId, Bytes)>();
        if *bytes <= BYTES_MAX {
            self.messages.push((from, message));
        }
    }

    /// Whether any wait for an epoch that has come.
    pub(super) fn is_due(&self, epoch: EpochNumber) -> bool {
        !self.bytes.is_empty() && self.epoch <= epoch
    }

    pub(super) fn take_due(&mut self, epoch: EpochNumber) -> Vec<(MemberId, Bytes)> {
        if self.is_due(epoch) { std::mem::take(self).messages } else { Vec::new() }
    }
}
