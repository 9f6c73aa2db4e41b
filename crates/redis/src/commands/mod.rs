//! The commands that run on the keyspace.

mod bitfield;
mod bits;
pub(crate) mod catalogue;
mod channels;
mod dumps;
mod expiry;
mod field_expiry;
mod footprint;
mod geo;
mod hashes;
mod hyperloglogs;
mod importing;
mod keys;
mod lcs;
mod libraries;
mod lists;
mod objects;
mod picking;
mod popping;
mod producers;
mod scan;
mod scripts;
mod set_options;
mod sets;
mod settings;
mod sort;
mod sorted;
mod streams;
mod strings;
mod table;
pub(crate) mod topology;
mod users;
mod words;

use hedgerow_machine::Version;

pub(crate) use self::channels::{Confirmations, send_message, subscribe};
pub(crate) use self::scripts::{cache_script, callable_from_script};
pub(crate) use self::table::{
    Argument, CATEGORIES, Command, Effect, Handler, KeyAccess, Keys, SessionCommand, find,
    find_by_full_name,
};
pub(crate) use self::words::{database, integer, keyword};
use crate::budget::Budget;
use crate::error::CommandError;
use crate::keyspace::registrations::Turn;
use crate::keyspace::{DbIndex, Millis};
use crate::random::Random;
use crate::share::Share;
use crate::users::User;

/// One use of a command, whose arity has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) name: &'static str,
    /// The words after the name.
    pub(crate) args: &'a [&'a [u8]],
    pub(crate) now: Millis,
    /// What turns log time into a date. Only log time is stored, and clients see only dates.
    pub(crate) date_offset: Millis,
    /// The cluster version under which the command was logged, or the query is answered.
    pub(crate) version: Version,
    pub(crate) user: &'a User,
    pub(crate) db: DbIndex,
    pub(crate) budget: &'a Budget,
    pub(crate) random: Random,
    /// Only where the command may block.
    pub(crate) turn: Option<&'a Turn<'a>>,
}

impl<'a> Call<'a> {
    fn date_of(self, time: Millis) -> Millis {
        time.saturating_add(self.date_offset)
    }

    fn time_of(self, date: Millis) -> Millis {
        date.saturating_sub(self.date_offset)
    }

    /// For a date by another server's clock, which may be ahead. Nothing can have happened in the future.
    fn past_time_of(self, date: Millis) -> Millis {
        self.time_of(date).clamp(0, self.now)
    }

    fn share(self) -> Share {
        Share::of(self.user.is_read_only(), self.version)
    }

    /// The arguments from `first` on, two by two.
    fn pairs(self, first: usize) -> Result<&'a [[&'a [u8]; 2]], CommandError> {
        match self.args[first..].as_chunks() {
            (pairs, []) => Ok(pairs),
            _ => Err(CommandError::arity(self.name)),
        }
    }
}
