use std::time::Duration;

use hedgerow_replica::Priority;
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

/// One direction between two hosts, and what is under way on it.
#[derive(Clone, Default)]
pub(crate) struct Wire {
    link: Link,
    /// Without jitter, messages of one priority keep their order.
    last_arrivals: [Duration; 2],
}

impl Wire {
    /// Returns how much sooner what is under way now arrives.
    pub(crate) fn set(&mut self, link: Link) -> Duration {
        let lifted = std::mem::replace(&mut self.link, link).delay.saturating_sub(link.delay);
        self.last_arrivals = self.last_arrivals.map(|arrival| arrival.saturating_sub(lifted));
        lifted
    }

    /// The times at which the copies of a message arrive.
    pub(crate) fn carry(
        &mut self,
        now: Duration,
        (latency, priority): (Duration, Priority),
        rng: &mut impl RngExt,
    ) -> Vec<Duration> {
        let Link { loss, repeats, delay, jitter } = self.link;
        let copies =
            if rng.random_bool(loss) { 0 } else { 1 + usize::from(rng.random_bool(repeats)) };
        let last_arrival = &mut self.last_arrivals[priority as usize];
        let arrival = |_| {
            *last_arrival = (*last_arrival).max(now + delay + around(latency, rng));
            *last_arrival + jitter.mul_f64(rng.random::<f64>().powi(3))
        };
        (0..copies).map(arrival).collect()
    }
}

/// The headers of IP, TCP, TLS and the mesh.
const OVERHEAD_BYTES: usize = 78;

/// One direction of a machine's network card, which all its links and clients share.
#[derive(Clone, Default)]
pub(crate) struct Card {
    busy_until: [Duration; 2],
}

impl Card {
    /// When the last of `bytes` has passed. Urgent ones go first, and take their time from the rest.
    pub(crate) fn pass(
        &mut self,
        now: Duration,
        (bytes, priority): (usize, Priority),
        bytes_per_second: Option<u64>,
    ) -> Duration {
        let Some(rate) = bytes_per_second else { return now };
        let time = Duration::from_secs_f64((bytes + OVERHEAD_BYTES) as f64 / rate as f64);
        let delayed = &mut self.busy_until[priority as usize..];
        delayed.iter_mut().for_each(|busy_until| *busy_until = now.max(*busy_until) + time);
        delayed[0]
    }
}

/// Within a fifth of `usual`.
pub(crate) fn around(usual: Duration, rng: &mut impl RngExt) -> Duration {
    usual.mul_f64(rng.random_range(0.8..1.2))
}
