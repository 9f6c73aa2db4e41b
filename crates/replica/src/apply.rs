//! Runs decided cuts on the state machine.

use hedgerow_consensus::{Height, LaneId, Position};

use crate::batch::{Batch, Command};
use crate::charter::Charter;
use crate::control::Control;
use crate::history::History;
use crate::lanes::Lanes;
use crate::roster::{EpochNumber, Roster};
use crate::snapshot::Manifest;
use crate::wire::Post;
use crate::{Config, Context, LogTime, Refusal, RequestId, StateMachine};

/// Applying waits while this many checkpoints' worth is unsaved.
const UNSAVED_FACTOR: usize = 2;

/// Larger checkpoints cost less for each change. That lets a member catch up with peers whose
/// own checkpoints set the pace.
const UNSAVED_FACTOR_WHEN_BEHIND: usize = 4;

/// A restart must redo what was being saved too, and should not have to wait for a checkpoint.
const UNSAVED_FACTOR_AT_BOOT: usize = 2 * UNSAVED_FACTOR_WHEN_BEHIND + 1;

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
    agenda: Agenda,
    /// How many commands this boot has run. A checkpoint that was loaded counts as one.
    commands: u64,
    unsaved_bytes: usize,
    /// How many times a checkpoint's worth may be unsaved.
    unsaved_factor: usize,
    checkpoint_worth: usize,
}

/// The roster, and what takes effect at the end of the cut that is being applied.
#[derive(Default)]
struct Agenda {
    roster: Roster,
    next_roster: Option<Roster>,
    audits: bool,
}

impl Agenda {
    fn run(&mut self, control: &[u8]) -> Result<(), Refusal> {
        match postcard::from_bytes(control).expect("a member of this version encoded it") {
            Control::Barrier => {}
            Control::Audit => self.audits = true,
            Control::Amend(epoch, _)
                if epoch != self.roster.epoch || self.next_roster.is_some() =>
            {
                return Err(Refusal::Overtaken);
            }
            Control::Amend(_, amendment) => self.next_roster = self.roster.amended(&amendment)?,
        }
        Ok(())
    }
}

/// What [`Applier::step`] did.
pub(crate) struct Step {
    pub(crate) bytes: usize,
    /// Whether it ended a cut after which members audit their state.
    pub(crate) calls_for_audit: bool,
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
            agenda: Agenda::default(),
            commands: 0,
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

    pub(crate) fn hurry(&mut self) {
        self.unsaved_factor = self.unsaved_factor.max(UNSAVED_FACTOR_WHEN_BEHIND);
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

    pub(crate) fn roster(&self) -> &Roster {
        &self.agenda.roster
    }

    pub(crate) fn commands(&self) -> u64 {
        self.commands
    }

    /// Takes the founders as the first roster, once they have met.
    pub(crate) fn found(&mut self, charter: &Charter) {
        if charter.is_founded() && self.agenda.roster.is_blank() {
            self.agenda.roster = charter.founders().clone();
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.unsaved_bytes < self.unsaved_factor * self.checkpoint_worth
    }

    /// Applies a batch of the next decision, if that is known and held. Once the roster has
    /// changed, it must be given the next epoch's history and lanes.
    ///
    /// Small commands can make large changes, so a checkpoint may have to come amid a cut.
    pub(crate) fn step(
        &mut self,
        history: &History,
        lanes: &mut Lanes,
        mut clients_of: impl FnMut(LaneId, Height) -> Vec<RequestId>,
        post: &mut Post,
    ) -> Option<Step> {
        let decision = history.get(self.position + 1).filter(|_| self.machine.is_some())?;
        if !decision.cut.entries().iter().all(|entry| lanes.holds(entry)) {
            return None;
        }
        let bytes = lanes.apply_next(&decision.cut, |lane, height, batch| {
            let seed = seed(self.cluster, self.agenda.roster.epoch, lane, height);
            self.run(batch, seed, &clients_of(lane, height), post);
            batch.weight()
        });
        self.is_amid_cut = !lanes.has_applied(&decision.cut);
        if !self.is_amid_cut {
            self.position += 1;
            if !decision.note.is_empty() {
                self.note.clone_from(&decision.note);
            }
            if let Some(next) = self.agenda.next_roster.take() {
                (self.agenda.roster, self.note) =
                    (Roster { since: self.position, ..next }, Vec::new());
            }
        }
        self.count_unsaved();
        let calls_for_audit = !self.is_amid_cut && std::mem::take(&mut self.agenda.audits);
        Some(Step { bytes: bytes.unwrap_or(0), calls_for_audit })
    }

    fn run(&mut self, batch: &Batch, seed: [u8; 32], clients: &[RequestId], post: &mut Post) {
        self.log_time = self.log_time.max(batch.time);
        let mut context = Context::new(self.log_time, seed);
        context.wants_reply = !clients.is_empty();
        let (machine, mut clients) =
            (self.machine.as_mut().expect("it is at hand"), clients.iter());
        machine.advance(context.now());
        for command in batch.commands() {
            let reply = match command {
                Command::Machine(command) => {
                    self.commands += 1;
                    machine.apply(command, &mut context)
                }
                Command::Control(control) => Refusal::reply(self.agenda.run(control)),
            };
            if let Some(&id) = clients.next() {
                post.reply(id, Ok(reply));
            }
        }
    }

    /// What a checkpoint needs besides the machine's own state.
    pub(crate) fn manifest(&self, lanes: &Lanes) -> Manifest {
        let Self { position, is_amid_cut, log_time, .. } = *self;
        Manifest {
            position,
            applied: lanes.applied().clone(),
            is_amid_cut,
            log_time,
            note: self.note.clone(),
            roster: self.agenda.roster.clone(),
            next_roster: self.agenda.next_roster.clone(),
        }
    }

    /// Takes a checkpoint that the machine has just been restored from.
    pub(crate) fn skip_to(&mut self, manifest: &Manifest) {
        let Manifest { position, is_amid_cut, log_time, note, roster, next_roster, .. } =
            manifest.clone();
        (self.position, self.log_time, self.note) = (position, log_time, note);
        (self.is_amid_cut, self.restored_into) = (is_amid_cut, position + u64::from(is_amid_cut));
        self.agenda = Agenda { roster, next_roster, audits: false };
        self.commands += u64::from(position > 0);
        self.count_unsaved();
    }
}

/// No two batches share a seed.
fn seed(cluster: u128, epoch: EpochNumber, lane: LaneId, height: Height) -> [u8; 32] {
    let mut seed = [0; 32];
    seed[..16].copy_from_slice(&cluster.to_le_bytes());
    seed[16..24].copy_from_slice(&height.to_le_bytes());
    seed[24..28].copy_from_slice(&lane.incarnation.to_le_bytes());
    seed[28] = lane.member.0;
    seed[29..].copy_from_slice(&epoch.to_le_bytes()[..3]);
    seed
}
