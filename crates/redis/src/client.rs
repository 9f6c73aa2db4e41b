//! The halves of a plain blocking client, for importing, benchmarks and tests.

use std::io::{self, Read, Write};

use bytes::{Buf, BytesMut};
use redis_protocol::resp2::decode::decode;
pub use redis_protocol::resp2::types::OwnedFrame as Frame;

/// Reads grow with a long reply, which is parsed from its start after each.
const READ_BYTES_MIN: usize = 16 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

/// Appends a command to `request`.
pub fn push_command(request: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    _ = write!(request, "*{}\r\n", words.len());
    for word in words.iter().map(AsRef::as_ref) {
        _ = write!(request, "${}\r\n", word.len());
        request.extend_from_slice(word);
        request.extend_from_slice(b"\r\n");
    }
}

/// Reads one connection's replies, in RESP2.
#[derive(Debug, Default)]
pub struct Replies(BytesMut);

impl Replies {
    /// Waits for the next.
    pub fn next(&mut self, stream: &mut impl Read) -> io::Result<Frame> {
        let foreign = |_| io::Error::other("it does not speak Redis's protocol");
        loop {
            if let Some((frame, length)) = decode(&self.0).map_err(foreign)? {
                self.0.advance(length);
                return Ok(frame);
            }
            let mut buffer = vec![0; self.0.len().clamp(READ_BYTES_MIN, READ_BYTES_MAX)];
            match stream.read(&mut buffer)? {
                0 => {
                    let kind = io::ErrorKind::UnexpectedEof;
                    return Err(io::Error::new(kind, "it closed the connection"));
                }
                count => self.0.extend_from_slice(&buffer[..count]),
            }
        }
    }
}
