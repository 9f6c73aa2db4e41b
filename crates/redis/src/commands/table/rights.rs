//! What rights ask of each command. It is worked out once, from the [reference](super::reference).

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{Command, Handler, SessionCommand};

/// In the order of ACL CAT.
pub(crate) const CATEGORIES: [&str; 21] = [
    "keyspace",
    "read",
    "write",
    "set",
    "sortedset",
    "list",
    "hash",
    "string",
    "bitmap",
    "hyperloglog",
    "geo",
    "stream",
    "pubsub",
    "admin",
    "fast",
    "slow",
    "blocking",
    "dangerous",
    "connection",
    "transaction",
    "scripting",
];

/// What a command does with a key, or what a pattern allows. Asking only for its type or size needs neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeyAccess {
    reads: bool,
    writes: bool,
}

impl KeyAccess {
    pub(crate) const READ: Self = Self { reads: true, writes: false };
    pub(crate) const WRITE: Self = Self { reads: false, writes: true };
    pub(crate) const ALL: Self = Self { reads: true, writes: true };

    fn of(flags: &str) -> Self {
        let has = |flag: &str| flags.split(',').any(|it| it == flag);
        Self { reads: has("access"), writes: has("insert") || has("update") || has("delete") }
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self { reads: self.reads || other.reads, writes: self.writes || other.writes }
    }

    pub(crate) fn includes(self, other: Self) -> bool {
        self.with(other) == self
    }
}

/// The flags of a key specification, and the access that they come to.
#[derive(Clone, Copy)]
struct KeyUse {
    flags: &'static str,
    access: KeyAccess,
}

impl KeyUse {
    fn of(flags: &'static str) -> Self {
        Self { flags, access: KeyAccess::of(flags) }
    }
}

struct Facts {
    number: usize,
    categories: Vec<&'static str>,
    first_key: KeyUse,
    other_keys: KeyUse,
    is_for_scripts: bool,
}

impl Facts {
    fn of(command: &Command, number: usize) -> Self {
        let specifications = command.reference().fact("keys");
        let [first_key, other_keys] = [specifications.first(), specifications.last()]
            .map(|it| KeyUse::of(it.and_then(|it| it.split('/').next()).unwrap_or_default()));
        let categories = command.reference().fact("categories");
        let is_for_scripts = !command.reference().fact("flags").contains(&"noscript");
        Self { number, categories, first_key, other_keys, is_for_scripts }
    }
}

impl Command {
    fn facts(&self) -> &'static Facts {
        static ALL: LazyLock<foldhash::HashMap<&str, Facts>> = LazyLock::new(|| {
            let numbered = Command::all_with_subcommands().zip(0..);
            numbered.map(|(command, number)| (command.name, Facts::of(command, number))).collect()
        });
        &ALL[self.name]
    }

    /// Its place among [all](Self::all_with_subcommands). It differs between releases, so it is never stored.
    pub(crate) fn number(&self) -> usize {
        self.facts().number
    }

    pub(crate) fn is_in_category(&self, category: &[u8]) -> bool {
        self.facts().categories.iter().any(|it| category.eq_ignore_ascii_case(it.as_bytes()))
    }

    pub(crate) fn is_for_scripts(&self) -> bool {
        self.facts().is_for_scripts
    }

    /// Whether it needs the right to the selected database.
    pub(crate) fn uses_database(&self) -> bool {
        matches!(self.handler, Handler::Script(_) | Handler::Session(SessionCommand::Watch))
            || self.facts().categories.iter().any(|it| matches!(*it, "keyspace" | "read" | "write"))
    }

    /// Whether it can change the users, the quota or eviction.
    #[inline]
    pub(crate) fn may_administer(&self) -> bool {
        self.depth == 2 && matches!(self.name, "acl|setuser" | "acl|deluser" | "config|set")
    }

    fn key_use(&self, words: &[&[u8]], position: usize) -> KeyUse {
        let has = |option: &[u8], first: usize| {
            words.iter().skip(first).any(|word| word.eq_ignore_ascii_case(option))
        };
        let (flags, access) = match self.name {
            "set" if has(b"GET", 3) => ("RW,access,update", KeyAccess::ALL),
            "set" => ("OW,update", KeyAccess::WRITE),
            "bitfield" if has(b"SET", 2) || has(b"INCRBY", 2) => {
                ("RW,access,update", KeyAccess::ALL)
            }
            "bitfield" => ("RO,access", KeyAccess::READ),
            _ if position == 0 => return self.facts().first_key,
            _ => return self.facts().other_keys,
        };
        KeyUse { flags, access }
    }

    /// The flags of the key at that `position` among its keys, with commas between them.
    pub(crate) fn key_flags(&self, words: &[&[u8]], position: usize) -> &'static str {
        self.key_use(words, position).flags
    }

    /// Whether eviction counts it as a read of that key. Asking whether it is there, or for its type or deadline, is none.
    pub(crate) fn reads_key(&self, words: &[&[u8]], position: usize) -> bool {
        let inspections =
            ["exists", "type", "ttl", "pttl", "expiretime", "pexpiretime", "memory|usage"];
        match self.handler {
            Handler::Read(_) => {
                !inspections.contains(&self.name) && !self.name.starts_with("object|")
            }
            _ => self.key_access(words, position).reads,
        }
    }

    pub(crate) fn key_access(&self, words: &[&[u8]], position: usize) -> KeyAccess {
        self.key_use(words, position).access
    }
}
