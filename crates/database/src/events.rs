//! What the database tells its own member's servers. None of it is replicated.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hedgerow_redis::{ConnectionRegistry, Figures, Gauges, Users};

/// Something that commands have led to, besides their replies.
#[derive(Debug)]
pub enum Event {
    /// The users have changed. It comes first, so that one who has gone gets nothing that followed.
    UsersChanged(Arc<Users>),
    /// A message or a wake-up for Redis clients.
    Redis(hedgerow_redis::Event),
    /// News for the etcd server and its watchers.
    Etcd(hedgerow_etcd::Event),
    /// The size of the data may have changed.
    Usage(Box<Usage>),
}

/// How much data there is.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The quota, in bytes.
    pub quota: Option<u64>,
    /// Whether commands that could add data are refused, for the quota or for full disks.
    pub is_full: bool,
    /// What the Redis keyspace takes of it.
    pub redis_bytes: u64,
    /// What the etcd keyspace takes of it.
    pub etcd_bytes: u64,
    /// What the Redis keyspace holds.
    pub redis_figures: Figures,
    /// Whether the Redis port has any users.
    pub has_users: bool,
}

/// Takes a database's events to one member's clients. It is called on the node's task, and must not block.
pub trait Listener: Send + 'static {
    /// The member's Redis server. Events for other servers' clients are not collected.
    fn redis_sessions(&self) -> &RedisSessions;

    /// Where the etcd keyspace should leave the data for snapshots.
    fn etcd_datasets(&self) -> Arc<hedgerow_etcd::Datasets> {
        Arc::default()
    }

    /// Whether any etcd client watches keys here, so that their changes are worth collecting.
    fn has_watchers(&self) -> bool {
        false
    }

    /// Takes the next event.
    fn on_event(&mut self, event: &Event);
}

/// What one member's Redis sessions share. By itself, it listens for a member that serves only those.
#[derive(Clone, Debug)]
pub struct RedisSessions {
    pub(crate) server_id: NonZeroU64,
    /// Their connections.
    pub registry: Arc<ConnectionRegistry>,
    /// What they see of the database.
    pub gauges: Arc<Gauges>,
}

impl RedisSessions {
    /// `server_id` must differ between members, and between starts of one.
    pub fn new(server_id: NonZeroU64) -> Self {
        Self {
            server_id,
            registry: ConnectionRegistry::new(server_id).into(),
            gauges: Arc::default(),
        }
    }
}

impl Listener for RedisSessions {
    fn redis_sessions(&self) -> &RedisSessions {
        self
    }

    fn on_event(&mut self, event: &Event) {
        match event {
            Event::UsersChanged(users) => self.registry.follow_users(users.clone()),
            Event::Redis(event) => self.registry.deliver(event),
            Event::Usage(usage) => {
                self.gauges.used_bytes.store(usage.redis_bytes + usage.etcd_bytes, Relaxed);
                self.gauges.quota_bytes.store(usage.quota.unwrap_or(0), Relaxed);
                self.registry.reads.set_paused(usage.is_full);
                self.gauges.set_figures(&usage.redis_figures);
            }
            Event::Etcd(_) => {}
        }
    }
}
