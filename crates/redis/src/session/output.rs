//! The bytes that a client has yet to read.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// No piece grows beyond this, so a long backlog is never copied, nor given twice its room.
const PIECE_BYTES: usize = 1 << 20;

/// A client's unread bytes, in pieces.
#[derive(Debug, Default)]
pub(super) struct Output {
    first: BytesMut,
    later: VecDeque<BytesMut>,
    later_bytes: usize,
}

impl Output {
    pub(super) fn len(&self) -> usize {
        self.first.len() + self.later_bytes
    }

    pub(super) fn push(&mut self, bytes: Vec<u8>) {
        let fits = |piece: &BytesMut| piece.len() + bytes.len() <= PIECE_BYTES;
        if self.later.is_empty() && fits(&self.first) {
            self.first.extend_from_slice(&bytes);
        } else if !bytes.is_empty() {
            self.later_bytes += bytes.len();
            match self.later.back_mut().filter(|last| fits(last)) {
                Some(last) => last.extend_from_slice(&bytes),
                None => self.later.push_back(Bytes::from(bytes).into()),
            }
        }
    }

    /// What to send next. It is empty only if there is nothing.
    pub(super) fn next(&mut self) -> &mut BytesMut {
        if let Some(piece) = self.later.pop_front_if(|_| self.first.is_empty()) {
            self.later_bytes -= piece.len();
            self.first = piece;
        }
        &mut self.first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_comes_out_in_order_and_its_pieces_do_not_grow() {
        let (mut output, mut sent, mut received) = (Output::default(), Vec::new(), Vec::new());
        for (byte, size) in (0..).zip([5, 0, 3 << 20, 0, 7, 600 << 10, 600 << 10, 9, 2 << 20]) {
            sent.extend(vec![byte; size]);
            output.push(vec![byte; size]);
        }
        while !output.next().is_empty() {
            assert_eq!(output.len(), sent.len() - received.len());
            assert!(output.next().capacity() <= 3 << 20);
            received.extend(output.next().split());
        }
        assert!(received == sent);
    }
}
