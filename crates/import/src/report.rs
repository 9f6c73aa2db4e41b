//! What an import has to tell, whether it ends well or not.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A key can take megabytes, so only its start is shown.
const SHOWN_BYTES_MAX: usize = 200;

/// What an import tells while it runs.
pub enum Progress<'a> {
    /// It goes through all of the source.
    Walking {
        /// What for, such as "Copying".
        doing: &'static str,
        /// How many keys it has passed.
        keys: u64,
        /// How many bytes it has read, where that is known.
        bytes: Option<u64>,
        /// How much of the way it has come, from 0 to 1.
        fraction: f64,
    },
    /// It applies the source's writes.
    Following {
        /// How many, so far.
        changes: u64,
        /// Their size.
        bytes: u64,
        /// How far the source is ahead.
        lag: u64,
        /// What that is counted in.
        unit: &'static str,
    },
    /// Something has happened that the operator should hear of at once.
    Notice(&'a str),
    /// There is no more progress to show.
    Done,
}

/// What an import has done, and what it has left out.
pub struct Report {
    /// What was done, a line each.
    pub summary: Vec<String>,
    /// What the source has and the copy lacks, each with its cause. For a comparison, what differs.
    pub missing: Vec<String>,
    /// Whether the target may have been changed.
    pub has_begun: bool,
    /// Whether the target has been left refusing its clients' writes.
    pub is_target_closed: bool,
    /// A follower cuts over once this is set.
    pub stop: Arc<AtomicBool>,
    show: Box<dyn FnMut(Progress<'_>)>,
    last_notice: String,
}

impl Report {
    /// One whose progress goes to `show`.
    pub fn new(show: impl FnMut(Progress<'_>) + 'static) -> Self {
        Self {
            summary: Vec::new(),
            missing: Vec::new(),
            has_begun: false,
            is_target_closed: false,
            stop: Arc::default(),
            show: Box::new(show),
            last_notice: String::new(),
        }
    }

    /// Passes `progress` on.
    pub fn show(&mut self, progress: Progress<'_>) {
        (self.show)(progress);
    }

    /// A follower tries again and again, so the same notice is shown only once in a row.
    pub(crate) fn notice(&mut self, notice: String) {
        if notice != self.last_notice {
            (self.show)(Progress::Notice(&notice));
            self.last_notice = notice;
        }
    }

    /// For a follower, which tells at once what is missing so far, and looks again at its end.
    pub(crate) fn announce_missing(&mut self) {
        std::mem::take(&mut self.missing)
            .into_iter()
            .for_each(|what| self.notice(format!("Will not be copied: {what}")));
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// For the steps of a copy, which cannot cut over.
    pub(crate) fn ensure_not_stopped(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.is_stopping(),
            crate::Fatal("it was stopped before the copy was whole".into())
        );
        Ok(())
    }

    pub(crate) fn say_in_step(&mut self, position: &str) {
        self.notice(format!("In step with the source, at {position}. To cut over, stop its writers and then press Ctrl-C."));
    }

    /// What a follower does about an `error`: it gives up, or says that it tries again.
    pub(crate) fn bear(&mut self, error: anyhow::Error) -> anyhow::Result<()> {
        if error.is::<crate::Fatal>() {
            return Err(error);
        }
        self.notice(format!("Trying again: {error:#}"));
        Ok(())
    }
}

/// `done` of `total`, either of which may be an estimate.
pub(crate) fn fraction(done: u64, total: u64) -> f64 {
    done as f64 / total.max(done).max(1) as f64
}

/// Shows a name from the source so that it is safe on a terminal.
pub(super) struct Quoted<'a>(pub(super) &'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(SHOWN_BYTES_MAX) {
            Some((start, [_, ..])) => write!(out, "\"{}\"...", start.escape_ascii()),
            _ => write!(out, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

/// Why a follower stops, where it would replace what may be the only copy of the data.
pub(crate) fn has_lost_data(source: &str) -> String {
    format!(
        "{source} has lost data that the copy still has; to copy it all the same, end this import and begin another with --replace"
    )
}
