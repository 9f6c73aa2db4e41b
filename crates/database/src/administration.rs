//! The commands that only the administrator and the servers can make.
//!
//! ```text
//! command:  1 | 0 | an AdminCommand, encoded with postcard
//! ```

use std::sync::Arc;

use hedgerow_machine::Version;
use hedgerow_redis::{EvictionPolicy, Keyspace, SimpleUser, User, UserRules};
use serde::{Deserialize, Serialize};

use crate::quota::{Quota, QuotaSetting};

const HEADER: [u8; 2] = [1, 0];

/// A command or query that no client's session can make.
#[derive(Debug, Serialize, Deserialize)]
pub enum AdminCommand {
    /// Adds a user, or replaces the one of that name and logs its connections out.
    SetUser(SimpleUser),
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
    /// Applies rules to users, who are added if need be. Either all the changes are made, or none.
    ChangeUsers(Vec<UserRules>),
    /// Grants or takes a user's right to change the users, the quota and eviction.
    SetAdministrator {
        /// The user.
        name: String,
        /// Whether it has the right from now on.
        is_administrator: bool,
    },
    /// Chooses which keys are removed at the quota.
    SetEviction(EvictionPolicy),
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
    /// The users that were asked for.
    pub users: Vec<Arc<User>>,
    /// Whether there are any users, shown or not.
    pub has_users: bool,
    /// Whether clients are refused until they log in.
    pub requires_login: bool,
    /// Which keys are removed at the quota.
    pub eviction: EvictionPolicy,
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

impl AdminCommand {
    pub(crate) fn apply(
        &self,
        redis: &mut Keyspace,
        quota: &mut Quota,
        version: Version,
    ) -> Result<(), String> {
        match self {
            Self::SetUser(user) => redis.users_mut().replace(user.clone())?,
            Self::RemoveUser(name) => {
                if !redis.users_mut().remove(name.as_bytes()) {
                    return Err(format!("there is no user {name:?}"));
                }
            }
            Self::SetQuota(bytes) => quota.setting = QuotaSetting::of(*bytes, version),
            Self::SetAutoQuota => quota.setting = QuotaSetting::Auto,
            Self::Show(_) | Self::ShowLost | Self::DeleteLost => {}
            _ if version < Version::V2 => return Err("the cluster is still at version 1".into()),
            Self::ChangeUsers(changes) => redis.users_mut().change(changes)?,
            Self::SetAdministrator { name, is_administrator } => {
                redis.users_mut().set_administrator(name, *is_administrator)?
            }
            Self::SetEviction(policy) => redis.set_eviction_policy(*policy),
        }
        Ok(())
    }

    /// The reply, once it has had this `outcome`.
    pub(crate) fn reply(
        &self,
        outcome: Result<(), String>,
        redis: &Keyspace,
        quota: &Quota,
        Contents { used_bytes, lost_keys, lost }: Contents,
    ) -> Vec<u8> {
        let users = redis.users();
        let overview = Overview {
            users: match self {
                Self::Show(None) => users.all().to_vec(),
                Self::Show(Some(name)) => {
                    users.named(name.as_bytes()).into_iter().cloned().collect()
                }
                _ => Vec::new(),
            },
            has_users: !users.all().is_empty(),
            requires_login: users.require_login(),
            eviction: redis.eviction_policy(),
            quota: quota.bytes(),
            used_bytes,
            quota_setting: quota.setting,
            lost_keys,
            lost,
        };
        postcard::to_stdvec(&outcome.map(|()| overview)).expect("an overview is plain data")
    }
}
