//! Which keys a command may touch, as far as its words say.

use super::table::{Command, Handler, Keys, SessionCommand};
use crate::keyspace::{DbIndex, KeySet, Keyspace};

impl Command {
    /// For a script these are the keys that it declares.
    pub(crate) fn footprint(&self, words: &[&[u8]], db: DbIndex, keyspace: &Keyspace) -> KeySet {
        let named =
            || KeySet::keys(db, self.keys.among(words).iter().map(|key| keyspace.hash(key)));
        let is_db_option = |word: &&[u8]| word.eq_ignore_ascii_case(b"DB");
        match (self.handler, self.keys) {
            (Handler::Session(SessionCommand::Watch), _) => named(),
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
