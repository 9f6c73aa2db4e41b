//! One user, and what its selectors come to together.

use serde::{Deserialize, Serialize};

use super::{DEFAULT_USER, Passwords, Selector, UserId};
use crate::budget::Budget;
use crate::error::CommandError;
use crate::permissions::{Denial, Reason, Request};

/// One who may log in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// It is zero until the user has been added.
    pub id: UserId,
    /// Printable ASCII, without spaces.
    pub name: String,
    /// Whether it can log in. Connections that have done so stay.
    pub is_enabled: bool,
    /// What it logs in with.
    pub passwords: Passwords,
    /// Whether it may change the users, the quota and eviction. No rule grants that, only the cluster's key.
    pub is_administrator: bool,
    /// It is only shown, since every payload of RESTORE is checked.
    pub(crate) skips_sanitizing: bool,
    pub(crate) losses: Losses,
    pub(crate) root: Selector,
    /// A command is allowed if the root allows all of it, or any one of these does.
    pub(crate) others: Vec<Selector>,
}

/// How many changes have taken something from a user. A member that hears of several at once could not tell otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Losses {
    pub(crate) of_channels: u64,
    pub(crate) of_keys: u64,
}

impl User {
    /// The default user of a cluster that has none.
    pub fn unrestricted() -> Self {
        Self {
            is_enabled: true,
            passwords: Passwords { takes_any: true, ..Passwords::default() },
            root: Selector::unrestricted(),
            ..Self::blank(DEFAULT_USER.into())
        }
    }

    /// What rules start from.
    pub(super) fn without_rights(name: &[u8]) -> Result<Self, String> {
        if name.iter().any(|&byte| byte == 0 || byte.is_ascii_whitespace()) {
            return Err("Usernames can't contain spaces or null characters".into());
        }
        match str::from_utf8(name) {
            Ok(name) if !name.is_empty() && !name.contains(char::is_control) => {
                Ok(Self::blank(name.into()))
            }
            _ => Err("a user's name must be printable text".into()),
        }
    }

    pub(super) fn blank(name: String) -> Self {
        Self {
            id: 0,
            name,
            is_enabled: false,
            passwords: Passwords::default(),
            is_administrator: false,
            skips_sanitizing: false,
            losses: Losses::default(),
            root: Selector::default(),
            others: Vec::new(),
        }
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        postcard::experimental::serialized_size(self).expect("it is plain data")
    }

    fn selectors(&self) -> impl Iterator<Item = &Selector> {
        [&self.root].into_iter().chain(&self.others)
    }

    /// Why it may not make that request, if it may not. It fails if matching patterns exceeds the `budget`.
    #[inline]
    pub(crate) fn denial_of<'a>(
        &self,
        request: Request<'_, 'a>,
        budget: &Budget,
    ) -> Result<Option<Denial<'a>>, CommandError> {
        if self.root.is_unrestricted() && !request.command.may_administer() {
            return Ok(None);
        }
        self.search_selectors(request, budget)
    }

    /// Of several denials, the one counts with which the request has come furthest.
    fn search_selectors<'a>(
        &self,
        request: Request<'_, 'a>,
        budget: &Budget,
    ) -> Result<Option<Denial<'a>>, CommandError> {
        let mut furthest: Option<Denial<'a>> = None;
        for selector in self.selectors() {
            let Some(denial) = selector.denial_of(request, budget)? else {
                let is_denied = !self.is_administrator && request.administers();
                return Ok(is_denied.then(|| Denial::of_command(Reason::Administering, request)));
            };
            furthest = furthest.filter(|it| it.is_as_far_as(denial)).or(Some(denial));
        }
        Ok(furthest)
    }

    /// Whether no command that it may run changes data.
    pub(crate) fn is_read_only(&self) -> bool {
        !self.selectors().any(|selector| selector.commands.allows_writes())
    }

    pub(crate) fn may_monitor(&self) -> bool {
        let monitor = crate::commands::find(b"monitor").expect("it is in the table");
        self.selectors().any(|selector| selector.commands.allow(monitor, &[]))
    }

    /// Whether there are keys that it may not name.
    pub(crate) fn is_confined(&self) -> bool {
        !self.selectors().any(|selector| selector.keys.includes_every_name())
    }

    /// Whether any of its patterns lets it read `key`.
    pub(crate) fn may_read(&self, key: &[u8], budget: &Budget) -> Result<bool, CommandError> {
        for selector in self.selectors() {
            if selector.keys.is_all || selector.keys.may_read(key, budget)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether it may read every key that starts with `prefix`.
    pub(crate) fn may_read_all_under(&self, prefix: &[u8]) -> bool {
        self.selectors().any(|selector| selector.keys.may_read_all_under(prefix))
    }

    /// Whether it still has every channel that it had as `earlier`.
    pub(crate) fn keeps_channels_of(&self, earlier: &Self) -> bool {
        let keeps = |old: &Selector| self.selectors().any(|it| it.channels.include(&old.channels));
        earlier.selectors().all(keeps)
    }

    /// Likewise for its keys.
    pub(crate) fn keeps_keys_of(&self, earlier: &Self) -> bool {
        earlier.selectors().all(|old| self.selectors().any(|it| it.keys.include(&old.keys)))
    }
}
