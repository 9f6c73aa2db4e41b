//! The settings that clients can change. They are replicated, so each holds on every member and across restarts.

use std::ops::{Index, RangeInclusive};

use hedgerow_machine::SlowLog;
use serde::{Deserialize, Serialize};

use crate::error::CommandError;
use crate::keyspace::Classes;
use crate::number::parse_integer;

const NOTIFICATIONS: &str = "notify-keyspace-events";

/// Each entry of a command log can take 4 KiB.
const LOG_LENGTHS: RangeInclusive<i64> = 0..=10_000;
const THRESHOLDS: RangeInclusive<i64> = -1..=i64::MAX;

/// A setting that is a number.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    IdleSeconds,
    SlowMicros,
    SlowLogLength,
    LargeRequestBytes,
    LargeRequestLogLength,
    LargeReplyBytes,
    LargeReplyLogLength,
    LatencyMillis,
    TrackedKeysMax,
}

/// What a [`Number`] is called, and what it can be.
struct Definition {
    names: &'static [&'static str],
    range: RangeInclusive<i64>,
    default: i64,
}

const fn define(
    names: &'static [&'static str],
    range: RangeInclusive<i64>,
    default: i64,
) -> Definition {
    Definition { names, range, default }
}

/// In the order of [`Number`].
const NUMBERS: [Definition; 9] = [
    define(&["timeout"], 0..=i32::MAX as i64, 0),
    define(
        &["commandlog-execution-slower-than", "slowlog-log-slower-than"],
        THRESHOLDS,
        SlowLog::THRESHOLD.as_micros() as i64,
    ),
    define(
        &["commandlog-slow-execution-max-len", "slowlog-max-len"],
        LOG_LENGTHS,
        SlowLog::LENGTH as i64,
    ),
    define(&["commandlog-request-larger-than"], THRESHOLDS, 1 << 20),
    define(&["commandlog-large-request-max-len"], LOG_LENGTHS, 128),
    define(&["commandlog-reply-larger-than"], THRESHOLDS, 1 << 20),
    define(&["commandlog-large-reply-max-len"], LOG_LENGTHS, 128),
    define(&["latency-monitor-threshold"], 0..=i64::MAX, 0),
    define(&["tracking-table-max-keys"], 0..=i64::MAX, 1_000_000),
];

/// The values of them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) notifications: Classes,
    numbers: [i64; NUMBERS.len()],
}

impl Default for Settings {
    fn default() -> Self {
        Self { notifications: Classes::default(), numbers: NUMBERS.map(|it| it.default) }
    }
}

impl Index<Number> for Settings {
    type Output = i64;

    fn index(&self, number: Number) -> &i64 {
        &self.numbers[number as usize]
    }
}

pub(crate) fn refusal(name: &[u8], why: &str) -> CommandError {
    let before = "ERR CONFIG SET failed (possibly related to argument '";
    CommandError::quoting(before, name, &format!("') - {why}"))
}

pub(crate) fn unknown(name: &[u8]) -> CommandError {
    CommandError::quoting("ERR Unknown option or number of arguments for CONFIG SET - '", name, "'")
}

impl Settings {
    /// Each name with its value.
    pub(crate) fn list(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let numbers = NUMBERS.into_iter().zip(self.numbers);
        let named = numbers
            .flat_map(|(it, value)| it.names.iter().map(move |&name| (name, value.to_string())));
        named.chain([(NOTIFICATIONS, self.notifications.to_string())])
    }

    pub(crate) fn has(name: &[u8]) -> bool {
        Self::default().list().any(|(own, _)| name.eq_ignore_ascii_case(own.as_bytes()))
    }

    /// These settings with each of the names set to its value.
    pub(crate) fn with(mut self, pairs: &[[&[u8]; 2]]) -> Result<Self, CommandError> {
        let mut is_set = [false; NUMBERS.len() + 1];
        for &[name, value] in pairs {
            let is_named = |own: &&str| name.eq_ignore_ascii_case(own.as_bytes());
            let position = NUMBERS.iter().position(|it| it.names.iter().any(is_named));
            if position.is_none() && !is_named(&NOTIFICATIONS) {
                return Err(unknown(name));
            }
            if std::mem::replace(&mut is_set[position.unwrap_or(NUMBERS.len())], true) {
                return Err(refusal(name, "duplicate parameter"));
            }
            match position {
                Some(at) => {
                    self.numbers[at] = number_within(value, &NUMBERS[at].range)
                        .map_err(|why| refusal(name, &why))?
                }
                None => {
                    let why = "Invalid event class character. Use 'Ag$lshzxeKEtmdn'.";
                    self.notifications = Classes::parse(value).ok_or_else(|| refusal(name, why))?;
                }
            }
        }
        Ok(self)
    }
}

fn number_within(word: &[u8], range: &RangeInclusive<i64>) -> Result<i64, String> {
    let number = parse_integer(word).ok_or("argument couldn't be parsed into an integer")?;
    let why =
        || format!("argument must be between {} and {} inclusive", range.start(), range.end());
    range.contains(&number).then_some(number).ok_or_else(why)
}
