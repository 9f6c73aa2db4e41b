//! INFO and MEMORY. A field that stands for something that Hedgerow never does, such as forking, has the value for never.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::about::{ProcessUsage, ServerInfo};
use super::client::Client;
use crate::directory::Endpoint;
use crate::gauges::Figures;
use crate::registry::{Activity, Profile};
use crate::resp::Reply;
use crate::statistics::{Counts, Totals};
use crate::{REDIS_VERSION, VALKEY_VERSION};

/// The lines of one section.
#[derive(Default)]
struct Section(String);

impl Section {
    fn add(&mut self, name: impl Display, value: impl Display) -> &mut Self {
        _ = write!(self.0, "{name}:{value}\r\n");
        self
    }

    fn add_each(&mut self, names: &str, value: impl Display) -> &mut Self {
        names.split_whitespace().for_each(|name| _ = self.add(name, &value));
        self
    }

    fn add_bytes(&mut self, name: &str, bytes: u64) -> &mut Self {
        let human = match bytes.max(1).ilog(1024) {
            0 => format!("{bytes}B"),
            power => format!(
                "{:.2}{}",
                bytes as f64 / 1024_f64.powi(power as i32),
                char::from(b"BKMGTPE"[power as usize])
            ),
        };
        self.add(name, bytes).add(format_args!("{name}_human"), human)
    }
}

/// What the sections are made of.
struct Report<'a> {
    client: &'a Client,
    server: &'a ServerInfo,
    now: Duration,
    figures: Figures,
    counts: Counts,
    process: ProcessUsage,
}

/// A section's title, whether INFO has it by default, and what writes it.
type Definition = (&'static str, bool, fn(&Report<'_>, &mut Section));

const SECTIONS: [Definition; 14] = [
    ("Server", true, server),
    ("Clients", true, clients),
    ("Memory", true, memory),
    ("Persistence", true, persistence),
    ("Stats", true, stats),
    ("Replication", true, replication),
    ("CPU", true, processor),
    ("Modules", true, |_, _| {}),
    ("Commandstats", false, command_stats),
    ("Errorstats", true, error_stats),
    ("Latencystats", false, latency_stats),
    ("Cluster", true, |_, section| _ = section.add("cluster_enabled", 0)),
    ("Keyspace", true, keyspace),
    ("Sentinel", true, sentinel),
];

impl ServerInfo {
    pub(super) fn totals(&self) -> Totals {
        let (lookups, expired) = (self.registry.lookups.get(), self.gauges.figures().expired);
        Totals {
            commands: self.gauges.commands.load(Relaxed),
            hits: lookups.hits,
            misses: lookups.misses,
            expired_keys: expired.keys,
            expired_fields: expired.fields,
            evicted_keys: expired.evicted_keys,
            cut_off_clients: self.memory.cut_off_count(),
        }
    }
}

impl Client {
    pub(super) fn info(&self, wanted: &[&[u8]], now: Duration, reply: &mut Reply) {
        let server = &*self.server;
        let (figures, counts) =
            (server.gauges.figures().clone(), server.registry.statistics().counts.clone());
        let report =
            Report { client: self, server, now, figures, counts, process: server.process_usage() };
        let asks_for =
            |name: &str| wanted.iter().any(|word| word.eq_ignore_ascii_case(name.as_bytes()));
        let (wants_all, wants_usual) =
            (asks_for("all") || asks_for("everything"), wanted.is_empty() || asks_for("default"));
        let is_wanted = |&(title, is_usual, _): &Definition| {
            (wants_all || (wants_usual && is_usual) || asks_for(title))
                && (title != "Sentinel" || self.is_on_sentinel_port())
        };
        let write = |(title, _, write): Definition| {
            let mut section = Section(format!("# {title}\r\n"));
            write(&report, &mut section);
            section.0
        };
        reply.text(&Vec::from_iter(SECTIONS.into_iter().filter(is_wanted).map(write)).join("\r\n"));
    }

    /// The subcommands of MEMORY that concern no key.
    pub(super) fn memory(&self, name: &str, reply: &mut Reply) {
        let ServerInfo { gauges, memory, .. } = &*self.server;
        let (used, quota) = (gauges.used_bytes.load(Relaxed), gauges.quota_bytes.load(Relaxed));
        let (figures, process) = (gauges.figures().clone(), self.server.process_usage());
        let keys: u64 = figures.sizes.iter().map(|&[keys, _]| keys as u64).sum();
        match name {
            "memory|purge" => reply.ok(),
            "memory|malloc-stats" => reply.text("Stats not supported for the current allocator"),
            "memory|doctor" if memory.is_tight() => {
                reply.text("Clients hold most of the memory that they may. `hedgerow status` names the largest.\n")
            }
            "memory|doctor" if quota > 0 && used > quota / 10 * 9 => {
                reply.text("The data takes over nine tenths of its quota. Delete some, or raise it with `hedgerow quota`.\n")
            }
            "memory|doctor" => reply.text("The clients and the data have room.\n"),
            _ => {
                let fields = [
                    ("peak.allocated", process.peak_resident_bytes),
                    ("total.allocated", process.resident_bytes),
                    ("replication.backlog", 0),
                    ("clients.slaves", 0),
                    ("clients.normal", memory.client_bytes() as u64),
                    ("lua.caches", figures.script_bytes),
                    ("keys.count", keys),
                    ("keys.bytes-per-key", used / keys.max(1)),
                    ("dataset.bytes", used),
                ];
                reply.map(fields.len());
                fields.into_iter().for_each(|(name, value)| reply.field(name).count(value as usize));
            }
        }
    }
}

fn server(&Report { client, server, now, .. }: &Report<'_>, section: &mut Section) {
    let system = if cfg!(target_os = "linux") { "Linux" } else { std::env::consts::OS };
    section
        .add("redis_version", REDIS_VERSION)
        .add("server_name", "hedgerow")
        .add("valkey_version", VALKEY_VERSION)
        .add_each("redis_mode server_mode", client.mode())
        .add("hedgerow_version", env!("CARGO_PKG_VERSION"))
        .add("hedgerow_member", &server.member)
        .add("os", format_args!("{system} {}", std::env::consts::ARCH))
        .add("arch_bits", usize::BITS)
        .add("process_id", std::process::id())
        .add("run_id", server.run_id())
        .add("tcp_port", server.port)
        .add("server_time_usec", server.date(now).as_micros())
        .add("uptime_in_seconds", now.as_secs())
        .add("uptime_in_days", now.as_secs() / 86_400)
        .add("io_threads_active", 0);
}

fn clients(Report { client, server, now, figures, .. }: &Report<'_>, section: &mut Section) {
    let connections = server.registry.connections();
    let values = |of: fn(&Profile) -> usize| connections.iter().map(move |it| of(&it.profile()));
    let pause = server.registry.pause_of(client.user(), *now);
    section
        .add("connected_clients", connections.len())
        .add("cluster_connections", 0)
        .add("maxclients", server.clients_max)
        .add("client_recent_max_input_buffer", values(|it| it.usage.input_bytes).max().unwrap_or(0))
        .add(
            "client_recent_max_output_buffer",
            values(|it| it.usage.output_bytes).max().unwrap_or(0),
        )
        .add("blocked_clients", values(|it| it.is_on(Activity::Waiting).into()).sum::<usize>())
        .add("tracking_clients", values(|it| it.is_on(Activity::Tracking).into()).sum::<usize>())
        .add("pubsub_clients", values(|it| it.is_on(Activity::Listening).into()).sum::<usize>())
        .add("watching_clients", values(|it| it.usage.watched_keys.min(1)).sum::<usize>())
        .add("total_watched_keys", values(|it| it.usage.watched_keys).sum::<usize>())
        .add("total_blocking_keys", figures.awaited_keys)
        .add("paused_reason", pause.map_or("none", |_| "client_pause"))
        .add(
            "paused_actions",
            pause.map_or("none", |it| if it.holds_reads { "all" } else { "write" }),
        )
        .add("paused_timeout_milliseconds", pause.map_or(0, |it| (it.until - *now).as_millis()));
}

fn memory(Report { server, figures, process, .. }: &Report<'_>, section: &mut Section) {
    let used = server.gauges.used_bytes.load(Relaxed);
    let policy = server.registry.statistics().settings.eviction;
    section
        .add_bytes("used_memory", used)
        .add_bytes("used_memory_rss", process.resident_bytes)
        .add_bytes("used_memory_peak", process.peak_resident_bytes)
        .add("used_memory_dataset", used)
        .add_bytes("total_system_memory", server.memory.total_bytes() as u64)
        .add("used_memory_scripts_eval", figures.script_bytes)
        .add_bytes("used_memory_scripts", figures.script_bytes)
        .add("used_memory_functions", figures.library_bytes)
        .add("number_of_functions", figures.functions)
        .add("number_of_libraries", figures.libraries)
        .add_bytes("maxmemory", server.gauges.quota_bytes.load(Relaxed))
        .add("maxmemory_policy", policy.name())
        .add("mem_clients_normal", server.memory.client_bytes())
        .add("mem_allocator", "mimalloc")
        .add_each("mem_clients_slaves mem_replication_backlog mem_total_replication_buffers mem_not_counted_for_evict", 0)
        .add_each("mem_cluster_links mem_aof_buffer active_defrag_running lazyfree_pending_objects", 0)
.add_each("mem_replicas_repl_buffer mem_overhead_db_hashtable_rehashing", 0);
}

/// Every write that has been acknowledged is on disk, so all is saved at any moment.
fn persistence(&Report { server, now, .. }: &Report<'_>, section: &mut Section) {
    section
        .add_each("loading async_loading rdb_changes_since_last_save rdb_bgsave_in_progress rdb_saves rdb_last_cow_size", 0)
        .add("rdb_last_save_time", server.date(now).as_secs())
        .add_each("rdb_last_bgsave_status aof_last_bgrewrite_status aof_last_write_status", "ok")
        .add_each("rdb_last_bgsave_time_sec rdb_current_bgsave_time_sec aof_last_rewrite_time_sec aof_current_rewrite_time_sec", -1)
        .add("aof_enabled", 1)
        .add_each("aof_rewrite_in_progress aof_rewrite_scheduled aof_rewrites aof_last_cow_size", 0)
        .add_each("module_fork_in_progress module_fork_last_cow_size rdb_last_load_keys_expired rdb_last_load_keys_loaded", 0);
}

fn stats(Report { server, now, figures, counts, .. }: &Report<'_>, section: &mut Section) {
    let (totals, base, tracking) =
        (server.totals(), counts.base, server.registry.tracking_figures());
    let [commands, input, output] = {
        let statistics = server.registry.statistics();
        [statistics.command_rate, statistics.input_rate, statistics.output_rate]
            .map(|rate| rate.at(*now))
    };
    let [channels, patterns, shard_channels] = figures.topics;
    section
        .add("total_connections_received", counts.connections)
        .add("total_commands_processed", totals.commands - base.commands)
        .add("instantaneous_ops_per_sec", commands)
        .add("total_net_input_bytes", counts.received_bytes)
        .add("total_net_output_bytes", counts.sent_bytes)
        .add("instantaneous_input_kbps", format_args!("{:.2}", input as f64 / 1024.0))
        .add("instantaneous_output_kbps", format_args!("{:.2}", output as f64 / 1024.0))
        .add("rejected_connections", counts.rejected_connections)
        .add("expired_keys", totals.expired_keys - base.expired_keys)
        .add("expired_fields", totals.expired_fields - base.expired_fields)
        .add("evicted_keys", totals.evicted_keys - base.evicted_keys)
        .add("evicted_clients", totals.cut_off_clients - base.cut_off_clients)
        .add("keyspace_hits", totals.hits - base.hits)
        .add("keyspace_misses", totals.misses - base.misses)
        .add("pubsub_channels", channels)
        .add("pubsub_patterns", patterns)
        .add("pubsubshard_channels", shard_channels)
        .add("tracking_total_keys", tracking.keys)
        .add("tracking_total_items", tracking.readers)
        .add("tracking_total_prefixes", tracking.prefixes)
        .add("total_error_replies", counts.error_replies)
        .add("acl_access_denied_auth", counts.denials.logins)
        .add("acl_access_denied_cmd", counts.denials.commands)
        .add("acl_access_denied_key", counts.denials.keys)
        .add("acl_access_denied_channel", counts.denials.channels)
        .add("acl_access_denied_db", counts.denials.databases)
        .add_each("total_net_repl_input_bytes total_net_repl_output_bytes sync_full sync_partial_ok sync_partial_err", 0)
        .add_each("latest_fork_usec total_forks migrate_cached_sockets slave_expires_tracked_keys unexpected_error_replies", 0)
        .add_each("active_defrag_hits active_defrag_misses active_defrag_key_hits active_defrag_key_misses", 0)
.add_each("acl_access_denied_tls_cert io_threaded_reads_processed io_threaded_writes_processed", 0);
}

/// Every member takes writes, which is what clients ask the role for.
fn replication(Report { server, .. }: &Report<'_>, section: &mut Section) {
    section
        .add("role", "master")
        .add_each("connected_slaves replicas_waiting_psync", 0)
        .add("master_failover_state", "no-failover")
        .add("master_replid", server.run_id())
        .add("master_repl_offset", 0)
        .add("second_repl_offset", -1)
        .add_each("repl_backlog_active repl_backlog_size repl_backlog_first_byte_offset repl_backlog_histlen", 0);
}

fn processor(Report { process, .. }: &Report<'_>, section: &mut Section) {
    section
        .add("used_cpu_sys", format_args!("{:.6}", process.system_time.as_secs_f64()))
        .add("used_cpu_user", format_args!("{:.6}", process.user_time.as_secs_f64()))
        .add_each("used_cpu_sys_children used_cpu_user_children", "0.000000");
}

fn command_stats(Report { counts, .. }: &Report<'_>, section: &mut Section) {
    for (name, it) in std::collections::BTreeMap::from_iter(&counts.commands) {
        let (calls, micros) = (it.calls, it.time.as_micros());
        let mean = it.time.as_secs_f64() * 1e6 / calls.max(1) as f64;
        section.add(
            format_args!("cmdstat_{name}"),
            format_args!("calls={calls},usec={micros},usec_per_call={mean:.2},rejected_calls={},failed_calls={}", it.rejected, it.failed),
        );
    }
}

fn error_stats(Report { counts, .. }: &Report<'_>, section: &mut Section) {
    for (code, count) in &counts.errors {
        section.add(format_args!("errorstat_{code}"), format_args!("count={count}"));
    }
}

fn latency_stats(Report { counts, .. }: &Report<'_>, section: &mut Section) {
    for (name, it) in
        std::collections::BTreeMap::from_iter(counts.commands.iter().filter(|(_, it)| it.calls > 0))
    {
        let percentiles = [50.0, 99.0, 99.9]
            .map(|percent| format!("p{percent}={}.000", it.latencies.percentile(percent)));
        section.add(format_args!("latency_percentiles_usec_{name}"), percentiles.join(","));
    }
}

fn keyspace(Report { figures, .. }: &Report<'_>, section: &mut Section) {
    for (db, ([keys, expiring], hashes)) in
        figures.sizes.into_iter().zip(figures.expiring_hashes).enumerate()
    {
        if keys > 0 {
            section.add(
                format_args!("db{db}"),
                format_args!(
                    "keys={keys},expires={expiring},avg_ttl=0,keys_with_volatile_items={hashes}"
                ),
            );
        }
    }
}

fn sentinel(Report { client, server, now, .. }: &Report<'_>, section: &mut Section) {
    let (name, master) = (&server.sentinel_name, client.master(*now));
    let (replicas, sentinels) =
        (client.peers_but(&master.name).len(), 1 + client.peers_but(&server.member).len());
    let Endpoint { host, port, .. } = master.endpoint;
    section
        .add("sentinel_masters", 1)
        .add_each("sentinel_tilt sentinel_running_scripts sentinel_scripts_queue_length", 0)
        .add(
            "master0",
            format_args!("name={name},status=ok,address={host}:{port},slaves={replicas},sentinels={sentinels}"),
        );
}
