//! How far delivery may run ahead of execution, and of the checkpoints.

use std::collections::VecDeque;

use hedgerow_consensus::LogPosition;
use hedgerow_machine::LogTime;

use crate::config::Limits;
use crate::work::MachineState;

/// Small batches can make large changes, which ordering learns of only once they are applied.
const BATCHES_IN_FLIGHT_MAX: usize = 4;

/// Delivery waits while this many checkpoints' worth is unsaved.
const UNSAVED_FACTOR: usize = 2;

/// Larger checkpoints cost less for each change. That lets a member catch up with peers whose
/// own checkpoints set the pace.
const UNSAVED_FACTOR_WHEN_BEHIND: usize = 4;

/// A restart must redo what was being saved too, and should not have to wait for a checkpoint.
const UNSAVED_FACTOR_AT_BOOT: usize = 2 * UNSAVED_FACTOR_WHEN_BEHIND + 1;

/// A batch that execution has been given, and has not yet applied.
struct InFlight {
    bytes: usize,
    /// The last position that is whole once it has.
    position: LogPosition,
}

/// What ordering knows of execution, all of it from reports.
pub(crate) struct ExecutionWindow {
    limits: Limits,
    in_flight: VecDeque<InFlight>,
    in_flight_bytes: usize,
    applied: LogPosition,
    machine: MachineState,
    /// How many times a checkpoint's worth may be unsaved.
    unsaved_factor: usize,
    is_installing: bool,
}

impl ExecutionWindow {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            applied: 0,
            machine: MachineState::default(),
            unsaved_factor: UNSAVED_FACTOR_AT_BOOT,
            is_installing: false,
        }
    }

    /// The last position that the state machine has run whole.
    pub(crate) fn applied(&self) -> LogPosition {
        self.applied
    }

    /// The weight of the changes that no checkpoint has taken.
    pub(crate) fn unsaved_bytes(&self) -> usize {
        self.machine.unsaved_bytes
    }

    /// When log time must next advance. `None` while that is about to change.
    pub(crate) fn next_deadline(&self) -> Option<LogTime> {
        self.machine.next_deadline.filter(|_| self.in_flight.is_empty() && !self.is_installing)
    }

    pub(crate) fn survives_loss(&self) -> bool {
        self.machine.survives_loss
    }

    /// Whether the state machine is away, having a snapshot installed.
    pub(crate) fn is_installing(&self) -> bool {
        self.is_installing
    }

    /// Whether execution may be given another batch.
    pub(crate) fn has_room(&self) -> bool {
        !self.is_installing
            && self.in_flight.len() < BATCHES_IN_FLIGHT_MAX
            && self.in_flight_bytes < self.limits.batch_bytes
            && self.machine.unsaved_bytes < self.unsaved_factor * self.limits.unsaved_bytes
    }

    /// Execution has been given a batch of that weight, or none, and `position` is now whole.
    pub(super) fn on_delivered(&mut self, batch_bytes: Option<usize>, position: LogPosition) {
        if let Some(bytes) = batch_bytes {
            self.in_flight_bytes += bytes;
            self.in_flight.push_back(InFlight { bytes, position });
        } else if let Some(last) = self.in_flight.back_mut() {
            last.position = position;
        } else {
            self.applied = position;
        }
    }

    pub(crate) fn on_applied(&mut self, machine: MachineState) {
        let batch = self.in_flight.pop_front().expect("execution applies only what it is given");
        self.in_flight_bytes -= batch.bytes;
        self.applied = batch.position;
        self.machine = machine;
    }

    pub(crate) fn on_environment_set(&mut self, machine: MachineState) {
        self.machine = machine;
    }

    pub(crate) fn on_frozen(&mut self) {
        self.machine.unsaved_bytes = 0;
        self.unsaved_factor = UNSAVED_FACTOR;
    }

    /// Allows larger checkpoints until the next one, since this member is behind its peers.
    pub(crate) fn hurry(&mut self) {
        self.unsaved_factor = self.unsaved_factor.max(UNSAVED_FACTOR_WHEN_BEHIND);
    }

    pub(crate) fn on_installing(&mut self) {
        self.is_installing = true;
    }

    /// The machine has been restored from a checkpoint at `position`.
    pub(super) fn on_restored(&mut self, position: LogPosition, machine: MachineState) {
        self.is_installing = false;
        // A machine that had met damage has refused these.
        self.in_flight.clear();
        self.in_flight_bytes = 0;
        self.applied = position;
        self.machine = machine;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window() -> ExecutionWindow {
        ExecutionWindow::new(Limits { batch_bytes: 100, unsaved_bytes: 10, ..Limits::default() })
    }

    fn unsaved(unsaved_bytes: usize) -> MachineState {
        MachineState { unsaved_bytes, ..MachineState::default() }
    }

    #[test]
    fn a_position_is_applied_only_with_its_last_batch_and_an_empty_one_with_the_batch_before() {
        let mut window = window();
        window.on_delivered(Some(60), 0);
        window.on_delivered(Some(60), 1);
        window.on_delivered(None, 2);
        assert!(!window.has_room());
        for applied in [0, 2] {
            window.on_applied(unsaved(0));
            assert_eq!((window.applied(), window.has_room()), (applied, true));
        }
        window.on_delivered(None, 3);
        assert_eq!(window.applied(), 3);
    }

    #[test]
    fn delivery_waits_for_a_checkpoint_and_later_if_the_member_is_behind() {
        let mut window = window();
        window.on_frozen();
        window.on_delivered(Some(1), 1);
        window.on_applied(unsaved(10 * UNSAVED_FACTOR));
        assert!(!window.has_room());
        window.hurry();
        assert!(window.has_room());
    }

    #[test]
    fn only_a_few_batches_are_in_flight_however_small_they_are() {
        let mut window = window();
        for position in 1..=BATCHES_IN_FLIGHT_MAX as u64 {
            assert!(window.has_room());
            window.on_delivered(Some(0), position);
        }
        assert!(!window.has_room());
    }
}
