//! The one table of commands, which drives dispatch, arity, key positions and COMMAND.

use std::sync::LazyLock;

use super::{Call, CommandError, Outcome, expiry, keys, lcs, strings};
use crate::keyspace::Keyspace;
use crate::resp::Reply;

type ReadFn = fn(&Keyspace, Call<'_>, &mut Reply) -> Outcome;
type WriteFn = fn(&mut Keyspace, Call<'_>, &mut Reply) -> Outcome;

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    Read(ReadFn),
    Write(WriteFn),
    Session(SessionCommand),
}

/// The commands that concern a connection rather than the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SessionCommand {
    Auth,
    Client,
    Command,
    Config,
    Discard,
    Echo,
    Exec,
    Hello,
    Info,
    Multi,
    Ping,
    Quit,
    Reset,
    Select,
    Unwatch,
    Watch,
}

/// The first and last key among a command's words, and the step between keys. A negative last
/// counts from the end.
pub(crate) type KeyPositions = [i8; 3];

const NO_KEY: KeyPositions = [0, 0, 0];
const ONE_KEY: KeyPositions = [1, 1, 1];
const TWO_KEYS: KeyPositions = [1, 2, 1];
const ALL_KEYS: KeyPositions = [1, -1, 1];
const KEY_VALUE_PAIRS: KeyPositions = [1, -1, 2];

pub(crate) struct Command {
    pub(crate) name: &'static str,
    /// The number of words, name included; if negative, the least number.
    pub(crate) arity: i8,
    pub(crate) keys: KeyPositions,
    pub(crate) handler: Handler,
    /// Whether it is refused while the data is over its quota.
    pub(crate) may_grow: bool,
}

const fn read(name: &'static str, arity: i8, keys: KeyPositions, run: ReadFn) -> Command {
    Command { name, arity, keys, handler: Handler::Read(run), may_grow: false }
}

const fn write(name: &'static str, arity: i8, keys: KeyPositions, run: WriteFn) -> Command {
    Command { name, arity, keys, handler: Handler::Write(run), may_grow: true }
}

/// A write that adds no data.
const fn tidy(name: &'static str, arity: i8, keys: KeyPositions, run: WriteFn) -> Command {
    Command { may_grow: false, ..write(name, arity, keys, run) }
}

const fn session(name: &'static str, arity: i8, command: SessionCommand) -> Command {
    Command { name, arity, keys: NO_KEY, handler: Handler::Session(command), may_grow: false }
}

pub(crate) static COMMANDS: &[Command] = &[
    write("append", 3, ONE_KEY, strings::append),
    write("decr", 2, ONE_KEY, strings::decr),
    write("decrby", 3, ONE_KEY, strings::decrby),
    read("get", 2, ONE_KEY, strings::get),
    tidy("getdel", 2, ONE_KEY, strings::getdel),
    tidy("getex", -2, ONE_KEY, strings::getex),
    read("getrange", 4, ONE_KEY, strings::getrange),
    write("getset", 3, ONE_KEY, strings::getset),
    write("incr", 2, ONE_KEY, strings::incr),
    write("incrby", 3, ONE_KEY, strings::incrby),
    write("incrbyfloat", 3, ONE_KEY, strings::incrbyfloat),
    read("lcs", -3, TWO_KEYS, lcs::lcs),
    read("mget", -2, ALL_KEYS, strings::mget),
    write("mset", -3, KEY_VALUE_PAIRS, strings::mset),
    write("msetnx", -3, KEY_VALUE_PAIRS, strings::msetnx),
    write("psetex", 4, ONE_KEY, strings::psetex),
    write("set", -3, ONE_KEY, strings::set),
    write("setex", 4, ONE_KEY, strings::setex),
    write("setnx", 3, ONE_KEY, strings::setnx),
    write("setrange", 4, ONE_KEY, strings::setrange),
    read("strlen", 2, ONE_KEY, strings::strlen),
    read("substr", 4, ONE_KEY, strings::getrange),
    //
    tidy("expire", -3, ONE_KEY, expiry::expire),
    tidy("expireat", -3, ONE_KEY, expiry::expireat),
    read("expiretime", 2, ONE_KEY, expiry::expiretime),
    tidy("persist", 2, ONE_KEY, expiry::persist),
    tidy("pexpire", -3, ONE_KEY, expiry::pexpire),
    tidy("pexpireat", -3, ONE_KEY, expiry::pexpireat),
    read("pexpiretime", 2, ONE_KEY, expiry::pexpiretime),
    read("pttl", 2, ONE_KEY, expiry::pttl),
    read("time", 1, NO_KEY, expiry::time),
    read("ttl", 2, ONE_KEY, expiry::ttl),
    //
    read("dbsize", 1, NO_KEY, keys::dbsize),
    tidy("del", -2, ALL_KEYS, keys::del),
    read("exists", -2, ALL_KEYS, keys::exists),
    tidy("flushall", -1, NO_KEY, keys::flush),
    tidy("flushdb", -1, NO_KEY, keys::flush),
    read("keys", 2, NO_KEY, keys::keys),
    read("scan", -2, NO_KEY, keys::scan),
    read("touch", -2, ALL_KEYS, keys::exists),
    read("type", 2, ONE_KEY, keys::type_of),
    tidy("unlink", -2, ALL_KEYS, keys::del),
    //
    session("auth", -2, SessionCommand::Auth),
    session("client", -2, SessionCommand::Client),
    session("command", -1, SessionCommand::Command),
    session("config", -2, SessionCommand::Config),
    session("discard", 1, SessionCommand::Discard),
    session("echo", 2, SessionCommand::Echo),
    session("exec", 1, SessionCommand::Exec),
    session("hello", -1, SessionCommand::Hello),
    session("info", -1, SessionCommand::Info),
    session("multi", 1, SessionCommand::Multi),
    session("ping", -1, SessionCommand::Ping),
    session("quit", -1, SessionCommand::Quit),
    session("reset", 1, SessionCommand::Reset),
    session("select", 2, SessionCommand::Select),
    session("unwatch", 1, SessionCommand::Unwatch),
    Command { keys: ALL_KEYS, ..session("watch", -2, SessionCommand::Watch) },
];

/// A name of up to 15 bytes and its length as one number, so that lookup compares no strings.
fn fold(name: &[u8]) -> Option<u128> {
    let fold = |folded: u128, byte: &u8| folded << 8 | u128::from(byte.to_ascii_lowercase());
    (name.len() < 16).then(|| name.iter().fold(name.len() as u128, fold))
}

pub(crate) fn find(name: &[u8]) -> Option<&'static Command> {
    static SORTED: LazyLock<Vec<(u128, &Command)>> = LazyLock::new(|| {
        let entry = |command: &'static Command| {
            (fold(command.name.as_bytes()).expect("every name is short"), command)
        };
        let mut sorted: Vec<_> = COMMANDS.iter().map(entry).collect();
        sorted.sort_by_key(|&(folded, _)| folded);
        sorted
    });
    let at = SORTED.binary_search_by_key(&fold(name)?, |&(folded, _)| folded).ok()?;
    Some(SORTED[at].1)
}

impl Command {
    /// The command that `words` call, if they are enough for it.
    pub(crate) fn resolve(words: &[&[u8]]) -> Result<&'static Self, CommandError> {
        let command = find(words[0]).ok_or_else(|| CommandError::unknown_command(words))?;
        let needed = usize::from(command.arity.unsigned_abs());
        let fits = words.len() == needed || (command.arity < 0 && words.len() > needed);
        fits.then_some(command).ok_or_else(|| CommandError::arity(command.name))
    }

    /// `None` for a command that concerns the whole keyspace.
    pub(crate) fn keys_in<'a>(&self, words: &[&'a [u8]]) -> Option<impl Iterator<Item = &'a [u8]>> {
        let [first, last, step] = self.keys.map(isize::from);
        let end = if last < 0 { words.len() as isize + last } else { last } + 1;
        (step > 0)
            .then(|| words[first as usize..end as usize].iter().copied().step_by(step as usize))
    }
}
