//! The cluster's steady clock, on which every duration is measured.
//!
//! Each member advances its own copy by its machine's uptime, which no step of a wall clock moves.
//! Heartbeats carry the copies, and each member steers its own to where a quorum's are. A member
//! logs how its copy relates to the uptime, so a restart loses nothing. After its machine reboots it
//! has only a guess, from how far its wall clock has advanced, and takes the time from any voter that
//! has kept it. Guesses count only when no voter within reach has.

mod dates;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{Instant, QuorumConfig};
use hedgerow_machine::LogTime;

use crate::interface::Time;
use crate::protocol::{ClockAnchor, ClockReport, ClockSource};

pub(crate) use self::dates::DateWatch;
/// A copy that no quorum has steered for this long may have drifted, and yields to those that one has.
const STEERING_LASTS: Duration = Duration::from_secs(10);

/// How long a member waits for the other voters, who may have kept the time, before a guess counts.
const GUESS_DELAY: Duration = Duration::from_secs(1);

/// The anchor is logged again once it is this far off.
const ANCHOR_ERROR_MAX_MICROS: u64 = 20_000;

/// A peer's report, which was made at most one round trip before it arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockSample {
    pub(crate) report: ClockReport,
    /// This machine's uptime when it arrived.
    pub(crate) arrived: Instant,
    pub(crate) round_trip: Duration,
}

impl ClockSample {
    /// What the peer's clocks may show now. Of the possible values this takes the one nearest to
    /// `expected`, which keeps a slow link from passing for a wrong clock.
    fn estimate(&self, reading: LogTime, time: Time, expected: LogTime) -> LogTime {
        let earliest = reading.after(time.uptime.now - self.arrived);
        expected.clamp(earliest, earliest.after(self.round_trip))
    }

    /// The microseconds by which the peer's wall clock is ahead of `date`.
    pub(crate) fn skew(&self, time: Time, date: LogTime) -> i64 {
        self.estimate(self.report.wall, time, date).lead_over(date)
    }
}

impl ClockAnchor {
    fn at(time: Time, steady: LogTime) -> Self {
        let Time { uptime, wall, .. } = time;
        Self { machine_boot: uptime.machine_boot, uptime: uptime.now, wall, steady }
    }

    /// `None` once the machine has rebooted.
    fn by_uptime(&self, time: Time) -> Option<LogTime> {
        let is_same_boot =
            time.uptime.machine_boot == self.machine_boot && time.uptime.now >= self.uptime;
        is_same_boot.then(|| self.steady.after(time.uptime.now - self.uptime))
    }

    /// Only the wall clock's advance counts, so one that was always wrong does no harm.
    fn by_wall_clock(&self, time: Time) -> LogTime {
        self.steady.shifted(time.wall.lead_over(self.wall))
    }
}

/// This member's copy of the steady clock.
#[derive(Debug)]
pub(crate) struct Clock {
    /// What the clock counts on from.
    base: ClockAnchor,
    /// Whether it counts by the wall clock, for want of an uptime that goes with the base.
    is_guess: bool,
    /// The log shows that the clock has reached this.
    floor: LogTime,
    logged: Option<ClockAnchor>,
    steered_at: Option<Instant>,
    /// Since when this member has had only a guess, and has reached a quorum.
    guessing_since: Option<Instant>,
}

impl Clock {
    /// `date_offset` serves a member that has never logged an anchor.
    pub(crate) fn recover(logged: Option<ClockAnchor>, date_offset: i64, time: Time) -> Self {
        let first_guess = || ClockAnchor::at(time, time.wall.shifted(date_offset.saturating_neg()));
        Self {
            base: logged.unwrap_or_else(first_guess),
            is_guess: logged.is_none_or(|anchor| anchor.by_uptime(time).is_none()),
            floor: LogTime::default(),
            logged,
            steered_at: None,
            guessing_since: None,
        }
    }

    /// Whether the clock is only a guess, by which nothing may be stamped or read.
    pub(crate) fn is_guess(&self) -> bool {
        self.is_guess
    }

    pub(crate) fn read(&self, time: Time) -> LogTime {
        match self.base.by_uptime(time).filter(|_| !self.is_guess) {
            Some(reading) => reading,
            None => {
                let last_logged = self.logged.map(|anchor| anchor.steady).unwrap_or_default();
                self.base.by_wall_clock(time).max(last_logged).max(self.floor)
            }
        }
    }

    pub(crate) fn report(&self, time: Time) -> ClockReport {
        let source = match self.steered_at {
            _ if self.is_guess => ClockSource::WallClock,
            Some(steered_at) if time.now - steered_at < STEERING_LASTS => ClockSource::Quorum,
            _ => ClockSource::Uptime,
        };
        ClockReport { wall: time.wall, steady: self.read(time), source }
    }

    /// Goes on from `floor` if the clock is behind it. Otherwise nothing would expire until the
    /// clock had caught up with the log.
    pub(crate) fn raise_to(&mut self, floor: LogTime, time: Time) {
        self.floor = self.floor.max(floor);
        if !self.is_guess && self.read(time) < floor {
            self.base = ClockAnchor::at(time, floor);
        }
    }

    /// Sets the clock by the `samples` of the other voters that this member reaches.
    pub(crate) fn steer(&mut self, quorums: QuorumConfig, samples: &[ClockSample], time: Time) {
        let own = self.report(time);
        let estimate = |sample: &ClockSample| ClockReport {
            steady: sample.estimate(sample.report.steady, time, own.steady),
            ..sample.report
        };
        let reports = samples.iter().map(estimate).chain(quorums.is_voter().then_some(own));
        let reports = Vec::from_iter(reports);
        let best = quorums.credible_high(reports.iter().map(|report| report.source));
        let Some(best) = best.filter(|_| reports.len() >= quorums.quorum()) else {
            self.guessing_since = None;
            return;
        };
        let readings = match self.is_guess {
            true => self.readings_for_guess(quorums, &reports, best, time.now),
            false => self.readings_for_known(&reports, best),
        };
        let Some(readings) = readings else { return };
        self.base = ClockAnchor::at(time, agree(quorums, &readings, own.steady));
        (self.is_guess, self.steered_at) = (false, Some(time.now));
    }

    /// What a clock that is known follows, given the `best` source that is credible.
    fn readings_for_known(
        &self,
        reports: &[ClockReport],
        best: ClockSource,
    ) -> Option<Vec<LogTime>> {
        // A copy that is behind the log is wrong, and its member has yet to find that out.
        let usable = reports.iter().filter(|it| it.source >= best && it.steady >= self.floor);
        (best > ClockSource::WallClock).then(|| usable.map(|it| it.steady).collect())
    }

    /// What replaces a guess, unless it is better to wait for more voters.
    fn readings_for_guess(
        &mut self,
        quorums: QuorumConfig,
        reports: &[ClockReport],
        best: ClockSource,
        now: Instant,
    ) -> Option<Vec<LogTime>> {
        // Byzantine members are outvoted only by number, so every voter that has kept the time counts.
        let best = if quorums.max_byzantine() > 0 { best.min(ClockSource::Uptime) } else { best };
        let usable = reports.iter().filter(|it| it.source >= best);
        let readings = Vec::from_iter(usable.map(|it| it.steady.max(self.floor)));
        let is_certain =
            best > ClockSource::WallClock && readings.len() > 2 * quorums.max_byzantine();
        let has_waited = now - *self.guessing_since.get_or_insert(now) >= GUESS_DELAY;
        (is_certain || has_waited || reports.len() == quorums.size()).then_some(readings)
    }

    /// Whether the anchor that was logged last would give the next boot this clock.
    pub(crate) fn is_anchored(&self, time: Time) -> bool {
        let is_near = |other: LogTime| {
            other.lead_over(self.read(time)).unsigned_abs() <= ANCHOR_ERROR_MAX_MICROS
        };
        self.logged.is_some_and(|anchor| {
            anchor.by_uptime(time).is_some_and(is_near) && is_near(anchor.by_wall_clock(time))
        })
    }

    /// An anchor to log, if the last one no longer holds.
    pub(crate) fn take_anchor(&mut self, time: Time) -> Option<ClockAnchor> {
        let is_due = !self.is_guess && !self.is_anchored(time);
        is_due.then(|| *self.logged.insert(ClockAnchor::at(time, self.read(time))))
    }

    pub(crate) fn logged_anchor(&self) -> Option<ClockAnchor> {
        self.logged
    }
}

/// The time that `readings` agree on. When in doubt it is the earlier, since a late expiry does
/// less harm than an early one.
fn agree(quorums: QuorumConfig, readings: &[LogTime], own: LogTime) -> LogTime {
    let readings = || readings.iter().copied();
    if quorums.max_byzantine() == 0 {
        return quorums.quorum_high(readings()).or(readings().min()).unwrap_or(own);
    }
    // Some honest clock is at least `low`, and some at most `high`. With enough readings the two
    // cross, and `low` then lies between two honest clocks.
    let (low, high) =
        (quorums.credible_high(readings()), quorums.credible_high(readings().map(Reverse)));
    match low.zip(high) {
        Some((low, Reverse(high))) => own.min(high).max(low),
        None => own,
    }
}
