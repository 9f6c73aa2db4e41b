//! What an import has to tell, whether it ends well or not.

use std::fmt;

/// A key can take megabytes, so only its start is shown.
const SHOWN_BYTES_MAX: usize = 200;

/// What an import has done, and what it has left out.
#[derive(Default)]
pub struct Report {
    /// What was done, a line each.
    pub summary: Vec<String>,
    /// What the source has and the copy lacks, each with its cause.
    pub missing: Vec<String>,
    /// Whether the target may have been changed.
    pub has_begun: bool,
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
