use serde::{Deserialize, Serialize};

const BETA_MAX: u32 = 10_000;
const CONCURRENT_POLLS_MAX: u8 = 32;

/// What every node of a network must share. Use them only once they are [checked](Self::check).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    /// How many units of stake a poll draws.
    pub k: u8,
    /// The votes that move a preference.
    pub alpha_preference: u8,
    /// The votes that extend a streak.
    pub alpha_confidence: u8,
    /// The streak that decides a value which never had a rival.
    pub beta_virtuous: u32,
    /// The streak that decides any other.
    pub beta_rogue: u32,
    /// How many polls a node begins in the usual time of one.
    pub concurrent_polls: u8,
}

/// What a poll says of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It had too few votes, whether the rest were against it or missing.
    Failed,
    /// It gains confidence, but its streak ends.
    Leaning,
    /// It gains confidence, and its streak grows.
    Convincing,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            k: 80,
            alpha_preference: 50,
            alpha_confidence: 61,
            beta_virtuous: 20,
            beta_rogue: 40,
            concurrent_polls: 8,
        }
    }
}

impl Parameters {
    /// The parameters of the evaluation in the thesis, which leaves open how many polls run at once.
    pub const THESIS: Self = Self {
        k: 10,
        alpha_preference: 8,
        alpha_confidence: 8,
        beta_virtuous: 11,
        beta_rogue: 150,
        concurrent_polls: 8,
    };

    /// Names the first rule that they break.
    pub fn check(self) -> Result<Self, String> {
        let Self { k, alpha_preference, alpha_confidence, beta_virtuous, beta_rogue, .. } = self;
        if alpha_preference <= k / 2 || alpha_preference > alpha_confidence || alpha_confidence > k
        {
            Err(format!(
                "k/2 < alpha_preference <= alpha_confidence <= k must hold, \
                 and does not for {k}/2, {alpha_preference}, {alpha_confidence} and {k}"
            ))
        } else if beta_virtuous == 0 || beta_virtuous > beta_rogue || beta_rogue > BETA_MAX {
            Err(format!(
                "1 <= beta_virtuous <= beta_rogue <= {BETA_MAX} must hold, \
                 and does not for {beta_virtuous} and {beta_rogue}"
            ))
        } else if !(1..=CONCURRENT_POLLS_MAX).contains(&self.concurrent_polls) {
            Err(format!("concurrent_polls must be from 1 to {CONCURRENT_POLLS_MAX}"))
        } else {
            Ok(self)
        }
    }

    /// For a value with this many votes.
    pub fn verdict(&self, votes: u64) -> Verdict {
        if votes >= self.alpha_confidence.into() {
            Verdict::Convincing
        } else if votes >= self.alpha_preference.into() {
            Verdict::Leaning
        } else {
            Verdict::Failed
        }
    }

    /// Whether the `outstanding` votes can no longer change the verdict.
    pub fn is_settled(&self, votes: u64, outstanding: u64) -> bool {
        self.verdict(votes) == self.verdict(votes + outstanding)
    }

    /// The streak that decides.
    pub fn beta(&self, is_contested: bool) -> u32 {
        if is_contested { self.beta_rogue } else { self.beta_virtuous }
    }
}
