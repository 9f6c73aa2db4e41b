//! A validator's ports.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_ledger::{Node, Status, rpc};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ALLOW, AUTHORIZATION, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::server::{self, JSON, Limits, Page, Response, TEXT};
use super::{metrics, monitor};

const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const CONNECTIONS_MAX: usize = 4096;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Of all the requests that are being read or answered. Others wait their turn.
const REQUESTS_BYTES_MAX: usize = 4 * rpc::REQUEST_BYTES_MAX;

/// Of all the replies that clients have not read, beyond the start of each.
const REPLIES_BYTES_MAX: usize = 256 << 20;
const REPLY_BYTES_FREE: usize = 64 << 10;

/// Slows guessing, as in Bitcoin Core.
const WRONG_PASSWORD_PAUSE: Duration = Duration::from_millis(250);

/// What the connections of a validator's JSON-RPC port share.
struct RpcServer {
    node: Node,
    password: Option<String>,
    room: Semaphore,
    reply_room: Arc<Semaphore>,
}

/// A reply, which keeps its room until its client has read it.
struct Unsent {
    reply: String,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        self.reply.as_bytes()
    }
}

pub(crate) async fn serve_rpc(
    listener: TcpListener,
    node: Node,
    password: Option<String>,
    clients_max: usize,
) {
    let (room, reply_room) =
        (Semaphore::new(REQUESTS_BYTES_MAX), Semaphore::new(REPLIES_BYTES_MAX).into());
    let rpc_server = Arc::new(RpcServer { node, password, room, reply_room });
    let limits = Limits { connections: clients_max.min(CONNECTIONS_MAX), idle: IDLE_TIMEOUT };
    server::serve(listener, limits, move |request| rpc_server.clone().respond(request)).await;
}

impl RpcServer {
    async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let login = request.headers().get(AUTHORIZATION).map_or(&[][..], |it| it.as_bytes());
        if self.password.as_ref().is_some_and(|password| !rpc::is_authorized(login, password)) {
            tokio::time::sleep(WRONG_PASSWORD_PAUSE).await;
            let page = (StatusCode::UNAUTHORIZED, TEXT, "the password is missing or wrong\n");
            return server::response(page, (WWW_AUTHENTICATE, "Basic realm=\"jsonrpc\""));
        }
        let (code, content_type, reply) = self.call(request).await;
        let charge = reply.len().saturating_sub(REPLY_BYTES_FREE).min(REPLIES_BYTES_MAX);
        match self.reply_room.clone().try_acquire_many_owned(charge as u32) {
            Ok(_room) => {
                let body = Bytes::from_owner(Unsent { reply, _room });
                server::response((code, content_type, body), (ALLOW, "POST"))
            }
            Err(_) => {
                let why = "the calls were made, but too many large replies are unread\n";
                server::response((StatusCode::SERVICE_UNAVAILABLE, TEXT, why), (ALLOW, "POST"))
            }
        }
    }

    async fn call(&self, request: Request<Incoming>) -> Page {
        if request.method() != Method::POST {
            return (
                StatusCode::METHOD_NOT_ALLOWED,
                TEXT,
                "this port takes JSON-RPC, by POST\n".into(),
            );
        }
        let limit = rpc::REQUEST_BYTES_MAX;
        let bytes =
            request.body().size_hint().upper().map_or(limit as u64, |it| it.min(limit as u64));
        let mut room = self.room.acquire_many(bytes as u32).await.expect("it is never closed");
        match tokio::time::timeout(BODY_TIMEOUT, Limited::new(request.into_body(), limit).collect())
            .await
        {
            Ok(Ok(body)) => {
                let body = body.to_bytes();
                // A body of unknown length has taken room for the largest, and a wait may be long.
                drop(room.split(room.num_permits().saturating_sub(body.len())));
                let (code, reply) = rpc::respond(&self.node, &body).await;
                (code, JSON, reply)
            }
            Ok(Err(_)) => (
                StatusCode::PAYLOAD_TOO_LARGE,
                TEXT,
                format!("a request has at most {} MiB\n", limit >> 20),
            ),
            Err(_) => {
                (StatusCode::REQUEST_TIMEOUT, TEXT, "the request's body did not come\n".into())
            }
        }
    }
}

pub(crate) async fn monitor_validator(listener: TcpListener, node: Node) {
    let report = move || {
        let node = node.clone();
        async move { node.status().await.ok().map(Report) }
    };
    monitor::serve(listener, report).await;
}

/// What a validator's monitoring port shows.
#[derive(Debug, Serialize)]
struct Report(Status);

impl monitor::Report for Report {
    const PAGE: &str = include_str!("../dashboard/ledger.html");
    const SCRIPT: &str = include_str!("../dashboard/ledger.js");

    fn obstacle(&self) -> Option<String> {
        self.0.obstacle().map(String::from)
    }
}

impl Collector for Report {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let (status, it) = (&self.0, &self.0.standing);
        metrics::gauges(
            &mut out,
            [
                (
                    "ledger_ready",
                    "Whether this validator should get clients",
                    status.obstacle().is_none().into(),
                ),
                (
                    "ledger_stake_reached",
                    "The share of the stake that it is connected to",
                    status.stake_reached,
                ),
                ("ledger_accepted", "Payments accepted since the genesis", it.accepted as f64),
                ("ledger_pending", "Undecided payments", it.pending as f64),
                ("ledger_vertices", "Vertices in memory", it.vertices as f64),
                ("ledger_vertex_bytes", "Their size", it.vertex_bytes as f64),
                ("ledger_poll_seconds", "The usual time of a poll", metrics::seconds(it.poll_us)),
            ],
        )?;
        metrics::counters(
            &mut out,
            [
                ("ledger_rejected", "Payments that lost to a rival", it.decisions.failures),
                ("ledger_shelved", "Payments that left memory undecided", it.shelved),
                ("ledger_reissued", "Clients' payments that were issued again", it.reissued),
                ("ledger_verified", "Payments whose signatures were verified", it.verified),
                ("ledger_polls", "Polls concluded", it.polls),
                ("ledger_convincing_polls", "Polls that extended a streak", it.convincing_polls),
                (
                    "dropped_messages",
                    "Messages that were malformed, or found no room",
                    it.dropped_messages,
                ),
            ],
        )?;
        let help = "Time from holding a payment to deciding it";
        let times =
            out.encode_descriptor("ledger_decision_seconds", help, None, MetricType::Histogram)?;
        metrics::histogram(times, &it.decisions)
    }
}
