//! What the Redis port's sessions ask of the operating system.

use std::time::{Duration, SystemTime};

use hedgerow_redis::{ProcessUsage, System};

/// The machine that this process runs on.
#[derive(Debug)]
pub struct ThisMachine;

impl System for ThisMachine {
    fn date(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    /// A figure that `/proc` does not give is zero.
    fn usage(&self) -> ProcessUsage {
        let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
        let (status, stat) = (read("status"), read("stat"));
        let number = |word: Option<&str>| word.and_then(|it| it.parse::<u64>().ok()).unwrap_or(0);
        let bytes = |field| {
            number(status.split_whitespace().skip_while(|&word| word != field).nth(1)) << 10
        };
        // The fields are counted from the one after the program's name, which may have spaces.
        let ticks = |at| {
            number(stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(at)))
        };
        let time =
            |at| Duration::from_secs(ticks(at)) / rustix::param::clock_ticks_per_second() as u32;
        ProcessUsage {
            resident_bytes: bytes("VmRSS:"),
            peak_resident_bytes: bytes("VmHWM:"),
            user_time: time(11),
            system_time: time(12),
        }
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        rand::fill(bytes);
    }
}
