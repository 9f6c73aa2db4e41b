//! What a member's sessions share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hedgerow_machine::SlowLog;
use hedgerow_machine::memory::MemoryBudget;

use crate::program::ItemLimit;
use crate::{ConnectionRegistry, Gauges};

/// What a member's sessions share, and tell their clients.
#[derive(Debug, Default)]
pub struct ServerInfo {
    /// The member's name.
    pub member: String,
    /// The port that it listens on.
    pub port: u16,
    /// Connections beyond this many are refused.
    pub clients_max: usize,
    /// Whether clients must log in even while there are no users.
    pub requires_auth: bool,
    /// What Sentinel clients know the cluster as.
    pub sentinel_name: String,
    /// The host and port that they are told, if not those that they have dialled.
    pub sentinel_address: Option<(String, u16)>,
    /// Whether any has asked.
    pub has_sentinel_clients: AtomicBool,
    /// What the member's database shows of itself.
    pub gauges: Arc<Gauges>,
    /// The member's connections.
    pub registry: Arc<ConnectionRegistry>,
    /// The member's latest slow commands.
    pub slow_log: Arc<SlowLog>,
    /// What its connections draw on.
    pub memory: MemoryBudget,
    /// The machine that it runs on.
    pub system: Option<Box<dyn System>>,
}

impl ServerInfo {
    /// Counts a connection that was turned away.
    pub fn count_rejected_connection(&self) {
        self.registry.statistics().counts.rejected_connections += 1;
    }

    /// The time since the Unix epoch, `now` after the member's start.
    pub(super) fn date(&self, now: Duration) -> Duration {
        self.system.as_ref().map_or(now, |system| system.date())
    }

    pub(super) fn process_usage(&self) -> ProcessUsage {
        self.system.as_ref().map(|system| system.usage()).unwrap_or_default()
    }

    /// Forty hexadecimal digits that differ between members, and between starts of one.
    pub(super) fn run_id(&self) -> String {
        crate::lua::sha1(&self.registry.server_id().to_le_bytes())
    }

    pub(super) fn item_limit(&self) -> ItemLimit {
        ItemLimit::within(&self.memory, self.registry.has_keyspace())
    }
}

/// What sessions ask of the operating system. A simulated server has none.
pub trait System: std::fmt::Debug + Send + Sync {
    /// The time since the Unix epoch.
    fn date(&self) -> Duration;

    /// What the process has taken.
    fn usage(&self) -> ProcessUsage;

    /// Fills `bytes` so that nobody can guess them.
    fn fill_random(&self, bytes: &mut [u8]);
}

/// What a process has taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessUsage {
    /// Its resident memory, mapped files included.
    pub resident_bytes: u64,
    /// The most that has been resident.
    pub peak_resident_bytes: u64,
    /// The processor's time in its own code.
    pub user_time: Duration,
    /// The processor's time in the kernel.
    pub system_time: Duration,
}
