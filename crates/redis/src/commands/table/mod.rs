//! The one table of commands, which drives dispatch, arity, key positions, permissions, COMMAND
//! and the manual's list.

mod keys;
mod list;
mod reference;
mod rights;

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use hedgerow_machine::Version;

pub(crate) use self::keys::Keys;
use self::list::GROUPS;
pub(crate) use self::reference::Argument;
pub(crate) use self::rights::{CATEGORIES, KeyAccess};
use super::Call;
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Access, Database, Keyspace};
use crate::library::Invocation;
use crate::resp::Reply;

type ReadFn<T> = fn(&T, Call<'_>, &mut Reply) -> Outcome;
type WriteFn<T> = fn(&mut T, Call<'_>, &mut Reply) -> Outcome;
type ScriptFn = for<'a> fn(&mut Access<'_>, Call<'a>) -> Result<Invocation<'a>, CommandError>;

/// What runs a command, by how much of the keyspace it reads or writes.
#[derive(Clone, Copy)]
pub(crate) enum Handler {
    /// Of the selected database.
    Read(ReadFn<Database>),
    Write(WriteFn<Database>),
    /// A read that may keep its result in its key. A query tries `read`, and every member runs `refresh` once it is logged.
    Caching {
        read: ReadFn<Database>,
        refresh: WriteFn<Database>,
    },
    /// Of more than that.
    ReadAll(ReadFn<Keyspace>),
    WriteAll(WriteFn<Keyspace>),
    /// Finds the script to run.
    Script(ScriptFn),
    Session(SessionCommand),
    /// Their names are this one's, a bar and their own.
    Subcommands(&'static [Command]),
}

/// The commands that concern a connection or a member rather than the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SessionCommand {
    Acl,
    Auth,
    Client,
    Cluster,
    CommandLog,
    Command,
    Config,
    Discard,
    Echo,
    Exec,
    Hello,
    Help,
    Info,
    Latency,
    Lolwut,
    Memory,
    Monitor,
    Multi,
    Persistence,
    Ping,
    Quit,
    Replication,
    Reset,
    Role,
    Select,
    Sentinel,
    Subscribe,
    Sync,
    Unwatch,
    Wait,
    Watch,
}

/// What a command may do to the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Allowed to a user, or a script, that may only read.
    None,
    /// A write that adds no data.
    Tidy,
    /// Refused while the data is over its quota.
    Grow,
}

/// One row of the table.
#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub(crate) name: &'static str,
    /// The number of words, name included; if negative, the least number.
    pub(crate) arity: i8,
    pub(crate) keys: Keys,
    pub(crate) handler: Handler,
    pub(crate) effect: Effect,
    pub(crate) is_blocking: bool,
    /// The first cluster version that has it.
    pub(crate) since: Version,
    /// How many words its name has.
    pub(crate) depth: usize,
}

/// A name of up to 24 bytes in lower case, as numbers, so that lookup compares no strings.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FoldedName {
    /// The bytes at its two ends, which may overlap.
    ends: [u64; 2],
    /// Its second eight bytes, if the ends do not cover all of it.
    middle: u64,
    length: usize,
}

impl Hash for FoldedName {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.ends[0] ^ self.ends[1].rotate_left(32));
    }
}

impl FoldedName {
    #[inline]
    fn of(name: &[u8]) -> Option<Self> {
        let ends = match name.len() {
            1..4 => [
                u32::from_le_bytes([name[0], name[name.len() / 2], name[name.len() - 1], 0]).into(),
                0,
            ],
            4..8 => {
                [name.first_chunk()?, name.last_chunk()?].map(|it| u32::from_le_bytes(*it).into())
            }
            8..=24 => [name.first_chunk()?, name.last_chunk()?].map(|it| u64::from_le_bytes(*it)),
            _ => return None,
        };
        let middle = match name.len() {
            17.. => to_ascii_lowercase(u64::from_le_bytes(*name[8..].first_chunk()?)),
            _ => 0,
        };
        Some(Self { ends: ends.map(to_ascii_lowercase), middle, length: name.len() })
    }
}

/// Lowers the case of eight bytes at once. A capital is an ASCII byte whose top bit the first sum sets, and the second does not.
#[inline]
fn to_ascii_lowercase(bytes: u64) -> u64 {
    let each = |byte: u8| u64::from_le_bytes([byte; 8]);
    let low_bits = bytes & each(0x7f);
    let capitals = (low_bits + each(0x80 - b'A')) & !(low_bits + each(0x7f - b'Z')) & !bytes;
    bytes | (capitals & each(0x80)) >> 2
}

#[inline]
pub(crate) fn find(name: &[u8]) -> Option<&'static Command> {
    thread_local! {
        /// Each command is looked up several times, and a pipeline mostly repeats one.
        static LATEST: Cell<Option<(FoldedName, &'static Command)>> = const { Cell::new(None) };
    }
    let name = FoldedName::of(name)?;
    match LATEST.get() {
        Some((latest, command)) if latest == name => Some(command),
        _ => find_folded(name).inspect(|&command| LATEST.set(Some((name, command)))),
    }
}

fn find_folded(name: FoldedName) -> Option<&'static Command> {
    static BY_NAME: LazyLock<foldhash::HashMap<FoldedName, &Command>> = LazyLock::new(|| {
        let entry = |it: &'static Command| {
            (FoldedName::of(it.name.as_bytes()).expect("names are short"), it)
        };
        Command::all().map(entry).collect()
    });
    BY_NAME.get(&name).copied()
}

/// The command or subcommand with a name such as `get` or `config|get`.
pub(crate) fn find_by_full_name(name: &[u8]) -> Option<&'static Command> {
    match name.iter().position(|&byte| byte == b'|') {
        Some(bar) => find(&name[..bar])?.subcommand(&name[bar + 1..]),
        None => find(name),
    }
}

impl Command {
    /// Each command, followed by its subcommands.
    pub(crate) fn all_with_subcommands() -> impl Iterator<Item = &'static Self> {
        Self::all().flat_map(|command| [command].into_iter().chain(command.subcommands()))
    }

    /// Without subcommands.
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        GROUPS.iter().flat_map(|(_, commands)| commands.iter())
    }

    pub(crate) fn subcommands(&self) -> &'static [Self] {
        if let Handler::Subcommands(all) = self.handler { all } else { &[] }
    }

    pub(crate) fn subcommand(&self, word: &[u8]) -> Option<&'static Self> {
        let is_named =
            |it: &&Self| word.eq_ignore_ascii_case(&it.name.as_bytes()[self.name.len() + 1..]);
        self.subcommands().iter().find(is_named)
    }

    /// The command that `words` call under the latest version, if they are enough for it.
    pub(crate) fn resolve(words: &[&[u8]]) -> Result<&'static Self, CommandError> {
        Self::resolve_at(words, Version::LATEST)
    }

    /// The command that `words` call under `version`. One of a later version is refused exactly as a release
    /// that lacks it would, since a script can see the difference.
    #[inline]
    pub(crate) fn resolve_at(
        words: &[&[u8]],
        version: Version,
    ) -> Result<&'static Self, CommandError> {
        let mut command = find(words[0])
            .filter(|it| it.since <= version)
            .ok_or_else(|| CommandError::unknown_command(words))?;
        if let (Handler::Subcommands(_), Some(word)) = (command.handler, words.get(1)) {
            command = command
                .subcommand(word)
                .filter(|it| it.since <= version)
                .ok_or_else(|| CommandError::unknown_subcommand(command.name, word))?;
        }
        let needed = usize::from(command.arity.unsigned_abs());
        let fits = words.len() == needed || (command.arity < 0 && words.len() > needed);
        fits.then_some(command).ok_or_else(|| CommandError::arity(command.name))
    }

    /// Whether every member must run it, once it is in the log.
    pub(crate) fn changes_state(&self) -> bool {
        matches!(
            self.handler,
            Handler::Write(_) | Handler::Caching { .. } | Handler::WriteAll(_) | Handler::Script(_)
        )
    }

    /// Whether it is a script that may not write. Such a one is tried as a query, and is logged only if it
    /// publishes or has yet to be cached.
    pub(crate) fn is_read_only_script(&self) -> bool {
        matches!(self.handler, Handler::Script(_)) && self.name.ends_with("_ro")
    }

    /// Whether it changes something other than keys: subscribers' mail, scripts, libraries or the databases'
    /// numbers. A worker cannot hand such a change over, so members run the command again.
    pub(crate) fn changes_more_than_keys(&self) -> bool {
        matches!(self.handler, Handler::WriteAll(_))
            && !matches!(self.name, "copy" | "move" | "flushdb" | "flushall")
    }

    /// Whether it is CONFIG SET, of which a session does a part.
    #[inline]
    pub(crate) fn is_config_set(&self) -> bool {
        self.depth == 2 && self.name == "config|set"
    }

    /// Whether a session passes it on as it is, and need not wait for its reply.
    #[inline]
    pub(crate) fn goes_straight_to_keyspace(&self) -> bool {
        !matches!(self.handler, Handler::Session(_) | Handler::Subcommands(_))
            && !self.is_blocking
            && !self.may_administer()
    }

    pub(crate) fn is_kill(&self) -> bool {
        matches!(self.name, "script|kill" | "function|kill")
    }

    /// A script that may only read may still publish, as in Redis.
    pub(crate) fn writes_data(&self) -> bool {
        self.effect != Effect::None && !matches!(self.keys, Keys::Channels { .. })
    }

    /// A stream is read without waiting unless the words say otherwise.
    pub(crate) fn may_block(&self, words: &[&[u8]]) -> bool {
        self.is_blocking && (self.keys != Keys::Streams || keys::has_block_option(words))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_in_any_case_and_with_no_other_byte_changed() {
        for command in Command::all() {
            let name = command.name.as_bytes();
            for (at, byte) in (0..name.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
                let changed = [&name[..at], &[byte], &name[at + 1..]].concat();
                let is_found = find(&changed).is_some_and(|it| it.name == command.name);
                assert_eq!(is_found, changed.eq_ignore_ascii_case(name), "{changed:?}");
            }
        }
    }

    #[test]
    fn the_manual_lists_every_command() {
        let describe = |command: &Command| {
            let own_names =
                command.subcommands().iter().map(|it| &it.name[command.name.len() + 1..]);
            let own_names = Vec::from_iter(own_names.filter(|&it| it != "help")).join(", ");
            format!("`{}` ({own_names})", command.name).replace(" ()", "").to_uppercase()
        };
        let row = |(group, commands): &(&str, &[Command])| {
            format!("| {group} | {} |\n", Vec::from_iter(commands.iter().map(describe)).join(" "))
        };
        let table = String::from_iter(GROUPS.iter().map(row));
        assert!(
            include_str!("../../../../../docs/redis.md").contains(&table),
            "it should have:\n{table}"
        );
    }
}
