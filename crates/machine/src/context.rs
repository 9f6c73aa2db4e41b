use std::time::SystemTime;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::log_time::LogTime;
use crate::version::Version;

/// What the cluster has agreed on that may affect a command or a query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Environment {
    /// The cluster version.
    pub version: Version,
    /// What to add to a [`LogTime`] to get the date. It changes when a quorum's wall clocks have
    /// disagreed with the date for ten seconds.
    pub date_offset_micros: i64,
    /// Whether every member builds and signs each reply, as under HotStuff. No reply may then depend on
    /// anything that is not replicated.
    pub signs_replies: bool,
    /// The size of the smallest voter's disk, among those that tell theirs. Under HotStuff as many of the smallest are
    /// left out as members may lie.
    pub disk_bytes: Option<u64>,
    /// Whether too few voters have disk space left to make a quorum. They go on in a small reserve, so a machine should
    /// refuse commands that add data, and take those that remove some.
    pub is_out_of_space: bool,
}

impl Environment {
    /// The environment of a cluster at `version`, whose date is that far ahead of its log time.
    #[doc(hidden)]
    pub fn new(version: Version, date_offset_micros: i64) -> Self {
        Self { version, date_offset_micros, ..Self::default() }
    }

    /// The same, in a cluster that [signs its replies](Self::signs_replies) or does not.
    #[doc(hidden)]
    pub fn signing_replies(self, signs_replies: bool) -> Self {
        Self { signs_replies, ..self }
    }

    /// The same, in a cluster with such disks.
    #[doc(hidden)]
    pub fn on_disks(self, disk_bytes: Option<u64>, is_out_of_space: bool) -> Self {
        Self { disk_bytes, is_out_of_space, ..self }
    }
}

/// All that a command may depend on, besides its own bytes and the state.
#[derive(Debug)]
pub struct Context {
    now: LogTime,
    environment: Environment,
    seed: [u8; 32],
    random: Option<ChaCha8Rng>,
    wants_reply: bool,
    is_trusted: bool,
}

impl Context {
    /// A context for testing a state machine on its own.
    pub fn new(now: LogTime, seed: [u8; 32]) -> Self {
        let environment = Environment::default();
        Self { now, environment, seed, random: None, wants_reply: true, is_trusted: true }
    }

    /// The context of a command that was logged under `version`.
    pub fn at_version(self, version: Version) -> Self {
        let environment = Environment { version, ..self.environment };
        self.within(environment)
    }

    /// The context of a command that runs in `environment`.
    #[doc(hidden)]
    pub fn within(self, environment: Environment) -> Self {
        Self { environment, ..self }
    }

    /// The context on a member where nobody waits, for testing that the state is no different
    /// there.
    pub fn without_reply(self) -> Self {
        Self { wants_reply: false, ..self }
    }

    /// Says whether anybody waits for the reply to the next command.
    #[doc(hidden)]
    pub fn set_wants_reply(&mut self, wants_reply: bool) {
        self.wants_reply = wants_reply;
    }

    /// Says whether the next command [is trusted](Self::is_trusted).
    #[doc(hidden)]
    pub fn set_trusted(&mut self, is_trusted: bool) {
        self.is_trusted = is_trusted;
    }

    /// Whether the command comes from a member that cannot lie, or is a
    /// [voucher](crate::SlowReply::vouching) that enough members have signed. Only such a command may state what a
    /// worker has computed.
    #[doc(hidden)]
    pub fn is_trusted(&self) -> bool {
        self.is_trusted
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
