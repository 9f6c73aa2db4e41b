//! A copy of a checkpoint that holds only a part of the machine's state.

use std::io::{self, Read};

use hedgerow_store::{Checkpoint, Export};

use super::note;

/// Selects a part of a machine's state, for those who may not see the rest. A machine that is
/// restored from it has that part, and is otherwise in its initial state.
#[derive(Clone, Copy, Debug)]
pub struct StatePart {
    /// Whether the table of that name belongs to the part.
    pub has_table: fn(&str) -> bool,
    /// Turns a [`snapshot`](crate::StateMachine::snapshot) into one that has nothing but the part.
    pub snapshot: fn(&mut dyn Read) -> io::Result<Vec<u8>>,
}

impl StatePart {
    /// Starts a copy of this part of `checkpoint`.
    #[doc(hidden)]
    pub fn export(self, checkpoint: &Checkpoint) -> io::Result<Export> {
        let mut whole = checkpoint.note();
        let mut note = note::head(&note::read_manifest(&mut whole)?);
        note.extend((self.snapshot)(&mut whole)?);
        Ok(Export::of_part(checkpoint.clone(), self.has_table, note))
    }
}
