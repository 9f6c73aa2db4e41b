//! Giving space back to the disk, in steps between checkpoints.
//!
//! A *ceiling* is set a little above what the data needs. New blocks go below it, and one pass over the tables moves
//! the others there. The file's end is cut off as soon as no reader can lead to it.

use super::relocate::Cursor;
use super::{Image, TrieFile};
use crate::Error;

/// Blocks are placed at multiples of 16 bytes, which wastes this much for each key on average.
const PADDING_BYTES_PER_KEY: u64 = 8;

/// The ceiling leaves this share of the slack, so that the file does not shrink again at once.
const KEPT_SLACK_DIVISOR: u64 = 3;

/// A step may cut off this many times as much as it may move.
const TRUNCATED_PER_MOVED_BYTE: u64 = 8;

/// How much larger than its contents a file may be before it shrinks.
#[derive(Clone, Copy, Debug)]
pub struct Slack {
    /// A share of the contents.
    pub percent: u64,
    /// A fixed amount beside that.
    pub bytes: u64,
}

impl Slack {
    /// More than the holes that steady overwriting leaves.
    pub const USUAL_PERCENT: u64 = 70;

    fn beside(self, contents_bytes: u64) -> u64 {
        contents_bytes * self.percent / 100 + self.bytes
    }
}

impl Image {
    /// About how much of the file it uses.
    fn contents_bytes(&self) -> u64 {
        let tables = self
            .catalogue
            .tables
            .values()
            .map(|root| root.bytes + root.keys * PADDING_BYTES_PER_KEY);
        tables.sum::<u64>() + self.metadata_bytes()
    }

    pub(crate) fn exceeds(&self, slack: Slack) -> bool {
        self.file_bytes() > self.contents_bytes() + slack.beside(self.contents_bytes())
    }
}

/// What a step of shrinking has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShrinkProgress {
    /// It has done something, and there may be more.
    Advanced,
    /// Old checkpoints, or an import, still hold the space.
    Waiting,
    /// The file is as small as it gets.
    Finished,
}

/// How far the file's shrinking has come.
#[derive(Default)]
pub(crate) struct Shrinker {
    /// Where the pass goes on, until it has ended.
    cursor: Option<Cursor>,
    /// How far the file ended beyond the last pass's ceiling, since holes were too small or blocks damaged.
    stranded_bytes: u64,
}

impl Shrinker {
    /// Blocks that could not be moved may be gone.
    pub(crate) fn on_repaired(&mut self) {
        self.stranded_bytes = 0;
    }

    /// Does about `step_bytes` of work, and may leave a new image. After a full disk it must not be repeated at once.
    pub(crate) fn step(
        &mut self,
        file: &mut TrieFile,
        slack: Slack,
        step_bytes: u64,
    ) -> Result<ShrinkProgress, Error> {
        let image = file.current();
        let (is_too_large, file_bytes) = (image.exceeds(slack), image.file_bytes());
        let replay_from = image.replay_from();
        drop(image);
        let space = file.space()?;
        let (used_bytes, current_bytes) = (space.used_bytes(), space.current_bytes());
        let kept_slack = slack.beside(current_bytes) / KEPT_SLACK_DIVISOR;
        let ceiling = space.ceiling;
        let would_gain = file_bytes > self.stranded_bytes + current_bytes + 2 * kept_slack;
        if ceiling.is_none() && !(is_too_large && would_gain) {
            return Ok(ShrinkProgress::Finished);
        }
        if file.truncate(TRUNCATED_PER_MOVED_BYTE * step_bytes)? {
            return Ok(ShrinkProgress::Advanced);
        }
        match (ceiling, self.cursor.clone()) {
            // The holes that blocks would move into are not free yet.
            (None, _) if used_bytes - current_bytes > kept_slack / 2 => Ok(ShrinkProgress::Waiting),
            (None, _) => {
                file.space()?.ceiling = Some(current_bytes + kept_slack);
                self.cursor = Some(Cursor::default());
                Ok(ShrinkProgress::Advanced)
            }
            (Some(ceiling), Some(from)) => {
                let mut next = None;
                file.checkpoint(replay_from, |edit| {
                    edit.relocate(from, ceiling, step_bytes).map(|rest| next = rest)
                })?;
                self.cursor = next;
                Ok(ShrinkProgress::Advanced)
            }
            (Some(ceiling), None) if file.space()?.holds_any_beyond(ceiling) => {
                Ok(ShrinkProgress::Waiting)
            }
            // More may have been deleted since the ceiling was set, which the next step finds.
            (Some(ceiling), None) => {
                file.space()?.ceiling = None;
                self.stranded_bytes =
                    if is_too_large { file_bytes.saturating_sub(ceiling) } else { 0 };
                Ok(ShrinkProgress::Advanced)
            }
        }
    }
}
