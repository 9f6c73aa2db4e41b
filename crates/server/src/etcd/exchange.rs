//! One call's messages, in and out, in gRPC or JSON.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hedgerow_etcd::{Error, REQUEST_BYTES_MAX};
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};

use super::methods::{Method, Service};
use super::{gateway, grpc};

/// A smaller request is read without reserving memory for it.
const LARGE_BYTES: usize = 16 << 10;

/// For a large request to arrive, since it holds memory meanwhile.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Base64 and the names of fields make a request longer.
const JSON_BYTES_MAX: usize = 2 * REQUEST_BYTES_MAX;

/// How a call's messages are written.
#[derive(Clone)]
pub(super) struct Dialect {
    pub(super) method: &'static Method,
    pub(super) is_json: bool,
    /// This member's part of each response's header, encoded.
    pub(super) signature: Bytes,
}

/// The incoming messages of one call.
pub(super) struct Requests {
    dialect: Dialect,
    body: Incoming,
    buffer: BytesMut,
    /// The bytes that large requests may take together.
    memory: Arc<Semaphore>,
    reserved: Option<(OwnedSemaphorePermit, Instant)>,
}

impl Requests {
    pub(super) fn new(dialect: Dialect, body: Incoming, memory: Arc<Semaphore>) -> Self {
        Self { dialect, body, buffer: BytesMut::new(), memory, reserved: None }
    }

    /// As protobuf, or `None` once the client has sent all. It may be cancelled.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            let (request, needed) = match self.dialect.is_json {
                true if self.buffer.len() > JSON_BYTES_MAX => return Err(Error::TOO_LARGE),
                true => (
                    gateway::take_request(&mut self.buffer, self.dialect.method.request)?,
                    JSON_BYTES_MAX,
                ),
                false => match grpc::announced(&self.buffer).unwrap_or(0) {
                    length if length > REQUEST_BYTES_MAX => return Err(Error::TOO_LARGE),
                    length => (grpc::unframe(&mut self.buffer)?, length),
                },
            };
            match request {
                Some(request) if request.len() > REQUEST_BYTES_MAX => return Err(Error::TOO_LARGE),
                Some(request) => {
                    self.reserved
                        .take_if(|_| matches!(self.dialect.method.service, Service::Stream(_)));
                    return Ok(Some(request));
                }
                None if self.buffer.len() > LARGE_BYTES && self.reserved.is_none() => {
                    let permit = self.memory.clone().acquire_many_owned(needed as u32).await;
                    self.reserved = permit.ok().map(|it| (it, Instant::now() + READ_TIMEOUT));
                }
                None => {}
            }
            let frame = match self.reserved {
                Some((_, end)) => {
                    timeout_at(end, self.body.frame()).await.map_err(|_| Error::TIMED_OUT)?
                }
                None => self.body.frame().await,
            };
            match frame.transpose().map_err(Error::malformed)? {
                Some(frame) => self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |it| it)),
                None if self.buffer.trim_ascii().is_empty() => return Ok(None),
                None => return Err(Error::malformed("the request was cut short")),
            }
        }
    }
}

/// A response, with gRPC's status after it.
pub(super) enum Body {
    Whole(Option<Bytes>, Option<HeaderMap>),
    Stream(mpsc::Receiver<Frame<Bytes>>),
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
                data.take().map(Frame::data).or_else(|| status.take().map(Frame::trailers)),
            ),
            Self::Stream(frames) => frames.poll_recv(context),
        };
        frame.map(|frame| frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None, None))
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        match self {
            Self::Whole(Some(json), None) => hyper::body::SizeHint::with_exact(json.len() as u64),
            _ => Default::default(),
        }
    }
}

fn status(error: Option<&Error>) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(2);
    grpc::write_status(error, &mut headers);
    headers
}

fn response(is_json: bool, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    let kind =
        if is_json { HeaderValue::from_static("application/json") } else { grpc::CONTENT_TYPE };
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}

pub(super) fn json((status, json): (StatusCode, Bytes)) -> Response<Body> {
    let mut response = response(true, Body::Whole(Some(json), None));
    *response.status_mut() = status;
    response
}

pub(super) fn refusal(error: &Error, is_json: bool) -> Response<Body> {
    if is_json {
        return json(gateway::refusal(error, false));
    }
    let mut response = response(false, Body::Whole(None, None));
    grpc::write_status(Some(error), response.headers_mut());
    response
}

impl Dialect {
    fn encode(&self, message: &[u8], is_streamed: bool) -> Bytes {
        let parts = [message, if self.method.has_header() { &self.signature } else { &[] }];
        match self.is_json {
            true => gateway::response(&parts, self.method.response, is_streamed),
            false => grpc::frame(&parts),
        }
    }

    pub(super) fn whole(&self, message: &[u8]) -> Response<Body> {
        let status = (!self.is_json).then(|| status(None));
        response(self.is_json, Body::Whole(Some(self.encode(message, false)), status))
    }

    pub(super) fn stream(self) -> (Replies, Response<Body>) {
        let (frames, body) = mpsc::channel(2);
        let response = response(self.is_json, Body::Stream(body));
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
    pub(super) async fn send(&self, message: &[u8]) -> Result<(), Error> {
        let frame = Frame::data(self.dialect.encode(message, true));
        self.frames.send(frame).await.map_err(|_| Error::STOPPED)
    }

    pub(super) async fn abandoned(&self) {
        self.frames.closed().await;
    }

    pub(super) async fn end(self, error: Option<Error>) {
        let frame = match error {
            Some(error) if self.dialect.is_json => Frame::data(gateway::refusal(&error, true).1),
            None if self.dialect.is_json => return,
            error => Frame::trailers(status(error.as_ref())),
        };
        _ = self.frames.send(frame).await;
    }
}
