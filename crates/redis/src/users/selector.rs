//! One set of rights: commands, and the databases, keys and channels that those may use.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::command_rules::CommandRules;
use super::patterns::{Patterns, charge};
use crate::budget::{Budget, cost};
use crate::commands::{self, Handler, KeyAccess, Keys, SessionCommand};
use crate::error::CommandError;
use crate::keyspace::DbIndex;
use crate::migration::follows_valkey;
use crate::permissions::{Denial, INVALIDATION_CHANNEL, Reason, Request, SWITCH_CHANNEL};

/// Any user may listen to these, since a member says on them only what concerns the listener. go-redis asks for
/// the first two together.
const OPEN_CHANNELS: [&[u8]; 3] = [SWITCH_CHANNEL, b"+replica-reconf-done", INVALIDATION_CHANNEL];

/// The default one allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Selector {
    pub(crate) commands: CommandRules,
    pub(super) keys: Patterns,
    pub(super) channels: Patterns,
    /// `None` stands for all.
    pub(super) databases: Option<BTreeSet<u32>>,
}

impl Request<'_, '_> {
    /// Whether it needs no rule. A member is its own sentinel, and Valkey's sentinels have users of their own.
    fn is_open_to_all(self) -> bool {
        use SessionCommand::{Auth, Hello, Quit, Reset, Sentinel};
        matches!(self.command.handler, Handler::Session(Auth | Hello | Quit | Reset | Sentinel))
            // Version 1 refused a kill only as it ran, so the transaction around it still wrote.
            || (self.command.is_kill() && !follows_valkey(self.version))
    }
}

impl Selector {
    pub(super) fn unrestricted() -> Self {
        Self {
            commands: CommandRules::uniform(true),
            keys: Patterns::all(),
            channels: Patterns::all(),
            databases: None,
        }
    }

    #[inline]
    pub(super) fn is_unrestricted(&self) -> bool {
        self.commands.is_all()
            && self.keys.is_all
            && self.channels.is_all
            && self.databases.is_none()
    }

    pub(super) fn denial_of<'a>(
        &self,
        request: Request<'_, 'a>,
        budget: &Budget,
    ) -> Result<Option<Denial<'a>>, CommandError> {
        let Request { command, words, .. } = request;
        charge(budget, cost::CUT + words.len())?;
        if request.is_open_to_all() {
            return Ok(None);
        }
        if let Some(denial) = self.denied_database(request) {
            return Ok(Some(denial));
        }
        if !self.commands.allow(command, words) {
            return Ok(Some(Denial::of_command(Reason::Command, request)));
        }
        match command.keys {
            Keys::Channels { .. } => self.denied_channel(request, budget),
            _ if self.keys.is_all => Ok(None),
            _ => self.denied_key(request, budget),
        }
    }

    fn denied_database<'a>(&self, request: Request<'_, 'a>) -> Option<Denial<'a>> {
        let (Request { command, words, db, .. }, allowed) = (request, self.databases.as_ref()?);
        let is_denied = |db: DbIndex| !allowed.contains(&db.into());
        let named = match command.name {
            "select" | "swapdb" => words[1..].to_vec(),
            "move" => words[2..].to_vec(),
            "copy" => {
                let options = words[3..].windows(2);
                options.filter(|it| it[0].eq_ignore_ascii_case(b"DB")).map(|it| it[1]).collect()
            }
            _ => Vec::new(),
        };
        if let Some(word) = named.into_iter().find(|it| commands::database(it).is_ok_and(is_denied))
        {
            return Some(Denial { reason: Reason::Database, position: 0, object: word });
        }
        let uses_own = command.uses_database() && command.name != "swapdb";
        (command.name == "flushall" || (uses_own && is_denied(db))).then_some(Denial {
            reason: Reason::Database,
            position: 0,
            object: words[0],
        })
    }

    fn denied_key<'a>(
        &self,
        request: Request<'_, 'a>,
        budget: &Budget,
    ) -> Result<Option<Denial<'a>>, CommandError> {
        let Request { command, words, version, .. } = request;
        let lookup =
            command.keys.lookup_option(words).filter(|_| !self.keys.may_read_all_under(b""));
        if lookup.is_some() && !follows_valkey(version) {
            return Ok(Some(Denial::of_command(Reason::Command, request)));
        }
        for (position, key) in command.keys.among(words).into_iter().enumerate() {
            if !self.keys.allow(key, command.key_access(words, position), budget)? {
                return Ok(Some(Denial { reason: Reason::Key, position, object: key }));
            }
        }
        Ok(lookup.map(|option| Denial { reason: Reason::Lookup, position: 0, object: option }))
    }

    fn denied_channel<'a>(
        &self,
        Request { command, words, version, .. }: Request<'_, 'a>,
        budget: &Budget,
    ) -> Result<Option<Denial<'a>>, CommandError> {
        let is_modern = follows_valkey(version);
        if self.channels.is_all || (is_modern && command.name.ends_with("unsubscribe")) {
            return Ok(None);
        }
        for (position, channel) in command.keys.among(words).into_iter().enumerate() {
            let is_allowed = match command.name {
                "subscribe" if is_modern && OPEN_CHANNELS.contains(&channel) => true,
                "psubscribe" => self.channels.allow_pattern(channel, budget)?,
                _ => self.channels.allow(channel, KeyAccess::ALL, budget)?,
            };
            if !is_allowed {
                return Ok(Some(Denial { reason: Reason::Channel, position, object: channel }));
            }
        }
        Ok(None)
    }
}
