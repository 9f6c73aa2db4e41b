//! What is asked of a state machine, and why it may go unanswered.

/// The largest command or query: a 64 MiB value, with room for what surrounds it.
pub const COMMAND_BYTES_MAX: usize = 65 << 20;

/// A command or a query.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// For [`StateMachine::apply`](crate::StateMachine::apply), on every member.
    Command(Vec<u8>),
    /// For [`StateMachine::query`](crate::StateMachine::query).
    Query(Vec<u8>),
    /// As a query, but answered from what this member has applied, without a quorum. The answer may be stale, and is
    /// never older than one that the member has given before. To keep that promise, a member that has just started or
    /// has taken a peer's state answers only once it has reached a quorum. Under HotStuff it is an ordinary query.
    LocalQuery(Vec<u8>),
}

/// Why a request got no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// No quorum answered in time, or this member is repairing its store or has halted. The request has had no effect
    /// and never will, so it is safe to send it again.
    #[error(
        "no quorum answered in time, or this member cannot serve just now; the command was not executed"
    )]
    NotExecuted,
    /// The command left this member, but its result did not come back. It has taken effect once,
    /// or will, or never will; sending it again may run it twice.
    #[error("the outcome is unknown; the command may have taken effect, or may yet")]
    OutcomeUnknown,
    /// The request is over the size limit, and was not executed.
    #[error("the command is larger than {COMMAND_BYTES_MAX} bytes and was not executed")]
    TooLarge,
    /// The cluster runs HotStuff, and none of its client keys has signed the request.
    #[error(
        "this cluster runs only commands that are signed with one of its client keys, as \
         `hedgerow proxy` does; the command was not executed"
    )]
    Unsigned,
}
