//! What a choice of parameters is worth.
//!
//! Let the honest nodes that prefer one of two rivals be a birth-death chain, with the faulty stake
//! always pulling towards the other. For any threshold, two honest nodes can decide differently
//! only if one completes a streak while fewer than that prefer its value, or the chain falls from
//! there to one half. The bound is the sum of both chances, at the best threshold.

use super::Parameters;

/// Bounds for one double spend, and the cost of one payment.
#[derive(Clone, Copy, Debug)]
pub struct Risk {
    /// The chance that honest nodes accept rivals, if each knows of both.
    pub contested: f64,
    /// That chance if a node may not hear of the rival, and accepts early.
    pub early: f64,
    /// The expected polls for a payment without a rival, while the faulty stake is silent.
    pub polls_uncontested: f64,
    /// The polls that it takes to accept the winner of a contest, once all honest nodes prefer it.
    pub polls_contested: f64,
}

impl Risk {
    /// For how many polls of each node the adversary keeps trying.
    pub const HORIZON: f64 = 1000.0;

    /// For `nodes` of equal stake, of which a share below one half is `faulty`.
    pub fn of(parameters: &Parameters, nodes: u32, faulty: f64) -> Self {
        let honest = (f64::from(nodes) * (1.0 - faulty) - 1e-9).ceil().max(1.0) as u32;
        let chain = Chain { parameters, honest, faulty };
        let falls = chain.falls();
        let bound = |beta| {
            let sum = |&(threshold, fall)| 2.0 * chain.luck(threshold, beta) + fall;
            falls.iter().map(sum).fold(1.0, f64::min)
        };
        let success = at_least(parameters.alpha_confidence, parameters.k, 1.0 - faulty);
        // The expected wait for a run of successes.
        let polls = |beta| (1..=beta as i32).map(|length| success.powi(-length)).sum();
        Self {
            contested: bound(parameters.beta_rogue),
            early: bound(parameters.beta_virtuous),
            polls_uncontested: polls(parameters.beta_virtuous),
            polls_contested: polls(parameters.beta_rogue),
        }
    }
}

/// The Markov chain that models a network's polls.
struct Chain<'a> {
    parameters: &'a Parameters,
    honest: u32,
    faulty: f64,
}

impl Chain<'_> {
    fn share(&self, nodes: u32) -> f64 {
        (1.0 - self.faulty) * f64::from(nodes) / f64::from(self.honest)
    }

    /// How many of `nodes` change sides in a round of polls, to a side with this `support`.
    fn converts(&self, nodes: u32, support: f64) -> f64 {
        f64::from(nodes) * at_least(self.parameters.alpha_preference, self.parameters.k, support)
    }

    fn down(&self, state: u32) -> f64 {
        self.converts(state, self.share(self.honest - state) + self.faulty)
    }

    fn up(&self, state: u32) -> f64 {
        self.converts(self.honest - state, self.share(state))
    }

    /// That some node completes a streak below the threshold, with the faulty stake's help.
    fn luck(&self, threshold: u32, beta: u32) -> f64 {
        let Parameters { k, alpha_confidence, .. } = *self.parameters;
        let success = at_least(alpha_confidence, k, self.share(threshold - 1) + self.faulty);
        f64::from(self.honest) * Risk::HORIZON * success.powi(beta as i32)
    }

    /// Each threshold, with the chance of falling from there to one half: the gambler's ruin.
    fn falls(&self) -> Vec<(u32, f64)> {
        let half = self.honest / 2;
        // The logarithm of the resistance between each state and the next.
        let mut resistances = vec![0.0];
        for state in half + 1..self.honest {
            let ratio = self.down(state).max(f64::MIN_POSITIVE) / self.up(state);
            resistances.push(resistances[resistances.len() - 1] + ratio.ln());
        }
        // The chain comes to rest where that is least, and sets out from there again and again.
        let rest =
            (0..resistances.len()).min_by(|&a, &b| resistances[a].total_cmp(&resistances[b]));
        resistances.truncate(rest.unwrap_or(0) + 1);
        let peak = resistances.iter().copied().fold(0.0, f64::max);
        let weights = Vec::from_iter(resistances.iter().map(|it| (it - peak).exp()));
        let (total, top) = (weights.iter().sum::<f64>(), half + weights.len() as u32);
        let later = Risk::HORIZON * self.down(top) * weights[weights.len() - 1] / total;

        let mut falls = vec![(top, later)];
        for (state, weight) in (half + 1..top).zip(&weights[1..]).rev() {
            falls.push((state, falls[falls.len() - 1].1 + weight / total));
        }
        falls
    }
}

/// That `alpha` or more of `k` draws hit a `share`.
fn at_least(alpha: u8, k: u8, share: f64) -> f64 {
    let (share, mut ways, mut sum) = (share.clamp(0.0, 1.0), 1.0, 0.0);
    for misses in 0..=i32::from(k - alpha) {
        let hits = i32::from(k) - misses;
        sum += ways * share.powi(hits) * (1.0 - share).powi(misses);
        ways *= f64::from(hits) / f64::from(misses + 1);
    }
    sum.min(1.0)
}
