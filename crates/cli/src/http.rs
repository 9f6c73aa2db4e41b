//! The read-only HTTP port. It shows no keys and no values.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use hedgerow::{Node, Status};
use hedgerow_redis::Gauges;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::metrics;

const CONNECTIONS_MAX: usize = 128;
const REQUEST_BYTES_MAX: usize = 16 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";

const DASHBOARD: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("dashboard/dashboard.js")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard/dashboard.css")),
];

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    pub(crate) status: Status,
    pub(crate) client_commands: u64,
    pub(crate) used_bytes: u64,
    pub(crate) quota_bytes: Option<u64>,
}

impl Report {
    fn new(status: Status, gauges: &Gauges) -> Self {
        Self {
            status,
            client_commands: gauges.commands.load(Relaxed),
            used_bytes: gauges.used_bytes.load(Relaxed),
            quota_bytes: Some(gauges.quota_bytes.load(Relaxed)).filter(|&bytes| bytes > 0),
        }
    }
}

pub(crate) async fn serve(listener: TcpListener, node: Node, gauges: Arc<Gauges>) {
    let (mut connections, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let (socket, _) = hedgerow_net::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        oldest_first.retain(|connection| !connection.is_finished());
        // No number of idle callers may keep a health check out.
        if oldest_first.len() == CONNECTIONS_MAX
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let (node, gauges) = (node.clone(), gauges.clone());
        let respond = move |request| respond(request, node.clone(), gauges.clone());
        let mut protocol = http1::Builder::new();
        protocol.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        protocol.max_buf_size(REQUEST_BYTES_MAX).half_close(true);
        let service = hyper::service::service_fn(respond);
        oldest_first
            .push_back(connections.spawn(protocol.serve_connection(TokioIo::new(socket), service)));
    }
}

async fn respond(
    request: Request<Incoming>,
    node: Node,
    gauges: Arc<Gauges>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (code, content_type, body) = match node.status().await {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "this port is read-only\n".to_owned())
        }
        Some(status) => page(request.uri().path(), Report::new(status, &gauges)),
        None => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "stopped\n".to_owned()),
    };
    let response = Response::builder()
        .status(code)
        .header(CONTENT_TYPE, content_type)
        .header(ALLOW, "GET, HEAD")
        .header(CACHE_CONTROL, "no-store")
        .header(CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:")
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff");
    Ok(response.body(body.into()).expect("the headers are valid"))
}

fn page(path: &str, report: Report) -> (StatusCode, &'static str, String) {
    let (content_type, body) = match path {
        "/readyz" if !report.status.ready => {
            let why = crate::commands::status::state(&report.status);
            return (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n"));
        }
        "/readyz" | "/livez" => (TEXT, "ok\n".to_owned()),
        "/status" => {
            let json = serde_json::to_string_pretty(&report).expect("a status is plain data");
            ("application/json", json + "\n")
        }
        "/metrics" => (metrics::CONTENT_TYPE, metrics::encode(report)),
        _ => match DASHBOARD.iter().find(|file| file.0 == path) {
            Some(&(_, content_type, text)) => (content_type, text.to_owned()),
            None => {
                return (
                    StatusCode::NOT_FOUND,
                    TEXT,
                    "try /, /status, /metrics, /livez or /readyz\n".into(),
                );
            }
        },
    };
    (StatusCode::OK, content_type, body)
}
