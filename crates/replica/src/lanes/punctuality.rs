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

#[derive(Debug, Default)]
enum Standing {
    #[default]
    OnTime,
    /// A height awaits its certificate, since then.
    Timing(Height, Instant),
    /// Until that height is certified, and that time has come.
    Late(Height, Instant),
}

#[derive(Debug, Default)]
pub(super) struct Punctuality {
    standing: Standing,
    times_late: u32,
    times_on_time_since: u32,
}

impl Punctuality {
    pub(super) fn is_eager(
        &mut self,
        (held, certified): (Height, Height),
        now: Instant,
        round_time: Duration,
    ) -> bool {
        let patience = round_time * 3 / 2 + SLACK;
        match self.standing {
            Standing::Timing(height, since) if now - since > patience => {
                let pause = patience * ((1 << self.times_late) - 1);
                self.standing = Standing::Late(height, now + pause);
                self.times_late = DOUBLINGS_MAX.min(self.times_late + 1);
                self.times_on_time_since = 0;
            }
            Standing::Timing(height, _) if certified >= height => {
                self.standing = Standing::OnTime;
                self.times_on_time_since += 1;
                if self.times_on_time_since == TIMES_ON_TIME_TO_BE_FORGIVEN {
                    *self = Self::default();
                }
            }
            Standing::Late(height, until) if certified >= height && now >= until => {
                self.standing = Standing::OnTime;
            }
            _ => {}
        }
        if matches!(self.standing, Standing::OnTime) && held > certified {
            self.standing = Standing::Timing(held, now);
        }
        !matches!(self.standing, Standing::Late(..))
    }
}
