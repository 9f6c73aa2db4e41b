//! Schedules on which the printed algorithm forks or stalls. Slot 1 serves B's lane.

use crate::rabia::ballot::{Ballot, Outcome, Statement};
use crate::rabia::{Message, Record};
use crate::testing::{A, B, C, Cluster, D, E, Letter, among, cut};
use crate::*;

fn cluster(size: usize) -> Cluster<Rabia> {
    Cluster::new(size, |quorums| Rabia::new(quorums, Coin::new([0; 16], 1)))
}

fn is_vote(letter: &Letter<Message>) -> bool {
    matches!(
        letter.message(),
        Some(Message::Statement(Record { statement: Statement::Vote { .. }, .. }))
    )
}

#[test]
fn equal_proposals_from_all_decide_in_two_hops_with_the_idle_lanes_slots() {
    let mut trio = cluster(3);
    trio.write(A, &cut(A, 1));
    (0..2).for_each(|_| _ = trio.hop(|_| true));
    assert!([A, B, C].iter().all(|&it| trio[it].decided.len() == 3));
    assert_eq!(trio.cuts_of(C), [cut(A, 1)]);
}

#[test]
fn a_dead_member_is_waited_for_by_no_timer_even_if_its_lane_was_busy() {
    let mut trio = cluster(3);
    trio.write(B, &cut(B, 1));
    trio.settle(&[A, B, C]);
    for height in 1..=3 {
        trio.write(A, &cut(A, height));
        trio.run(among(&[A, C]));
        assert_eq!(trio[A].decided.len() as u64, 3 * height);
    }
    let Report { decisions, fast_decisions, rounds, forfeited, .. } = trio[A].engine.report();
    assert_eq!((decisions, fast_decisions, rounds, forfeited), (9, 9, 9, 0));
}

#[test]
fn a_member_that_has_decided_does_not_fall_silent() {
    let mut trio = cluster(3);
    trio.write(B, &cut(B, 1));
    trio.run(|it| among(&[A, B])(it) && !(it.to == B && is_vote(it)) && it.message().is_some());
    assert_eq!((trio[A].decided.len(), trio[B].decided.len()), (1, 0));
    trio.wire.clear();
    trio.settle(&[A, B]);
    assert_eq!(trio.cuts_of(B), [cut(B, 1)]);
}

#[test]
fn the_survivors_know_the_value_that_the_coin_takes() {
    let quorums = QuorumConfig::new(0, 5);
    let mut ballots = ['x', 'x', 'y', 'x', 'y'].map(|value| {
        let mut ballot = Ballot::default();
        ballot.say(Statement::Proposal(value));
        ballot
    });
    let mut step = |index: usize, me: MemberIndex, heard: [MemberIndex; 3]| {
        for from in heard {
            let statement = ballots[from.index()].said()[index].clone();
            ballots[me.index()].hear(quorums, from, statement);
        }
        let ballot = &mut ballots[me.index()];
        ballot.say(ballot.next(quorums, |_| true).unwrap());
        ballot.outcome(quorums)
    };
    step(0, A, [A, B, D]);
    let survivors = [B, C, E];
    let mut all_step = |index, heard| survivors.map(|me| step(index, me, heard));
    all_step(0, survivors);
    all_step(1, [A, B, C]);
    (2..4).for_each(|index| _ = all_step(index, survivors));
    assert_eq!(all_step(4, survivors), [(); 3].map(|()| Some(Outcome::Taken('x'))));
}

#[test]
fn queues_that_a_dead_origin_left_unequal_do_not_forfeit_for_ever() {
    let mut trio = cluster(3);
    for (height, hearer) in [(1, A), (2, C)] {
        trio.restart(B);
        trio.give(&[B], &cut(B, height));
        trio.poll(B);
        trio.hop(|letter| (letter.from, letter.to) == (B, hearer));
        trio.wire.retain(|letter| letter.from != B);
    }
    trio.settle(&[A, C]);
    assert_eq!(trio.cuts_of(A), [cut(B, 1), cut(B, 2)]);
    assert_eq!(trio[A].engine.report().forfeited, 1);
}

#[test]
fn a_member_that_restarts_says_what_it_said_before() {
    let mut trio = cluster(3);
    trio.write(B, &cut(B, 1));
    trio.run(|it| among(&[A, B])(it) && !(it.to == A && is_vote(it)) && it.message().is_some());
    assert_eq!((trio[A].decided.len(), trio[B].decided.len()), (0, 1));
    trio.wire.clear();
    trio.restart(A);
    trio.write(C, &cut(C, 1));
    trio.settle(&[A, C]);
    assert_eq!(trio.cuts_of(C), [cut(B, 1), cut(C, 1)]);
}

#[test]
fn no_statement_leaves_before_its_sync() {
    let mut trio = cluster(3);
    trio.give(&[B], &cut(B, 1));
    trio.poll(B);
    assert!(trio.wire.iter().all(|it| matches!(it.message(), Some(Message::Offer(_)))));
    trio.sync(B);
    assert_eq!(trio.wire.len(), 2 + 3);
}

#[test]
fn two_pairs_of_four_members_decide_nothing() {
    let mut four = cluster(4);
    four.write(B, &cut(B, 1));
    four.write(C, &cut(C, 1));
    four.run(|letter| among(&[A, B])(letter) || among(&[C, D])(letter));
    assert!(four.agreed.is_empty());
    four.settle(&[A, B, C, D]);
    assert_eq!(four.cuts_of(D).len(), 2);
}

#[test]
fn a_barrier_covers_a_slot_that_one_member_knows_to_be_decided_and_drives_it() {
    let mut trio = cluster(3);
    trio.write(B, &cut(B, 1));
    trio.run(|it| among(&[A, B])(it) && !(it.to == A && is_vote(it)) && it.message().is_some());
    trio.wire.clear();
    trio.restart(A);
    let read_index = trio[A].engine.read_index().max(trio[C].engine.read_index());
    assert_eq!(trio[C].engine.resolve(read_index), Some(1));
    trio.settle(&[A, C]);
    assert_eq!(trio.cuts_of(C), [cut(B, 1)]);
}
