//! The users and the quota, and the commands that only the administrator and the servers can make.
//!
//! ```text
//! command:  1 | 0 | an AdminCommand, encoded with postcard
//! ```

use hedgerow_machine::Version;
use hedgerow_redis::{Logins, User, UserId};
use serde::{Deserialize, Serialize};

use crate::quota::{Quota, QuotaSetting};

const HEADER: [u8; 2] = [1, 0];

const USERS_MAX: usize = 4096;
const USER_BYTES_MAX: usize = 2048;

/// A command or query that no client's session can make.
#[derive(Debug, Serialize, Deserialize)]
pub enum AdminCommand {
    /// Adds a user, or replaces the one of that name and logs its connections out.
    SetUser(User),
    /// Removes the user of that name.
    RemoveUser(String),
    /// Sets or lifts the quota.
    SetQuota(Option<u64>),
    /// A query for an [`Overview`], with all users or only the one of that name.
    Show(Option<String>),
    /// Goes back to the quota that follows the disks.
    SetAutoQuota,
    /// A query for an [`Overview`] with the lost keys.
    ShowLost,
    /// Deletes lost keys. Some may be left for the next, if there are very many.
    DeleteLost,
}

impl AdminCommand {
    /// The bytes to propose, or to query with.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, HEADER.to_vec()).expect("a command is plain data")
    }

    /// Whether it changes nothing.
    pub fn is_query(&self) -> bool {
        matches!(self, Self::Show(_) | Self::ShowLost)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&HEADER)?).ok()
    }
}

/// What an [`AdminCommand`] is answered with.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    /// The users that were asked for, with their ids.
    pub users: Vec<(UserId, User)>,
    /// Whether there are any users, shown or not.
    pub has_users: bool,
    /// Beyond this many bytes, commands that could add data are refused.
    pub quota: Option<u64>,
    /// The size of the keys and values, with a fixed amount for each key.
    pub used_bytes: u64,
    /// Where the quota comes from.
    pub quota_setting: QuotaSetting,
    /// How many keys were damaged on every member, and have not been deleted. A range of unknown keys counts as one.
    pub lost_keys: u64,
    /// A line of text for each of the first of them, if they were asked for.
    pub lost: Vec<String>,
}

/// What an [`Overview`] tells of the keyspaces.
pub(crate) struct Contents {
    pub(crate) used_bytes: u64,
    pub(crate) lost_keys: u64,
    pub(crate) lost: Vec<String>,
}

impl Overview {
    /// Reads a reply, which may be a refusal.
    pub fn decode(reply: &[u8]) -> Result<Self, String> {
        postcard::from_bytes(reply)
            .unwrap_or_else(|_| Err("the cluster holds no Redis keyspace".into()))
    }
}

/// Who may log in, and how much may be stored.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Administration {
    /// Ordered by id.
    pub(crate) users: Vec<(UserId, User)>,
    last_id: UserId,
    pub(crate) quota: Quota,
}

/// An [`Administration`] as version 1 stored it.
#[derive(Deserialize)]
pub(crate) struct AdministrationV1 {
    users: Vec<(UserId, User)>,
    last_id: UserId,
    quota: Option<u64>,
}

impl From<AdministrationV1> for Administration {
    fn from(AdministrationV1 { users, last_id, quota }: AdministrationV1) -> Self {
        let mut administration = Self { users, last_id, quota: Quota::default() };
        administration.quota.setting = quota_setting(quota, Version::V1);
        administration
    }
}

/// Version 1 did not store whether a quota had been lifted or never set, so both count as the latter.
fn quota_setting(bytes: Option<u64>, version: Version) -> QuotaSetting {
    let none = if version < Version::V2 { QuotaSetting::Auto } else { QuotaSetting::Lifted };
    bytes.map_or(none, QuotaSetting::Fixed)
}

impl Administration {
    pub(crate) fn logins(&self) -> Logins {
        let confined = self.users.iter().filter(|(_, user)| !user.prefixes.is_empty());
        Logins {
            ids: self.users.iter().map(|(id, _)| *id).collect(),
            last_id: self.last_id,
            prefixes: confined.map(|(id, user)| (*id, user.prefixes.clone())).collect(),
        }
    }

    pub(crate) fn apply(&mut self, command: &AdminCommand, version: Version) -> Result<(), String> {
        let mut remove =
            |name: &str| self.users.extract_if(.., |(_, user)| user.name == name).count();
        match command {
            AdminCommand::SetUser(user) => {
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
            AdminCommand::RemoveUser(name) if remove(name) == 0 => {
                return Err(format!("there is no user {name:?}"));
            }
            AdminCommand::SetQuota(bytes) => self.quota.setting = quota_setting(*bytes, version),
            AdminCommand::SetAutoQuota => self.quota.setting = QuotaSetting::Auto,
            AdminCommand::RemoveUser(_)
            | AdminCommand::Show(_)
            | AdminCommand::ShowLost
            | AdminCommand::DeleteLost => {}
        }
        Ok(())
    }

    /// The reply to a command that has had this `outcome`.
    pub(crate) fn reply(
        &self,
        command: &AdminCommand,
        outcome: Result<(), String>,
        Contents { used_bytes, lost_keys, lost }: Contents,
    ) -> Vec<u8> {
        let is_shown = |user: &User| match command {
            AdminCommand::Show(name) => name.as_ref().is_none_or(|name| *name == user.name),
            _ => false,
        };
        let overview = Overview {
            users: self.users.iter().filter(|(_, user)| is_shown(user)).cloned().collect(),
            has_users: !self.users.is_empty(),
            quota: self.quota.bytes(),
            used_bytes,
            quota_setting: self.quota.setting,
            lost_keys,
            lost,
        };
        postcard::to_stdvec(&outcome.map(|()| overview)).expect("an overview is plain data")
    }
}
