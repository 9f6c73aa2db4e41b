//! Schedules that broke earlier designs, played against whole engines.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::quepaxa::message::{Body, Message, Record, Request, Value};
use crate::quepaxa::proposal::{FIRST_STEP, Priority, Proposal, Step};
use crate::testing::{A, B, C, cut};
use crate::*;

const WINDOW: u64 = 4;

fn engine(me: MemberId) -> QuePaxa {
    QuePaxa::new(
        Seat::new(me.index(), 3),
        Timing { window: WINDOW, forced_delay: None },
        [me.0; 32],
    )
}

/// Three engines with instant disks, and a network that moves only when told to.
struct Trio {
    engines: [QuePaxa; 3],
    logs: [Vec<Record>; 3],
    decided: [BTreeMap<Position, Decision>; 3],
    wire: VecDeque<(MemberId, MemberId, Message)>,
    now: Instant,
}

impl Trio {
    /// A leads, and has the fast path.
    fn led_by_a() -> Self {
        let mut trio = Self {
            engines: [A, B, C].map(engine),
            logs: Default::default(),
            decided: Default::default(),
            wire: VecDeque::new(),
            now: Instant(0),
        };
        trio.engines.iter_mut().for_each(|engine| engine.start(1));
        trio.poll(A, &cut(A, 1));
        trio.run_among(&[A, B, C]);
        assert_eq!(trio.engines[1].leader(), Some(A));
        assert_eq!(trio.decided[1].len() as u64, WINDOW);
        trio
    }

    fn call(&mut self, me: MemberId, call: impl FnOnce(&mut QuePaxa, &mut Outbox<QuePaxa>)) {
        let mut out = Outbox::new(WriteId(1));
        call(&mut self.engines[me.index()], &mut out);
        for effect in out.into_effects() {
            match effect {
                Effect::Persist(record) => self.logs[me.index()].push(record),
                Effect::Send { to, message, .. } => {
                    self.wire.extend(to.iter().map(|to| (me, to, message.clone())));
                }
                Effect::Decide(slot, decision) => {
                    self.decided[me.index()].insert(slot, decision);
                }
                Effect::Share(slots, to) => {
                    let slot = *slots.start();
                    let decision = self.decided[me.index()][&slot].clone();
                    for member in to.iter() {
                        self.engines[member.index()].learn(slot, &decision);
                        self.decided[member.index()].insert(slot, decision.clone());
                    }
                }
            }
        }
    }

    fn poll(&mut self, me: MemberId, pending: &Cut) -> Option<Instant> {
        let (round_time, absent) = (Duration::from_millis(20), MemberSet::default());
        let view = View { pending, ordered: &Cut::default(), round_time, absent, candidates: &[] };
        let mut alarm = Alarm::new(self.now);
        self.call(me, |engine, out| engine.poll(view, &mut alarm, out));
        alarm.earliest()
    }

    /// Waits out the hedging delay of `me`.
    fn hedge(&mut self, me: MemberId, pending: &Cut) {
        self.now = self.poll(me, pending).expect("a hedge is scheduled");
        assert!(self.wire.is_empty(), "{me:?} waits for its turn");
        self.poll(me, pending);
    }

    /// Delivers what is on the wire now, if it passes between `members`, and loses the rest.
    fn hop_among(&mut self, members: &[MemberId]) {
        for (from, to, message) in std::mem::take(&mut self.wire) {
            if members.contains(&from) && members.contains(&to) {
                self.call(to, |engine, out| engine.handle(from, message, out));
            }
        }
    }

    /// Returns the number of hops.
    fn run_among(&mut self, members: &[MemberId]) -> usize {
        let mut hops = 0;
        while !self.wire.is_empty() {
            self.hop_among(members);
            hops += 1;
        }
        hops
    }

    fn restart(&mut self, me: MemberId, incarnation: Incarnation) {
        let mut engine = engine(me);
        std::mem::take(&mut self.logs[me.index()]).into_iter().for_each(|r| engine.recover(r));
        self.decided[me.index()].iter().for_each(|(&slot, decision)| engine.learn(slot, decision));
        engine.start(incarnation);
        self.engines[me.index()] = engine;
    }

    fn cut_at(&self, me: MemberId, slot: Position) -> Option<&Cut> {
        self.decided[me.index()].get(&slot).map(|decision| &decision.cut)
    }
}

const NEXT: Position = WINDOW + 1;

#[test]
fn every_member_decides_in_two_hops_on_the_fast_path() {
    let mut trio = Trio::led_by_a();
    trio.poll(A, &cut(B, 1));
    assert_eq!(trio.run_among(&[A, B, C]), 2);
    assert!([A, B, C].iter().all(|&member| trio.cut_at(member, NEXT) == Some(&cut(B, 1))));
}

#[test]
fn the_next_in_line_takes_over_the_fast_path_in_three_round_trips() {
    let mut trio = Trio::led_by_a();
    assert!(trio.poll(B, &cut(B, 1)) < trio.poll(C, &cut(B, 1)), "C waits longer than B");
    trio.hedge(B, &cut(B, 1));
    assert_eq!(trio.run_among(&[B, C]), 6);
    assert_eq!(trio.cut_at(C, NEXT), Some(&cut(B, 1)));
    assert_eq!(trio.engines[2].leader(), Some(B));
    trio.poll(B, &cut(B, 2));
    assert_eq!(trio.run_among(&[B, C]), 2);
    assert_eq!(trio.cut_at(C, NEXT + WINDOW), Some(&cut(B, 2)));
}

#[test]
fn a_vote_relays_the_proposal_past_a_cut_link() {
    let mut trio = Trio::led_by_a();
    trio.poll(A, &cut(A, 2));
    trio.hop_among(&[A, C]);
    trio.run_among(&[B, C]);
    assert_eq!(trio.cut_at(B, NEXT), Some(&cut(A, 2)));
}

/// A leader that restarts without its own record must not give a second value the top priority.
#[test]
fn a_restarted_leader_has_no_top_priority() {
    let mut trio = Trio::led_by_a();
    trio.poll(A, &cut(A, 2));
    trio.hop_among(&[A, B]);
    trio.wire.clear();
    trio.logs[0].clear();
    trio.restart(A, 2);
    trio.poll(A, &cut(A, 9));
    let on_top = |body: &Body| match body {
        Body::Record { proposal, .. } => proposal.priority == Priority::TOP,
        Body::Recorded { .. } => false,
        Body::Vote(_) => true,
    };
    assert!(!trio.wire.is_empty() && !trio.wire.iter().any(|(.., message)| on_top(&message.body)));
    trio.run_among(&[A, B]);
    assert_eq!(trio.cut_at(A, NEXT), Some(&cut(A, 2)));
}

/// A reply to a request of an earlier boot says nothing about this boot's proposal.
#[test]
fn a_reply_to_an_earlier_incarnation_is_not_counted() {
    let mut trio = Trio::led_by_a();
    trio.hedge(B, &cut(B, 1));
    trio.hop_among(&[B, C]);
    let late_replies = std::mem::take(&mut trio.wire);
    trio.restart(B, 2);
    trio.hedge(B, &cut(B, 1));
    trio.wire.retain(|&(_, to, _)| to == B);
    trio.wire.extend(late_replies);
    trio.hop_among(&[B, C]);
    assert!(trio.wire.is_empty(), "B moved on to another step");
}

/// The slot that only a dead leader finished must not hang the reads that saw it touched.
#[test]
fn a_read_drives_an_abandoned_slot_and_the_holes_below_it() {
    let mut trio = Trio::led_by_a();
    assert_eq!(trio.engines[1].resolve(Mark((NEXT + 2).into())), Some(NEXT + 2));
    trio.hedge(B, &Cut::default());
    trio.run_among(&[B, C]);
    assert!((NEXT..=NEXT + 2).all(|slot| trio.cut_at(B, slot) == Some(&Cut::default())));
}

/// Asking for decided positions instead would miss a write that only its proposer knows of.
#[test]
fn a_barrier_answer_covers_a_slot_that_is_recorded_but_not_known_decided() {
    let mut trio = Trio::led_by_a();
    trio.poll(A, &cut(A, 2));
    trio.wire.retain(|(_, to, message)| *to == A || matches!(message.body, Body::Record { .. }));
    trio.hop_among(&[A, B]);
    trio.hop_among(&[A, B]);
    assert!(trio.cut_at(A, NEXT).is_some() && trio.cut_at(B, NEXT).is_none());
    trio.restart(B, 2);
    assert_eq!(trio.engines[1].touched(), Mark(NEXT.into()));
}

fn record(engine: &mut QuePaxa, write: u64, step: Step, priority: u64) -> Vec<Effect<QuePaxa>> {
    let value = Value { cut: cut(A, priority), claim: None };
    let proposal = Proposal { priority: Priority::below_top(priority), value };
    let body = Body::Record { request: Request { incarnation: 1, step }, proposal };
    let mut out = Outbox::new(WriteId(write));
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
