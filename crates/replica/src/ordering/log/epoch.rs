//! All that begins anew when the members change, and what is kept of the epochs before.

use std::collections::VecDeque;

use hedgerow_consensus::{
    AnyMessage, AnyRecord, Coin, Cut, Decision, Engine, EngineConfig, LogPosition, QuorumConfig,
};

use super::held::HeldMessages;
use super::history::History;
use super::parked::ParkedMessages;
use crate::config::Config;
use crate::ordering::lanes::Lanes;
use crate::ordering::retry::FetchRetry;
use crate::ordering::seams::{Certifier, EpochParts, FaultModel};
use crate::protocol::{EpochNumber, Manifest, Membership};

/// Any of the engines, or a wrapper around one.
pub(crate) type BoxedEngine = Box<dyn Engine<Message = AnyMessage, Record = AnyRecord> + Send>;

/// Makes the blank engine of each epoch.
pub type EngineMaker = Box<dyn FnMut(EngineConfig) -> BoxedEngine + Send>;

/// The decisions and batches of one epoch, which is all that a peer can ask for.
pub(crate) struct Archive {
    pub(crate) history: History,
    pub(crate) lanes: Lanes,
    pub(crate) certifier: Box<dyn Certifier>,
    /// The last position of which a checkpoint that was loaded held any batch.
    restored_into: LogPosition,
}

impl Archive {
    /// A member that has delivered less than this may need batches that are gone from here.
    pub(crate) fn floor(&self) -> LogPosition {
        self.history.floor().max(self.restored_into)
    }

    /// Whether this member has the very batches that `cut` names.
    pub(super) fn can_deliver(&self, cut: &Cut) -> bool {
        cut.entries().iter().all(|entry| {
            self.lanes.delivered().reaches(entry)
                || self.certifier.deliverable(&self.lanes, entry.lane) >= entry.height
        })
    }

    /// Returns whether the decision is new.
    pub(super) fn keep(&mut self, position: LogPosition, decision: &Decision) -> bool {
        let is_new = self.history.insert(position, decision);
        if is_new {
            self.certifier.on_decided(&mut self.lanes, decision);
        }
        is_new
    }

    /// Forgets the decisions up to `position`, and their batches.
    pub(super) fn trim(&mut self, position: LogPosition) {
        for decision in self.history.trim(position) {
            self.certifier.trim(&mut self.lanes, &decision.cut);
        }
    }
}

/// The epoch that a member is in.
pub(crate) struct Epoch {
    pub(crate) number: EpochNumber,
    pub(crate) quorums: QuorumConfig,
    pub(crate) archive: Archive,
    /// A member without a vote only tells its engine of decisions.
    pub(crate) engine: BoxedEngine,
    pub(super) parked: ParkedMessages,
    pub(super) held: HeldMessages,
    pub(crate) decision_retry: FetchRetry,
}

impl Epoch {
    pub(super) fn new(
        membership: &Membership,
        config: &Config,
        make_engine: &mut EngineMaker,
        model: &dyn FaultModel,
    ) -> Self {
        let quorums = membership.quorums_for(config.me);
        let EpochParts { certifier, signing, rotation } = model.begin_epoch(membership);
        let coin = Coin::new(config.hash_key, membership.epoch);
        let mut engine =
            make_engine(EngineConfig { kind: membership.engine, quorums, coin, signing });
        engine.skip_to(membership.since, &[]);
        let mut history = History::default();
        history.skip_to(membership.since);
        let lanes = Lanes::new(config.limits, rotation);
        Self {
            number: membership.epoch,
            quorums,
            archive: Archive { history, lanes, certifier, restored_into: 0 },
            engine,
            parked: ParkedMessages::new(quorums.size()),
            held: HeldMessages::default(),
            decision_retry: FetchRetry::new(rotation),
        }
    }

    /// Goes on from a checkpoint of this epoch.
    pub(super) fn skip_to(&mut self, manifest: &Manifest) {
        self.engine.skip_to(manifest.position, &manifest.payload);
        let Archive { history, lanes, certifier, restored_into } = &mut self.archive;
        history.skip_to(manifest.position);
        certifier.skip_to(lanes, &manifest.delivered, &manifest.tips);
        *restored_into = manifest.position + u64::from(manifest.is_amid_cut);
    }
}

/// An epoch that has ended here.
struct Ended {
    number: EpochNumber,
    archive: Archive,
    last_position: LogPosition,
}

/// Epochs that have ended here, and that a peer may still be in.
#[derive(Default)]
pub(super) struct PastEpochs(VecDeque<Ended>);

impl PastEpochs {
    pub(super) fn push(&mut self, ended: Epoch, last_position: LogPosition) {
        if ended.number > 0 {
            self.0.push_back(Ended { number: ended.number, archive: ended.archive, last_position });
        }
    }

    pub(super) fn archive(&self, epoch: EpochNumber) -> Option<&Archive> {
        self.0.iter().find(|ended| ended.number == epoch).map(|ended| &ended.archive)
    }

    pub(super) fn oldest(&self) -> Option<&Archive> {
        self.0.front().map(|ended| &ended.archive)
    }

    pub(super) fn trim(&mut self, unneeded: LogPosition) {
        while self.0.pop_front_if(|ended| ended.last_position <= unneeded).is_some() {}
    }
}
