//! Waits for the disk to be over earlier work.
//!
//! A disk mounted with `discard` frees deleted gigabytes in steps, about two seconds apart, and
//! each step stalls every sync. The next experiment would take those stalls for its own.

use std::io::{self, Write};
use std::time::{Duration, Instant};

const STALL: Duration = Duration::from_millis(50);
const QUIET: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);

/// A disk that always stalls is measured as it is.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn wait_until_quiet() -> io::Result<()> {
    let mut probe = tempfile::tempfile()?;
    let (start, mut last_stall) = (Instant::now(), Instant::now());
    while last_stall.elapsed() < QUIET && start.elapsed() < PATIENCE {
        let began = Instant::now();
        // A file that grows commits the journal, which starts the freeing.
        probe.write_all(&[0])?;
        probe.sync_all()?;
        if began.elapsed() > STALL {
            last_stall = Instant::now();
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}
