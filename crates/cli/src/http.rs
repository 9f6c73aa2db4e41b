//! The read-only HTTP port.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use hedgerow::Node;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const CONNECTIONS_MAX: usize = 128;
const REQUEST_BYTES_MAX: usize = 16 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long to wait when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) async fn serve(listener: TcpListener, node: Node) {
    let mut connections = JoinSet::new();
    loop {
        if connections.len() == CONNECTIONS_MAX {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let node = node.clone();
        let service = hyper::service::service_fn(move |request| respond(node.clone(), request));
        let mut protocol = http1::Builder::new();
        protocol.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        protocol.max_buf_size(REQUEST_BYTES_MAX).half_close(true);
        connections.spawn(protocol.serve_connection(TokioIo::new(socket), service));
    }
}

async fn respond(
    node: Node,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let unavailable = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, TEXT, why.to_owned());
    let (code, content_type, body) = match (request.uri().path(), node.status().await) {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "this port is read-only".to_owned())
        }
        (_, None) => unavailable("stopped"),
        ("/readyz", Some(status)) if !status.quorum => unavailable("no quorum"),
        ("/readyz", Some(status)) if !status.ready => unavailable("catching up"),
        ("/readyz" | "/livez", Some(_)) => (StatusCode::OK, TEXT, "ok".to_owned()),
        ("/status", Some(status)) => {
            let json = serde_json::to_string_pretty(&status).expect("a status is plain data");
            (StatusCode::OK, "application/json", json)
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /status, /livez or /readyz".to_owned()),
    };
    let mut response = Response::new(Full::from(body + "\n"));
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    Ok(response)
}
