//! What a member counts of its own clients' commands. None of it is replicated.
//!
//! A command's time runs from when its session has read it until the reply is there, so it includes the wait for a quorum.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use hedgerow_machine::SlowLog;

use crate::denials::{DenialLog, Refusal};
use crate::permissions::Reason;
use crate::settings::{Number, Settings};

/// Each power of two has this many bits' worth of buckets, so a percentile is at most an eighth too high.
const PRECISION_BITS: u32 = 3;

/// Scripts can make up codes, so further ones are not listed.
const ERROR_CODES_MAX: usize = 128;
const ERROR_CODE_BYTES_MAX: usize = 32;

/// How many seconds with delays are kept, as in Valkey.
const DELAYS_MAX: usize = 160;

/// How many calls have taken how many microseconds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram(Vec<u64>);

impl Histogram {
    #[inline]
    fn add(&mut self, micros: u64, calls: u64) {
        let shift = micros.max(1).ilog2().saturating_sub(PRECISION_BITS);
        let bucket = ((u64::from(shift) << PRECISION_BITS) + (micros >> shift)) as usize;
        if self.0.len() <= bucket {
            self.0.resize(bucket + 1, 0);
        }
        self.0[bucket] += calls;
    }

    /// The highest time of each bucket that has any calls, with how many took no longer.
    pub(crate) fn cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        (0_u64..).zip(&self.0).filter(|(_, calls)| **calls > 0).scan(0, |total, (bucket, calls)| {
            let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
            *total += calls;
            Some((((bucket - (shift << PRECISION_BITS) + 1) << shift) - 1, *total))
        })
    }

    pub(crate) fn percentile(&self, percent: f64) -> u64 {
        let wanted = self.0.iter().sum::<u64>() as f64 * percent / 100.0;
        self.cumulative().find(|&(_, calls)| calls as f64 >= wanted).map_or(0, |(micros, _)| micros)
    }
}

/// The counts of one command.
#[derive(Clone, Debug, Default)]
pub(crate) struct CommandCounts {
    pub(crate) calls: u64,
    /// Commands that were answered together share their time.
    pub(crate) time: Duration,
    /// How many the session refused to run.
    pub(crate) rejected: u64,
    pub(crate) failed: u64,
    /// Here each has the whole time.
    pub(crate) latencies: Histogram,
}

/// All that CONFIG RESETSTAT starts again.
#[derive(Clone, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) commands: foldhash::HashMap<&'static str, CommandCounts>,
    pub(crate) errors: BTreeMap<String, u64>,
    pub(crate) error_replies: u64,
    pub(crate) connections: u64,
    pub(crate) rejected_connections: u64,
    pub(crate) received_bytes: u64,
    pub(crate) sent_bytes: u64,
    pub(crate) denials: Denials,
    /// What others had counted by then.
    pub(crate) base: Totals,
}

/// How often rights have been refused, by what for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Denials {
    pub(crate) logins: u64,
    pub(crate) databases: u64,
    pub(crate) commands: u64,
    pub(crate) keys: u64,
    pub(crate) channels: u64,
}

/// Counts that are kept elsewhere, and never start again there.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) commands: u64,
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) expired_keys: u64,
    pub(crate) expired_fields: u64,
    pub(crate) evicted_keys: u64,
    pub(crate) cut_off_clients: u64,
}

/// The longest time that a command took within one second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// Since the Unix epoch.
    pub(crate) second: u64,
    pub(crate) millis: u64,
}

/// The delays that have reached `latency-monitor-threshold`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Delays {
    pub(crate) latest: VecDeque<Delay>,
    pub(crate) longest_millis: u64,
    pub(crate) total_millis: u64,
    pub(crate) count: u64,
}

/// The three logs of COMMANDLOG.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogKind {
    Slow,
    LargeRequest,
    LargeReply,
}

/// The rate of something that is counted, over the latest whole second.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rate {
    second: u64,
    in_that_second: u64,
    in_the_one_before: u64,
}

impl Rate {
    #[inline]
    pub(crate) fn add(&mut self, count: u64, now: Duration) {
        if now.as_secs() > self.second {
            *self =
                Self { second: now.as_secs(), in_that_second: 0, in_the_one_before: self.at(now) };
        }
        self.in_that_second += count;
    }

    pub(crate) fn at(&self, now: Duration) -> u64 {
        match now.as_secs().saturating_sub(self.second) {
            0 => self.in_the_one_before,
            1 => self.in_that_second,
            _ => 0,
        }
    }
}

/// All of a member's statistics, with the settings that govern them.
#[derive(Debug, Default)]
pub(crate) struct Statistics {
    pub(crate) settings: Settings,
    pub(crate) counts: Counts,
    pub(crate) delays: Delays,
    pub(crate) denial_log: DenialLog,
    pub(crate) command_rate: Rate,
    pub(crate) input_rate: Rate,
    pub(crate) output_rate: Rate,
    /// How long after the member's start a session last counted anything.
    pub(crate) latest_time: Duration,
    /// In the order of [`LogKind`].
    logs: [Arc<SlowLog>; 3],
}

impl Statistics {
    pub(crate) fn log(&self, kind: LogKind) -> &Arc<SlowLog> {
        &self.logs[kind as usize]
    }

    /// Takes the log to which the member's workers add.
    pub(crate) fn share_slow_log(&mut self, log: &Arc<SlowLog>) {
        if !Arc::ptr_eq(self.log(LogKind::Slow), log) {
            self.logs[LogKind::Slow as usize] = log.clone();
            self.follow_settings(self.settings);
        }
    }

    /// No command that runs in the log comes near the default threshold, so only workers add to the slow log. Under a
    /// lower one the sessions do instead, for every command.
    pub(crate) fn sessions_slow_threshold(&self) -> Option<Duration> {
        self.slow_threshold().filter(|&it| it < SlowLog::THRESHOLD)
    }

    fn slow_threshold(&self) -> Option<Duration> {
        u64::try_from(self.settings[Number::SlowMicros]).ok().map(Duration::from_micros)
    }

    pub(crate) fn follow_settings(&mut self, settings: Settings) {
        self.settings = settings;
        self.denial_log.truncate(settings[Number::DenialLogLength] as usize);
        let for_workers =
            self.slow_threshold().filter(|_| self.sessions_slow_threshold().is_none());
        let lengths =
            [Number::SlowLogLength, Number::LargeRequestLogLength, Number::LargeReplyLogLength];
        for (log, length) in self.logs.iter().zip(lengths) {
            log.set_limits(for_workers.unwrap_or(Duration::MAX), settings[length] as usize);
        }
    }

    /// Counts `calls` of one command, each of which has taken `latency` and has a `share` of that.
    #[inline]
    pub(crate) fn count_calls(
        &mut self,
        name: &'static str,
        calls: u32,
        latency: Duration,
        share: Duration,
    ) {
        let counts = self.counts.commands.entry(name).or_default();
        counts.calls += u64::from(calls);
        counts.time += share * calls;
        counts.latencies.add(latency.as_micros() as u64, calls.into());
    }

    /// Counts an error reply, whose `text` starts with its code.
    pub(crate) fn count_error(&mut self, text: &[u8]) {
        let Counts { errors, error_replies, .. } = &mut self.counts;
        let code = text.split(u8::is_ascii_whitespace).next().unwrap_or_default();
        let is_code = (1..=ERROR_CODE_BYTES_MAX).contains(&code.len())
            && code.iter().all(u8::is_ascii_uppercase);
        let code = str::from_utf8(code).ok().filter(|_| is_code).unwrap_or("ERR");
        *error_replies += 1;
        if errors.len() < ERROR_CODES_MAX || errors.contains_key(code) {
            *errors.entry(code.into()).or_default() += 1;
        }
    }

    /// Counts a refusal for lack of rights, and keeps it for ACL LOG.
    pub(crate) fn log_refusal(&mut self, refusal: Refusal, client: String, date: Duration) {
        let Denials { logins, databases, commands, keys, channels } = &mut self.counts.denials;
        *match refusal.reason {
            Reason::Login => logins,
            Reason::Database => databases,
            Reason::Command | Reason::Administering => commands,
            Reason::Key | Reason::Lookup => keys,
            Reason::Channel => channels,
        } += 1;
        self.denial_log.add(refusal, client, date);
        self.denial_log.truncate(self.settings[Number::DenialLogLength] as usize);
    }

    pub(crate) fn is_delay(&self, latency: Duration) -> bool {
        (1..=latency.as_millis() as i64).contains(&self.settings[Number::LatencyMillis])
    }

    pub(crate) fn note_delay(&mut self, delay: Delay) {
        let Delays { latest, longest_millis, total_millis, count } = &mut self.delays;
        *longest_millis = delay.millis.max(*longest_millis);
        *total_millis += delay.millis;
        *count += 1;
        match latest.back_mut().filter(|last| last.second == delay.second) {
            Some(last) => last.millis = last.millis.max(delay.millis),
            None => latest.push_back(delay),
        }
        if latest.len() > DELAYS_MAX {
            latest.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_never_too_low_and_at_most_an_eighth_too_high() {
        for micros in (0..3000).chain([1 << 40]) {
            let mut histogram = Histogram::default();
            histogram.add(micros, 3);
            histogram.add(2 * micros + 20, 1);
            assert!(
                (micros..=micros + micros / 8).contains(&histogram.percentile(75.0)),
                "{micros}"
            );
            assert!(histogram.percentile(76.0) >= 2 * micros + 20);
        }
    }
}
