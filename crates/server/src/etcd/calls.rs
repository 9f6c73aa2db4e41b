//! From an HTTP request to the service that answers it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_etcd::proto::LeaseRequest;
use hedgerow_etcd::{Code, Error, Op};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap};
use hyper::{Request, Response};
use prost::Message;
use tokio::time::Instant;

use super::caller::Caller;
use super::figures::CountedCall;
use super::logins::token_hash;
use super::methods::{Method, Service, Streaming};
use super::requests::{Requests, Source};
use super::responses::{Body, Dialect, Encoding, Replies, refusal};
use super::{Server, grpc, reflection};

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

/// How a request that says it is gRPC is written.
fn grpc_encoding(headers: &HeaderMap) -> Result<Encoding, Error> {
    match headers.get(grpc::ENCODING) {
        Some(name) if name == grpc::GZIP => Ok(Encoding::GzippedGrpc),
        Some(name) if name != "identity" => Err(Error::new(
            Code::UNIMPLEMENTED,
            format!("grpc: Decompressor is not installed for grpc-encoding {name:?}"),
        )),
        _ => Ok(Encoding::Grpc),
    }
}

/// A call with many responses, once its first has been let in.
struct OpenStream {
    service: Streaming,
    needs_leader: bool,
    requests: Requests,
    replies: Replies,
}

/// How a call that has not failed goes on.
enum Progress {
    Answered(Response<Body>),
    Streaming(Response<Body>, Box<OpenStream>),
}

impl Server {
    pub(super) async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        caller: Caller,
    ) -> Response<Body> {
        let (head, body) = request.into_parts();
        let (path, headers, source) = (head.uri.path(), &head.headers, Source::Http(body));
        let is_grpc = headers
            .get(CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        let (method, encoding) = if is_grpc {
            let unknown = || Error::new(Code::UNIMPLEMENTED, format!("unknown method {path}"));
            match Method::of_grpc(path)
                .ok_or_else(unknown)
                .and_then(|it| Ok((it, grpc_encoding(headers)?)))
            {
                Ok((method, encoding)) => (Some(method), encoding),
                Err(error) => return refusal(&error, false),
            }
        } else {
            let is_call = self.terms.has_gateway && head.method == hyper::Method::POST;
            (Method::of_gateway(path).filter(|_| is_call), Encoding::Json)
        };
        let mut response = match method {
            Some(method) => self.call(method, encoding, headers, source, caller).await,
            None => Box::pin(self.page(&head, &caller.account())).await,
        };
        if !is_grpc {
            self.share(headers, response.headers_mut());
        }
        response
    }

    pub(super) async fn call(
        self: &Arc<Self>,
        method: &'static Method,
        encoding: Encoding,
        headers: &HeaderMap,
        source: Source,
        mut caller: Caller,
    ) -> Response<Body> {
        let counted = CountedCall::begin(self.view.clone(), method);
        let token = headers.get("token").or(headers.get(AUTHORIZATION)).filter(|it| !it.is_empty());
        caller.credentials.token_hash = token.map(|token| token_hash(token.as_bytes()));
        let dialect = Dialect { method, encoding, server: self.clone(), account: caller.account() };
        match self.begin_call(dialect, headers, source, &caller).await {
            Ok(Progress::Answered(response)) => {
                counted.end(None);
                response
            }
            Ok(Progress::Streaming(response, stream)) => {
                tokio::spawn(self.clone().stream(*stream, caller, counted));
                response
            }
            Err(error) => {
                counted.end(Some(&error));
                refusal(&error, encoding == Encoding::Json)
            }
        }
    }

    async fn begin_call(
        self: &Arc<Self>,
        dialect: Dialect,
        headers: &HeaderMap,
        source: Source,
        caller: &Caller,
    ) -> Result<Progress, Error> {
        let (method, needs_leader) = (dialect.method, wants_leader(headers));
        if !method.is_for_learners() {
            self.check_not_learner().await?;
        }
        if needs_leader && !self.standing.borrow().has_quorum {
            return Err(Error::NO_LEADER);
        }
        let mut requests = Requests::new(dialect.clone(), source);
        if let Service::Stream(service) = method.service {
            let is_json = dialect.is_json();
            let (replies, response) = dialect.stream();
            // Patroni tries another member only if the HTTP status says that this one failed.
            if is_json && service == Streaming::KeepAlive {
                let refresh = async {
                    let request = requests.next().await?.unwrap_or_default();
                    replies.send(self.command(Op::LeaseKeepAlive, caller, &request).await?).await
                };
                Box::pin(refresh).await?;
            }
            return Ok(Progress::Streaming(
                response,
                OpenStream { service, needs_leader, requests, replies }.into(),
            ));
        }
        // Under overload the queue for admission grows until its oldest callers give up. If those were
        // admitted, every answer would come too late.
        let admit_by =
            grpc::timeout(headers).and_then(|timeout| Instant::now().checked_add(timeout / 2));
        let request = requests.only().await?;
        let response = match method.service {
            Service::Command(op) => self.command_by(admit_by, op, caller, &request).await?,
            service @ (Service::Range | Service::Txn) => {
                let op = if service == Service::Range { Op::Range } else { Op::Txn };
                self.range_or_txn(admit_by, op, caller, request).await?
            }
            service => {
                let answer = Box::pin(self.answer(service, caller, request));
                let lost = async {
                    self.leader_lost(needs_leader).await;
                    // A command that is under way may yet run.
                    if service.makes_commands() { Error::TIMED_OUT } else { Error::NO_LEADER }
                };
                let outcome = Box::pin(self.attend(caller, answer, lost)).await;
                outcome.map_err(|error| as_etcd_tells(service, error))?.into()
            }
        };
        dialect.whole(response).await.map(Progress::Answered)
    }

    /// Waits until this member has no quorum, or for ever if the call needs no leader.
    async fn leader_lost(&self, needs_leader: bool) {
        if !needs_leader {
            return std::future::pending().await;
        }
        _ = self.standing.subscribe().wait_for(|standing| !standing.has_quorum).await;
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
            Service::Compact => self.compact(caller, request).await?.encode_to_vec(),
            Service::MemberList => {
                self.members(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::MemberAdd => {
                self.add_member(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::MemberRemove => {
                self.remove_member(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::MemberUpdate => {
                self.update_member(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::MemberPromote => {
                self.promote_member(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::MoveLeader => {
                self.move_leader(caller, Message::decode(request)?).await?.encode_to_vec()
            }
            Service::Defragment => self.defragment(caller).await?.encode_to_vec(),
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
            Service::Command(_) | Service::Range | Service::Txn | Service::Stream(_) => {
                unreachable!("those are not answered here")
            }
        })
    }

    async fn stream(self: Arc<Self>, stream: OpenStream, caller: Caller, counted: CountedCall) {
        let OpenStream { service, needs_leader, mut requests, replies } = stream;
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
                Streaming::Range => {
                    let range = Message::decode(requests.only().await?)?;
                    Box::pin(self.stream_range(&caller, range, &replies)).await
                }
                Streaming::Reflection => Box::pin(reflection::reflect(requests, &replies)).await,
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
        counted.end(outcome.as_ref().err());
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
