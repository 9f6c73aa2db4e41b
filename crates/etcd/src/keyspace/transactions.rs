//! Range, Put, DeleteRange and Txn. Each is planned against the state before it, which is where it
//! can be refused, and then run whole.

use std::collections::BTreeSet;

use prost::Message;

use super::Keyspace;
use super::auth::{Access, Rights};
use super::history::Version;
use super::reading::Budget;
use super::validity::requests;
use crate::command::{Op, Outcome, reply};
use crate::proto::request_op::Request;
use crate::proto::response_op::Response;
use crate::proto::{
    DeleteRequest, DeleteResponse, Header, PutRequest, PutResponse, ResponseOp, TxnResponse,
};
use crate::span::Span;
use crate::{Caller, Error, header};

/// Whether each transaction on the way succeeds, in the order in which they run.
type Path = std::vec::IntoIter<bool>;

/// Runs one request that is no transaction.
type Step<'a> = &'a mut dyn FnMut(&Request) -> Result<Response, Error>;

pub(super) fn decode(op: Op, bytes: &[u8]) -> Result<Request, Error> {
    Ok(match op {
        Op::Range => Request::RequestRange(Message::decode(bytes)?),
        Op::Put => Request::RequestPut(Message::decode(bytes)?),
        Op::DeleteRange => Request::RequestDeleteRange(Message::decode(bytes)?),
        _ => Request::RequestTxn(Message::decode(bytes)?),
    })
}

/// A step fails only if its response is too large, and the others still run.
fn walk(request: &Request, path: &mut Path, step: Step<'_>) -> Result<Response, Error> {
    let Request::RequestTxn(txn) = request else { return step(request) };
    let succeeded = path.next().expect("every transaction on the way was planned");
    let branch = requests(if succeeded { &txn.success } else { &txn.failure });
    let responses = Vec::from_iter(branch.map(|request| walk(request, path, step)));
    let responses = responses.into_iter().map(|it| Ok(ResponseOp { response: Some(it?) }));
    let responses = responses.collect::<Result<_, Error>>()?;
    Ok(Response::ResponseTxn(TxnResponse { header: Some(Header::default()), succeeded, responses }))
}

impl Keyspace {
    fn permit(
        &self,
        rights: &Rights<'_>,
        request: &Request,
        leases: &mut BTreeSet<i64>,
    ) -> Result<(), Error> {
        let (span, shows) = match request {
            Request::RequestRange(range) => return rights.check(Access::Read, range.span()),
            Request::RequestTxn(txn) => {
                txn.compare.iter().try_for_each(|it| rights.check(Access::Read, it.span()))?;
                return txn
                    .both_branches()
                    .try_for_each(|request| self.permit(rights, request, leases));
            }
            Request::RequestPut(put) => {
                if leases.insert(put.lease) {
                    self.permit_lease(rights, Access::Write, put.lease)?;
                }
                (Span(&put.key, &[]), put.prev_kv)
            }
            Request::RequestDeleteRange(delete) => (delete.span(), delete.prev_kv),
        };
        rights.check(Access::Write, span)?;
        if shows { rights.check(Access::Read, span) } else { Ok(()) }
    }

    fn plan(&self, request: &Request, rights: &Rights<'_>) -> Result<Path, Error> {
        request.check()?;
        if !rights.are_all() {
            self.permit(rights, request, &mut BTreeSet::new())?;
        }
        if self.is_over_quota() && request.may_put() {
            return Err(Error::NO_SPACE);
        }
        let (mut path, mut steps) = (Vec::new(), Vec::new());
        self.choose(request, (&mut path, &mut steps), &Budget::default())?;
        for step in &steps {
            if let Request::RequestPut(put) = step {
                self.check_put(put)?;
            }
        }
        for step in &steps {
            if let Request::RequestRange(range) = step {
                self.history.resolve(range.revision)?;
            }
        }
        Ok(path.into_iter())
    }

    fn choose<'a>(
        &self,
        request: &'a Request,
        (path, steps): (&mut Vec<bool>, &mut Vec<&'a Request>),
        budget: &Budget,
    ) -> Result<(), Error> {
        let Request::RequestTxn(txn) = request else {
            steps.push(request);
            return Ok(());
        };
        let mut succeeds = true;
        for compare in &txn.compare {
            succeeds = succeeds && self.history.holds(compare, budget)?;
        }
        path.push(succeeds);
        let mut branch = requests(if succeeds { &txn.success } else { &txn.failure });
        branch.try_for_each(|request| self.choose(request, (path, steps), budget))
    }

    fn check_put(&self, put: &PutRequest) -> Result<(), Error> {
        if (put.ignore_value || put.ignore_lease) && self.history.latest(&put.key).is_none() {
            return Err(Error::NO_KEY);
        }
        if put.lease != 0 && self.leases.get(put.lease).is_none() {
            Err(Error::NO_LEASE)
        } else {
            Ok(())
        }
    }

    fn respond(&self, response: Response) -> Outcome {
        match response {
            Response::ResponseRange(it) => reply(&it),
            Response::ResponsePut(it) => reply(&it),
            Response::ResponseDeleteRange(it) => reply(&it),
            Response::ResponseTxn(it) => reply(&TxnResponse { header: self.header(), ..it }),
        }
    }

    pub(super) fn read_keys(&self, request: &Request, rights: &Rights<'_>) -> Outcome {
        let (path, budget) = (&mut self.plan(request, rights)?, Budget::default());
        self.respond(walk(request, path, &mut |step| match step {
            Request::RequestRange(it) => {
                self.history.range(it, &budget).map(Response::ResponseRange)
            }
            _ => Err(Error::malformed("a query cannot write")),
        })?)
    }

    /// Without a budget, nobody waits for the response.
    fn write_keys(
        &mut self,
        request: &Request,
        mut path: Path,
        budget: Option<&Budget>,
    ) -> Outcome {
        let response = walk(request, &mut path, &mut |step| match (step, budget) {
            (Request::RequestPut(put), _) => self.put(put, budget).map(Response::ResponsePut),
            (Request::RequestDeleteRange(delete), _) => {
                self.delete(delete, budget).map(Response::ResponseDeleteRange)
            }
            (Request::RequestRange(range), Some(budget)) => {
                self.history.range(range, budget).map(Response::ResponseRange)
            }
            _ => Ok(Response::ResponseRange(Default::default())),
        });
        let response =
            response.map_err(|error| Error::new(error.code, format!("{error}; it has run")))?;
        if budget.is_some() { self.respond(response) } else { Ok(Vec::new()) }
    }

    pub(super) fn change_keys(
        &mut self,
        (op, bytes): (Op, &[u8]),
        caller: &Caller,
        wants_reply: bool,
    ) -> Outcome {
        let request = decode(op, bytes)?;
        let rights = if op == Op::Withdraw { Rights::All } else { self.rights(caller)? };
        let path = self.plan(&request, &rights)?;
        self.write_keys(&request, path, wants_reply.then(Budget::default).as_ref())
    }

    fn put(&mut self, put: &PutRequest, budget: Option<&Budget>) -> Result<PutResponse, Error> {
        let id = self.history.next_id();
        let old = self
            .history
            .latest(&put.key)
            .unwrap_or(Version { created: id.0, ..Version::default() });
        let shown = budget.filter(|_| put.prev_kv && old.exists());
        let prev_kv = shown.map(|budget| budget.spend(old.bytes()).map(|()| old.show()));
        let kept = put.ignore_value.then(|| old.value.to_vec());
        let new = Version {
            key: &put.key,
            value: kept.as_deref().unwrap_or(&put.value),
            number: old.number.saturating_add(1),
            created: old.created,
            modified: id.0,
            lease: if put.ignore_lease { old.lease } else { put.lease },
            previous: None,
        };
        self.leases.move_key(&put.key, old.lease, new.lease);
        self.history.write(id, new, old.exists());
        Ok(PutResponse { header: self.header(), prev_kv: prev_kv.transpose()? })
    }

    fn delete(
        &mut self,
        delete: &DeleteRequest,
        budget: Option<&Budget>,
    ) -> Result<DeleteResponse, Error> {
        let (mut doomed, mut shown) = (Vec::new(), Ok(Vec::new()));
        for old in self.history.scan(delete.span(), self.history.revision()) {
            doomed.push((old.key.to_vec(), old.lease));
            if let (Ok(kvs), Some(budget), true) = (&mut shown, budget, delete.prev_kv) {
                kvs.push(old.show());
                shown = budget.spend(old.bytes()).and(shown);
            }
        }
        doomed.iter().for_each(|(key, lease)| self.remove(key, *lease));
        let header = header(self.history.revision());
        Ok(DeleteResponse { header, deleted: doomed.len() as i64, prev_kvs: shown? })
    }

    /// The key must exist, with that lease.
    pub(super) fn remove(&mut self, key: &[u8], lease: i64) {
        let id = self.history.next_id();
        self.leases.move_key(key, lease, 0);
        self.history.write(id, Version { key, modified: id.0, ..Version::default() }, true);
    }
}
