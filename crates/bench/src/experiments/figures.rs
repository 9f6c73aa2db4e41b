//! What is measured of one kind of operation, and the table that shows it beside a peer's.

use std::time::Duration;

use crate::report::Table;
use crate::statistics::{median, quantile};
use crate::targets::Deployment;
use crate::usage::Usage;

/// The result of one run.
#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    pub(super) per_second: f64,
    pub(super) p50_millis: f64,
    pub(super) p99_millis: f64,
    /// For each operation, of all the servers together.
    pub(super) processor_micros: f64,
}

/// A run's figures but for the processor time, and how many operations it has made.
pub(super) struct Counted {
    pub(super) figures: Figures,
    pub(super) operations: u64,
}

impl Counted {
    /// From the milliseconds that each operation within `span` has taken.
    pub(super) fn of(times: &[f64], span: Duration) -> Self {
        let figures = Figures {
            per_second: times.len() as f64 / span.as_secs_f64(),
            p50_millis: median(times.iter().copied()),
            p99_millis: quantile(times.iter().copied(), 0.99),
            ..Figures::default()
        };
        Self { figures, operations: times.len() as u64 }
    }
}

impl Figures {
    /// Runs `load` on the servers of `target`.
    pub(super) fn of(
        target: &dyn Deployment,
        load: impl FnOnce() -> anyhow::Result<Counted>,
    ) -> anyhow::Result<Self> {
        let processor = || -> anyhow::Result<Duration> {
            target.processes().iter().map(|it| Ok(Usage::of(it)?.processor)).sum()
        };
        let before = processor()?;
        let Counted { figures, operations } = load()?;
        let spent = processor()?.saturating_sub(before);
        Ok(Self { processor_micros: spent.as_secs_f64() * 1e6 / operations as f64, ..figures })
    }
}

/// One round's figures for Hedgerow and for its peer.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub(super) ours: Figures,
    pub(super) theirs: Figures,
}

/// A table in which each cell but the ratio has Hedgerow's figure, and then the peer's.
pub(super) struct Comparison(pub(super) Table);

impl Comparison {
    pub(super) fn new(peer: &str) -> Self {
        let first = format!("Hedgerow / {peer}");
        Self(Table::new([&first, "Ratio", "A second", "p50, ms", "p99, ms", "Processor, µs"]))
    }

    /// Each figure is the median of the `rounds`, and so is the ratio.
    pub(super) fn push(&mut self, name: &str, rounds: &[Pair]) {
        let both = |figure: fn(Figures) -> f64, show: fn(f64) -> String| {
            let ours = median(rounds.iter().map(|it| figure(it.ours)));
            let theirs = median(rounds.iter().map(|it| figure(it.theirs)));
            format!("{} / {}", show(ours), show(theirs))
        };
        let ratio = median(rounds.iter().map(|it| it.ours.per_second / it.theirs.per_second));
        self.0.push([
            name.into(),
            format!("{ratio:.2}"),
            both(|it| it.per_second, show_rate),
            both(|it| it.p50_millis, |it| format!("{it:.2}")),
            both(|it| it.p99_millis, |it| format!("{it:.2}")),
            both(|it| it.processor_micros, |it| format!("{it:.1}")),
        ]);
    }
}

fn show_rate(rate: f64) -> String {
    match rate {
        ..1000.0 => format!("{rate:.0}"),
        ..100_000.0 => format!("{:.1}k", rate / 1000.0),
        _ => format!("{:.0}k", rate / 1000.0),
    }
}
