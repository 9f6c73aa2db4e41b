//! A machine's clocks, and how much a member on it can know of the time.

use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_machine::LogTime;
use hedgerow_replica::{ClockState, Time, Uptime};

use super::World;
use crate::Bug;
use crate::true_time::date_at;

/// One machine's wall clock and uptime.
#[derive(Default)]
pub(super) struct Clocks {
    skew_micros: i64,
    /// Names the machine's boot, among all machines.
    machine_boot: u64,
    powered_on_at: Duration,
    /// Since when the member's disk has tied the steady clock to this boot of the machine.
    kept_since: Option<Duration>,
}

impl World {
    /// Sets a member's wall clock this many microseconds ahead of the true time.
    pub fn set_clock_skew(&mut self, member: usize, micros: i64) {
        self.note(("clock", member, micros));
        let before = std::mem::replace(&mut self.hosts[member].clocks.skew_micros, micros);
        self.clock_steps += Duration::from_micros(before.abs_diff(micros));
    }

    /// The machine has lost power, or the disk that went with it.
    pub(super) fn reboot(&mut self, member: usize) {
        self.scheduled += 1;
        let clocks = &mut self.hosts[member].clocks;
        (clocks.powered_on_at, clocks.kept_since) = (self.now, None);
        if self.setup.bug != Some(Bug::UnnoticedReboot) {
            clocks.machine_boot = self.scheduled;
        }
    }

    /// What the clocks show to a process that started at `booted_at`.
    pub(super) fn time_of(&self, member: usize, booted_at: Duration) -> Time {
        let Clocks { skew_micros, machine_boot, powered_on_at, .. } = self.hosts[member].clocks;
        let wall = date_at(self.now).as_micros().saturating_add_signed(skew_micros);
        let elapsed = match self.setup.bug {
            Some(Bug::WallClockAsUptime) => Duration::from_micros(wall),
            _ => self.now - powered_on_at,
        };
        Time {
            now: Instant::default() + (self.now - booted_at),
            wall: LogTime::from_micros(wall),
            uptime: Uptime { machine_boot, now: Instant::default() + elapsed },
        }
    }

    /// Tells the time checker when a member's clock has ceased to be a guess.
    pub(super) fn watch_clock(&mut self, member: usize, first_reading: Option<LogTime>) {
        let Some(process) = &mut self.hosts[member].process else { return };
        let (state, booted_at) = (process.replica().clock_state(), process.booted_at);
        let Some(reading) = first_reading.or(state.reading()) else { return };
        let is_news = !std::mem::replace(&mut process.knows_time, true);
        if is_news && !self.is_byzantine(member) {
            let doubt = self.doubt_of(member, booted_at);
            self.record().time.on_clock_set(reading, doubt);
        }
        if let ClockState::Logged(_) = state {
            self.hosts[member].clocks.kept_since.get_or_insert(self.now);
        }
    }

    /// How far off a member may be when it takes up the time.
    fn doubt_of(&self, member: usize, booted_at: Duration) -> Duration {
        let has_kept =
            |host: usize| self.hosts[host].clocks.kept_since.is_some_and(|it| it <= booted_at);
        if has_kept(member) {
            return Duration::ZERO;
        }
        // The steps are in a wall clock's guess once, and in the date's offset once more.
        let wall_clock_doubt = 2 * self.clock_steps;
        let status = self.status(member).expect("it is running");
        let voters =
            status.members.iter().filter(|it| it.is_voter).map(|it| it.contact.id.0 as usize);
        let guessing = voters.filter(|&voter| !has_kept(voter)).count();
        let has_liars = (0..self.hosts()).any(|host| self.is_byzantine(host));
        match has_liars || guessing + status.max_byzantine >= status.needed {
            true => wall_clock_doubt,
            // It has the time from a peer, to within a round trip that began after it started.
            false => wall_clock_doubt.min(self.now - booted_at),
        }
    }
}
