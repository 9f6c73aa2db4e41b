//! The replicated state that is not in tables. It is the note of the store's checkpoint, and means
//! the same on every member.
//!
//! ```text
//! format stamp (16) | manifest length u32 | manifest, encoded with postcard | the machine's snapshot
//! ```

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read};

use hedgerow_consensus::{Cut, Position, Tip};
use hedgerow_disk::{DiskError, Format};
use hedgerow_store::Checkpoint;
use serde::{Deserialize, Serialize};

use crate::agenda::Agenda;
use crate::fork::HistoryDigest;
use crate::migration::ManifestV1;
use crate::trust::Sessions;
use crate::wire;
use crate::{LogTime, StateMachine};

const FORMAT: Format = Format { magic: *b"HEDGESNP", version: 2 };
const FORMAT_1: Format = Format { version: 1, ..FORMAT };

/// The replicated state that is not the machine's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) position: Position,
    /// It may reach into the next decision's cut.
    pub(crate) applied: Cut,
    pub(crate) is_amid_cut: bool,
    pub(crate) log_time: LogTime,
    /// The latest note of any decision of this epoch.
    pub(crate) note: Vec<u8>,
    pub(crate) agenda: Agenda,
    /// Under HotStuff, the digests that go with `applied`.
    pub(crate) tips: Vec<Tip>,
    pub(crate) sessions: Sessions,
    pub(crate) history: HistoryDigest,
}

/// All that comes before the machine's snapshot.
pub(crate) fn head(manifest: &Manifest) -> Vec<u8> {
    let encoded = wire::encode(manifest);
    [&FORMAT.stamp()[..], &(encoded.len() as u32).to_le_bytes(), &encoded].concat()
}

pub(crate) fn encode(manifest: &Manifest, machine: &impl StateMachine) -> Box<dyn Read + Send> {
    Box::new(Cursor::new(head(manifest)).chain(machine.snapshot()))
}

/// Reads up to the machine's snapshot.
pub(crate) fn read_manifest(note: &mut impl Read) -> io::Result<Manifest> {
    let (mut stamp, mut length, mut encoded) = ([0; Format::BYTES], [0; 4], Vec::new());
    note.read_exact(&mut stamp)?;
    let is_format_1 = stamp == FORMAT_1.stamp();
    if !is_format_1 {
        FORMAT.check(&stamp, "its note").map_err(io::Error::other)?;
    }
    note.read_exact(&mut length)?;
    note.take(u32::from_le_bytes(length).into()).read_to_end(&mut encoded)?;
    let manifest = match is_format_1 {
        true => postcard::from_bytes::<ManifestV1>(&encoded).map(Manifest::from),
        false => postcard::from_bytes(&encoded),
    };
    manifest.map_err(io::Error::other)
}

/// Puts `machine` into the state of `checkpoint`. A store's first checkpoint has no note, and
/// stands for a blank machine.
pub(crate) fn restore(
    checkpoint: &Checkpoint,
    machine: &mut impl StateMachine,
) -> Result<Option<Manifest>, DiskError> {
    let mut read = |mut note| {
        let manifest = read_manifest(&mut note)?;
        machine.restore(&mut note).map(|()| manifest)
    };
    let manifest = (checkpoint.note_bytes() > 0).then(|| read(checkpoint.note())).transpose();
    let manifest = manifest.map_err(|cause| {
        let refused = || DiskError::io("restore the state machine from", checkpoint.path(), cause);
        checkpoint.damage().unwrap_or_else(refused)
    })?;
    let mut names = BTreeSet::new();
    for (name, table) in machine.tables() {
        assert!(names.insert(name), "the state machine has two tables called {name}");
        *table = checkpoint.table(name);
    }
    Ok(manifest)
}
