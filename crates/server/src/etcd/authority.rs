//! Serves the clients whose HTTP/2 `:authority` is no host and port.
//!
//! Older Go clients put a whole URL there, or their list of endpoints, and the h2 crate resets such a stream before a
//! server sees it. So a connection's first block of headers is read on its way in. If its authority is sound, nothing
//! more is looked at. If not, every block is encoded anew with another, since HPACK's blocks refer to earlier ones.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use hyper::http::uri::Authority;
use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connections::HEADER_BYTES_MAX;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD_BYTES: usize = 9;

/// HTTP/2's defaults, which the server does not raise.
const FRAME_BYTES_MAX: usize = 16 << 10;
const TABLE_BYTES_MAX: usize = 4096;

/// The server itself answers blocks that are over its limit, as long as they are not far over.
const BLOCK_BYTES_MAX: usize = 4 * HEADER_BYTES_MAX;

/// What a header counts as beyond its name and value.
const HEADER_OVERHEAD_BYTES: usize = 32;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;

/// What comes before a frame's payload.
#[derive(Clone, Copy)]
struct FrameHead {
    length: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

impl FrameHead {
    fn read(bytes: &[u8]) -> Option<Self> {
        let mut head = bytes.get(..FRAME_HEAD_BYTES)?;
        let length = head.get_uint(3) as usize;
        Some(Self { length, kind: head.get_u8(), flags: head.get_u8(), stream: head.get_u32() })
    }

    fn write(self, out: &mut BytesMut) {
        out.put_uint(self.length as u64, 3);
        out.put_slice(&[self.kind, self.flags]);
        out.put_u32(self.stream);
    }

    /// The part of a payload that is of the block of headers.
    fn fragment(self, mut payload: &[u8]) -> Option<&[u8]> {
        let has = |flag| self.kind == HEADERS && self.flags & flag != 0;
        let padding = if has(PADDED) { payload.try_get_u8().ok()?.into() } else { 0 };
        payload.get(
            if has(PRIORITY) { PRIORITY_BYTES } else { 0 }..payload.len().checked_sub(padding)?,
        )
    }
}

/// The frames of one block of headers.
struct Block {
    first: FrameHead,
    frames: BytesMut,
    encoded: Vec<u8>,
}

/// What has come of a connection, and has not been passed on.
struct Mender {
    incoming: BytesMut,
    has_preface: bool,
    block: Option<Block>,
    decoder: Decoder<'static>,
    /// There is one once a block has been mended.
    encoder: Option<Encoder<'static>>,
}

fn breach(what: &str) -> io::Error {
    tracing::info!(error = what, "closed an etcd connection that has broken HTTP/2's rules");
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Mender {
    /// Moves all that is whole to `out`. Returns false once the rest of the connection can pass as it is.
    fn advance(&mut self, out: &mut BytesMut) -> io::Result<bool> {
        if !self.has_preface {
            if !self.incoming.starts_with(PREFACE) {
                return Ok(PREFACE.starts_with(&self.incoming));
            }
            self.has_preface = true;
            out.put(self.incoming.split_to(PREFACE.len()));
        }
        while let Some(head) = FrameHead::read(&self.incoming) {
            if head.length > FRAME_BYTES_MAX {
                return Err(breach("a frame is too long"));
            } else if self.incoming.len() < FRAME_HEAD_BYTES + head.length {
                break;
            }
            let frame = self.incoming.split_to(FRAME_HEAD_BYTES + head.length);
            let mut block = match (self.block.take(), head.kind) {
                (None, HEADERS) => {
                    Block { first: head, frames: BytesMut::new(), encoded: Vec::new() }
                }
                (Some(block), CONTINUATION) if block.first.stream == head.stream => block,
                (Some(_), _) => return Err(breach("a block of headers is interrupted")),
                (None, _) => {
                    out.put(frame);
                    continue;
                }
            };
            let fragment = head.fragment(&frame[FRAME_HEAD_BYTES..]);
            block.encoded.extend(fragment.ok_or_else(|| breach("a frame's padding is too long"))?);
            block.frames.put(frame);
            if block.frames.len() > BLOCK_BYTES_MAX {
                return Err(breach("the headers are too long"));
            } else if head.flags & END_HEADERS == 0 {
                self.block = Some(block);
            } else if !self.pass_on(block, out)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether the block had to be encoded anew.
    fn pass_on(&mut self, block: Block, out: &mut BytesMut) -> io::Result<bool> {
        let (mut headers, mut bytes, mut is_mended) = (Vec::new(), 0, false);
        let decoded = self.decoder.decode_with_cb(&block.encoded, |name, value| {
            bytes += name.len() + value.len() + HEADER_OVERHEAD_BYTES;
            let is_unsound = *name == *b":authority" && Authority::try_from(&*value).is_err();
            is_mended |= is_unsound;
            if bytes <= BLOCK_BYTES_MAX {
                headers.push((
                    name.to_vec(),
                    if is_unsound { b"etcd".into() } else { value.to_vec() },
                ));
            }
        });
        if self.encoder.is_none() && !is_mended {
            out.put(block.frames);
            return Ok(false);
        } else if decoded.is_err() || bytes > BLOCK_BYTES_MAX {
            return Err(breach("the headers are malformed or too long"));
        }
        let headers = headers.iter().map(|(name, value)| (&name[..], &value[..]));
        let encoded = self.encoder.get_or_insert_with(Encoder::new).encode(headers);
        let mut head = FrameHead { flags: block.first.flags & END_STREAM, ..block.first };
        let mut rest = &encoded[..];
        loop {
            head.length = rest.len().min(FRAME_BYTES_MAX);
            head.flags |= if head.length == rest.len() { END_HEADERS } else { 0 };
            head.write(out);
            out.put_slice(rest.split_off(..head.length).expect("it is that long"));
            if rest.is_empty() {
                return Ok(true);
            }
            (head.kind, head.flags) = (CONTINUATION, 0);
        }
    }
}

/// A client's connection, as the server reads it.
pub(super) struct MendedAuthority<S> {
    stream: S,
    /// `None` once there is nothing to mend.
    mender: Option<Box<Mender>>,
    ready: BytesMut,
}

impl<S> MendedAuthority<S> {
    pub(super) fn new(stream: S) -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_BYTES_MAX);
        let mender = Mender {
            incoming: BytesMut::new(),
            has_preface: false,
            block: None,
            decoder,
            encoder: None,
        };
        Self { stream, mender: Some(mender.into()), ready: BytesMut::new() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for MendedAuthority<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, mender, ready } = self.get_mut();
        while ready.is_empty() {
            let Some(at_work) = mender else { return Pin::new(stream).poll_read(context, out) };
            let mut arrived = ReadBuf::new(out.initialize_unfilled());
            ready!(Pin::new(&mut *stream).poll_read(context, &mut arrived))?;
            if arrived.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            at_work.incoming.put_slice(arrived.filled());
            if !at_work.advance(ready)? {
                ready.put(&mut at_work.incoming);
                *mender = None;
            }
        }
        out.put_slice(&ready.split_to(ready.len().min(out.remaining())));
        if ready.is_empty() {
            *ready = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MendedAuthority<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> BytesMut {
        let mut frame = BytesMut::new();
        FrameHead { length: payload.len(), kind, flags, stream }.write(&mut frame);
        frame.put_slice(payload);
        frame
    }

    /// Three calls, whose headers are padded, have a priority, and are split over two frames.
    fn calls(authority: &str) -> Vec<u8> {
        let (mut encoder, mut bytes) = (Encoder::new(), [PREFACE, &frame(4, 0, 0, &[])].concat());
        for stream in [1, 3, 5] {
            let headers = [
                (":method", "POST"),
                (":scheme", "http"),
                (":path", "/a"),
                (":authority", authority),
                ("token", "secret"),
            ];
            let block =
                encoder.encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
            let first = [&[2, 0, 0, 0, 0, 16], &block[..2], &[0, 0]].concat();
            bytes.extend(frame(HEADERS, PADDED | PRIORITY, stream, &first));
            bytes.extend(frame(CONTINUATION, END_HEADERS, stream, &block[2..]));
            bytes.extend(frame(0, END_STREAM, stream, b"body"));
        }
        bytes
    }

    /// What the server reads of `bytes`, if they come in pieces of that size.
    async fn mended(bytes: Vec<u8>, piece: usize) -> io::Result<Vec<u8>> {
        let ((mut client, server), mut read) = (tokio::io::duplex(piece), Vec::new());
        tokio::spawn(async move { client.write_all(&bytes).await });
        MendedAuthority::new(server).read_to_end(&mut read).await.map(|_| read)
    }

    #[tokio::test]
    async fn a_sound_connection_passes_as_it_is() {
        for bytes in [calls("127.0.0.1:2379"), b"POST / HTTP/1.1\r\n\r\n".into()] {
            for piece in [1, 7, 4096] {
                assert_eq!(mended(bytes.clone(), piece).await.unwrap(), bytes);
            }
        }
    }

    #[tokio::test]
    async fn every_call_of_a_client_with_an_unsound_authority_is_served() {
        for (authority, piece) in [("http://a:1", 1), ("#initially=[a:1;b:2]", 7), ("", 4096)] {
            let (mut client, server) = tokio::io::duplex(1 << 16);
            client.write_all(&mended(calls(authority), piece).await.unwrap()).await.unwrap();
            let mut server = h2::server::handshake(server).await.unwrap();
            for _ in 0..3 {
                let (mut request, _respond) = server.accept().await.unwrap().unwrap();
                assert_eq!(
                    (request.uri().path(), &request.headers()["token"]),
                    ("/a", &"secret".parse().unwrap())
                );
                assert_eq!(request.body_mut().data().await.unwrap().unwrap(), "body");
            }
        }
    }

    #[tokio::test]
    async fn damaged_frames_are_refused_or_passed_on_at_about_their_size() {
        let mut refused = 0;
        for seed in 0..2000 {
            let (mut rng, mut bytes) = (StdRng::seed_from_u64(seed), calls("http://a:1"));
            for _ in 0..3 {
                let at = rng.random_range(PREFACE.len()..bytes.len());
                bytes[at] = rng.random();
            }
            match mended(bytes, 64).await {
                Ok(passed) => assert!(passed.len() < 1000, "seed {seed}"),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 100);
    }
}
