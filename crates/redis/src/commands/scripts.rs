//! Keeping scripts, and finding the script or function to run.

use std::sync::Arc;

use bytes::Bytes;
use hedgerow_machine::Version;

use super::words::{choice, integer};
use super::{Call, Command, Handler, SessionCommand, find};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Access, Keyspace, unless_damaged};
use crate::library::{self, Invocation};
use crate::lua;
use crate::migration::follows_valkey;
use crate::resp::Reply;
use crate::share::Share;

/// Beyond this, all scripts are forgotten. Clients load theirs again when they get NOSCRIPT.
const SCRIPTS_BYTES_MAX: u64 = 256 << 20;
const SCRIPT_OVERHEAD_BYTES: usize = 80;

/// The command that a script's `words` call. What a member answers alone would differ between them.
pub(crate) fn callable_from_script(
    words: &[&[u8]],
    version: Version,
) -> Result<&'static Command, CommandError> {
    use SessionCommand::{Echo, Ping, Select, Sentinel};
    let is_known = |it: &Command| {
        let has = |word: &&[u8]| it.subcommand(word).is_some_and(|it| it.since <= version);
        it.since <= version && (it.subcommands().is_empty() || words.get(1).is_none_or(has))
    };
    let refusal =
        |redis, valkey| CommandError::new(if follows_valkey(version) { valkey } else { redis });
    let wrong_count = || {
        refusal(
            "ERR Wrong number of args calling Redis command from script",
            "ERR Wrong number of args calling command from script",
        )
    };
    let command = Command::resolve_at(words, version).map_err(|error| match find(words[0]) {
        Some(command) if is_known(command) => wrong_count(),
        Some(_) if follows_valkey(version) => error,
        _ => refusal(
            "ERR Unknown Redis command called from script",
            "ERR Unknown command called from script",
        ),
    })?;
    if !follows_valkey(version) {
        check_as_in_version_1(command, words, wrong_count)?;
    }
    let is_allowed = match command.handler {
        Handler::Read(_) | Handler::Write(_) | Handler::Caching { .. } => true,
        Handler::Session(Echo | Ping | Select) => true,
        Handler::Session(Sentinel) => false,
        Handler::Session(_) | Handler::Subcommands(_) if !follows_valkey(version) => false,
        _ => command.is_for_scripts(),
    };
    is_allowed.then_some(command).ok_or_else(|| {
        refusal(
            "ERR This Redis command is not allowed from script",
            "ERR This Valkey command is not allowed from script",
        )
    })
}

/// The errors that a script of version 1 got, and may have stored.
fn check_as_in_version_1(
    command: &Command,
    words: &[&[u8]],
    wrong_count: impl Fn() -> CommandError,
) -> Outcome {
    match command.name {
        "command|list" if words.len() > 2 => Err(wrong_count()),
        name @ ("xread" | "xreadgroup") if command.may_block(words) => {
            Err(format!("ERR {name} command is not allowed with BLOCK option from scripts").into())
        }
        _ => Ok(()),
    }
}

/// The keys and the other arguments.
fn split<'a>(call: Call<'a>) -> Result<[&'a [&'a [u8]]; 2], CommandError> {
    let keys = match integer(call.args[1]) {
        Err(_) if call.name.starts_with("fcall") => {
            Err(CommandError::new("ERR Bad number of keys provided"))
        }
        keys => keys,
    }?;
    let keys = usize::try_from(keys)
        .map_err(|_| CommandError::new("ERR Number of keys can't be negative"))?;
    let split = call.args[2..].split_at_checked(keys).map(Into::into);
    split.ok_or(CommandError::TOO_MANY_KEYS)
}

fn check_writes<'a>(
    invocation: Invocation<'a>,
    name: &str,
) -> Result<Invocation<'a>, CommandError> {
    match name.ends_with("_ro") && invocation.flags.is_some_and(|it| !it.forbid_writes()) {
        true => Err(CommandError::new(
            "ERR Can not execute a script with write flag using *_ro command.",
        )),
        false => Ok(invocation),
    }
}

fn script<'a>(code: &[u8], digest: String, call: Call<'a>) -> Result<Invocation<'a>, CommandError> {
    let ([keys, args], flags) = (split(call)?, library::script_flags(code, call.version)?);
    check_writes(
        Invocation {
            code: Bytes::copy_from_slice(code),
            digest,
            function: None,
            flags,
            keys,
            args,
        },
        call.name,
    )
}

/// A writer does not see the readers' cache, since any reader can empty it.
fn stored<'a>(keyspace: &'a Keyspace, digest: &[u8], share: Share) -> Option<&'a [u8]> {
    let digest = <[u8; 40]>::try_from(digest).ok()?.map(|digit| digit.to_ascii_lowercase());
    unless_damaged(keyspace.scripts.get(&digest)).or_else(|| match share {
        Share::Whole => None,
        Share::Reader => keyspace.reader_scripts.get(&digest),
    })
}

/// Returns the script's digest.
fn remember(access: &mut Access<'_>, code: &[u8], call: Call<'_>) -> Result<String, CommandError> {
    let digest = lua::digest_of_script(code);
    if stored(access.get(), digest.as_bytes(), call.share()).is_some() {
        return Ok(digest);
    }
    let keyspace = access.get_mut()?;
    library::script_flags(code, call.version)?;
    lua::load((code, &digest, false), call.budget)?;
    cache_script(keyspace, &digest, code, call.share());
    Ok(digest)
}

/// Caches a script that is known to compile, unless it is there.
pub(crate) fn cache_script(keyspace: &mut Keyspace, digest: &str, code: &[u8], share: Share) {
    if stored(keyspace, digest.as_bytes(), share).is_some() {
        return;
    }
    let bytes = (code.len() + SCRIPT_OVERHEAD_BYTES) as u64;
    if share == Share::Reader {
        return keyspace.reader_scripts.insert(digest.as_bytes(), code, bytes);
    }
    if keyspace.metadata.script_bytes > SCRIPTS_BYTES_MAX {
        forget_scripts(keyspace);
    }
    keyspace.scripts.put(digest.as_bytes(), code);
    keyspace.metadata.script_bytes += bytes;
}

fn forget_scripts(keyspace: &mut Keyspace) {
    keyspace.scripts.clear();
    keyspace.reader_scripts.clear();
    keyspace.metadata.script_bytes = 0;
}

pub(super) fn eval<'a>(
    access: &mut Access<'_>,
    call: Call<'a>,
) -> Result<Invocation<'a>, CommandError> {
    split(call)?;
    script(call.args[0], remember(access, call.args[0], call)?, call)
}

fn no_script(call: Call<'_>) -> CommandError {
    CommandError::new(match follows_valkey(call.version) {
        true => "NOSCRIPT No matching script.",
        false => "NOSCRIPT No matching script. Please use EVAL.",
    })
}

pub(super) fn show(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.bulk(stored(keyspace, call.args[0], call.share()).ok_or_else(|| no_script(call))?);
    Ok(())
}

pub(super) fn evalsha<'a>(
    access: &mut Access<'_>,
    call: Call<'a>,
) -> Result<Invocation<'a>, CommandError> {
    if call.args[0].len() == 40 {
        split(call)?;
    }
    let code = stored(access.get(), call.args[0], call.share());
    let code = code.ok_or_else(|| no_script(call))?;
    script(code, String::from_utf8_lossy(call.args[0]).to_ascii_lowercase(), call)
}

pub(super) fn fcall<'a>(
    access: &mut Access<'_>,
    call: Call<'a>,
) -> Result<Invocation<'a>, CommandError> {
    let name = library::name(call.args[0]).unwrap_or_default().to_ascii_lowercase();
    let found = access
        .get()
        .metadata
        .libraries
        .values()
        .find_map(|it| Some((it, it.functions.get(&name)?)));
    let (library, function) = found.ok_or(CommandError::NO_FUNCTION)?;
    let ([keys, args], code, digest) = (split(call)?, library.code.clone(), library.digest.clone());
    let (flags, function) = (Some(function.flags), Some(function.name.clone()));
    check_writes(Invocation { code, digest, function, flags, keys, args }, call.name)
}

pub(super) fn load(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.bulk(remember(&mut Access::Write(keyspace), call.args[0], call)?);
    Ok(())
}

pub(super) fn exists(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.array(call.args.len());
    for digest in call.args {
        reply.integer(stored(keyspace, digest, call.share()).is_some().into());
    }
    Ok(())
}

/// SCRIPT FLUSH and FUNCTION FLUSH.
pub(super) fn flush(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let is_scripts = call.name == "script|flush";
    match call.args {
        [] => {}
        [mode] if choice(mode, ["SYNC", "ASYNC"]).is_ok() => {}
        _ if is_scripts => {
            return Err(CommandError::new("ERR SCRIPT FLUSH only support SYNC|ASYNC option"));
        }
        [_] => return Err(CommandError::new("ERR FUNCTION FLUSH only supports SYNC|ASYNC option")),
        _ => return Err(CommandError::subcommand_syntax(call.name)),
    }
    if is_scripts {
        forget_scripts(keyspace)
    } else {
        keyspace.metadata.libraries = Arc::default()
    }
    reply.ok();
    Ok(())
}

/// SCRIPT KILL and FUNCTION KILL. Either ends every script and function that is on any member's worker.
pub(super) fn kill(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if !keyspace.kill_scripts(call.now) {
        return Err(CommandError::new("NOTBUSY No scripts in execution right now."));
    }
    reply.ok();
    Ok(())
}
