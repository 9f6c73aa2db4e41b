//! All that is replicated: sixteen databases, the scripts, and who waits or listens.

mod aborts;
mod bucket;
mod buckets;
mod changes;
mod clones;
mod collection;
mod database;
mod deadlines;
mod density;
mod entry;
mod eviction;
mod fields;
mod following;
mod key_set;
mod loss;
mod lost_keys;
mod members;
mod metadata;
mod notices;
mod pair_list;
mod reader_scripts;
mod record;
pub(crate) mod registrations;
mod reservations;
mod savepoint;
mod sorted;
mod stream;
mod summary;
mod sweep;
mod uses;
mod value;
mod watch;

use std::num::NonZeroU64;
use std::sync::{Arc, LazyLock};

pub(crate) use hedgerow_machine::unless_damaged;
use hedgerow_machine::{Environment, Table};

pub(crate) use self::aborts::piece_key;
pub(crate) use self::changes::{Change, Deferred};
pub(crate) use self::collection::{Collection, Edit, Kind, View};
pub(crate) use self::database::Database;
use self::database::Hold;
pub(crate) use self::entry::Entry;
pub use self::eviction::EvictionPolicy;
pub(crate) use self::eviction::Ranking;
pub(crate) use self::following::Follower;
pub(crate) use self::key_set::{Breadth, KeySet};
pub(crate) use self::metadata::{Libraries, Metadata};
pub(crate) use self::notices::{Class, Classes, Notice};
pub(crate) use self::pair_list::PairList;
use self::reader_scripts::ReaderScripts;
pub(crate) use self::reservations::{
    Claim, ConnectionId, LAPSE_MILLIS, Phase, PiecesDigest, Reservation, ReservationId,
};
use self::savepoint::Savepoint;
pub use self::stream::StreamId;
pub(crate) use self::stream::{Consumer, Delivery, Group, History};
pub(crate) use self::sweep::DISCARDED_MEMBERS_MAX;
pub(crate) use self::uses::{Measure, Use};
pub(crate) use self::value::{PIECE_BYTES, Value};
pub(crate) use self::watch::{Watch, WatchState};
use crate::directory::Directory;
use crate::error::CommandError;
use crate::events::Events;
use crate::gauges::{Expired, Figures, LookupTotals};
use crate::notifications::Matching;
use crate::registry::ConnectionRegistry;
use crate::settings::Settings;
use crate::slow_commands::SlowCommands;
use crate::users::Users;

/// Milliseconds of log time since the Unix epoch.
pub(crate) type Millis = i64;

/// How many `SELECT` can choose from.
pub const DATABASES: usize = 16;

/// The number that clients select a database by.
pub(crate) type DbIndex = u8;

/// How the [allowance](Keyspace::allowance_in_batch) shrinks. Ordinary commands still fit the smallest.
const BYTES_PER_HALVING: usize = 2 << 20;
const HALVINGS_MAX: usize = 8;

const SCRIPTS_TABLE: &str = "redis.scripts";
const PIECES_TABLE: &str = "redis.pieces";

/// What the store calls the tables of one database.
struct TableNames {
    records: String,
    parts: String,
}

impl TableNames {
    fn of(slot: usize) -> &'static Self {
        static ALL: LazyLock<[TableNames; DATABASES]> = LazyLock::new(|| {
            std::array::from_fn(|slot| TableNames {
                records: format!("redis.{slot}.keys"),
                parts: format!("redis.{slot}.parts"),
            })
        });
        &ALL[slot]
    }
}

/// How much a member does at a time on the thread that votes. It belongs to the cluster version, since all
/// members must agree on which commands fit. Only tests change it.
#[derive(Clone, Copy, Debug)]
pub struct Slices {
    /// The steps that a command may take before a worker runs it instead.
    pub allowance: usize,
    /// How many of a worker's changes are installed together.
    pub changes_per_piece: usize,
    /// How much of a long reply a worker sends at a time.
    pub reply_piece_bytes: usize,
}

impl Default for Slices {
    fn default() -> Self {
        Self { allowance: 2_000_000, changes_per_piece: 1024, reply_piece_bytes: 256 << 10 }
    }
}

/// Commands and queries share their code, which may write only for a command.
pub(crate) enum Access<'a> {
    Read(&'a Keyspace),
    Write(&'a mut Keyspace),
}

impl Access<'_> {
    pub(crate) fn get(&self) -> &Keyspace {
        match self {
            Self::Read(keyspace) => keyspace,
            Self::Write(keyspace) => keyspace,
        }
    }

    pub(crate) fn get_mut(&mut self) -> Result<&mut Keyspace, CommandError> {
        match self {
            Self::Read(_) => Err(CommandError::MUST_BE_LOGGED),
            Self::Write(keyspace) => Ok(keyspace),
        }
    }

    /// The database to read.
    #[inline]
    pub(crate) fn db(&self, index: DbIndex) -> &Database {
        match self {
            Self::Read(keyspace) => keyspace.db(index).settled(),
            Self::Write(keyspace) => keyspace.db(index),
        }
    }
}

/// The Redis data. The database passes it the commands that are for it.
#[derive(Default)]
pub struct Keyspace {
    /// Tables must stay where they are, so SWAPDB swaps the metadata's slots instead.
    pub(crate) databases: Box<[Database; DATABASES]>,
    /// Each script's text under its SHA-1.
    pub(crate) scripts: Table,
    pub(crate) reader_scripts: ReaderScripts,
    /// The pieces of reservations' changes that are not installed yet, under the id and their number.
    pub(crate) pieces: Table,
    pub(crate) metadata: Metadata,
    /// How much the latest batch has written. It is the same on every member, but no checkpoint comes amid a batch.
    pub(crate) batch_written_bytes: usize,
    /// Likewise, how many more keys it has evicted than added.
    pub(crate) batch_eviction_work: isize,
    /// How much this member has replied to the latest batch. It is no part of the replicated state,
    /// and neither is what follows.
    pub(crate) batch_reply_bytes: usize,
    pub(crate) environment: Environment,
    pub(crate) events: Events,
    pub(crate) lookups: Arc<LookupTotals>,
    pub(crate) matching: Matching,
    /// Those that this member's sessions have been told of.
    pub(crate) announced_settings: Settings,
    pub(crate) announced_directory: Arc<Directory>,
    /// Whether the latest eviction has found no key that may go.
    is_eviction_stuck: bool,
    pub(crate) savepoint: Savepoint,
    /// Clones that may be the last to hold much memory.
    retired: Vec<Database>,
    pub(crate) slices: Slices,
    pub(crate) slow_commands: Arc<SlowCommands>,
}

impl Keyspace {
    /// Has it collect the events for the clients of this server, and tell it what its workers run.
    pub fn serve(&mut self, server_id: NonZeroU64, registry: &ConnectionRegistry) {
        self.events.server_id = Some(server_id.get());
        self.events.has_trackers = registry.has_trackers.clone();
        self.events.watched = registry.watched.clone();
        self.lookups = registry.lookups.clone();
        self.slow_commands = registry.slow_commands().clone();
    }

    /// Who may log in.
    pub fn users(&self) -> &Arc<Users> {
        &self.metadata.users
    }

    /// The same, for the cluster's administrator to change.
    pub fn users_mut(&mut self) -> &mut Users {
        Arc::make_mut(&mut self.metadata.users)
    }

    /// The value that the latest command has given `maxmemory`, if any. The database keeps the quota, and must take
    /// this after each call that can run a command.
    pub fn take_requested_quota(&mut self) -> Option<u64> {
        self.metadata.requested_quota.take()
    }

    /// Tells the databases which notices and uses to keep. It must come before a command or a sweep.
    #[inline]
    pub(crate) fn follow_settings(&mut self) {
        let (published, measure) =
            (self.metadata.settings.notifications.published(), self.metadata.settings.measure());
        let wanted =
            if self.events.is_tracked() { published.with(Class::Modified) } else { published };
        let wanted =
            if self.events.watched.has_any() { wanted.with(Class::Created) } else { wanted };
        if self.databases[0].notices.wanted != wanted || self.databases[0].measure != measure {
            for db in self.databases.iter_mut() {
                db.notices.wanted = wanted;
                db.measure = measure;
            }
        }
    }

    pub(crate) fn is_of_a_worker(&self) -> bool {
        self.databases[0].is_of_a_worker()
    }

    /// For tests, in which small commands should go the way of large ones. All members need the same.
    pub fn set_slices(&mut self, slices: Slices) {
        self.slices = slices;
    }

    /// The allowance of the batch's next program. Short commands can write much, and no checkpoint makes room amid
    /// a batch. So the allowance halves as the batch writes, which sends further large writes to workers.
    pub(crate) fn allowance_in_batch(&self) -> usize {
        self.slices.allowance >> (self.batch_written_bytes / BYTES_PER_HALVING).min(HALVINGS_MAX)
    }

    /// The name under which a [`KeySet`] has `key`.
    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        self.databases[0].records.hash(key)
    }

    /// Tells each database which of its keys are reserved. It must follow every grant and every end.
    pub(crate) fn follow_reservations(&mut self) {
        self.databases.iter_mut().for_each(|db| db.holds.clear());
        self.leave_expiry_to_source();
        let all = self.metadata.reservations.all.iter();
        for reservation in all.filter(|it| it.holds_keys() && !it.claim.keys.is_empty()) {
            let hold =
                Hold { keys: reservation.claim.keys.clone().into(), since: reservation.began };
            for index in hold.keys.databases() {
                let slot = self.metadata.slots[usize::from(index)];
                self.databases[usize::from(slot)].holds.push(hold.clone());
            }
        }
    }

    pub(crate) fn slot(&self, index: DbIndex) -> usize {
        self.metadata.slots[usize::from(index)].into()
    }

    #[inline]
    pub(crate) fn db(&self, index: DbIndex) -> &Database {
        &self.databases[self.slot(index)]
    }

    #[inline]
    pub(crate) fn db_mut(&mut self, index: DbIndex) -> &mut Database {
        let slot = self.slot(index);
        self.protect(slot);
        &mut self.databases[slot]
    }

    pub(crate) fn swap(&mut self, a: DbIndex, b: DbIndex) {
        if a != b {
            let version = self.db(a).summary.version.max(self.db(b).summary.version);
            [a, b].into_iter().for_each(|it| self.db_mut(it).summary.count_swap(version));
            self.metadata.slots.swap(a.into(), b.into());
            self.invalidate_all();
            [a, b].into_iter().for_each(|db| self.announce_swapped_keys(db));
        }
    }

    /// Wakes the waiters whose keys have something for them.
    pub(crate) fn make_offers(&mut self, now: Millis) {
        let Metadata { registrations, slots, .. } = &mut self.metadata;
        let database = |index| &self.databases[usize::from(slots[usize::from(index)])];
        registrations.waiters.make_offers(database, now, &mut self.events);
        registrations.drop_unused_leases();
    }

    /// What counts against the quota: the keys, values, scripts and uninstalled pieces, with a fixed amount for each key.
    pub fn used_bytes(&self) -> u64 {
        self.databases.iter().map(|it| it.summary.used_bytes).sum::<u64>()
            + self.metadata.script_bytes
            + self.metadata.reservations.staged_bytes()
    }

    /// How many keys each database has, and how many of them have a deadline.
    fn sizes(&self) -> [[usize; 2]; DATABASES] {
        std::array::from_fn(|index| self.db(index as DbIndex).sizes())
    }

    /// What INFO shows of it.
    pub fn figures(&self) -> Figures {
        let Metadata { registrations, libraries, script_bytes, .. } = &self.metadata;
        let sum =
            |count: fn(Expired) -> u64| self.databases.iter().map(|db| count(db.expired)).sum();
        Figures {
            sizes: self.sizes(),
            expiring_hashes: std::array::from_fn(|index| {
                self.db(index as DbIndex).expiring_hashes()
            }),
            expired: Expired {
                keys: sum(|it| it.keys),
                fields: sum(|it| it.fields),
                evicted_keys: sum(|it| it.evicted_keys),
            },
            topics: registrations.subscribers.topic_counts(),
            awaited_keys: registrations.waiters.key_count(),
            libraries: libraries.len(),
            functions: libraries.values().map(|it| it.functions.len()).sum(),
            library_bytes: libraries.values().map(|it| it.code.len()).sum(),
            script_bytes: *script_bytes,
        }
    }

    /// As [`StateMachine::tables`](hedgerow_machine::StateMachine::tables).
    pub fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        let mut tables = Vec::with_capacity(2 * DATABASES + 3);
        for (slot, db) in self.databases.iter_mut().enumerate() {
            let TableNames { records, parts } = TableNames::of(slot);
            tables.extend([(&**records, &mut db.records), (&**parts, &mut db.parts)]);
        }
        tables.push((SCRIPTS_TABLE, &mut self.scripts));
        tables.push(("redis.reader_scripts", &mut self.reader_scripts.table));
        tables.push((PIECES_TABLE, &mut self.pieces));
        tables
    }
}
