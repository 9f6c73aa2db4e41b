//! What a member says about itself: INFO and CONFIG.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hedgerow_machine::SlowLog;
use hedgerow_machine::memory::MemoryBudget;

use crate::budget::Budget;
use crate::error::{CommandError, Outcome};
use crate::keyspace::DATABASES;
use crate::program::ItemLimit;
use crate::resp::Reply;
use crate::{ConnectionRegistry, Gauges, REDIS_VERSION, glob};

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
}

impl ServerInfo {
    pub(super) fn item_limit(&self) -> ItemLimit {
        ItemLimit::within(&self.memory)
    }
}

pub(super) fn info(server: &ServerInfo, uptime: Duration, wanted: &[&[u8]], reply: &mut Reply) {
    let ServerInfo { member, port, clients_max, gauges, registry, .. } = server;
    let [commands, used, quota] =
        [&gauges.commands, &gauges.used_bytes, &gauges.quota_bytes].map(|it| it.load(Relaxed));
    let (version, process, uptime) =
        (env!("CARGO_PKG_VERSION"), std::process::id(), uptime.as_secs());
    let sizes = gauges.sizes.iter().map(|it| it.each_ref().map(|it| it.load(Relaxed))).enumerate();
    let sizes = sizes
        .filter(|it| it.1[0] > 0)
        .map(|(db, [keys, due])| format!("db{db}:keys={keys},expires={due},avg_ttl=0 "));
    let sections = [
        (
            "Server",
            format!(
                "redis_version:{REDIS_VERSION} redis_mode:standalone hedgerow_version:{version} \
             hedgerow_member:{member} process_id:{process} tcp_port:{port} uptime_in_seconds:{uptime} \
             uptime_in_days:{}",
                uptime / 86_400
            ),
        ),
        (
            "Clients",
            format!("connected_clients:{} maxclients:{clients_max}", registry.connections().len()),
        ),
        (
            "Memory",
            format!(
                "used_memory:{used} used_memory_human:{:.2}M maxmemory:{quota} maxmemory_policy:noeviction",
                used as f64 / f64::from(1 << 20)
            ),
        ),
        ("Persistence", "loading:0 aof_enabled:1".into()),
        ("Stats", format!("total_commands_processed:{commands} evicted_keys:0")),
        // Every member takes writes, which is what clients ask the role for.
        ("Replication", "role:master connected_slaves:0".into()),
        ("Cluster", "cluster_enabled:0".into()),
        ("Keyspace", sizes.collect()),
    ];
    let asks_for = |title: &str| {
        let names = [title, "all", "default", "everything"];
        let is_named =
            |word: &&[u8]| names.iter().any(|name| word.eq_ignore_ascii_case(name.as_bytes()));
        wanted.is_empty() || wanted.iter().any(is_named)
    };
    let mut text = String::new();
    for (title, fields) in sections.iter().filter(|(title, _)| asks_for(title)) {
        let gap = if text.is_empty() { "" } else { "\r\n" };
        let _ = write!(text, "{gap}# {title}\r\n");
        fields.split_whitespace().for_each(|field| _ = write!(text, "{field}\r\n"));
    }
    reply.text(&text);
}

fn settings(server: &ServerInfo) -> Vec<(&'static str, String)> {
    vec![
        ("appendfsync", "always".into()),
        ("appendonly", "yes".into()),
        ("databases", DATABASES.to_string()),
        ("maxclients", server.clients_max.to_string()),
        ("maxmemory", server.gauges.quota_bytes.load(Relaxed).to_string()),
        ("maxmemory-policy", "noeviction".into()),
        ("notify-keyspace-events", String::new()),
        ("port", server.port.to_string()),
        ("proto-max-bulk-len", server.item_limit().value_bytes.to_string()),
        ("save", String::new()),
        ("slowlog-log-slower-than", SlowLog::THRESHOLD.as_micros().to_string()),
        ("slowlog-max-len", SlowLog::LENGTH_MAX.to_string()),
        ("timeout", "0".into()),
    ]
}

pub(super) fn get_settings(server: &ServerInfo, patterns: &[&[u8]], reply: &mut Reply) {
    let (budget, mut settings) = (Budget::default(), settings(server));
    let patterns: Vec<_> = patterns.iter().map(|pattern| pattern.to_ascii_lowercase()).collect();
    settings.retain(|(name, _)| {
        patterns
            .iter()
            .any(|pattern| glob::matches((pattern, name.as_bytes()), 0, &budget).unwrap_or(false))
    });
    reply.map(settings.len());
    settings.iter().for_each(|(name, value)| reply.field(name).bulk(value));
}

/// Succeeds only if it changes nothing.
pub(super) fn set_settings(server: &ServerInfo, args: &[&[u8]], reply: &mut Reply) -> Outcome {
    let (settings, (pairs, [])) = (settings(server), args.as_chunks()) else {
        return Err(CommandError::SYNTAX);
    };
    let holds = |[name, value]: &[&[u8]; 2]| {
        settings
            .iter()
            .any(|it| name.eq_ignore_ascii_case(it.0.as_bytes()) && *value == it.1.as_bytes())
    };
    match pairs.iter().find(|pair| !holds(pair)) {
        Some([name, _]) => {
            Err(CommandError::quoting("ERR Hedgerow cannot change the setting '", name, "'"))
        }
        None => {
            reply.ok();
            Ok(())
        }
    }
}
