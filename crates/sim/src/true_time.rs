//! The time checker: it holds log time to the true time, which only the simulator knows.
//!
//! A deadline is its command's log time plus a duration. It comes too soon or too late if log time
//! gains on the true time or falls behind it. So the *lead* of one over the other must stay within
//! a range. That begins as nothing, and widens only when a member that has lost the time takes it
//! up again, by as much as it then cannot know.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::time::Duration;

use hedgerow_machine::LogTime;
use siphasher::sip::SipHasher13;

/// The true time at which every simulation starts.
const START: LogTime = LogTime::from_micros(1_800_000_000_000_000);

/// For rounding, and for HotStuff's blocks, each of which is a microsecond after its parent.
const TOLERANCE_MICROS: i64 = 1000;

/// Voters accept a block whose time is off by up to their longest timer, which a liar can use.
const TOLERANCE_AMONG_LIARS_MICROS: i64 = 20_000_000;

/// The true date, that long after the start.
pub(crate) fn date_at(now: Duration) -> LogTime {
    START.after(now)
}

/// The bounds within which log time must lie, and what has broken them.
#[derive(Debug)]
pub(crate) struct TimeChecker {
    pub(crate) now: Duration,
    /// In microseconds.
    lead: RangeInclusive<i64>,
    pub(crate) has_liars: bool,
    /// When each command was first handed to a member, by its hash.
    submitted: BTreeMap<u64, Duration>,
    pub(crate) finding: Option<String>,
}

impl Default for TimeChecker {
    fn default() -> Self {
        let (now, has_liars, submitted, finding) = Default::default();
        Self { now, lead: 0..=0, has_liars, submitted, finding }
    }
}

fn lead_of(time: LogTime, now: Duration) -> i64 {
    time.as_micros() as i64 - date_at(now).as_micros() as i64
}

fn hash_of(command: &[u8]) -> u64 {
    let mut hasher = SipHasher13::new();
    command.hash(&mut hasher);
    hasher.finish()
}

impl TimeChecker {
    fn report_if_over(&mut self, micros: i64, what: &str) {
        let tolerance =
            if self.has_liars { TOLERANCE_AMONG_LIARS_MICROS } else { TOLERANCE_MICROS };
        if micros > tolerance {
            let (now, by) = (self.now, Duration::from_micros(micros as u64));
            self.finding.get_or_insert_with(|| format!("at {now:?}, log time {what} by {by:?}"));
        }
    }

    /// A member's clock was a guess, and now has this `reading`. It may be off by `doubt`.
    pub(crate) fn on_clock_set(&mut self, reading: LogTime, doubt: Duration) {
        let (&low, &high, doubt) = (self.lead.start(), self.lead.end(), doubt.as_micros() as i64);
        let lead = lead_of(reading, self.now).clamp(low - doubt, high + doubt);
        self.lead = low.min(lead)..=high.max(lead);
    }

    pub(crate) fn on_submitted(&mut self, command: &[u8]) {
        self.submitted.entry(hash_of(command)).or_insert(self.now);
    }

    /// A batch has its time before it is applied.
    pub(crate) fn on_batch(&mut self, time: LogTime) {
        self.report_if_over(lead_of(time, self.now) - self.lead.end(), "has leapt ahead");
    }

    /// A command has its time after it was submitted.
    pub(crate) fn on_command(&mut self, command: &[u8], time: LogTime) {
        if let Some(&submitted) = self.submitted.get(&hash_of(command)) {
            self.report_if_over(self.lead.start() - lead_of(time, submitted), "has fallen behind");
        }
    }
}
