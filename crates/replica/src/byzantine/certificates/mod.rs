//! Certifying lanes with availability certificates.
//!
//! An origin syncs its batches, sends them, and signs a *claim* to their digest. Each member that has
//! synced the same signs for its *custody*, and a quorum of those is a certificate. Two claims may
//! be open at a time, so signatures grow with round trips and not with batches.

mod chain;
mod chains;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::{
    Alarm, Block, Cut, Decision, Evidence, Height, Incarnation, Instant, LaneCertificate, LaneId,
    LogPosition, MemberIndex, MemberSet, Signature, SignatureCollector, SigningContext, Tip, Topic,
};
use hedgerow_machine::LogTime;

use self::chains::{Chains, UNDELIVERED_BATCHES_MAX};
use crate::ordering::lanes::Lanes;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::seams::{Certifier, Gap, Proposable};
use crate::ordering::services::Services;
use crate::protocol::{Batch, Fetch, Heartbeat, LaneClaim, LaneMessage, LaneProofs};

const OPEN_CLAIMS_MAX: usize = 2;

/// A certificate that is not ordered after this long, about half of the leader's timer, goes to the leader.
const FORWARD_AFTER: Duration = Duration::from_millis(15);
const FORWARD_AFTER_ROUNDS: u32 = 4;

/// A claim that this member has signed for.
#[derive(Debug)]
struct Answered {
    claim: LaneClaim,
    custody: Signature,
}

/// A tip that is certified and not ordered.
#[derive(Debug)]
struct Unordered {
    tip: Tip,
    since: Instant,
    /// The leader that has been told of it.
    told: Option<MemberIndex>,
}

/// What this member knows of one origin's claims.
#[derive(Debug, Default)]
struct Origin {
    /// The claims whose batches are not synced here. They are not checked, since those may never come.
    waiting: VecDeque<LaneClaim>,
    answered: Option<Answered>,
    certificate: Option<LaneCertificate>,
    unordered: Option<Unordered>,
}

/// A claim of this member's own, and the signatures for its custody so far.
#[derive(Debug)]
struct OpenClaim {
    claim: LaneClaim,
    custody: SignatureCollector,
}

/// The certifier for which a batch counts only under a quorum's signatures on its lane's digest.
#[derive(Debug)]
pub(super) struct Certificates {
    context: Arc<SigningContext>,
    chains: Chains,
    /// The origins, by index.
    origins: Vec<Origin>,
    /// How much of its own lane this member has sent. Peers fetch what an earlier boot has left.
    sent: Option<Height>,
    open: VecDeque<OpenClaim>,
}

impl Certificates {
    pub(super) fn new(context: Arc<SigningContext>) -> Self {
        Self {
            chains: Chains::new(context.quorums),
            origins: (0..context.quorums.size()).map(|_| Origin::default()).collect(),
            sent: None,
            open: VecDeque::new(),
            context,
        }
    }

    /// Whether this member and `peer` both sign for lanes.
    fn signs_with(&self, peer: MemberIndex) -> bool {
        self.context.quorums.is_voter() && self.context.quorums.knows(peer)
    }

    /// The highest certificate of each lane, if no decision has reached it.
    fn unordered(&self, lanes: &Lanes) -> Vec<LaneCertificate> {
        let certificates = self.origins.iter().filter_map(|origin| origin.certificate.as_ref());
        certificates.filter(|it| !lanes.ordered().reaches(&it.tip.entry())).cloned().collect()
    }

    fn on_certificate(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        certificate: &LaneCertificate,
        services: &mut Services,
    ) {
        let tip = certificate.tip;
        if !self.signs_with(from) || tip.height <= lanes.certified_height(tip.entry().lane) {
            return;
        }
        if self.context.quorums.knows(tip.member) && self.context.is_held(certificate) {
            self.keep_certificate(lanes, certificate.clone());
        } else {
            services.reject_peer(from, None);
        }
    }

    fn keep_certificate(&mut self, lanes: &mut Lanes, certificate: LaneCertificate) {
        self.chains.on_proven(lanes, &certificate.tip, false);
        let origin = &mut self.origins[certificate.tip.member.index()];
        origin.certificate = Some(certificate);
    }

    fn on_claim(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        claim: LaneClaim,
        services: &mut Services,
    ) {
        let tip = claim.tip;
        if !self.signs_with(from) {
            return;
        }
        if tip.member != from {
            return services.reject_peer(from, None);
        }
        let Origin { waiting, answered, .. } = &mut self.origins[from.index()];
        let mut known = answered.iter().map(|answered| &answered.claim).chain(&*waiting);
        if let Some(rival) = known.clone().find(|it| it.tip.height == tip.height && it.tip != tip) {
            let signed =
                |it: LaneClaim| (it.tip.statement(self.context.epoch, Topic::Claim), it.signature);
            let evidence = Box::new(Evidence([rival.clone(), claim].map(signed)));
            services.reject_peer(from, self.context.convicts(from, &evidence).then_some(evidence));
        } else if let Some(answered) = answered.as_ref().filter(|it| it.claim.tip == tip) {
            let custody =
                LaneMessage::Custody { height: tip.height, signature: answered.custody.clone() };
            services.outbox.send_lane(from, custody);
        } else if known.all(|it| it.tip.height < tip.height) {
            if let Some(chained) = self.chains.open(lanes, tip.entry().lane) {
                chained.lane.on_seen(from, tip.height);
            }
            waiting.drain(..(waiting.len() + 1).saturating_sub(OPEN_CLAIMS_MAX));
            waiting.push_back(claim);
        }
    }

    /// Signs for the custody of the claims whose batches are now synced here.
    fn answer_claims(&mut self, lanes: &Lanes, services: &mut Services) {
        let SigningContext { epoch, signer, keyring, .. } = &*self.context;
        let is_synced =
            |it: &mut LaneClaim| it.tip.height <= lanes.stored_height(it.tip.entry().lane);
        for origin in &mut self.origins {
            while let Some(claim) = origin.waiting.pop_front_if(is_synced) {
                let tip @ Tip { member, height, digest } = claim.tip;
                if self.chains.digest_at(tip.entry().lane, height) != Some(digest) {
                    continue;
                }
                if !keyring.verify_one(
                    member,
                    &tip.statement(*epoch, Topic::Claim),
                    &claim.signature,
                ) {
                    services.reject_peer(member, None);
                    continue;
                }
                let custody = signer.sign(&tip.statement(*epoch, Topic::Custody));
                services
                    .outbox
                    .send_lane(member, LaneMessage::Custody { height, signature: custody.clone() });
                origin.answered = Some(Answered { claim, custody });
            }
        }
    }

    /// Sends the batches of this member's that are now synced, and a claim to them.
    fn claim(&mut self, lanes: &Lanes, own: LaneId, services: &mut Services) {
        let SigningContext { epoch, quorums, signer, .. } = &*self.context;
        let height = lanes.stored_height(own);
        if let Some((sent, lane)) = self.sent.replace(height).zip(lanes.get(own)) {
            for (first, batch) in (sent + 1..=height).zip(lane.batches_from(sent + 1)) {
                let message = LaneMessage::Batches {
                    lane: own,
                    first,
                    batches: vec![batch.clone()],
                    fetched: false,
                };
                services.outbox.send_lane(quorums.others(), message);
            }
        }
        let claimed =
            self.open.back().map_or(lanes.certified_height(own), |open| open.claim.tip.height);
        if let Some(digest) = self.chains.digest_at(own, height)
            && height > claimed
            && self.open.len() < OPEN_CLAIMS_MAX
        {
            let tip = Tip { member: quorums.me(), height, digest };
            let claim =
                LaneClaim { tip, signature: signer.sign(&tip.statement(*epoch, Topic::Claim)) };
            let statement = tip.statement(*epoch, Topic::Custody);
            let mut custody = SignatureCollector::new(statement);
            custody.add(quorums.me(), signer.sign(&statement), true);
            services.outbox.send_lane(quorums.others(), LaneMessage::Claim(claim.clone()));
            self.open.push_back(OpenClaim { claim, custody });
        }
    }

    /// Makes a certificate of the highest claim of this member's that a quorum has signed for.
    fn certify(&mut self, lanes: &mut Lanes, own: LaneId, services: &mut Services) {
        let quorums = self.context.quorums;
        let certified = lanes.certified_height(own);
        self.open.retain(|open| open.claim.tip.height > certified);
        let mut forgers = MemberSet::default();
        let best = self.open.iter_mut().rev().find_map(|open| {
            let certificate =
                open.custody.certify(&self.context.keyring, quorums.quorum(), &mut forgers)?;
            Some(LaneCertificate { tip: open.claim.tip, certificate })
        });
        forgers.iter().for_each(|forger| services.reject_peer(forger, None));
        if let Some(best) = best {
            self.open.retain(|open| open.claim.tip.height > best.tip.height);
            services.outbox.send_lane(quorums.others(), LaneMessage::Certificate(best.clone()));
            self.keep_certificate(lanes, best);
        }
    }

    /// An origin could show its certificate to all but the leader, and so have that deposed.
    fn forward(
        &mut self,
        lanes: &Lanes,
        leader: MemberIndex,
        round_time: Duration,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        let is_ordered = |tip: &Tip| lanes.ordered().reaches(&tip.entry());
        for Origin { certificate, unordered, .. } in &mut self.origins {
            unordered.take_if(|unordered| is_ordered(&unordered.tip));
            let Some(latest) = certificate.as_ref().filter(|it| !is_ordered(&it.tip)) else {
                continue;
            };
            let unordered = unordered.get_or_insert(Unordered {
                tip: latest.tip,
                since: alarm.now(),
                told: None,
            });
            let is_told = unordered.told == Some(leader) || leader == self.context.quorums.me();
            if !is_told
                && alarm.is_due(unordered.since + FORWARD_AFTER + FORWARD_AFTER_ROUNDS * round_time)
            {
                unordered.told = Some(leader);
                services.outbox.send_lane(leader, LaneMessage::Certificate(latest.clone()));
            }
        }
    }
}

impl Certifier for Certificates {
    /// An origin syncs each batch before it sends it, so its lane can outlast its boots.
    fn own_lane(&self, _: Incarnation) -> LaneId {
        Tip::lane_of(self.context.quorums.me())
    }

    fn has_window(&self, lanes: &Lanes, own: LaneId) -> bool {
        let undelivered = lanes.get(own).map_or(0, |lane| lane.held() - lane.delivered());
        lanes.has_window(own) && undelivered < UNDELIVERED_BATCHES_MAX / 2
    }

    fn on_sealed(&mut self, lanes: &mut Lanes, own: LaneId, batch: Batch, services: &mut Services) {
        self.chains.open(lanes, own).expect("a voter has a lane").append(batch, services);
    }

    fn recover(
        &mut self,
        lanes: &mut Lanes,
        lane: LaneId,
        height: Height,
        batch: Batch,
    ) -> Result<(), Gap> {
        self.chains.recover(lanes, lane, height, batch)
    }

    fn on_synced(&mut self, lanes: &mut Lanes, services: &mut Services) {
        for (_, lane) in lanes.iter_open_mut() {
            lane.on_synced(&services.journal);
        }
    }

    fn handle(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        message: LaneMessage,
        services: &mut Services,
    ) {
        match message {
            LaneMessage::Batches { lane, first, batches, fetched } if lane.member == from => {
                let room_bytes = lanes.room_bytes();
                let Some(mut chained) = self.chains.open(lanes, lane) else { return };
                chained.lane.on_seen(from, first + batches.len() as Height - 1);
                chained.lane.on_arrival(first, &batches, services.now());
                for (height, batch) in (first..).zip(batches) {
                    let has_room = chained.has_room(room_bytes) && !services.journal.is_full();
                    if height == chained.lane.held() + 1 && has_room {
                        chained.append(batch, services);
                    }
                }
                if fetched {
                    chained.lane.retry.on_answer();
                }
            }
            LaneMessage::Claim(claim) => self.on_claim(lanes, from, claim, services),
            LaneMessage::Custody { .. } if !self.signs_with(from) => {}
            LaneMessage::Custody { height, signature } => {
                if let Some(open) =
                    self.open.iter_mut().find(|open| open.claim.tip.height == height)
                {
                    open.custody.add(from, signature, false);
                }
            }
            LaneMessage::Certificate(certificate) => {
                self.on_certificate(lanes, from, &certificate, services)
            }
            LaneMessage::ChainPage(_) if services.journal.is_full() => {}
            LaneMessage::ChainPage(page) => self.chains.on_page(lanes, from, page, services),
            LaneMessage::Batches { .. }
            | LaneMessage::Stored { .. }
            | LaneMessage::Certified { .. } => {
                services.reject_peer(from, None);
            }
        }
    }

    fn on_heartbeat(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        heartbeat: &Heartbeat,
        services: &mut Services,
    ) {
        for report in &heartbeat.lanes {
            if let Some(chained) = self.chains.open(lanes, report.lane) {
                chained.lane.on_seen(from, report.held);
            }
        }
        let LaneProofs { claim, certificates } = &heartbeat.lane_proofs;
        for certificate in certificates {
            self.on_certificate(lanes, from, certificate, services);
        }
        if let Some(claim) = claim {
            self.on_claim(lanes, from, claim.clone(), services);
        }
    }

    fn proofs(&self, lanes: &Lanes) -> LaneProofs {
        LaneProofs {
            claim: self.open.back().map(|open| open.claim.clone()),
            certificates: self.unordered(lanes),
        }
    }

    fn poll(
        &mut self,
        lanes: &mut Lanes,
        own: LaneId,
        leader: Option<MemberIndex>,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        self.answer_claims(lanes, services);
        self.certify(lanes, own, services);
        self.claim(lanes, own, services);
        // Alone, a member is its own quorum.
        self.certify(lanes, own, services);
        if let Some(leader) = leader {
            self.forward(lanes, leader, health.round_time, alarm, services);
        }
    }

    fn proposable(&mut self, lanes: &mut Lanes, _: &ClusterHealth, _: Instant) -> Proposable {
        let certificates = self.unordered(lanes);
        Proposable { cut: certificates.iter().map(|it| it.tip.entry()).collect(), certificates }
    }

    fn on_decided(&mut self, lanes: &mut Lanes, decision: &Decision) {
        lanes.on_decided(&decision.cut);
        for tip in Block::of(decision).tips {
            self.chains.on_proven(lanes, &tip, true);
        }
    }

    fn may_end_page(&self, decision: &Decision) -> bool {
        !decision.proof.is_empty()
    }

    fn deliverable(&self, _: &Lanes, lane: LaneId) -> Height {
        self.chains.proven(lane)
    }

    /// An origin may stamp any time, so only the block's counts, which the voters have checked.
    fn time_of(&self, _: &Batch, decision: &Decision) -> LogTime {
        LogTime::from_micros(Block::of(decision).time)
    }

    fn fetch(
        &mut self,
        lanes: &mut Lanes,
        delivered: LogPosition,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        self.chains.fetch(lanes, delivered, health, alarm, services);
    }

    fn serve(&self, lanes: &Lanes, fetch: Fetch) -> Option<LaneMessage> {
        match fetch {
            Fetch::Batches { lane, first, .. } => {
                let batches = self.chains.page(lanes, lane, first);
                (!batches.is_empty()).then_some(LaneMessage::Batches {
                    lane,
                    first,
                    batches,
                    fetched: true,
                })
            }
            Fetch::ChainPage { lane, first, through, .. } => {
                self.chains.chain_page(lanes, lane, first, through).map(LaneMessage::ChainPage)
            }
            Fetch::Decisions { .. } => None,
        }
    }

    fn delivered_tips(&self, lanes: &Lanes) -> Vec<Tip> {
        self.chains.delivered_tips(lanes)
    }

    fn skip_to(&mut self, lanes: &mut Lanes, delivered: &Cut, tips: &[Tip]) {
        self.chains.skip_to(lanes, delivered, tips);
    }

    fn trim(&mut self, lanes: &mut Lanes, cut: &Cut) {
        self.chains.trim(lanes, cut);
    }
}
