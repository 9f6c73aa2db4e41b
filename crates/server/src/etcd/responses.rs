//! The outgoing messages of one call, in gRPC or JSON. Each counts against its connection until it has been sent.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use hedgerow::memory::{Account, Charge, Charged};
use hedgerow_etcd::{EncodedResponse, Error};
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::methods::Method;
use super::{Server, gateway, grpc};

/// A larger response is not copied into one frame, nor compressed or made into JSON on the member's own thread.
const LARGE_BYTES: usize = 16 << 10;

/// What a frame takes beyond its bytes while it waits, with its stream.
const FRAME_OVERHEAD_BYTES: usize = 512;

/// A smaller response is not worth compressing.
const COMPRESSED_BYTES_MIN: usize = 512;

/// A call reads no request while its client reads no response. After this long, all that may wait unread counts.
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// A response takes up to this many times its size while it is made into JSON.
const JSON_COPIES: usize = 12;

/// How a call's messages are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Grpc,
    /// Any message may be compressed.
    GzippedGrpc,
    Json,
}

/// What it takes to read and write one call's messages.
#[derive(Clone)]
pub(super) struct Dialect {
    pub(super) method: &'static Method,
    pub(super) encoding: Encoding,
    pub(super) server: Arc<Server>,
    pub(super) account: Account,
}

/// How some bytes count against an account.
type MakeCharge = fn(&Account) -> Charge;

/// A response, with gRPC's status after it.
pub(super) enum Body {
    Whole(std::vec::IntoIter<Bytes>, Option<HeaderMap>),
    Stream(mpsc::Receiver<Frame<Bytes>>),
}

impl Body {
    pub(super) fn empty() -> Self {
        Self::Whole(Default::default(), None)
    }

    /// A stream's frames count already.
    pub(super) fn charged_to(self, account: &Account) -> Self {
        let Self::Whole(frames, status) = self else { return self };
        let charged = |frame| Charged::new(frame, Charge::own(account).of(FRAME_OVERHEAD_BYTES));
        Self::Whole(Vec::from_iter(frames.map(charged).map(Bytes::from_owner)).into_iter(), status)
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let frame = match self.get_mut() {
            Self::Whole(data, status) => Poll::Ready(
                data.next().map(Frame::data).or_else(|| status.take().map(Frame::trailers)),
            ),
            Self::Stream(frames) => frames.poll_recv(context),
        };
        frame.map(|frame| frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(data, None) if data.len() == 0)
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        match self {
            Self::Whole(json, None) if json.len() > 0 => hyper::body::SizeHint::with_exact(
                json.as_slice().iter().map(|it| it.len() as u64).sum(),
            ),
            _ => Default::default(),
        }
    }
}

fn status(error: Option<&Error>) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(2);
    grpc::write_status(error, &mut headers);
    headers
}

/// Adds encoded `fields` to the header of a message, which is its first field if it has one.
///
/// Protobuf would merge a second header with the first, but some clients keep only the last, and so lose the revision.
fn extend_header(parts: &mut Vec<Bytes>, fields: &[u8]) {
    const FIELD_1_OF_BYTES: u8 = 1 << 3 | 2;
    // A header has four numbers, so its length takes one byte.
    let field =
        |own: &[u8]| [&[FIELD_1_OF_BYTES, (own.len() + fields.len()) as u8], own, fields].concat();
    let header = match parts.first_mut() {
        Some(first) if let [FIELD_1_OF_BYTES, length, ..] = first[..] => {
            let end = 2 + usize::from(length);
            let header = field(&first[2..end]);
            first.advance(end);
            header
        }
        _ => field(&[]),
    };
    // Each part may become a frame, and Node.js closes a connection that has sent it a thousand empty ones.
    parts.retain(|part| !part.is_empty());
    parts.insert(0, header.into());
}

pub(super) const JSON: &str = "application/json";

fn response(encoding: Encoding, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    let is_json = encoding == Encoding::Json;
    let kind = if is_json { HeaderValue::from_static(JSON) } else { grpc::CONTENT_TYPE };
    response.headers_mut().insert(CONTENT_TYPE, kind);
    if encoding == Encoding::GzippedGrpc {
        response.headers_mut().insert(grpc::ENCODING, grpc::GZIP);
    }
    response
}

/// A plain HTTP response.
pub(super) fn page(
    status: StatusCode,
    content_type: &'static str,
    text: impl Into<Bytes>,
) -> Response<Body> {
    let mut response = Response::new(Body::Whole(vec![text.into()].into_iter(), None));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    *response.status_mut() = status;
    response
}

pub(super) fn refusal(error: &Error, is_json: bool) -> Response<Body> {
    if is_json {
        let (status, json) = gateway::refusal(error, false);
        return page(status, JSON, json);
    }
    let mut response = response(Encoding::Grpc, Body::empty());
    grpc::write_status(Some(error), response.headers_mut());
    response
}

impl Dialect {
    pub(super) fn is_json(&self) -> bool {
        self.encoding == Encoding::Json
    }

    fn counted(&self, bytes: impl AsRef<[u8]> + Send + 'static, charge: MakeCharge) -> Bytes {
        self.server.view.calls.count_sent(bytes.as_ref().len());
        Bytes::from_owner(Charged::new(bytes, charge(&self.account).of(FRAME_OVERHEAD_BYTES)))
    }

    /// The frames of the message that `parts` make up. Those that are not copied count by `charge`.
    async fn encode(
        &self,
        mut parts: Vec<Bytes>,
        charge: MakeCharge,
        is_streamed: bool,
    ) -> Result<Vec<Bytes>, Error> {
        if self.method.has_header() {
            extend_header(&mut parts, &self.server.signature);
        }
        let length: usize = parts.iter().map(Bytes::len).sum();
        let name = self.method.response;
        let whole = match (self.encoding, length > LARGE_BYTES) {
            (Encoding::GzippedGrpc, false) if length >= COMPRESSED_BYTES_MIN => {
                grpc::gzipped_frame(&parts)
            }
            (Encoding::Grpc | Encoding::GzippedGrpc, false) => grpc::frame(&parts),
            (Encoding::Grpc, true) => {
                let prefix = Bytes::from_owner(grpc::prefix(length));
                let parts = parts.into_iter().map(|part| self.counted(part, charge));
                return Ok([prefix].into_iter().chain(parts).collect());
            }
            (Encoding::GzippedGrpc, true) => {
                let work = Charge::own(&self.account).of(length);
                let compress = move || {
                    let _work = work;
                    grpc::gzipped_frame(&parts)
                };
                tokio::task::spawn_blocking(compress).await.map_err(|_| Error::STOPPED)?
            }
            (Encoding::Json, false) => gateway::response(&parts, name, is_streamed),
            (Encoding::Json, true) => {
                let mut work = Charge::own(&self.account);
                if !work.try_set(JSON_COPIES * length) {
                    return Err(Error::NO_MEMORY_FOR_JSON);
                }
                let convert = move || {
                    let _work = work;
                    gateway::response(&parts, name, is_streamed)
                };
                tokio::task::spawn_blocking(convert).await.map_err(|_| Error::STOPPED)?
            }
        };
        Ok(vec![self.counted(whole, Charge::own)])
    }

    pub(super) async fn whole(&self, message: Bytes) -> Result<Response<Body>, Error> {
        let frames = self.encode(vec![message], Charge::own, false).await?;
        let status = (!self.is_json()).then(|| status(None));
        Ok(response(self.encoding, Body::Whole(frames.into_iter(), status)))
    }

    pub(super) fn stream(self) -> (Replies, Response<Body>) {
        let (frames, body) = mpsc::channel(2);
        let response = response(self.encoding, Body::Stream(body));
        (Replies { dialect: self, frames }, response)
    }
}

/// The responses of a call that has many.
pub(super) struct Replies {
    dialect: Dialect,
    frames: mpsc::Sender<Frame<Bytes>>,
}

impl Replies {
    /// Waits while the client does not read.
    pub(super) async fn send(&self, message: impl Into<Bytes>) -> Result<(), Error> {
        self.send_frames(self.dialect.encode(vec![message.into()], Charge::own, true).await?).await
    }

    /// As [`send`](Self::send), for a response whose events other calls get too.
    pub(super) async fn send_shared(&self, response: EncodedResponse) -> Result<(), Error> {
        self.send_frames(self.dialect.encode(response.0, Charge::share, true).await?).await
    }

    async fn send_frames(&self, frames: Vec<Bytes>) -> Result<(), Error> {
        for frame in frames {
            let room = match timeout(STALLED_AFTER, self.frames.reserve()).await {
                Ok(room) => room,
                Err(_) => {
                    let _unread =
                        Charge::own(&self.dialect.account).of(grpc::STREAM_WINDOW_BYTES as usize);
                    self.frames.reserve().await
                }
            };
            room.map_err(|_| Error::STOPPED)?.send(Frame::data(frame));
        }
        Ok(())
    }

    pub(super) async fn abandoned(&self) {
        self.frames.closed().await;
    }

    pub(super) async fn end(self, error: Option<Error>) {
        let frame = match error {
            Some(error) if self.dialect.is_json() => Frame::data(gateway::refusal(&error, true).1),
            None if self.dialect.is_json() => return,
            error => Frame::trailers(status(error.as_ref())),
        };
        _ = self.frames.send(frame).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_was_only_the_header_leaves_no_empty_frame() {
        let mut parts = vec![Bytes::from_static(b"\x0a\x02\x18\x07"), "events".into()];
        extend_header(&mut parts, b"\x20\x01");
        assert_eq!(parts, [&b"\x0a\x04\x18\x07\x20\x01"[..], b"events"]);
    }
}
