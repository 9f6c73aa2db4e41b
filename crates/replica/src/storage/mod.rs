//! A replica's blocking work on its log and its store, as jobs for the host's workers.

mod checkpoint;
mod digest;
mod job;
mod log;
mod seed;
mod skip_file;
mod slow;
mod transfer;
mod upkeep;

pub use self::checkpoint::export_part;
pub(crate) use self::checkpoint::{CheckpointDone, CheckpointTask, Frozen, open_store, restore};
pub(crate) use self::digest::{DigestProgress, Digester, NonTableState};
pub use self::job::{Completion, Job, Worker, WorkerKind};
pub(crate) use self::job::{Done, Task};
pub(crate) use self::log::{LogDone, LogTask};
pub use self::seed::Seed;
pub(crate) use self::skip_file::SkipFile;
pub(crate) use self::slow::{BuiltReply, ReceiptWriter, Recipient, ReplyTask};
pub(crate) use self::transfer::{Arrived, ChunkRead, ChunkToRead, ImportTask, TransferDone};
pub(crate) use self::upkeep::{ScrubCursor, UpkeepDone, UpkeepTask};
