//! Who may log in, and with which rights. The rules are those of Valkey's access control lists (ACLs).

mod command_rules;
mod file;
mod passwords;
mod patterns;
mod rules;
mod selector;
mod simple;
mod user;

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

pub use self::file::read_acl_file;
pub use self::passwords::Passwords;
pub use self::rules::UserRules;
pub(crate) use self::selector::Selector;
pub use self::simple::SimpleUser;
use self::user::Losses;
pub use self::user::User;

/// Stands for a user until it is removed or replaced. Zero stands for a client that has not logged in.
pub type UserId = u32;

/// The user that `AUTH` with a password alone logs in as.
pub(crate) const DEFAULT_USER: &str = "default";

const USERS_MAX: usize = 4096;
const USER_BYTES_MAX: usize = 64 << 10;

/// Every checkpoint has all the users. Simple ones are bounded by their number alone, as under version 1.
const ALL_USERS_BYTES_MAX: usize = 16 << 20;

/// All the users. While there are none, every client may do anything but administer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Users {
    /// Ordered by id.
    all: Vec<Arc<User>>,
    /// The highest id that any user has had.
    last_id: UserId,
    /// The id of the default user, if that is on and needs no password.
    anonymous_id: Option<UserId>,
    /// What they take in a snapshot.
    bytes: usize,
}

impl Users {
    /// The users as version 1 stored them.
    pub fn of_version_1(users: Vec<(UserId, SimpleUser)>, last_id: UserId) -> Self {
        let all = Vec::from_iter(
            users.into_iter().map(|(id, user)| Arc::new(User { id, ..user.into() })),
        );
        let bytes = all.iter().map(|user| user.stored_bytes()).sum();
        Self { all, last_id, anonymous_id: None, bytes }
    }

    /// In the order of their ids.
    pub fn all(&self) -> &[Arc<User>] {
        &self.all
    }

    /// The user of that name.
    pub fn named(&self, name: &[u8]) -> Option<&Arc<User>> {
        self.all.iter().find(|user| user.name.as_bytes() == name)
    }

    /// Whose rights a client has that has logged in with this id. It is nobody if the client must log in.
    #[inline]
    pub(crate) fn get(&self, id: UserId) -> Option<&Arc<User>> {
        let id = match id {
            0 if self.all.is_empty() => return Some(Self::anybody()),
            0 => self.anonymous_id?,
            id => id,
        };
        self.all.binary_search_by_key(&id, |user| user.id).ok().map(|at| &self.all[at])
    }

    /// The user that every client is while there are none.
    pub(crate) fn anybody() -> &'static Arc<User> {
        static ANYBODY: LazyLock<Arc<User>> = LazyLock::new(|| User::unrestricted().into());
        &ANYBODY
    }

    /// Whether clients are refused until they log in.
    pub fn require_login(&self) -> bool {
        self.get(0).is_none()
    }

    /// Whether that user has been removed or replaced. One that is yet to be added has not.
    pub(crate) fn is_revoked(&self, id: UserId) -> bool {
        id <= self.last_id && self.get(id).is_none()
    }

    /// Adds a user, or replaces the one of that name. It gets a new id, which logs the old one's connections out.
    pub fn replace(&mut self, user: SimpleUser) -> Result<(), String> {
        user.check()?;
        self.put(user.into())
    }

    /// Applies rules to users, who are added if need be. Their connections stay logged in. Either all the
    /// changes are made, or none.
    pub fn change(&mut self, changes: &[UserRules]) -> Result<(), String> {
        let mut changed = self.clone();
        for UserRules { name, rules } in changes {
            let mut user = match changed.named(name) {
                Some(user) => User::clone(user),
                None => User::without_rights(name)?,
            };
            user.apply_rules(rules)?;
            changed.put(user)?;
        }
        if changed.bytes > ALL_USERS_BYTES_MAX.max(self.bytes) {
            return Err("all users together may take 16 MiB".into());
        }
        *self = changed;
        Ok(())
    }

    /// Grants or takes the right to administer. While there are no users, `default` stands for every client.
    pub fn set_administrator(&mut self, name: &str, is_administrator: bool) -> Result<(), String> {
        let user = match self.named(name.as_bytes()) {
            None if self.all.is_empty() && name == DEFAULT_USER && is_administrator => {
                Self::anybody()
            }
            user => user.ok_or_else(|| format!("there is no user {name:?}"))?,
        };
        self.put(User { is_administrator, ..User::clone(user) })
    }

    /// Returns whether there was such a user.
    pub fn remove(&mut self, name: &[u8]) -> bool {
        let Some(at) = self.all.iter().position(|user| user.name.as_bytes() == name) else {
            return false;
        };
        let user = self.all.remove(at);
        self.bytes -= user.stored_bytes();
        self.anonymous_id.take_if(|id| *id == user.id);
        true
    }

    /// Puts `user` in the place of the one of its name, if there is one. It gets an id unless it has one.
    fn put(&mut self, mut user: User) -> Result<(), String> {
        let (old, bytes) = (self.named(user.name.as_bytes()), user.stored_bytes());
        if bytes > USER_BYTES_MAX {
            return Err("a user's name, passwords and rules may take 64 KiB".into());
        }
        if old.is_none() && self.all.len() == USERS_MAX {
            return Err(format!("a cluster has at most {USERS_MAX} users"));
        }
        if let Some(old) = old.filter(|old| old.id == user.id) {
            user.losses = Losses {
                of_channels: old.losses.of_channels + u64::from(!user.keeps_channels_of(old)),
                of_keys: old.losses.of_keys + u64::from(!user.keeps_keys_of(old)),
            };
        }
        self.remove(user.name.as_bytes());
        if user.id == 0 {
            self.last_id += 1;
            user.id = self.last_id;
        }
        if user.name == DEFAULT_USER && user.is_enabled && user.passwords.takes_any {
            self.anonymous_id = Some(user.id);
        }
        self.bytes += user.stored_bytes();
        let at = self.all.partition_point(|other| other.id < user.id);
        self.all.insert(at, user.into());
        Ok(())
    }
}
