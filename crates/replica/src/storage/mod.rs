//! A replica's blocking work on its log and its store, as jobs for the host's workers.

mod checkpoint;
mod digest;
mod job;
mod log;
mod record_file;
mod rejoin;
mod seed;
mod slow;
mod transfer;
mod upkeep;

pub(crate) use self::checkpoint::{
    CheckpointDone, CheckpointTask, Frozen, Rewrite, RewriteOutcome, open_store, restore,
};
pub(crate) use self::digest::{DigestProgress, Digester, NonTableState};
pub use self::job::{Completion, Job, Worker, WorkerKind};
pub(crate) use self::job::{Done, Task};
pub(crate) use self::log::{LogDone, LogTask};
pub(crate) use self::record_file::{AdmissionFile, FenceFile, LossFile, SkipFile};
pub(crate) use self::rejoin::{has_peers, start_anew_if_admitted};
pub use self::seed::{Offline, Seed};
pub(crate) use self::slow::{BuiltReply, ReceiptWriter, Recipient, ReplyTask};
pub(crate) use self::transfer::{Arrived, ChunkRead, ChunkToRead, ImportTask, TransferDone};
pub(crate) use self::upkeep::{ScrubCursor, UpkeepDone, UpkeepTask};
