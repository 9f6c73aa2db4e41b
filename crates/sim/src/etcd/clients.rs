//! Random calls, and what became of each.

use bytes::Bytes;
use hedgerow_etcd::proto::request_op::Request;
use hedgerow_etcd::proto::{
    Compare, DeleteRequest, Done, GrantRequest, LeaseRequest, PutRequest, RangeRequest, RequestOp,
    RevisionRequest, TxnRequest, compare,
};
use hedgerow_etcd::{Error, Op, Revision, open_reply};
use hedgerow_machine::LogTime;
use prost::Message;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::order;
use crate::{RequestTicket, World};

pub(super) const TTL: i64 = 2;

/// What a client asks for.
#[derive(Clone, Debug)]
pub(super) enum Action {
    Put(PutRequest),
    /// The put, if its key has not changed since that revision.
    Swap(PutRequest, Revision),
    Delete(DeleteRequest),
    Range(RangeRequest),
    Compact(Revision),
    Grant(i64),
    Refresh(i64),
    Revoke(i64),
}

/// One call, and all that the checker needs to judge it.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) action: Action,
    /// The highest revision that any client had been told before it began.
    pub(super) floor: Revision,
    /// Log time when it began, and once it was answered.
    pub(super) times: [LogTime; 2],
    pub(super) outcome: Result<Bytes, Error>,
}

/// The etcd clients of a run, with every call that they have made.
#[derive(Default)]
pub(super) struct Clients {
    pub(super) calls: Vec<Call>,
    waiting: Vec<(RequestTicket, usize)>,
    told: Revision,
    leases: i64,
}

pub(super) fn span(rng: &mut ChaCha8Rng) -> (Bytes, Bytes) {
    let first = rng.random_range(b'a'..=b'f');
    let end = match rng.random_range(0..3) {
        0 => vec![],
        1 => vec![first + 2],
        _ => vec![0],
    };
    (vec![first].into(), end.into())
}

impl Action {
    fn request(&self) -> hedgerow_machine::Request {
        let lease = |&id: &i64| LeaseRequest { id, keys: false };
        match self {
            Self::Put(put) => order(Op::Put, put),
            Self::Swap(put, revision) => {
                let unchanged = Compare {
                    result: compare::Relation::Less.into(),
                    target: compare::Target::Mod.into(),
                    key: put.key.clone(),
                    mod_revision: revision + 1,
                    ..Default::default()
                };
                let success = vec![RequestOp { request: Some(Request::RequestPut(put.clone())) }];
                order(
                    Op::Txn,
                    &TxnRequest { compare: vec![unchanged], success, ..Default::default() },
                )
            }
            Self::Delete(delete) => order(Op::DeleteRange, delete),
            Self::Range(range) => order(Op::Range, range),
            &Self::Compact(revision) => order(Op::Compact, &RevisionRequest { revision }),
            &Self::Grant(id) => order(Op::LeaseGrant, &GrantRequest { ttl: TTL, id }),
            Self::Refresh(id) => order(Op::LeaseKeepAlive, &lease(id)),
            Self::Revoke(id) => order(Op::LeaseRevoke, &lease(id)),
        }
    }
}

impl Clients {
    fn choose(&mut self, rng: &mut ChaCha8Rng) -> Action {
        let (key, range_end) = span(rng);
        let lease = (self.leases - rng.random_range(0..3)).max(1);
        let past = (self.told - rng.random_range(0..8)).max(1);
        let put = PutRequest {
            key: key.clone(),
            // Each value names its call.
            value: self.calls.len().to_string().into(),
            lease: if rng.random_bool(0.3) { lease } else { 0 },
            ..Default::default()
        };
        match rng.random_range(0..100) {
            0..25 => Action::Put(put),
            25..40 => Action::Swap(put, past),
            40..45 => Action::Delete(DeleteRequest { key, range_end, prev_kv: false }),
            45..85 => {
                let revision = if rng.random_bool(0.3) { past } else { 0 };
                Action::Range(RangeRequest {
                    key,
                    range_end,
                    revision,
                    limit: 2,
                    ..Default::default()
                })
            }
            85..87 => Action::Compact(past),
            87..91 => {
                self.leases += 1;
                Action::Grant(self.leases)
            }
            91..99 => Action::Refresh(lease),
            _ => Action::Revoke(lease),
        }
    }

    pub(super) fn send(&mut self, world: &mut World, rng: &mut ChaCha8Rng) {
        let (action, member) = (self.choose(rng), rng.random_range(0..world.hosts()));
        if world.is_up(member) {
            self.waiting.push((world.submit(member, action.request()), self.calls.len()));
            let (floor, times) = (self.told, [world.log_time(); 2]);
            self.calls.push(Call { action, floor, times, outcome: Err(Error::TIMED_OUT) });
        }
    }

    pub(super) fn collect(&mut self, world: &mut World) {
        self.waiting.retain(|&(ticket, at)| {
            let Some(reply) = world.take_reply(ticket) else { return true };
            let call = &mut self.calls[at];
            (call.outcome, call.times[1]) =
                (reply.map_err(Error::from).and_then(open_reply), world.log_time());
            self.told = self.told.max(call.revision().unwrap_or(0));
            false
        });
    }
}

impl Call {
    pub(super) fn response<T: Message + Default>(&self) -> Option<T> {
        T::decode(self.outcome.clone().ok()?).ok()
    }

    pub(super) fn revision(&self) -> Option<Revision> {
        Some(self.response::<Done>()?.header?.revision)
    }

    pub(super) fn may_have_run(&self) -> bool {
        self.outcome.as_ref().err().is_none_or(|error| *error == Error::TIMED_OUT)
    }
}
