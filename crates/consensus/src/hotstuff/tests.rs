//! The traps in the thesis's algorithms, and Byzantine members. A lies wherever a test forges its messages.

use super::block::*;
use super::message::*;
use super::safety::Justification;
use super::*;
use crate::testing::*;
use crate::{MemberSet, Topic};

const RULES: [CommitRule; 2] = [CommitRule::TwoChain, CommitRule::ThreeChain];
const ALL: [MemberIndex; 4] = [A, B, C, D];
const HONEST: [MemberIndex; 3] = [B, C, D];

type Quartet = Cluster<HotStuff>;

fn quartet(rule: CommitRule) -> Quartet {
    Cluster::new(4, move |quorums| HotStuff::new(signing_context(quorums.me()), rule))
}

fn view(term: Term, step: u64) -> ViewNumber {
    ViewNumber { term, step }
}

/// It moves on the lane of `origin`.
fn block(view: ViewNumber, parent: BlockId, origin: MemberIndex) -> Block {
    let tips = vec![certify(&cut(origin, parent.position + 1).entries()[0]).tip];
    Block { view, parent, time: CLOCK + parent.position, tips }
}

fn certified(block: BlockId) -> QuorumCertificate {
    QuorumCertificate { block, votes: signed_by(&[A, B, C], &block.statement(1, Topic::Vote)) }
}

fn ended(term: Term, reported: ViewNumber) -> TimeoutCertificate {
    let group = signed_by(&[A, B, C], &timeout_statement(1, term, reported));
    TimeoutCertificate { term, groups: vec![(reported, group)] }
}

fn leader_of(block: &Block) -> MemberIndex {
    ALL[block.view.term as usize % 4]
}

fn proposal(block: &Block, parent: BlockId, reported: ViewNumber) -> Proposal {
    let timeouts = (block.view.step == 0).then(|| ended(block.view.term - 1, reported));
    Proposal {
        block: block.clone(),
        justification: Justification { parent: certified(parent), timeouts },
        custody: block.tips.iter().map(|tip| certify(&tip.entry()).certificate).collect(),
        signature: SIGNERS[leader_of(block).index()]
            .sign(&block.id().statement(1, Topic::Proposal)),
    }
}

/// Returns whether the member votes.
fn offer(quartet: &mut Quartet, to: MemberIndex, proposal: Proposal) -> bool {
    let (from, id) = (leader_of(&proposal.block), proposal.block.id());
    quartet.wire.clear();
    quartet.forge(from, to, Message(Body::Proposal(proposal.into())));
    bodies(quartet).any(|body| matches!(body, Body::Vote(voted, _) if *voted == id))
}

fn propose(quartet: &mut Quartet, to: MemberIndex, block: &Block) -> bool {
    offer(quartet, to, proposal(block, block.parent, block.parent.view))
}

fn bodies(quartet: &Quartet) -> impl Iterator<Item = &Body> {
    quartet.wire.iter().filter_map(|letter| Some(&letter.message()?.0))
}

/// Blocks in these views, each on the one before.
fn chain(views: &[ViewNumber]) -> Vec<Block> {
    let mut parent = BlockId::default();
    let next = |&view| Some(block(view, parent, A)).inspect(|it| parent = it.id());
    views.iter().filter_map(next).collect()
}

fn announce(quartet: &mut Quartet, to: MemberIndex, block: &Block) {
    let sync_info = SyncInfo { high: certified(block.id()), entry: None };
    quartet.forge(A, to, Message(Body::SyncInfo(sync_info.into())));
}

fn vote(by: MemberIndex, block: BlockId) -> Message {
    Message(Body::Vote(block, SIGNERS[by.index()].sign(&block.statement(1, Topic::Vote))))
}

#[test]
fn a_write_takes_two_or_three_rounds_and_then_all_fall_silent() {
    for (rule, hops) in RULES.into_iter().zip([5, 7]) {
        let mut quartet = quartet(rule);
        quartet.give(&ALL, &cut(B, 1));
        quartet.turn(A);
        assert_eq!(quartet.run(|_| true), hops);
        assert!(ALL.iter().all(|&it| quartet.cuts_of(it) == [cut(B, 1)]));
        assert!(ALL.iter().all(|&it| (quartet.turn(it), quartet.wait(it)).1.is_none()));
    }
}

#[test]
fn an_old_proposal_or_decision_does_not_rewind_what_is_committed() {
    let (mut quartet, blocks) = (quartet(RULES[0]), chain(&[1, 2, 3, 4, 5].map(|it| view(0, it))));
    blocks[..4].iter().for_each(|block| _ = propose(&mut quartet, D, block));
    propose(&mut quartet, D, &blocks[2]);
    quartet[D].engine.learn(1, &blocks[0].decision(None));
    quartet[D].engine.skip_to(1, &blocks[0].decision(None).payload);
    assert!(propose(&mut quartet, D, &blocks[4]));
    assert_eq!((quartet[D].decided.len(), quartet[D].engine.report().decisions), (3, 3));
}

#[test]
fn any_three_of_four_commit_and_pass_over_a_dead_leader_without_a_timer() {
    for (rule, dead) in RULES.into_iter().flat_map(|rule| ALL.map(|dead| (rule, dead))) {
        let (mut quartet, living) =
            (quartet(rule), Vec::from_iter(ALL.into_iter().filter(|&it| it != dead)));
        quartet.absent = dead.into();
        for height in 1..=3 {
            quartet.give(&living, &cut(B, height));
            living.iter().for_each(|&it| quartet.turn(it));
            quartet.run(among(&living));
        }
        assert!(living.iter().all(|&it| quartet.cuts_of(it).len() == 3), "{rule} without {dead:?}");
    }
}

/// A rival branch could be certified in the views between.
#[test]
fn certified_blocks_whose_views_are_not_consecutive_commit_nothing() {
    for (rule, views) in RULES.into_iter().zip([
        [view(0, 1), view(1, 0), view(2, 0), view(4, 0)],
        [view(0, 1), view(0, 2), view(2, 0), view(2, 1)],
    ]) {
        let (mut quartet, blocks) = (quartet(rule), chain(&views));
        assert!(blocks.iter().all(|block| propose(&mut quartet, D, block)));
        announce(&mut quartet, D, &blocks[3]);
        assert!(quartet.agreed.is_empty(), "{rule}");
    }
}

#[test]
fn a_leader_cannot_use_up_views_or_positions_that_the_next_needs() {
    for rule in RULES {
        let (mut quartet, first) = (quartet(rule), block(view(0, 1), BlockId::default(), A));
        let far = block(view(0, u64::MAX), BlockId::default(), A);
        assert!(!propose(&mut quartet, B, &far) && !propose(&mut quartet, C, &far));
        assert!(HONEST.iter().all(|&it| propose(&mut quartet, it, &first)));
        quartet.give(&HONEST, &cut(B, 1));
        quartet.settle(&HONEST);
        assert_eq!(quartet[D].decided[&1].cut, cut(B, 1));
    }
}

#[test]
fn a_certificate_from_another_branch_justifies_nothing() {
    for rule in RULES {
        let (mut quartet, blocks) = (quartet(rule), chain(&[1, 2, 3].map(|it| view(0, it))));
        assert!(blocks[..2].iter().all(|block| propose(&mut quartet, D, block)));
        let rival = block(view(0, 3), BlockId::default(), B);
        assert!(!offer(&mut quartet, D, proposal(&rival, blocks[1].id(), view(0, 2))));
    }
}

#[test]
fn a_new_leader_cannot_go_below_the_lock_or_what_the_timeouts_report() {
    for rule in RULES {
        let (mut quartet, blocks) = (quartet(rule), chain(&[1, 2, 3].map(|it| view(0, it))));
        assert!(blocks[..rule.depth() + 1].iter().all(|block| propose(&mut quartet, D, block)));
        let reported = if rule == CommitRule::TwoChain { view(0, 1) } else { view(0, 0) };
        let (genesis, first) = (BlockId::default(), blocks[0].id());
        assert!(!offer(
            &mut quartet,
            D,
            proposal(&block(view(1, 0), genesis, B), genesis, reported)
        ));
        assert!(offer(&mut quartet, D, proposal(&block(view(2, 0), first, B), first, reported)));
    }
}

#[test]
fn a_member_that_has_timed_out_votes_no_more_in_that_term_even_after_a_restart() {
    let mut quartet = quartet(RULES[0]);
    quartet.give(&[D], &cut(D, 1));
    quartet.expire(D);
    quartet.restart(D);
    assert!(!propose(&mut quartet, D, &block(view(0, 1), BlockId::default(), A)));
}

#[test]
fn a_vote_for_another_block_spoils_no_certificate_and_a_second_is_evidence() {
    let mut quartet = quartet(RULES[0]);
    quartet.write(A, &cut(A, 1));
    let proposed = bodies(&quartet).find_map(|body| match body {
        Body::Proposal(it) => Some(it.block.id()),
        _ => None,
    });
    let (proposed, other) = (proposed.unwrap(), block(view(0, 1), BlockId::default(), B).id());
    quartet.forge(B, A, vote(B, other));
    quartet.run(among(&[A, C, D]));
    assert!(quartet.cuts_of(C) == [cut(A, 1)] && quartet.rejected.is_empty());

    let mut quartet = self::quartet(RULES[0]);
    quartet.write(A, &cut(A, 1));
    [other, proposed].into_iter().for_each(|block| quartet.forge(B, A, vote(B, block)));
    assert!(matches!(&quartet.rejected[..], [(B, Some(it))] if signing_context(C).convicts(B, it)));
}

#[test]
fn a_member_that_restarts_between_two_proposals_for_one_view_votes_once() {
    for restarts in [false, true] {
        let mut quartet = quartet(RULES[0]);
        let [one, other] = [A, B].map(|origin| block(view(0, 1), BlockId::default(), origin));
        assert!(propose(&mut quartet, D, &one));
        if restarts {
            quartet.checkpoint(D, true);
            quartet.restart(D);
        }
        assert!(!propose(&mut quartet, D, &other));
        assert_eq!(matches!(&quartet.rejected[..], [(A, Some(_))]), !restarts);
    }
}

#[test]
fn a_leader_that_restarts_proposes_no_more_in_its_term() {
    let mut quartet = quartet(RULES[0]);
    quartet.write(A, &cut(A, 1));
    quartet.restart(A);
    quartet.write(A, &cut(B, 1));
    quartet.run(|_| true);
    quartet.settle(&ALL);
    assert!(quartet.rejected.is_empty() && quartet[C].engine.leader() == Some(B));
}

#[test]
fn a_block_that_one_member_has_committed_survives_the_power_failing_everywhere() {
    for rule in RULES {
        let mut quartet = quartet(rule);
        quartet.write(A, &cut(A, 1));
        while quartet.agreed.is_empty() {
            assert!(quartet.hop(among(&[A, B, C])));
        }
        quartet.wire.clear();
        HONEST.into_iter().for_each(|it| quartet.restart(it));
        quartet.give(&HONEST, &cut(D, 1));
        quartet.settle(&HONEST);
        assert_eq!(quartet.cuts_of(D), [cut(A, 1), cut(D, 1)]);
    }
}

#[test]
fn batches_whose_block_was_orphaned_are_proposed_again() {
    for rule in RULES {
        let mut quartet = quartet(rule);
        quartet.give(&ALL, &cut(C, 1));
        quartet.turn(A);
        quartet.hop(|_| true);
        quartet.settle(&HONEST);
        assert_eq!(quartet.cuts_of(D), [cut(C, 1)]);
    }
}

#[test]
fn a_member_that_was_not_shown_the_last_certificate_commits_when_the_others_are_idle() {
    for rule in RULES {
        let (mut quartet, blocks) = (quartet(rule), chain(&[1, 2, 3].map(|it| view(0, it))));
        quartet.give(&[D], &cut(A, 1));
        for member in [B, C] {
            blocks[..=rule.depth()]
                .iter()
                .for_each(|block| _ = propose(&mut quartet, member, block));
            announce(&mut quartet, member, &blocks[rule.depth()]);
        }
        // What heartbeats would make it ask for.
        let mut decisions = [quartet[B].decided[&1].clone()];
        assert!(quartet[D].engine.vet(1, &mut decisions));
        quartet.share_all();
        quartet.settle(&HONEST);
        assert_eq!(quartet.cuts_of(D), [cut(A, 1)]);
    }
}

#[test]
fn a_leader_that_commits_but_leaves_out_a_lane_is_deposed() {
    let mut quartet = quartet(RULES[0]);
    quartet.give(&HONEST, &cut(D, 1));
    for height in 1..4 {
        quartet.give(&ALL, &cut(A, height));
        ALL.into_iter().for_each(|it| quartet.turn(it));
        quartet.run(|_| true);
    }
    assert_eq!(quartet.cuts_of(B).len(), 3);
    [B, C].into_iter().for_each(|it| quartet.expire(it));
    quartet.run(|_| true);
    assert!(quartet.cuts_of(B).contains(&cut(D, 1)));
}

#[test]
fn one_member_can_neither_depose_a_leader_nor_report_a_view_that_was_never_certified() {
    let mut quartet = quartet(RULES[0]);
    quartet.give(&[D], &cut(D, 1));
    quartet.expire(D);
    quartet.run(|_| true);
    let sync_info =
        SyncInfo { high: QuorumCertificate::default(), entry: Some(ended(0, view(0, 9))) };
    quartet.forge(D, B, Message(Body::SyncInfo(sync_info.into())));
    assert!(ALL.iter().all(|&it| quartet[it].engine.leader() == Some(A)));
}

#[test]
fn a_block_gets_no_vote_with_a_false_time_or_anything_forged() {
    let true_block = block(view(0, 1), BlockId::default(), A);
    let votes = |time, forge: fn(&mut Proposal)| {
        let mut proposal =
            proposal(&Block { time, ..true_block.clone() }, true_block.parent, view(0, 0));
        forge(&mut proposal);
        offer(&mut quartet(RULES[0]), D, proposal)
    };
    assert!(votes(CLOCK + 200_000, |_| {}) && votes(CLOCK - 1_000_000, |_| {}));
    assert!(!votes(CLOCK + 300_000, |_| {}) && !votes(CLOCK - 2_000_000, |_| {}));
    assert!(!votes(CLOCK, |it| it.signature = Signature::default()));
    assert!(!votes(CLOCK, |it| it.custody.clear()));
    assert!(!votes(CLOCK, |it| {
        it.custody[0] = signed_by(&[A, B], &it.block.tips[0].statement(1, Topic::Custody));
    }));

    let (mut quartet, blocks) = (quartet(RULES[0]), chain(&[view(0, 1), view(0, 2)]));
    assert!(propose(&mut quartet, D, &blocks[0]));
    let mut uncertified = proposal(&blocks[1], blocks[0].id(), view(0, 0));
    let statement = blocks[0].id().statement(1, Topic::Vote);
    uncertified.justification.parent.votes = signed_by(&[A, B], &statement);
    assert!(!offer(&mut quartet, D, uncertified));
    let twice = TimeoutCertificate {
        term: 0,
        groups: vec![(view(0, 0), signed_by(&[A, B], &timeout_statement(1, 0, view(0, 0)))); 2],
    };
    assert!(
        !twice.is_valid(&signing_context(D)) && ended(0, view(0, 0)).is_valid(&signing_context(D))
    );
    assert_eq!(MemberSet::from_iter(quartet.rejected.iter().map(|it| it.0)), A.into());
}

#[test]
fn decisions_are_believed_only_with_a_proof_of_exactly_those() {
    for rule in RULES {
        let blocks = chain(&[1, 2, 3, 4].map(|it| view(0, it)));
        let page = |depth: usize| {
            let descendants = Vec::from_iter(blocks[2..2 + depth].iter().rev().cloned());
            let proof = CommitProof { votes: certified(descendants[0].id()).votes, descendants };
            vec![blocks[0].decision(None), blocks[1].decision(Some(&proof))]
        };
        let engine = HotStuff::new(signing_context(D), rule);
        let vets = |first, forge: fn(&mut Vec<Decision>)| {
            let mut page = page(rule.depth());
            forge(&mut page);
            engine.vet(first, &mut page)
        };
        assert!(vets(1, |_| {}) && !vets(2, |_| {}) && !engine.vet(1, &mut page(3 - rule.depth())));
        assert!(!vets(1, |page| page[0].cut = cut(B, 1)));
        assert!(!vets(1, |page| page[0] = block(view(0, 1), BlockId::default(), B).decision(None)));
        assert!(!vets(1, |page| page[1].proof.clear()) && !vets(1, Vec::clear));
        assert!(!vets(1, |page| page[1].proof.push(0)));
        assert!(!vets(1, |page| *page[1].proof.last_mut().unwrap() ^= 1));
    }
}

/// The pinned run never lacks a block.
#[test]
fn the_answer_to_a_fetch_is_pinned() {
    assert_eq!(postcard::to_stdvec(&super::message::Body::Blocks(Vec::new())).unwrap(), [5, 0]);
}
