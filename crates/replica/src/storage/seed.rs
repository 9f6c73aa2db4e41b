//! The first state of a cluster that is restored from a copy of another's store.

use std::io::{Cursor, Read};
use std::sync::Arc;

use hedgerow_disk::{Directory, Log, LogOptions};
use hedgerow_machine::Version;
use hedgerow_store::Checkpointer;

use super::checkpoint::{manifest_of, open_store};
use super::digest::Digester;
use crate::config::Limits;
use crate::error::Fault;
use crate::protocol::{Attestation, ControlState, Manifest, Membership, metadata_header};

/// Writes a data directory that any founder of a new cluster can start from.
pub struct Seed {
    directory: Arc<dyn Directory>,
    store: Checkpointer,
}

impl Seed {
    /// `directory` must be empty, and `hash_key` that of the store that was copied.
    pub fn begin(directory: Arc<dyn Directory>, hash_key: [u8; 16]) -> Result<Self, Fault> {
        let mut store = open_store(&directory, hash_key)?;
        store.begin_import()?;
        Ok(Self { directory, store })
    }

    /// Takes the next chunk of an [`Export`](hedgerow_store::Export).
    pub fn add(&mut self, chunk: &[u8]) -> Result<(), Fault> {
        Ok(self.store.import(chunk).map(drop)?)
    }

    /// Whether the chunks make up the checkpoint that is attested. It reads all of it.
    pub fn matches(&self, attestation: &Attestation) -> bool {
        self.store.imported().is_some_and(|copy| Digester::confirms(copy, attestation.digest))
    }

    /// Forgets the old cluster's members and lanes. Its positions and its time go on, and no release
    /// that lacks its version can open the seed.
    pub fn finish(mut self, salt: u32) -> Result<(), Fault> {
        self.store.install(1)?;
        let snapshot = self.store.latest().clone();
        let mut metadata = snapshot.note();
        let old = manifest_of(&snapshot, &mut metadata, Version::LATEST)?;
        let date_offset = old.control_state.date_offset;
        let version = old.control_state.membership.version.max(Version::V2);
        let membership = Membership { version, ..Membership::default() };
        let header = metadata_header(&Manifest {
            position: old.position,
            log_time: old.log_time,
            control_state: ControlState { membership, date_offset, ..ControlState::default() },
            ..Manifest::default()
        });
        self.store.save(&snapshot.freeze([]), &mut Cursor::new(header).chain(metadata), 1)?;
        let options = LogOptions { segment_bytes: Limits::default().segment_bytes, salt };
        Log::open(self.directory, options, 1, |_, _| Ok(()))?;
        Ok(())
    }
}
