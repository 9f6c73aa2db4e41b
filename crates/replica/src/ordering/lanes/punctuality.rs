//! Whether a lane's batches may be proposed before they are certified.
//!
//! That saves its clients a round trip, but a slot then waits until a quorum holds the batches, and
//! every other lane with it. How long that takes shows only by trying, so a lane that was late is
//! tried again after ever longer pauses.

use std::time::Duration;

use hedgerow_consensus::{Height, Instant};

/// A lane is on time if a batch is certified within one and a half rounds, and this.
const SLACK: Duration = Duration::from_millis(5);

const DOUBLINGS_MAX: u32 = 7;
const TIMES_ON_TIME_TO_BE_FORGIVEN: u32 = 8;

/// How the lane's latest batch has fared.
#[derive(Debug, Default)]
enum Timeliness {
    #[default]
    OnTime,
    /// A height awaits its certificate, since then.
    Timing(Height, Instant),
    /// Since then, until that height is certified and the pause is over.
    Late(Height, Instant),
}

/// Times one lane's batches from their arrival to their certificate.
#[derive(Debug, Default)]
pub(super) struct Punctuality {
    timeliness: Timeliness,
    times_late: u32,
    times_on_time_since: u32,
}

impl Punctuality {
    pub(super) fn is_eager(
        &mut self,
        held: Height,
        certified: Height,
        now: Instant,
        round_time: Duration,
    ) -> bool {
        let patience = round_time * 3 / 2 + SLACK;
        match self.timeliness {
            Timeliness::Timing(height, since) if now - since > patience => {
                self.timeliness = Timeliness::Late(height, now);
                self.times_late = self.times_late.saturating_add(1);
                self.times_on_time_since = 0;
            }
            Timeliness::Timing(height, _) if certified >= height => {
                self.timeliness = Timeliness::OnTime;
                self.times_on_time_since += 1;
                if self.times_on_time_since == TIMES_ON_TIME_TO_BE_FORGIVEN {
                    *self = Self::default();
                }
            }
            Timeliness::Late(height, since)
                if certified >= height && now - since >= self.pause(patience) =>
            {
                self.timeliness = Timeliness::OnTime;
            }
            _ => {}
        }
        if matches!(self.timeliness, Timeliness::OnTime) && held > certified {
            self.timeliness = Timeliness::Timing(held, now);
        }
        !matches!(self.timeliness, Timeliness::Late(..))
    }

    /// In present rounds, so that a pause that began under overload shrinks when the load ends.
    fn pause(&self, patience: Duration) -> Duration {
        patience * ((1 << (self.times_late - 1).min(DOUBLINGS_MAX)) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_that_began_under_overload_ends_soon_after_it() {
        let (loaded, calm) = (Duration::from_millis(100), Duration::from_millis(1));
        let (mut lane, mut now, mut height) = (Punctuality::default(), Instant::default(), 0);
        for _ in 0..20 {
            now = now + Duration::from_secs(60);
            assert!(lane.is_eager(height + 1, height, now, loaded));
            now = now + 2 * loaded;
            assert!(!lane.is_eager(height + 1, height, now, loaded));
            height += 1;
        }
        now = now + Duration::from_secs(1);
        assert!(!lane.is_eager(height, height, now, loaded));
        assert!(lane.is_eager(height, height, now, calm));
    }
}
