use std::time::Duration;

/// What tests and experiments vary. Rabia and HotStuff ignore it.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How many positions a leader may have in flight. All members must use the same.
    pub window: u64,
    /// Stands in for the measured time after which a member stops waiting for the leader.
    pub forced_delay: Option<Duration>,
}

impl Default for Timing {
    /// The window lets a position start in every sixteenth of a round trip, twice over.
    fn default() -> Self {
        Self { window: 32, forced_delay: None }
    }
}
