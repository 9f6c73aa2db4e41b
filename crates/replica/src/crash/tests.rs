//! The ways in which SADL as printed goes wrong once members restart or pipeline.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Cut, CutEntry, Height, LaneId, QuorumConfig};
use hedgerow_machine::LogTime;

use super::*;
use crate::ordering::lanes::Lanes;
use crate::ordering::seams::Certifier;
use crate::protocol::tests::{contact, requested};
use crate::protocol::{Batch, Command, Fetch, LaneMessage, Message};

const NOW: Instant = Instant(0);
const ORIGIN: LaneId = lane(1, 1);

const fn lane(member: u8, incarnation: u32) -> LaneId {
    LaneId { member: MemberIndex(member), incarnation }
}

fn cut(lane: LaneId, height: Height) -> Cut {
    Cut::from_iter([CutEntry { lane, height, certified: true }])
}

fn health() -> ClusterHealth {
    ClusterHealth::calm(QuorumConfig::new(0, 3).others(), Duration::from_millis(1))
}

fn batch() -> Batch {
    Batch::new(LogTime::default(), [Command::Machine("command".into())].iter())
}

/// The first of three members.
struct Member {
    lanes: Lanes,
    certifier: Acknowledgements,
    services: Services,
}

impl Member {
    fn new() -> Self {
        Self {
            lanes: Lanes::new(Default::default(), Rotation::Sticky),
            certifier: Acknowledgements::new(QuorumConfig::new(0, 3)),
            services: Services::for_test(),
        }
    }

    fn hear(&mut self, from: MemberIndex, message: LaneMessage) {
        self.certifier.handle(&mut self.lanes, from, message, &mut self.services);
    }

    fn receive(&mut self, lane: LaneId, heights: impl IntoIterator<Item = Height>) {
        for first in heights {
            self.hear(
                lane.member,
                LaneMessage::Batches { lane, first, batches: vec![batch()], fetched: false },
            );
        }
    }

    fn hear_certified(&mut self, height: Height) {
        self.hear(ORIGIN.member, LaneMessage::Certified { lane: ORIGIN, height });
    }

    fn sent(&mut self) -> Vec<Message> {
        self.services.outbox.messages_for_test()
    }

    fn sync(&mut self) -> Vec<Message> {
        self.services.sync_for_test();
        self.certifier.on_synced(&mut self.lanes, &mut self.services);
        self.sent()
    }

    fn proposed_after(&mut self, millis: u64) -> Cut {
        self.certifier
            .proposable(&mut self.lanes, &health(), NOW + Duration::from_millis(millis))
            .cut
    }

    fn deliver(&mut self, cut: &Cut) -> Vec<(LaneId, Height)> {
        self.lanes.on_decided(cut);
        std::iter::from_fn(|| self.lanes.deliver_next(cut)).map(|it| (it.lane, it.height)).collect()
    }
}

#[test]
fn a_lone_last_batch_is_announced_once_certified() {
    let (mut member, own) = (Member::new(), lane(0, 1));
    member.certifier.on_sealed(&mut member.lanes, own, batch(), &mut member.services);
    member.hear(MemberIndex(2), LaneMessage::Stored { lane: own, height: 1 });
    assert_eq!(member.lanes.certified_height(own), 0, "its own copy counts only once synced");
    member.sync();
    member.certifier.poll(
        &mut member.lanes,
        own,
        None,
        &health(),
        &mut Alarm::new(NOW),
        &mut member.services,
    );
    assert!(matches!(
        member.sent()[..],
        [Message::Lane(LaneMessage::Certified { height: 1, .. }), _]
    ));
}

#[test]
fn an_old_announcement_or_batch_never_lowers_a_height() {
    let mut member = Member::new();
    member.receive(ORIGIN, 1..=3);
    member.hear_certified(3);
    member.hear_certified(2);
    member.receive(ORIGIN, [2]);
    assert_eq!(member.proposed_after(0), cut(ORIGIN, 3));
    assert_eq!(member.deliver(&cut(ORIGIN, 3)).len(), 3);
}

#[test]
fn a_restarted_origin_writes_a_new_lane_that_closes_the_old() {
    let (mut member, reborn) = (Member::new(), lane(1, 2));
    member.receive(ORIGIN, 1..=2);
    member.receive(reborn, [1]);
    assert_eq!(member.deliver(&cut(ORIGIN, 1)), [(ORIGIN, 1)]);
    assert_eq!(member.deliver(&cut(reborn, 1)), [(reborn, 1)]);
    let never_received = cut(ORIGIN, 9);
    assert!(member.lanes.holds(&never_received.entries()[0]));
    assert_eq!(member.deliver(&never_received), []);
    assert_eq!(member.lanes.live_records().count(), 0);
}

#[test]
fn cuts_of_five_three_and_five_run_each_batch_once() {
    let mut member = Member::new();
    member.receive(ORIGIN, 1..=5);
    let ran = [5, 3, 5].map(|height| member.deliver(&cut(ORIGIN, height)).len());
    assert_eq!(ran, [5, 0, 0]);
}

#[test]
fn only_a_synced_unbroken_prefix_is_acknowledged_and_the_gap_is_fetched() {
    let mut member = Member::new();
    member.receive(ORIGIN, [1, 3]);
    assert_eq!(member.lanes.reports()[0].stored, 0);
    assert!(matches!(member.sync()[..], [Message::Lane(LaneMessage::Stored { height: 1, .. })]));
    for now in [NOW, NOW + health().round_time] {
        member.certifier.fetch(
            &mut member.lanes,
            0,
            &health(),
            &mut Alarm::new(now),
            &mut member.services,
        );
    }
    assert!(matches!(member.sent()[..], [Message::Fetch(Fetch::Batches { first: 2, .. })]));
}

#[test]
fn a_late_lane_is_proposed_only_as_far_as_it_is_certified() {
    let mut member = Member::new();
    let proposed = |member: &mut Member, millis| {
        member.proposed_after(millis).entries().first().map(|entry| (entry.height, entry.certified))
    };
    member.receive(ORIGIN, [1]);
    assert_eq!(proposed(&mut member, 0), Some((1, false)));
    assert_eq!(proposed(&mut member, 100), None);
    member.hear_certified(1);
    member.receive(ORIGIN, [2]);
    assert_eq!(proposed(&mut member, 101), Some((2, false)), "once may be a hiccup");
    assert_eq!(proposed(&mut member, 200), Some((1, true)));
    member.hear_certified(2);
    member.receive(ORIGIN, [3]);
    assert_eq!(proposed(&mut member, 201), Some((2, true)), "twice takes a pause");
    assert_eq!(proposed(&mut member, 210), Some((3, false)), "the lane is tried again");
}

#[test]
fn no_change_leads_to_an_engine_that_signs() {
    let current = Membership::of_founders(&[contact(0)], EngineKind::QuePaxa, 0);
    let verdict = |engine| {
        let change = requested(Change::Engine(engine));
        let next = current.after(&change).unwrap().unwrap();
        CrashFaults { me: MemberId(0) }.check_change(&change, &current, &next)
    };
    assert_eq!(
        [EngineKind::Rabia, EngineKind::HotStuff].map(verdict),
        [Ok(()), Err(Refusal::OtherFaultModel)]
    );
}
