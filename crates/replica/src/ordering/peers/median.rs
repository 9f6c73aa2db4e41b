use std::time::Duration;

const SAMPLES: usize = 5;

/// The median of the last few samples: it follows a change quickly, and ignores one pause.
#[derive(Clone, Debug, Default)]
pub(crate) struct Median {
    samples: [Duration; SAMPLES],
    taken: usize,
    value: Duration,
}

impl Median {
    pub(crate) fn add(&mut self, sample: Duration) {
        self.samples[self.taken % SAMPLES] = sample;
        self.taken += 1;
        let mut samples = self.samples;
        let recent = &mut samples[..self.taken.min(SAMPLES)];
        recent.sort_unstable();
        self.value = recent[(recent.len() - 1) / 2];
    }

    /// Believes good news at once.
    pub(crate) fn or_latest_if_less(&self) -> Duration {
        self.value.min(self.samples[(self.taken + SAMPLES - 1) % SAMPLES])
    }

    pub(crate) fn value(&self) -> Duration {
        self.value
    }
}
