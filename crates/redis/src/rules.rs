//! What the administrator decrees: who may do what, and how much may be stored.
//!
//! The rules are replicated, and each command is held against them as it runs. So a change counts
//! at once on every member, for connections that are open too.

use serde::{Deserialize, Serialize};

use crate::commands::{Command, Effect, Keys};
use crate::error::{CommandError, Outcome};
use crate::program;

const USERS_MAX: usize = 4096;
const USER_BYTES_MAX: usize = 2048;

pub(crate) const NO_AUTH: CommandError = CommandError::new("NOAUTH Authentication required.");

/// Stands for one user with one password. Zero stands for a client that has not logged in.
pub(crate) type UserId = u32;

/// One who may log in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// `default` is the one that `AUTH` with a password alone logs in as.
    pub name: String,
    /// From [`hash_password`](hedgerow_net::hash_password).
    pub password_hash: String,
    /// Whether it may not write.
    pub is_read_only: bool,
    /// If there are any, it may only name keys and channels that start with one.
    pub prefixes: Vec<String>,
}

/// The rules, and how near the data is to them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    /// Ordered by id.
    users: Vec<(UserId, User)>,
    last_id: UserId,
    /// Beyond this many bytes, commands that could add data are refused.
    pub quota: Option<u64>,
    /// The size of the keys and values, with a fixed amount for each key.
    pub used_bytes: u64,
}

/// The logins that hold at one point of the log.
#[derive(Debug, Default)]
pub(crate) struct Logins {
    /// In order.
    ids: Vec<UserId>,
    last_id: UserId,
}

impl Logins {
    /// Whether that user has been removed or replaced. Zero is revoked while there is any user.
    pub(crate) fn is_revoked(&self, id: UserId) -> bool {
        match id {
            0 => !self.ids.is_empty(),
            _ => id <= self.last_id && self.ids.binary_search(&id).is_err(),
        }
    }
}

/// A command or query that no client's session can make.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Adds a user, or replaces the one of that name and logs its connections out.
    SetUser(User),
    /// Removes the user of that name.
    RemoveUser(String),
    /// Sets or lifts the quota.
    SetQuota(Option<u64>),
    /// A query for the rules, with all users or only the one of that name.
    Show(Option<String>),
}

impl Order {
    /// The bytes to propose, or to query with.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, program::ORDER_HEADER.to_vec()).expect("an order is plain data")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&program::ORDER_HEADER)?).ok()
    }
}

/// What an [`Order`] is answered with.
#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    /// The rules after it.
    pub rules: Rules,
    /// Whether there are any users, shown or not.
    pub has_users: bool,
}

impl Receipt {
    /// Reads a reply, which may be a refusal.
    pub fn decode(reply: &[u8]) -> Result<Self, String> {
        postcard::from_bytes(reply)
            .unwrap_or_else(|_| Err("the cluster holds no Redis keyspace".into()))
    }
}

impl Rules {
    /// The users.
    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.users.iter().map(|(_, user)| user)
    }

    pub(crate) fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub(crate) fn logins(&self) -> Logins {
        Logins { ids: self.users.iter().map(|(id, _)| *id).collect(), last_id: self.last_id }
    }

    fn user(&self, id: UserId) -> Option<&User> {
        let at = self.users.binary_search_by_key(&id, |(id, _)| *id).ok()?;
        Some(&self.users[at].1)
    }

    pub(crate) fn is_read_only(&self, id: UserId) -> bool {
        self.user(id).is_some_and(|user| user.is_read_only)
    }

    pub(crate) fn into_first_user(self) -> Option<(UserId, User)> {
        self.users.into_iter().next()
    }

    pub(crate) fn obey(&mut self, order: &Order) -> Result<(), String> {
        let mut remove = |name: &str| self.users.extract_if(.., |it| it.1.name == name).count();
        match order {
            Order::SetUser(user) => {
                if user.name.is_empty() || !user.name.bytes().all(|byte| byte.is_ascii_graphic()) {
                    return Err("a user's name is ASCII, without spaces".into());
                }
                if postcard::to_stdvec(user).is_ok_and(|bytes| bytes.len() > USER_BYTES_MAX) {
                    return Err("a user's name and prefixes are longer than 1,900 bytes".into());
                }
                if remove(&user.name) == 0 && self.users.len() == USERS_MAX {
                    return Err(format!("a cluster has at most {USERS_MAX} users"));
                }
                self.last_id += 1;
                self.users.push((self.last_id, user.clone()));
            }
            Order::RemoveUser(name) if remove(name) == 0 => {
                return Err(format!("there is no user {name:?}"));
            }
            Order::SetQuota(quota) => self.quota = *quota,
            Order::RemoveUser(_) | Order::Show(_) => {}
        }
        Ok(())
    }

    pub(crate) fn reply(&self, order: &Order, outcome: Result<(), String>) -> Vec<u8> {
        let is_shown = |user: &User| matches!(order, Order::Show(name) if name.as_ref().is_none_or(|it| *it == user.name));
        let users = self.users.iter().filter(|(_, user)| is_shown(user)).cloned().collect();
        let receipt = Receipt { rules: Self { users, ..*self }, has_users: self.has_users() };
        postcard::to_stdvec(&outcome.map(|()| receipt)).expect("a receipt is plain data")
    }

    pub(crate) fn permit(&self, id: UserId, command: &Command, words: &[&[u8]]) -> Outcome {
        if id == 0 && !self.has_users() {
            return Ok(());
        }
        self.user(id).ok_or(NO_AUTH)?.permit(command, words)
    }

    pub(crate) fn check_quota(&self, effect: Effect) -> Outcome {
        match effect == Effect::Grow && self.quota.is_some_and(|quota| self.used_bytes > quota) {
            true => {
                Err(CommandError::new("OOM command not allowed when the data is over its quota."))
            }
            false => Ok(()),
        }
    }
}

impl User {
    fn permit(&self, command: &Command, words: &[&[u8]]) -> Outcome {
        let is_confined = !self.prefixes.is_empty();
        if (self.is_read_only && command.effect != Effect::None)
            || (is_confined && command.keys.reach_further(words))
        {
            let why = format!(" has no permissions to run the '{}' command", command.name);
            return Err(CommandError::quoting("NOPERM User ", self.name.as_bytes(), &why));
        }
        // A prefix that has a pattern's characters would let a pattern match more than it.
        let fits = |prefix: &&String| {
            command.name != "psubscribe" || !prefix.contains(['*', '?', '[', '\\'])
        };
        let is_within =
            |key: &[u8]| self.prefixes.iter().filter(fits).any(|it| key.starts_with(it.as_bytes()));
        match command.keys {
            keys if !is_confined || keys.among(words).into_iter().all(is_within) => Ok(()),
            Keys::Channels { .. } => {
                Err(CommandError::new("NOPERM No permissions to access a channel"))
            }
            _ => Err(CommandError::new("NOPERM No permissions to access a key")),
        }
    }
}
