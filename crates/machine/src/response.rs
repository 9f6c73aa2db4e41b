//! Replies that take too long to build on the node's own thread.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hedgerow_store::DamageWatch;

use crate::cancellation::Cancellation;
use crate::memory::WorkMemory;
use crate::slow_log::RequestSummary;

/// What the clone of the state that goes with a slow reply is taken to weigh.
const CLONE_BYTES: usize = 64 << 10;

/// A reply, or the work that is left to make one.
#[derive(Debug)]
pub enum Response {
    /// The reply.
    Ready(Vec<u8>),
    /// A worker builds the reply, while the node goes on with later requests.
    Slow(SlowReply),
}

impl Response {
    /// Tells operators what the request is, if its reply is slow. Only then is `summarize` called.
    pub fn summarized(mut self, summarize: impl FnOnce() -> RequestSummary) -> Self {
        if let Self::Slow(slow) = &mut self {
            slow.handle.summary = summarize().into();
        }
        self
    }

    /// The reply, built on this thread if need be. It is for testing a machine on its own.
    pub fn finish(self) -> Vec<u8> {
        match self {
            Self::Ready(reply) => reply,
            Self::Slow(slow) => slow.build(),
        }
    }
}

/// Tells whether a slow reply's work has read a damaged block. Clones share it.
#[derive(Clone, Default)]
pub struct Source(Arc<OnceLock<DamageWatch>>);

impl Source {
    /// The node calls it on the worker, before the work starts.
    pub fn watch(&self) {
        self.0.get_or_init(DamageWatch::begin);
    }

    /// Whether no read has met damage so far. Work may let out a part of its reply early only if this holds.
    pub fn is_intact(&self) -> bool {
        self.0.get().is_none_or(|watch| !watch.has_met_damage())
    }
}

/// What a node keeps of a slow reply while a worker has it.
#[derive(Clone, Debug)]
pub struct SlowHandle {
    /// What ends the work early.
    pub cancellation: Cancellation,
    /// What operators are told of it.
    pub summary: Arc<RequestSummary>,
    /// What counts its memory.
    pub memory: Arc<WorkMemory>,
}

impl SlowHandle {
    /// For work that holds nothing but its clones from the start.
    pub fn new(summary: RequestSummary, cancellation: Cancellation) -> Self {
        let memory = WorkMemory::new(CLONE_BYTES, cancellation.clone());
        Self { cancellation, summary: summary.into(), memory }
    }
}

/// Makes the command that vouches for a reply, if that needs one.
type MakeVouchedCommand = Box<dyn FnOnce(&[u8]) -> Option<Vec<u8>> + Send>;

/// A slow reply that has been built for a client that believes no single member.
#[derive(Debug)]
pub struct VouchedReply {
    /// What the client is answered with.
    pub reply: Vec<u8>,
    /// The [command](SlowReply::vouching) that it gets logged first.
    pub vouched_command: Option<Vec<u8>>,
}

/// The work of building one reply. It owns all that it reads, such as [clones](crate::Table::cow_clone) of tables.
pub struct SlowReply {
    handle: SlowHandle,
    queue: &'static str,
    source: Source,
    build: Box<dyn FnOnce() -> Vec<u8> + Send>,
    make_vouched_command: Option<MakeVouchedCommand>,
    is_refusal: bool,
}

impl SlowReply {
    /// How long after it was left to a worker the node cancels it.
    pub const TIME_LIMIT: Duration = Duration::from_secs(300);

    /// `build` should look at a clone of `cancellation` now and then, and end early once that is cancelled.
    /// The node cancels it when its caller has gone, when the node stops, and at the
    /// [time limit](Self::TIME_LIMIT). What it returns is the reply in any case.
    pub fn new(
        cancellation: Cancellation,
        build: impl FnOnce() -> Vec<u8> + Send + 'static,
    ) -> Self {
        let summary = RequestSummary { command: "request".into(), ..Default::default() };
        Self {
            handle: SlowHandle::new(summary, cancellation),
            queue: "replies",
            source: Source::default(),
            build: Box::new(build),
            make_vouched_command: None,
            is_refusal: false,
        }
    }

    /// Stands in for a slow reply that this member has no room for. It needs no worker, and is no
    /// [`Response::Ready`] only because other members may have the room.
    #[doc(hidden)]
    pub fn refusal(reply: Vec<u8>) -> Self {
        Self { is_refusal: true, ..Self::new(Cancellation::default(), || reply) }
    }

    /// Whether it is a [refusal](Self::refusal).
    #[doc(hidden)]
    pub fn is_refusal(&self) -> bool {
        self.is_refusal
    }

    /// Lets a client that nobody trusts bring the result into the log. Under HotStuff each member signs the
    /// short command that `make` makes of the reply. With their signatures it is a *voucher*, which the client logs
    /// before any later request. It then runs as a [trusted](crate::Context::is_trusted) command.
    #[doc(hidden)]
    pub fn vouching(self, make: impl FnOnce(&[u8]) -> Option<Vec<u8>> + Send + 'static) -> Self {
        Self { make_vouched_command: Some(Box::new(make)), ..self }
    }

    /// Tells how many bytes the work holds from the start, besides its clones.
    #[doc(hidden)]
    pub fn holding(mut self, bytes: usize) -> Self {
        self.handle.memory = WorkMemory::new(CLONE_BYTES + bytes, self.cancellation().clone());
        self
    }

    /// Has it wait only behind the replies in the queue of that name. Each queue has threads of its own, so use
    /// a few, for work that should not hold up the other kinds.
    pub fn in_queue(self, queue: &'static str) -> Self {
        Self { queue, ..self }
    }

    /// The name of its queue.
    pub fn queue(&self) -> &'static str {
        self.queue
    }

    /// Has the node let `source` watch the work for damage.
    #[doc(hidden)]
    pub fn reading(self, source: Source) -> Self {
        Self { source, ..self }
    }

    /// For the node to start.
    #[doc(hidden)]
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// For the node that runs it.
    #[doc(hidden)]
    pub fn handle(&self) -> &SlowHandle {
        &self.handle
    }

    /// What ends the work early.
    pub fn cancellation(&self) -> &Cancellation {
        &self.handle.cancellation
    }

    /// Does the work.
    pub fn build(self) -> Vec<u8> {
        self.handle.memory.during(self.build)
    }

    /// Does the work, and makes the command that vouches for it.
    #[doc(hidden)]
    pub fn build_vouched(mut self) -> VouchedReply {
        let make_vouched_command = self.make_vouched_command.take();
        let reply = self.build();
        VouchedReply { vouched_command: make_vouched_command.and_then(|make| make(&reply)), reply }
    }
}

impl std::fmt::Debug for SlowReply {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SlowReply").finish_non_exhaustive()
    }
}
