//! A server's log. A thread of its own writes it, so a reader that stops holds up nothing else.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tracing::Level;

use crate::settings::{LogFormat, LogLevel};

/// Lines are dropped while this much waits to be written.
const QUEUED_BYTES_MAX: usize = 1 << 20;

/// How long a process waits for its last lines to be read, before it ends all the same.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static STANDARD_ERROR: Queue = Queue::new();

/// The lines on their way to the thread that writes them.
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

/// What a queue's lock guards.
struct State {
    has_writer: bool,
    is_writing: bool,
    /// Whether a flush has waited in vain for the write that is under way.
    is_stuck: bool,
    lines: Vec<u8>,
    dropped_lines: u64,
}

/// Logs to standard error from now on, panics included.
pub(crate) fn start(
    level: Option<LogLevel>,
    format: Option<LogFormat>,
    is_supervised: bool,
) -> io::Result<()> {
    let level = match level {
        Some(LogLevel::Error) => Level::ERROR,
        Some(LogLevel::Warn) => Level::WARN,
        Some(LogLevel::Debug) => Level::DEBUG,
        None if is_supervised => Level::WARN,
        Some(LogLevel::Info) | None => Level::INFO,
    };
    let write = || STANDARD_ERROR.write_for_ever(io::stderr());
    std::thread::Builder::new().name("stderr".into()).spawn(write)?;
    STANDARD_ERROR.lock().has_writer = true;

    let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    let logs = logs.with_writer(|| &STANDARD_ERROR).log_internal_errors(false);
    match format {
        Some(LogFormat::Json) => logs.json().flatten_event(true).init(),
        Some(LogFormat::Text) | None => logs.init(),
    }
    std::panic::set_hook(Box::new(|panic| {
        let backtrace =
            Some(Backtrace::capture()).filter(|it| it.status() == BacktraceStatus::Captured);
        let (thread, backtrace) = (std::thread::current(), backtrace.map(tracing::field::display));
        tracing::error!(thread = thread.name(), backtrace, "{panic}");
        // The process may abort next.
        STANDARD_ERROR.flush_briefly();
    }));
    Ok(())
}

/// How many lines have been dropped, since nobody read those before them.
pub(crate) fn dropped_lines() -> u64 {
    STANDARD_ERROR.lock().dropped_lines
}

/// Writes the process's last line after all that it has logged. A server does not wait long for that,
/// since whatever would start it again waits for its end.
pub(crate) fn finish(last_line: Option<String>) {
    let last_line = last_line.map(|line| line + "\n").unwrap_or_default();
    let mut state = STANDARD_ERROR.lock();
    if !state.has_writer {
        return eprint!("{last_line}");
    }
    state.lines.extend(last_line.bytes());
    drop(state);
    STANDARD_ERROR.changed.notify_all();
    STANDARD_ERROR.flush_briefly();
}

impl Queue {
    const fn new() -> Self {
        let state = State {
            has_writer: false,
            is_writing: false,
            is_stuck: false,
            lines: Vec::new(),
            dropped_lines: 0,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_for_ever(&self, mut out: impl Write) {
        let mut reported_lines = 0;
        loop {
            let state = self.changed.wait_while(self.lock(), |state| state.lines.is_empty());
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            state.is_writing = true;
            let (lines, dropped_lines) = (std::mem::take(&mut state.lines), state.dropped_lines);
            drop(state);
            if dropped_lines > reported_lines {
                let lines = dropped_lines - std::mem::replace(&mut reported_lines, dropped_lines);
                tracing::error!(lines, "dropped log lines, since standard error was not read");
            }
            // Processes may share a pipe, which keeps only small writes whole.
            lines.split_inclusive(|&byte| byte == b'\n').for_each(|line| _ = out.write_all(line));
            let mut state = self.lock();
            state.is_writing = false;
            state.is_stuck = false;
            self.changed.notify_all();
        }
    }

    fn flush_briefly(&self) {
        let is_busy =
            |state: &mut State| !state.is_stuck && (state.is_writing || !state.lines.is_empty());
        let waited = self.changed.wait_timeout_while(self.lock(), FLUSH_TIMEOUT, is_busy);
        let (mut state, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_stuck |= outcome.timed_out();
    }
}

/// The subscriber writes each event in one call.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.lock();
        // A panic's line has room of its own, since it matters most.
        let bytes_max =
            if std::thread::panicking() { 2 * QUEUED_BYTES_MAX } else { QUEUED_BYTES_MAX };
        if state.lines.len() < bytes_max {
            state.lines.extend_from_slice(line);
            self.changed.notify_all();
        } else {
            state.dropped_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn lines_that_nobody_reads_are_counted_and_the_others_come_whole_and_in_order() {
        const LINES: u64 = 50_000;
        static QUEUE: Queue = Queue::new();
        let (reader, writer) = io::pipe().unwrap();
        std::thread::spawn(|| QUEUE.write_for_ever(writer));
        for number in 0..LINES {
            (&QUEUE).write_all(format!("{number:099}\n").as_bytes()).unwrap();
        }
        let kept = LINES - QUEUE.lock().dropped_lines;
        assert!((10_000..40_000).contains(&kept), "{kept}");
        let lines = BufReader::new(reader).lines().take(kept as usize).map(Result::unwrap);
        let lines = Vec::from_iter(lines);
        assert!(lines.is_sorted_by(|a, b| a < b) && lines.iter().all(|line| line.len() == 99));
    }
}
