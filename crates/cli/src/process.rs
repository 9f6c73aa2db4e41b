//! What every server sets up for its process.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Level;

use crate::settings::{LogFormat, LogLevel};

const CLIENTS_MAX: u64 = 65_536;

/// Clients must never take the descriptors that the log, the peers and the HTTP port need.
const DESCRIPTORS_RESERVED: u64 = 448;

pub(crate) fn start_logging(
    (level, format): (Option<LogLevel>, Option<LogFormat>),
    is_supervised: bool,
) {
    let level = match level {
        Some(LogLevel::Error) => Level::ERROR,
        Some(LogLevel::Warn) => Level::WARN,
        Some(LogLevel::Debug) => Level::DEBUG,
        None if is_supervised => Level::WARN,
        Some(LogLevel::Info) | None => Level::INFO,
    };
    let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    let logs = logs.with_writer(io::stderr).log_internal_errors(false);
    match format {
        Some(LogFormat::Json) => logs.json().flatten_event(true).init(),
        Some(LogFormat::Text) | None => logs.init(),
    }
}

/// Raises the limit on descriptors as far as it may, and returns how many clients fit.
pub(crate) fn clients_max() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(CLIENTS_MAX + DESCRIPTORS_RESERVED);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(wanted);
    (allowed - DESCRIPTORS_RESERVED.min(allowed / 2)).min(CLIENTS_MAX) as usize
}
