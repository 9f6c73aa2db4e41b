//! What passes between a replica and its driver.

use bytes::Bytes;
use hedgerow_consensus::{Instant, MemberId, Position, Report};

use crate::{Completion, Fault, LogJob, LogTime, PeerStatus, RequestError, SnapshotJob, UploadJob};

/// Both of a member's clocks, read at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Time {
    /// The monotonic clock.
    pub now: Instant,
    /// The wall clock, which may be wrong and may jump.
    pub wall: LogTime,
}

/// The driver's name for a request. Each request gets exactly one [`Output::Reply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Something that happened to a member.
pub enum Input<M> {
    /// A command to replicate. Those that run, run in the order of their arrival. The driver
    /// bounds how many requests are unanswered.
    Command(RequestId, Bytes),
    /// A query to answer linearizably. Queries too are answered in order.
    Query(RequestId, Bytes),
    /// A message from an authenticated peer.
    Message(MemberId, Bytes),
    /// Messages can now be sent to this peer.
    LinkUp(MemberId),
    /// The peer's connection closed.
    LinkDown(MemberId),
    /// A worker finished a job.
    Completion(Completion<M>),
}

/// Messages of one priority should keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Priority {
    /// Small, and should wait for no bulk data.
    Urgent,
    /// Batches, and copies of the store.
    Bulk,
}

/// Something that a member needs done.
pub enum Output<M> {
    /// Send a message, or lose it.
    Send(MemberId, Bytes, Priority),
    /// Answer a request.
    Reply(RequestId, Result<Vec<u8>, RequestError>),
    /// Run this after the earlier log jobs.
    Log(LogJob),
    /// Run this after the earlier snapshot jobs.
    Snapshot(SnapshotJob<M>),
    /// Run this on a third worker, so that copies go on while checkpoints are saved.
    Upload(UploadJob),
    /// Drop the replica.
    Stop(Fault),
}

/// One member's view of itself and its cluster.
#[derive(Clone, Debug)]
pub struct Status {
    /// The member that is preferred as proposer.
    pub leader: Option<MemberId>,
    /// The engine's own figures.
    pub engine: Report,
    /// The last position applied here.
    pub applied: Position,
    /// The position of the last checkpoint.
    pub checkpointed: Position,
    /// Whether the next is being saved.
    pub is_checkpointing: bool,
    /// Whether all the founders have met.
    pub founded: bool,
    /// Whether this member reaches a quorum.
    pub has_quorum: bool,
    /// Whether it also has caught up.
    pub ready: bool,
    /// Every member, this one included.
    pub members: Vec<PeerStatus>,
}
