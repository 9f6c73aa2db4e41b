//! Signed certificates for lanes.
//!
//! An origin syncs its batches, sends them, and signs a *claim* to their digest. Each member that has
//! synced the same signs for its *custody*, and a quorum of those is a certificate. Two claims may
//! be open at a time, so signatures grow with round trips and not with batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::{
    Alarm, Evidence, Height, Instant, LaneCertificate, MemberId, MemberSet, Notary, Signature,
    Tally, Tip, Topic,
};
use serde::{Deserialize, Serialize};

use super::Lanes;
use crate::post::Post;
use crate::wire::Message;

const OPEN_CLAIMS_MAX: usize = 2;

/// About half of the leader's timer.
const FORWARD_AFTER: Duration = Duration::from_millis(15);
const FORWARD_AFTER_ROUNDS: u32 = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) tip: Tip,
    pub(crate) signature: Signature,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Vouch {
    Claim(Claim),
    /// To the origin.
    Custody(Height, Signature),
    Certified(LaneCertificate),
}

/// A member that has lied, and the proof if there is any.
pub(crate) type Lied = (MemberId, Option<Box<Evidence>>);

/// What this member knows of one origin's claims.
#[derive(Debug, Default)]
struct Origin {
    /// Not checked, since their batches may never come.
    waiting: VecDeque<Claim>,
    /// The last that it has signed for.
    answered: Option<(Claim, Signature)>,
    certificate: Option<LaneCertificate>,
    /// A tip that was certified and not ordered, since when, and the leader that has been told so.
    ageing: Option<(Tip, Instant, Option<MemberId>)>,
}

#[derive(Debug)]
pub(crate) struct Vouching {
    notary: Arc<Notary>,
    origins: Vec<Origin>,
    /// How much of its own lane this member has sent. Peers fetch what an earlier boot has left.
    sent: Option<Height>,
    open: VecDeque<(Claim, Tally)>,
    pub(crate) liars: Vec<Lied>,
}

impl Vouching {
    pub(crate) fn new(notary: Arc<Notary>) -> Self {
        let origins = (0..notary.seat.size()).map(|_| Origin::default()).collect();
        Self { notary, origins, sent: None, open: VecDeque::new(), liars: Vec::new() }
    }

    /// Heartbeats repeat it.
    pub(crate) fn latest_claim(&self) -> Option<Claim> {
        self.open.back().map(|(claim, _)| claim.clone())
    }

    /// The highest certificate of each lane, if no decision has reached it.
    pub(crate) fn unordered(&self, lanes: &Lanes) -> Vec<LaneCertificate> {
        let certificates = self.origins.iter().filter_map(|origin| origin.certificate.as_ref());
        certificates.filter(|it| !lanes.ordered().reaches(&it.tip.entry())).cloned().collect()
    }

    pub(crate) fn handle(
        &mut self,
        from: MemberId,
        vouch: Vouch,
        lanes: &mut Lanes,
        post: &mut Post,
    ) {
        let seat = self.notary.seat;
        match vouch {
            _ if !(seat.is_voter() && seat.knows(from)) => {}
            Vouch::Claim(claim) if claim.tip.member != from => self.liars.push((from, None)),
            Vouch::Claim(claim) => self.on_claim(claim, lanes, post),
            Vouch::Custody(height, signature) => {
                let open = self.open.iter_mut().find(|(claim, _)| claim.tip.height == height);
                open.into_iter().for_each(|(_, tally)| tally.add(from, signature.clone(), false));
            }
            Vouch::Certified(it)
                if it.tip.height <= lanes.certified_height(it.tip.entry().lane) => {}
            Vouch::Certified(it) if seat.knows(it.tip.member) && self.notary.is_held(&it) => {
                self.on_certified(it, lanes)
            }
            Vouch::Certified(_) => self.liars.push((from, None)),
        }
    }

    fn on_certified(&mut self, certificate: LaneCertificate, lanes: &mut Lanes) {
        lanes.on_proven(&certificate.tip, false);
        let origin = &mut self.origins[certificate.tip.member.index()];
        origin.certificate = Some(certificate);
    }

    fn on_claim(&mut self, claim: Claim, lanes: &mut Lanes, post: &mut Post) {
        let Claim { tip: Tip { member, height, .. }, .. } = claim;
        let Origin { waiting, answered, .. } = &mut self.origins[member.index()];
        let mut known = answered.iter().map(|(claim, _)| claim).chain(&*waiting);
        if let Some(rival) = known.clone().find(|it| it.tip.height == height && it.tip != claim.tip)
        {
            let signed =
                |it: Claim| (it.tip.statement(self.notary.epoch, Topic::Claim), it.signature);
            let evidence = Box::new(Evidence([rival.clone(), claim].map(signed)));
            self.liars.push((member, self.notary.convicts(member, &evidence).then_some(evidence)));
        } else if let Some((_, custody)) = answered.as_ref().filter(|(it, _)| it.tip == claim.tip) {
            post.send(member, Message::Vouch(Vouch::Custody(height, custody.clone())));
        } else if known.all(|it| it.tip.height < height) {
            lanes.on_seen(member, claim.tip.entry().lane, height);
            waiting.drain(..(waiting.len() + 1).saturating_sub(OPEN_CLAIMS_MAX));
            waiting.push_back(claim);
        }
    }

    pub(crate) fn poll(&mut self, lanes: &mut Lanes, post: &mut Post) {
        self.answer_claims(lanes, post);
        self.certify(lanes, post);
        self.claim(lanes, post);
        // Alone, a member is its own quorum.
        self.certify(lanes, post);
    }

    /// An origin could show its certificate to all but the leader, and so have that deposed.
    pub(crate) fn forward(
        &mut self,
        (leader, round_time): (MemberId, Duration),
        lanes: &Lanes,
        alarm: &mut Alarm,
        post: &mut Post,
    ) {
        let is_ordered = |tip: &Tip| lanes.ordered().reaches(&tip.entry());
        for Origin { certificate, ageing, .. } in &mut self.origins {
            ageing.take_if(|(tip, ..)| is_ordered(tip));
            let Some(latest) = certificate.as_ref().filter(|it| !is_ordered(&it.tip)) else {
                continue;
            };
            let (_, since, told) = ageing.get_or_insert((latest.tip, alarm.now(), None));
            let is_told = *told == Some(leader) || leader == self.notary.seat.me();
            if !is_told && alarm.is_due(*since + FORWARD_AFTER + FORWARD_AFTER_ROUNDS * round_time)
            {
                *told = Some(leader);
                post.send(leader, Message::Vouch(Vouch::Certified(latest.clone())));
            }
        }
    }

    fn answer_claims(&mut self, lanes: &Lanes, post: &mut Post) {
        let Notary { epoch, signer, keyring, .. } = &*self.notary;
        let is_synced = |it: &mut Claim| it.tip.height <= lanes.stored_height(it.tip.entry().lane);
        for origin in &mut self.origins {
            while let Some(claim) = origin.waiting.pop_front_if(is_synced) {
                let tip @ Tip { member, height, digest } = claim.tip;
                if lanes.digest_at(tip.entry().lane, height) != Some(digest) {
                    continue;
                }
                if !keyring.verify_one(
                    member,
                    &tip.statement(*epoch, Topic::Claim),
                    &claim.signature,
                ) {
                    self.liars.push((member, None));
                    continue;
                }
                let custody = signer.sign(&tip.statement(*epoch, Topic::Custody));
                post.send(member, Message::Vouch(Vouch::Custody(height, custody.clone())));
                origin.answered = Some((claim, custody));
            }
        }
    }

    fn claim(&mut self, lanes: &Lanes, post: &mut Post) {
        let Notary { epoch, seat, signer, .. } = &*self.notary;
        let lane = Tip::lane_of(seat.me());
        let (height, sent) = (lanes.stored_height(lane), self.sent.unwrap_or(Height::MAX));
        for (first, batch) in (sent.saturating_add(1)..=height).zip(lanes.batches_after(lane, sent))
        {
            let batches = vec![batch.clone()];
            post.send(seat.others(), Message::Batches { lane, first, batches, fetched: false });
        }
        self.sent = Some(height);

        let claimed =
            self.open.back().map_or(lanes.certified_height(lane), |(it, _)| it.tip.height);
        if let Some(digest) = lanes.digest_at(lane, height)
            && height > claimed
            && self.open.len() < OPEN_CLAIMS_MAX
        {
            let tip = Tip { member: seat.me(), height, digest };
            let claim = Claim { tip, signature: signer.sign(&tip.statement(*epoch, Topic::Claim)) };
            let custody = tip.statement(*epoch, Topic::Custody);
            let mut tally = Tally::new(custody);
            tally.add(seat.me(), signer.sign(&custody), true);
            post.send(seat.others(), Message::Vouch(Vouch::Claim(claim.clone())));
            self.open.push_back((claim, tally));
        }
    }

    fn certify(&mut self, lanes: &mut Lanes, post: &mut Post) {
        let (seat, mut forgers) = (self.notary.seat, MemberSet::default());
        let certified = lanes.certified_height(Tip::lane_of(seat.me()));
        self.open.retain(|(claim, _)| claim.tip.height > certified);
        let best = self.open.iter_mut().rev().find_map(|(claim, tally)| {
            let certificate = tally.certify(&self.notary.keyring, seat.quorum(), &mut forgers)?;
            Some(LaneCertificate { tip: claim.tip, certificate })
        });
        self.liars.extend(forgers.iter().map(|forger| (forger, None)));
        if let Some(best) = best {
            self.open.retain(|(claim, _)| claim.tip.height > best.tip.height);
            post.send(seat.others(), Message::Vouch(Vouch::Certified(best.clone())));
            self.on_certified(best, lanes);
        }
    }
}
