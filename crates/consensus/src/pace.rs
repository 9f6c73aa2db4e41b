use std::time::Duration;

use crate::{Alarm, Instant};

const SPACING_MIN: Duration = Duration::from_millis(1);

/// On a long link, waiting for a turn costs at most this fraction of a round.
const TURNS_PER_ROUND: u32 = 16;

/// Spaces out batches, slots and read rounds, so that they grow with load instead of multiplying.
/// Nothing waits while the pipeline is shallow, so an idle cluster adds no delay.
#[derive(Clone, Debug)]
pub struct Pace {
    free_depth: usize,
    last_turn: Instant,
}

impl Pace {
    /// A pace that lets `free_depth` items be in flight before it delays any.
    pub fn new(free_depth: usize) -> Self {
        Self { free_depth, last_turn: Instant::default() }
    }

    /// Takes a turn if one more item may start now, and otherwise sets `alarm`.
    pub fn admit(&mut self, in_flight: usize, round_time: Duration, alarm: &mut Alarm) -> bool {
        let spacing = SPACING_MIN.max(round_time / TURNS_PER_ROUND);
        let admitted = in_flight < self.free_depth || alarm.is_due(self.last_turn + spacing);
        if admitted {
            self.last_turn = alarm.now();
        }
        admitted
    }
}
