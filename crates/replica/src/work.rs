//! The messages between ordering and execution, which share nothing else.
//!
//! Execution does its [`Work`] strictly in order. So a read that follows a batch sees it, and a
//! checkpoint holds exactly the batches that came before it, however far execution lags.

use std::collections::VecDeque;

use bytes::Bytes;
use hedgerow_consensus::{Instant, LogPosition, Statement};
use hedgerow_machine::{Environment, LogTime, SlowReply};
use hedgerow_store::Checkpoint;

use crate::interface::RequestId;
use crate::protocol::{
    ApplyPoint, BatchId, EntryId, EpochNumber, Loss, Manifest, RequestLabel, Skip, StateDigest,
};
use crate::storage::{Rewrite, RewriteOutcome};

/// What ordering asks of execution.
pub(crate) enum Work {
    /// Answered by [`Report::Applied`].
    Apply(CommittedBatch),
    /// Answered by [`Report::Read`].
    Read(ClearedReads),
    /// The environment holds for all the work that follows. Answered by [`Report::EnvironmentSet`], unless
    /// a snapshot is being installed.
    SetEnvironment(Environment),
    /// Freeze the state for a checkpoint. Answered by [`Report::Frozen`].
    Freeze(CheckpointPlan),
    /// Save the state that is frozen, since the log now has all that goes with it.
    Save,
    /// Write the latest checkpoint anew, with the same contents. Answered by [`Report::Rewritten`].
    Rewrite(Rewrite),
    /// Give the state up, since it differs from a quorum's. Answered by [`Report::Paused`].
    Pause,
    /// Replace the state with the snapshot that has been downloaded. No batch or read may follow until
    /// this is answered.
    Install,
    /// Leave that command out if it is void, and otherwise halt before it.
    Skip(Skip),
    /// Give up those keys at the point that the loss names. It must come before that batch.
    Lose(Loss),
}

/// The commands of one batch that are to run.
pub(crate) struct CommittedBatch {
    pub(crate) id: BatchId,
    pub(crate) time: LogTime,
    /// The seed of the commands' random numbers.
    pub(crate) seed: [u8; 32],
    pub(crate) entries: Vec<Entry>,
    /// The weight of the batch, as a measure of the work in it.
    pub(crate) bytes: usize,
}

/// One thing for the state machine to run.
pub(crate) enum Entry {
    /// A command, whose reply goes to the `caller` if it was submitted through this member.
    Command { command: Bytes, caller: Option<RequestId> },
    /// A signed request's commands and queries, whose replies go back in a [`Report::BundleDone`].
    Bundle(Box<Bundle>),
}

/// The requests under one signature.
pub(crate) struct Bundle {
    pub(crate) id: BundleId,
    /// They are packed, with the flag on each query.
    pub(crate) requests: Bytes,
    /// Whether members have signed them too.
    pub(crate) is_trusted: bool,
}

/// What the state machine has made of a bundle.
pub(crate) struct BundleOutcome {
    pub(crate) id: BundleId,
    /// A [`BundleReply`](crate::protocol::BundleReply) for each request.
    pub(crate) replies: Bytes,
    pub(crate) slow: Vec<UnbuiltReply>,
}

impl BundleOutcome {
    /// Whether a batch's worth of such replies would take much memory.
    pub(crate) fn is_large(&self) -> bool {
        self.replies.len() > 1 << 20
    }
}

/// A slow reply to one of a bundle's requests. Ordering has it built, if its client still wants it.
pub(crate) struct UnbuiltReply {
    /// The request's place in its bundle.
    pub(crate) index: u32,
    pub(crate) reply: SlowReply,
}

impl Entry {
    pub(crate) fn caller(&self) -> Option<RequestId> {
        if let Self::Command { caller, .. } = self { *caller } else { None }
    }
}

/// Which signed request a bundle came in, and where in the log.
#[derive(Clone, Debug)]
pub(crate) struct BundleId {
    pub(crate) label: RequestLabel,
    /// What its client has signed.
    pub(crate) statement: Statement,
    pub(crate) position: LogPosition,
}

/// A query that waits for its answer.
#[derive(Debug)]
pub(crate) struct Read {
    pub(crate) id: RequestId,
    pub(crate) query: Bytes,
    pub(crate) arrived: Instant,
}

/// Queries whose read index has been delivered.
pub(crate) struct ClearedReads {
    pub(crate) reads: VecDeque<Read>,
    /// The time of the last batch.
    pub(crate) log_time: LogTime,
    /// The time to answer them at, which is no earlier.
    pub(crate) now: LogTime,
}

/// What a checkpoint needs besides the machine's own state.
pub(crate) struct CheckpointPlan {
    pub(crate) manifest: Box<Manifest>,
    /// The first frame of the log that a restart from it needs.
    pub(crate) replay_from: u64,
    /// Whether and how to digest it, once it is saved.
    pub(crate) check: Option<CheckPlan>,
}

/// How to digest a checkpoint for a consistency check.
#[derive(Clone, Copy)]
pub(crate) struct CheckPlan {
    pub(crate) epoch: EpochNumber,
    pub(crate) scope: DigestScope,
}

/// What a digest covers besides the tables.
#[derive(Clone, Copy)]
pub(crate) enum DigestScope {
    /// What the machine gives as its own digest.
    MachineDigest,
    /// Everything that a snapshot holds.
    WholeMetadata,
}

/// What execution tells ordering.
pub(crate) enum Report {
    Applied(MachineState),
    BundleDone(Box<BundleOutcome>),
    Read(UnansweredReads),
    /// The machine's next deadline may depend on its environment.
    EnvironmentSet(MachineState),
    Frozen,
    Saved(Checkpoint),
    /// The state was not frozen, or could not be saved, and execution has paused.
    NotSaved,
    Rewritten(Checkpoint, RewriteOutcome),
    /// The state stays frozen, until [`Work::Save`] comes again.
    NoRoomToSave,
    Digested {
        checkpoint: Checkpoint,
        digest: StateDigest,
    },
    /// The checkpoint has no digest, since some of it is damaged.
    NotDigested,
    Installed {
        checkpoint: Checkpoint,
        manifest: Box<Manifest>,
        state: MachineState,
    },
    /// Execution does no more work, and fails the requests that it is given. All before that place has run.
    Halted(Halt),
    /// The state is wrong, and nothing has got out that followed from that. Execution fails the requests that it is
    /// given, and answers no batch, until it has installed a snapshot.
    Paused,
    /// Follows [`Report::Paused`], once it is known which step of which batch is the first that has not run.
    Stuck(ApplyPoint),
}

/// Where the state machine has panicked, or has come to a command that this member has promised not to apply.
#[derive(Clone, Debug)]
pub struct Halt {
    pub(crate) batch: BatchId,
    /// `None` if the machine was being told the batch's time.
    pub(crate) index: Option<u32>,
    /// The panic's message, which may quote a client.
    pub reason: String,
}

impl Halt {
    /// The position of the decision.
    pub fn position(&self) -> LogPosition {
        self.batch.position
    }

    /// What tells the command from the others of that decision. `None` if it was no command.
    pub fn command(&self) -> Option<String> {
        self.entry().map(|entry| entry.to_string())
    }

    pub(crate) fn entry(&self) -> Option<EntryId> {
        Some(EntryId { batch: self.batch, index: self.index? })
    }
}

/// The little that ordering must know of the state machine.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MachineState {
    /// The weight of the changes that no checkpoint has taken.
    pub(crate) unsaved_bytes: usize,
    /// When log time must next advance, even if no command comes.
    pub(crate) next_deadline: Option<LogTime>,
    /// Whether it can go on without keys that are damaged on every member.
    pub(crate) survives_loss: bool,
}

/// The rest of some [`ClearedReads`], which must be given again.
pub(crate) struct UnansweredReads {
    pub(crate) reads: VecDeque<Read>,
    /// Whether the first waits for log time to advance, and not just for another turn.
    pub(crate) needs_tick: bool,
}
