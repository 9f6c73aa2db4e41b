use std::collections::BTreeMap;

use rand::{Rng, RngExt};

/// A node's place in the list of stakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Voter(pub u32);

/// Every node's stake.
#[derive(Clone, Debug)]
pub struct Stakes {
    /// Each voter's stake, added to all before it.
    running_totals: Vec<u64>,
}

impl Stakes {
    /// `None` unless there are stakes, none is zero, and their sum fits.
    pub fn new(stakes: impl IntoIterator<Item = u64>) -> Option<Self> {
        let mut total = 0u64;
        let add = |stake| {
            total = total.checked_add(stake).filter(|_| stake > 0)?;
            Some(total)
        };
        let running_totals: Vec<_> = stakes.into_iter().map(add).collect::<Option<_>>()?;
        (!running_totals.is_empty()).then_some(Self { running_totals })
    }

    /// All of them, in order.
    pub fn voters(&self) -> impl ExactSizeIterator<Item = Voter> + use<> {
        (0..self.running_totals.len() as u32).map(Voter)
    }

    /// The sum.
    pub fn total(&self) -> u64 {
        self.running_totals[self.running_totals.len() - 1]
    }

    /// One voter's.
    pub fn of(&self, Voter(voter): Voter) -> u64 {
        let before = voter.checked_sub(1).map_or(0, |it| self.running_totals[it as usize]);
        self.running_totals[voter as usize] - before
    }

    /// The owner of a random unit of stake. Nobody else may be able to predict `rng`.
    pub fn draw(&self, rng: &mut impl Rng) -> Voter {
        let unit = rng.random_range(0..self.total());
        Voter(self.running_totals.partition_point(|&total| total <= unit) as u32)
    }

    /// Draws with replacement from everybody: the asker too, and those that it cannot reach.
    /// Drawing only from those would let each side of a partition decide.
    pub fn sample(&self, draws: u8, rng: &mut impl Rng) -> Sample {
        let mut awaited = BTreeMap::new();
        (0..draws).for_each(|_| *awaited.entry(self.draw(rng)).or_default() += 1);
        Sample { awaited, outstanding: draws.into() }
    }

    /// Every voter, with its whole stake.
    pub fn census(&self) -> Sample {
        let awaited = self.voters().map(|voter| (voter, self.of(voter))).collect();
        Sample { awaited, outstanding: self.total() }
    }
}

/// Those that one poll has asked and not heard from, each with its number of votes.
#[derive(Clone, Debug)]
pub struct Sample {
    awaited: BTreeMap<Voter, u64>,
    outstanding: u64,
}

impl Sample {
    /// Who has yet to answer.
    pub fn awaited(&self) -> impl Iterator<Item = Voter> {
        self.awaited.keys().copied()
    }

    /// Their votes.
    pub fn outstanding(&self) -> u64 {
        self.outstanding
    }

    /// The votes of a voter that has answered, or never will. `None` for a second answer, and
    /// for one that was not asked.
    pub fn take(&mut self, voter: Voter) -> Option<u64> {
        self.awaited.remove(&voter).inspect(|votes| self.outstanding -= votes)
    }
}
