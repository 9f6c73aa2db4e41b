//! Turning decided cuts into work for execution, and running the control commands among them.

use hedgerow_consensus::{Decision, Height, LaneId, LogPosition};
use hedgerow_machine::{Environment, LogTime, RequestError, Version};

use super::control;
use super::epoch::Archive;
use super::fork::ForkDetector;
use crate::interface::{Reply, RequestId};
use crate::ordering::lanes::NextBatch;
use crate::ordering::seams::FaultModel;
use crate::ordering::services::Outbox;
use crate::protocol::{
    Batch, BatchId, Command, ControlState, EpochNumber, HistoryPoint, LogPoint, Manifest,
    Membership, Refusal,
};
use crate::work::{CommittedBatch, Entry, Work};

/// Who waits for each command of a batch, in order. It is empty if nobody does on this member.
pub(crate) type Callers = Vec<Option<RequestId>>;

/// How far the log has been delivered, and the replicated state that is not the machine's.
pub(crate) struct Delivery {
    cluster: u128,
    position: LogPosition,
    /// Whether some of the next decision has been delivered too.
    is_amid_cut: bool,
    log_time: LogTime,
    /// The engine's latest payload in this epoch.
    payload: Vec<u8>,
    state: ControlState,
    forks: ForkDetector,
    /// What execution was last told.
    environment: Option<Environment>,
    /// The weight of the batches and decisions that this boot has delivered.
    bytes: u64,
    /// How many commands this boot has delivered. A checkpoint that was loaded counts as one.
    commands: u64,
}

/// What [`Delivery::step`] did.
pub(super) struct Step {
    /// The weight of the batch that it gave to execution, if it gave one.
    pub(super) batch_bytes: Option<usize>,
    /// Whether it ended a cut after which members compare their states.
    pub(super) calls_for_check: bool,
}

impl Delivery {
    pub(super) fn new(cluster: u128) -> Self {
        Self {
            cluster,
            position: 0,
            is_amid_cut: false,
            log_time: LogTime::default(),
            payload: Vec::new(),
            state: ControlState::default(),
            forks: ForkDetector::default(),
            environment: None,
            bytes: 0,
            commands: 0,
        }
    }

    /// The last position that has been delivered whole.
    pub(crate) fn position(&self) -> LogPosition {
        self.position
    }

    pub(crate) fn point(&self) -> LogPoint {
        LogPoint { position: self.position, is_amid_cut: self.is_amid_cut }
    }

    pub(crate) fn is_amid_cut(&self) -> bool {
        self.is_amid_cut
    }

    /// The time of the last batch.
    pub(crate) fn log_time(&self) -> LogTime {
        self.log_time
    }

    pub(crate) fn state(&self) -> &ControlState {
        &self.state
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn commands(&self) -> u64 {
        self.commands
    }

    pub(crate) fn history_point(&self) -> HistoryPoint {
        self.forks.point(self.position)
    }

    /// Whether a peer that is at `point` has delivered other decisions than this member.
    pub(crate) fn contradicts(&self, point: HistoryPoint) -> bool {
        self.forks.contradicts(self.position, point)
    }

    /// Takes the founders as the first membership, unless there is one already.
    pub(super) fn found(&mut self, founders: &Membership, outbox: &mut Outbox) {
        if self.state.membership.is_blank() {
            self.state.membership = founders.clone();
            self.share_environment(outbox);
        }
    }

    fn share_environment(&mut self, outbox: &mut Outbox) {
        let environment = self.state.environment();
        if self.environment.replace(environment) != Some(environment) {
            outbox.execute(Work::SetEnvironment(environment));
        }
    }

    /// Delivers one batch of the next decision, if that is known and held. Once the membership has
    /// changed, it must be given the next epoch's archive.
    ///
    /// Small commands can make large changes, so a checkpoint may have to come amid a cut.
    pub(super) fn step(
        &mut self,
        archive: &mut Archive,
        callers_of: impl FnOnce(LaneId, Height) -> Callers,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) -> Option<Step> {
        let decision = archive.history.get(self.position + 1)?;
        if !archive.can_deliver(&decision.cut) {
            return None;
        }
        let mut batch_bytes = None;
        if let Some(NextBatch { lane, height, batch }) = archive.lanes.deliver_next(&decision.cut) {
            self.log_time = self.log_time.max(archive.certifier.time_of(&batch, decision));
            let id = BatchId { position: self.position + 1, lane, height };
            let entries = self.admit(id, &batch, callers_of(lane, height), model, outbox);
            if let Some(loss) = self.state.losses.recent.last()
                && loss.agreed_in == id
                && !loss.is_retroactive()
            {
                outbox.execute(Work::Lose(loss.clone()));
            }
            outbox.execute(Work::Apply(CommittedBatch {
                id,
                time: self.log_time,
                seed: seed(self.cluster, self.state.membership.epoch, lane, height),
                entries,
                bytes: batch.weight(),
            }));
            if self.digests_history() && height == 1 {
                self.forks.on_new_lane(self.position + 1, decision);
            }
            batch_bytes = Some(batch.weight());
        }
        self.is_amid_cut = !archive.lanes.has_delivered(&decision.cut);
        let calls_for_check = !self.is_amid_cut && self.end_cut(decision);
        self.bytes +=
            (batch_bytes.unwrap_or(0) + decision.payload.len() + decision.proof.len()) as u64;
        self.share_environment(outbox);
        Some(Step { batch_bytes, calls_for_check })
    }

    /// The checkpoints of version 1 have no digest of the history, so members could not agree on one.
    fn digests_history(&self) -> bool {
        self.state.membership.version >= Version::V2
    }

    /// Returns whether a consistency check follows the cut.
    fn end_cut(&mut self, decision: &Decision) -> bool {
        self.position += 1;
        if self.digests_history() {
            self.forks.on_delivered(decision);
        }
        let calls_for_check = self.state.end_cut(self.position);
        if self.state.membership.since == self.position {
            self.payload.clear();
        } else if !decision.payload.is_empty() {
            self.payload.clone_from(&decision.payload);
        }
        calls_for_check
    }

    /// Runs the batch's control commands, and returns what the state machine is to run of the others.
    fn admit(
        &mut self,
        id: BatchId,
        batch: &Batch,
        callers: Callers,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) -> Vec<Entry> {
        let (position, origin) = (id.position, id.lane.member);
        let mut entries = Vec::with_capacity(callers.len());
        let mut callers = callers.into_iter();
        let mut controls = 0;
        for command in batch.unpack() {
            let caller = callers.next().flatten();
            if self.state.discredited.contains(origin) {
                outbox.reply(caller, Err(RequestError::NotExecuted));
                continue;
            }
            let outcome = match command {
                Command::Machine(command) => {
                    self.commands += 1;
                    let entry = model.admit(command, caller, position, &self.state.membership);
                    entry.map(|entry| entries.extend(entry))
                }
                Command::Control(control) => {
                    controls += 1;
                    let verdict = match controls <= model.controls_per_batch_max() {
                        true => control::run(&mut self.state, id, self.log_time, &control, model),
                        false => Ok(Err(Refusal::Overtaken)),
                    };
                    verdict.map(|verdict| {
                        let reply = verdict.map_or_else(Reply::Refused, |()| Reply::Done(position));
                        outbox.reply(caller, Ok(reply));
                    })
                }
            };
            if outcome.is_err() {
                model.on_forgery(&mut self.state, origin);
                outbox.reply(caller, Err(RequestError::NotExecuted));
            }
        }
        entries
    }

    /// What a checkpoint needs besides the machine's own state.
    pub(super) fn manifest(&self, archive: &Archive, model: &dyn FaultModel) -> Manifest {
        Manifest {
            position: self.position,
            delivered: archive.lanes.delivered().clone(),
            is_amid_cut: self.is_amid_cut,
            log_time: self.log_time,
            payload: self.payload.clone(),
            control_state: self.state.clone(),
            tips: archive.certifier.delivered_tips(&archive.lanes),
            sessions: model.sessions(),
            history: self.forks.digest().clone(),
        }
    }

    /// Goes on from a checkpoint that the machine has just been restored from.
    pub(super) fn skip_to(
        &mut self,
        manifest: &Manifest,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) {
        self.position = manifest.position;
        self.is_amid_cut = manifest.is_amid_cut;
        self.log_time = manifest.log_time;
        self.payload.clone_from(&manifest.payload);
        self.state.clone_from(&manifest.control_state);
        self.forks = ForkDetector::restored(manifest.history.clone());
        self.commands += u64::from(manifest.position > 0);
        model.restore_sessions(manifest.sessions.clone());
        // A machine that has been restored must be told again.
        self.environment = None;
        self.share_environment(outbox);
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
