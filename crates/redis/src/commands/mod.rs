//! The commands that run on the keyspace.

mod error;
mod expiry;
mod keys;
mod lcs;
mod strings;
mod table;

pub(crate) use self::error::{CommandError, Outcome};
pub(crate) use self::table::{COMMANDS, Command, Handler, SessionCommand, find};
use crate::budget::Budget;
use crate::keyspace::Millis;
use crate::number::parse_integer;

/// One use of a command, whose arity has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) name: &'static str,
    /// The words after the name.
    pub(crate) args: &'a [&'a [u8]],
    pub(crate) now: Millis,
    pub(crate) budget: &'a Budget,
}

pub(crate) fn integer(word: &[u8]) -> Result<i64, CommandError> {
    parse_integer(word).ok_or(CommandError::NOT_INTEGER)
}

/// An option's name in capitals, for matching; empty if it is too long to be one.
pub(crate) fn keyword(word: &[u8]) -> smallvec::SmallVec<[u8; 24]> {
    word.iter().filter(|_| word.len() <= 24).map(u8::to_ascii_uppercase).collect()
}
