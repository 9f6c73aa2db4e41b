//! Sizes a connection's buffers, and counts all that it holds against the memory budget.

use std::pin::Pin;
use std::time::Duration;

use bytes::BytesMut;
use hedgerow::memory::{Account, Charge, MemoryBudget};
use hedgerow_redis::{HeldBytes, Output, Session};
use tokio::time::{Sleep, sleep};

/// A connection's reads start small, so idle ones cost little, and double while they come full.
const READ_BYTES_MIN: usize = 1 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

/// Buffers of this size are kept while a connection is idle, and reads are no larger while memory is tight.
const SMALL_BYTES: usize = 16 << 10;

/// How often larger buffers are freed if they are empty.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// Charges move in steps of this size, so that small commands do not touch the budget.
const CHARGE_STEP_BYTES: usize = 4 << 10;

/// What the server knows of one session's buffers.
pub(super) struct Buffers {
    budget: MemoryBudget,
    own: Charge,
    shared: Charge,
    read_bytes: usize,
    /// The most that the input and the output have held since each was allocated.
    input_peak: usize,
    output_peak: usize,
    trim_timer: Option<Pin<Box<Sleep>>>,
}

impl Buffers {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            budget: account.budget().clone(),
            own: Charge::own(account),
            shared: Charge::share(account),
            read_bytes: READ_BYTES_MIN,
            input_peak: 0,
            output_peak: 0,
            trim_timer: None,
        }
    }

    pub(super) fn charge_for(&mut self, session: &Session) {
        let HeldBytes { own, shared } = session.held_bytes();
        self.own.set(own - own % CHARGE_STEP_BYTES);
        self.shared.set(shared - shared % CHARGE_STEP_BYTES);
    }

    /// Makes room for the next read, and returns how much there is.
    pub(super) fn prepare(&mut self, session: &mut Session) -> usize {
        if self.input_peak.max(self.output_peak) > SMALL_BYTES {
            match self.budget.is_tight() {
                true => self.trim(session),
                false => _ = self.trim_timer.get_or_insert_with(|| Box::pin(sleep(TRIM_INTERVAL))),
            }
        }
        let (input, output) = session.buffers();
        if input.capacity() - input.len() < self.read_bytes / 2 {
            input.reserve(self.read_bytes);
        }
        self.input_peak = self.input_peak.max(input.capacity());
        self.output_peak = self.output_peak.max(output.len());
        let room = input.capacity() - input.len();
        self.charge_for(session);
        room
    }

    /// A read has filled all the room that it had.
    pub(super) fn on_full_read(&mut self) {
        let most = if self.budget.is_tight() { SMALL_BYTES } else { READ_BYTES_MAX };
        self.read_bytes = most.min(2 * self.read_bytes);
    }

    /// All of `output` has been sent.
    pub(super) fn on_sent(&mut self, output: &mut Output) {
        if self.output_peak > READ_BYTES_MAX {
            output.release();
            self.output_peak = 0;
        }
    }

    /// Returns when it is time to [`trim`](Self::trim), or at once with `None` if there is no need.
    pub(super) async fn trim_due(&mut self) -> Option<()> {
        self.trim_timer.as_mut()?.await;
        Some(())
    }

    /// Frees the large buffers that are empty.
    pub(super) fn trim(&mut self, session: &mut Session) {
        let (input, output) = session.buffers();
        self.trim_timer = None;
        self.read_bytes = self.read_bytes.min(SMALL_BYTES);
        if self.input_peak > SMALL_BYTES && input.len() < SMALL_BYTES / 2 {
            (*input, self.input_peak) = (BytesMut::from(&input[..]), 0);
        }
        if output.is_empty() {
            output.release();
            self.output_peak = 0;
        }
    }
}
