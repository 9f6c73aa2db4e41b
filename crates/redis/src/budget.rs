//! Counting the work of commands. A step is about three nanoseconds.

use std::cell::{Cell, RefCell};

use hedgerow_machine::memory::Gathered;
use hedgerow_machine::{Cancellation, Version};

use crate::error::{CommandError, Outcome};
use crate::migration;

/// The limit of what cannot be left to a worker. It takes about a third of a second.
pub(crate) const STEPS_MAX: usize = 100_000_000;

/// The limit of one command on a worker, which bounds the memory that it gathers.
const WORKER_STEPS_MAX: usize = 4 * STEPS_MAX;

const SESSION_STEPS_MAX: usize = 100_000;

const STEPS_PER_KEY: usize = 30;
const STEPS_PER_ELEMENT: usize = 5;

/// What work takes of an allowance. These are nearer to its true cost, and belong to the cluster version.
pub(crate) mod cost {
    /// To read the next element of a collection.
    pub(crate) const ELEMENT: usize = 40;
    /// To find a key or a member by its name, or to handle one word of a long command.
    pub(crate) const LOOKUP: usize = 96;
    /// To add or remove a member.
    pub(crate) const CHANGE: usize = 300;
    /// To set or remove the deadline of a hash's field.
    pub(crate) const FIELD_DEADLINE: usize = 3 * CHANGE;
    /// To cut one of a run of elements out of a list or a stream.
    pub(crate) const CUT: usize = 10;
    /// This many bytes are copied in one step.
    pub(crate) const BYTES_PER_STEP: usize = 16;
}

/// About the bytes that a command on a worker takes for each element, beyond the element's own.
pub(crate) mod memory {
    /// To keep its place in a list.
    pub(crate) const LISTED: usize = 32;
    /// To keep it in a hash table, or to sort it.
    pub(crate) const INDEXED: usize = 80;
    /// To store it, until its changes have gone to the log.
    pub(crate) const STORED: usize = 160;
    /// A stored element's own bytes are held this many times.
    pub(crate) const STORED_COPIES: usize = 3;
}

/// Hashing or comparing this many bytes takes about as long as finding a key.
pub(crate) const BYTES_PER_KEY: usize = 256;

/// The most that one command may gather in memory.
const COPIED_BYTES_MAX: usize = 512 << 20;

/// Refuses to hold elements of these sizes in memory together, if they are too large.
pub(crate) fn check_copy(sizes: impl IntoIterator<Item = usize>) -> Outcome {
    let fits = sizes.into_iter().fold(0, usize::saturating_add) <= COPIED_BYTES_MAX;
    fits.then_some(()).ok_or(CommandError::new("OOM this command would copy over 512 MiB"))
}

/// Bounds work where it can grow faster than the request.
///
/// A budget is either a limit, beyond which the work fails, or an *allowance*, beyond which a worker does it
/// instead. A command that writes must fail on its budget before its first change, or not at all.
#[derive(Debug)]
pub(crate) struct Budget {
    spent: Cell<usize>,
    steps_max: usize,
    is_allowance: bool,
    version: Version,
    cancellation: Option<Cancellation>,
    /// Why it has been [exhausted](Self::exhaust), if it has.
    refusal: Cell<Option<&'static str>>,
    gathered: RefCell<Gathered>,
}

impl Default for Budget {
    fn default() -> Self {
        Self::limit(Version::V1)
    }
}

impl Budget {
    pub(crate) fn limit(version: Version) -> Self {
        Self {
            spent: Cell::new(0),
            steps_max: STEPS_MAX,
            is_allowance: false,
            version,
            cancellation: None,
            refusal: Cell::new(None),
            gathered: RefCell::default(),
        }
    }

    pub(crate) fn allowance(steps_max: usize, version: Version) -> Self {
        Self { steps_max, is_allowance: true, ..Self::limit(version) }
    }

    /// For what a session works out itself, between the turns of its member.
    pub(crate) fn for_session() -> Self {
        Self::allowance(SESSION_STEPS_MAX, Version::LATEST)
    }

    pub(crate) fn for_command_on_worker(cancellation: &Cancellation, version: Version) -> Self {
        let cancellation = Some(cancellation.clone());
        Self { steps_max: WORKER_STEPS_MAX, cancellation, ..Self::limit(version) }
    }

    /// No count ends such a script.
    pub(crate) fn for_script_on_worker(cancellation: &Cancellation, version: Version) -> Self {
        Self { steps_max: usize::MAX / 4, ..Self::for_command_on_worker(cancellation, version) }
    }

    /// A limit of its own for compiling a script, whose result every member may keep.
    pub(crate) fn for_compiling(&self) -> Self {
        Self::limit(self.version)
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    pub(crate) fn is_allowance(&self) -> bool {
        self.is_allowance
    }

    /// Whether the work within Lua's instructions counts, besides their number.
    pub(crate) fn counts_lua_work(&self) -> bool {
        migration::undoes_stopped_scripts(self.version)
    }

    /// Starts the count again.
    pub(crate) fn restart(&self) {
        self.spent.set(0);
        self.gathered.take();
    }

    /// Asks for the memory of `count` things of that size, until the count starts again. Only a worker is refused.
    pub(crate) fn gather(&self, count: usize, bytes: usize) -> Outcome {
        let is_granted = self.gathered.borrow_mut().add(count.saturating_mul(bytes));
        is_granted.then_some(()).ok_or(CommandError::OUT_OF_MEMORY)
    }

    /// As [`gather`](Self::gather), for `count` elements of `bytes` in all that are about to be stored.
    pub(crate) fn gather_to_store(&self, count: usize, bytes: usize) -> Outcome {
        self.gather(count, memory::STORED)?;
        self.gather(bytes, memory::STORED_COPIES)
    }

    /// Takes work that is about to be done from an allowance. A limit is not charged.
    pub(crate) fn pay_ahead(&self, count: usize, cost: usize) -> Outcome {
        if self.is_allowance { self.spend(count.saturating_mul(cost)) } else { Ok(()) }
    }

    /// Whether work of a length that is not known ahead may go on for one more of `cost`. A
    /// [check](Self::check_allowance) must follow it, or a charge.
    pub(crate) fn affords(&self, cost: usize) -> bool {
        self.pay_ahead(1, cost).is_ok()
    }

    /// Fails if it is an allowance, and is spent.
    pub(crate) fn check_allowance(&self) -> Outcome {
        self.pay_ahead(0, 0)
    }

    /// Runs a walk unless the budget is spent, and charges for the keys that it says it passed.
    /// So one KEYS fits any limit, as in Redis, but no pipeline multiplies it.
    pub(crate) fn walk(&self, run: impl FnOnce() -> Result<usize, CommandError>) -> Outcome {
        self.spend(0)?;
        let keys = run()?;
        let outcome = self.spend_on_keys(keys);
        if self.is_allowance { outcome } else { Ok(()) }
    }

    /// As [`walk`](Self::walk), for a run of a collection's elements whose length is known.
    pub(crate) fn admit_run(&self, elements: usize) -> Outcome {
        self.pay_ahead(elements, cost::ELEMENT - STEPS_PER_ELEMENT)?;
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

    /// Ends a script, which no `pcall` can prevent.
    pub(crate) fn exhaust(&self) {
        self.spent.set(usize::MAX);
    }

    /// As [`exhaust`](Self::exhaust), for a reason that the client should hear.
    pub(crate) fn refuse(&self, refusal: &'static str) {
        if !self.is_spent() {
            self.refusal.set(Some(refusal));
        }
        self.exhaust();
    }

    pub(crate) fn refusal(&self) -> Option<CommandError> {
        self.refusal.get().map(CommandError::new)
    }

    pub(crate) fn left(&self) -> usize {
        self.steps_max.saturating_sub(self.spent.get())
    }

    pub(crate) fn spent(&self) -> usize {
        self.spent.get()
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.spent.get() > self.steps_max
            || self.cancellation.as_ref().is_some_and(Cancellation::is_cancelled)
    }
}
