//! The state machine that every member runs: the Redis keyspace and the etcd keyspace, which share
//! a log, a store and a quota.
//!
//! ```text
//! snapshot:  length of etcd's u64, least significant byte first | etcd's | Redis's
//! ```

#![warn(clippy::disallowed_methods)]

use std::io::{self, Cursor, Read};

use hedgerow::{Context, Environment, LogTime, StateMachine, StatePart, Table};
use hedgerow_etcd::{Neighbour, Order};

/// Hands each request to the keyspace that its first byte names.
#[derive(Default)]
pub struct Database {
    /// The Redis keyspace, which also keeps the quota.
    pub redis: hedgerow_redis::Keyspace,
    /// The etcd keyspace.
    pub etcd: hedgerow_etcd::Keyspace,
}

fn join_snapshots(etcd: &[u8], redis: &[u8]) -> Vec<u8> {
    [&(etcd.len() as u64).to_le_bytes()[..], etcd, redis].concat()
}

/// Reads the length at the start of a snapshot, and returns a reader of etcd's.
fn etcd_snapshot(snapshot: &mut dyn Read) -> io::Result<impl Read> {
    let mut length = [0; 8];
    snapshot.read_exact(&mut length)?;
    Ok(snapshot.take(u64::from_le_bytes(length)))
}

impl Database {
    /// The etcd keyspace beside an empty Redis keyspace. It is all that etcd's clients may copy.
    pub const ETCD_PART: StatePart = StatePart {
        has_table: |name| name.starts_with("etcd."),
        snapshot: |whole| {
            let mut etcd = Vec::new();
            etcd_snapshot(whole)?.read_to_end(&mut etcd)?;
            Ok(join_snapshots(&etcd, &hedgerow_redis::Keyspace::default().digest()))
        },
    };

    /// It must follow every change, so that it does not matter when a member was restored.
    fn share_quota(&mut self) {
        let rules = self.redis.share_quota(self.etcd.used_bytes());
        let redis_bytes = rules.used_bytes - self.etcd.used_bytes();
        let room = rules.quota.map(|quota| quota.min(i64::MAX as u64) as i64 - redis_bytes as i64);
        let is_in_use = redis_bytes > 0 || rules.users().next().is_some();
        self.etcd.set_neighbour(Neighbour { room, is_in_use });
    }
}

impl StateMachine for Database {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        let reply = match Order::is_in(command) {
            true => self.etcd.apply(command, context),
            false => self.redis.apply(command, context),
        };
        self.share_quota();
        reply
    }

    fn release_events(&mut self) {
        self.redis.release_events();
        self.etcd.release_events();
    }

    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8> {
        if Order::is_in(query) { self.etcd.query(query, now) } else { self.redis.query(query, now) }
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.digest()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.etcd.restore(&mut etcd_snapshot(snapshot)?)?;
        self.redis.restore(snapshot)?;
        self.share_quota();
        Ok(())
    }

    /// Each keyspace's digest is its snapshot.
    fn digest(&self) -> Vec<u8> {
        join_snapshots(&self.etcd.digest(), &self.redis.digest())
    }

    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        let mut tables = self.redis.tables();
        tables.extend(self.etcd.tables());
        tables
    }

    fn set_environment(&mut self, environment: Environment) {
        self.redis.set_environment(environment);
        self.etcd.set_environment(environment);
    }

    fn advance(&mut self, now: LogTime) {
        self.redis.advance(now);
        self.etcd.advance(now);
        self.share_quota();
    }

    fn next_deadline(&self) -> Option<LogTime> {
        self.redis.next_deadline().into_iter().chain(self.etcd.next_deadline()).min()
    }

    fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        match Order::is_in(query) {
            true => self.etcd.is_overdue(query, now),
            false => self.redis.is_overdue(query, now),
        }
    }
}
