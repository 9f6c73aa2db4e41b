//! One member of a cluster, without I/O.
//!
//! A [`Replica`] takes [`Input`]s and gives [`Output`]s. Whoever drives it, the server or the
//! simulator, supplies the time, carries the messages and runs the storage jobs on workers
//! of their own.
//!
//! A write goes through these modules in turn:
//!
//! | Module | Does |
//! |---|---|
//! | `origin` | Packs this member's commands into batches |
//! | `lanes` | Holds every member's batches, and knows which are certified |
//! | `gate` | Parks engine messages until their batches are held |
//! | `journal` | Groups log records, and holds messages until their write is synced |
//! | `history` | Keeps decisions in order |
//! | `apply` | Runs decided batches on the state machine |
//!
//! Beside them are `reads` (the barrier), `peers` (heartbeats and clocks), `ranking` (who should
//! lead), `charter` (identity),
//! `chase` (catch-up timing), `courier` (grouping messages) and `snapshot` (checkpoints).

mod apply;
mod batch;
mod charter;
mod chase;
mod config;
mod courier;
mod error;
mod gate;
mod history;
mod interface;
mod journal;
mod lanes;
mod machine;
mod median;
mod origin;
mod peers;
mod ranking;
mod readiness;
mod reads;
mod replica;
mod snapshot;
mod storage;
mod wire;

pub use config::{
    COMMAND_BYTES_MAX, Config, Limits, MESSAGE_BYTES_MAX, NO_QUORUM_TIMEOUT, REQUEST_TIMEOUT,
};
pub use error::{Fault, RequestError};
pub use interface::{Input, Output, Priority, RequestId, Status, Time};
pub use machine::{Context, LogTime, StateMachine};
pub use peers::PeerStatus;
pub use replica::{Checked, Opened, Replica, check};
pub use snapshot::{SnapshotJob, SnapshotWorker, UploadJob};
pub use storage::{Completion, LogJob, LogWorker};
pub use wire::PROTOCOL_VERSION;
