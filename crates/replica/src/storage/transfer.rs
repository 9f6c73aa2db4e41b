//! The blocking work of a snapshot transfer, at both its ends.

use bytes::Bytes;
use hedgerow_consensus::LogPosition;
use hedgerow_machine::Version;
use hedgerow_store::{Checkpoint, Checkpointer, Error, Export, Imported};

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
    /// What the peer has made of the chunk before.
    pub(crate) answer: Bytes,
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
    pub(super) fn read(self) -> TransferDone {
        let Self { to, id, mut export, latest, answer, bytes_max } = self;
        let latest = latest.unwrap_or_else(|| export.target().clone());
        match export.next_chunk(&latest, &answer, bytes_max) {
            Ok(bytes) => {
                let export = Some(export).filter(|export| !export.is_done());
                TransferDone::ChunkRead(ChunkRead { to, id, bytes: bytes.into(), export })
            }
            Err(error) => {
                tracing::warn!("cannot go on sending a checkpoint: {error}");
                TransferDone::ChunkNotRead { to, transfer: id.transfer }
            }
        }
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
    /// The checkpoint is damaged, or the peer's answer makes no sense.
    ChunkNotRead {
        to: MemberId,
        transfer: Nonce,
    },
    ChunkWritten(Nonce, Arrived),
    /// The chunks do not make up a store, or not the one that was expected, or this store has failed under them.
    Refused(Nonce),
    NoRoom,
}

/// How much of a snapshot has been written.
pub(crate) enum Arrived {
    /// The sender needs this answer for its next chunk.
    Partly(Bytes),
    /// It is at that position.
    Wholly(LogPosition),
}

impl ImportTask {
    pub(super) fn run(self, store: &mut Checkpointer) -> Result<Option<TransferDone>, Fault> {
        let Self::WriteChunk { id, bytes, expected, supported } = self else {
            store.discard_import()?;
            return Ok(None);
        };
        match write_chunk(store, id.index, &bytes, expected, supported) {
            Ok(arrived) => Ok(Some(TransferDone::ChunkWritten(id.transfer, arrived))),
            Err(fault) if fault.is_disk_full() => Ok(Some(TransferDone::NoRoom)),
            Err(fault)
                if fault.is_damage() || matches!(fault, Fault::Store(Error::BadTransfer(_))) =>
            {
                tracing::warn!("gave up a peer's checkpoint: {fault}");
                // What a liar has sent must not pile up.
                if expected.is_some() && !fault.is_damage() {
                    store.discard_import()?;
                }
                Ok(Some(TransferDone::Refused(id.transfer)))
            }
            Err(fault) => Err(fault),
        }
    }
}

fn write_chunk(
    store: &mut Checkpointer,
    index: u64,
    bytes: &[u8],
    expected: Option<StateDigest>,
    supported: Version,
) -> Result<Arrived, Fault> {
    if index == 0 {
        store.begin_import()?;
    }
    match store.import(bytes)? {
        Imported::Partly(answer) => Ok(Arrived::Partly(answer.into())),
        Imported::Wholly(snapshot)
            if expected.is_none_or(|it| Digester::confirms(snapshot.clone(), it)) =>
        {
            position_of(&snapshot, supported).map(Arrived::Wholly)
        }
        Imported::Wholly(_) => {
            Err(Error::BadTransfer("it is not what the members have signed").into())
        }
    }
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
