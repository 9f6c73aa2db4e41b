//! Snapshots: taking them, so that the log can be trimmed, and passing them to members that have
//! fallen behind what was trimmed.

mod checkpoints;
mod download;
pub(crate) mod file;

pub(crate) use self::checkpoints::{Checkpoints, Frozen, Stored};
pub(crate) use self::download::{Download, DownloadStep, Offer};
pub(crate) use self::file::{Manifest, SnapshotId};
