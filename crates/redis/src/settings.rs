//! The settings that clients can change. They are replicated, so each holds on every member and across restarts.

use std::ops::{Index, RangeInclusive};

use hedgerow_machine::SlowLog;
use serde::{Deserialize, Serialize};

use crate::error::CommandError;
use crate::keyspace::{Classes, EvictionPolicy, Measure, Ranking};
use crate::number::parse_integer;

const NOTIFICATIONS: &str = "notify-keyspace-events";
const POLICY: &str = "maxmemory-policy";

/// The quota. The database keeps it, since it covers etcd's keys too.
pub(crate) const MAXMEMORY: &str = "maxmemory";

/// Only an administrator may change these, since they can delete data or the record of refusals.
const GUARDED: [&str; 6] =
    [MAXMEMORY, POLICY, "maxmemory-samples", "lfu-log-factor", "lfu-decay-time", "acllog-max-len"];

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
    DenialLogLength,
    EvictionSamples,
    FrequencyLogFactor,
    FrequencyDecayMinutes,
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
const NUMBERS: [Definition; 13] = [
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
    define(&["acllog-max-len"], LOG_LENGTHS, 128),
    define(&["maxmemory-samples"], 1..=64, 5),
    define(&["lfu-log-factor"], 0..=i32::MAX as i64, 10),
    define(&["lfu-decay-time"], 0..=i32::MAX as i64, 1),
];

/// The values of them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) notifications: Classes,
    pub(crate) eviction: EvictionPolicy,
    numbers: [i64; NUMBERS.len()],
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            notifications: Classes::default(),
            eviction: EvictionPolicy::default(),
            numbers: NUMBERS.map(|it| it.default),
        }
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
        named.chain([
            (NOTIFICATIONS, self.notifications.to_string()),
            (POLICY, self.eviction.name().into()),
        ])
    }

    pub(crate) fn is_guarded(name: &[u8]) -> bool {
        GUARDED.iter().any(|own| name.eq_ignore_ascii_case(own.as_bytes()))
    }

    /// What the policy of eviction needs to know of each key's use.
    #[inline]
    pub(crate) fn measure(&self) -> Option<Measure> {
        match self.eviction.ranking? {
            Ranking::LeastRecentlyUsed => Some(Measure::Recency),
            Ranking::LeastFrequentlyUsed => Some(Measure::Frequency {
                log_factor: self[Number::FrequencyLogFactor] as u64,
                decay_minutes: self[Number::FrequencyDecayMinutes],
            }),
            Ranking::Random | Ranking::EarliestDeadline => None,
        }
    }
}

/// What a CONFIG SET comes to.
pub(crate) struct Update {
    pub(crate) settings: Settings,
    /// The value for [`MAXMEMORY`], if it has one.
    pub(crate) quota: Option<u64>,
}

impl Update {
    /// Sets each of the names to its value.
    pub(crate) fn of(settings: Settings, pairs: &[[&[u8]; 2]]) -> Result<Self, CommandError> {
        let (mut update, mut names_set) = (Self { settings, quota: None }, Vec::new());
        for &[name, value] in pairs {
            let is_named = |own: &&str| name.eq_ignore_ascii_case(own.as_bytes());
            let number = NUMBERS.iter().position(|it| it.names.iter().any(is_named));
            let own_name = number.map(|at| NUMBERS[at].names[0]);
            let own_name =
                own_name.or([NOTIFICATIONS, POLICY, MAXMEMORY].into_iter().find(is_named));
            let own_name = own_name.ok_or_else(|| unknown(name))?;
            if names_set.contains(&own_name) {
                return Err(refusal(name, "duplicate parameter"));
            }
            names_set.push(own_name);
            update.set(own_name, number, value).map_err(|why| refusal(name, &why))?;
        }
        Ok(update)
    }

    fn set(&mut self, name: &str, number: Option<usize>, value: &[u8]) -> Result<(), String> {
        let Settings { notifications, eviction, numbers } = &mut self.settings;
        match (number, name) {
            (Some(at), _) => numbers[at] = number_within(value, &NUMBERS[at].range)?,
            (None, POLICY) => *eviction = String::from_utf8_lossy(value).parse()?,
            (None, MAXMEMORY) => {
                self.quota = Some(size(value).ok_or("argument must be a memory value")?)
            }
            (None, _) => {
                let why = "Invalid event class character. Use 'Ag$lshzxeKEtmdn'.";
                *notifications = Classes::parse(value).ok_or(why)?;
            }
        }
        Ok(())
    }
}

/// A number of bytes, in which `k` is 1,000 and `kb` is 1,024.
fn size(word: &[u8]) -> Option<u64> {
    let (digits, unit) = word.split_at(word.iter().take_while(|it| it.is_ascii_digit()).count());
    let units = [
        ("", 1),
        ("b", 1),
        ("k", 1000),
        ("kb", 1 << 10),
        ("m", 1_000_000),
        ("mb", 1 << 20),
        ("g", 1_000_000_000),
        ("gb", 1 << 30),
    ];
    let (_, factor) = units.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name.as_bytes()))?;
    str::from_utf8(digits).ok()?.parse::<u64>().ok()?.checked_mul(*factor)
}

fn number_within(word: &[u8], range: &RangeInclusive<i64>) -> Result<i64, String> {
    let number = parse_integer(word).ok_or("argument couldn't be parsed into an integer")?;
    let why =
        || format!("argument must be between {} and {} inclusive", range.start(), range.end());
    range.contains(&number).then_some(number).ok_or_else(why)
}
