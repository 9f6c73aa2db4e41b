//! The ports that clients connect to: sockets on one side, and a node on the other.
//!
//! What a command means is the keyspaces' business. This crate carries bytes, logins and events.

mod bell;
pub mod etcd;
mod exports;
mod memory;
pub mod redis;

use std::sync::Arc;

use hedgerow_database::{Event, Listener, RedisSessions};

/// What one member's two servers hear from its database. Clones share it.
#[derive(Clone)]
pub struct Servers {
    /// For the Redis server's [`ServerInfo`](hedgerow_redis::ServerInfo).
    pub redis: RedisSessions,
    /// For [`etcd::serve`].
    pub etcd: Arc<etcd::LocalView>,
}

impl Default for Servers {
    fn default() -> Self {
        Self { redis: RedisSessions::new(rand::random()), etcd: Arc::default() }
    }
}

impl Listener for Servers {
    fn redis_sessions(&self) -> &RedisSessions {
        &self.redis
    }

    fn etcd_datasets(&self) -> Arc<hedgerow_etcd::Datasets> {
        self.etcd.datasets.clone()
    }

    fn has_watchers(&self) -> bool {
        self.etcd.has_watchers()
    }

    fn on_event(&mut self, event: &Event) {
        self.redis.on_event(event);
        self.etcd.on_event(event);
    }
}
