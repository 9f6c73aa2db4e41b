//! The blocking work of a snapshot transfer, at both its ends.

use bytes::Bytes;
use hedgerow_consensus::LogPosition;
use hedgerow_machine::Version;
use hedgerow_store::{Checkpoint, Checkpointer, Error, Export};

use super::digest::Digester;
use crate::error::Fault;
use crate::protocol::{ChunkId, ManifestError, MemberId, Nonce, StateDigest, read_manifest};

/// A job that reads the next chunk of a snapshot for a peer.
pub(crate) struct ChunkToRead {
    pub(crate) to: MemberId,
    pub(crate) id: ChunkId,
    pub(crate) export: Box<Export>,
    /// The checkpoint that the snapshot should move on to, if to any.
    pub(crate) latest: Option<Checkpoint>,
    pub(crate) bytes_max: usize,
}

/// A chunk that is ready to be sent.
pub(crate) struct ChunkRead {
    pub(crate) to: MemberId,
    pub(crate) id: ChunkId,
    pub(crate) bytes: Bytes,
    /// What reads the next chunk. `None` after the last.
    pub(crate) export: Option<Box<Export>>,
}

impl ChunkToRead {
    pub(super) fn read(self) -> Result<ChunkRead, Error> {
        let Self { to, id, mut export, latest, bytes_max } = self;
        let latest = latest.unwrap_or_else(|| export.target().clone());
        let bytes = export.next_chunk(&latest, bytes_max)?.into();
        Ok(ChunkRead { to, id, bytes, export: Some(export).filter(|export| !export.is_done()) })
    }
}

/// A job on the snapshot that is being downloaded.
pub(crate) enum ImportTask {
    WriteChunk {
        id: ChunkId,
        bytes: Bytes,
        /// What the whole snapshot must be, if its sender may lie.
        expected: Option<StateDigest>,
        supported: Version,
    },
    Discard,
}

/// What a job of a snapshot transfer has done.
pub(crate) enum TransferDone {
    ChunkRead(ChunkRead),
    /// `whole_at` is the snapshot's position, if that was its last chunk.
    ChunkWritten {
        transfer: Nonce,
        whole_at: Option<LogPosition>,
    },
    /// The chunks do not make up a store, or not the one that was expected.
    Refused(Nonce),
    NoRoom,
}

impl ImportTask {
    pub(super) fn run(self, store: &mut Checkpointer) -> Result<Option<TransferDone>, Fault> {
        let Self::WriteChunk { id, bytes, expected, supported } = self else {
            store.discard_import()?;
            return Ok(None);
        };
        let written = write_chunk(store, id.index, &bytes, expected).map_err(Fault::from);
        let position = |snapshot| position_of(&snapshot, supported);
        match written.and_then(|whole| whole.map(position).transpose()) {
            Err(Fault::Store(refusal @ Error::BadTransfer(_))) => {
                tracing::warn!("refused a peer's checkpoint: {refusal}");
                Ok(Some(TransferDone::Refused(id.transfer)))
            }
            Err(fault) if fault.is_disk_full() => Ok(Some(TransferDone::NoRoom)),
            Err(fault) => Err(fault),
            Ok(whole_at) => {
                Ok(Some(TransferDone::ChunkWritten { transfer: id.transfer, whole_at }))
            }
        }
    }
}

/// Returns the snapshot, if it is now whole.
fn write_chunk(
    store: &mut Checkpointer,
    index: u64,
    bytes: &[u8],
    expected: Option<StateDigest>,
) -> Result<Option<Checkpoint>, Error> {
    if index == 0 {
        store.begin_import()?;
    }
    store.import(bytes)?;
    let snapshot = store.imported();
    if let Some((snapshot, expected)) = snapshot.clone().zip(expected)
        && !Digester::confirms(snapshot, expected)?
    {
        return Err(Error::BadTransfer("it is not what the members have signed"));
    }
    Ok(snapshot)
}

fn position_of(snapshot: &Checkpoint, supported: Version) -> Result<LogPosition, Fault> {
    match read_manifest(&mut snapshot.note(), supported) {
        Ok(manifest) => Ok(manifest.position),
        Err(ManifestError::UnknownVersion(needed)) => {
            Err(Fault::UnknownVersion { needed, supported })
        }
        Err(ManifestError::Unreadable(_)) => {
            Err(Error::BadTransfer("its metadata is unknown").into())
        }
    }
}
