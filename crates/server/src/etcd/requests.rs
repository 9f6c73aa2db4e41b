//! The incoming messages of one call, in gRPC or JSON.

use bytes::{Bytes, BytesMut};
use hedgerow::memory::Charge;
use hedgerow_etcd::Error;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::mpsc;

use super::responses::{Dialect, Encoding};
use super::{gateway, grpc};

/// What an open call takes, with its task and its stream.
pub(super) const CALL_BYTES: usize = 4 << 10;

/// A whole request is held by its call, by the node and by its batch.
const REQUEST_COPIES: usize = 3;

/// Base64 and the names of fields make a request longer.
pub(super) fn json_bytes_max(request_bytes_max: usize) -> usize {
    2 * request_bytes_max
}

/// Where the bytes of a call's requests come from.
pub(super) enum Source {
    Http(Incoming),
    WebSocket(mpsc::Receiver<Bytes>),
}

impl Source {
    async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        match self {
            Self::Http(body) => {
                let frame = body.frame().await.transpose().map_err(Error::malformed)?;
                Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
            }
            Self::WebSocket(messages) => Ok(messages.recv().await),
        }
    }
}

/// One call's requests. The call and the latest of them count against its connection for as long as this lives.
pub(super) struct Requests {
    dialect: Dialect,
    body: Option<Source>,
    buffer: BytesMut,
    charge: Charge,
}

impl Requests {
    pub(super) fn new(dialect: Dialect, body: Source) -> Self {
        Self {
            charge: Charge::own(&dialect.account),
            dialect,
            body: Some(body),
            buffer: BytesMut::new(),
        }
    }

    /// As protobuf, or `None` once the client has sent all. It may be cancelled.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            let request = self.take()?;
            let request_bytes = REQUEST_COPIES * request.as_ref().map_or(0, Bytes::len);
            if !self.charge.try_set(CALL_BYTES + self.buffer.len() + request_bytes) {
                return Err(Error::TOO_MANY_REQUESTS);
            }
            if request.is_some() {
                return Ok(request);
            }
            let Some(body) = &mut self.body else { return Ok(None) };
            match body.next().await? {
                Some(bytes) => {
                    self.dialect.server.view.calls.count_received(bytes.len());
                    self.buffer.extend_from_slice(&bytes);
                }
                None if self.buffer.trim_ascii().is_empty() => return Ok(None),
                None => return Err(Error::malformed("the request was cut short")),
            }
        }
    }

    /// The request of a call that takes only one. Whatever else the client sends is then dropped as it comes.
    pub(super) async fn only(&mut self) -> Result<Bytes, Error> {
        let request = self.next().await?.unwrap_or_default();
        self.body = None;
        Ok(request)
    }

    /// The first request, if all of it has come.
    fn take(&mut self) -> Result<Option<Bytes>, Error> {
        let Dialect { method, encoding, server, .. } = &self.dialect;
        let bytes_max = server.terms.request_bytes_max;
        let request = match encoding {
            Encoding::Json if self.buffer.len() > json_bytes_max(bytes_max) => {
                return Err(Error::TOO_LARGE);
            }
            Encoding::Json => gateway::take_request(&mut self.buffer, method.request)?,
            _ if grpc::announced(&self.buffer) > Some(bytes_max) => return Err(Error::TOO_LARGE),
            Encoding::Grpc => grpc::unframe(&mut self.buffer, None)?,
            Encoding::GzippedGrpc => grpc::unframe(&mut self.buffer, Some(bytes_max))?,
        };
        match request {
            Some(request) if request.len() > bytes_max => Err(Error::TOO_LARGE),
            // A stream may be idle for long, and must not keep the room of a large request.
            Some(_) if self.buffer.is_empty() => {
                self.buffer = BytesMut::new();
                Ok(request)
            }
            _ => Ok(request),
        }
    }
}
