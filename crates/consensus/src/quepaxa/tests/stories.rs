//! Schedules that broke earlier designs, played against whole engines.

use crate::quepaxa::message::{Body, Message, Request, Value};
use crate::quepaxa::proposal::{FIRST_STEP, Priority, Proposal, Step};
use crate::testing::{A, B, C, Cluster, Letter, among, cut};
use crate::*;

const WINDOW: u64 = 4;
const NEXT: LogPosition = WINDOW + 1;

fn engine(me: MemberIndex) -> QuePaxa {
    let timing = Timing { window: WINDOW, forced_delay: None };
    QuePaxa::new(QuorumConfig::new(me.index(), 3), timing, [me.0; 32])
}

type Trio = Cluster<QuePaxa>;

impl Trio {
    /// A leads, and has the fast path.
    fn led_by_a() -> Self {
        let mut trio = Self::new(3, |quorums| engine(quorums.me()));
        trio.write(A, &cut(A, 1));
        trio.settle(&[A, B, C]);
        assert_eq!((trio[B].engine.leader(), trio[B].decided.len() as u64), (Some(A), WINDOW));
        trio
    }

    /// Waits out the hedging delay of `me`.
    fn hedge(&mut self, me: MemberIndex, pending: &Cut) {
        self.write(me, pending);
        assert!(self.wire.iter().all(|it| it.from != me), "{me:?} waits for its turn");
        self.expire(me);
    }

    fn cut_at(&self, me: MemberIndex, slot: LogPosition) -> Option<&Cut> {
        self[me].decided.get(&slot).map(|decision| &decision.cut)
    }
}

fn body_of(letter: &Letter<Message>) -> Option<&Body> {
    letter.message().map(|message| &message.body)
}

#[test]
fn every_member_decides_in_two_hops_on_the_fast_path() {
    let mut trio = Trio::led_by_a();
    trio.write(A, &cut(B, 1));
    assert_eq!(trio.run(|_| true), 2);
    assert!([A, B, C].iter().all(|&member| trio.cut_at(member, NEXT) == Some(&cut(B, 1))));
}

#[test]
fn the_next_in_line_takes_over_the_fast_path_in_three_round_trips() {
    let mut trio = Trio::led_by_a();
    let [delay_of_b, delay_of_c] = [B, C].map(|member| {
        let mut trio = trio.clone();
        trio.write(member, &cut(B, 1));
        trio.wait(member)
    });
    assert!(delay_of_b < delay_of_c);
    trio.hedge(B, &cut(B, 1));
    (0..6).for_each(|_| _ = trio.hop(among(&[B, C])));
    assert_eq!((trio.cut_at(B, NEXT), trio[B].engine.leader()), (Some(&cut(B, 1)), Some(B)));
    trio.run(among(&[B, C]));
    trio.write(B, &cut(B, 2));
    assert_eq!(trio.run(among(&[B, C])), 2);
    assert_eq!(trio.cut_at(C, NEXT + WINDOW), Some(&cut(B, 2)));
}

#[test]
fn a_vote_relays_the_proposal_past_a_cut_link() {
    let mut trio = Trio::led_by_a();
    trio.write(A, &cut(A, 2));
    trio.hop(among(&[A, C]));
    trio.run(among(&[B, C]));
    assert_eq!(trio.cut_at(B, NEXT), Some(&cut(A, 2)));
}

/// A leader that restarts without its own record must not give a second value the top priority.
#[test]
fn a_restarted_leader_has_no_top_priority() {
    let mut trio = Trio::led_by_a();
    trio.give(&[A], &cut(A, 2));
    trio.poll(A);
    trio.hop(among(&[A, B]));
    trio.wire.clear();
    trio.restart(A);
    trio.write(A, &cut(A, 9));
    let on_top = |body: &Body| match body {
        Body::Record { proposal, .. } => proposal.priority == Priority::TOP,
        Body::Recorded { .. } => false,
        Body::Vote(_) => true,
    };
    assert!(!trio.wire.is_empty() && !trio.wire.iter().filter_map(body_of).any(on_top));
    trio.run(among(&[A, B]));
    assert_eq!(trio.cut_at(A, NEXT), Some(&cut(A, 2)));
}

/// A reply to a request of an earlier boot says nothing about this boot's proposal.
#[test]
fn a_reply_to_an_earlier_incarnation_is_not_counted() {
    let mut trio = Trio::led_by_a();
    trio.hedge(B, &cut(B, 1));
    trio.hop(among(&[B, C]));
    trio.wire.retain(|letter| letter.from == C);
    trio.restart(B);
    trio.hedge(B, &cut(B, 1));
    trio.wire.retain(|letter| letter.to == B);
    assert!(trio.hop(among(&[B, C])) && trio.wire.is_empty(), "B moved on to another step");
}

/// The slot that only a dead leader finished must not hang the reads that saw it touched.
#[test]
fn a_read_drives_an_abandoned_slot_and_the_holes_below_it() {
    let mut trio = Trio::led_by_a();
    assert_eq!(trio[B].engine.resolve(ReadIndex((NEXT + 2).into())), Some(NEXT + 2));
    trio.hedge(B, &Cut::default());
    trio.run(among(&[B, C]));
    assert!((NEXT..=NEXT + 2).all(|slot| trio.cut_at(B, slot) == Some(&Cut::default())));
}

/// Asking for decided positions instead would miss a write that only its proposer knows of.
#[test]
fn a_barrier_answer_covers_a_slot_that_is_recorded_but_not_known_decided() {
    let mut trio = Trio::led_by_a();
    trio.write(A, &cut(A, 2));
    trio.wire.retain(|letter| matches!(body_of(letter), Some(Body::Record { .. })));
    trio.run(among(&[A, B]));
    assert!(trio.cut_at(A, NEXT).is_some() && trio.cut_at(B, NEXT).is_none());
    trio.restart(B);
    assert_eq!(trio[B].engine.read_index(), ReadIndex(NEXT.into()));
}

fn record(
    engine: &mut QuePaxa,
    write: u64,
    step: Step,
    priority: u64,
) -> Vec<Effect<Message, <QuePaxa as Engine>::Record>> {
    let value = Value { cut: cut(A, priority), claim: None };
    let proposal = Proposal { priority: Priority::below_top(priority), value };
    let body = Body::Record { request: Request { incarnation: 1, step }, proposal };
    let mut out = Effects::new(WriteId(write));
    engine.handle(A, Message { slot: 1, body }, &mut out);
    out.into_effects()
}

#[test]
fn every_reply_waits_for_the_write_that_holds_what_it_shows() {
    let mut engine = engine(B);
    engine.start(1);
    record(&mut engine, 1, FIRST_STEP + 1, 10);
    let raised_best = record(&mut engine, 2, FIRST_STEP + 1, 20);
    assert!(matches!(
        raised_best[..],
        [Effect::Persist(_), Effect::Send { after: WriteId(2), .. }]
    ));
    let changed_nothing = record(&mut engine, 3, FIRST_STEP + 1, 5);
    assert!(matches!(changed_nothing[..], [Effect::Send { after: WriteId(2), .. }]));
}

/// A proposer may adopt either proposal of a reply, so it must hold the batches of both.
#[test]
fn a_reply_names_the_cuts_of_both_its_proposals() {
    let mut engine = engine(B);
    engine.start(1);
    record(&mut engine, 1, FIRST_STEP + 1, 10);
    let effects = record(&mut engine, 2, FIRST_STEP + 2, 20);
    let [_, Effect::Send { message, .. }] = &effects[..] else { panic!("no reply: {effects:?}") };
    assert_eq!(QuePaxa::cuts(message).collect::<Vec<_>>(), [&cut(A, 20), &cut(A, 10)]);
}

#[test]
fn a_compacted_slot_is_never_answered_from_a_blank_register() {
    let mut engine = engine(B);
    engine.skip_to(7, &[]);
    engine.start(1);
    assert!(matches!(record(&mut engine, 1, FIRST_STEP, 10)[..], [Effect::Share(..)]));
}
