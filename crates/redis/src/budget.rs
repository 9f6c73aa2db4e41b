use std::cell::Cell;

use crate::commands::{CommandError, Outcome};

/// About a third of a second.
const STEPS_MAX: usize = 100_000_000;

/// Bounds the work of one program where it can grow faster than the data: in LCS and in patterns.
/// A member has one thread, and answers neither clients nor peers while a program runs.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    spent: Cell<usize>,
}

impl Budget {
    pub(crate) fn spend(&self, steps: usize) -> Outcome {
        self.spent.set(self.spent.get().saturating_add(steps));
        let refusal = "ERR this command, with those pipelined before it, would take too long";
        (self.spent.get() <= STEPS_MAX).then_some(()).ok_or(CommandError::new(refusal))
    }
}
