//! A member's status as Prometheus reads it.

use std::fmt;

use hedgerow::{MemberStatus, Requests};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::http::Report;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) fn encode(report: Report) -> String {
    let (mut registry, mut page) = (Registry::with_prefix("hedgerow"), String::new());
    registry.register_collector(Box::new(report));
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

impl Collector for Report {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.encode_own(&mut out)?;
        self.encode_members(&mut out)?;
        let mut times = out.encode_descriptor(
            "request_seconds",
            "Time until a request was answered. A pipeline's commands travel as one",
            None,
            MetricType::Histogram,
        )?;
        for (kind, requests) in [("write", &self.status.writes), ("read", &self.status.reads)] {
            let bound = |at| {
                if at + 1 < requests.buckets.len() {
                    seconds(Requests::bound_us(at))
                } else {
                    f64::INFINITY
                }
            };
            let buckets = Vec::from_iter((0..).map(bound).zip(requests.buckets));
            let (labels, sum) = ([("kind", kind)], seconds(requests.total_us));
            times.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                sum,
                requests.count,
                &buckets,
                None,
            )?;
        }
        Ok(())
    }
}

impl Report {
    fn encode_own(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let status = &self.status;
        for (name, help, value) in [
            ("ready", "Whether this member should get clients", status.ready.into()),
            ("quorum", "Whether it reaches a quorum", status.quorum.into()),
            ("leader", "Whether it leads", (status.leader.as_ref() == Some(&status.name)).into()),
            ("epoch", "Rises with each change of members or engine", status.epoch.into()),
            ("applied", "Decisions applied", status.applied),
            ("checkpointed", "Decisions in the last checkpoint", status.checkpointed),
            (
                "audited",
                "Decisions applied when its state last equalled a quorum's",
                status.audited.unwrap_or(0),
            ),
            ("stored_bytes", "Size of the last checkpoint's tables", status.stored_bytes),
            ("used_bytes", "Size of the data, as the quota counts it", self.used_bytes),
            ("quota_bytes", "The quota, or 0 for none", self.quota_bytes.unwrap_or(0)),
            ("troubles", "How many things /status names as wrong", status.troubles.len() as u64),
        ] {
            out.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        for (name, help, value) in [
            ("decisions", "Decisions seen", status.decisions),
            ("fast_decisions", "Decisions on the engine's fast path", status.fast_decisions),
            ("forfeited_slots", "Rabia's decisions to forfeit a slot", status.forfeited),
            ("binary_rounds", "The rounds that Rabia's decisions took", status.rounds),
            ("fallbacks", "RACS's fallbacks that this member joined", status.fallbacks),
            (
                "dropped_messages",
                "Messages that were forged, malformed or of another epoch",
                status.dropped_messages,
            ),
            ("client_commands", "Redis commands received", self.client_commands),
            (
                "failed_requests",
                "Requests that failed",
                status.writes.failures + status.reads.failures,
            ),
        ] {
            let mut counter = out.encode_descriptor(name, help, None, MetricType::Counter)?;
            counter.encode_counter::<NoLabelSet, _, u64>(&value, None)?;
        }
        Ok(())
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
