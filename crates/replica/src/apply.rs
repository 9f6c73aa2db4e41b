//! Runs decided cuts on the state machine.

use hedgerow_consensus::{Engine, Height, LaneId, Position};

use crate::batch::Batch;
use crate::history::History;
use crate::lanes::Lanes;
use crate::snapshot::Manifest;
use crate::wire::Post;
use crate::{Config, Context, LogTime, RequestId, StateMachine};

const UNSAVED_FACTOR: usize = 2;

/// A restart must redo what was being saved too, and should not have to wait for a checkpoint.
const UNSAVED_FACTOR_AT_BOOT: usize = 2 * UNSAVED_FACTOR + 1;

pub(crate) struct Applier<M> {
    /// `None` while a worker loads a checkpoint into it.
    pub(crate) machine: Option<M>,
    cluster: u128,
    position: Position,
    /// Whether some of the next decision has been applied too.
    is_amid_cut: bool,
    restored_into: Position,
    log_time: LogTime,
    note: Vec<u8>,
    unsaved_bytes: usize,
    /// How many times a checkpoint's worth may be unsaved.
    unsaved_factor: usize,
    checkpoint_worth: usize,
}

impl<M: StateMachine> Applier<M> {
    pub(crate) fn new(machine: M, &Config { cluster, limits, .. }: &Config) -> Self {
        Self {
            machine: Some(machine),
            cluster,
            position: 0,
            is_amid_cut: false,
            restored_into: 0,
            log_time: LogTime::default(),
            note: Vec::new(),
            unsaved_bytes: 0,
            unsaved_factor: UNSAVED_FACTOR_AT_BOOT,
            checkpoint_worth: limits.unsaved_bytes,
        }
    }

    pub(crate) fn machine_at_hand(&mut self) -> &mut M {
        self.machine.as_mut().expect("no checkpoint is being installed")
    }

    /// The weight of the changes that no checkpoint has taken.
    pub(crate) fn unsaved_bytes(&self) -> usize {
        self.unsaved_bytes
    }

    pub(crate) fn on_frozen(&mut self) {
        (self.unsaved_bytes, self.unsaved_factor) = (0, UNSAVED_FACTOR);
    }

    fn count_unsaved(&mut self) {
        let tables = self.machine_at_hand().tables();
        self.unsaved_bytes = tables.iter().map(|(_, table)| table.unsaved_bytes()).sum();
    }

    pub(crate) fn position(&self) -> Position {
        self.position
    }

    pub(crate) fn log_time(&self) -> LogTime {
        self.log_time
    }

    /// The last position of which a checkpoint that was loaded held any batch.
    pub(crate) fn restored_into(&self) -> Position {
        self.restored_into
    }

    /// Applies a batch of the next decision, if that is known and held and there is room for more
    /// changes. Returns the bytes that it ran.
    ///
    /// Small commands can make large changes, so a checkpoint may have to come amid a cut.
    pub(crate) fn step(
        &mut self,
        history: &History,
        lanes: &mut Lanes,
        mut clients_of: impl FnMut(LaneId, Height) -> Vec<RequestId>,
        post: &mut Post,
    ) -> Option<usize> {
        let has_room = self.unsaved_bytes < self.unsaved_factor * self.checkpoint_worth;
        let machine = self.machine.as_mut().filter(|_| has_room)?;
        let decision = history.get(self.position + 1)?;
        if !decision.cut.entries().iter().all(|entry| lanes.holds(entry)) {
            return None;
        }
        let bytes = lanes.apply_next(&decision.cut, |lane, height, batch| {
            self.log_time = self.log_time.max(batch.time);
            let context = Context::new(self.log_time, seed(self.cluster, lane, height));
            run(machine, batch, context, &clients_of(lane, height), post);
            batch.weight()
        });
        self.is_amid_cut = !lanes.has_applied(&decision.cut);
        if !self.is_amid_cut {
            self.position += 1;
            if !decision.note.is_empty() {
                self.note.clone_from(&decision.note);
            }
        }
        self.count_unsaved();
        Some(bytes.unwrap_or(0))
    }

    /// What a checkpoint needs besides the machine's own state.
    pub(crate) fn manifest(&self, lanes: &Lanes) -> Manifest {
        let (applied, note) = (lanes.applied().clone(), self.note.clone());
        let Self { position, is_amid_cut, log_time, .. } = *self;
        Manifest { position, applied, is_amid_cut, log_time, note }
    }

    /// Brings every part up to a checkpoint that the machine has just been restored from.
    pub(crate) fn skip_to(
        &mut self,
        manifest: Manifest,
        engine: &mut impl Engine,
        history: &mut History,
        lanes: &mut Lanes,
    ) {
        let Manifest { position, applied, is_amid_cut, log_time, note } = manifest;
        engine.skip_to(position, &note);
        history.skip_to(position);
        lanes.skip_to(&applied);
        (self.position, self.log_time, self.note) = (position, log_time, note);
        (self.is_amid_cut, self.restored_into) = (is_amid_cut, position + u64::from(is_amid_cut));
        self.count_unsaved();
    }
}

fn run(
    machine: &mut impl StateMachine,
    batch: &Batch,
    mut context: Context,
    clients: &[RequestId],
    post: &mut Post,
) {
    context.wants_reply = !clients.is_empty();
    machine.advance(context.now());
    let mut clients = clients.iter();
    for command in batch.commands() {
        let reply = machine.apply(command, &mut context);
        if let Some(&id) = clients.next() {
            post.reply(id, Ok(reply));
        }
    }
}

/// No two batches share a seed.
fn seed(cluster: u128, lane: LaneId, height: Height) -> [u8; 32] {
    let mut seed = [0; 32];
    seed[..16].copy_from_slice(&cluster.to_le_bytes());
    seed[16..24].copy_from_slice(&height.to_le_bytes());
    seed[24..28].copy_from_slice(&lane.incarnation.to_le_bytes());
    seed[28] = lane.member.0;
    seed
}
