//! Checkpoints: saving them, so that the log can be trimmed, and copying them to members that have
//! fallen behind what was trimmed.

mod checkpoints;
mod download;
pub(crate) mod note;
mod part;
mod seed;
mod upload;
mod worker;

pub(crate) use self::checkpoints::{Checkpoints, Frozen, Kind};
use std::sync::Arc;

use hedgerow_disk::{Directory, DiskError, Log};
use hedgerow_store::{Checkpointer, Options};

pub(crate) use self::download::{Donors, Download, DownloadStep, Offer};
pub(crate) use self::note::Manifest;
pub use self::part::StatePart;
pub use self::seed::Seed;
pub(crate) use self::upload::{ChunkId, ChunkRead, ChunkToRead, UploadStep, Uploads};
pub(crate) use self::worker::{SnapshotDone, SnapshotTask};
pub use self::worker::{SnapshotJob, SnapshotWorker};
use crate::Fault;

/// The store is made before the log, and has a note only after it. So neither can be lost unseen.
pub(crate) fn open_store(
    directory: &Arc<dyn Directory>,
    hash_key: [u8; 16],
) -> Result<Checkpointer, Fault> {
    let missing =
        |what| DiskError::damaged(directory.path(""), format!("{what} is missing")).into();
    let has_log = Log::exists(&**directory)?;
    if has_log && !Checkpointer::exists(&**directory)? {
        return Err(missing("store.trie"));
    }
    let mut options = Options::default();
    options.hash_key = Some(hash_key);
    let store = Checkpointer::open(directory.clone(), &options)?;
    if has_log || store.latest().note_bytes() == 0 { Ok(store) } else { Err(missing("the log")) }
}
