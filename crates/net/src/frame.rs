//! Messages on a stream: each behind its length, as four bytes, most significant first.

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::NetError;

const HEADER_BYTES: usize = 4;
const BUFFER_BYTES: usize = 64 << 10;

pub(crate) struct FrameReader<R> {
    pub(crate) stream: R,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub(crate) fn new(stream: R) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    /// Memory grows with the bytes that arrive, never with the length that was declared.
    pub(crate) async fn next(&mut self, bytes_max: usize) -> Result<Bytes, NetError> {
        loop {
            if let Some(header) = self.buffer.first_chunk::<HEADER_BYTES>() {
                let length = u32::from_be_bytes(*header) as usize;
                if length > bytes_max {
                    return Err(NetError::TooLarge(length));
                }
                if self.buffer.len() >= HEADER_BYTES + length {
                    self.buffer.advance(HEADER_BYTES);
                    let frame = self.buffer.split_to(length).freeze();
                    if length > BUFFER_BYTES {
                        // Lets the large allocation go with the frame.
                        self.buffer = BytesMut::from(&self.buffer[..]);
                    }
                    return Ok(frame);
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

/// Writes the frames with as few TLS records and system calls as it can.
pub(crate) async fn write_frames(
    stream: &mut (impl AsyncWrite + Unpin),
    frames: &[Bytes],
    scratch: &mut Vec<u8>,
) -> Result<(), NetError> {
    scratch.clear();
    for frame in frames {
        scratch.extend((frame.len() as u32).to_be_bytes());
        let (head, rest) = frame.split_at(frame.len().min(BUFFER_BYTES));
        scratch.extend_from_slice(head);
        if scratch.len() >= BUFFER_BYTES {
            stream.write_all(scratch).await?;
            stream.write_all(rest).await?;
            scratch.clear();
        }
    }
    stream.write_all(scratch).await?;
    Ok(stream.flush().await?)
}
