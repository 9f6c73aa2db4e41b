//! The incoming messages of one call, in gRPC or JSON.

use bytes::{Bytes, BytesMut};
use hedgerow::memory::Charge;
use hedgerow_etcd::{Error, REQUEST_BYTES_MAX};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::responses::Dialect;
use super::{gateway, grpc};

/// Base64 and the names of fields make a request longer.
const JSON_BYTES_MAX: usize = 2 * REQUEST_BYTES_MAX;

/// What an open call takes, with its task and its stream.
const CALL_BYTES: usize = 4 << 10;

/// A whole request is held by its call, by the node and by its batch.
const REQUEST_COPIES: usize = 3;

/// One call's requests. The call and the latest of them count against its connection for as long as this lives.
pub(super) struct Requests {
    dialect: Dialect,
    body: Option<Incoming>,
    buffer: BytesMut,
    charge: Charge,
}

impl Requests {
    pub(super) fn new(dialect: Dialect, body: Incoming) -> Self {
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
            match body.frame().await.transpose().map_err(Error::malformed)? {
                Some(frame) => self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |it| it)),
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
        let request = match self.dialect.is_json {
            true if self.buffer.len() > JSON_BYTES_MAX => return Err(Error::TOO_LARGE),
            true => gateway::take_request(&mut self.buffer, self.dialect.method.request)?,
            false if grpc::announced(&self.buffer) > Some(REQUEST_BYTES_MAX) => {
                return Err(Error::TOO_LARGE);
            }
            false => grpc::unframe(&mut self.buffer)?,
        };
        match request {
            Some(request) if request.len() > REQUEST_BYTES_MAX => Err(Error::TOO_LARGE),
            // A stream may be idle for long, and must not keep the room of a large request.
            Some(_) if self.buffer.is_empty() => {
                self.buffer = BytesMut::new();
                Ok(request)
            }
            _ => Ok(request),
        }
    }
}
