//! All that is replicated: sixteen databases, the scripts, and who waits or listens.

mod bucket;
mod buckets;
mod collection;
mod database;
mod members;
mod metadata;
mod reader_scripts;
mod record;
mod sorted;
mod stream;
mod summary;
mod sweep;
mod value;

use std::num::NonZeroU64;
use std::sync::LazyLock;

pub(crate) use hedgerow_machine::unless_damaged;
use hedgerow_machine::{Environment, Table};

pub(crate) use self::collection::{Collection, Edit, Kind, View};
pub(crate) use self::database::{Database, Entry};
pub(crate) use self::metadata::Metadata;
use self::reader_scripts::ReaderScripts;
pub(crate) use self::stream::{Consumer, Delivery, Group, History, StreamId};
pub(crate) use self::value::{PIECE_BYTES, Value};
use crate::events::Events;

/// Milliseconds of log time since the Unix epoch.
pub(crate) type Millis = i64;

/// How many `SELECT` can choose from.
pub const DATABASES: usize = 16;

/// The number that clients select a database by.
pub(crate) type DbIndex = u8;

/// The Redis data. The database passes it the commands that are for it.
#[derive(Default)]
pub struct Keyspace {
    /// Tables must stay where they are, so SWAPDB swaps the metadata's slots instead.
    pub(crate) databases: Box<[Database; DATABASES]>,
    /// Each script's text under its SHA-1.
    pub(crate) scripts: Table,
    pub(crate) reader_scripts: ReaderScripts,
    pub(crate) metadata: Metadata,
    /// How much this member has replied to the latest batch. It is no part of the replicated state,
    /// and neither is what follows.
    pub(crate) batch_reply_bytes: usize,
    pub(crate) environment: Environment,
    pub(crate) events: Events,
}

impl Keyspace {
    /// Has it collect the events for the clients of this server.
    pub fn serve(&mut self, server_id: NonZeroU64) {
        self.events.server_id = Some(server_id.get());
    }

    fn slot(&self, index: DbIndex) -> usize {
        self.metadata.slots[usize::from(index)].into()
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
            self.metadata.slots.swap(a.into(), b.into());
        }
    }

    /// Wakes the waiters whose keys have something for them.
    pub(crate) fn make_offers(&mut self, now: Millis) {
        let Metadata { registrations, slots, .. } = &mut self.metadata;
        let database = |index| &self.databases[usize::from(slots[usize::from(index)])];
        registrations.waiters.make_offers(database, now, &mut self.events);
        registrations.drop_unused_leases();
    }

    /// What counts against the quota: the keys, values and scripts, with a fixed amount for each key.
    pub fn used_bytes(&self) -> u64 {
        self.databases.iter().map(|it| it.summary.used_bytes).sum::<u64>()
            + self.metadata.script_bytes
    }

    /// How many keys each database has, and how many of them have a deadline.
    pub fn sizes(&self) -> [[usize; 2]; DATABASES] {
        std::array::from_fn(|index| self.db(index as DbIndex).sizes())
    }

    /// As [`StateMachine::tables`](hedgerow_machine::StateMachine::tables).
    pub fn tables(&mut self) -> Vec<(&str, &mut Table)> {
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
