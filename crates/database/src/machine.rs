//! The database as a node sees it.

use std::io::{self, Cursor, Read};
use std::sync::Arc;

use hedgerow_machine::{
    Context, DataSize, Environment, LogTime, LostHashes, Response, StateMachine, Table,
};
use hedgerow_redis::{Room, Slices, Users};

use crate::administration::{AdminCommand, Contents};
use crate::events::{Event, Listener, RedisSessions, Usage};
use crate::quota::{Quota, QuotaSetting};
use crate::snapshot;

/// The administrator is shown this many lost keys.
const LOST_KEYS_SHOWN: usize = 1000;

/// Hands each request to the keyspace that its first bytes name, under the users' rights and the quota.
/// The default one has no listener.
#[derive(Default)]
pub struct Database {
    redis: hedgerow_redis::Keyspace,
    etcd: hedgerow_etcd::Keyspace,
    quota: Quota,
    environment: Environment,
    listener: Option<Box<dyn Listener>>,
    /// The users as they were when last looked at.
    noted_users: Arc<Users>,
    /// The states of the users that the listener has yet to hear of, oldest first.
    unannounced_users: Vec<Arc<Users>>,
    /// Whether it has yet to hear of the usage.
    has_usage_changed: bool,
}

impl Database {
    /// An empty database, whose events go to `listener`.
    pub fn new(listener: impl Listener) -> Self {
        let mut database = Self::default();
        let RedisSessions { server_id, registry, .. } = listener.redis_sessions();
        database.redis.serve(*server_id, registry);
        database.etcd.serve(listener.etcd_datasets());
        Self { listener: Some(Box::new(listener)), ..database }
    }

    /// For tests, in which small commands should go the way of large ones. All members need the same.
    pub fn set_slices(&mut self, slices: Slices) {
        self.redis.set_slices(slices);
        self.etcd.set_events_per_piece(slices.changes_per_piece);
    }

    /// The etcd keyspace, to look at.
    pub fn etcd(&self) -> &hedgerow_etcd::Keyspace {
        &self.etcd
    }

    /// The data of the Redis port, for a database that no member runs.
    pub fn take_redis_dataset(&mut self, now: LogTime) -> hedgerow_redis::rdb::Dataset {
        self.redis.take_dataset(now)
    }

    /// Likewise for the etcd port.
    pub fn take_etcd_dataset(&mut self) -> hedgerow_etcd::Dataset {
        self.etcd.take_dataset()
    }

    fn used_bytes(&self) -> u64 {
        self.redis.used_bytes() + self.etcd.used_bytes()
    }

    fn lost_keys(&self) -> u64 {
        self.redis.lost_keys() + self.etcd.lost_keys()
    }

    fn reply_to(&self, command: &AdminCommand, outcome: Result<(), String>) -> Response {
        let shown = if matches!(command, AdminCommand::ShowLost) { LOST_KEYS_SHOWN } else { 0 };
        let lost =
            self.redis.describe_lost_keys().chain(self.etcd.describe_lost_keys()).take(shown);
        let contents = Contents {
            used_bytes: self.used_bytes(),
            lost_keys: self.lost_keys(),
            lost: lost.collect(),
        };
        Response::Ready(command.reply(outcome, &self.redis, &self.quota, contents))
    }

    /// Beyond this many bytes, commands that could add data are refused.
    fn limit(&self) -> Option<u64> {
        self.quota.limit(self.redis.evictable_keys() > 0)
    }

    /// What eviction should remove.
    fn excess_bytes(&self) -> u64 {
        let used = self.used_bytes();
        let Some(quota) = self.quota.bytes().filter(|&quota| used > quota) else { return 0 };
        let over_limit = self.limit().map_or(0, |limit| used.saturating_sub(limit));
        (used - quota).saturating_sub(self.redis.passing_bytes()).max(over_limit)
    }

    fn room(&self) -> Room {
        match self.limit() {
            Some(quota) if self.used_bytes() > quota => Room::OverQuota,
            _ if self.environment.is_out_of_space => Room::DisksFull,
            _ => Room::Enough,
        }
    }

    /// The latest users revoke all that earlier ones did, but for connections without a user, which can
    /// be welcome again. So two states are enough, however long a replay is.
    fn note_users(&mut self) {
        let latest = self.redis.users();
        if !Arc::ptr_eq(latest, &self.noted_users) {
            self.noted_users = latest.clone();
            self.unannounced_users
                .retain(|earlier| earlier.require_login() && !latest.require_login());
            self.unannounced_users.push(latest.clone());
        }
    }

    /// Takes what the Redis keyspace's commands have changed beyond their keys.
    fn follow_redis(&mut self) {
        self.note_users();
        match self.redis.take_requested_quota() {
            // This is how CONFIG GET shows a quota that has been lifted.
            Some(0) if self.quota.setting == QuotaSetting::Lifted => {}
            Some(0) => self.quota.setting = QuotaSetting::Auto,
            Some(bytes) => self.quota.setting = QuotaSetting::Fixed(bytes),
            None => {}
        }
    }

    /// Sees to what a command or the passing of time has led to. Before it, so many keys were evictable.
    fn settle(&mut self, evictable_before: usize) {
        self.follow_redis();
        let evictable = self.redis.evictable_keys();
        if evictable > 0 && self.excess_bytes() > 0 {
            self.redis.evict(self.excess_bytes(), evictable.saturating_sub(evictable_before));
        }
        self.has_usage_changed = true;
    }

    /// Runs a command, by `on_redis` if it is for that keyspace.
    fn execute(
        &mut self,
        command: &[u8],
        context: &mut Context,
        on_redis: impl FnOnce(&mut hedgerow_redis::Keyspace, Room, &Context) -> Response,
    ) -> Response {
        let evictable_keys = self.redis.evictable_keys();
        let response = if hedgerow_etcd::Command::is_in(command) {
            let room =
                |quota: u64| quota.min(i64::MAX as u64) as i64 - self.redis.used_bytes() as i64;
            let no_room = self.environment.is_out_of_space.then_some(-1);
            self.etcd.set_room(no_room.or(self.limit().map(room)));
            self.etcd.begin_command(command, context)
        } else if let Some(command) = AdminCommand::decode(command) {
            let outcome = command.apply(&mut self.redis, &mut self.quota, context.version());
            if matches!(command, AdminCommand::DeleteLost) {
                self.redis.delete_lost_keys();
                self.etcd.delete_lost_keys();
            }
            self.reply_to(&command, outcome)
        } else {
            let room = self.room();
            on_redis(&mut self.redis, room, context)
        };
        self.settle(evictable_keys);
        response
    }

    /// Likewise for a query.
    fn answer(
        &self,
        query: &[u8],
        now: LogTime,
        on_redis: impl FnOnce(Room) -> Response,
    ) -> Response {
        if hedgerow_etcd::Command::is_in(query) {
            self.etcd.begin_query(query, now)
        } else if let Some(show) = AdminCommand::decode(query).filter(AdminCommand::is_query) {
            self.reply_to(&show, Ok(()))
        } else {
            // The item of a reservation comes as a query too, so the quota matters.
            on_redis(self.room())
        }
    }

    fn usage(&self) -> Usage {
        Usage {
            quota: self.quota.bytes(),
            is_full: self.room() != Room::Enough,
            redis_bytes: self.redis.used_bytes(),
            etcd_bytes: self.etcd.used_bytes(),
            redis_figures: self.redis.figures(),
            has_users: !self.redis.users().all().is_empty(),
        }
    }
}

impl StateMachine for Database {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        self.execute(command, context, |redis, room, context| {
            Response::Ready(redis.apply(command, room, context))
        })
        .finish()
    }

    fn begin_command(&mut self, command: &[u8], context: &mut Context) -> Response {
        self.execute(command, context, |redis, room, context| {
            redis.begin_command(command, room, context)
        })
    }

    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8> {
        self.answer(query, now, |room| Response::Ready(self.redis.query(query, room, now))).finish()
    }

    fn begin_query(&self, query: &[u8], now: LogTime) -> Response {
        self.answer(query, now, |room| self.redis.begin_query(query, room, now))
    }

    /// Each keyspace passes over the requests that are not for it.
    fn prefetch(&self, requests: &[&[u8]]) {
        self.redis.prefetch(requests);
        self.etcd.prefetch(requests);
    }

    fn take_garbage(&mut self) -> Option<Box<dyn Send>> {
        self.redis.take_garbage()
    }

    fn release_events(&mut self) {
        let is_watched = self.listener.as_ref().is_some_and(|listener| listener.has_watchers());
        let users =
            std::mem::take(&mut self.unannounced_users).into_iter().map(Event::UsersChanged);
        let usage =
            std::mem::take(&mut self.has_usage_changed).then(|| Event::Usage(self.usage().into()));
        let redis = self.redis.take_events().into_iter().map(Event::Redis);
        let etcd = self.etcd.take_events(is_watched).into_iter().map(Event::Etcd);
        if let Some(listener) = &mut self.listener {
            users.chain(redis).chain(etcd).chain(usage).for_each(|event| listener.on_event(&event));
        }
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.digest()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        let parts = snapshot::decode(snapshot)?;
        self.etcd.restore(&mut &parts.etcd[..])?;
        self.redis.restore(&mut &parts.redis[..])?;
        self.quota = parts.quota;
        if let Some(users) = parts.users {
            *self.redis.users_mut() = users;
        }
        self.note_users();
        self.has_usage_changed = true;
        Ok(())
    }

    /// The snapshot is small, and equal states give equal ones.
    fn digest(&self) -> Vec<u8> {
        snapshot::encode(&self.etcd.digest(), &self.quota, &self.redis.snapshot())
    }

    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        let mut tables = self.redis.tables();
        tables.extend(self.etcd.tables());
        tables
    }

    fn survives_loss(&self) -> bool {
        true
    }

    fn on_loss(&mut self, lost: &[LostHashes]) {
        self.redis.on_loss(lost);
        self.etcd.on_loss(lost);
        self.follow_redis();
        self.has_usage_changed = true;
    }

    fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
        self.has_usage_changed = true;
        self.redis.set_environment(environment);
        self.etcd.set_environment(environment);
    }

    fn data_size(&self) -> Option<DataSize> {
        Some(DataSize {
            used_bytes: self.used_bytes(),
            quota_bytes: self.limit(),
            can_evict: self.redis.evictable_keys() > 0,
            lost_keys: self.lost_keys(),
        })
    }

    fn advance(&mut self, now: LogTime) {
        let used_bytes = || self.redis.used_bytes() + self.etcd.used_bytes();
        self.quota.follow_disk(self.environment.disk_bytes, used_bytes);
        self.redis.advance(now);
        self.etcd.advance(now);
        self.settle(usize::MAX);
    }

    fn next_deadline(&self) -> Option<LogTime> {
        if self.redis.has_more_to_evict() && self.excess_bytes() > 0 {
            return Some(LogTime::default());
        }
        self.redis.next_deadline().into_iter().chain(self.etcd.next_deadline()).min()
    }

    fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        match hedgerow_etcd::Command::is_in(query) {
            true => self.etcd.is_overdue(query, now),
            false => self.redis.is_overdue(query, now),
        }
    }
}

#[cfg(test)]
mod tests {
    use hedgerow_redis::SimpleUser;

    use super::*;

    #[test]
    fn a_long_replay_keeps_two_states_which_show_that_there_were_users_meanwhile() {
        let user = SimpleUser {
            name: "ann".into(),
            password_hash: String::new(),
            is_read_only: false,
            prefixes: Vec::new(),
        };
        let mut database = Database::default();
        let commands = [AdminCommand::SetUser(user), AdminCommand::RemoveUser("ann".into())];
        for command in commands.iter().cycle().take(100).chain([&AdminCommand::SetQuota(None)]) {
            database.apply(&command.encode(), &mut Context::new(LogTime::default(), [0; 32]));
        }
        let counts =
            Vec::from_iter(database.unannounced_users.iter().map(|users| users.all().len()));
        assert_eq!(counts, [1, 0]);
    }
}
