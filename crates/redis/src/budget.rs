use std::cell::Cell;

use crate::error::{CommandError, Outcome};

/// About a third of a second.
const STEPS_MAX: usize = 100_000_000;
const STEPS_PER_KEY: usize = 30;
const STEPS_PER_ELEMENT: usize = 5;

/// Hashing or comparing this many bytes takes about as long as finding a key.
pub(crate) const BYTES_PER_KEY: usize = 256;

/// The most that one command may gather in memory.
const COPIED_BYTES_MAX: usize = 512 << 20;

/// Refuses to hold elements of these sizes in memory together, if they are too large.
pub(crate) fn check_copy(sizes: impl IntoIterator<Item = usize>) -> Outcome {
    let fits = sizes.into_iter().fold(0, usize::saturating_add) <= COPIED_BYTES_MAX;
    fits.then_some(()).ok_or(CommandError::new("OOM this command would copy over 512 MiB"))
}

/// Bounds the work of one program or script where it can grow faster than the request.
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
        run().map(|keys| _ = self.spend_on_keys(keys))
    }

    /// As [`walk`](Self::walk), for a run of a collection's elements whose length is known.
    pub(crate) fn admit_run(&self, elements: usize) -> Outcome {
        self.spend(0).map(|()| _ = self.spend(elements.saturating_mul(STEPS_PER_ELEMENT)))
    }

    pub(crate) fn spend_on_keys(&self, keys: usize) -> Outcome {
        self.spend(keys.saturating_mul(STEPS_PER_KEY))
    }

    pub(crate) fn spend(&self, steps: usize) -> Outcome {
        self.spent.set(self.spent.get().saturating_add(steps));
        let refusal = "ERR this command, with those pipelined before it, would take too long";
        if self.is_spent() { Err(CommandError::new(refusal)) } else { Ok(()) }
    }

    pub(crate) fn left(&self) -> usize {
        STEPS_MAX.saturating_sub(self.spent.get())
    }

    pub(crate) fn spent(&self) -> usize {
        self.spent.get()
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.spent.get() > STEPS_MAX
    }
}
