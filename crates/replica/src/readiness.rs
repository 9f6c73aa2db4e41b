//! Whether a member is keeping up with its peers.

use std::time::Duration;

use hedgerow_consensus::{Instant, Position};

/// A member has caught up if it applies what its peers have decided within this long.
const LAG_MAX: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Readiness {
    target: Option<(Position, Instant)>,
    caught_up: bool,
}

impl Readiness {
    pub(crate) fn observe(&mut self, now: Instant, applied: Position, decided_elsewhere: Position) {
        let (target, since) = *self.target.get_or_insert((decided_elsewhere, now));
        let (reached, in_time) = (applied >= target, now - since <= LAG_MAX);
        self.caught_up = applied >= decided_elsewhere || (in_time && (reached || self.caught_up));
        self.target.take_if(|_| reached);
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        self.caught_up
    }
}
