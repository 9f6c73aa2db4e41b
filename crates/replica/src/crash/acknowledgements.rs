//! Certifying lanes by counting acknowledgements.
//!
//! "RACS and SADL: Towards Robust SMR in the Wide-Area Network" has one batch in flight per origin,
//! and assumes that members never restart. Here members acknowledge their synced prefix, which allows a
//! window. Each boot opens a new lane, so an origin may send a batch that its own disk does not have yet.

use hedgerow_consensus::{
    Alarm, Cut, CutEntry, Decision, Height, Incarnation, Instant, LaneId, LogPosition, MemberIndex,
    QuorumConfig, Tip,
};
use hedgerow_machine::LogTime;

use crate::ordering::lanes::Lanes;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::seams::{Certifier, Gap, Proposable};
use crate::ordering::services::Services;
use crate::protocol::{Batch, Fetch, Heartbeat, LaneMessage, LaneProofs, Message};

/// The certifier for which a quorum's word that it has synced a batch is enough.
pub(crate) struct Acknowledgements {
    quorums: QuorumConfig,
    /// How much of its own lane this member has told the others is certified.
    announced: Height,
}

impl Acknowledgements {
    pub(crate) fn new(quorums: QuorumConfig) -> Self {
        Self { quorums, announced: 0 }
    }
}

impl Certifier for Acknowledgements {
    fn own_lane(&self, incarnation: Incarnation) -> LaneId {
        LaneId { member: self.quorums.me(), incarnation }
    }

    fn has_window(&self, lanes: &Lanes, own: LaneId) -> bool {
        lanes.has_window(own)
    }

    fn on_sealed(&mut self, lanes: &mut Lanes, own: LaneId, batch: Batch, services: &mut Services) {
        let first = lanes.held_height(own) + 1;
        let message =
            LaneMessage::Batches { lane: own, first, batches: vec![batch.clone()], fetched: false };
        services.outbox.send_lane(self.quorums.others(), message);
        if let Some(lane) = lanes.open(own) {
            lane.append(own, batch, services);
        }
    }

    fn recover(
        &mut self,
        lanes: &mut Lanes,
        id: LaneId,
        height: Height,
        batch: Batch,
    ) -> Result<(), Gap> {
        let Some(lane) = lanes.open(id) else { return Ok(()) };
        if height == lane.held() + 1 {
            lane.recover(batch);
        }
        (height <= lane.held()).then_some(()).ok_or(Gap)
    }

    fn on_synced(&mut self, lanes: &mut Lanes, services: &mut Services) {
        let (quorums, me) = (self.quorums, self.quorums.me());
        for (id, lane) in lanes.iter_open_mut() {
            let has_risen = lane.on_synced(&services.journal);
            let height = lane.stored();
            lane.acknowledge(quorums, me, height);
            if has_risen && quorums.is_voter() && id.member != me && height > lane.certified() {
                services.outbox.send_lane(id.member, LaneMessage::Stored { lane: id, height });
            }
        }
    }

    fn handle(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        message: LaneMessage,
        services: &mut Services,
    ) {
        let room_bytes = lanes.room_bytes();
        match message {
            LaneMessage::Batches { lane: id, first, batches, fetched } => {
                let Some(lane) = lanes.open(id) else { return };
                lane.on_seen(from, first + batches.len() as Height - 1);
                lane.on_arrival(first, &batches, services.now());
                for (height, batch) in (first..).zip(batches) {
                    // A page that was asked for is slow to come again, and no more are asked for while
                    // the journal is full.
                    let has_room = lane.undelivered_bytes() < room_bytes
                        && (fetched || !services.journal.is_full());
                    if height == lane.held() + 1 && has_room {
                        lane.append(id, batch, services);
                    }
                }
                if fetched {
                    lane.retry.on_answer();
                }
            }
            LaneMessage::Stored { lane, height } => {
                if let Some(lane) = lanes.open(lane) {
                    lane.acknowledge(self.quorums, from, height);
                }
            }
            LaneMessage::Certified { lane, height } => {
                if let Some(lane) = lanes.open(lane) {
                    lane.certify(height);
                }
            }
            LaneMessage::Claim(_)
            | LaneMessage::Custody { .. }
            | LaneMessage::Certificate(_)
            | LaneMessage::ChainPage(_) => services.reject_peer(from, None),
        }
    }

    fn on_heartbeat(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        heartbeat: &Heartbeat,
        _: &mut Services,
    ) {
        for report in &heartbeat.lanes {
            if let Some(lane) = lanes.open(report.lane) {
                lane.on_seen(from, report.held);
                lane.certify(report.certified);
                lane.acknowledge(self.quorums, from, report.stored);
            }
        }
    }

    fn proofs(&self, _: &Lanes) -> LaneProofs {
        LaneProofs::default()
    }

    /// Tells the others of a certified height, unless a decision has told them already.
    fn poll(
        &mut self,
        lanes: &mut Lanes,
        own: LaneId,
        _: Option<MemberIndex>,
        _: &ClusterHealth,
        _: &mut Alarm,
        services: &mut Services,
    ) {
        let height = lanes.certified_height(own);
        if height > self.announced {
            self.announced = height;
            if !lanes.ordered().reaches(&CutEntry { lane: own, height, certified: true }) {
                services
                    .outbox
                    .send_lane(self.quorums.others(), LaneMessage::Certified { lane: own, height });
            }
        }
    }

    fn proposable(
        &mut self,
        lanes: &mut Lanes,
        health: &ClusterHealth,
        now: Instant,
    ) -> Proposable {
        Proposable { cut: lanes.eager_cut(now, health.round_time), certificates: Vec::new() }
    }

    fn on_decided(&mut self, lanes: &mut Lanes, decision: &Decision) {
        lanes.on_decided(&decision.cut);
    }

    fn may_end_page(&self, _: &Decision) -> bool {
        true
    }

    fn deliverable(&self, lanes: &Lanes, lane: LaneId) -> Height {
        lanes.held_height(lane)
    }

    fn time_of(&self, batch: &Batch, _: &Decision) -> LogTime {
        batch.time
    }

    fn fetch(
        &mut self,
        lanes: &mut Lanes,
        delivered: LogPosition,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        let room_bytes = lanes.room_bytes();
        for (id, lane) in lanes.iter_open_mut() {
            if !health.reachable.contains(id.member) {
                lane.retry.lose_patience();
            }
            let holders = lane.holders(health.reachable);
            if holders.is_empty() || lane.undelivered_bytes() >= room_bytes {
                lane.retry.rest();
            } else if let Some(holder) = lane.retry.poll(lane.held(), holders, health, alarm) {
                let fetch = Fetch::Batches { lane: id, first: lane.held() + 1, delivered };
                services.outbox.send(holder, &Message::Fetch(fetch));
            }
        }
    }

    fn serve(&self, lanes: &Lanes, fetch: Fetch) -> Option<LaneMessage> {
        let Fetch::Batches { lane, first, .. } = fetch else { return None };
        let batches = lanes.page(lane, first, Height::MAX);
        (!batches.is_empty()).then_some(LaneMessage::Batches {
            lane,
            first,
            batches,
            fetched: true,
        })
    }

    fn delivered_tips(&self, _: &Lanes) -> Vec<Tip> {
        Vec::new()
    }

    fn skip_to(&mut self, lanes: &mut Lanes, delivered: &Cut, _: &[Tip]) {
        lanes.skip_to(delivered);
    }

    fn trim(&mut self, lanes: &mut Lanes, cut: &Cut) {
        lanes.trim(cut);
    }
}
