//! The users, as the database shows them to the keyspace and the sessions.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Stands for one user with one password. Zero stands for a client that has not logged in.
pub type UserId = u32;

/// One who may log in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// `default` is the one that `AUTH` with a password alone logs in as.
    pub name: String,
    /// A salted hash, which only the server reads.
    pub password_hash: String,
    /// Whether it may not write.
    pub is_read_only: bool,
    /// If there are any, it may only name keys and channels that start with one.
    pub prefixes: Vec<String>,
}

/// The logins that hold at one point of the log.
#[derive(Clone, Debug, Default)]
pub struct Logins {
    /// The ids of the users, in order.
    pub ids: Vec<UserId>,
    /// The highest id that any user has had.
    pub last_id: UserId,
    /// Those of the users who have any.
    pub prefixes: BTreeMap<UserId, Vec<String>>,
}

impl Logins {
    /// Whether that user may hear of every key that starts with `prefix`.
    pub(crate) fn covers(&self, id: UserId, prefix: &[u8]) -> bool {
        let is_within = |own: &Vec<String>| own.iter().any(|it| prefix.starts_with(it.as_bytes()));
        id <= self.last_id && !self.is_revoked(id) && self.prefixes.get(&id).is_none_or(is_within)
    }

    /// Whether that user has been removed or replaced. Zero is revoked while there is any user.
    pub(crate) fn is_revoked(&self, id: UserId) -> bool {
        match id {
            0 => !self.ids.is_empty(),
            _ => id <= self.last_id && self.ids.binary_search(&id).is_err(),
        }
    }
}
