//! A member's read-only port. It shows no keys and no values.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hedgerow::{MemberStatus, Node, Status};
use hedgerow_redis::Gauges;
use hedgerow_server::etcd::{LocalView, MetricsPage};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use serde::Serialize;
use tokio::net::TcpListener;

use super::etcd_metrics::EtcdMetrics;
use super::metrics::{self, seconds};
use super::monitor;
use super::process_metrics::ProcessMetrics;

/// Where a member's figures come from, beside its status.
#[derive(Clone)]
pub(crate) struct Monitor {
    redis: Arc<Gauges>,
    /// `None` if it has no etcd port.
    etcd: Option<Arc<LocalView>>,
    process: ProcessMetrics,
}

impl Monitor {
    pub(crate) fn new(redis: Arc<Gauges>, etcd: Option<Arc<LocalView>>) -> Self {
        Self { redis, etcd, process: ProcessMetrics::from_now() }
    }

    pub(crate) async fn serve(self, listener: TcpListener, node: Node) {
        let report = move || {
            let (node, monitor) = (node.clone(), self.clone());
            async move { Some(Report::new(node.status().await?, monitor)) }
        };
        monitor::serve(listener, report).await;
    }

    /// The same metrics, for the etcd port.
    pub(crate) fn metrics_page(self) -> MetricsPage {
        Box::new(move |status| monitor::Report::metrics(Report::new(status, self.clone())))
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Monitor").finish_non_exhaustive()
    }
}

/// What a member's monitoring port shows.
#[derive(Debug, Serialize)]
struct Report {
    #[serde(flatten)]
    status: Status,
    client_commands: u64,
    dropped_log_lines: u64,
    used_bytes: u64,
    quota_bytes: Option<u64>,
    #[serde(skip)]
    monitor: Monitor,
}

impl Report {
    fn new(status: Status, monitor: Monitor) -> Self {
        let (gauges, etcd_calls) =
            (&monitor.redis, monitor.etcd.as_ref().map_or(0, |it| it.calls_started()));
        Self {
            status,
            client_commands: gauges.commands.load(Relaxed) + etcd_calls,
            dropped_log_lines: crate::logging::dropped_lines(),
            used_bytes: gauges.used_bytes.load(Relaxed),
            quota_bytes: Some(gauges.quota_bytes.load(Relaxed)).filter(|&bytes| bytes > 0),
            monitor,
        }
    }
}

impl monitor::Report for Report {
    const PAGE: &str = include_str!("../dashboard/index.html");
    const SCRIPT: &str = include_str!("../dashboard/dashboard.js");

    fn obstacle(&self) -> Option<String> {
        (!self.status.ready).then(|| self.status.state().to_string())
    }

    fn metrics(self) -> String {
        let mut others: Vec<Box<dyn Collector>> = vec![Box::new(self.monitor.process)];
        if let Some(view) = &self.monitor.etcd {
            let (figures, status) = (view.figures(&self.status), self.status.clone());
            others.push(Box::new(EtcdMetrics { status, figures }));
        }
        metrics::encode(self, others)
    }
}

impl Collector for Report {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.encode_own(&mut out)?;
        self.encode_members(&mut out)?;
        let Status { log_syncs, checkpoints, .. } = &self.status;
        metrics::histograms(
            &mut out,
            [
                ("log_sync_seconds", "Time to write and sync a part of the log", log_syncs),
                ("checkpoint_seconds", "Time to save a checkpoint, in the background", checkpoints),
            ],
        )?;
        let mut times = out.encode_descriptor(
            "request_seconds",
            "Time until a request was answered. A pipeline's commands travel as one",
            None,
            MetricType::Histogram,
        )?;
        for (kind, requests) in [("write", &self.status.writes), ("read", &self.status.reads)] {
            metrics::histogram(times.encode_family(&[("kind", kind)])?, requests)?;
        }
        Ok(())
    }
}

impl Report {
    fn encode_own(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let status = &self.status;
        metrics::gauges(
            out,
            [
                ("ready", "Whether this member should get clients", status.ready.into()),
                (
                    "halted",
                    "Whether a panic has stopped it from applying",
                    status.halt.is_some().into(),
                ),
                ("quorum", "Whether it reaches a quorum", status.quorum.into()),
                (
                    "leader",
                    "Whether it leads",
                    (status.leader.as_ref() == Some(&status.name)).into(),
                ),
                ("epoch", "Rises with each change of members or engine", status.epoch.into()),
                ("cluster_version", "The cluster version", status.cluster_version.into()),
                ("version_held", "Whether that is held", status.version_held.into()),
                ("applied", "Decisions applied", status.applied),
                ("checkpointed", "Decisions in the last checkpoint", status.checkpointed),
                (
                    "audited",
                    "Decisions applied when its state last equalled a quorum's",
                    status.audited.unwrap_or(0),
                ),
                ("stored_bytes", "Size of the last checkpoint's tables", status.stored_bytes),
                ("store_file_bytes", "Size of the file that holds them", status.store_file_bytes),
                (
                    "refuses_writes",
                    "Whether the quota or full disks keep data from being added",
                    status.refuses_writes.into(),
                ),
                ("used_bytes", "Size of the data, as the quota counts it", self.used_bytes),
                ("memory_budget_bytes", "The memory budget", status.memory.budget_bytes),
                (
                    "client_memory_bytes",
                    "What clients hold; a third of the budget at most",
                    status.memory.client_bytes,
                ),
                ("quota_bytes", "The quota, or 0 for none", self.quota_bytes.unwrap_or(0)),
                (
                    "troubles",
                    "How many things /status names as wrong",
                    status.troubles.len() as u64,
                ),
            ],
        )?;
        metrics::counters(
            out,
            [
                ("decisions", "Decisions seen", status.decisions),
                ("leader_changes", "New leaders seen", status.leader_changes),
                ("scrubs", "Times that the whole store was read for damage", status.scrubs),
                (
                    "repairs",
                    "Times that damage or a wrong state was replaced from peers",
                    status.repairs,
                ),
                ("fast_decisions", "Decisions on the engine's fast path", status.fast_decisions),
                ("forfeited_slots", "Rabia's decisions to forfeit a slot", status.forfeited),
                ("binary_rounds", "The rounds that Rabia's decisions took", status.rounds),
                ("fallbacks", "RACS's fallbacks that this member joined", status.fallbacks),
                (
                    "dropped_messages",
                    "Messages that were forged, malformed or of another epoch",
                    status.dropped_messages,
                ),
                (
                    "clients_cut_off",
                    "Connections closed because memory was short",
                    status.memory.clients_cut_off,
                ),
                ("client_commands", "Redis commands and etcd calls received", self.client_commands),
                (
                    "dropped_log_lines",
                    "Lines lost while standard error was not read",
                    self.dropped_log_lines,
                ),
                (
                    "failed_requests",
                    "Requests that failed",
                    status.writes.failures + status.reads.failures,
                ),
            ],
        )
    }

    fn encode_members(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        type Read = fn(&MemberStatus) -> f64;
        let gauges: [(_, _, Read); 6] = [
            ("member_voter", "Whether a member votes", |it| it.voter.into()),
            ("member_reachable", "Whether messages pass both ways", |it| it.reachable.into()),
            ("member_disk_full", "Whether its disk is full", |it| it.disk_full.into()),
            ("member_applied", "Decisions that it has applied", |it| it.applied as f64),
            ("member_round_trip_seconds", "Round trip to it", |it| seconds(it.round_trip_us)),
            ("member_sync_seconds", "Its time to sync its log", |it| seconds(it.sync_us)),
        ];
        for (name, help, read) in gauges {
            let mut gauge = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for member in &self.status.members {
                gauge.encode_family(&[("member", &*member.name)])?.encode_gauge(&read(member))?;
            }
        }
        Ok(())
    }
}
