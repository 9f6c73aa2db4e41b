use std::io::{self, Read};
use std::ops::RangeInclusive;

use hedgerow_store::Table;

use crate::context::{Context, Environment};
use crate::log_time::LogTime;
use crate::response::Response;

/// The state that a cluster replicates.
///
/// Every member applies the same commands in the same order, so [`apply`](Self::apply) and
/// [`advance`](Self::advance) must be deterministic: no clocks, no I/O, and no randomness or
/// iteration order but the [`Context`]'s. The machine stores nothing itself. At each start it is
/// rebuilt from its last checkpoint and the commands since.
///
/// A checkpoint saves a machine's [`snapshot`](Self::snapshot) whole, and of its
/// [`tables`](Self::tables) only what has changed. So keep a large state in tables.
///
/// Under HotStuff members sign their replies and their snapshots, so equal states must give equal
/// bytes there too.
///
/// A panic in `apply` repeats on every member at every restart. Answer a bad command with an
/// error reply instead.
pub trait StateMachine: Send + 'static {
    /// Runs a command, and returns its reply.
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8>;

    /// Lets out what commands have produced besides their replies, such as messages to this
    /// member's clients. [`apply`](Self::apply) and [`advance`](Self::advance) may have read a
    /// damaged block, so they only collect those. The node calls this once it knows that they have
    /// not, and before it sends their replies. It must not change the replicated state.
    fn release_events(&mut self) {}

    /// Answers a query. `now` is at least the time of the last command.
    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8>;

    /// Runs a command like [`apply`](Self::apply), but may leave a large reply to a worker. The state
    /// must have changed by the time that this returns.
    ///
    /// The node calls this in place of `apply`. Under HotStuff every member has a worker build the reply, so
    /// all must agree on which replies are slow, and on their summaries.
    fn begin_command(&mut self, command: &[u8], context: &mut Context) -> Response {
        Response::Ready(self.apply(command, context))
    }

    /// Answers a query like [`query`](Self::query), but may leave a large one to a worker, so that it
    /// holds up no vote and no other request. The node calls this in place of `query`.
    fn begin_query(&self, query: &[u8], now: LogTime) -> Response {
        Response::Ready(self.query(query, now))
    }

    /// Shows the machine some small commands or queries that come next, so that it can wait for their memory all at
    /// once. Members call it with different ones, so it must have no effect but speed.
    #[doc(hidden)]
    fn prefetch(&self, requests: &[&[u8]]) {
        let _ = requests;
    }

    /// Hands over what the machine no longer needs and would take long to free. Another thread drops it.
    #[doc(hidden)]
    fn take_garbage(&mut self) -> Option<Box<dyn Send>> {
        None
    }

    /// Freezes all the state that is not in tables. The result is read on another thread while
    /// commands go on, so a large state should share its data with it rather than copy it. Its
    /// bytes are held in memory until they are saved.
    fn snapshot(&self) -> Box<dyn Read + Send>;

    /// Replaces that state with what a [`snapshot`](Self::snapshot) of any member yielded. The
    /// bytes have passed their checksum. The tables are replaced afterwards. Events that have not been
    /// [released](Self::release_events) must be dropped, since they may rest on a damaged block.
    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()>;

    /// The machine's tables, always the same ones, each under a name of its own. They start as
    /// `Table::default()`; the node fills them from its store, and they must stay where they are.
    ///
    /// Tables may be larger than memory. If reading one meets damage, go on in any way that does
    /// not panic: no reply or change that followed gets out. After a command the node restores the machine from a peer.
    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        Vec::new()
    }

    /// Whether the machine can go on when keys of its tables are damaged on every member. It then implements
    /// [`on_loss`](Self::on_loss). Otherwise the first command that reads such a key stops all members from applying.
    fn survives_loss(&self) -> bool {
        false
    }

    /// All members have removed these keys from the tables, at this place in the log. The machine must make the rest
    /// of its state agree with that, and should remember what is lost, so that it answers with an error and not
    /// as if the keys had never been there. Like [`apply`](Self::apply), it must be deterministic.
    fn on_loss(&mut self, lost: &[LostHashes]) {
        let _ = lost;
    }

    /// Stands for the state that is not in tables when members compare their states, as they do
    /// their tables. Equal states must give equal bytes: a member that differs from a quorum copies a peer's state, and stops if it then differs again.
    fn digest(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Tells the machine what holds for the calls that follow, for those that have no [`Context`].
    /// The node keeps it, and tells it again after a restore, so it belongs in no snapshot.
    fn set_environment(&mut self, environment: Environment) {
        let _ = environment;
    }

    /// How much data the machine holds, for `hedgerow status` to warn by.
    #[doc(hidden)]
    fn data_size(&self) -> Option<DataSize> {
        None
    }

    /// Tells the time before each batch of commands. Whatever is due by `now` happens here.
    fn advance(&mut self, now: LogTime) {
        let _ = now;
    }

    /// When [`advance`](Self::advance) next has work. An idle cluster calls it soon after that.
    fn next_deadline(&self) -> Option<LogTime> {
        None
    }

    /// Whether the answer to `query` would change if time advanced to `now`. If so, the query
    /// waits until it has. Asked only once [`next_deadline`](Self::next_deadline) has passed.
    fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        let _ = (query, now);
        true
    }
}

/// Keys of which no member has a good copy. Their names are lost with them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostHashes {
    /// The name of their table.
    pub table: String,
    /// They had their [hashes](Table::hash) within this. It is a single hash if only one value was damaged.
    pub hashes: RangeInclusive<u64>,
}

/// How much data a machine holds.
#[derive(Clone, Copy, Debug)]
pub struct DataSize {
    /// As the quota counts it.
    pub used_bytes: u64,
    /// Beyond this, the machine refuses commands that could add data.
    pub quota_bytes: Option<u64>,
    /// Whether it makes room by itself, so that being near the quota is no trouble.
    pub can_evict: bool,
    /// How many keys are lost and have not been deleted. A range whose keys are unknown counts as one.
    pub lost_keys: u64,
}

/// The value of a read of a [`Table`], or the default if it met damage. A machine may go on with
/// that, since the node lets nothing out that follows.
pub fn unless_damaged<T: Default, E>(read: Result<T, E>) -> T {
    read.unwrap_or_default()
}
