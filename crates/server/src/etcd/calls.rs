//! From an HTTP request to the service that answers it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_etcd::proto::LeaseRequest;
use hedgerow_etcd::{Code, Error, Op};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap};
use hyper::{Request, Response, StatusCode};
use prost::Message;
use tokio::time::Instant;

use super::caller::Caller;
use super::cluster::VERSION;
use super::logins::token_hash;
use super::methods::{Method, Service, Streaming};
use super::requests::Requests;
use super::responses::{Body, Dialect, Replies, json, refusal};
use super::{Server, grpc};

/// A client that does not read gets this long for the end of its call.
const END_TIMEOUT: Duration = Duration::from_secs(60);

/// Refreshes of one stream that are ordered together.
const REFRESHES_MAX: usize = 256;

fn wants_leader(headers: &HeaderMap) -> bool {
    ["hasleader", "grpc-metadata-hasleader"]
        .iter()
        .any(|name| headers.get(*name).is_some_and(|it| it == "true"))
}

/// etcd's locks and elections lose the code of an error within them. A client can still be told to
/// try another member.
fn as_etcd_tells(service: Service, error: Error) -> Error {
    use Service::*;
    match service {
        Lock | Unlock | Campaign | Proclaim | Leader | Resign
            if error.code != Code::UNAVAILABLE =>
        {
            Error { code: Code::UNKNOWN, ..error }
        }
        _ => error,
    }
}

impl Server {
    pub(super) async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        mut caller: Caller,
    ) -> Response<Body> {
        let (head, body) = request.into_parts();
        let (path, headers) = (head.uri.path(), &head.headers);
        let is_json = !headers
            .get(CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        let method = match is_json {
            true => Method::of_gateway(path).filter(|_| head.method == hyper::Method::POST),
            false => Method::of_grpc(path),
        };
        let Some(method) = method else {
            return match is_json {
                true => json(self.page(path).await),
                false => refusal(
                    &Error::new(Code::UNIMPLEMENTED, format!("unknown method {path}")),
                    false,
                ),
            };
        };
        let needs_leader = wants_leader(headers);
        if needs_leader && !*self.has_quorum.borrow() {
            return refusal(&Error::NO_LEADER, is_json);
        }
        let token = headers.get("token").or(headers.get(AUTHORIZATION)).filter(|it| !it.is_empty());
        caller.credentials.token_hash = token.map(|token| token_hash(token.as_bytes()));

        let (signature, account) = (self.signature.clone(), caller.account());
        let dialect = Dialect { method, is_json, signature, account };
        let mut requests = Requests::new(dialect.clone(), body);
        if let Service::Stream(service) = method.service {
            let (replies, response) = dialect.stream();
            // Patroni tries another member only if the HTTP status says that this one failed.
            if is_json && service == Streaming::KeepAlive {
                let refresh = async {
                    let request = requests.next().await?.unwrap_or_default();
                    replies.send(self.command(Op::LeaseKeepAlive, &caller, &request).await?).await
                };
                if let Err(error) = Box::pin(refresh).await {
                    return refusal(&error, is_json);
                }
            }
            tokio::spawn(self.stream((service, needs_leader), caller, requests, replies));
            return response;
        }
        // Under overload the queue for admission grows until its oldest callers give up. If those were
        // admitted, every answer would come too late.
        let admit_by =
            grpc::timeout(headers).and_then(|timeout| Instant::now().checked_add(timeout / 2));
        let outcome = match (requests.only().await, method.service) {
            (Err(error), _) => Err(error),
            (Ok(request), Service::Command(op)) => {
                self.command_by(admit_by, op, &caller, &request).await
            }
            (Ok(request), service) => {
                let answer = Box::pin(self.answer(service, &caller, request));
                let lost = async {
                    self.leader_lost(needs_leader).await;
                    // A command that is under way may yet run.
                    if service.makes_commands() { Error::TIMED_OUT } else { Error::NO_LEADER }
                };
                Box::pin(self.attend(&caller, answer, lost))
                    .await
                    .map(Bytes::from)
                    .map_err(|error| as_etcd_tells(service, error))
            }
        };
        let response = async { dialect.whole(outcome?).await };
        response.await.unwrap_or_else(|error| refusal(&error, is_json))
    }

    async fn page(&self, path: &str) -> (StatusCode, Bytes) {
        let (status, json) = match path {
            "/version" => (
                StatusCode::OK,
                format!(r#"{{"etcdserver":"{VERSION}","etcdcluster":"{VERSION}"}}"#),
            ),
            "/livez" => (StatusCode::OK, r#"{"health":"true"}"#.into()),
            "/health" | "/readyz" if self.is_healthy().await => {
                (StatusCode::OK, r#"{"health":"true"}"#.into())
            }
            "/health" | "/readyz" => (
                StatusCode::SERVICE_UNAVAILABLE,
                r#"{"health":"false","reason":"RAFT NO LEADER"}"#.into(),
            ),
            "/metrics" => {
                (StatusCode::NOT_FOUND, r#"{"error":"metrics are on the port of --http"}"#.into())
            }
            _ => (
                StatusCode::NOT_FOUND,
                r#"{"error":"Not Found","message":"Not Found","code":5}"#.into(),
            ),
        };
        (status, json.into())
    }

    /// Waits until this member has no quorum, or for ever if the call needs no leader.
    async fn leader_lost(&self, needs_leader: bool) {
        if !needs_leader {
            return std::future::pending().await;
        }
        _ = self.has_quorum.subscribe().wait_for(|has_quorum| !has_quorum).await;
    }

    /// Runs a call that may take long, until it is done or `interrupted`, or the server closes.
    async fn attend<T>(
        &self,
        caller: &Caller,
        work: impl Future<Output = Result<T, Error>>,
        interrupted: impl Future<Output = Error>,
    ) -> Result<T, Error> {
        tokio::select! {
            outcome = work => outcome,
            error = interrupted => Err(error),
            () = self.closing() => Err(Error::STOPPED),
            never = self.keep_token(caller) => match never {},
        }
    }

    async fn answer(
        self: &Arc<Self>,
        service: Service,
        caller: &Caller,
        request: Bytes,
    ) -> Result<Vec<u8>, Error> {
        Ok(match service {
            Service::AddUser => {
                self.add_user(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::ChangePassword => {
                let new = Message::decode(request)?;
                self.set_password(Op::UserChangePassword, caller, new).await?.encode_to_vec()
            }
            Service::Authenticate => {
                self.authenticate(Message::decode(request)?).await?.encode_to_vec()
            }
            Service::Lock => self.lock(caller, Message::decode(request)?).await?.encode_to_vec(),
            Service::Unlock => {
                self.unlock(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::Campaign => {
                self.campaign(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::Proclaim => {
                self.proclaim(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::Leader => {
                self.leader(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::Resign => {
                self.resign(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::MemberList => self.members(caller).await?.encode_to_vec(),
            Service::Status => self.status(caller).await?.encode_to_vec(),
            Service::Alarm => self.alarms(caller, Message::decode(request)?).await?.encode_to_vec(),
            Service::Hash => self.hash(caller, Message::decode(request)?).await?.encode_to_vec(),
            Service::Health => self.health().await.encode_to_vec(),
            Service::Instead(advice) => {
                // The advice is of use without a quorum too.
                return Err(match self.revision(Op::MayAdminister, caller, &()).await {
                    Err(denial) if denial.code != Code::UNAVAILABLE => denial,
                    _ => Error::new(Code::UNIMPLEMENTED, advice),
                });
            }
            Service::Command(_) | Service::Stream(_) => unreachable!("those are not answered here"),
        })
    }

    async fn stream(
        self: Arc<Self>,
        (service, needs_leader): (Streaming, bool),
        caller: Caller,
        mut requests: Requests,
        replies: Replies,
    ) {
        let work = async {
            match service {
                Streaming::Watch => self.watch(&caller, requests, &replies).await,
                Streaming::KeepAlive => {
                    self.keep_alive(&caller, needs_leader, requests, &replies).await
                }
                Streaming::Observe => {
                    Box::pin(self.observe(
                        &caller,
                        Message::decode(requests.only().await?)?,
                        &replies,
                    ))
                    .await
                }
                Streaming::Snapshot => {
                    requests.only().await?;
                    Box::pin(self.snapshot(&caller, &replies)).await
                }
                Streaming::Health => {
                    requests.only().await?;
                    self.watch_health(&replies).await
                }
            }
        };
        let lost = async {
            // A stream of refreshes ends by itself, since it knows whether one is under way.
            self.leader_lost(needs_leader && service != Streaming::KeepAlive).await;
            Error::NO_LEADER
        };
        let outcome = tokio::select! {
            outcome = self.attend(&caller, work, lost) => outcome,
            () = replies.abandoned() => return,
        };
        _ = tokio::time::timeout(END_TIMEOUT, replies.end(outcome.err())).await;
    }

    /// One client may refresh thousands of leases, so they do not wait for each other.
    async fn keep_alive(
        self: &Arc<Self>,
        caller: &Caller,
        needs_leader: bool,
        mut requests: Requests,
        replies: &Replies,
    ) -> Result<(), Error> {
        let (mut refreshes, mut is_open) = (tokio::task::JoinSet::new(), true);
        let mut lost = std::pin::pin!(self.leader_lost(needs_leader));
        let error = loop {
            if !is_open && refreshes.is_empty() {
                return Ok(());
            }
            tokio::select! {
                request = requests.next(), if is_open && refreshes.len() < REFRESHES_MAX => {
                    let (server, caller, Some(request)) = (self.clone(), caller.clone(), request?) else {
                        is_open = false;
                        continue;
                    };
                    // It may be padded, and only the latest request counts against the connection.
                    let request = LeaseRequest::decode(request)?.encode_to_vec();
                    refreshes.spawn(async move { server.command(Op::LeaseKeepAlive, &caller, &request).await });
                }
                Some(outcome) = refreshes.join_next() => match outcome.map_err(|_| Error::STOPPED)? {
                    Ok(response) => replies.send(response).await?,
                    Err(error) => break error,
                },
                () = &mut lost => break Error::NO_LEADER,
            }
        };
        Err(if refreshes.is_empty() { error } else { error.after_effects() })
    }
}
