//! The replicated state that is not in tables. It is the note of the store's checkpoint, and means
//! the same on every member.
//!
//! ```text
//! format stamp (16) | manifest length u32 | manifest, encoded with postcard | the machine's snapshot
//! ```

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read};

use hedgerow_consensus::{Cut, Position};
use hedgerow_disk::{DiskError, Format};
use hedgerow_store::Checkpoint;
use serde::{Deserialize, Serialize};

use crate::wire::encode_into;
use crate::{LogTime, StateMachine};

const FORMAT: Format = Format { magic: *b"HEDGESNP", version: 1 };

/// The replicated state that is not the machine's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) position: Position,
    pub(crate) applied: Cut,
    pub(crate) log_time: LogTime,
    /// The latest note of any decision.
    pub(crate) note: Vec<u8>,
}

pub(crate) fn encode(manifest: &Manifest, machine: &impl StateMachine) -> Box<dyn Read + Send> {
    let mut encoded = Vec::new();
    encode_into(&mut encoded, manifest);
    let head = [&FORMAT.stamp()[..], &(encoded.len() as u32).to_le_bytes(), &encoded].concat();
    Box::new(Cursor::new(head).chain(machine.snapshot()))
}

fn unreadable(checkpoint: &Checkpoint, cause: io::Error) -> DiskError {
    let refused = || DiskError::io("restore the state machine from", checkpoint.path(), cause);
    checkpoint.damage().unwrap_or_else(refused)
}

/// The manifest, and the machine's snapshot behind it.
pub(crate) fn open(checkpoint: &Checkpoint) -> Result<(Manifest, impl Read), DiskError> {
    let (mut note, failed) = (checkpoint.note(), |cause| unreadable(checkpoint, cause));
    let (mut stamp, mut length, mut encoded) = ([0; Format::BYTES], [0; 4], Vec::new());
    note.read_exact(&mut stamp).map_err(failed)?;
    FORMAT.check(&stamp, &checkpoint.path())?;
    note.read_exact(&mut length).map_err(failed)?;
    (&mut note)
        .take(u32::from_le_bytes(length).into())
        .read_to_end(&mut encoded)
        .map_err(failed)?;
    Ok((postcard::from_bytes(&encoded).map_err(io::Error::other).map_err(failed)?, note))
}

/// Puts `machine` into the state of `checkpoint`. A store's first checkpoint has no note, and
/// stands for a blank machine.
pub(crate) fn restore(
    checkpoint: &Checkpoint,
    machine: &mut impl StateMachine,
) -> Result<Option<Manifest>, DiskError> {
    let mut opened = (checkpoint.note_bytes() > 0).then(|| open(checkpoint)).transpose()?;
    if let Some((_, snapshot)) = &mut opened {
        machine.restore(snapshot).map_err(|cause| unreadable(checkpoint, cause))?;
    }
    let mut names = BTreeSet::new();
    for (name, table) in machine.tables() {
        assert!(names.insert(name), "the state machine has two tables called {name}");
        *table = checkpoint.table(name);
    }
    Ok(opened.map(|(manifest, _)| manifest))
}
