//! What one member's workers are running for its clients, and who waits for reserved keys. None of it is
//! replicated.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::Duration;

use hedgerow_machine::Cancellation;

use crate::commands::SessionCommand;
use crate::error::{CommandError, Outcome};
use crate::outlet::Outlet;
use crate::resp::Reply;
use crate::users::{User, UserId};

/// Many renewals in a row can be late before a reservation lapses.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);

/// Further queries of one queue wait in their sessions. Each counts its own size, and this much for its clone.
const QUEUED_BYTES_MAX: usize = 64 << 20;
const CLONE_BYTES: usize = 256 << 10;

/// Why the cluster has ended a command that was running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Abort {
    Killed,
    TimeLimit,
    /// It has held a whole database for too long, for a user who has only some of its keys.
    Intrusion,
    /// Its member was silent, or has given it up.
    Lapsed,
}

impl Abort {
    /// The reply to the command. `None` if it is safe to send it again.
    pub(crate) fn error(self) -> Option<CommandError> {
        match self {
            Self::Killed => {
                Some(CommandError::new("ERR Script killed by user with SCRIPT KILL..."))
            }
            Self::TimeLimit => Some(TIME_LIMIT),
            Self::Intrusion => Some(CommandError::new(
                "ERR the command was stopped after 2 seconds, and has changed nothing; a user with prefixes \
                 must declare the keys of a longer one, and at most 4096",
            )),
            Self::Lapsed => None,
        }
    }
}

pub(crate) const TIME_LIMIT: CommandError =
    CommandError::new("ERR the command was stopped after 5 minutes, and has changed nothing");

/// What a program waits for. Offers end so often that they must not wake those who wait for reserved keys.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Obstacle {
    Reservation,
    Offer,
}

/// What a server does for a slow command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A read-only script on one of its workers.
    Script,
    /// The work of that reservation. Under HotStuff every member has this role.
    Worker(u64),
    /// The session that holds that reservation.
    Session(u64),
}

impl Role {
    fn held_reservation(self) -> Option<u64> {
        if let Self::Session(id) = self { Some(id) } else { None }
    }
}

/// One command that is on a worker, or about to be.
#[derive(Debug)]
struct Running {
    role: Role,
    cancellation: Cancellation,
    abort: Option<Abort>,
    /// Whether a renewal has been due since it began. Shorter scripts are not worth a word in the log.
    is_old: bool,
}

/// What the lock guards.
#[derive(Debug, Default)]
struct Entries {
    running: BTreeMap<u64, Running>,
    last_number: u64,
    /// The reservations whose sessions have let go of them.
    abandoned: Vec<u64>,
    /// Whether the last renewal said that read-only scripts run here.
    has_announced_scripts: bool,
    renew_at: Option<Duration>,
    /// What the queries in each of the workers' queues count for.
    queued_bytes: BTreeMap<&'static str, usize>,
    /// For each obstacle, by their connections.
    waiting: [BTreeMap<u64, Waker>; 2],
    /// Likewise.
    outlets: BTreeMap<u64, Arc<Outlet>>,
}

/// What a server tells the cluster of its slow commands.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Renewal {
    pub(crate) renewed: Vec<u64>,
    pub(crate) abandoned: Vec<u64>,
    pub(crate) runs_scripts: bool,
}

/// What tells scripts of the server on whose worker they run.
pub(crate) trait ScriptServer: std::fmt::Debug + Send + Sync {
    /// Answers a command as the session of that user would.
    fn answer(
        &self,
        command: (SessionCommand, &str),
        args: &[&[u8]],
        user: (UserId, &Arc<User>),
        reply: &mut Reply,
    ) -> Outcome;
}

pub(crate) const NO_SERVER: CommandError =
    CommandError::new("ERR this script runs on every member, so it cannot ask about its server");

/// Joins a member's sessions, its workers and its keyspace's events.
#[derive(Debug, Default)]
pub struct SlowCommands {
    entries: Mutex<Entries>,
    /// How many of each obstacle have ended.
    ends: [AtomicU64; 2],
    on_change: OnceLock<Waker>,
    /// There is none under HotStuff, where the sessions are in proxies.
    pub(crate) server: OnceLock<Box<dyn ScriptServer>>,
}

impl SlowCommands {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().expect("no holder of the lock panics")
    }

    /// Has `waker` woken whenever the [`alarm`](Self::alarm) may have come nearer. Only the first call counts.
    pub fn wake_on_change(&self, waker: Waker) {
        self.on_change.get_or_init(|| waker);
    }

    /// When a [renewal](crate::ConnectionRegistry::slow_renewal) is next due, as of the last call for one.
    pub fn alarm(&self) -> Option<Duration> {
        self.entries().renew_at
    }

    /// Lists a command for as long as the guard lives.
    pub(crate) fn begin(self: &Arc<Self>, role: Role, cancellation: Cancellation) -> SlowCommand {
        let mut entries = self.entries();
        entries.last_number += 1;
        let number = entries.last_number;
        let running = Running { role, cancellation, abort: None, is_old: false };
        entries.running.insert(number, running);
        self.on_change.get().filter(|_| entries.renew_at.is_none()).inspect(|it| it.wake_by_ref());
        SlowCommand { all: self.clone(), number, is_settled: false }
    }

    /// Counts a query of that size for as long as the place lives. `None` if the queue is full.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        queue: &'static str,
        bytes: usize,
    ) -> Option<QueuePlace> {
        let (mut entries, bytes) = (self.entries(), bytes + CLONE_BYTES);
        let queued = Some(entries.queued_bytes.entry(queue).or_default())
            .filter(|it| **it < QUEUED_BYTES_MAX)?;
        *queued += bytes;
        Some(QueuePlace { all: self.clone(), queue, bytes })
    }

    /// Lets workers stream replies to that connection, or no longer.
    pub(crate) fn set_outlet(&self, connection: u64, outlet: Option<Arc<Outlet>>) {
        match outlet {
            Some(outlet) => self.entries().outlets.insert(connection, outlet),
            None => self.entries().outlets.remove(&connection),
        };
    }

    pub(crate) fn outlet_of(&self, connection: u64) -> Option<Arc<Outlet>> {
        self.entries().outlets.get(&connection).cloned()
    }

    pub(crate) fn runs_scripts(&self) -> bool {
        self.entries().running.values().any(|it| it.role == Role::Script)
    }

    /// Stops the workers that have this role.
    pub(crate) fn stop(&self, role: Role, abort: Abort) {
        for running in self.entries().running.values_mut().filter(|it| it.role == role) {
            running.abort.get_or_insert(abort);
            running.cancellation.cancel();
        }
    }

    /// It changes whenever keys may have become free.
    pub(crate) fn ends(&self) -> [u64; 2] {
        self.ends.each_ref().map(|count| count.load(Relaxed))
    }

    /// Has `waker` woken when [`ends`](Self::ends) next changes. The caller must look at that afterwards.
    pub(crate) fn wake_on_end(&self, obstacle: Obstacle, connection: u64, waker: &Waker) {
        self.entries().waiting[obstacle as usize].insert(connection, waker.clone());
    }

    pub(crate) fn on_end(&self, obstacle: Obstacle) {
        self.ends[obstacle as usize].fetch_add(1, Relaxed);
        std::mem::take(&mut self.entries().waiting[obstacle as usize])
            .into_values()
            .for_each(Waker::wake);
    }

    /// What must be logged by `now`, if anything.
    pub(crate) fn renewal(&self, now: Duration) -> Option<Renewal> {
        let entries = &mut *self.entries();
        let abandoned = std::mem::take(&mut entries.abandoned);
        if entries.running.is_empty() && !entries.has_announced_scripts && abandoned.is_empty() {
            entries.renew_at = None;
            return None;
        }
        if now < *entries.renew_at.get_or_insert(now + RENEWAL_INTERVAL) && abandoned.is_empty() {
            return None;
        }
        entries.renew_at = Some(now + RENEWAL_INTERVAL);
        let renewed =
            Vec::from_iter(entries.running.values().filter_map(|it| it.role.held_reservation()));
        let runs_scripts = entries.running.values().any(|it| it.role == Role::Script && it.is_old);
        entries.running.values_mut().for_each(|it| it.is_old = true);
        let had_scripts = std::mem::replace(&mut entries.has_announced_scripts, runs_scripts);
        let is_needed = runs_scripts || had_scripts || renewed.len() + abandoned.len() > 0;
        is_needed.then_some(Renewal { renewed, abandoned, runs_scripts })
    }
}

/// A query's room in a queue.
pub(crate) struct QueuePlace {
    all: Arc<SlowCommands>,
    queue: &'static str,
    bytes: usize,
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut entries = self.all.entries();
        let queued = entries.queued_bytes.entry(self.queue).or_default();
        let before = std::mem::replace(queued, *queued - self.bytes);
        drop(entries);
        // Those who wait come back together, so they are woken only once there is room for many.
        if (before - self.bytes..before).contains(&(QUEUED_BYTES_MAX / 2)) {
            self.all.on_end(Obstacle::Reservation);
        }
    }
}

/// Keeps a command in its member's list. When a session drops it, its reservation is given up.
#[derive(Debug)]
pub(crate) struct SlowCommand {
    all: Arc<SlowCommands>,
    number: u64,
    is_settled: bool,
}

impl SlowCommand {
    /// Why the cluster has ended it, if it has.
    pub(crate) fn abort(&self) -> Option<Abort> {
        self.all.entries().running.get(&self.number)?.abort
    }

    /// Says that the reservation needs no abort, since it has been committed or has ended.
    pub(crate) fn settle(&mut self) {
        self.is_settled = true;
    }
}

impl Drop for SlowCommand {
    fn drop(&mut self) {
        let mut entries = self.all.entries();
        let running = entries.running.remove(&self.number);
        if let Some(id) =
            running.and_then(|it| it.role.held_reservation()).filter(|_| !self.is_settled)
        {
            entries.abandoned.push(id);
            self.all.on_change.get().inspect(|waker| waker.wake_by_ref());
        }
    }
}
