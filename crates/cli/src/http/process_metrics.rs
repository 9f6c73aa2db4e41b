//! The series that Prometheus's own libraries give of any process.

use std::fmt;
use std::time::Duration;

use hedgerow_redis::System;
use hedgerow_server::redis::ThisMachine;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use rustix::process::{Resource, getrlimit};

use super::metrics;

/// This process.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProcessMetrics {
    /// Since 1970.
    started: Duration,
}

impl ProcessMetrics {
    pub(super) fn from_now() -> Self {
        Self { started: ThisMachine.date() }
    }
}

impl Collector for ProcessMetrics {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let usage = ThisMachine.usage();
        let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        let allowed = getrlimit(Resource::Nofile).current.map_or(f64::INFINITY, |it| it as f64);
        metrics::gauges(
            &mut out,
            [
                (
                    "process_resident_memory_bytes",
                    "Resident memory, with the store's cached pages",
                    usage.resident_bytes as f64,
                ),
                ("process_open_fds", "Open file descriptors", open as f64),
                ("process_max_fds", "The limit on those", allowed),
                (
                    "process_start_time_seconds",
                    "When it started, since 1970",
                    self.started.as_secs_f64(),
                ),
            ],
        )?;
        let seconds = (usage.user_time + usage.system_time).as_secs_f64();
        out.encode_descriptor("process_cpu_seconds", "Processor time", None, MetricType::Counter)?
            .encode_counter::<NoLabelSet, _, u64>(&seconds, None)
    }
}
