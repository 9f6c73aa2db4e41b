//! Holding each command against its caller's rights and the quota.
//!
//! A command is checked as it runs. So a change counts at once on every member, for connections that are
//! open too.

use std::sync::Arc;

use hedgerow_machine::Version;

use crate::commands::{Command, Effect};
use crate::error::{CommandError, Outcome, QUOTED_BYTES_MAX};
use crate::keyspace::DbIndex;
use crate::settings::Settings;
use crate::users::{User, UserId, Users};

pub(crate) const NO_AUTH: CommandError = CommandError::new("NOAUTH Authentication required.");

pub(crate) const SWITCH_CHANNEL: &[u8] = b"+switch-master";
pub(crate) const INVALIDATION_CHANNEL: &[u8] = b"__redis__:invalidate";

/// Whether there is room for more data, or why not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Room {
    /// There is.
    #[default]
    Enough,
    /// The data takes more than its quota.
    OverQuota,
    /// The members that have disk space make no quorum.
    DisksFull,
}

/// What is allowed while one program runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy<'a> {
    /// As they were when it began.
    pub(crate) users: &'a Arc<Users>,
    pub(crate) room: Room,
}

impl<'a> Policy<'a> {
    #[inline]
    pub(crate) fn user(self, id: UserId) -> Result<&'a User, CommandError> {
        self.users.get(id).map(|user| &**user).ok_or(NO_AUTH)
    }

    pub(crate) fn is_read_only(self, id: UserId) -> bool {
        self.user(id).is_ok_and(User::is_read_only)
    }

    pub(crate) fn check_quota(self, effect: Effect) -> Outcome {
        match self.room {
            Room::OverQuota if effect == Effect::Grow => {
                Err(CommandError::new("OOM command not allowed when the data is over its quota."))
            }
            Room::DisksFull if effect == Effect::Grow => {
                Err(CommandError::new("OOM command not allowed when the disks are full."))
            }
            _ => Ok(()),
        }
    }
}

/// One use of a command, as rights see it.
#[derive(Clone, Copy)]
pub(crate) struct Request<'w, 'a> {
    pub(crate) command: &'w Command,
    pub(crate) words: &'w [&'a [u8]],
    /// The selected database.
    pub(crate) db: DbIndex,
    pub(crate) version: Version,
}

impl Request<'_, '_> {
    /// Whether only an administrator may make it.
    pub(crate) fn administers(self) -> bool {
        match self.command.is_config_set() {
            true => self.words[2..].iter().step_by(2).any(|name| Settings::is_guarded(name)),
            false => self.command.may_administer(),
        }
    }
}

/// What a user lacks. They are in the order in which a request is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    Login,
    Database,
    Command,
    Key,
    Channel,
    /// SORT would read keys that it does not name.
    Lookup,
    Administering,
}

/// Why a request is refused.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Denial<'a> {
    pub(crate) reason: Reason,
    /// How many keys or channels before it were allowed.
    pub(crate) position: usize,
    /// The command, database, key, channel or option.
    pub(crate) object: &'a [u8],
}

impl Denial<'_> {
    pub(crate) fn of_command(reason: Reason, request: Request<'_, '_>) -> Self {
        Self { reason, position: 0, object: request.command.name.as_bytes() }
    }

    pub(crate) fn is_as_far_as(self, other: Self) -> bool {
        (self.reason, self.position) >= (other.reason, other.position)
    }

    /// What the client is told. It names no key or channel, since errors end up in logs.
    pub(crate) fn error(self, user: &User) -> CommandError {
        match self.reason {
            Reason::Login => {
                CommandError::new("WRONGPASS invalid username-password pair or user is disabled.")
            }
            Reason::Database => CommandError::new("NOPERM No permissions to access database"),
            Reason::Key => CommandError::new("NOPERM No permissions to access a key"),
            Reason::Channel => CommandError::new("NOPERM No permissions to access a channel"),
            Reason::Lookup => CommandError::joining(&[b"ERR ", &self.explain(user)]),
            Reason::Command | Reason::Administering => {
                CommandError::joining(&[b"NOPERM ", &self.explain(user)])
            }
        }
    }

    /// What ACL DRYRUN says.
    pub(crate) fn explain(self, user: &User) -> Vec<u8> {
        let name = &user.name[..user.name.floor_char_boundary(QUOTED_BYTES_MAX)];
        let lacks = |what: &str| format!("User {name} has no permissions to {what}");
        let (before, after) = match self.reason {
            Reason::Database => (lacks("access database "), ""),
            Reason::Login | Reason::Command => (lacks("run the '"), "' command"),
            Reason::Key => (lacks("access the '"), "' key"),
            Reason::Channel => (lacks("access the '"), "' channel"),
            Reason::Lookup => {
                (String::new(), " option of SORT denied due to insufficient ACL permissions.")
            }
            Reason::Administering => (
                lacks("run the '"),
                "' command: users, the quota and eviction need the right that `hedgerow user grant` gives",
            ),
        };
        [before.as_bytes(), self.object, after.as_bytes()].concat()
    }
}
