//! All that begins anew when the members change, and what is kept of the epochs before.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use hedgerow_consensus::{
    Block, Coin, Decision, Engine, Incarnation, Keyring, LaneId, Notary, Position, Seat, Terms, Tip,
};

use crate::chase::Chase;
use crate::gate::Gate;
use crate::history::History;
use crate::journal::HeldMessages;
use crate::lanes::{Lanes, Vouching};
use crate::roster::{EpochNumber, Roster};
use crate::snapshot::Manifest;
use crate::{Config, PeerId};

/// From each peer.
const EARLY_BYTES_MAX: usize = 8 << 20;

/// Makes the blank engine of each epoch.
pub type EngineMaker<E> = Box<dyn FnMut(Terms) -> E + Send>;

pub(crate) struct Epoch<E: Engine> {
    pub(crate) number: EpochNumber,
    pub(crate) seat: Seat,
    pub(crate) lanes: Lanes,
    /// Under HotStuff.
    pub(crate) vouching: Option<Vouching>,
    pub(crate) gate: Gate<E>,
    /// A member without a vote only tells it of decisions.
    pub(crate) engine: E,
    pub(crate) held: HeldMessages<E::Message>,
    pub(crate) history: History,
    pub(crate) decision_chase: Chase,
}

impl<E: Engine> Epoch<E> {
    pub(crate) fn new(roster: &Roster, config: &Config, make_engine: &mut EngineMaker<E>) -> Self {
        let seat = roster.seat_of(config.me);
        let signing = config.trust.as_ref().filter(|_| !roster.is_blank()).map(|trust| {
            let keyring = Keyring::new(roster.lineup().keys(), trust.signer.realm());
            let notary =
                Notary { epoch: roster.epoch, seat, signer: trust.signer.clone(), keyring };
            (Arc::new(notary), trust.rule)
        });
        let vouching = signing.as_ref().map(|(notary, _)| Vouching::new(notary.clone()));
        let coin = Coin::new(config.hash_key, roster.epoch);
        let terms = Terms { kind: roster.engine, seat, coin, signing };
        let (mut engine, mut history) = (make_engine(terms), History::default());
        engine.skip_to(roster.since, &[]);
        history.skip_to(roster.since);
        Self {
            number: roster.epoch,
            seat,
            lanes: Lanes::new(seat, config.limits, vouching.is_some()),
            vouching,
            gate: Gate::new(seat.size()),
            engine,
            held: HeldMessages::new(),
            history,
            decision_chase: Chase::new(config.trust.is_some()),
        }
    }

    /// The lane that this member writes in the boot `incarnation`.
    pub(crate) fn own_lane(&self, incarnation: Incarnation) -> LaneId {
        match self.vouching {
            Some(_) => Tip::lane_of(self.seat.me()),
            None => LaneId { member: self.seat.me(), incarnation },
        }
    }

    /// Takes a checkpoint of this epoch.
    pub(crate) fn skip_to(&mut self, manifest: &Manifest) {
        self.engine.skip_to(manifest.position, &manifest.note);
        self.history.skip_to(manifest.position);
        self.lanes.skip_to(&manifest.applied, &manifest.tips);
    }

    /// Returns whether the decision is new.
    pub(crate) fn keep(&mut self, position: Position, decision: &Decision) -> bool {
        let is_new = self.history.insert(position, decision);
        if is_new {
            self.lanes.on_decided(&decision.cut);
            let tips = self.vouching.iter().flat_map(|_| Block::of(decision).tips);
            tips.for_each(|tip| self.lanes.on_proven(&tip, true));
        }
        is_new
    }
}

/// The decisions and batches of one epoch, for peers that lack them.
#[derive(Clone, Copy)]
pub(crate) struct Archive<'a> {
    pub(crate) history: &'a History,
    pub(crate) lanes: &'a Lanes,
    /// A member that has applied less than this may need batches that are gone from here.
    pub(crate) floor: Position,
}

struct Ended {
    number: EpochNumber,
    history: History,
    lanes: Lanes,
    floor: Position,
    end: Position,
}

/// Epochs that have ended here, and that a peer may still be in.
#[derive(Default)]
pub(crate) struct Past(VecDeque<Ended>);

impl Past {
    /// `restored_into` is the last position of which a checkpoint that was loaded held any batch.
    pub(crate) fn push<E: Engine>(
        &mut self,
        ended: Epoch<E>,
        restored_into: Position,
        end: Position,
    ) {
        let Epoch { number, history, lanes, .. } = ended;
        let floor = history.floor().max(restored_into);
        if number > 0 {
            self.0.push_back(Ended { number, history, lanes, floor, end });
        }
    }

    pub(crate) fn archive(&self, epoch: EpochNumber) -> Option<Archive<'_>> {
        let Ended { history, lanes, floor, .. } = self.0.iter().find(|it| it.number == epoch)?;
        Some(Archive { history, lanes, floor: *floor })
    }

    pub(crate) fn trim(&mut self, unneeded: Position) {
        while self.0.pop_front_if(|ended| ended.end <= unneeded).is_some() {}
    }
}

/// Messages from peers that reached the next epoch a moment sooner. To lose them would be safe,
/// but would cost each change of members a resend.
#[derive(Default)]
pub(crate) struct EarlyMail {
    messages: Vec<(PeerId, Bytes)>,
    bytes: BTreeMap<PeerId, usize>,
}

impl EarlyMail {
    pub(crate) fn keep(&mut self, from: PeerId, message: Bytes) {
        let bytes = self.bytes.entry(from).or_default();
        *bytes += message.len() + size_of::<(PeerId, Bytes)>();
        if *bytes <= EARLY_BYTES_MAX {
            self.messages.push((from, message));
        }
    }

    pub(crate) fn take(&mut self) -> Vec<(PeerId, Bytes)> {
        std::mem::take(self).messages
    }
}
