//! Locks and elections. Each candidate puts a key under the name, and the oldest key holds it. The
//! keys are those that etcd's client libraries make, so the two can be mixed.

use std::sync::Arc;

use bytes::Bytes;
use hedgerow_etcd::proto::range_request::{SortOrder, SortTarget};
use hedgerow_etcd::proto::request_op::Request;
use hedgerow_etcd::proto::response_op::Response;
use hedgerow_etcd::proto::{
    CampaignResponse, Compare, DeleteRequest, Done, GrantRequest, Header, LeaderKey,
    LeaderResponse, LeaseResponse, LockRequest, LockResponse, ProclaimRequest, PutRequest,
    RangeRequest, RangeResponse, RequestOp, ResponseOp, TxnRequest, TxnResponse, UnlockRequest,
    compare,
};
use hedgerow_etcd::{Code, Error, Op, Revision, end_of_prefix};
use prost::Message;

use super::caller::Caller;
use super::responses::Replies;
use super::rights::Recheck;
use super::{RETRY_PAUSE, Server};

/// For a candidate that brings no lease.
const TTL_DEFAULT: i64 = 60;

fn failure(text: &str) -> Error {
    Error::new(Code::UNKNOWN, text)
}

/// The keys under a name, oldest or youngest first.
fn candidates(name: &[u8], command: SortOrder) -> RangeRequest {
    let prefix = [name, b"/"].concat();
    RangeRequest {
        range_end: end_of_prefix(&prefix).into(),
        key: prefix.into(),
        limit: 1,
        sort_target: SortTarget::Create.into(),
        sort_order: command.into(),
        ..Default::default()
    }
}

fn ops(requests: impl IntoIterator<Item = Request>) -> Vec<RequestOp> {
    requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect()
}

/// Does `request` if the key was made at that revision.
fn guarded(&LeaderKey { ref key, rev, .. }: &LeaderKey, request: Request) -> TxnRequest {
    let target = compare::Target::Create.into();
    let compare = Compare { target, key: key.clone(), create_revision: rev, ..Default::default() };
    TxnRequest { compare: vec![compare], success: ops([request]), ..Default::default() }
}

fn put(LeaderKey { key, lease, .. }: &LeaderKey, value: Bytes) -> Request {
    Request::RequestPut(PutRequest { key: key.clone(), value, lease: *lease, ..Default::default() })
}

fn deletion(place: &LeaderKey) -> DeleteRequest {
    DeleteRequest { key: place.key.clone(), ..Default::default() }
}

/// Takes a candidate out of the line, unless it has come to the head. This can run late, and by then
/// its client may have asked again with the same lease and been told that it holds the lock.
fn withdrawal(place: &LeaderKey) -> TxnRequest {
    let RangeRequest { key, range_end, .. } = candidates(&place.name, SortOrder::None);
    let none_is_older = Compare {
        result: compare::Relation::Greater.into(),
        target: compare::Target::Create.into(),
        key,
        range_end,
        create_revision: place.rev - 1,
        ..Default::default()
    };
    let delete = ops([Request::RequestDeleteRange(deletion(place))]);
    let txn = TxnRequest {
        compare: vec![none_is_older],
        success: Vec::new(),
        failure: delete,
        ..Default::default()
    };
    guarded(place, Request::RequestTxn(txn))
}

fn named(leader: Option<LeaderKey>) -> Result<LeaderKey, Error> {
    leader.ok_or_else(|| failure("\"leader\" field must be provided"))
}

/// Gives up its place in the line if the client stops waiting.
struct Waiting<'a> {
    server: &'a Arc<Server>,
    /// `None` once it holds the lock.
    place: Option<&'a LeaderKey>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Some(txn) = self.place.map(withdrawal) else { return };
        let server = self.server.clone();
        tokio::spawn(async move {
            let is_passing = |error: Error| error.code == Code::UNAVAILABLE;
            while server
                .revision(Op::Withdraw, &Caller::default(), &txn)
                .await
                .is_err_and(is_passing)
                && !*server.is_closing.borrow()
            {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        });
    }
}

impl Server {
    async fn join_line(&self, caller: &Caller, request: LockRequest) -> Result<LeaderKey, Error> {
        if request.lease != 0 {
            return self.put_candidate(caller, request).await;
        }
        let grant = GrantRequest { ttl: TTL_DEFAULT, id: 0 };
        let lease = self.ask::<LeaseResponse>(Op::LeaseGrant, caller, &grant).await?.id;
        let request = LockRequest { lease, ..request };
        self.put_candidate(caller, request).await.map_err(Error::after_effects)
    }

    async fn put_candidate(
        &self,
        caller: &Caller,
        LockRequest { name, lease, value }: LockRequest,
    ) -> Result<LeaderKey, Error> {
        let key = Bytes::from([&name[..], format!("/{lease:x}").as_bytes()].concat());
        let place = LeaderKey { name, key: key.clone(), rev: 0, lease };
        let get = Request::RequestRange(RangeRequest { key, ..Default::default() });
        let txn = TxnRequest { failure: ops([get]), ..guarded(&place, put(&place, value.clone())) };
        let TxnResponse { header, responses, .. } = self.ask(Op::Txn, caller, &txn).await?;
        let Some(ResponseOp { response: Some(Response::ResponseRange(found)) }) = responses.first()
        else {
            return Ok(LeaderKey { rev: header.unwrap_or_default().revision, ..place });
        };
        let place = LeaderKey { rev: found.kvs[0].create_revision, ..place };
        if found.kvs[0].value != value {
            self.revision(Op::Txn, caller, &guarded(&place, put(&place, value))).await?;
        }
        Ok(place)
    }

    /// Waits until no candidate is ahead, for as long as the caller may write its own key.
    async fn wait_for_turn(
        self: &Arc<Self>,
        caller: &Caller,
        place: &LeaderKey,
        mut recheck: Recheck,
    ) -> Result<Option<Header>, Error> {
        let ahead = RangeRequest {
            max_create_revision: place.rev - 1,
            ..candidates(&place.name, SortOrder::Descend)
        };
        let (look, own_key) = (guarded(place, Request::RequestRange(ahead)), deletion(place));
        loop {
            let TxnResponse { header, mut responses, .. } =
                self.ask(Op::Txn, caller, &look).await?;
            let may_write = async { self.revision(Op::MayWrite, caller, &own_key).await.map(drop) };
            recheck.run(may_write).await?;
            let Some(Response::ResponseRange(mut ahead)) =
                responses.pop().and_then(|it| it.response)
            else {
                return Err(failure("mutex: session is expired"));
            };
            let Some(ahead) = ahead.kvs.pop() else { return Ok(header) };
            let revision = header.unwrap_or_default().revision;
            tokio::select! {
                change = self.next_change(caller, (ahead.key, Bytes::new()), revision) => { change?; }
                () = recheck.due() => {}
            }
        }
    }

    async fn acquire(
        self: &Arc<Self>,
        caller: &Caller,
        request: LockRequest,
    ) -> Result<(Option<Header>, LeaderKey), Error> {
        let recheck = self.recheck();
        let place = self.join_line(caller, request).await?;
        let mut waiting = Waiting { server: self, place: Some(&place) };
        let turn = self.wait_for_turn(caller, &place, recheck).await;
        let header = turn.map_err(Error::after_effects)?;
        waiting.place = None;
        Ok((header, place.clone()))
    }

    pub(super) async fn lock(
        self: &Arc<Self>,
        caller: &Caller,
        request: LockRequest,
    ) -> Result<LockResponse, Error> {
        self.acquire(caller, request)
            .await
            .map(|(header, place)| LockResponse { header, key: place.key })
    }

    pub(super) async fn unlock(
        &self,
        caller: &Caller,
        UnlockRequest { key }: UnlockRequest,
    ) -> Result<Done, Error> {
        self.ask(Op::DeleteRange, caller, &DeleteRequest { key, ..Default::default() }).await
    }

    pub(super) async fn campaign(
        self: &Arc<Self>,
        caller: &Caller,
        request: LockRequest,
    ) -> Result<CampaignResponse, Error> {
        self.acquire(caller, request)
            .await
            .map(|(header, place)| CampaignResponse { header, leader: Some(place) })
    }

    pub(super) async fn proclaim(
        &self,
        caller: &Caller,
        ProclaimRequest { leader, value }: ProclaimRequest,
    ) -> Result<Done, Error> {
        let place = named(leader)?;
        let TxnResponse { header, succeeded, .. } =
            self.ask(Op::Txn, caller, &guarded(&place, put(&place, value))).await?;
        if succeeded { Ok(Done { header }) } else { Err(failure("election: not leader")) }
    }

    pub(super) async fn resign(
        &self,
        caller: &Caller,
        request: ProclaimRequest,
    ) -> Result<Done, Error> {
        let place = named(request.leader)?;
        let delete = Request::RequestDeleteRange(deletion(&place));
        self.ask(Op::Txn, caller, &guarded(&place, delete)).await
    }

    async fn leader_at(
        &self,
        caller: &Caller,
        name: &[u8],
        revision: Revision,
    ) -> Result<LeaderResponse, Error> {
        let oldest = RangeRequest { revision, ..candidates(name, SortOrder::Ascend) };
        let RangeResponse { header, mut kvs, .. } = self.ask(Op::Range, caller, &oldest).await?;
        let header = if revision > 0 { hedgerow_etcd::header(revision) } else { header };
        Ok(LeaderResponse { header, kv: kvs.pop() })
    }

    pub(super) async fn leader(
        &self,
        caller: &Caller,
        request: LockRequest,
    ) -> Result<LeaderResponse, Error> {
        let response = self.leader_at(caller, &request.name, 0).await?;
        if response.kv.is_some() { Ok(response) } else { Err(failure("election: no leader")) }
    }

    pub(super) async fn observe(
        self: &Arc<Self>,
        caller: &Caller,
        request: LockRequest,
        replies: &Replies,
    ) -> Result<(), Error> {
        let RangeRequest { key, range_end, .. } = candidates(&request.name, SortOrder::None);
        let (mut revision, mut known) = (0, None);
        loop {
            let response =
                match self.leader_at(caller, &request.name, std::mem::take(&mut revision)).await {
                    Err(error) if error == Error::COMPACTED => continue,
                    response => response?,
                };
            if response.kv.is_some() && response.kv != known {
                replies.send(response.encode_to_vec()).await?;
            }
            let at = response.header.unwrap_or_default().revision;
            known = response.kv;
            revision = self.next_change(caller, (key.clone(), range_end.clone()), at).await?;
        }
    }
}
