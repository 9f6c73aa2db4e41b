//! A server's own process.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const CLIENTS_MAX: u64 = 65_536;

/// Clients must never take the descriptors that the log, the peers and the HTTP port need.
const DESCRIPTORS_RESERVED: u64 = 448;

/// Raises the limit on descriptors as far as it may, and returns how many clients fit.
pub(crate) fn clients_max() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(CLIENTS_MAX + DESCRIPTORS_RESERVED);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(wanted);
    (allowed - DESCRIPTORS_RESERVED.min(allowed / 2)).min(CLIENTS_MAX) as usize
}

/// Replaces this process with a new run of the same command line. It returns only if that fails.
pub(crate) fn start_again() -> std::io::Error {
    let mut words = std::env::args_os();
    Command::new(words.next().unwrap_or_default()).args(words).exec()
}
