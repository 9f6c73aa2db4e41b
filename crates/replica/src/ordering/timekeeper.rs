//! Keeping the steady clock and the date in step with the peers and the log.

use std::time::Duration;

use hedgerow_consensus::{BLOCK_AHEAD_MAX, MemberIndex, QuorumConfig, WriteId};
use hedgerow_machine::LogTime;

use super::clock::{Clock, ClockSample, DateWatch};
use super::services::Services;
use crate::interface::Time;
use crate::protocol::{ClockReport, Control, ControlState, Record};

/// How well a member knows the steady clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockState {
    /// It has only its wall clock to go by, and waits for its peers.
    Guessing,
    /// The clock shows this.
    Known(LogTime),
    /// The clock shows this, and would after a restart on the same boot of its machine.
    Logged(LogTime),
}

impl ClockState {
    /// What the clock shows, unless that is a guess.
    pub fn reading(self) -> Option<LogTime> {
        match self {
            Self::Guessing => None,
            Self::Known(reading) | Self::Logged(reading) => Some(reading),
        }
    }
}

/// This member's copy of the steady clock, and its watch on the date.
pub(super) struct Timekeeper {
    clock: Clock,
    /// The write that holds the clock's latest anchor.
    write: WriteId,
    date_watch: DateWatch,
}

impl Timekeeper {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, write: WriteId::default(), date_watch: DateWatch::default() }
    }

    pub(super) fn read(&self, time: Time) -> LogTime {
        self.clock.read(time)
    }

    /// Whether the clock is only a guess, by which nothing may be stamped or read.
    pub(super) fn is_guess(&self) -> bool {
        self.clock.is_guess()
    }

    pub(super) fn report(&self, time: Time) -> ClockReport {
        self.clock.report(time)
    }

    pub(super) fn state(&self, Services { journal, time, .. }: &Services) -> ClockState {
        let is_logged = journal.is_synced(self.write) && self.clock.is_anchored(*time);
        match self.clock.read(*time) {
            _ if self.clock.is_guess() => ClockState::Guessing,
            reading if is_logged => ClockState::Logged(reading),
            reading => ClockState::Known(reading),
        }
    }

    /// Keeps the clock from falling far behind what has been delivered.
    pub(super) fn follow_log_time(&mut self, log_time: LogTime, round_time: Duration, time: Time) {
        // A member that lies, or whose clock runs fast, can stamp a little ahead. If that raised the
        // others' clocks, it could drag the whole cluster along.
        self.clock.raise_to(log_time.before(BLOCK_AHEAD_MAX + 2 * round_time), time);
    }

    /// Sets the clock by the other voters', and logs it if it has moved.
    pub(super) fn steer(&mut self, quorums: QuorumConfig, services: &mut Services) {
        self.clock.steer(quorums, &services.peers.clock_samples(services.now()), services.time);
        if let Some(anchor) = self.clock.take_anchor(services.time) {
            self.write = services.log(&Record::Clock(anchor));
        }
    }

    pub(super) fn log_live_records(&self, services: &mut Services) {
        if let Some(anchor) = self.clock.logged_anchor() {
            services.log(&Record::Clock(anchor));
        }
    }

    /// The microseconds by which the wall clock of a peer, or of this member, is ahead of the date.
    pub(super) fn skew(
        &self,
        peer: Option<MemberIndex>,
        date_offset: i64,
        services: &Services,
    ) -> i64 {
        let date = self.clock.read(services.time).shifted(date_offset);
        let skew = |sample: ClockSample| sample.skew(services.time, date);
        match peer {
            // A member that lags may not have the latest offset.
            _ if self.clock.is_guess() || !services.readiness.is_caught_up() => 0,
            Some(peer) => services.peers.clock_sample(peer).map_or(0, skew),
            None => services.time.wall.lead_over(date),
        }
    }

    /// The command that steps the date, if a quorum's wall clocks have long disagreed with it.
    pub(super) fn watch_date(
        &mut self,
        quorums: QuorumConfig,
        state: &ControlState,
        services: &Services,
    ) -> Option<Control> {
        let (now, date_offset) = (services.now(), state.date_offset);
        let moved = state.date_motions.get(&quorums.me()).map(|to| to.saturating_sub(date_offset));
        let peers = quorums.others().iter().filter(|&peer| services.peers.is_reachable(peer, now));
        let voters = peers.map(Some).chain([None]);
        let skews = Vec::from_iter(voters.map(|voter| self.skew(voter, date_offset, services)));
        let step =
            self.date_watch.observe(quorums, &skews, moved, now).filter(|_| quorums.is_voter())?;
        tracing::warn!(
            seconds = step as f64 / 1e6,
            "a quorum's wall clocks have stepped, so the date follows; durations do not"
        );
        Some(Control::SetDateOffset { from: date_offset, to: date_offset.saturating_add(step) })
    }
}
