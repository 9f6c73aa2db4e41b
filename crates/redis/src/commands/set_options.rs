//! The options that SET shares with GETEX, MSETEX, HSETEX and HGETEX.

use super::Call;
use super::expiry::Timing;
use super::words::keyword;
use crate::error::CommandError;
use crate::keyspace::Millis;
use crate::migration::follows_valkey;

/// What a command does to a deadline.
#[derive(Clone, Copy)]
pub(super) enum Lifetime<'a> {
    Keep,
    Clear,
    Set(Timing, &'a [u8]),
}

impl Lifetime<'_> {
    /// The deadline that it names, if any. Its amount must be at least `least`.
    pub(super) fn named_deadline(
        self,
        least: i64,
        call: Call<'_>,
    ) -> Result<Option<Millis>, CommandError> {
        match self {
            Self::Keep | Self::Clear => Ok(None),
            Self::Set(timing, amount) => timing.deadline_from(least, amount, call).map(Some),
        }
    }

    fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::Set(own, _), Self::Set(other, _)) => own == other,
            _ => matches!((self, other), (Self::Keep, Self::Keep) | (Self::Clear, Self::Clear)),
        }
    }
}

/// The options of one command.
#[derive(Default)]
pub(super) struct SetOptions<'a> {
    pub(super) must_exist: Option<bool>,
    pub(super) fields_must_exist: Option<bool>,
    pub(super) must_equal: Option<&'a [u8]>,
    pub(super) returns_old: bool,
    pub(super) lifetime: Option<Lifetime<'a>>,
}

impl<'a> SetOptions<'a> {
    /// An option may be repeated, but not contradicted.
    #[inline]
    pub(super) fn parse(words: &[&'a [u8]], call: Call<'_>) -> Result<Self, CommandError> {
        let (mut options, mut words) = (Self::default(), words.iter().copied());
        let only_reads_value = call.name.ends_with("getex");
        while let Some(word) = words.next() {
            let require = |option: &mut Option<bool>, value| option.replace(value) != Some(!value);
            let mut live = |new: Lifetime<'a>| {
                options.lifetime.replace(new).is_none_or(|old| old.is_like(new))
            };
            let is_valid = match (&keyword(word)[..], call.name) {
                (b"PERSIST", _) => only_reads_value && live(Lifetime::Clear),
                (b"KEEPTTL", _) => !only_reads_value && live(Lifetime::Keep),
                (name @ (b"NX" | b"XX"), _) => {
                    !only_reads_value && require(&mut options.must_exist, name == b"XX")
                }
                (name @ (b"FNX" | b"FXX"), "hsetex") => {
                    require(&mut options.fields_must_exist, name == b"FXX")
                }
                (b"GET", "set") => {
                    options.returns_old = true;
                    true
                }
                (b"IFEQ", "set") if follows_valkey(call.version) => {
                    words.next().is_some_and(|value| options.must_equal.replace(value).is_none())
                }
                (name, _) => Timing::of_option(name)
                    .zip(words.next())
                    .is_some_and(|(timing, amount)| live(Lifetime::Set(timing, amount))),
            };
            if !is_valid || (options.must_equal.is_some() && options.must_exist.is_some()) {
                return Err(CommandError::SYNTAX);
            }
        }
        Ok(options)
    }
}
