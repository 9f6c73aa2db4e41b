//! Holding each command against its caller's rights and the quota, which the database keeps.
//!
//! A command is checked as it runs. So a change counts at once on every member, for connections that are
//! open too.

use hedgerow_machine::Version;

use crate::commands::{Command, Effect, Keys};
use crate::error::{CommandError, Outcome};
use crate::migration::follows_valkey;
use crate::users::{User, UserId};

pub(crate) const NO_AUTH: CommandError = CommandError::new("NOAUTH Authentication required.");

pub(crate) const SWITCH_CHANNEL: &[u8] = b"+switch-master";
pub(crate) const INVALIDATION_CHANNEL: &[u8] = b"__redis__:invalidate";

/// Any user may listen to these, since a member says on them only what concerns the listener.
const OPEN_CHANNELS: [&[u8]; 2] = [SWITCH_CHANNEL, INVALIDATION_CHANNEL];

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

/// What the database allows while one program runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy<'a> {
    /// The users, ordered by id. While there are none, anybody may do anything.
    pub users: &'a [(UserId, User)],
    /// Whether commands may add data.
    pub room: Room,
}

impl<'a> Policy<'a> {
    pub(crate) fn user(self, id: UserId) -> Option<&'a User> {
        let at = self.users.binary_search_by_key(&id, |(id, _)| *id).ok()?;
        Some(&self.users[at].1)
    }

    pub(crate) fn is_read_only(self, id: UserId) -> bool {
        self.user(id).is_some_and(|user| user.is_read_only)
    }

    pub(crate) fn is_confined(self, id: UserId) -> bool {
        self.user(id).is_some_and(|user| !user.prefixes.is_empty())
    }

    pub(crate) fn permit(
        self,
        id: UserId,
        command: &Command,
        words: &[&[u8]],
        version: Version,
    ) -> Outcome {
        if id == 0 && self.users.is_empty() {
            return Ok(());
        }
        self.user(id).ok_or(NO_AUTH)?.permit(command, words, version)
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

pub(crate) fn refusal_of(user: &str, command: &str) -> CommandError {
    let why = format!(" has no permissions to run the '{command}' command");
    CommandError::quoting("NOPERM User ", user.as_bytes(), &why)
}

impl User {
    fn permit(&self, command: &Command, words: &[&[u8]], version: Version) -> Outcome {
        let is_confined = !self.prefixes.is_empty();
        if (self.is_read_only && command.effect != Effect::None)
            || (is_confined && (command.keys.reach_further(words) || command.is_config_set()))
        {
            return Err(refusal_of(&self.name, command.name));
        }
        // A prefix that has a pattern's characters would let a pattern match more than it.
        let fits = |prefix: &&String| {
            command.name != "psubscribe" || !prefix.contains(['*', '?', '[', '\\'])
        };
        let is_within =
            |key: &[u8]| self.prefixes.iter().filter(fits).any(|it| key.starts_with(it.as_bytes()));
        let is_open = |name: &[u8]| {
            matches!(command.name, "subscribe" | "unsubscribe")
                && OPEN_CHANNELS.contains(&name)
                && follows_valkey(version)
        };
        match command.keys {
            keys if !is_confined
                || keys.among(words).into_iter().all(|it| is_within(it) || is_open(it)) =>
            {
                Ok(())
            }
            Keys::Channels { .. } => {
                Err(CommandError::new("NOPERM No permissions to access a channel"))
            }
            _ => Err(CommandError::new("NOPERM No permissions to access a key")),
        }
    }
}
