//! The messages that wait for one link. Urgent ones overtake bulk data, even amid a message.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::frame::{push_part, push_whole};

/// The most bulk data in one write, and the most that the kernel may hold unsent. An urgent message
/// waits behind no more than both.
pub(crate) const BULK_STEP_BYTES: usize = 32 << 10;

/// Beyond these, messages to a peer that does not read are dropped.
pub(crate) const BULK_BYTES_MAX: usize = 128 << 20;
const URGENT_BYTES_MAX: usize = 16 << 20;

/// What a queued message costs beyond its bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 128;

/// One link's unsent messages.
#[derive(Default)]
pub(crate) struct Queue {
    /// Framed already.
    urgent: Vec<u8>,
    /// How much of that came before any of the bulk data.
    earlier_bytes: usize,
    bulk: VecDeque<Bytes>,
    bulk_bytes: usize,
    /// Whether parts of the first bulk message have gone.
    is_amid_message: bool,
}

impl Queue {
    /// Returns whether there was room.
    pub(crate) fn push_urgent(&mut self, message: &[u8]) -> bool {
        (self.urgent.len() < URGENT_BYTES_MAX)
            .then(|| push_whole(&mut self.urgent, message))
            .is_some()
    }

    pub(crate) fn push_bulk(&mut self, message: Bytes, bytes_max: usize) -> bool {
        let fits = self.bulk_bytes + self.bulk.len() * MESSAGE_OVERHEAD_BYTES < bytes_max;
        if self.bulk.is_empty() {
            self.earlier_bytes = self.urgent.len();
        }
        if fits {
            self.bulk_bytes += message.len();
            self.bulk.push_back(message);
        }
        fits
    }

    /// Replaces `frames` with the next write, which is empty if nothing waits.
    pub(crate) fn take(&mut self, frames: &mut Vec<u8>) {
        frames.clear();
        // A proposal that came before its few batches would only be parked.
        let earlier = std::mem::take(&mut self.earlier_bytes);
        let first = if self.bulk_bytes > BULK_STEP_BYTES { self.urgent.len() } else { earlier };
        frames.extend(self.urgent.drain(..first));
        let mut room = BULK_STEP_BYTES;
        while room > 0
            && let Some(message) = self.bulk.front_mut()
        {
            let part = message.split_to(room.min(message.len()));
            let is_last = message.is_empty();
            match is_last && !self.is_amid_message {
                true => push_whole(frames, &part),
                false => push_part(frames, &part, is_last),
            }
            self.bulk.pop_front_if(|_| is_last);
            self.is_amid_message = !is_last;
            self.bulk_bytes -= part.len();
            room -= part.len();
        }
        frames.append(&mut self.urgent);
    }
}
