//! The calls that read keys: from this member's own state where that is allowed, and in a stream.

use std::sync::Arc;

use bytes::Bytes;
use hedgerow::Request;
use hedgerow_etcd::proto::range_request::{SortOrder, SortTarget};
use hedgerow_etcd::proto::{
    Header, RangeRequest, RangeResponse, RangeStreamResponse, RequestOp, TxnRequest, request_op,
};
use hedgerow_etcd::{Code, Command, Error, Op};
use prost::Message;
use tokio::time::Instant;

use super::caller::Caller;
use super::responses::Replies;
use super::{Server, TERM};

/// A stream's first response has this many keys, and later ones as many as make about that size.
const FIRST_KEYS: i64 = 10;
const RESPONSE_BYTES: i64 = 1 << 20;

/// The number of keys grows by at most this factor, since the next may be larger.
const GROWTH_MAX: i64 = 4;

/// The read in a request, if it asks only to be serializable. As in etcd, a transaction does so if all its steps do.
fn serializable_read(op: Op, request: &Bytes) -> Option<request_op::Request> {
    use request_op::Request::{RequestRange, RequestTxn};

    if op == Op::Range {
        return RangeRequest::decode(request.clone())
            .ok()
            .filter(|it| it.serializable)
            .map(RequestRange);
    }
    let txn = TxnRequest::decode(request.clone()).ok()?;
    let is_serializable =
        |step: &RequestOp| matches!(&step.request, Some(RequestRange(it)) if it.serializable);
    let mut steps = txn.success.iter().chain(&txn.failure).peekable();
    // Comparisons alone ask for nothing, and are often a check that a lock is still held.
    (steps.peek().is_some() && steps.all(is_serializable)).then_some(RequestTxn(txn))
}

/// The field of a transaction that only a member may set.
#[derive(Message)]
struct TxnLimit {
    #[prost(uint32, optional, tag = "1000")]
    ops_max: Option<u32>,
}

/// Gives a transaction this member's limit of operations, whatever its client has put there. Zero is the usual one.
fn with_limit(request: Bytes, ops_max: u32) -> Result<Bytes, Error> {
    if TxnLimit::decode(&request[..])?.ops_max.unwrap_or_default() == ops_max {
        return Ok(request);
    }
    // Of two values for one field, the last counts.
    Ok([&request[..], &TxnLimit { ops_max: Some(ops_max) }.encode_to_vec()].concat().into())
}

fn check_can_stream(range: &RangeRequest) -> Result<(), Error> {
    let is_by_key =
        range.sort_order() != SortOrder::Descend && range.sort_target() == SortTarget::Key;
    let bounds = [
        range.min_mod_revision,
        range.max_mod_revision,
        range.min_create_revision,
        range.max_create_revision,
    ];
    let lacking = match () {
        () if range.key.is_empty() => return Err(Error::EMPTY_KEY),
        () if !is_by_key => "custom sort orders",
        () if bounds != [0; 4] => "revision filters",
        () => return Ok(()),
    };
    Err(Error::new(Code::UNIMPLEMENTED, format!("RangeStream does not support {lacking}")))
}

impl Server {
    /// Runs a range or a transaction.
    pub(super) async fn range_or_txn(
        self: &Arc<Self>,
        admit_by: Option<Instant>,
        op: Op,
        caller: &Caller,
        mut request: Bytes,
    ) -> Result<Bytes, Error> {
        if op == Op::Txn {
            request = with_limit(request, self.terms.txn_ops_max.unwrap_or_default())?;
        }
        match self.terms.serves_stale_reads.then(|| serializable_read(op, &request)).flatten() {
            Some(read) => Box::pin(self.read_locally(op, caller, &request, read)).await,
            None => self.command_by(admit_by, op, caller, &request).await,
        }
    }

    async fn read_locally(
        self: &Arc<Self>,
        op: Op,
        caller: &Caller,
        request: &[u8],
        read: request_op::Request,
    ) -> Result<Bytes, Error> {
        let command =
            |op| Command { cluster: self.cluster, op, caller: caller.credentials.clone() };
        let requester = caller.requester.as_ref();
        let run = |op, request: &[u8]| {
            self.run(requester, Request::LocalQuery(command(op).encode(request)), None)
        };
        let mut outcome = run(op, request).await;
        if outcome == Err(Error::TOKEN_DUE) {
            // Extending the token takes a quorum, for which the read must not wait.
            if self.standing.borrow().has_quorum {
                let (server, caller) = (self.clone(), caller.clone());
                tokio::spawn(async move { server.command(Op::Ping, &caller, &[]).await });
            }
            outcome =
                run(Op::ReadWithoutUpkeep, &RequestOp { request: Some(read) }.encode_to_vec())
                    .await;
        }
        match outcome {
            Err(error) => self.try_again(error, requester, &command(op), request).await,
            reply => reply,
        }
    }

    /// Reads pages at the revision of the first. Only the last response has the header and the count.
    pub(super) async fn stream_range(
        self: &Arc<Self>,
        caller: &Caller,
        mut range: RangeRequest,
        replies: &Replies,
    ) -> Result<(), Error> {
        check_can_stream(&range)?;
        let mut keys_left = if range.limit > 0 { range.limit } else { i64::MAX };
        range.limit = FIRST_KEYS.min(keys_left);
        let mut whole = None;
        loop {
            let encoded =
                self.range_or_txn(None, Op::Range, caller, range.encode_to_vec().into()).await?;
            let page_bytes = encoded.len() as i64;
            let RangeResponse { header, kvs, more, count } = RangeResponse::decode(encoded)?;
            let revision = header.unwrap_or_default().revision;
            let whole = whole.get_or_insert_with(|| {
                let header = Header {
                    cluster_id: self.cluster,
                    member_id: self.me,
                    revision,
                    raft_term: TERM,
                };
                RangeResponse { header: Some(header), count, ..Default::default() }
            });
            keys_left -= kvs.len() as i64;
            let next =
                kvs.last().filter(|_| more && keys_left > 0).map(|it| [&it.key[..], &[0]].concat());
            let part = match next {
                Some(_) => RangeResponse { kvs, ..Default::default() },
                None => RangeResponse { kvs, more, ..whole.clone() },
            };
            replies
                .send(RangeStreamResponse { range_response: Some(part) }.encode_to_vec())
                .await?;
            let Some(next) = next else { return Ok(()) };
            range.key = next.into();
            range.revision = if range.revision > 0 { range.revision } else { revision };
            let fitting = range.limit * RESPONSE_BYTES / page_bytes;
            range.limit = fitting.clamp(1, GROWTH_MAX * range.limit).min(keys_left);
        }
    }
}
