//! A member's figures under etcd's names, for the alerts and dashboards that its operators have.

use std::fmt;

use hedgerow::{Status, Traffic};
use hedgerow_etcd::Code;
use hedgerow_server::etcd::{CallFigures, Figures, VERSION, short_id};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

use super::metrics;

/// A rate misses the first failure of a kind, unless its series was there before.
const CODES_SHOWN_AT_ZERO: [Code; 8] = [
    Code::OK,
    Code::UNKNOWN,
    Code::DEADLINE_EXCEEDED,
    Code::RESOURCE_EXHAUSTED,
    Code::FAILED_PRECONDITION,
    Code::INTERNAL,
    Code::UNAVAILABLE,
    Code::DATA_LOSS,
];

/// One member, at one moment.
#[derive(Debug)]
pub(super) struct EtcdMetrics {
    pub(super) status: Status,
    pub(super) figures: Figures,
}

fn count(mut series: MetricEncoder, value: u64) -> fmt::Result {
    series.encode_counter::<NoLabelSet, _, u64>(&value, None)
}

fn labels_of(calls: &CallFigures) -> Vec<(&str, &str)> {
    vec![("grpc_method", calls.method), ("grpc_service", calls.service), ("grpc_type", calls.kind)]
}

impl Collector for EtcdMetrics {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.encode_server(&mut out)?;
        self.encode_store(&mut out)?;
        self.encode_network(&mut out)?;
        self.encode_calls(&mut out)
    }
}

impl EtcdMetrics {
    fn encode_server(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Self { status, figures } = self;
        let (me, is_learner) = (short_id(&status.id), status.own().is_some_and(|it| !it.voter));
        for (name, help, label) in [
            ("etcd_server_id", "This member's id", ("server_id", &*format!("{me:x}"))),
            (
                "etcd_server_version",
                "The version of etcd whose API it serves",
                ("server_version", VERSION),
            ),
        ] {
            out.encode_descriptor(name, help, None, MetricType::Gauge)?
                .encode_family(&[label])?
                .encode_gauge(&1)?;
        }
        metrics::gauges(
            out,
            [
                (
                    "etcd_server_has_leader",
                    "Whether it reaches a quorum",
                    figures.leader.is_some().into(),
                ),
                ("etcd_server_is_leader", "Whether it leads", (figures.leader == Some(me)).into()),
                ("etcd_server_is_learner", "Whether it has no vote", is_learner.into()),
                (
                    "etcd_server_proposals_committed_total",
                    "Decisions taken from the log",
                    status.delivered,
                ),
                ("etcd_server_proposals_applied_total", "Decisions applied", status.applied),
                (
                    "etcd_server_proposals_pending",
                    "Writes that wait for their answers",
                    status.pending_writes,
                ),
            ],
        )?;
        metrics::counters(
            out,
            [
                ("etcd_server_leader_changes_seen", "New leaders seen", status.leader_changes),
                ("etcd_server_proposals_failed", "Writes that failed", status.writes.failures),
                ("etcd_server_read_indexes_failed", "Reads that failed", status.reads.failures),
            ],
        )
    }

    fn encode_store(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Self { status, figures: Figures { sizes, progress, watchers, slow_watchers, .. } } =
            self;
        let quota = sizes.quota_bytes.map_or(f64::INFINITY, |bytes| bytes as f64);
        metrics::gauges(
            out,
            [
                ("etcd_server_quota_backend_bytes", "The quota", quota),
                (
                    "etcd_mvcc_db_total_size_in_use_in_bytes",
                    "The data, as the quota counts it",
                    sizes.used_bytes as f64,
                ),
                (
                    "etcd_mvcc_db_total_size_in_bytes",
                    "That, and space that is yet to be given back",
                    sizes.total_bytes as f64,
                ),
                ("etcd_debugging_mvcc_keys_total", "Keys", progress.keys as f64),
                (
                    "etcd_debugging_mvcc_current_revision",
                    "The latest revision",
                    progress.revision as f64,
                ),
                (
                    "etcd_debugging_mvcc_compact_revision",
                    "The last compaction's",
                    progress.compacted.max(0) as f64,
                ),
                ("etcd_debugging_mvcc_watcher_total", "Watchers", *watchers as f64),
                (
                    "etcd_debugging_mvcc_slow_watcher_total",
                    "Watchers that are behind",
                    *slow_watchers as f64,
                ),
            ],
        )?;
        metrics::histograms(
            out,
            [
                (
                    "etcd_disk_wal_fsync_duration_seconds",
                    "Time to write and sync a part of the log",
                    &status.log_syncs,
                ),
                (
                    "etcd_disk_backend_commit_duration_seconds",
                    "Time to save a checkpoint, in the background",
                    &status.checkpoints,
                ),
            ],
        )
    }

    fn encode_network(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        type Read = fn(Traffic) -> u64;
        let Self { status, figures } = self;
        metrics::counters(
            out,
            [
                (
                    "etcd_network_client_grpc_received_bytes",
                    "Size of clients' requests",
                    figures.received_bytes,
                ),
                (
                    "etcd_network_client_grpc_sent_bytes",
                    "Size of their responses",
                    figures.sent_bytes,
                ),
            ],
        )?;
        let traffic: [(_, _, _, Read); 3] = [
            ("etcd_network_peer_sent_bytes", "Size of the messages to a peer", "To", |it| {
                it.sent_bytes
            }),
            ("etcd_network_peer_received_bytes", "Size of those from it", "From", |it| {
                it.received_bytes
            }),
            (
                "etcd_network_peer_sent_failures",
                "Messages that could not be sent to it",
                "To",
                |it| it.unsent_messages,
            ),
        ];
        for (name, help, label, read) in traffic {
            let mut counter = out.encode_descriptor(name, help, None, MetricType::Counter)?;
            for peer in status.members.iter().filter(|member| member.id != status.id) {
                count(
                    counter.encode_family(&[(label, format!("{:x}", peer.number()))])?,
                    read(peer.traffic),
                )?;
            }
        }
        let name = "etcd_network_peer_round_trip_time_seconds";
        let mut histogram =
            out.encode_descriptor(name, "Round trips to a peer", None, MetricType::Histogram)?;
        for (peer, times) in &figures.round_trips {
            metrics::histogram(histogram.encode_family(&[("To", format!("{peer:x}"))])?, times)?;
        }
        Ok(())
    }

    fn encode_calls(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let all = &self.figures.calls;
        let mut started =
            out.encode_descriptor("grpc_server_started", "Calls begun", None, MetricType::Counter)?;
        all.iter().try_for_each(|calls| {
            count(started.encode_family(&labels_of(calls))?, calls.started)
        })?;

        let used = || all.iter().filter(|calls| calls.started > 0);
        let mut ended =
            out.encode_descriptor("grpc_server_handled", "Calls ended", None, MetricType::Counter)?;
        for calls in used() {
            let by_code = (0..).map(Code).zip(calls.ended);
            for (code, value) in
                by_code.filter(|(code, value)| *value > 0 || CODES_SHOWN_AT_ZERO.contains(code))
            {
                let labels =
                    [vec![("grpc_code", code.name_and_http_status().0)], labels_of(calls)].concat();
                count(ended.encode_family(&labels)?, value)?;
            }
        }
        let mut times = out.encode_descriptor(
            "grpc_server_handling_seconds",
            "Their time",
            None,
            MetricType::Histogram,
        )?;
        used().try_for_each(|calls| {
            metrics::histogram(times.encode_family(&labels_of(calls))?, &calls.times)
        })
    }
}
