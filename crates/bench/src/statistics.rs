//! Summaries of samples.

/// Not a number if there are no samples.
pub(crate) fn quantile(samples: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    let at = (samples.len() as f64 * share) as usize;
    samples.get(at).or(samples.last()).copied().unwrap_or(f64::NAN)
}

pub(crate) fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(samples, 0.5)
}

/// Takes `rounds` rounds of figures, and returns the median of each.
pub(crate) fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> anyhow::Result<[f64; N]>,
) -> anyhow::Result<[f64; N]> {
    let rounds = (0..rounds).map(|_| round()).collect::<anyhow::Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|figure| median(rounds.iter().map(|round| round[figure]))))
}

pub(crate) fn millis(span: std::time::Duration) -> f64 {
    span.as_secs_f64() * 1e3
}
