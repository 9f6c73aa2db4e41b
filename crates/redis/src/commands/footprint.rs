//! Which keys a command may touch, as far as its words say.

use super::table::{Command, Handler, Keys, SessionCommand};
use crate::error::Outcome;
use crate::keyspace::{Database, DbIndex, KeySet, Keyspace};

impl Command {
    /// Refuses a command that names a lost key of `db`, unless it deletes that. A script's commands are checked
    /// as it calls them.
    pub(crate) fn check_keys_not_lost(&self, words: &[&[u8]], db: &Database) -> Outcome {
        let is_exempt = matches!(self.name, "del" | "unlink")
            || matches!(self.handler, Handler::Script(_) | Handler::Session(_))
            || matches!(self.keys, Keys::Channels { .. });
        match is_exempt {
            true => Ok(()),
            // The copy may go to another database, and is checked there.
            false if self.name == "copy" => db.check_not_lost(words[1]),
            false => self.keys.among(words).iter().try_for_each(|key| db.check_not_lost(key)),
        }
    }

    /// For a script these are the keys that it declares.
    pub(crate) fn footprint(&self, words: &[&[u8]], db: DbIndex, keyspace: &Keyspace) -> KeySet {
        let named =
            || KeySet::keys(db, self.keys.among(words).iter().map(|key| keyspace.hash(key)));
        let is_db_option = |word: &&[u8]| word.eq_ignore_ascii_case(b"DB");
        match (self.handler, self.keys) {
            (Handler::Session(SessionCommand::Watch), _) => named(),
            (Handler::Session(SessionCommand::Sync), _) => KeySet::EVERYTHING,
            (Handler::Session(_) | Handler::ReadAll(_), _)
            | (_, Keys::None | Keys::Channels { .. }) => KeySet::NOTHING,
            (Handler::WriteAll(_), _) => match self.name {
                "copy" if !words[3..].iter().any(is_db_option) => named(),
                "copy" | "move" => named().in_every_database(),
                "flushdb" => KeySet::database(db),
                _ => KeySet::EVERYTHING,
            },
            (_, keys) if keys.reach_further(words) => KeySet::database(db),
            _ => named(),
        }
    }
}
