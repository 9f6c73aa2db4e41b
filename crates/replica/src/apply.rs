//! Runs decided cuts on the state machine.

use hedgerow_consensus::{Block, Height, LaneId, MemberId, Position, Verifier};

use crate::agenda::{Agenda, Authority};
use crate::batch::{Batch, Command};
use crate::charter::Charter;
use crate::fork::{ForkDetector, HistoryPoint};
use crate::history::History;
use crate::lanes::Lanes;
use crate::post::Post;
use crate::roster::{EpochNumber, Roster};
use crate::snapshot::Manifest;
use crate::trust::{Parcel, Teller};
use crate::{
    Config, Context, Forged, LogTime, Refusal, RequestError, RequestId, StateMachine, Version,
};

/// Applying waits while this many checkpoints' worth is unsaved.
const UNSAVED_FACTOR: usize = 2;

/// Larger checkpoints cost less for each change. That lets a member catch up with peers whose
/// own checkpoints set the pace.
const UNSAVED_FACTOR_WHEN_BEHIND: usize = 4;

/// A restart must redo what was being saved too, and should not have to wait for a checkpoint.
const UNSAVED_FACTOR_AT_BOOT: usize = 2 * UNSAVED_FACTOR_WHEN_BEHIND + 1;

/// Each costs far more than its bytes. No honest member has so many at once.
const CONTROLS_PER_BATCH_MAX: usize = 16;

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
    forks: ForkDetector,
    /// Under HotStuff, what checks each command's signature.
    checks: Option<(Authority, Teller)>,
    /// The weight of the batches and decisions that this boot has applied.
    bytes: u64,
    /// How many commands this boot has run. A checkpoint that was loaded counts as one.
    commands: u64,
    unsaved_bytes: usize,
    /// How many times a checkpoint's worth may be unsaved.
    unsaved_factor: usize,
    checkpoint_worth: usize,
}

/// What [`Applier::step`] did.
pub(crate) struct Step {
    pub(crate) bytes: usize,
    /// Whether it ended a cut after which members audit their state.
    pub(crate) calls_for_audit: bool,
}

impl<M: StateMachine> Applier<M> {
    pub(crate) fn new(machine: M, &Config { cluster, limits, ref trust, .. }: &Config) -> Self {
        let checks = trust.as_ref().map(|trust| {
            let realm = trust.signer.realm().plain();
            let administrator = Verifier::new(&trust.administrator, realm);
            (Authority { realm, administrator }, Teller::new(realm))
        });
        Self {
            checks,
            bytes: 0,
            machine: Some(machine),
            cluster,
            position: 0,
            is_amid_cut: false,
            restored_into: 0,
            log_time: LogTime::default(),
            note: Vec::new(),
            agenda: Agenda::default(),
            forks: ForkDetector::default(),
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

    pub(crate) fn agenda(&self) -> &Agenda {
        &self.agenda
    }

    pub(crate) fn history_point(&self) -> HistoryPoint {
        self.forks.point(self.position)
    }

    /// Whether a peer that is at `point` has applied other decisions than this member.
    pub(crate) fn contradicts(&self, point: HistoryPoint) -> bool {
        self.forks.contradicts(self.position, point)
    }

    pub(crate) fn authority(&self) -> Option<&Authority> {
        self.checks.as_ref().map(|(authority, _)| authority)
    }

    pub(crate) fn teller(&self) -> Option<&Teller> {
        self.checks.as_ref().map(|(_, teller)| teller)
    }

    /// Whether one of the clients has signed the parcel, and it may yet run.
    pub(crate) fn is_due(&mut self, parcel: &Parcel<'_>) -> bool {
        self.checks.as_mut().is_some_and(|(_, teller)| {
            !teller.sessions.is_past(&parcel.label)
                && matches!(teller.check(parcel, &self.agenda.roster.clients), Ok(Some(_)))
        })
    }

    pub(crate) fn is_between_cuts(&self) -> bool {
        !self.is_amid_cut && self.machine.is_some()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn commands(&self) -> u64 {
        self.commands
    }

    /// Takes the founders as the first roster, once they have met.
    pub(crate) fn found(&mut self, charter: &Charter) {
        if charter.is_founded() && self.agenda.roster.is_blank() {
            self.agenda.roster = charter.founders().clone();
            self.share_environment();
        }
    }

    fn share_environment(&mut self) {
        let environment = self.agenda.environment();
        self.machine.iter_mut().for_each(|machine| machine.set_environment(environment));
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
        let version = self.agenda.roster.version;
        if version > Version::LATEST || !decision.cut.entries().iter().all(|it| lanes.holds(it)) {
            return None;
        }
        // The checkpoints of version 1 have no digest, so members could not agree on one.
        let is_digested = version >= Version::V2;
        // Where members may lie, only a time that the voters have checked counts.
        let agreed = self.checks.as_ref().map(|_| LogTime::from_micros(Block::of(decision).time));
        let bytes = lanes.apply_next(&decision.cut, |lane, height, batch| {
            self.log_time = self.log_time.max(agreed.unwrap_or(batch.time));
            let seed = seed(self.cluster, self.agenda.roster.epoch, lane, height);
            self.run((lane.member, batch), seed, &clients_of(lane, height), post);
            if is_digested && height == 1 {
                self.forks.on_new_lane(self.position + 1, decision);
            }
            batch.weight()
        });
        self.is_amid_cut = !lanes.has_applied(&decision.cut);
        let mut calls_for_audit = false;
        if !self.is_amid_cut {
            self.position += 1;
            if is_digested {
                self.forks.on_applied(decision);
            }
            calls_for_audit = self.agenda.end_cut(self.position);
            if self.agenda.roster.since == self.position {
                self.note.clear();
            } else if !decision.note.is_empty() {
                self.note.clone_from(&decision.note);
            }
        }
        self.bytes += (bytes.unwrap_or(0) + decision.note.len() + decision.proof.len()) as u64;
        self.share_environment();
        self.count_unsaved();
        Some(Step { bytes: bytes.unwrap_or(0), calls_for_audit })
    }

    fn run(
        &mut self,
        (origin, batch): (MemberId, &Batch),
        seed: [u8; 32],
        clients: &[RequestId],
        post: &mut Post,
    ) {
        let mut context = Context::new(self.log_time, seed).within(self.agenda.environment());
        context.wants_reply = !clients.is_empty() || self.checks.is_some();
        self.machine_at_hand().advance(context.now());
        let (mut clients, mut controls) = (clients.iter(), 0);
        for command in batch.commands() {
            controls += usize::from(matches!(command, Command::Control(_)));
            let reply = match command {
                _ if self.agenda.discredited.contains(origin) => break,
                Command::Machine(command) => self.run_on_machine(command, &mut context, post),
                Command::Control(_)
                    if self.checks.is_some() && controls > CONTROLS_PER_BATCH_MAX =>
                {
                    Ok(Refusal::reply(Err(Refusal::Overtaken)))
                }
                Command::Control(control) => {
                    let authority = self.checks.as_ref().map(|(authority, _)| authority);
                    self.agenda.run(origin, control, authority).map(Refusal::reply)
                }
            };
            let Ok(reply) = reply else {
                assert!(self.checks.is_some(), "a member of this version encoded the command");
                self.agenda.discredited.insert(origin);
                break;
            };
            clients.next().into_iter().zip([reply]).for_each(|(&id, it)| post.reply(id, Ok(it)));
        }
        clients.for_each(|&id| post.reply(id, Err(RequestError::NotExecuted)));
    }

    fn run_on_machine(
        &mut self,
        command: &[u8],
        context: &mut Context,
        post: &mut Post,
    ) -> Result<Vec<u8>, Forged> {
        let machine = self.machine.as_mut().expect("it is at hand");
        self.commands += 1;
        let Some((_, teller)) = &mut self.checks else {
            return Ok(machine.apply(command, context));
        };
        let (parcel, clients) = ((command, self.position + 1), &self.agenda.roster.clients);
        if let Some(outcome) = teller.run(parcel, clients, machine, context)? {
            post.reply_bytes += outcome.replies.len();
            post.outcomes.push(outcome);
        }
        Ok(Vec::new())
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
            agenda: self.agenda.clone(),
            tips: lanes.applied_tips(),
            sessions: self.teller().map(|teller| teller.sessions.clone()).unwrap_or_default(),
            history: self.forks.digest().clone(),
        }
    }

    /// Takes a checkpoint that the machine has just been restored from.
    pub(crate) fn skip_to(&mut self, manifest: &Manifest) {
        let Manifest { position, is_amid_cut, log_time, note, agenda, sessions, .. } =
            manifest.clone();
        (self.position, self.log_time, self.note, self.agenda) = (position, log_time, note, agenda);
        (self.is_amid_cut, self.restored_into) = (is_amid_cut, position + u64::from(is_amid_cut));
        if let Some((_, teller)) = &mut self.checks {
            teller.sessions = sessions;
        }
        self.forks = ForkDetector::restored(manifest.history.clone());
        self.commands += u64::from(position > 0);
        self.share_environment();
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
