//! A plain gRPC client, for importing, benchmarks and tests.

use std::marker::PhantomData;

use bytes::{Bytes, BytesMut};
use hedgerow_etcd::proto::{Login, LoginResponse};
use hedgerow_etcd::{Code, Error};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::header::{CONTENT_TYPE, HeaderMap};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};

use super::grpc;

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::UNAVAILABLE, cause)
}

/// To etcd or to a member. Clones share it, and it closes with the last.
#[derive(Clone)]
pub struct Connection {
    requests: SendRequest<Full<Bytes>>,
    /// Sent with each call.
    pub metadata: HeaderMap,
}

/// The responses to one call.
pub struct Responses<T> {
    body: Incoming,
    buffer: BytesMut,
    kind: PhantomData<fn() -> T>,
}

impl Connection {
    /// Speaks HTTP/2 on `socket`, on the current Tokio runtime.
    pub async fn open(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Error> {
        let handshake = Builder::new(TokioExecutor::new())
            .initial_connection_window_size(grpc::CONNECTION_WINDOW_BYTES)
            .handshake(TokioIo::new(socket));
        let (requests, connection) = handshake.await.map_err(broken)?;
        tokio::spawn(connection);
        Ok(Self { requests, metadata: HeaderMap::new() })
    }

    /// Whether it has broken.
    pub fn is_closed(&self) -> bool {
        self.requests.is_closed()
    }

    /// Makes further calls as that user.
    pub async fn log_in(&mut self, name: String, password: String) -> Result<(), Error> {
        let LoginResponse { token, .. } =
            self.call("etcdserverpb.Auth/Authenticate", &Login { name, password }).await?;
        self.metadata.insert("token", token.try_into().map_err(broken)?);
        Ok(())
    }

    /// `method` is such as `etcdserverpb.KV/Put`.
    pub async fn call<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Result<T, Error> {
        let mut responses = self.stream(method, [request]).await?;
        let response = responses.next().await?;
        responses.next().await?;
        response.ok_or_else(|| broken("there was no response"))
    }

    /// Sends all the requests at once.
    pub async fn stream<'a, T>(
        &self,
        method: &str,
        requests: impl IntoIterator<Item = &'a (impl Message + 'a)>,
    ) -> Result<Responses<T>, Error> {
        let body =
            Vec::from_iter(requests.into_iter().map(|it| grpc::frame(&[&it.encode_to_vec()])))
                .concat();
        let request = hyper::Request::post(format!("http://etcd/{method}"))
            .header(CONTENT_TYPE, grpc::CONTENT_TYPE)
            .header("te", "trailers");
        let mut request = request.body(Full::from(body)).map_err(broken)?;
        request.headers_mut().extend(self.metadata.clone());
        let response = self.requests.clone().send_request(request).await.map_err(broken)?;
        grpc::read_status(response.headers()).transpose()?;
        Ok(Responses { body: response.into_body(), buffer: BytesMut::new(), kind: PhantomData })
    }
}

impl<T: Message + Default> Responses<T> {
    /// `None` once the call has ended well.
    pub async fn next(&mut self) -> Result<Option<T>, Error> {
        loop {
            if let Some(message) = grpc::unframe(&mut self.buffer)? {
                return Ok(Some(T::decode(message)?));
            }
            let frame =
                self.body.frame().await.ok_or_else(|| broken("the call ended without a status"))?;
            match frame.map_err(broken)?.into_data() {
                Ok(data) => self.buffer.extend_from_slice(&data),
                Err(frame) => {
                    let status = frame.trailers_ref().and_then(grpc::read_status);
                    return status
                        .unwrap_or_else(|| Err(broken("the call has no status")))
                        .map(|()| None);
                }
            }
        }
    }
}
