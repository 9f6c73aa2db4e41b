//! All that is replicated: sixteen databases, the scripts, and who waits or listens.

mod bucket;
mod buckets;
mod collection;
mod database;
mod members;
mod reader_scripts;
mod record;
mod sorted;
mod stream;
mod summary;
mod sweep;
mod tally;
mod value;

use std::sync::{Arc, LazyLock};

use hedgerow::{Environment, Table};

pub(crate) use self::collection::{Collection, Edit, Kind, View};
pub(crate) use self::database::{Database, Entry};
use self::reader_scripts::ReaderScripts;
pub(crate) use self::stream::{Consumer, Delivery, Group, History, StreamId};
pub(crate) use self::tally::Tally;
pub(crate) use self::value::{PIECE_BYTES, Value};
use crate::{Gauges, Rules, Switchboard};

/// Milliseconds of log time since the Unix epoch.
pub(crate) type Millis = i64;

/// How many `SELECT` can choose from.
pub const DATABASES: usize = 16;

/// The number that clients select a database by.
pub(crate) type DbIndex = u8;

/// A read fails only on damage, and then the node stops before anything that follows gets out.
pub(crate) fn unless_damaged<T: Default, E>(read: Result<T, E>) -> T {
    read.unwrap_or_default()
}

/// The Redis [`StateMachine`](hedgerow::StateMachine).
#[derive(Default)]
pub struct Keyspace {
    /// Tables must stay where they are, so SWAPDB swaps the tally's slots instead.
    pub(crate) databases: Box<[Database; DATABASES]>,
    /// Each script's text under its SHA-1.
    pub(crate) scripts: Table,
    pub(crate) reader_scripts: ReaderScripts,
    pub(crate) tally: Tally,
    /// How much this member has replied to the latest batch. It is no part of the replicated state,
    /// and neither is what follows.
    pub(crate) batch_reply_bytes: usize,
    pub(crate) environment: Environment,
    /// What others have taken of the quota.
    foreign_bytes: u64,
    pub(crate) switchboard: Arc<Switchboard>,
    gauges: Arc<Gauges>,
    are_gauges_stale: bool,
}

impl Keyspace {
    /// For this member's [`ServerInfo`](crate::ServerInfo).
    pub fn gauges(&self) -> Arc<Gauges> {
        self.gauges.clone()
    }

    /// Likewise. `door` must differ between members, and between starts of one.
    pub fn open_switchboard(&mut self, door: std::num::NonZeroU64) -> Arc<Switchboard> {
        self.switchboard = Arc::new(Switchboard::new(door.get()));
        self.switchboard.clone()
    }

    /// Counts `bytes` that are stored elsewhere against the quota, from now on.
    pub fn share_quota(&mut self, bytes: u64) -> &Rules {
        if std::mem::replace(&mut self.foreign_bytes, bytes) != bytes {
            self.count_used_bytes();
        }
        &self.tally.rules
    }

    fn slot(&self, index: DbIndex) -> usize {
        self.tally.slots[usize::from(index)].into()
    }

    pub(crate) fn db(&self, index: DbIndex) -> &Database {
        &self.databases[self.slot(index)]
    }

    pub(crate) fn db_mut(&mut self, index: DbIndex) -> &mut Database {
        &mut self.databases[self.slot(index)]
    }

    pub(crate) fn swap(&mut self, a: DbIndex, b: DbIndex) {
        if a != b {
            let version = self.db(a).summary.version.max(self.db(b).summary.version);
            [a, b].into_iter().for_each(|it| self.db_mut(it).summary.count_swap(version));
            self.tally.slots.swap(a.into(), b.into());
        }
    }

    /// Wakes the waiters whose keys have something for them.
    pub(crate) fn make_offers(&mut self, now: Millis) {
        let Tally { guests, slots, .. } = &mut self.tally;
        let database = |index| &self.databases[usize::from(slots[usize::from(index)])];
        guests.waiters.make_offers(database, now, &self.switchboard);
        guests.drop_unused_leases();
    }

    pub(crate) fn count_used_bytes(&mut self) {
        let keys: u64 = self.databases.iter().map(|it| it.summary.used_bytes).sum();
        self.tally.rules.used_bytes = keys + self.tally.script_bytes + self.foreign_bytes;
        self.are_gauges_stale = true;
    }

    pub(crate) fn update_gauges(&mut self) {
        if !std::mem::take(&mut self.are_gauges_stale) {
            return;
        }
        let sizes = (0..DATABASES).map(|index| self.db(index as DbIndex).sizes());
        self.gauges.follow(&self.tally.rules, sizes);
    }

    pub(crate) fn named_tables(&mut self) -> Vec<(&str, &mut Table)> {
        static NAMES: LazyLock<[[String; 2]; DATABASES]> = LazyLock::new(|| {
            std::array::from_fn(|slot| ["keys", "parts"].map(|it| format!("redis.{slot}.{it}")))
        });
        let mut tables = Vec::with_capacity(2 * DATABASES + 2);
        for ([keys, parts], db) in NAMES.iter().zip(self.databases.iter_mut()) {
            tables.extend([(&**keys, &mut db.records), (&**parts, &mut db.parts)]);
        }
        tables.push(("redis.scripts", &mut self.scripts));
        tables.push(("redis.reader_scripts", &mut self.reader_scripts.table));
        tables
    }
}
