//! Runs decided cuts on the state machine.

use hedgerow_consensus::{Engine, Height, LaneId, Position};

use crate::batch::Batch;
use crate::history::History;
use crate::lanes::Lanes;
use crate::snapshot::Manifest;
use crate::wire::Post;
use crate::{Config, Context, LogTime, RequestId, StateMachine};

pub(crate) struct Applier<M> {
    /// `None` while a worker loads a checkpoint into it.
    pub(crate) machine: Option<M>,
    cluster: u128,
    position: Position,
    log_time: LogTime,
    note: Vec<u8>,
    changed_bytes: usize,
    changed_bytes_max: usize,
}

impl<M: StateMachine> Applier<M> {
    pub(crate) fn new(machine: M, &Config { cluster, limits, .. }: &Config) -> Self {
        let (position, log_time, note, changed_bytes) = Default::default();
        let (machine, changed_bytes_max) = (Some(machine), 2 * limits.changed_bytes);
        Self { machine, cluster, position, log_time, note, changed_bytes, changed_bytes_max }
    }

    pub(crate) fn machine_at_hand(&mut self) -> &mut M {
        self.machine.as_mut().expect("no checkpoint is being installed")
    }

    /// The memory of the changes that no checkpoint has taken.
    pub(crate) fn changed_bytes(&self) -> usize {
        self.changed_bytes
    }

    pub(crate) fn count_changes(&mut self) {
        let tables = self.machine_at_hand().tables();
        self.changed_bytes = tables.iter().map(|(_, table)| table.changed_bytes()).sum();
    }

    pub(crate) fn position(&self) -> Position {
        self.position
    }

    pub(crate) fn log_time(&self) -> LogTime {
        self.log_time
    }

    /// Applies the next decision if it is known and held and there is room for its changes, and
    /// returns the bytes that it ran.
    pub(crate) fn step(
        &mut self,
        history: &History,
        lanes: &mut Lanes,
        mut clients_of: impl FnMut(LaneId, Height) -> Vec<RequestId>,
        post: &mut Post,
    ) -> Option<usize> {
        let machine =
            self.machine.as_mut().filter(|_| self.changed_bytes < self.changed_bytes_max)?;
        let decision = history.get(self.position + 1)?;
        if !decision.cut.entries().iter().all(|entry| lanes.holds(entry)) {
            return None;
        }
        let mut bytes = 0;
        lanes.apply(&decision.cut, |lane, height, batch| {
            self.log_time = self.log_time.max(batch.time);
            let context = Context::new(self.log_time, seed(self.cluster, lane, height));
            run(machine, batch, context, &clients_of(lane, height), post);
            bytes += batch.weight();
        });
        self.position += 1;
        if !decision.note.is_empty() {
            self.note.clone_from(&decision.note);
        }
        self.count_changes();
        Some(bytes)
    }

    /// What a checkpoint needs besides the machine's own state.
    pub(crate) fn manifest(&self, lanes: &Lanes) -> Manifest {
        let (applied, note) = (lanes.applied().clone(), self.note.clone());
        Manifest { position: self.position, applied, log_time: self.log_time, note }
    }

    /// Brings every part up to a checkpoint that the machine has just been restored from.
    pub(crate) fn skip_to(
        &mut self,
        manifest: Manifest,
        engine: &mut impl Engine,
        history: &mut History,
        lanes: &mut Lanes,
    ) {
        let Manifest { position, applied, log_time, note } = manifest;
        engine.skip_to(position, &note);
        history.skip_to(position);
        lanes.skip_to(&applied);
        (self.position, self.log_time, self.note) = (position, log_time, note);
        self.count_changes();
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
