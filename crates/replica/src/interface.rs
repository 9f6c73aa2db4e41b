//! What passes between a replica and its driver.

use bytes::Bytes;
use hedgerow_consensus::{Instant, Position, Signature};
use hedgerow_store::Checkpoint;

use crate::{
    Attestation, Change, ClientId, Completion, Contact, Fault, KeyGenerations, KeyHolder, LineId,
    LogJob, LogTime, PeerId, ReadJob, RequestError, SnapshotJob,
};

/// A member's clocks, read at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Time {
    /// The monotonic clock.
    pub now: Instant,
    /// The wall clock, which may be wrong and may jump.
    pub wall: LogTime,
    /// The clock that outlasts the process.
    pub uptime: Uptime,
}

/// How long a machine has been up, with any time that it was suspended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Uptime {
    /// Tells this boot of this machine from any other. Only readings that share it can be compared.
    pub machine_boot: u64,
    /// The reading. It is in whole microseconds, as log time is, so that no rounding adds up.
    pub now: Instant,
}

/// The driver's name for a request. Each request gets exactly one [`Output::Reply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

impl RequestId {
    /// For what the replica submits by itself. Its reply goes nowhere.
    pub(crate) const OWN: Self = Self(u64::MAX);
}

/// Something that happened to a member.
pub enum Input<M> {
    /// A command to replicate. Those that run, run in the order of their arrival. The driver
    /// bounds how many requests are unanswered.
    Command(RequestId, Bytes),
    /// A query to answer linearizably. Queries too are answered in order.
    Query(RequestId, Bytes),
    /// A change to the members. [`Refusal::check`](crate::Refusal::check) reads its reply. Under
    /// HotStuff it needs an epoch, and the administrator's signature [for it](Change::statement).
    Change(RequestId, Change, Option<(u32, Signature)>),
    /// Answered once every command that was answered anywhere before it has been applied here.
    Barrier(RequestId),
    /// Answered by [`Output::Saved`], with all that has been applied here. With the flag, under
    /// HotStuff, it waits until the checkpoint is attested.
    Save(RequestId, bool),
    /// The holder has a key of this generation. Answered once its older keys are refused here.
    KeyUsed(RequestId, KeyHolder, u64),
    /// The founders may start the cluster, since nothing could make them start it a second time.
    Found,
    /// A message from an authenticated peer.
    Message(PeerId, Bytes),
    /// A message from an authenticated [`Client`](crate::Client).
    Client(LineId, ClientId, Bytes),
    /// Messages can now be sent to this peer.
    LinkUp(PeerId),
    /// The peer's connection closed.
    LinkDown(PeerId),
    /// A peer has this member among those that it [refuses](Contacts::refused).
    Dismissed(PeerId),
    /// The member is about to stop, and should hand over the lead.
    Retire,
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
    Send(PeerId, Bytes, Priority),
    /// Answer a request.
    Reply(RequestId, Result<Vec<u8>, RequestError>),
    /// Answer an [`Input::Save`] with a checkpoint and its position, attested under HotStuff.
    Saved(RequestId, Checkpoint, Position, Option<Attestation>),
    /// Send a message to a client, or lose it.
    Tell(LineId, Bytes, Priority),
    /// Talk to these peers from now on. The first output of a boot is one of these.
    Contacts(Contacts),
    /// Run this after the earlier log jobs.
    Log(LogJob),
    /// Run this after the earlier snapshot jobs.
    Snapshot(SnapshotJob<M>),
    /// Run this on a third worker, so that copies and audits go on while checkpoints are saved.
    Read(ReadJob),
    /// Drop the replica.
    Stop(Fault),
}

/// Whom a member talks to. It also listens to any other with a key of the cluster's, which may
/// have joined since.
#[derive(Clone, Debug, Default)]
pub struct Contacts {
    /// Those to dial.
    pub peers: Vec<Contact>,
    /// Those that were removed. They must be turned away, and told so.
    pub refused: Vec<PeerId>,
    /// Keys that are older than these must be turned away too.
    pub key_generations: KeyGenerations,
}
