//! The ways in which SADL as printed goes wrong once members restart or pipeline.

use std::time::Duration;

use hedgerow_consensus::{MemberSet, Position};

use super::*;
use crate::batch::Command;
use crate::wire::{self, Body};
use crate::{LogTime, origin::Origin};

const NOW: Instant = Instant(0);
const ORIGIN: LaneId = lane(1, 1);

const fn lane(member: u8, incarnation: u32) -> LaneId {
    LaneId { member: MemberId(member), incarnation }
}

fn cut(lane: LaneId, height: Height) -> Cut {
    Cut::from_iter([CutEntry { lane, height, certified: true }])
}

fn weather() -> Weather {
    Weather {
        reachable: Seat::new(0, 3).others(),
        absent: MemberSet::default(),
        has_quorum: true,
        patience: Duration::MAX,
        round_time: Duration::from_millis(1),
        round_trip: Duration::from_millis(1),
        slowest_round_time: Duration::from_millis(1),
        clock: LogTime::default(),
    }
}

fn messages(post: &mut Post) -> Vec<Message> {
    let decode = |crate::post::Letter { bytes, .. }| {
        let envelope = wire::decode::<hedgerow_consensus::AnyEngine>(&bytes, 0, Seat::new(0, 3));
        let Body::Replica(message) = envelope.unwrap().body else { unreachable!() };
        message
    };
    post.messages.drain(..).map(decode).collect()
}

/// Member 0 of three.
struct Member {
    lanes: Lanes,
    journal: Journal,
    post: Post,
}

impl Member {
    fn new() -> Self {
        let lanes = Lanes::new(Seat::new(0, 3), Limits::default(), false);
        Self { lanes, journal: Journal::new(1, 0, usize::MAX), post: Post::default() }
    }

    fn receive(&mut self, lane: LaneId, heights: impl IntoIterator<Item = Height>) {
        for height in heights {
            let batch = Batch::new(LogTime::default(), [Command::Machine("command".into())].iter());
            self.lanes.on_seen(lane.member, lane, height);
            self.lanes.accept(lane, height, batch, NOW, &mut self.journal);
        }
    }

    fn sync(&mut self) -> Vec<Message> {
        self.journal.flush(&mut Alarm::new(Instant(u64::MAX))).unwrap();
        self.journal.on_synced(NOW);
        self.lanes.on_synced(&self.journal, &mut self.post);
        messages(&mut self.post)
    }

    fn apply(&mut self, cut: &Cut) -> Vec<(LaneId, Height)> {
        let mut ran = Vec::new();
        self.lanes.on_decided(cut);
        while self.lanes.apply_next(cut, |lane, height, _| ran.push((lane, height))).is_some() {}
        ran
    }
}

#[test]
fn a_lone_last_batch_is_announced_once_certified() {
    let (mut member, own) = (Member::new(), lane(0, 1));
    let mut origin =
        Origin::new(Seat::new(0, 3), (own, &member.lanes), crate::Version::LATEST, 1024);
    let Member { lanes, journal, post } = &mut member;
    origin.seal(&weather(), lanes, journal, &mut Alarm::new(NOW), post);
    member.lanes.on_stored(MemberId(2), own, 1);
    assert_eq!(member.lanes.certified_height(own), 0, "its own copy counts only once synced");
    member.sync();
    origin.announce(&member.lanes, &mut member.post);
    assert!(matches!(messages(&mut member.post)[..], [Message::Certified { height: 1, .. }]));
}

#[test]
fn an_old_announcement_or_batch_never_lowers_a_height() {
    let mut member = Member::new();
    member.receive(ORIGIN, 1..=3);
    member.lanes.on_certified(ORIGIN, 3);
    member.lanes.on_certified(ORIGIN, 2);
    member.receive(ORIGIN, [2]);
    assert_eq!(member.lanes.pending(NOW, &weather()), cut(ORIGIN, 3));
    assert_eq!(member.apply(&cut(ORIGIN, 3)).len(), 3);
}

#[test]
fn a_restarted_origin_writes_a_new_lane_that_closes_the_old() {
    let (mut member, reborn) = (Member::new(), lane(1, 2));
    member.receive(ORIGIN, 1..=2);
    member.receive(reborn, [1]);
    assert_eq!(member.apply(&cut(ORIGIN, 1)), [(ORIGIN, 1)]);
    assert_eq!(member.apply(&cut(reborn, 1)), [(reborn, 1)]);
    let never_received = cut(ORIGIN, 9);
    assert!(member.lanes.holds(&never_received.entries()[0]));
    assert_eq!(member.apply(&never_received), []);
    assert_eq!(member.lanes.live_records().count(), 0);
}

#[test]
fn cuts_of_five_three_and_five_run_each_batch_once() {
    let mut member = Member::new();
    member.receive(ORIGIN, 1..=5);
    let ran = [5, 3, 5].map(|height| member.apply(&cut(ORIGIN, height)).len());
    assert_eq!(ran, [5, 0, 0]);
}

#[test]
fn only_a_synced_unbroken_prefix_is_acknowledged_and_the_gap_is_fetched() {
    let mut member = Member::new();
    member.receive(ORIGIN, [1, 3]);
    assert_eq!(member.lanes.reports()[0].stored, 0);
    assert!(matches!(member.sync()[..], [Message::Stored { height: 1, .. }]));
    for now in [NOW, NOW + weather().round_time] {
        member.lanes.fetch(Position::MIN, &weather(), &mut Alarm::new(now), &mut member.post);
    }
    assert!(matches!(
        messages(&mut member.post)[..],
        [Message::Fetch(Fetch::Batches { first: 2, .. })]
    ));
}

#[test]
fn a_late_lane_is_proposed_only_as_far_as_it_is_certified() {
    let mut member = Member::new();
    let proposed = |member: &mut Member, millis| {
        let pending = member.lanes.pending(NOW + Duration::from_millis(millis), &weather());
        pending.entries().first().map(|entry| (entry.height, entry.certified))
    };
    member.receive(ORIGIN, [1]);
    assert_eq!(proposed(&mut member, 0), Some((1, false)));
    assert_eq!(proposed(&mut member, 100), None);
    member.lanes.on_certified(ORIGIN, 1);
    member.receive(ORIGIN, [2]);
    assert_eq!(proposed(&mut member, 101), Some((2, false)), "once may be a hiccup");
    assert_eq!(proposed(&mut member, 200), Some((1, true)));
    member.lanes.on_certified(ORIGIN, 2);
    member.receive(ORIGIN, [3]);
    assert_eq!(proposed(&mut member, 201), Some((2, true)), "twice takes a pause");
    assert_eq!(proposed(&mut member, 210), Some((3, false)), "the lane is tried again");
}
