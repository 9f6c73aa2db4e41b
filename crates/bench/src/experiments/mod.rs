//! The experiments. Each takes the `hedgerow` binary to run, and the number of rounds.

mod checkpoints;
mod failover;
mod idle;
mod latency;
mod restart;
mod throughput;

use std::fmt;

pub use self::checkpoints::checkpoints;
pub use self::failover::failover;
pub use self::idle::idle;
pub use self::latency::latency;
pub use self::restart::restart;
pub use self::throughput::throughput;

/// An experiment's result, which prints as a Markdown table.
#[derive(Debug)]
pub struct Table(Vec<Vec<String>>);

impl Table {
    /// A table with this header.
    pub fn new<const N: usize>(header: [&str; N]) -> Self {
        Self(vec![header.map(String::from).to_vec()])
    }

    /// Adds a row.
    pub fn push<const N: usize>(&mut self, row: [String; N]) {
        assert_eq!(N, self.0[0].len(), "a row is as wide as the header");
        self.0.push(row.to_vec());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |at: usize| self.0.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
        let rule = (0..self.0[0].len()).map(|at| "-".repeat(width(at))).collect();
        for row in [&self.0[0], &rule].into_iter().chain(&self.0[1..]) {
            row.iter()
                .enumerate()
                .try_for_each(|(at, cell)| write!(out, "| {cell:0$} ", width(at)))?;
            writeln!(out, "|")?;
        }
        Ok(())
    }
}

/// Not a number if there are no samples.
fn quantile(samples: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    let at = (samples.len() as f64 * share) as usize;
    samples.get(at).or(samples.last()).copied().unwrap_or(f64::NAN)
}

fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(samples, 0.5)
}

/// Takes `rounds` rounds of figures, and returns the median of each.
fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> anyhow::Result<[f64; N]>,
) -> anyhow::Result<[f64; N]> {
    let rounds = (0..rounds).map(|_| round()).collect::<anyhow::Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|figure| median(rounds.iter().map(|round| round[figure]))))
}
