use std::time::Duration;

use rand::RngExt;

/// One direction between two members. The default is healthy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// The share of messages that are lost; 1 cuts the link.
    pub loss: f64,
    /// The share that arrive twice.
    pub repeats: f64,
    /// Added to every message's time.
    pub delay: Duration,
    /// Up to this much more is added at random, which reorders messages.
    pub jitter: Duration,
}

impl Link {
    /// A link that passes nothing.
    pub const CUT: Self =
        Self { loss: 1.0, repeats: 0.0, delay: Duration::ZERO, jitter: Duration::ZERO };
}

#[derive(Clone, Default)]
pub(super) struct Wire {
    pub(super) link: Link,
    /// Without jitter, messages keep their order.
    last_arrival: Duration,
}

impl Wire {
    /// The times at which the copies of a message arrive.
    pub(super) fn carry(
        &mut self,
        now: Duration,
        latency: Duration,
        rng: &mut impl RngExt,
    ) -> Vec<Duration> {
        let Link { loss, repeats, delay, jitter } = self.link;
        let copies =
            if rng.random_bool(loss) { 0 } else { 1 + usize::from(rng.random_bool(repeats)) };
        let arrival = |_| {
            self.last_arrival = self.last_arrival.max(now + delay + around(latency, rng));
            self.last_arrival + jitter.mul_f64(rng.random::<f64>().powi(3))
        };
        (0..copies).map(arrival).collect()
    }
}

/// Within a fifth of `usual`.
pub(super) fn around(usual: Duration, rng: &mut impl RngExt) -> Duration {
    usual.mul_f64(rng.random_range(0.8..1.2))
}
