//! The `redis` table.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Fields;
use crate::item::Words;
use crate::library::{self, Flags, Function};
use crate::lua::native::{Call, Data, Failure, Native, Results};
use crate::lua::{Intent, replies, sha1};
use crate::migration::follows_valkey;
use crate::number::print_double;
use crate::resp::{Protocol, Reply};
use crate::{REDIS_VERSION, VALKEY_VERSION};

const STEPS_PER_COMMAND: usize = 100;

pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("call", |call| Ok(vec![ask_host(call, Intent::Run)?.map_err(Failure::Value)?])),
    ("pcall", |call| Ok(vec![ask_host(call, Intent::Run)?.unwrap_or_else(|error| error)])),
    ("error_reply", |call| one_line(call, error)),
    ("status_reply", |call| one_line(call, |text| Data::field("ok", Data::text(text)))),
    ("sha1hex", sha1hex),
    ("setresp", set_protocol),
    ("register_function", register_function),
    // Every member runs the script, at every replay too, so a log of it would only confuse.
    ("log", |call| {
        if call.count < 2 {
            Err(refusal("redis.log() requires two arguments or more."))
        } else {
            Ok(Vec::new())
        }
    }),
    ("replicate_commands", |_| Ok(vec![Data::Bool(true)])),
    ("set_repl", |_| Ok(Vec::new())),
];

/// The functions that cluster version 2 adds.
pub(super) const RARE_FUNCTIONS: &[(&str, Native)] = &[
    ("acl_check_cmd", |call| {
        let reply = ask_host(call, Intent::CheckRights)?.map_err(Failure::Value)?;
        Ok(vec![Data::Bool(matches!(reply, Data::Number(1.0)))])
    }),
    // Outside a debugger, which there never is, these two do nothing.
    ("breakpoint", |_| Ok(vec![Data::Bool(false)])),
    ("debug", |_| Ok(Vec::new())),
];

/// From cluster version 2 on, these check their arguments as Valkey does.
pub(super) const REPLACEMENTS: &[(&str, Native)] = &[
    ("log", |call| match call.number(1) {
        _ if call.count < 2 => Err(refusal("server.log() requires two arguments or more.")),
        Ok(0.0..4.0) => Ok(Vec::new()),
        Ok(_) => Err(refusal("Invalid log level.")),
        Err(_) => Err(refusal("First argument must be a number (log level).")),
    }),
    // Every write is replicated, whatever the flags say.
    ("set_repl", |call| match call.number(1).unwrap_or_default() {
        _ if call.count != 1 => Err(refusal("server.set_repl() requires one argument.")),
        0.0..4.0 => Ok(Vec::new()),
        _ => Err(refusal(
            "Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        )),
    }),
];

/// Scripts can store these, so they change only with the cluster version.
pub(super) fn rare_constants() -> Fields {
    vec![
        ("SERVER_NAME", Data::text("valkey")),
        ("VALKEY_VERSION", Data::text(VALKEY_VERSION)),
        ("VALKEY_VERSION_NUM", Data::count(0x09_01_00)),
    ]
}

pub(super) fn constants() -> Fields {
    let numbers = [
        ("LOG_DEBUG", 0),
        ("LOG_VERBOSE", 1),
        ("LOG_NOTICE", 2),
        ("LOG_WARNING", 3),
        ("REPL_NONE", 0),
        ("REPL_AOF", 1),
        ("REPL_SLAVE", 2),
        ("REPL_REPLICA", 2),
        ("REPL_ALL", 3),
        ("REDIS_VERSION_NUM", 0x07_02_00),
    ];
    let numbers = numbers.into_iter().map(|(name, number)| (name, Data::count(number)));
    numbers.chain([("REDIS_VERSION", Data::text(REDIS_VERSION))]).collect()
}

/// A text of one word has no code yet.
fn error(text: &[u8]) -> Data {
    let text = text.strip_prefix(b"-").unwrap_or(text);
    Data::field(
        "err",
        Data::Text([if text.contains(&b' ') { &[][..] } else { b"ERR " }, text].concat()),
    )
}

fn worded<'a>(call: &Call<'_>, by_redis: &'a [u8], by_valkey: &'a [u8]) -> &'a [u8] {
    if follows_valkey(call.run.budget.version()) { by_valkey } else { by_redis }
}

fn refusal(text: &str) -> Failure {
    Failure::Value(error(format!("ERR {text}").as_bytes()))
}

fn one_line(call: &Call<'_>, make: fn(&[u8]) -> Data) -> Results {
    Ok(vec![match call.data(1, 0)? {
        Data::Text(text) if call.count == 1 => make(&text),
        _ => error(b"ERR wrong number or type of arguments"),
    }])
}

/// Hands the command in the call's arguments to the keyspace. The inner result is its reply, or its error.
fn ask_host(call: &Call<'_>, intent: Intent) -> Result<Result<Data, Data>, Failure> {
    let host = call.run.host.as_ref().ok_or("a library cannot run commands while it is loaded")?;
    call.spend(STEPS_PER_COMMAND)?;
    let mut words = SmallVec::<[Cow<'_, [u8]>; 8]>::new();
    for number in 1..=call.count {
        if let Some(word) = call.borrow_text(number)? {
            words.push(word.into());
        } else if let Data::Number(number) = call.data(number, 0)? {
            words.push(print_double(number).into_bytes().into());
        } else {
            return Ok(Err(error(worded(
                call,
                b"ERR Lua redis lib command arguments must be strings or integers",
                b"ERR Command arguments must be strings or integers",
            ))));
        }
    }
    if words.is_empty() {
        return Ok(Err(error(worded(
            call,
            b"ERR Please specify at least one argument for this redis lib call",
            b"ERR Please specify at least one argument for this call",
        ))));
    }
    let words = Words::from_iter(words.iter().map(|word| &word[..]));
    let mut reply = Reply::new(call.run.protocol.get(), true);
    reply.bounded(|reply| {
        let outcome = host.borrow_mut()(intent, &words, reply);
        // Here, since a reply that is too large is then dropped.
        _ = call.spend(reply.len() / 8);
        outcome
    });
    let bytes = reply.into_bytes();
    let reply = replies::read(&mut &bytes[..], call)?;
    Ok(if bytes[0] == b'-' { Err(reply) } else { Ok(reply) })
}

fn sha1hex(call: &Call<'_>) -> Results {
    if call.count != 1 {
        return Err(refusal("wrong number of arguments"));
    }
    let text = call.text(1).unwrap_or_default();
    call.spend(text.len())?;
    Ok(vec![Data::text(sha1(text))])
}

fn set_protocol(call: &Call<'_>) -> Results {
    call.run.protocol.set(match call.number(1) {
        _ if call.count != 1 => return Err(refusal("redis.setresp() requires one argument.")),
        Ok(2.0) => Protocol::Resp2,
        Ok(3.0) => Protocol::Resp3,
        _ => return Err(refusal("RESP version must be 2 or 3.")),
    });
    Ok(Vec::new())
}

/// The name, the callback, the description and the flags.
fn registration(call: &Call<'_>) -> Result<[Data; 4], Failure> {
    const NAMES: [&str; 4] = ["function_name", "callback", "description", "flags"];
    match (call.count, call.data(1, 2)?) {
        (2, name) => Ok([name, call.data(2, 0)?, Data::Nil, Data::Nil]),
        (1, Data::Table(table))
            if NAMES.iter().filter_map(|it| table.get(it)).count() == table.len() =>
        {
            Ok(NAMES.map(|name| table.get(name).cloned().unwrap_or_default()))
        }
        (1, Data::Table(_)) => Err(refusal("unknown argument given to redis.register_function")),
        _ => Err(refusal("wrong number of arguments to redis.register_function")),
    }
}

fn register_function(call: &Call<'_>) -> Results {
    if call.run.host.is_some() {
        return Err(refusal("redis.register_function can only be called on FUNCTION LOAD command"));
    }
    let [name, callback, description, flags] = registration(call)?;
    let name = name
        .as_text()
        .ok_or(refusal("first argument to redis.register_function must be a string"))?;
    let Data::Function(callback) = callback else {
        return Err(refusal("second argument to redis.register_function must be a function"));
    };
    let flags = match &flags {
        Data::Nil => Flags::default(),
        Data::Table(flags) => {
            Flags::parse(flags.items.iter().map(|it| it.as_text().unwrap_or_default()))
                .map_err(|_| refusal("unknown flag given"))?
        }
        _ => {
            return Err(refusal(
                "flags argument to redis.register_function must be a table representing function flags",
            ));
        }
    };
    let name = library::name(name).ok_or(refusal(
        "Library names can only contain letters, numbers, or underscores(_) and must be at least \
         one character long",
    ))?;
    let (key, description) = (name.to_ascii_lowercase(), description.as_text().map(Vec::from));
    let mut functions = call.run.functions.borrow_mut();
    if functions.contains_key(&key) {
        return Err(refusal("Function already exists in the library"));
    }
    functions.insert(key, (Function { name, description, flags }, callback));
    Ok(Vec::new())
}
