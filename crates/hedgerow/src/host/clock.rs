//! Real time, as a replica takes it.

use std::fs;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use hedgerow_consensus::Instant;
use hedgerow_machine::LogTime;
use hedgerow_replica::{Time, Uptime};
use rustix::time::{ClockId, clock_gettime};

/// Unlike the monotonic clock, it goes on while the machine is suspended.
#[cfg(target_os = "linux")]
const UPTIME: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const UPTIME: ClockId = ClockId::Monotonic;

/// The machine's clocks, with the monotonic one counted from a host's start.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    started: tokio::time::Instant,
    machine_boot: u64,
}

/// A container's uptime may be shifted from its host's, so the shift is part of the name. Where the
/// system names no boot, each start counts as one.
fn machine_boot() -> u64 {
    let Ok(boot) = fs::read("/proc/sys/kernel/random/boot_id") else { return rand::random() };
    let shift = fs::read("/proc/self/timens_offsets").unwrap_or_default();
    let hash = blake3::hash(&[boot, shift].concat());
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { started: tokio::time::Instant::now(), machine_boot: machine_boot() }
    }

    /// Reads only the monotonic clock.
    pub(crate) fn now(self) -> Instant {
        Instant::default() + self.started.elapsed()
    }

    pub(crate) fn read(self) -> Time {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let elapsed = clock_gettime(UPTIME).try_into().unwrap_or_default();
        Time {
            now: self.now(),
            wall: LogTime::default().after(wall),
            uptime: Uptime { machine_boot: self.machine_boot, now: Instant::default() + elapsed },
        }
    }

    /// Moving a timer costs more than the odd poll that finds nothing to do.
    pub(crate) fn ring_by(self, timer: Pin<&mut tokio::time::Sleep>, instant: Instant) {
        let wake = self.started + Duration::from_micros(instant.0);
        if timer.is_elapsed() || wake < timer.deadline() {
            timer.reset(wake);
        }
    }
}
