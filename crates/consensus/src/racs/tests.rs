//! Schedules on which the printed algorithm forks or stalls. A leads view 0, and B view 1.

use super::block::Level;
use super::message::{Body, Message};
use crate::testing::{A, B, C, Cluster, Letter, among, cut};
use crate::*;

type Trio = Cluster<Racs>;

/// A leads and has committed its first block. The coin picks `winner` in the first two views.
fn electing(winner: MemberIndex) -> Trio {
    let picks = |coin: &Coin| (0..2).all(|view| coin.toss(view, 0) % 3 == u64::from(winner.0));
    let coin = (0..).map(|key| Coin::new([key; 16], 1)).find(picks).unwrap();
    let mut trio = Cluster::new(3, move |quorums| Racs::new(quorums, coin, Timing::default()));
    trio.settle(&[A, B, C]);
    assert_eq!((trio.agreed.len(), trio[C].engine.leader()), (1, Some(A)));
    trio
}

fn says(letter: &Letter<Message>, is_it: fn(&Body) -> bool) -> bool {
    letter.message().is_some_and(|message| is_it(&message.body))
}

/// Two members have work, complain to each other and freeze. Their timeouts are on the wire.
fn freeze(trio: &mut Trio, pair: [MemberIndex; 2]) {
    for member in pair {
        trio.give(&[member], &cut(member, 1));
        while !trio.wire.iter().any(|it| it.from == member && says(it, is_complaint)) {
            trio.expire(member);
        }
    }
    trio.hop(|letter| among(&pair)(letter) && says(letter, is_complaint));
    assert!(pair.iter().all(|&member| trio[member].engine.is_frozen()));
}

fn is_complaint(body: &Body) -> bool {
    matches!(body, Body::Complaint { .. })
}

/// A proposes five blocks, which are lost.
fn grow_tail(trio: &mut Trio) {
    for height in 1..=5 {
        trio.write(A, &cut(A, height));
        if trio[A].engine.high().round == height {
            trio.expire(A);
        }
    }
    assert_eq!(trio[A].engine.high().round, 6);
    trio.wire.clear();
}

/// C's fallback is elected and committed with the help of `voter`, which never hears of that.
fn let_c_commit_alone(trio: &mut Trio, voter: MemberIndex) {
    trio.run(|letter| {
        let is_news = |it: &Message| it.view > 0 || matches!(it.body, Body::Complete(_));
        among(&[voter, C])(letter) && (letter.to == C || !letter.message().is_none_or(is_news))
    });
    assert_eq!((trio[C].decided.len(), trio[voter].decided.len()), (3, 1));
    trio.wire.retain(|letter| letter.from != C);
}

fn assert_a_and_b_follow_c(trio: &mut Trio) {
    trio.settle(&[A, B]);
    assert!([A, B].iter().all(|&it| trio[it].decided[&3] == trio[C].decided[&3]));
}

#[test]
fn every_member_commits_in_two_hops_and_blocks_pipeline() {
    let mut trio = electing(A);
    for height in 1..=2 {
        trio.write(A, &cut(B, height));
    }
    assert_eq!(trio.run(|_| true), 2);
    assert!([A, B, C].iter().all(|&it| trio.cuts_of(it) == [cut(B, 1), cut(B, 2)]));
}

#[test]
fn the_fallback_commits_without_a_leader_and_then_one_leads_again() {
    let mut trio = electing(C);
    freeze(&mut trio, [B, C]);
    trio.run(|it| among(&[B, C])(it) && it.message().is_some_and(|it| it.view == 0));
    assert!([B, C].iter().all(|&it| trio.cuts_of(it).contains(&cut(C, 1))));
    trio.settle(&[B, C]);
    trio.write(B, &cut(C, 2));
    assert_eq!((trio.run(among(&[B, C])), trio.cuts_of(B).last()), (2, Some(&cut(C, 2))));
}

#[test]
fn one_members_complaints_depose_nobody() {
    let mut trio = electing(A);
    trio.give(&[C], &cut(C, 1));
    for _ in 0..10 {
        trio.expire(C);
        trio.run(|_| true);
    }
    assert!([A, B, C].iter().all(|&it| trio[it].engine.report().fallbacks == 0));
}

#[test]
fn a_member_that_alone_reaches_a_quorum_takes_the_lead() {
    let mut five =
        Cluster::new(5, |quorums| Racs::new(quorums, Coin::new([0; 16], 1), Timing::default()));
    five.settle(&five.all());
    five.give(&[C], &cut(C, 1));
    for _ in 0..20 {
        for member in five.all() {
            five.wait(member);
            five.turn(member);
        }
        five.run(|letter| letter.from == C || letter.to == C);
    }
    assert_eq!((five.cuts_of(C), five[B].engine.leader()), (vec![cut(C, 1)], Some(C)));
}

#[test]
fn a_leader_that_was_only_late_is_given_longer_the_next_time() {
    let mut trio = electing(C);
    let patience = |trio: &mut Trio, height| {
        trio.write(C, &cut(C, height));
        trio.clone().wait(C).unwrap()
    };
    let before = patience(&mut trio, 1);
    freeze(&mut trio, [B, C]);
    trio.settle(&[A, B, C]);
    assert!(patience(&mut trio, 2) > before);
}

#[test]
fn a_member_that_has_timed_out_votes_no_more() {
    let mut trio = electing(B);
    trio.write(A, &cut(A, 1));
    freeze(&mut trio, [B, C]);
    trio.hop(among(&[B, C]));
    trio.hop(|it| it.to == B && says(it, |body| matches!(body, Body::Propose(_))));
    trio.hop(|it| it.to == A && says(it, |body| body.urgency() < Urgency::Prompt));
    trio.wire.retain(|it| !says(it, |body| body.urgency() < Urgency::Prompt));
    trio.settle(&[B, C]);
    assert_eq!((trio.cuts_of(A), &trio[C].decided[&2].cut), (vec![], &cut(B, 1)));
}

#[test]
fn a_long_tail_does_not_beat_the_elected_block() {
    let mut trio = electing(C);
    grow_tail(&mut trio);
    freeze(&mut trio, [B, C]);
    let_c_commit_alone(&mut trio, B);
    assert_a_and_b_follow_c(&mut trio);
}

#[test]
fn a_new_leader_waits_for_a_quorums_reports() {
    let mut trio = electing(C);
    trio.restart(A);
    trio.turn(A);
    let_c_commit_alone(&mut trio, A);
    assert_a_and_b_follow_c(&mut trio);
}

#[test]
fn a_fallback_never_brings_back_an_earlier_views_elected_block() {
    let mut trio = electing(C);
    freeze(&mut trio, [B, C]);
    trio.run(|it| it.message().is_some_and(|it| it.view == 0));
    assert_eq!(trio[B].engine.high().level, Level::Second(C));
    trio.wire.clear();
    trio.restart(B);
    trio.turn(B);
    trio.run(|it| among(&[A, B])(it) && it.message().is_some_and(|it| it.view == 1));
    assert!([A, B].iter().all(|&it| trio[it].engine.view_state.view > 1));
}

#[test]
fn a_tail_that_one_member_has_seen_does_not_stall_the_fallback() {
    let mut trio = electing(A);
    grow_tail(&mut trio);
    trio.restart(A);
    trio.turn(A);
    trio.hop(|letter| letter.to == B);
    trio.give(&[B, C], &cut(C, 1));
    trio.run(among(&[B, C]));
    assert_eq!(trio.cuts_of(B).last(), Some(&cut(C, 1)));
}

#[test]
fn a_timeout_that_reaches_one_member_stalls_nobody() {
    let mut trio = electing(A);
    trio.restart(A);
    trio.turn(A);
    trio.hop(|letter| letter.to == B);
    trio.run(among(&[B, C]));
    assert_eq!(trio[C].engine.leader(), Some(B));
}

#[test]
fn a_complete_that_reaches_one_member_stalls_nobody() {
    let mut trio = electing(C);
    trio.restart(A);
    trio.turn(A);
    trio.run(|it| it.from != C && (it.to != C || says(it, |it| matches!(it, Body::Timeout(_)))));
    assert_eq!([B, C].map(|it| trio[it].engine.view_state.view), [1, 0]);
    trio.wire.clear();
    trio.give(&[B, C], &cut(C, 1));
    trio.settle(&[B, C]);
    assert_eq!(trio.cuts_of(C), [cut(C, 1)]);
}

#[test]
fn a_vote_for_the_elected_block_outlives_a_restart() {
    let mut trio = electing(C);
    freeze(&mut trio, [B, C]);
    let_c_commit_alone(&mut trio, B);
    trio.restart(B);
    assert_a_and_b_follow_c(&mut trio);
}

#[test]
fn a_leader_that_restarts_never_reuses_a_rank() {
    let mut trio = electing(C);
    trio.give(&[A], &cut(A, 1));
    trio.poll(A);
    trio.hop(|letter| letter.to == B);
    trio.wire.clear();
    trio.restart(A);
    trio.give(&[A, C], &cut(C, 1));
    for member in [A, C] {
        trio.expire(member);
    }
    trio.run(|it| among(&[A, C])(it) && !says(it, is_complaint));
    trio.wire.retain(|it| !says(it, is_complaint));
    trio.settle(&[A, B, C]);
    assert_eq!(trio.cuts_of(B), trio.cuts_of(C));
}

#[test]
fn a_member_that_restarts_never_builds_a_second_block_of_one_level() {
    let mut trio = electing(B);
    freeze(&mut trio, [B, C]);
    (0..2).for_each(|_| _ = trio.hop(among(&[B, C])));
    trio.deliver(|letter| (letter.from, letter.to) == (C, B));
    trio.poll(B);
    assert_eq!(trio[B].engine.own_block().unwrap().level, Level::Second(B));
    trio.hop(|letter| (letter.from, letter.to) == (B, C));
    trio.restart(B);
    trio.give(&[B], &cut(B, 2));
    trio.settle(&[B, C]);
    assert!(trio[C].decided[&3].cut.covers(&cut(B, 2)));
}

#[test]
fn a_barrier_covers_a_block_that_only_its_leader_knows_to_be_committed() {
    let mut trio = electing(A);
    trio.write(A, &cut(A, 1));
    trio.hop(|it| it.to == B && says(it, |body| matches!(body, Body::Propose(_))));
    trio.hop(|letter| letter.to == A);
    trio.wire.clear();
    trio.restart(B);
    let read_index = trio[B].engine.read_index().max(trio[C].engine.read_index());
    assert_eq!((trio.cuts_of(A).len(), trio[C].engine.resolve(read_index)), (1, None));
    trio.settle(&[B, C]);
    assert!(trio[C].engine.resolve(read_index) >= Some(2));
}

#[test]
fn a_barrier_on_the_leader_covers_what_its_own_views_fallback_committed() {
    let mut trio = electing(C);
    freeze(&mut trio, [B, C]);
    let_c_commit_alone(&mut trio, B);
    let read_index = trio[A].engine.read_index().max(trio[B].engine.read_index());
    assert_eq!((trio[B].engine.view_state.view, trio[A].engine.resolve(read_index)), (0, None));
}

#[test]
fn a_barrier_on_a_block_that_died_with_its_holders_is_cleared() {
    let mut trio = electing(A);
    grow_tail(&mut trio);
    let read_index = trio[A].engine.read_index();
    assert_eq!(trio[C].engine.resolve(read_index), None);
    trio.settle(&[B, C]);
    assert!(trio[C].engine.resolve(read_index).is_some());
}
