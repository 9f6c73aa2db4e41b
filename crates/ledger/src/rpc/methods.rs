//! The calls. They show only what is on disk, and all but `gettxspendingprevout` only what is
//! accepted.

use std::collections::BTreeSet;
use std::time::Duration;

use bitcoin::consensus::{deserialize, serialize};
use bitcoin::{Amount, FeeRate, OutPoint, ScriptBuf, Txid};
use serde_json::{Value, json};

use super::{
    BATCH_MAX, Begun, FEE_RATE_MAX_DEFAULT, Failure, INVALID_REQUEST, UNKNOWN_METHOD, shapes,
};
use crate::records::Claim;
use crate::{Genesis, Node, Payment, Refusal};

const MISUSE: i32 = -1;
const WRONG_TYPE: i32 = -3;
const NOT_FOUND: i32 = -5;
const BAD_PARAMETER: i32 = -8;

const WAIT_DEFAULT: Duration = Duration::from_secs(30);
const WAIT_MAX: Duration = Duration::from_secs(3600);

/// Each call, its parameters, and how many of those it needs.
const METHODS: [(&str, &[&str], usize); 7] = [
    ("sendrawtransaction", &["hexstring", "maxfeerate", "maxburnamount"], 1),
    ("getrawtransaction", &["txid", "verbose", "blockhash"], 1),
    ("gettxout", &["txid", "n", "include_mempool"], 2),
    ("gettxspendingprevout", &["outputs"], 1),
    ("scantxoutset", &["action", "scanobjects"], 1),
    ("waitfortransaction", &["txid", "timeout"], 1),
    ("getledgerinfo", &[], 0),
];

/// By position, with null for those that were left out.
type Parameters<'a> = [&'a Value; 3];

pub(super) async fn begin<'a>(node: &'a Node, call: &'a Value) -> Begun<'a> {
    let begun = async {
        let (method, parameters) = read(call)?;
        // A newcomer's coins are those of long ago.
        if method != "getledgerinfo" && !node.accounts().summary()?.is_bootstrapped {
            return Err(Refusal::Bootstrapping.into());
        }
        Ok::<Begun, Failure>(match method {
            "sendrawtransaction" => send(node, parameters).await?,
            "waitfortransaction" => wait(node, parameters).await?,
            "getrawtransaction" => Box::pin(async move { transaction(node, parameters) }),
            "gettxout" => Box::pin(async move { coin(node, parameters) }),
            "gettxspendingprevout" => Box::pin(async move { spends(node, parameters) }),
            "scantxoutset" => Box::pin(scan(node, parameters)),
            _ => Box::pin(async { Ok(json!(node.status().await?)) }),
        })
    };
    begun.await.unwrap_or_else(|failure| Box::pin(async { Err(failure) }))
}

fn read(call: &Value) -> Result<(&str, Parameters<'_>), Failure> {
    let invalid = |why: &str| Failure(INVALID_REQUEST, why.into());
    let method = call["method"].as_str().ok_or_else(|| invalid("Method must be a string"))?;
    let known = METHODS.iter().find(|(name, ..)| *name == method);
    let &(_, names, required) = known.ok_or(Failure(UNKNOWN_METHOD, "Method not found".into()))?;
    let usage = || Failure(MISUSE, format!("Usage: {method} {}", names.join(" ")));
    let mut parameters = [&Value::Null; 3];
    match &call["params"] {
        Value::Null => {}
        Value::Array(given) if given.len() > names.len() => return Err(usage()),
        Value::Array(given) => parameters.iter_mut().zip(given).for_each(|(place, it)| *place = it),
        Value::Object(given) => {
            for (name, value) in given {
                let name = if name == "verbosity" { "verbose" } else { name };
                let unknown = || Failure(BAD_PARAMETER, format!("Unknown named parameter {name}"));
                parameters[names.iter().position(|it| *it == name).ok_or_else(unknown)?] = value;
            }
        }
        _ => return Err(invalid("Params must be an array or object")),
    }
    if parameters[..required].iter().any(|it| it.is_null()) {
        Err(usage())
    } else {
        Ok((method, parameters))
    }
}

fn expected(kind: &str, name: &str) -> Failure {
    Failure(WRONG_TYPE, format!("JSON value for {name} is not of expected type {kind}"))
}

fn text<'a>(value: &'a Value, name: &str) -> Result<&'a str, Failure> {
    value.as_str().map(str::trim).ok_or_else(|| expected("string", name))
}

fn txid(value: &Value) -> Result<Txid, Failure> {
    let malformed = |_| Failure(BAD_PARAMETER, "txid must be of length 64, and hexadecimal".into());
    text(value, "txid")?.parse().map_err(malformed)
}

fn bitcoins(value: &Value, default: Amount) -> Result<Amount, Failure> {
    let number = match value {
        Value::Null => return Ok(default),
        Value::String(text) => text.trim().parse().ok(),
        _ => value.as_f64(),
    };
    number
        .and_then(|it| Amount::from_btc(it).ok())
        .ok_or(Failure(WRONG_TYPE, "Invalid amount".into()))
}

async fn send<'a>(
    node: &Node,
    [hex, fee_rate_max, burn_max]: Parameters<'_>,
) -> Result<Begun<'a>, Failure> {
    let default = Amount::from_sat(4 * FEE_RATE_MAX_DEFAULT.to_sat_per_kwu());
    let per_kvb = bitcoins(fee_rate_max, default)?.to_sat();
    let fee_rate_max = (per_kvb > 0).then(|| FeeRate::from_sat_per_kwu(per_kvb.div_ceil(4)));
    let bytes = hex::decode(text(hex, "hexstring")?).map_err(|_| Refusal::Undecodable)?;
    let payment = Payment::decode(bytes.into())?;
    if payment.unspendable() > bitcoins(burn_max, Amount::ZERO)? {
        return Err(Refusal::BurnsTooMuch.into());
    }
    let taken = node.submit(payment, fee_rate_max).await;
    Ok(Box::pin(async { Ok(json!(taken.await??)) }))
}

async fn wait<'a>(node: &Node, [id, timeout, _]: Parameters<'_>) -> Result<Begun<'a>, Failure> {
    let millis =
        (!timeout.is_null()).then(|| timeout.as_u64().ok_or_else(|| expected("number", "timeout")));
    let (id, patience) =
        (txid(id)?, millis.transpose()?.map_or(WAIT_DEFAULT, Duration::from_millis));
    let fate = node.wait_for(id, patience.min(WAIT_MAX)).await;
    Ok(Box::pin(async move { Ok(json!({ "txid": id, "status": fate.await? })) }))
}

fn transaction(node: &Node, [id, verbose, _]: Parameters<'_>) -> Result<Value, Failure> {
    let is_verbose = match verbose {
        Value::Null => false,
        Value::Bool(it) => *it,
        _ => verbose.as_i64().ok_or_else(|| expected("number", "verbose"))? > 0,
    };
    let bytes = match txid(id)? {
        id if id == node.genesis.txid => serialize(&node.genesis.transaction),
        id => {
            let missing = || Failure(NOT_FOUND, "No such mempool or blockchain transaction".into());
            node.accounts().payment(id)?.ok_or_else(missing)?.bytes().to_vec()
        }
    };
    let verbose =
        || shapes::transaction(&deserialize(&bytes).expect("it was read before"), &node.genesis);
    Ok(if is_verbose { verbose() } else { hex::encode(&bytes).into() })
}

fn coin(node: &Node, [id, number, _]: Parameters<'_>) -> Result<Value, Failure> {
    let (id, number) = (txid(id)?, number.as_i64().ok_or_else(|| expected("number", "n"))?);
    let Ok(number) = number.try_into() else { return Ok(Value::Null) };
    let coin = node.accounts().coin(OutPoint::new(id, number))?;
    Ok(coin.map_or(Value::Null, |coin| shapes::coin(&coin, &node.genesis)))
}

/// For each coin, the undecided spend that this node prefers, even if it has shelved it.
fn spends(node: &Node, [outputs, ..]: Parameters<'_>) -> Result<Value, Failure> {
    let invalid = |why: &str| Failure(BAD_PARAMETER, format!("Invalid parameter, {why}"));
    let outputs = outputs.as_array().ok_or_else(|| expected("array", "outputs"))?;
    if outputs.is_empty() {
        return Err(invalid("outputs are missing"));
    } else if outputs.len() > BATCH_MAX {
        return Err(invalid(&format!("there may be at most {BATCH_MAX} outputs")));
    }
    let accounts = node.accounts();
    let spend = |output: &Value| {
        let number = output["vout"].as_i64().ok_or_else(|| expected("number", "vout"))?;
        let number = number.try_into().map_err(|_| invalid("vout is out of range"))?;
        let coin = OutPoint::new(txid(&output["txid"])?, number);
        Ok(shapes::spend(coin, accounts.get::<Claim>(&coin)?.unwrap_or_default()))
    };
    outputs.iter().map(spend).collect()
}

async fn scan(node: &Node, [action, objects, _]: Parameters<'_>) -> Result<Value, Failure> {
    match text(action, "action")? {
        "start" => {}
        "status" => return Ok(Value::Null),
        "abort" => return Ok(false.into()),
        _ => {
            return Err(Failure(
                BAD_PARAMETER,
                "Invalid action: expected start, abort or status".into(),
            ));
        }
    }
    let missing =
        || Failure(MISUSE, "scanobjects argument is required for the start action".into());
    let scripts =
        objects.as_array().ok_or_else(missing)?.iter().map(|it| script_of(it, &node.genesis));
    let scripts: BTreeSet<_> = scripts.collect::<Result<_, _>>()?;
    let (turn, node) = (node.scans.clone().acquire_owned().await, node.clone());
    let scan = move || {
        let (accounts, mut found, mut count, _turn) = (node.accounts(), Vec::new(), 0, turn);
        for coin in accounts.coins() {
            found.extend(Some(coin?).filter(|(_, coin)| scripts.contains(&coin.script_pubkey)));
            count += 1;
        }
        found.sort_by_key(|&(name, _)| name);
        Ok(shapes::scan(&found, count, &node.genesis))
    };
    tokio::task::spawn_blocking(scan).await.map_err(|_| crate::node::stopped())?
}

fn script_of(object: &Value, genesis: &Genesis) -> Result<ScriptBuf, Failure> {
    let descriptor = text(object.get("desc").unwrap_or(object), "a scan object")?;
    let invalid = |why: &str| Failure(NOT_FOUND, why.into());
    let (body, checksum) =
        descriptor.split_once('#').map_or((descriptor, None), |it| (it.0, Some(it.1)));
    let script = match body.strip_suffix(')').and_then(|it| it.split_once('(')) {
        Some(("addr", address)) => {
            let parsed = address.trim().parse::<bitcoin::Address<_>>().ok();
            let checked =
                parsed.and_then(|it| it.require_network(genesis.genesis_config.addresses).ok());
            checked.ok_or_else(|| invalid("Address is not valid"))?.script_pubkey()
        }
        Some(("raw", hex)) => {
            ScriptBuf::from_hex(hex).map_err(|_| invalid("Raw script is not hex"))?
        }
        _ => return Err(invalid("Only addr(ADDRESS) and raw(HEX) can be scanned for")),
    };
    match checksum.is_none_or(|given| given == shapes::checksum(body)) {
        true => Ok(script),
        false => Err(invalid("Provided checksum does not match computed checksum")),
    }
}
