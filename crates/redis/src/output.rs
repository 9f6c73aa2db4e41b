//! The bytes that a client has yet to read.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};

/// No piece grows beyond this, so a long backlog is never copied, nor given twice its room.
const PIECE_BYTES: usize = 1 << 20;

/// Fewer bytes than this cost less to copy than to share.
pub(crate) const SHARED_BYTES_MIN: usize = 128;

/// What a connection holds in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeldBytes {
    /// For itself alone.
    pub own: usize,
    /// In messages that other connections may hold too.
    pub shared: usize,
}

/// A part of the output, which stays in memory until the last of it has been sent.
#[derive(Debug)]
struct Piece {
    unsent: Bytes,
    held: HeldBytes,
}

/// A client's unread bytes, in pieces that other clients may share.
#[derive(Debug, Default)]
pub struct Output {
    /// None of them is empty.
    pieces: VecDeque<Piece>,
    pieces_bytes: usize,
    pieces_held: HeldBytes,
    /// What follows the pieces, and still grows.
    tail: BytesMut,
    /// How many bytes have been sent since that was last asked.
    sent_bytes: u64,
}

impl Output {
    /// How many bytes there are.
    pub fn len(&self) -> usize {
        self.pieces_bytes + self.tail.len()
    }

    /// Whether the client has been sent everything.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes all the bytes, as one piece.
    pub fn take_all(&mut self) -> Bytes {
        self.copy_to_bytes(self.len())
    }

    /// Frees its buffers. It must be empty.
    pub fn release(&mut self) {
        *self = Self { sent_bytes: self.sent_bytes, ..Self::default() };
    }

    pub(crate) fn sent_bytes(&mut self) -> &mut u64 {
        &mut self.sent_bytes
    }

    pub(crate) fn held(&self) -> HeldBytes {
        HeldBytes { own: self.pieces_held.own + self.tail.len(), ..self.pieces_held }
    }

    pub(crate) fn push(&mut self, bytes: Vec<u8>) {
        if bytes.len() <= PIECE_BYTES {
            return self.copy(&bytes);
        }
        self.end_tail();
        self.push_own(bytes.into());
    }

    /// Adds bytes that other clients get too, so that the member holds them once.
    pub(crate) fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARED_BYTES_MIN {
            return self.copy(bytes);
        }
        self.end_tail();
        let held = HeldBytes { own: size_of::<Piece>(), shared: bytes.len() };
        self.push_piece(Piece { unsent: bytes.clone(), held });
    }

    pub(crate) fn append(&mut self, later: Self) {
        for piece in later.pieces {
            match piece.held.shared {
                0 => self.copy(&piece.unsent),
                _ => self.share(&piece.unsent),
            }
        }
        self.copy(&later.tail);
    }

    fn push_own(&mut self, unsent: Bytes) {
        let held = HeldBytes { own: size_of::<Piece>() + unsent.len(), shared: 0 };
        self.push_piece(Piece { unsent, held });
    }

    fn push_piece(&mut self, piece: Piece) {
        self.pieces_bytes += piece.unsent.len();
        self.pieces_held.own += piece.held.own;
        self.pieces_held.shared += piece.held.shared;
        self.pieces.push_back(piece);
    }

    fn copy(&mut self, bytes: &[u8]) {
        if self.tail.len() + bytes.len() > PIECE_BYTES {
            self.end_tail();
        }
        self.tail.extend_from_slice(bytes);
    }

    fn end_tail(&mut self) {
        if !self.tail.is_empty() {
            let tail = self.tail.split().freeze();
            self.push_own(tail);
        }
    }
}

impl Buf for Output {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&self.tail, |piece| &piece.unsent)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.pieces.iter().map(|piece| &piece.unsent[..]).chain([&self.tail[..]]);
        let mut count = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks.filter(|chunk| !chunk.is_empty())) {
            *slice = IoSlice::new(chunk);
            count += 1;
        }
        count
    }

    fn advance(&mut self, mut count: usize) {
        self.sent_bytes += count as u64;
        self.pieces_bytes -= count.min(self.pieces_bytes);
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.unsent.len() <= count) {
            count -= piece.unsent.len();
            self.pieces_held.own -= piece.held.own;
            self.pieces_held.shared -= piece.held.shared;
        }
        match self.pieces.front_mut() {
            Some(piece) => piece.unsent.advance(count),
            None => self.tail.advance(count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_comes_out_in_order_however_it_is_read_and_its_pieces_do_not_grow() {
        for step in [1000, 600 << 10, usize::MAX] {
            let (mut output, mut sent, mut received) =
                (Output::default(), Vec::new(), Vec::<u8>::new());
            for (byte, size) in (0..).zip([5, 0, 3 << 20, 0, 7, 600 << 10, 600 << 10, 9, 200]) {
                sent.extend(vec![byte; 2 * size]);
                output.push(vec![byte; size]);
                let mut mail = Output::default();
                mail.share(&vec![byte; size].into());
                output.append(mail);
            }
            assert!(output.tail.capacity() <= 2 * PIECE_BYTES);
            while !output.is_empty() {
                assert_eq!(output.len(), sent.len() - received.len());
                let mut slices = [IoSlice::new(&[]); 3];
                let count = output.chunks_vectored(&mut slices);
                assert!(*slices[0] == *output.chunk());
                let before = received.len();
                received.extend(slices[..count].iter().flat_map(|slice| slice.iter()).take(step));
                output.advance(received.len() - before);
            }
            assert!(received == sent && output.held() == HeldBytes::default());
        }
    }
}
