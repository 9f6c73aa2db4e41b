//! The blocking work that looks after a member's disk: finding damage, helping peers to repair theirs, and keeping
//! the reserve.

use std::ops::ControlFlow;

use hedgerow_disk::{Directory, Reserve};
use hedgerow_store::Checkpoint;

use crate::protocol::{Excerpts, MemberId, TablePart};

/// Reading a record costs about as much as this many more bytes would.
const BYTES_PER_RECORD: usize = 32;

/// How far a pass over all tables has come.
#[derive(Clone, Debug, Default)]
pub(crate) struct ScrubCursor {
    table: String,
    hash: u64,
}

impl ScrubCursor {
    pub(crate) fn is_at_start(&self) -> bool {
        self.table.is_empty() && self.hash == 0
    }
}

/// A job for the reader.
pub(crate) enum UpkeepTask {
    /// Reads about that much of the checkpoint. The store remembers any damage.
    Scrub {
        checkpoint: Checkpoint,
        from: ScrubCursor,
        bytes: usize,
    },
    /// Reads the `places` of the `checkpoint` into an `answer` for a peer.
    ReadExcerpts {
        to: MemberId,
        places: Vec<TablePart>,
        checkpoint: Checkpoint,
        answer: Excerpts,
        bytes_max: usize,
    },
    RefillReserve(Reserve),
}

/// What such a job has done.
pub(crate) enum UpkeepDone {
    /// `rest` is where to go on, unless the pass has ended. Only then is the metadata read.
    Scrubbed {
        rest: Option<ScrubCursor>,
        is_metadata_damaged: bool,
    },
    ExcerptsRead(MemberId, Excerpts),
    Refilled {
        disk_bytes: Option<u64>,
    },
}

impl UpkeepTask {
    pub(super) fn run(self) -> UpkeepDone {
        match self {
            Self::Scrub { checkpoint, from, bytes } => {
                let rest = scrub(&checkpoint, &from, bytes);
                let is_metadata_damaged = rest.is_none() && !checkpoint.has_sound_metadata();
                UpkeepDone::Scrubbed { rest, is_metadata_damaged }
            }
            Self::ReadExcerpts { to, places, checkpoint, mut answer, mut bytes_max } => {
                let read = |it: &TablePart| checkpoint.excerpt(&it.table, it.span, &mut bytes_max);
                answer.excerpts.extend(places.iter().map(read));
                UpkeepDone::ExcerptsRead(to, answer)
            }
            Self::RefillReserve(reserve) => {
                reserve.refill();
                UpkeepDone::Refilled { disk_bytes: reserve.space().map(|space| space.total_bytes) }
            }
        }
    }
}

fn scrub(
    checkpoint: &Checkpoint,
    from: &ScrubCursor,
    mut bytes_left: usize,
) -> Option<ScrubCursor> {
    for (table, _) in checkpoint.tables().filter(|&(table, _)| *table >= *from.table) {
        let (first, mut rest) = (if table == from.table { from.hash } else { 0 }, None);
        let _ = checkpoint.inspect(table, first..=u64::MAX, |found| {
            let Ok(record) = found else { return ControlFlow::Continue(()) };
            if bytes_left == 0 && record.hash > first {
                rest = Some(record.hash);
                return ControlFlow::Break(());
            }
            bytes_left =
                bytes_left.saturating_sub(BYTES_PER_RECORD + record.key.len() + record.value.len());
            ControlFlow::Continue(())
        });
        if let Some(hash) = rest {
            return Some(ScrubCursor { table: table.into(), hash });
        }
    }
    None
}
