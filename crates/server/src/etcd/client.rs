//! A plain gRPC client, for importing, benchmarks and tests. It speaks HTTP/2 through the h2 crate itself, which takes far
//! less time than hyper's client. A benchmark's client shares its cores with the servers.

use std::marker::PhantomData;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use h2::client::{Builder, SendRequest};
use h2::{RecvStream, SendStream};
use hedgerow_etcd::proto::{Login, LoginResponse};
use hedgerow_etcd::{Code, Error};
use hyper::Uri;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, TE};
use hyper::http::uri::{Authority, Scheme};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

use super::grpc;

const STREAM_WINDOW_BYTES: u32 = 2 << 20;

/// Further calls wait until the server has named its own limit.
const FIRST_STREAMS_MAX: usize = 100;

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::UNAVAILABLE, cause)
}

/// To etcd or to a member. Clones share it, and it closes with the last.
#[derive(Clone)]
pub struct Connection {
    requests: SendRequest<Bytes>,
    task: Arc<JoinHandle<Result<(), h2::Error>>>,
    /// Sent with each call.
    pub metadata: HeaderMap,
}

/// The way to send a call's further requests.
pub struct Requests(SendStream<Bytes>);

/// The responses to one call.
pub struct Responses<T> {
    body: RecvStream,
    buffer: BytesMut,
    kind: PhantomData<fn() -> T>,
}

impl Connection {
    /// Speaks HTTP/2 on `socket`, on the current Tokio runtime.
    pub async fn open(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Error> {
        let handshake = Builder::new()
            .initial_connection_window_size(grpc::CONNECTION_WINDOW_BYTES)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_max_send_streams(FIRST_STREAMS_MAX)
            .enable_push(false)
            .handshake(socket);
        let (requests, connection) = handshake.await.map_err(broken)?;
        Ok(Self { requests, task: tokio::spawn(connection).into(), metadata: HeaderMap::new() })
    }

    /// Whether it has broken.
    pub fn is_closed(&self) -> bool {
        self.task.is_finished()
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
        Ok(self.begin(method, frames(requests), true).await?.1)
    }

    /// Sends the first request, and leaves the call open for more.
    pub async fn converse<T>(
        &self,
        method: &str,
        first: &impl Message,
    ) -> Result<(Requests, Responses<T>), Error> {
        self.begin(method, frames([first]), false).await
    }

    async fn begin<T>(
        &self,
        method: &str,
        body: Bytes,
        is_all: bool,
    ) -> Result<(Requests, Responses<T>), Error> {
        let uri = Uri::builder().scheme(Scheme::HTTP).authority(Authority::from_static("etcd"));
        let uri = uri.path_and_query(["/", method].concat()).build().map_err(broken)?;
        let head = hyper::Request::post(uri)
            .header(CONTENT_TYPE, grpc::CONTENT_TYPE)
            .header(TE, HeaderValue::from_static("trailers"));
        let mut head = head.body(()).map_err(broken)?;
        head.headers_mut().extend(self.metadata.clone());
        let (response, mut stream) =
            self.requests.clone().send_request(head, false).map_err(broken)?;
        // A server that refuses a call may have closed the stream already, and its response then says why.
        _ = stream.send_data(body, is_all);
        let response = response.await.map_err(broken)?;
        grpc::read_status(response.headers()).transpose()?;
        let responses =
            Responses { body: response.into_body(), buffer: BytesMut::new(), kind: PhantomData };
        Ok((Requests(stream), responses))
    }
}

fn frames<'a>(requests: impl IntoIterator<Item = &'a (impl Message + 'a)>) -> Bytes {
    let mut body = Vec::new();
    for request in requests {
        body.extend(grpc::prefix(request.encoded_len()));
        request.encode(&mut body).expect("a vector grows");
    }
    body.into()
}

impl Requests {
    /// It does not wait for the server to read.
    pub fn send(&mut self, request: &impl Message) -> Result<(), Error> {
        self.0.send_data(frames([request]), false).map_err(broken)
    }
}

impl<T: Message + Default> Responses<T> {
    /// `None` once the call has ended well.
    pub async fn next(&mut self) -> Result<Option<T>, Error> {
        loop {
            if let Some(message) = grpc::unframe(&mut self.buffer, None)? {
                return Ok(Some(T::decode(message)?));
            }
            let Some(data) = self.body.data().await.transpose().map_err(broken)? else { break };
            self.body.flow_control().release_capacity(data.len()).map_err(broken)?;
            self.buffer.extend_from_slice(&data);
        }
        let trailers = self.body.trailers().await.map_err(broken)?;
        let status = trailers.as_ref().and_then(grpc::read_status);
        status.unwrap_or_else(|| Err(broken("the call ended without a status"))).map(|()| None)
    }
}
