//! What passes between a driver and a replica, or a client that believes no single member.

use bytes::Bytes;
use hedgerow_consensus::{Instant, LogPosition};
use hedgerow_machine::{LogTime, Request, RequestError, SlowHandle};
use hedgerow_store::Checkpoint;

use crate::error::Fault;
pub(crate) use crate::protocol::RequestId;
use crate::protocol::{
    Attestation, Change, ClientId, Contact, KeyGenerations, KeyHolder, MemberId, Refusal,
    ValidatorSet, Warrant,
};
use crate::storage::{Completion, Job};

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

/// The host's name for a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientConnection(pub u64);

/// What a caller can ask of a group.
#[derive(Debug)]
pub enum Operation {
    /// A command to replicate. Those that run, run in the order of their arrival. The host bounds
    /// how many requests are unanswered.
    Command(Bytes),
    /// A query to answer linearizably. Queries too are answered in order.
    Query(Bytes),
    /// A query to answer from this member's state, which is never older than at any earlier answer.
    LocalQuery(Bytes),
    /// A change to the configuration. Under HotStuff it needs a warrant, and takes effect a little
    /// after its reply.
    Change(Change, Option<Warrant>),
    /// Answered with a position, once later operations will see every command that was answered
    /// anywhere before this one.
    Barrier,
    /// Answered with a checkpoint of all that has been delivered here.
    Checkpoint {
        /// Whether to wait for the members' signatures on it, where they may lie.
        wants_attestation: bool,
    },
    /// Answered once the store's file is about as small as the latest checkpoint allows.
    Shrink,
    /// Asks the members to let this voter lead for a while, if it is fit to. It is answered at once.
    Nominate(MemberId),
    /// Answered once this member has promised never to apply the command at this position on which it has halted.
    Skip(LogPosition),
    /// Answered once the holder's older keys are refused here.
    KeyUsed {
        /// Whose key it is.
        holder: KeyHolder,
        /// The generation of the key that is in use.
        generation: u64,
    },
}

impl From<Request> for Operation {
    fn from(request: Request) -> Self {
        match request {
            Request::Command(command) => Self::Command(command.into()),
            Request::Query(query) => Self::Query(query.into()),
            Request::LocalQuery(query) => Self::LocalQuery(query.into()),
            other => unreachable!("this release has no request {other:?}"),
        }
    }
}

/// What an [`Operation`] is answered with.
pub enum Reply {
    /// The state machine's reply to a command or a query.
    Machine(Vec<u8>),
    /// Any other operation has taken effect, in the decision at this position or before it.
    Done(LogPosition),
    /// A change was not made.
    Refused(Refusal),
    /// The checkpoint that was asked for.
    Checkpoint(Box<SavedCheckpoint>),
}

/// A checkpoint that is on disk.
#[derive(Clone)]
pub struct SavedCheckpoint {
    /// Its contents.
    pub checkpoint: Checkpoint,
    /// The last decision that it holds whole.
    pub position: LogPosition,
    /// The members' signatures on it, if it has any.
    pub attestation: Option<Attestation>,
}

/// A message from an authenticated client of a HotStuff cluster.
pub struct ClientMessage {
    /// Where it came from, and where answers go.
    pub connection: ClientConnection,
    /// Whom the connection's certificate names.
    pub client: ClientId,
    /// The message.
    pub bytes: Bytes,
}

/// Something that happened to one group of a host.
pub(crate) enum Input {
    Request(RequestId, Operation),
    /// The founders may start the cluster, since nothing could make them start it a second time.
    Found,
    Message(MemberId, Bytes),
    Client(ClientMessage),
    LinkUp(MemberId),
    LinkDown(MemberId),
    Dismissed(MemberId),
    /// The member is about to stop, and should hand over the lead.
    Shutdown,
    Completion(Completion),
}

/// Messages of one priority should keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Priority {
    /// Small, and should wait for no bulk data.
    Urgent,
    /// Batches, and snapshots.
    Bulk,
}

/// Something that one group of a host needs done.
pub(crate) enum Output {
    /// Send a message, or lose it.
    Send(MemberId, Bytes, Priority),
    SendToClient(ClientConnection, Bytes, Priority),
    Reply(RequestId, Result<Reply, RequestError>),
    /// A worker is about to build the reply to this request.
    SlowReply(RequestId, SlowHandle),
    /// A worker is about to build a reply for a HotStuff client. The handle is cancelled once that is over.
    SlowReceipt(SlowHandle),
    /// Talk to these peers from now on. The first output of a boot is one of these.
    Contacts(Contacts),
    /// A client has proof of a later validator set.
    Validators(ValidatorSet),
    FoundersMet(FoundersMet),
    Job(Job),
    Stop(Fault),
}

/// All the founders of a group have met. From then on this member must never be given
/// [founders](crate::Config::founders) again, or they would start a second cluster if they all lost
/// their disks. The host sees to that, and then gives [`Event::Found`](crate::Event::Found).
#[derive(Clone, Copy, Debug)]
pub struct FoundersMet {
    /// Tells this member's data directory from any other that it is started with.
    pub disk: u64,
    /// Whether the cluster has started already.
    pub is_founded: bool,
}

/// Whom a member talks to. It also listens to any other with a key of the cluster's, which may
/// have joined since.
#[derive(Clone, Debug, Default)]
pub struct Contacts {
    /// The peers to dial.
    pub peers: Vec<Contact>,
    /// The members that were removed. They must be turned away, and told so.
    pub refused: Vec<MemberId>,
    /// Keys that are older than these must be turned away too.
    pub key_generations: KeyGenerations,
}
