//! The read-only port: a dashboard, metrics, a status and health checks.

use std::time::Duration;

use hyper::header::ALLOW;
use hyper::{Method, StatusCode};
use prometheus_client::collector::Collector;
use serde::Serialize;
use tokio::net::TcpListener;

use super::metrics;
use super::server::{self, JSON, Limits, Page, TEXT};

const LIMITS: Limits = Limits { connections: 128, idle: Duration::from_secs(10) };

const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// How a process is doing.
pub(super) trait Report: Collector + Serialize + Sized {
    const PAGE: &str;
    const SCRIPT: &str;

    /// Why it should get no clients.
    fn obstacle(&self) -> Option<String>;

    /// The text of `/metrics`.
    fn metrics(self) -> String {
        metrics::encode(self, Vec::new())
    }
}

/// `report` gives `None` once the process has stopped.
pub(super) async fn serve<R: Report, F: Future<Output = Option<R>> + Send + 'static>(
    listener: TcpListener,
    report: impl Fn() -> F + Clone + Send + 'static,
) {
    let respond = move |request: hyper::Request<_>| {
        let report = report();
        async move {
            let page = match report.await {
                _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                    (StatusCode::METHOD_NOT_ALLOWED, TEXT, "this port is read-only\n".to_owned())
                }
                Some(report) => page(request.uri().path(), report),
                None => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "stopped\n".to_owned()),
            };
            server::response(page, (ALLOW, "GET, HEAD"))
        }
    };
    server::serve(listener, LIMITS, respond).await;
}

fn page<R: Report>(path: &str, report: R) -> Page {
    let (content_type, body) = match path {
        "/readyz" if let Some(why) = report.obstacle() => {
            return (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n"));
        }
        "/readyz" | "/livez" => (TEXT, "ok\n".into()),
        "/status" => {
            (JSON, serde_json::to_string_pretty(&report).expect("it is plain data") + "\n")
        }
        "/metrics" => (metrics::CONTENT_TYPE, report.metrics()),
        "/" => (HTML, R::PAGE.into()),
        "/dashboard.js" => (SCRIPT, R::SCRIPT.into()),
        "/common.js" => (SCRIPT, include_str!("../dashboard/common.js").into()),
        "/dashboard.css" => {
            ("text/css; charset=utf-8", include_str!("../dashboard/dashboard.css").into())
        }
        _ => {
            return (
                StatusCode::NOT_FOUND,
                TEXT,
                "try /, /status, /metrics, /livez or /readyz\n".into(),
            );
        }
    };
    (StatusCode::OK, content_type, body)
}
