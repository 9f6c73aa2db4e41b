//! Bitcoin Core's JSON-RPC, in versions 1.0 and 2.0, with batches and named parameters.

mod client;
mod methods;
mod shapes;

use std::pin::Pin;

use base64::Engine;
use bitcoin::FeeRate;
use hyper::StatusCode;
use serde_json::{Value, json};

pub use self::client::Client;
pub(crate) use self::client::Receipt;
use crate::Node;

/// The largest request, which holds ten payments of the largest size.
pub const REQUEST_BYTES_MAX: usize = 8 << 20;
const BATCH_MAX: usize = 10_000;

/// The default of `maxfeerate`, as in Bitcoin Core: 0.1 bitcoins for 1,000 virtual bytes.
pub(crate) const FEE_RATE_MAX_DEFAULT: FeeRate = FeeRate::from_sat_per_vb_u32(10_000);

const INVALID_REQUEST: i32 = -32600;
const UNKNOWN_METHOD: i32 = -32601;
const UNPARSABLE: i32 = -32700;

/// An error's code and message.
struct Failure(i32, String);

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self(-32603, error.to_string())
    }
}

impl From<crate::Fault> for Failure {
    fn from(fault: crate::Fault) -> Self {
        Self(-20, fault.to_string())
    }
}

impl From<crate::Refusal> for Failure {
    fn from(refusal: crate::Refusal) -> Self {
        Self(refusal.code(), refusal.to_string())
    }
}

/// A call that has been handed to the node, so that the next of its batch need not wait for it.
type Begun<'a> = Pin<Box<dyn Future<Output = Result<Value, Failure>> + Send + 'a>>;

/// Whether an `Authorization` header has the password, under any user name.
pub fn is_authorized(header: &[u8], password: &str) -> bool {
    let encoded =
        header.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Basic "));
    let login =
        encoded.and_then(|(_, it)| base64::prelude::BASE64_STANDARD.decode(it.trim_ascii()).ok());
    let given = login.as_deref().and_then(|it| it.splitn(2, |&byte| byte == b':').nth(1));
    // These hashes compare in constant time.
    given.is_some_and(|given| blake3::hash(given) == blake3::hash(password.as_bytes()))
}

/// The status and the body of the response to a request's body.
pub async fn respond(node: &Node, body: &[u8]) -> (StatusCode, String) {
    let refuse = |code, why: &str| envelope(&Value::Null, Err(Failure(code, why.into())));
    let (status, reply) =
        match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)) {
            Ok(Value::Array(calls)) if calls.len() > BATCH_MAX => {
                refuse(INVALID_REQUEST, &format!("A batch has at most {BATCH_MAX} calls"))
            }
            Ok(Value::Array(calls)) => return respond_to_batch(node, &calls).await,
            Ok(call) => envelope(&call, methods::begin(node, &call).await.await),
            Err(_) => refuse(UNPARSABLE, "Parse error"),
        };
    (status, reply.map_or(String::new(), |reply| format!("{reply}\n")))
}

async fn respond_to_batch(node: &Node, calls: &[Value]) -> (StatusCode, String) {
    /// A small batch can ask for the same large payment again and again.
    const RESPONSE_BYTES_MAX: usize = 64 << 20;

    let (mut begun, mut replies, mut bytes) = (Vec::new(), Vec::new(), 0);
    for call in calls {
        begun.push(methods::begin(node, call).await);
    }
    for (call, begun) in calls.iter().zip(begun) {
        // A payment has been handed over already, and must not be told that it has failed.
        let outcome = match bytes < RESPONSE_BYTES_MAX || call["method"] == "sendrawtransaction" {
            true => begun.await,
            false => Err(Failure(-7, "The batch's response is over 64 MiB".into())),
        };
        replies.extend(
            envelope(call, outcome).1.map(|it| it.to_string()).inspect(|it| bytes += it.len()),
        );
    }
    (StatusCode::OK, format!("[{}]\n", replies.join(",")))
}

fn envelope(call: &Value, outcome: Result<Value, Failure>) -> (StatusCode, Option<Value>) {
    let (id, error) =
        (&call["id"], |Failure(code, message)| json!({ "code": code, "message": message }));
    let (status, reply) = match (call["jsonrpc"] == "2.0", outcome) {
        (true, _) if call.get("id").is_none() => return (StatusCode::NO_CONTENT, None),
        (true, Ok(result)) => {
            (StatusCode::OK, json!({ "jsonrpc": "2.0", "result": result, "id": id }))
        }
        (true, Err(failure)) => {
            (StatusCode::OK, json!({ "jsonrpc": "2.0", "error": error(failure), "id": id }))
        }
        (false, Ok(result)) => {
            (StatusCode::OK, json!({ "result": result, "error": null, "id": id }))
        }
        (false, Err(failure)) => {
            let status = match failure.0 {
                INVALID_REQUEST => StatusCode::BAD_REQUEST,
                UNKNOWN_METHOD => StatusCode::NOT_FOUND,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            (status, json!({ "result": null, "error": error(failure), "id": id }))
        }
    };
    (status, Some(reply))
}
