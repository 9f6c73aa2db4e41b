use std::time::Duration;

use crate::{Cut, LaneCertificate, LaneId, MemberSet};

/// Added to every wait, for the scheduling noise that measurements of a quiet link miss.
pub(crate) const SLACK: Duration = Duration::from_millis(4);

/// A batch's way to the leader and the leader's round fit twice into this many rounds.
const ROUNDS_OF_PATIENCE: u32 = 3;

/// Links lose messages only when they break, so resending need not be quick.
const RESEND_MIN: Duration = Duration::from_millis(40);

/// What the replica knows that an engine needs when it is polled.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// The cut to propose: every lane that has something beyond `ordered`.
    pub pending: &'a Cut,
    /// The furthest that any decision reaches.
    pub ordered: &'a Cut,
    /// The measured time to have a quorum sync something and say so.
    pub round_time: Duration,
    /// The members that seem dead or cut off. A hint for timing, never for safety.
    pub absent: MemberSet,
    /// The members that say of themselves that they should not lead. Likewise only a hint.
    pub unfit: MemberSet,
    /// This member and those that it reaches, the best leader first. Likewise only a hint.
    pub candidates: &'a [Candidate],
    /// Where members may lie: a checked certificate for each entry of `pending`.
    pub certified: &'a [LaneCertificate],
    /// The cluster's steady clock, in microseconds since the Unix epoch.
    pub clock: u64,
    /// Whether that is only a guess, by which nothing may be stamped or judged.
    pub is_clock_guessed: bool,
}

/// How well a member would lead, by the measured links, disks and load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Its present boot.
    pub boot: LaneId,
    /// How much longer the mean write would take than under the best leader.
    pub handicap: Duration,
    /// Whether an operator has just asked this member to hand it the lead.
    pub is_requested: bool,
}

impl View<'_> {
    /// How long a leader that is well may take to order a batch.
    pub(crate) fn patience(self) -> Duration {
        self.round_time * ROUNDS_OF_PATIENCE + SLACK
    }

    pub(crate) fn resend_interval(self) -> Duration {
        RESEND_MIN.max(2 * self.patience())
    }

    /// Whether nothing of a cut that was pending still waits. An eager entry is withdrawn when
    /// its lane turns out late.
    pub(crate) fn has_settled(self, cut: &Cut) -> bool {
        cut.entries().iter().all(|it| self.ordered.reaches(it) || !self.pending.reaches(it))
    }
}
