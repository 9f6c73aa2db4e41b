use std::cell::Cell;

use crate::commands::{CommandError, Outcome};

/// About a third of a second.
const STEPS_MAX: usize = 100_000_000;
const STEPS_PER_KEY: usize = 30;

/// Bounds the work of one program where it can grow faster than the request: in LCS, in
/// patterns and in walks over the keys.
/// A member has one thread, and answers neither clients nor peers while a program runs.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    spent: Cell<usize>,
}

impl Budget {
    /// Runs a walk unless the budget is spent, and charges for the keys that it says it passed.
    /// So one KEYS works on any keyspace, as in Redis, but no pipeline multiplies it.
    pub(crate) fn walk(&self, run: impl FnOnce() -> Result<usize, CommandError>) -> Outcome {
        self.spend(0)?;
        run().map(|keys| _ = self.spend(keys * STEPS_PER_KEY))
    }

    pub(crate) fn spend(&self, steps: usize) -> Outcome {
        self.spent.set(self.spent.get().saturating_add(steps));
        let refusal = "ERR this command, with those pipelined before it, would take too long";
        (self.spent.get() <= STEPS_MAX).then_some(()).ok_or(CommandError::new(refusal))
    }
}
