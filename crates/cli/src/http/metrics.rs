//! What Prometheus reads.

use std::fmt;

use hedgerow::Timings;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeGaugeValue, MetricEncoder, NoLabelSet, text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Hedgerow's own series get its prefix. The `others` have names that other programs have made usual.
pub(super) fn encode(own: impl Collector, others: Vec<Box<dyn Collector>>) -> String {
    let (mut registry, mut page) = (Registry::default(), String::new());
    registry.sub_registry_with_prefix("hedgerow").register_collector(Box::new(own));
    others.into_iter().for_each(|collector| registry.register_collector(collector));
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

pub(super) fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

/// Each has a name, a line of help and a value.
pub(super) fn gauges<'a, V: EncodeGaugeValue>(
    out: &mut DescriptorEncoder,
    all: impl IntoIterator<Item = (&'a str, &'a str, V)>,
) -> fmt::Result {
    all.into_iter().try_for_each(|(name, help, value)| {
        out.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
    })
}

pub(super) fn counters<'a>(
    out: &mut DescriptorEncoder,
    all: impl IntoIterator<Item = (&'a str, &'a str, u64)>,
) -> fmt::Result {
    all.into_iter().try_for_each(|(name, help, value)| {
        let mut counter = out.encode_descriptor(name, help, None, MetricType::Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&value, None)
    })
}

/// Each has a name, a line of help and the times.
pub(super) fn histograms<'a>(
    out: &mut DescriptorEncoder,
    all: impl IntoIterator<Item = (&'a str, &'a str, &'a Timings)>,
) -> fmt::Result {
    all.into_iter().try_for_each(|(name, help, times)| {
        histogram(out.encode_descriptor(name, help, None, MetricType::Histogram)?, times)
    })
}

pub(super) fn histogram(mut out: MetricEncoder, requests: &Timings) -> fmt::Result {
    let bucket = |(bound, count): (Option<std::time::Duration>, u64)| {
        (bound.map_or(f64::INFINITY, |it| seconds(it.as_micros() as u64)), count)
    };
    let buckets = Vec::from_iter(requests.buckets().map(bucket));
    out.encode_histogram::<NoLabelSet>(seconds(requests.total_us), requests.count, &buckets, None)
}
