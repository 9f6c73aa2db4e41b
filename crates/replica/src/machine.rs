use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use hedgerow_store::Table;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::Version;

/// A reading of the cluster's steady clock, which never runs backwards and is the same on every
/// member for the same command. The clock starts at the members' wall clocks, and does not follow
/// them when they step. So use it for durations, and [`Context::date`] for the date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogTime(u64);

impl LogTime {
    /// The time that many microseconds after the Unix epoch.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Microseconds since the Unix epoch.
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if that is later.
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// The time `span` later.
    pub fn after(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    /// The time `span` earlier.
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    pub(crate) fn shifted(self, micros: i64) -> Self {
        Self(self.0.saturating_add_signed(micros))
    }

    /// The microseconds by which this is later than `other`, or less than zero if it is earlier.
    pub(crate) fn lead_over(self, other: Self) -> i64 {
        self.0.wrapping_sub(other.0) as i64
    }
}

/// What the cluster has agreed on that may affect a command or a query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Environment {
    /// The cluster version.
    pub version: Version,
    /// What to add to a [`LogTime`] to get the date. It changes when a quorum's wall clocks have
    /// disagreed with the date for ten seconds.
    pub date_offset_micros: i64,
}

/// All that a command may depend on, besides its own bytes and the state.
#[derive(Debug)]
pub struct Context {
    now: LogTime,
    environment: Environment,
    seed: [u8; 32],
    random: Option<ChaCha8Rng>,
    pub(crate) wants_reply: bool,
}

impl Context {
    /// A context for testing a state machine on its own.
    pub fn new(now: LogTime, seed: [u8; 32]) -> Self {
        Self { now, environment: Environment::default(), seed, random: None, wants_reply: true }
    }

    /// The same for a command that was logged under `version`.
    pub fn at_version(self, version: Version) -> Self {
        let environment = Environment { version, ..self.environment };
        self.within(environment)
    }

    pub(crate) fn within(self, environment: Environment) -> Self {
        Self { environment, ..self }
    }

    /// The same on a member where nobody waits, for testing that the state is no different there.
    pub fn without_reply(self) -> Self {
        Self { wants_reply: false, ..self }
    }

    /// The time of this command, for measuring durations.
    pub fn now(&self) -> LogTime {
        self.now
    }

    /// The date of this command. Unlike [`now`](Self::now) it steps, in either direction, when a
    /// quorum's wall clocks have.
    pub fn date(&self) -> SystemTime {
        let date = self.now.shifted(self.environment.date_offset_micros);
        SystemTime::UNIX_EPOCH + date.since(LogTime::default())
    }

    /// The cluster version under which this command was logged.
    pub fn version(&self) -> Version {
        self.environment.version
    }

    /// A random number that is the same on every member. It is not secret.
    pub fn random(&mut self) -> u64 {
        self.random.get_or_insert_with(|| ChaCha8Rng::from_seed(self.seed)).next_u64()
    }

    /// False where nobody waits for the reply, so building it can be skipped. This differs
    /// between members, and must never affect the state.
    pub fn wants_reply(&self) -> bool {
        self.wants_reply
    }
}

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

    /// Freezes all the state that is not in tables. The result is read on another thread while
    /// commands go on, so a large state should share its data with it rather than copy it. Its
    /// bytes are held in memory until they are saved.
    fn snapshot(&self) -> Box<dyn Read + Send>;

    /// Replaces that state with what a [`snapshot`](Self::snapshot) of any member yielded. The
    /// bytes have passed their checksum. The tables are replaced afterwards.
    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()>;

    /// The machine's tables, always the same ones, each under a name of its own. They start as
    /// `Table::default()`; the node fills them from its store, and they must stay where they are.
    ///
    /// Tables may be larger than memory. If reading one meets damage, go on in any way that does
    /// not panic: the node stops before any reply or change that followed gets out.
    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        Vec::new()
    }

    /// Stands for the state that is not in tables when members compare their states, as they do
    /// their tables. Equal states must give equal bytes: a member that differs from a quorum stops.
    fn digest(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Tells the machine what holds for the calls that follow, for those that have no [`Context`].
    /// The node keeps it, and tells it again after a restore, so it belongs in no snapshot.
    fn set_environment(&mut self, environment: Environment) {
        let _ = environment;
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
