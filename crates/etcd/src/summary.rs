//! What operators are told of a request that a worker answers.

use hedgerow_machine::RequestSummary;
use prost::Message;

use crate::Op;
use crate::proto::request_op::Request;
use crate::proto::{DeleteRequest, RangeRequest, RequestOp, Survey, TxnRequest};

pub(crate) fn summarize(op: Op, request: &[u8]) -> RequestSummary {
    let mut keys = Vec::new();
    let name = match op {
        Op::Survey | Op::SurveyedTxn => {
            return summarize(Op::Txn, &Survey::decode(request).unwrap_or_default().txn);
        }
        Op::ReadWithoutUpkeep => "Range".into(),
        Op::Page => "Watch".into(),
        _ => format!("{op:?}"),
    };
    let request = match op {
        Op::Range => RangeRequest::decode(request).ok().map(Request::RequestRange),
        Op::DeleteRange => DeleteRequest::decode(request).ok().map(Request::RequestDeleteRange),
        Op::Txn => TxnRequest::decode(request).ok().map(Request::RequestTxn),
        Op::ReadWithoutUpkeep => RequestOp::decode(request).ok().and_then(|it| it.request),
        _ => None,
    };
    request.iter().for_each(|request| collect_keys(request, &mut keys));
    RequestSummary::new(name, &keys)
}

/// A range is shown as its two ends.
fn collect_keys(request: &Request, keys: &mut Vec<Vec<u8>>) {
    let show = |key: &[u8], end: &[u8]| match end {
        [] => key.to_vec(),
        _ => [key, b" to ", end].concat(),
    };
    match request {
        Request::RequestRange(range) => keys.push(show(&range.key, &range.range_end)),
        Request::RequestDeleteRange(range) => keys.push(show(&range.key, &range.range_end)),
        Request::RequestPut(put) => keys.push(put.key.to_vec()),
        Request::RequestTxn(txn) => {
            keys.extend(txn.compare.iter().map(|it| show(&it.key, &it.range_end)));
            txn.both_branches().for_each(|request| collect_keys(request, keys));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Compare, PutRequest};

    #[test]
    fn a_surveyed_transaction_is_shown_with_the_keys_of_its_comparisons_and_both_branches() {
        let put = |key: &'static str| {
            let put = PutRequest { key: key.into(), ..Default::default() };
            vec![RequestOp { request: Some(Request::RequestPut(put)) }]
        };
        let compare =
            vec![Compare { key: "a".into(), range_end: "b".into(), ..Default::default() }];
        let txn = TxnRequest { compare, success: put("c"), failure: put("d"), ops_max: 0 }
            .encode_to_vec()
            .into();
        let summary = summarize(Op::Survey, &Survey { txn, ..Default::default() }.encode_to_vec());
        assert_eq!(summary.command, "Txn");
        assert_eq!(summary.keys, [&b"a to b"[..], b"c", b"d"]);
    }
}
