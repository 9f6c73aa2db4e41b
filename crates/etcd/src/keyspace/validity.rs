//! What is wrong with a request whatever the keyspace holds.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::Error;
use crate::proto::range_request::{SortOrder, SortTarget};
use crate::proto::request_op::Request;
use crate::proto::{DeleteRequest, RequestOp, TxnRequest};
use crate::span::Span;

/// In one list, together with the longest of each transaction around it. It is etcd's default.
const OPS_MAX: usize = 128;

/// At all depths together.
const ALL_OPS_MAX: usize = 16_384;

/// Between the puts of one branch and the deletes of the other.
const OVERLAPS_MAX: usize = 1 << 20;

pub(super) fn requests(ops: &[RequestOp]) -> impl Iterator<Item = &Request> {
    ops.iter().filter_map(|op| op.request.as_ref())
}

impl DeleteRequest {
    pub(super) fn span(&self) -> Span<'_> {
        Span(&self.key, &self.range_end)
    }
}

impl TxnRequest {
    pub(crate) fn both_branches(&self) -> impl Iterator<Item = &Request> {
        requests(&self.success).chain(requests(&self.failure))
    }

    pub(crate) fn writes(&self) -> bool {
        self.both_branches().any(|request| match request {
            Request::RequestRange(_) => false,
            Request::RequestTxn(txn) => txn.writes(),
            _ => true,
        })
    }

    /// Returns how many operations it has.
    fn check_parts(&self, ops_max: usize) -> Result<usize, Error> {
        let longest = self.compare.len().max(self.success.len()).max(self.failure.len());
        let ops_max = ops_max.checked_sub(longest).ok_or(Error::TOO_MANY_OPS)?;
        self.compare.iter().try_for_each(|compare| check_key(&compare.key))?;
        let mut count = 0;
        for op in self.success.iter().chain(&self.failure) {
            count += 1 + match op.request.as_ref().ok_or(Error::NO_KEY)? {
                Request::RequestTxn(txn) => txn.check_parts(ops_max)?,
                other => other.check().map(|()| 0)?,
            };
        }
        if count > ALL_OPS_MAX { Err(Error::TOO_MANY_OPS) } else { Ok(count) }
    }

    /// What either branch may put and delete. No key may change twice in one revision.
    fn footprint(&self, steps: &mut usize) -> Result<(Vec<&[u8]>, Vec<Span<'_>>), Error> {
        let mut whole = (Vec::new(), Vec::new());
        for branch in [&self.success, &self.failure] {
            let (mut puts, mut deletes) = (BTreeMap::<&[u8], _>::new(), Vec::new());
            for (at, request) in requests(branch).enumerate() {
                let (keys, spans) = match request {
                    Request::RequestRange(_) => continue,
                    Request::RequestPut(put) => (vec![&put.key[..]], vec![]),
                    Request::RequestDeleteRange(delete) => (vec![], vec![delete.span()]),
                    Request::RequestTxn(txn) => txn.footprint(steps)?,
                };
                if keys.into_iter().any(|key| *puts.entry(key).or_insert(at) != at) {
                    return Err(Error::DUPLICATE_KEY);
                }
                deletes.extend(spans.into_iter().filter(|it| !it.is_empty()).map(|it| (it, at)));
            }
            for &(span, at) in &deletes {
                for (_, &other) in puts.range::<[u8], _>((Bound::Included(span.0), span.end())) {
                    *steps += 1;
                    if other != at {
                        return Err(Error::DUPLICATE_KEY);
                    } else if *steps > OVERLAPS_MAX {
                        return Err(Error::TOO_MANY_OPS);
                    }
                }
            }
            whole.0.extend(puts.into_keys());
            whole.1.extend(deletes.into_iter().map(|(span, _)| span));
        }
        Ok(whole)
    }
}

fn check_key(key: &[u8]) -> Result<(), Error> {
    if key.is_empty() { Err(Error::EMPTY_KEY) } else { Ok(()) }
}

impl Request {
    pub(super) fn check(&self) -> Result<(), Error> {
        match self {
            Self::RequestRange(range) => {
                check_key(&range.key)?;
                SortOrder::try_from(range.sort_order).map_err(|_| Error::BAD_SORT)?;
                SortTarget::try_from(range.sort_target).map(drop).map_err(|_| Error::BAD_SORT)
            }
            Self::RequestPut(put) => match check_key(&put.key)? {
                () if put.ignore_value && !put.value.is_empty() => Err(Error::VALUE_PROVIDED),
                () if put.ignore_lease && put.lease != 0 => Err(Error::LEASE_PROVIDED),
                () => Ok(()),
            },
            Self::RequestDeleteRange(delete) => check_key(&delete.key),
            Self::RequestTxn(txn) => {
                let ops_max = if txn.ops_max == 0 { OPS_MAX } else { txn.ops_max as usize };
                txn.check_parts(ops_max.min(ALL_OPS_MAX))
                    .and_then(|_| txn.footprint(&mut 0).map(drop))
            }
        }
    }

    pub(super) fn may_put(&self) -> bool {
        match self {
            Self::RequestTxn(txn) => txn.both_branches().any(Self::may_put),
            other => matches!(other, Self::RequestPut(_)),
        }
    }
}
