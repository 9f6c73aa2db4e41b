//! QuePaxa, from "QuePaxa: Escaping the Tyranny of Timeouts in Consensus".
//!
//! Each slot is one run of a randomised, asynchronous protocol in which proposers help each other
//! rather than compete. A leader only has an advantage in a slot's first step, which decides in
//! one round trip; anyone else may propose at any time, and does after a [hedging delay](hedge).
//!
//! **Faults.** A minority may be down at a time, and all may crash and recover. Messages may be
//! lost, repeated and delayed. Liveness assumes that the network cannot read priorities.
//!
//! **Invariants.**
//! - A recorder syncs its register before any reply or vote that shows it.
//! - At most one value carries the top priority in a slot ([`succession`]).
//! - A decided slot is answered with its decision, never from a blank register.
//!
//! **Departures from the paper**, which assumes that members never restart:
//! - Replies echo the request's step and the proposer's incarnation.
//! - Leaders are appointed by claims inside decided values, not by epochs of fixed length, which
//!   would keep a dead leader until its epoch ends. A claim also holds the hedging schedule, and
//!   a leader may make one for [a better member](crate::tuning).
//! - Fast-path votes go to every member, and a vote also relays the proposal. So any member
//!   decides in one round trip and nobody announces the decision, for n² small messages a slot.

mod fast_path;
mod hedge;
mod message;
mod proposal;
mod proposer;
mod recorder;
mod succession;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::fast_path::FastPathVotes;
use self::hedge::{Hedge, Outlook, Stall};
use self::message::{Body, LeadershipClaim, Message, Record, Request, Slot, Value, claim_in};
use self::proposal::{FIRST_STEP, Proposal, Step};
use self::proposer::{Progress, Proposer};
use self::recorder::{Register, Summary};
use self::succession::Succession;
use crate::tuning::{Term, Tuning};
use crate::{
    Alarm, Cut, Decision, EffectsOf, Engine, Incarnation, Instant, LaneId, LogPosition,
    MemberIndex, Pace, QuorumConfig, ReadIndex, Report, Timing, Urgency, View, WriteId,
};

/// Slots further than this beyond the decided prefix are ignored until the member has caught up.
const HORIZON: Slot = 4096;

/// The QuePaxa engine of one member.
#[derive(Clone, Debug)]
pub struct QuePaxa {
    quorums: QuorumConfig,
    /// `None` during recovery.
    me: Option<LaneId>,
    random: ChaCha8Rng,
    open: BTreeMap<Slot, OpenSlot>,
    succession: Succession,
    /// The highest slot recorded or decided here.
    touched: Slot,
    /// The highest slot that a read waits for.
    demanded: Slot,
    hedge: Hedge,
    forced_delay: Option<Duration>,
    tuning: Tuning,
    /// The claim that `tuning` last took account of.
    observed: Option<LeadershipClaim>,
    pace: Pace,
    report: Report,
}

/// A slot that is not known to be decided.
#[derive(Clone, Debug, Default)]
struct OpenSlot {
    register: Register<Value>,
    /// The write that holds `register`.
    written: WriteId,
    votes: FastPathVotes<Value>,
    /// Once set, it stays until the slot is decided: a leader proposes one value per slot.
    drive: Option<Drive>,
}

#[derive(Clone, Debug)]
struct Drive {
    proposer: Proposer<Value>,
    offered: Value,
    /// When the current step's requests were sent, as of the first poll after that.
    sent_at: Option<Instant>,
}

impl QuePaxa {
    /// A blank engine. `seed` must be secret and new.
    pub fn new(
        quorums: QuorumConfig,
        Timing { window, forced_delay }: Timing,
        seed: [u8; 32],
    ) -> Self {
        assert!((1..=HORIZON / 4).contains(&window));
        Self {
            quorums,
            me: None,
            random: ChaCha8Rng::from_seed(seed),
            open: BTreeMap::new(),
            succession: Succession::new(window),
            touched: 0,
            demanded: 0,
            hedge: Hedge::default(),
            forced_delay,
            tuning: Tuning::default(),
            observed: None,
            pace: Pace::new(2),
            report: Report::default(),
        }
    }

    fn me(&self) -> LaneId {
        self.me.expect("the engine has started")
    }

    fn on_record(
        &mut self,
        from: MemberIndex,
        slot: Slot,
        request: Request,
        proposal: Proposal<Value>,
        out: &mut EffectsOf<Self>,
    ) {
        let from_leader = proposal.is_leaders_opening(request.step);
        self.touched = self.touched.max(slot);
        let open = self.open.entry(slot).or_default();
        let was_blank = open.register.is_blank();
        if open.register.record(request.step, proposal) {
            open.written = out.persist(Record { slot, register: open.register.clone() });
        }
        let summary = open.register.summary();
        let (to, body) = match fast_path::vote_in(&summary) {
            Some(_) if from_leader => {
                let to = if was_blank { self.quorums.all() } else { from.into() };
                (to, Body::Vote(summary.first.value))
            }
            _ => (from.into(), Body::Recorded { request, summary }),
        };
        // Even a request that changed nothing waits: the state that it shows may be unsynced.
        out.send_after(open.written, to, Message { slot, body });
    }

    fn on_vote(&mut self, from: MemberIndex, slot: Slot, value: Value, out: &mut EffectsOf<Self>) {
        let open = self.open.entry(slot).or_default();
        if open.votes.count(from, &value, self.quorums.quorum()) {
            self.report.fast_decisions += 1;
            return self.decide(slot, value, out);
        }
        let summary = fast_path::summary_of_vote(value);
        if open.register.is_blank() {
            // The leader's own request may never come, if only our link to it is cut.
            let request = Request { incarnation: 0, step: FIRST_STEP };
            self.on_record(from, slot, request, summary.first, out);
        } else if open.drive.as_ref().is_some_and(|drive| drive.proposer.is_on_fast_path()) {
            self.on_reply(from, slot, FIRST_STEP, summary, out);
        }
    }

    fn on_reply(
        &mut self,
        from: MemberIndex,
        slot: Slot,
        asked: Step,
        summary: Summary<Value>,
        out: &mut EffectsOf<Self>,
    ) {
        let Some(drive) = self.open.get_mut(&slot).and_then(|open| open.drive.as_mut()) else {
            return;
        };
        match drive.proposer.on_reply(from, asked, summary, self.quorums.quorum()) {
            Progress::Waiting => {}
            Progress::Advanced => self.send_requests(slot, out),
            Progress::Decided(value) => {
                self.decide(slot, value, out);
                out.share(slot..=slot, self.quorums.others());
            }
        }
    }

    /// Asks every recorder that has not answered the current step, this member's own included.
    fn send_requests(&mut self, slot: Slot, out: &mut EffectsOf<Self>) {
        let me = self.me();
        let drive = self.open.get_mut(&slot).and_then(|open| open.drive.as_mut());
        let Drive { proposer, sent_at, .. } = drive.expect("the slot is being driven");
        *sent_at = None;
        let request = Request { incarnation: me.incarnation, step: proposer.step() };
        let mut draw = || proposer.request(self.random.next_u64());
        let message = |proposal| Message { slot, body: Body::Record { request, proposal } };
        let silent = self.quorums.others().without(proposer.replied());
        if proposer.draws_priorities() {
            silent.iter().for_each(|member| out.send(member, message(draw())));
        } else {
            out.send(silent, message(draw()));
        }
        if !proposer.replied().contains(me.member) {
            let proposal = draw();
            self.on_record(me.member, slot, request, proposal, out);
        }
    }

    /// Starts to propose in `slot`, unless it is decided or this member proposes there already.
    fn drive(&mut self, slot: Slot, value: Value, out: &mut EffectsOf<Self>) {
        if self.succession.is_decided(slot) {
            return;
        }
        let leads = self.succession.leader_of(slot) == Some(self.me());
        let open = self.open.entry(slot).or_default();
        if open.drive.is_none() {
            let proposer = Proposer::new(value.clone(), leads);
            open.drive = Some(Drive { proposer, offered: value, sent_at: None });
            self.send_requests(slot, out);
        }
    }

    /// Drives, with no-ops and all at once, the slots that a claim in `claimed_at` leaves to the
    /// old leader: those that this member leads, or else those that it does not.
    fn fill_window(&mut self, claimed_at: Slot, fills_own: bool, out: &mut EffectsOf<Self>) {
        let first = claimed_at.max(self.succession.prefix()) + 1;
        for slot in first..claimed_at + self.succession.window() {
            if (self.succession.leader_of(slot) == Some(self.me())) == fills_own {
                self.drive(slot, Value::default(), out);
            }
        }
    }

    fn offered_claim(&self) -> Option<(Slot, &LeadershipClaim)> {
        let mut open = self.open.iter();
        open.find_map(|(&slot, open)| Some((slot, open.drive.as_ref()?.offered.claim.as_deref()?)))
    }

    fn offers(&self) -> impl Iterator<Item = &Value> {
        self.open.values().filter_map(|open| Some(&open.drive.as_ref()?.offered))
    }

    fn needs_proposing(&self, cut: &Cut) -> bool {
        !cut.is_empty() && !self.offers().any(|offered| offered.cut.covers(cut))
    }

    /// Proposes in the next slot. The claim in `claimed_at` appoints this member.
    fn lead(
        &mut self,
        claimed_at: Slot,
        view: View<'_>,
        alarm: &mut Alarm,
        out: &mut EffectsOf<Self>,
    ) {
        let (succession, mut slot) = (&self.succession, self.touched + 1);
        if succession.leader_of(slot) != Some(self.me()) {
            slot = slot.max(claimed_at + succession.window());
        }
        if slot > succession.prefix() + succession.window() {
            return;
        }
        let own = succession.heir().filter(|_| self.offered_claim().is_none());
        let heir = own.and_then(|(_, own)| {
            let deputies = hedge::schedule(self.quorums, Some(own)).skip(1);
            self.tuning.advise(own.leader.member, deputies, view, alarm)
        });
        let claim = heir.map(|heir| Box::new(LeadershipClaim::new(heir, true, view)));
        if claim.is_some()
            || (self.needs_proposing(view.pending)
                && self.pace.admit(self.open.len(), view.round_time, alarm))
        {
            self.drive(slot, Value { cut: view.pending.clone(), claim }, out);
        }
    }

    /// A leader that gives the lead away runs out its window on the fast path, so that its heir's
    /// first slot waits for no other.
    fn bow_out(&mut self, out: &mut EffectsOf<Self>) {
        let is_for_another =
            |(_, claim): &(_, &LeadershipClaim)| claim.is_granted && claim.leader != self.me();
        let grant = self.offered_claim().or(self.succession.heir()).filter(is_for_another);
        if let Some((granted_at, _)) = grant {
            self.fill_window(granted_at, true, out);
        }
    }

    /// Drives every hole, and offers the pending cut in the first free slot.
    fn step_in(&mut self, stall: Stall, frontier: Slot, view: View<'_>, out: &mut EffectsOf<Self>) {
        let claims = stall.claim_lead && self.offered_claim().is_none();
        let claim = claims.then(|| Box::new(LeadershipClaim::new(self.me(), false, view)));
        let needs_free_slot = claim.is_some() || self.needs_proposing(view.pending);
        let prefix = self.succession.prefix();
        let limit = prefix + 2 * self.succession.window();
        for hole in prefix + 1..=frontier.min(limit) {
            self.drive(hole, Value { cut: view.pending.clone(), claim: None }, out);
        }
        // Slots beyond the leader's window have no leader, and hedgers would only contend in them.
        let free_limit = if claims { limit } else { prefix + self.succession.window() };
        if needs_free_slot && frontier < free_limit {
            // A slow leader's proposals may yet win the first slots, so a claim goes into all of
            // the window that it would leave to that leader.
            let value = Value { cut: view.pending.clone(), claim };
            let slots = if claims { self.succession.window() } else { 1 };
            (frontier + 1..=frontier + slots).for_each(|slot| self.drive(slot, value.clone(), out));
        }
    }

    fn resend(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let interval = view.resend_interval();
        let mut overdue = Vec::new();
        for (&slot, open) in &mut self.open {
            if let Some(drive) = &mut open.drive {
                let sent_at = *drive.sent_at.get_or_insert(alarm.now());
                overdue.extend(alarm.is_due(sent_at + interval).then_some(slot));
            }
        }
        for slot in overdue {
            self.send_requests(slot, out);
            alarm.after(interval);
        }
    }

    fn decide(&mut self, slot: Slot, value: Value, out: &mut EffectsOf<Self>) {
        let decision = value.into();
        self.learn(slot, &decision);
        out.decide(slot, decision);
    }

    fn change_succession(&mut self, slot: Slot, change: impl FnOnce(&mut Succession)) {
        let claimed_at = |succession: &Succession| succession.heir().map(|(slot, _)| slot);
        let before = claimed_at(&self.succession);
        change(&mut self.succession);
        self.touched = self.touched.max(slot);
        if claimed_at(&self.succession) != before {
            self.hedge = Hedge::default();
        }
    }
}

impl Engine for QuePaxa {
    type Message = Message;
    type Record = Record;

    fn cuts(message: &Message) -> impl Iterator<Item = &Cut> {
        message.cuts()
    }

    fn urgency(message: &Message) -> Urgency {
        message.urgency()
    }

    fn recover(&mut self, Record { slot, register }: Record) {
        if !self.succession.is_decided(slot) {
            self.touched = self.touched.max(slot);
            self.open.entry(slot).or_default().register = register;
        }
    }

    fn live_records(&self) -> Vec<Record> {
        let recorded = self.open.iter().filter(|(_, open)| !open.register.is_blank());
        recorded.map(|(&slot, open)| Record { slot, register: open.register.clone() }).collect()
    }

    fn start(&mut self, incarnation: Incarnation) {
        self.me = Some(LaneId { member: self.quorums.me(), incarnation });
    }

    fn handle(
        &mut self,
        from: MemberIndex,
        Message { slot, body }: Message,
        out: &mut EffectsOf<Self>,
    ) {
        if self.leader() == Some(from) {
            self.hedge.leader_spoke();
        } else if matches!(body, Body::Vote(_)) {
            self.hedge.on_relayed_proposal(slot);
        }
        let decided = self.succession.is_decided(slot);
        match body {
            Body::Record { .. } if decided => out.share(slot..=slot, from),
            _ if decided || slot > self.succession.prefix() + HORIZON => {}
            Body::Record { request, proposal } if request.step >= FIRST_STEP => {
                self.on_record(from, slot, request, proposal, out);
            }
            Body::Recorded { request, summary } if request.incarnation == self.me().incarnation => {
                self.on_reply(from, slot, request.step, summary, out);
            }
            Body::Vote(value) => self.on_vote(from, slot, value, out),
            Body::Record { .. } | Body::Recorded { .. } => {}
        }
    }

    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let heir = self.succession.heir();
        if let Some((_, claim)) = heir.filter(|&(_, claim)| Some(claim) != self.observed.as_ref()) {
            let term = Term { leader: Some(claim.leader), is_granted: claim.is_granted };
            self.tuning.observe(term, view, alarm.now());
            self.observed = Some(claim.clone());
        }
        let own = heir.filter(|(_, it)| it.leader == self.me()).map(|(at, it)| (at, it.is_granted));
        if let Some((claimed_at, is_granted)) = own {
            if !is_granted {
                self.fill_window(claimed_at, false, out);
            }
            self.lead(claimed_at, view, alarm, out);
        }
        self.bow_out(out);
        let standing = Outlook {
            quorums: self.quorums,
            prefix: self.succession.prefix(),
            frontier: self.touched.max(self.demanded),
            claim: self.succession.heir().map(|(_, claim)| claim),
            leading: own.is_some(),
        };
        if let Some(stall) = self.hedge.poll(self.forced_delay, standing, view, alarm) {
            self.step_in(stall, standing.frontier, view, out);
        }
        self.resend(view, alarm, out);
    }

    fn learn(&mut self, slot: LogPosition, decision: &Decision) {
        self.open.remove(&slot);
        self.report.decisions += u64::from(self.me.is_some() && !self.succession.is_decided(slot));
        self.change_succession(slot, |known| known.decide(slot, claim_in(&decision.payload)));
    }

    fn skip_to(&mut self, slot: LogPosition, payload: &[u8]) {
        self.open.retain(|&later, _| later > slot);
        self.change_succession(slot, |known| known.skip_to(slot, claim_in(payload)));
    }

    fn read_index(&self) -> ReadIndex {
        ReadIndex(self.touched.into())
    }

    fn resolve(&mut self, read_index: ReadIndex) -> Option<LogPosition> {
        let slot = Slot::try_from(read_index.0).ok()?;
        self.demanded = self.demanded.max(slot);
        Some(slot)
    }

    fn leader(&self) -> Option<MemberIndex> {
        self.succession
            .heir()
            .map(|(_, heir)| heir.leader.member)
            .filter(|&heir| self.quorums.knows(heir))
    }

    fn report(&self) -> Report {
        let claim = self.succession.heir().map(|(_, claim)| claim);
        let schedule = hedge::schedule(self.quorums, claim).collect();
        Report { schedule, ..self.report.clone() }
    }
}
