//! What a round would take without this member's load.
//!
//! The admission window is sized in rounds. Load lengthens rounds too, which must not widen the window in turn.

use std::time::Duration;

/// The most that the narrowest window is taken to add to a round.
const LEAST_LOAD_DELAY: Duration = Duration::from_millis(5);

/// How much has lately been passing the window.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Load {
    None,
    /// No more than the narrowest window lets through.
    Least,
    Any,
}

/// A shorter round is believed at once, and a longer one only if load cannot be its cause.
#[derive(Default)]
pub(super) struct UnloadedRound {
    /// The shortest since there was last no load.
    calm: Option<Duration>,
    /// The shortest since there was last the least. It shows if the way to a quorum has grown longer amid a flood.
    loaded: Duration,
}

impl UnloadedRound {
    pub(super) fn observe(&mut self, round: Duration, load: Load) {
        self.calm =
            Some(self.calm.filter(|_| load != Load::None).map_or(round, |it| it.min(round)));
        self.loaded = if load == Load::Any { self.loaded.min(round) } else { round };
    }

    pub(super) fn estimate(&self) -> Duration {
        self.calm.unwrap_or_default().max(self.loaded.saturating_sub(LEAST_LOAD_DELAY))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_load_nor_a_hiccup_lengthens_it_for_good_but_a_longer_way_does() {
        let mut round = UnloadedRound::default();
        let observed = [
            (1, Load::None),
            (40, Load::Any),
            (4, Load::Least),
            (30, Load::Least),
            (4, Load::Any),
            (105, Load::Least),
            (300, Load::Any),
            (2, Load::None),
        ];
        let estimates = observed.map(|(millis, load)| {
            round.observe(Duration::from_millis(millis), load);
            round.estimate().as_millis()
        });
        assert_eq!(estimates, [1, 1, 1, 25, 1, 100, 100, 2]);
    }
}
