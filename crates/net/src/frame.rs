//! Messages on a stream. Each frame is behind four bytes, most significant first: two flags, and
//! its length.
//!
//! A long message may go in *parts*, with whole messages between them, so that those never wait
//! for all of it.

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use crate::NetError;

const HEADER_BYTES: usize = 4;
const BUFFER_BYTES: usize = 64 << 10;
const IS_PART: u32 = 1 << 31;
const IS_LAST_PART: u32 = 1 << 30;

/// Reads whole messages from a stream.
pub(crate) struct FrameReader<R> {
    pub(crate) stream: R,
    buffer: BytesMut,
    parts: Vec<u8>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub(crate) fn new(stream: R) -> Self {
        Self { stream, buffer: BytesMut::new(), parts: Vec::new() }
    }

    /// Goes on with the reading half of the stream, and returns the other.
    pub(crate) fn split(self) -> (FrameReader<ReadHalf<R>>, WriteHalf<R>)
    where
        R: AsyncWrite,
    {
        let (stream, writer) = tokio::io::split(self.stream);
        (FrameReader { stream, buffer: self.buffer, parts: self.parts }, writer)
    }

    /// Memory grows with the bytes that arrive, never with the length that was declared.
    pub(crate) async fn next(&mut self, bytes_max: usize) -> Result<Bytes, NetError> {
        loop {
            while let Some(header) = self.buffer.first_chunk().copied().map(u32::from_be_bytes) {
                let (length, is_part) =
                    ((header & (IS_LAST_PART - 1)) as usize, header & IS_PART != 0);
                let total = length + if is_part { self.parts.len() } else { 0 };
                if total > bytes_max {
                    return Err(NetError::TooLarge(total));
                }
                let Some(frame) = self.buffer.get(HEADER_BYTES..HEADER_BYTES + length) else {
                    break;
                };
                if !is_part {
                    self.buffer.advance(HEADER_BYTES);
                    return Ok(self.buffer.split_to(length).freeze());
                }
                self.parts.extend_from_slice(frame);
                self.buffer.advance(HEADER_BYTES + length);
                if header & IS_LAST_PART != 0 {
                    return Ok(std::mem::take(&mut self.parts).into());
                }
            }
            if self.buffer.capacity() - self.buffer.len() < BUFFER_BYTES / 4 {
                self.buffer.reserve(BUFFER_BYTES);
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
            }
        }
    }
}

fn push(frames: &mut Vec<u8>, flags: u32, bytes: &[u8]) {
    frames.extend((flags | bytes.len() as u32).to_be_bytes());
    frames.extend_from_slice(bytes);
}

pub(crate) fn push_whole(frames: &mut Vec<u8>, message: &[u8]) {
    push(frames, 0, message);
}

pub(crate) fn push_part(frames: &mut Vec<u8>, part: &[u8], is_last: bool) {
    push(frames, if is_last { IS_PART | IS_LAST_PART } else { IS_PART }, part);
}

pub(crate) async fn write_frames(
    stream: &mut (impl AsyncWrite + Unpin),
    frames: &[u8],
) -> Result<(), NetError> {
    stream.write_all(frames).await?;
    Ok(stream.flush().await?)
}

pub(crate) async fn write_message(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> Result<(), NetError> {
    let mut frame = Vec::new();
    push_whole(&mut frame, message);
    write_frames(stream, &frame).await
}
