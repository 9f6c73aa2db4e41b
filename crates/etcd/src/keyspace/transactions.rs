//! Range, Put, DeleteRange and Txn. Each is planned against the state before it, which is where it
//! can be refused, and then run whole.

use std::collections::BTreeSet;

use hedgerow_machine::Context;
use prost::Message;

use super::auth::{Access, Rights};
use super::comparing::Comparer;
use super::deletions::DeletedKeys;
use super::history::Version;
use super::reading::Budget;
use super::validity::requests;
use super::{Keyspace, REQUESTS};
use crate::command::{Command, Op, Outcome, reply};
use crate::proto::request_op::Request;
use crate::proto::response_op::Response;
use crate::proto::{
    DeleteRequest, DeleteResponse, Header, PutRequest, PutResponse, ResponseOp, Survey, TxnResponse,
};
use crate::span::Span;
use crate::{Error, header, migration};

/// Whether each transaction on the way succeeds, in the order in which they run.
type Path = std::vec::IntoIter<bool>;

/// A reply, or the work that is left to make one.
type MachineOutcome = Result<hedgerow_machine::Response, Error>;

/// A transaction that has been surveyed must pass all that was written meanwhile, so it gets this many allowances.
const SURVEYED_ALLOWANCES: usize = 4;

/// About the memory that deleting a key takes: this much, and that many copies of the key.
const DELETION_BYTES: usize = 256;
const DELETION_COPIES: usize = 4;

/// What a request is going to do.
struct Plan<'a> {
    path: Path,
    /// Those that are no transaction, in order.
    steps: Vec<&'a Request>,
}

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

fn choose<'a>(
    request: &'a Request,
    (path, steps): (&mut Vec<bool>, &mut Vec<&'a Request>),
    comparer: &mut Comparer<'_>,
) -> Result<(), Error> {
    let Request::RequestTxn(txn) = request else {
        steps.push(request);
        return Ok(());
    };
    let mut succeeds = true;
    for compare in &txn.compare {
        succeeds = succeeds && comparer.holds(compare)?;
    }
    path.push(succeeds);
    let mut branch = requests(if succeeds { &txn.success } else { &txn.failure });
    branch.try_for_each(|request| choose(request, (path, steps), comparer))
}

/// The deletion of a range that `step` is, if it is one.
fn range_deletion(step: &Request) -> Option<&DeleteRequest> {
    match step {
        Request::RequestDeleteRange(delete)
            if !delete.span().is_single() && !delete.span().is_empty() =>
        {
            Some(delete)
        }
        _ => None,
    }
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

    /// Refuses a request for what it asks, whatever its comparisons will find.
    fn admit(&self, request: &Request, rights: &Rights<'_>) -> Result<(), Error> {
        request.check()?;
        if !rights.are_all() {
            self.permit(rights, request, &mut BTreeSet::new())?;
        }
        if self.lacks_space() && request.may_put() {
            return Err(Error::NO_SPACE);
        }
        self.check_not_being_deleted(request)
    }

    fn plan<'a>(
        &self,
        request: &'a Request,
        comparer: &mut Comparer<'_>,
    ) -> Result<Plan<'a>, Error> {
        let (mut path, mut steps) = (Vec::new(), Vec::new());
        choose(request, (&mut path, &mut steps), comparer)?;
        for step in &steps {
            if let Request::RequestPut(put) = step {
                self.history.meter.uncounted(|| self.check_put(put))?;
            }
        }
        for step in &steps {
            if let Request::RequestRange(range) = step {
                self.history.resolve(range.revision)?;
            }
        }
        Ok(Plan { path: path.into_iter(), steps })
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

    pub(super) fn read_keys(&self, request: Request, rights: &Rights<'_>) -> MachineOutcome {
        self.admit(&request, rights)?;
        self.check_not_lost(&request)?;
        self.read(REQUESTS, move |keyspace| {
            let comparer = &mut Comparer::new(&keyspace.history, Some(&Survey::default()));
            let (mut plan, budget) = (keyspace.plan(&request, comparer)?, Budget::default());
            keyspace.respond(walk(&request, &mut plan.path, &mut |step| match step {
                Request::RequestRange(it) => keyspace
                    .history
                    .range(it, &budget, Some(&keyspace.history.known_counts))
                    .map(Response::ResponseRange),
                _ => Err(Error::malformed("a query cannot write")),
            })?)
        })
    }

    pub(super) fn survey(&self, survey: Survey, rights: &Rights<'_>) -> MachineOutcome {
        let request = decode(Op::Txn, &survey.txn)?;
        self.admit(&request, rights)?;
        self.check_not_lost(&request)?;
        self.read(REQUESTS, move |keyspace| {
            let mut comparer = Comparer::new(&keyspace.history, Some(&survey));
            keyspace.plan(&request, &mut comparer)?;
            reply(&comparer.into_survey(survey.txn.clone()))
        })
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
                self.history.range(range, budget, None).map(Response::ResponseRange)
            }
            _ => Ok(Response::ResponseRange(Default::default())),
        });
        let response =
            response.map_err(|error| Error::new(error.code, format!("{error}; it has run")))?;
        if budget.is_some() { self.respond(response) } else { Ok(Vec::new()) }
    }

    pub(super) fn change_keys(
        &mut self,
        command: &Command,
        bytes: &[u8],
        context: &Context,
    ) -> MachineOutcome {
        let survey =
            if command.op == Op::SurveyedTxn { Survey::decode(bytes)? } else { Survey::default() };
        let mut request =
            decode(command.op, if command.op == Op::SurveyedTxn { &survey.txn } else { bytes })?;
        if let Request::RequestTxn(txn) = &mut request
            && !migration::reads_limit_of_operations(context.version())
        {
            txn.ops_max = 0;
        }
        let rights =
            if command.op == Op::Withdraw { Rights::All } else { self.rights(&command.caller)? };
        self.admit(&request, &rights)?;
        // A candidate must be able to leave a line that has a lost key, which counts as older than all others.
        if command.op != Op::Withdraw {
            self.check_not_lost(&request)?;
        }
        let budget = context.wants_reply().then(Budget::default);
        if !migration::has_allowance(context.version()) {
            let Plan { path, .. } = self.plan(&request, &mut Comparer::new(&self.history, None))?;
            return self
                .write_keys(&request, path, budget.as_ref())
                .map(hedgerow_machine::Response::Ready);
        }
        let plan = || self.plan(&request, &mut Comparer::new(&self.history, Some(&survey)));
        let reads = match command.op {
            // The server's own must not be refused, or a candidate would stay in the line.
            Op::Withdraw => usize::MAX,
            Op::SurveyedTxn => self.history.meter.allowance.saturating_mul(SURVEYED_ALLOWANCES),
            _ => self.history.meter.allowance,
        };
        let Plan { path, steps } =
            self.history.meter.within(reads, plan).ok_or(Error::NEEDS_SURVEY)??;
        let deletions =
            Span::merge(steps.iter().copied().filter_map(range_deletion).map(DeleteRequest::span));
        let deleted: usize = deletions.iter().map(|it| self.history.count_live(*it)).sum();
        let is_sliced = deleted > self.history.meter.deletions_max();
        if !is_sliced && (budget.is_none() || self.reads_fit_allowance(&steps)) {
            return self
                .write_keys(&request, path, budget.as_ref())
                .map(hedgerow_machine::Response::Ready);
        }

        // The reply of anything but a plain deletion takes all the work, which a worker does once more on a clone.
        let is_plain = matches!(&request, Request::RequestDeleteRange(delete) if !delete.prev_kv);
        let slow = (budget.is_some() && !is_plain).then(|| {
            let (request, path) = (request.clone(), path.clone());
            self.on_worker(REQUESTS, move |clone| {
                clone.write_keys(&request, path, Some(&Budget::default()))
            })
        });
        for &step in steps.iter().filter(|step| !is_sliced || range_deletion(step).is_none()) {
            match step {
                Request::RequestPut(put) => _ = self.put(put, None),
                Request::RequestDeleteRange(delete) => _ = self.delete(delete, None),
                _ => {}
            }
        }
        if is_sliced {
            self.begin_deletion(
                deletions
                    .iter()
                    .map(|it| DeletedKeys::Range { first: it.0.to_vec(), end: it.1.to_vec() }),
            );
        }
        let plain =
            DeleteResponse { header: self.header(), deleted: deleted as i64, prev_kvs: Vec::new() };
        slow.map_or_else(|| reply(&plain).map(hedgerow_machine::Response::Ready), Ok)
    }

    /// Whether the ranges among `steps` would, if they came first.
    fn reads_fit_allowance(&self, steps: &[&Request]) -> bool {
        let read = || {
            for step in steps {
                match step {
                    Request::RequestRange(range)
                        if !range.span().is_single() || range.revision > 0 =>
                    {
                        _ = self.history.range(range, &Budget::default(), None)
                    }
                    _ => {}
                }
            }
        };
        self.history.meter.within_allowance(read).is_some()
    }

    fn put(&mut self, put: &PutRequest, budget: Option<&Budget>) -> Result<PutResponse, Error> {
        let id = self.history.next_id();
        let old = self
            .history
            .latest(&put.key)
            .unwrap_or(Version { created: id.0, ..Version::default() });
        let shown = budget.filter(|_| put.prev_kv && old.exists());
        let prev_kv = shown.map(|budget| budget.show(old));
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
        let (mut deleted_keys, mut shown) = (Vec::new(), Ok(Vec::new()));
        for old in self.history.scan(delete.span(), self.history.revision()) {
            // Only a worker's clone is ever left half changed by this.
            budget
                .map_or(Ok(()), |it| it.gather(DELETION_COPIES * old.key.len() + DELETION_BYTES))?;
            deleted_keys.push((old.key.to_vec(), old.lease));
            if let (Ok(kvs), Some(budget), true) = (&mut shown, budget, delete.prev_kv) {
                shown = budget.show(old).map(|kv| kvs.push(kv)).and(shown);
            }
        }
        deleted_keys.iter().for_each(|(key, lease)| self.remove(key, *lease));
        let header = header(self.history.revision());
        Ok(DeleteResponse { header, deleted: deleted_keys.len() as i64, prev_kvs: shown? })
    }
}
