//! Weighing what peers say, where they may lie.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Engine, Evidence, Instant, MemberId, Position, Signer};

use super::Replica;
use crate::charter::Bar;
use crate::control::Control;
use crate::journal::Record;
use crate::lanes::Vouch;
use crate::roster::Roster;
use crate::snapshot::Donors;
use crate::trust::{Charge, Desk, Exhibitor};
use crate::wire::Testimony;
use crate::{Exhibit, Fault, Handover, Lineage, PeerId, RequestId, StateMachine, Trust};

/// How long a signature on the next lineup may take before it is submitted again.
const ENDORSEMENT_PAUSE: Duration = Duration::from_secs(1);

/// What only a member of a HotStuff cluster has.
pub(super) struct Guard {
    pub(super) signer: Signer,
    /// It may be ahead of the roster.
    pub(super) lineage: Lineage,
    pub(super) desk: Desk,
    pub(super) exhibitor: Exhibitor,
    pub(super) donors: Donors,
    /// Who waits for an attested checkpoint, and the position that it must have reached.
    pub(super) savers: Vec<(RequestId, Position)>,
    /// The position that is applied, and since when.
    pub(super) resting: (Position, Instant),
    endorsed: (u32, Instant),
    heartbeats: usize,
}

impl Guard {
    pub(super) fn new(trust: &Trust) -> Self {
        let (desk, exhibitor, donors, savers, resting, endorsed, heartbeats) = Default::default();
        let (signer, lineup) = (trust.signer.clone(), trust.lineup.clone());
        let lineage = Lineage::new(lineup, signer.realm());
        Self { signer, lineage, desk, exhibitor, donors, savers, resting, endorsed, heartbeats }
    }
}

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// Counts a message that no honest member sends.
    pub(super) fn reject(&mut self, culprit: PeerId, evidence: Option<Box<Evidence>>) {
        self.conduct.dropped += 1;
        if self.guard.is_some() && culprit != self.config.me {
            self.conduct.mute(culprit, self.time.now);
        }
        let exhibit = evidence.map(|evidence| Exhibit { culprit, evidence: *evidence });
        if let Some(exhibit) = exhibit.filter(|exhibit| self.conduct.keep(exhibit)) {
            tracing::error!(member = culprit.0, "a member has signed two conflicting messages");
            self.log(Record::Exhibit(exhibit.into()));
        }
    }

    /// Stops, if enough peers have said that this member must.
    pub(super) fn hear_charge(&mut self, charge: Charge, by: PeerId) {
        let is_upheld = |it: &Guard| self.conduct.is_upheld(charge, by, it.lineage.latest());
        match charge {
            _ if !self.guard.as_ref().is_none_or(is_upheld) => {}
            Charge::Lost => self.bar(Bar::Lost),
            Charge::Forked(position) => self.bar(Bar::Forked(position)),
            Charge::Removed => self.stop(Fault::Removed),
        }
    }

    /// Whether `peer` may have another answer now.
    pub(super) fn may_serve(&mut self, peer: PeerId) -> bool {
        self.guard.is_none() || self.conduct.may_serve(peer, self.time.now)
    }

    pub(super) fn testimony_for(&mut self, peer: MemberId) -> Option<Testimony> {
        let (guard, agenda) = (self.guard.as_mut()?, self.applier.agenda());
        let known = match self.peers.is_reachable(peer, self.time.now) {
            true => self.peers.lineup_epoch(peer),
            // It may know none of today's members, and so cannot say what it lacks.
            false => {
                guard.heartbeats += 1;
                let pages = agenda.handovers.len().div_ceil(Handover::PER_PAGE).max(1);
                let turn = guard.heartbeats / (self.peers.others().len() + 1);
                (turn % pages * Handover::PER_PAGE) as u32
            }
        };
        let vouching = self.epoch.vouching.as_ref();
        Some(Testimony {
            lineup_epoch: guard.lineage.latest().epoch,
            handovers: agenda.handovers_after(known),
            claim: vouching.and_then(|it| it.latest_claim()),
            certificates: vouching.map(|it| it.unordered(&self.epoch.lanes)).unwrap_or_default(),
        })
    }

    /// The lineup that they lead to may have the only members left that can help.
    pub(super) fn follow_handovers(&mut self, sender: PeerId, handovers: &[Handover]) {
        let Some(Guard { lineage, .. }) = &mut self.guard else { return };
        let (followed, lineup) = (lineage.follow(handovers), lineage.latest());
        if followed != Ok(false) {
            let roster = Roster::from(lineup);
            self.hear_of(&roster);
        }
        if followed.is_err() {
            self.reject(sender, None);
        }
    }

    pub(super) fn on_testimony(&mut self, from: MemberId, testimony: &Testimony) {
        let certificates = testimony.certificates.iter().cloned().map(Vouch::Certified);
        for vouch in certificates.chain(testimony.claim.clone().map(Vouch::Claim)) {
            self.on_vouch(from, vouch);
        }
    }

    pub(super) fn on_vouch(&mut self, from: MemberId, vouch: Vouch) {
        if let Some(vouching) = &mut self.epoch.vouching {
            vouching.handle(from, vouch, &mut self.epoch.lanes, &mut self.post);
        }
        self.reject_lane_liars();
    }

    pub(super) fn vouch(&mut self, round_time: Duration, alarm: &mut Alarm) {
        if let Some(vouching) = &mut self.epoch.vouching {
            vouching.poll(&mut self.epoch.lanes, &mut self.post);
            if let Some(leader) = self.epoch.engine.leader() {
                vouching.forward((leader, round_time), &self.epoch.lanes, alarm, &mut self.post);
            }
        }
        self.reject_lane_liars();
    }

    fn reject_lane_liars(&mut self) {
        while let Some((liar, evidence)) =
            self.epoch.vouching.as_mut().and_then(|it| it.liars.pop())
        {
            self.reject(self.peers.id(liar), evidence);
        }
    }

    /// Signs the next lineup, once it is agreed on.
    pub(super) fn endorse(&mut self) {
        let (epoch, now) = (self.epoch.number, self.time.now);
        if let Some(guard) = self.guard.as_mut().filter(|it| (epoch, now) >= it.endorsed)
            && let Some(next) = self.applier.agenda().awaits(self.epoch.seat.me())
        {
            guard.endorsed = (epoch, now + ENDORSEMENT_PAUSE);
            let signature = guard.signer.sign(&next.lineup().statement());
            self.submit(RequestId::OWN, &Control::Endorse(epoch, signature));
        }
    }

    /// The handovers that lead on from `epoch`, or the first of them.
    pub fn handovers_after(&self, epoch: u32) -> Vec<Handover> {
        self.applier.agenda().handovers_after(epoch)
    }
}
