//! The users that `hedgerow user add` makes without any rules. They are the only kind that version 1 has.

use serde::{Deserialize, Serialize};

use super::command_rules::Subject;
use super::patterns::{Pattern, Patterns};
use super::{Passwords, Selector, User};

const BYTES_MAX: usize = 2048;

/// A user with one password, who reads or writes some keys. It is logged, so this is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SimpleUser {
    /// `default` is the one that `AUTH` with a password alone logs in as.
    pub name: String,
    /// A salted hash, which only the server reads.
    pub password_hash: String,
    /// Whether it may not write.
    pub is_read_only: bool,
    /// If there are any, it may only name keys and channels that start with one.
    pub prefixes: Vec<String>,
}

impl SimpleUser {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.name.is_empty() || !self.name.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("a user's name is ASCII, without spaces".into());
        }
        if postcard::experimental::serialized_size(self).is_ok_and(|bytes| bytes > BYTES_MAX) {
            return Err("a user's name and prefixes are longer than 1,900 bytes".into());
        }
        Ok(())
    }
}

impl From<SimpleUser> for User {
    fn from(SimpleUser { name, password_hash, is_read_only, prefixes }: SimpleUser) -> Self {
        let mut root = Selector::unrestricted();
        if is_read_only {
            root.commands.add(Subject::Changing, false);
        }
        if !prefixes.is_empty() {
            let list =
                prefixes.iter().map(|prefix| Pattern::of_prefix(prefix.as_bytes())).collect();
            root.keys = Patterns { is_all: false, list };
            root.channels = root.keys.clone();
            root.commands.add(Subject::Global, false);
        }
        let passwords = Passwords { salted: Some(password_hash), ..Passwords::default() };
        Self { is_enabled: true, passwords, root, ..Self::blank(name) }
    }
}

impl User {
    /// The simple user that it is, unless rules have changed it.
    pub fn as_simple(&self) -> Option<SimpleUser> {
        let patterns = if self.root.keys.is_all { &[][..] } else { &self.root.keys.list };
        let prefixes = patterns.iter().map(|it| String::from_utf8(it.prefix.clone()?).ok());
        let simple = SimpleUser {
            name: self.name.clone(),
            password_hash: self.passwords.salted.clone()?,
            is_read_only: self.is_read_only(),
            prefixes: prefixes.collect::<Option<_>>()?,
        };
        let Self { id, is_administrator, losses, .. } = *self;
        (Self { id, is_administrator, losses, ..simple.clone().into() } == *self).then_some(simple)
    }
}
