//! Connections.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderName, X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

pub(super) const TEXT: &str = "text/plain; charset=utf-8";
pub(super) const JSON: &str = "application/json";

const HEADER_BYTES_MAX: usize = 16 << 10;

pub(super) type Response = hyper::Response<Full<Bytes>>;

/// A status, a content type and a body.
pub(super) type Page = (StatusCode, &'static str, String);

/// How many connections a port takes, and how long each may be idle.
pub(super) struct Limits {
    pub(super) connections: usize,
    pub(super) idle: Duration,
}

pub(super) fn response(
    (code, content_type, body): (StatusCode, &str, impl Into<Bytes>),
    (name, value): (HeaderName, &str),
) -> Response {
    let response = hyper::Response::builder()
        .status(code)
        .header(CONTENT_TYPE, content_type)
        .header(name, value)
        .header(CACHE_CONTROL, "no-store")
        .header(CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:")
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff");
    response.body(Full::new(body.into())).expect("the headers are valid")
}

pub(super) async fn serve<F: Future<Output = Response> + Send + 'static>(
    listener: TcpListener,
    limits: Limits,
    respond: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) {
    let (mut connections, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let (socket, _) = hedgerow_net::accept(&listener).await;
        let _ = socket.set_nodelay(true);
        while connections.try_join_next().is_some() {}
        oldest_first.retain(|connection| !connection.is_finished());
        // No number of idle callers may keep a new one out.
        if oldest_first.len() == limits.connections
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let respond = respond.clone();
        let service = hyper::service::service_fn(move |request| {
            let response = respond(request);
            async { Ok::<_, Infallible>(response.await) }
        });
        let mut protocol = http1::Builder::new();
        protocol.timer(TokioTimer::new()).header_read_timeout(limits.idle);
        protocol.max_buf_size(HEADER_BYTES_MAX).half_close(true);
        oldest_first
            .push_back(connections.spawn(protocol.serve_connection(TokioIo::new(socket), service)));
    }
}
