//! Checkpoints: saving them, so that the log can be trimmed, and copying them to members that have
//! fallen behind what was trimmed.

mod checkpoints;
mod download;
pub(crate) mod note;
mod seed;
mod upload;
mod worker;

pub(crate) use self::checkpoints::{Checkpoints, Frozen, Kind};
pub(crate) use self::download::{Donors, Download, DownloadStep, Offer};
pub(crate) use self::note::Manifest;
pub use self::seed::Seed;
pub(crate) use self::upload::{ChunkId, ChunkRead, ChunkToRead, UploadStep, Uploads};
pub(crate) use self::worker::{SnapshotDone, SnapshotTask};
pub use self::worker::{SnapshotJob, SnapshotWorker};
