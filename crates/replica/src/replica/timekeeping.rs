//! Keeping the steady clock and the date in step with the peers and the log.

use hedgerow_consensus::{BLOCK_AHEAD_MAX, Engine, MemberId};

use super::Replica;
use crate::clock::ClockSample;
use crate::control::Control;
use crate::journal::Record;
use crate::{LogTime, RequestId, StateMachine};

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

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// As of the last call.
    pub fn clock_state(&self) -> ClockState {
        let is_logged =
            self.journal.is_synced(self.clock_write) && self.clock.is_anchored(self.time);
        match self.clock.read(self.time) {
            _ if self.clock.is_guess() => ClockState::Guessing,
            reading if is_logged => ClockState::Logged(reading),
            reading => ClockState::Known(reading),
        }
    }

    /// Keeps the clock from falling far behind what has been applied.
    pub(super) fn follow_log_time(&mut self) {
        // A member that lies, or whose clock runs fast, can stamp a little ahead. If that raised the
        // others' clocks, it could drag the whole cluster along.
        let margin = BLOCK_AHEAD_MAX + 2 * self.round_time.unwrap_or_default();
        self.clock.raise_to(self.applier.log_time().before(margin), self.time);
    }

    pub(super) fn steer_clock(&mut self) {
        self.clock.steer(self.epoch.seat, &self.peers.clock_samples(self.time.now), self.time);
        if let Some(anchor) = self.clock.take_anchor(self.time) {
            self.clock_write = self.log(Record::Clock(anchor));
        }
    }

    fn date(&self) -> LogTime {
        self.clock.read(self.time).shifted(self.applier.agenda().date_offset)
    }

    /// The microseconds by which the wall clock of a peer, or of this member, is ahead of the date.
    pub(super) fn clock_skew(&self, peer: Option<MemberId>) -> i64 {
        let skew = |sample: ClockSample| sample.skew(self.time, self.date());
        match peer {
            // A member that lags may not have the latest offset.
            _ if self.clock.is_guess() || !self.readiness.is_caught_up() => 0,
            Some(peer) => self.peers.clock_sample(peer).map_or(0, skew),
            None => self.time.wall.lead_over(self.date()),
        }
    }

    /// Proposes to step the date, if a quorum's wall clocks have long disagreed with it.
    pub(super) fn watch_date(&mut self) {
        let (seat, now) = (self.epoch.seat, self.time.now);
        let voters = seat.others().iter().filter(|&peer| self.peers.is_reachable(peer, now));
        let skews = Vec::from_iter(voters.map(Some).chain([None]).map(|it| self.clock_skew(it)));
        if let Some(step) = self.date_watch.observe(seat, &skews, now).filter(|_| seat.is_voter()) {
            tracing::warn!(
                seconds = step as f64 / 1e6,
                "a quorum's wall clocks have stepped, so the date follows; durations do not"
            );
            let from = self.applier.agenda().date_offset;
            let to = from.saturating_add(step);
            self.submit(RequestId::OWN, &Control::SetDateOffset { from, to });
        }
    }
}
