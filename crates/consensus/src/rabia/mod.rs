//! Rabia, from "Rabia: Simplifying State-Machine Replication Through Randomization".
//!
//! Nobody leads. In each slot every member proposes the oldest request that it knows, and
//! [Weak-MVC](ballot) takes the one that a majority proposed or else forfeits the slot. A member
//! that dies is simply not among the quorum, so there is no fail-over.
//!
//! **Faults.** A minority may be down at a time, and all may crash and recover. Messages may be
//! lost, repeated and delayed. Liveness assumes that the network cannot foresee the coin.
//!
//! **Invariants.**
//! - A statement is synced before anybody hears it, its author included, and is never changed.
//! - A decided slot is answered with its decision, never from a blank ballot.
//!
//! **Pipelining**, which the paper only sketches. Slot `s` serves the lane of member `s mod n`, and
//! each lane runs one slot at a time. A request is an origin's *offer* of all that its lane holds.
//! It makes the next once that one is ordered, so requests grow with load. The slots of idle lanes
//! are filled with the empty cut when a later slot or a read needs them.
//!
//! **Departures from the paper**, which assumes that members never restart and links lose nothing:
//! - States and votes carry the majority's value, or a slot could be decided for a value that no
//!   survivor knows.
//! - A member that has decided answers with the decision, or its silence could starve a quorum.
//! - A proposal that is heard joins the queue, or members whose queues differ would forfeit for ever.
//! - A slot in which all propose the same is decided at once, which saves two of three syncs.

mod ballot;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::ballot::{Ballot, Outcome, Statement};
use self::queue::Queue;
use crate::prefix::Prefix;
use crate::{
    Alarm, Coin, Cut, Decision, EffectsOf, Engine, Incarnation, Instant, LogPosition, MEMBERS_MAX,
    MemberIndex, MemberSet, QuorumConfig, ReadIndex, Report, Urgency, View, WriteId,
};

type Slot = LogPosition;

/// Slots further than this beyond the decided prefix are ignored until the member has caught up.
const HORIZON: Slot = 4096;

/// Tells a slot that was forfeited from one that took the empty cut.
const FORFEITED: &[u8] = &[0];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// From a lane's origin. It promises nothing, so it need not wait for a sync.
    Offer(Cut),
    Statement(Record),
}

/// A statement, as it is logged and sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    slot: Slot,
    statement: Statement<Cut>,
}

/// The Rabia engine of one member.
#[derive(Clone, Debug)]
pub struct Rabia {
    quorums: QuorumConfig,
    coin: Coin,
    decided: Prefix<()>,
    open: BTreeMap<Slot, OpenSlot>,
    queue: Queue,
    /// For each lane, whether its last slot had something in it.
    was_busy: [bool; MEMBERS_MAX],
    /// The highest slot that this member has proposed in.
    proposed: Slot,
    /// The highest slot that a peer has spoken of, or that a read waits for.
    demanded: Slot,
    /// Decided slots, and who is still at work in them.
    owed: BTreeMap<Slot, MemberSet>,
    report: Report,
}

#[derive(Clone, Debug, Default)]
struct OpenSlot {
    ballot: Ballot<Cut>,
    /// The write that holds this member's statements.
    written: WriteId,
    /// When they were last sent. `None` after a restart.
    sent_at: Option<Instant>,
}

impl Rabia {
    /// A blank engine.
    pub fn new(quorums: QuorumConfig, coin: Coin) -> Self {
        let (decided, open, queue, was_busy, proposed, demanded, owed, report) = Default::default();
        Self { quorums, coin, decided, open, queue, was_busy, proposed, demanded, owed, report }
    }

    fn origin_of(&self, slot: Slot) -> MemberIndex {
        MemberIndex((slot % self.quorums.size() as Slot) as u8)
    }

    /// One slot for each lane.
    fn window(&self) -> std::ops::RangeInclusive<Slot> {
        self.decided.end() + 1..=self.decided.end() + self.quorums.size() as Slot
    }

    fn has_proposed(&self, slot: Slot) -> bool {
        self.open.get(&slot).is_some_and(|open| !open.ballot.said().is_empty())
    }

    /// An offer that came while its lane's slot is under way would only split the proposals.
    fn offer(&mut self, view: View<'_>, out: &mut EffectsOf<Self>) {
        let me = self.quorums.me();
        let is_under_way = |slot| self.origin_of(slot) == me && self.has_proposed(slot);
        if let Some(&entry) = view.pending.entry(me)
            && self.queue.oldest(me).is_none()
            && !self.window().any(is_under_way)
        {
            let offer = Cut::from_iter([entry]);
            self.queue.add(&offer);
            out.send(self.quorums.others(), Message::Offer(offer));
        }
    }

    fn proposal_for(&self, slot: Slot, view: View<'_>) -> Option<Cut> {
        let origin = self.origin_of(slot);
        let echo = || self.open.get(&slot)?.ballot.first_proposal();
        if let Some(known) = self.queue.oldest(origin).or_else(echo) {
            return Some(known.clone());
        }
        // Filling a busy lane's slot would race with its next offer. So that waits for the origin's
        // word, but only until a later slot is decided without it.
        let frontier = self.demanded.max(self.touched_slot());
        let expects_offer = origin != self.quorums.me()
            && !view.absent.contains(origin)
            && (self.was_busy[origin.index()] || view.pending.entry(origin).is_some());
        let may_wait = (self.decided.furthest() + 1..frontier).contains(&slot)
            && self.window().contains(&frontier);
        (slot <= frontier && !(expects_offer && may_wait)).then(Cut::default)
    }

    fn propose(&mut self, view: View<'_>, now: Instant, out: &mut EffectsOf<Self>) {
        // From the top, since a proposal creates the demand for the slots below it.
        for slot in self.window().rev() {
            if !self.decided.is_decided(slot)
                && !self.has_proposed(slot)
                && let Some(cut) = self.proposal_for(slot, view)
            {
                self.proposed = self.proposed.max(slot);
                let open = self.open.entry(slot).or_default();
                open.say(
                    self.quorums,
                    Record { slot, statement: Statement::Proposal(cut) },
                    now,
                    out,
                );
            }
        }
    }

    fn touched_slot(&self) -> Slot {
        self.proposed.max(self.decided.furthest())
    }

    fn on_statement(&mut self, from: MemberIndex, record: Record, out: &mut EffectsOf<Self>) {
        let Record { slot, statement } = record;
        if self.decided.is_decided(slot) {
            return self.owe(slot, from.into());
        } else if slot > self.decided.end() + HORIZON {
            return;
        }
        self.demanded = self.demanded.max(slot);
        let ballot = &mut self.open.entry(slot).or_default().ballot;
        ballot.hear(self.quorums, from, statement);
        let decision = match ballot.outcome(self.quorums) {
            Some(Outcome::Taken(cut)) => Decision { cut, ..Decision::default() },
            Some(Outcome::Forfeited) => {
                Decision { payload: FORFEITED.into(), ..Decision::default() }
            }
            None => return,
        };
        self.learn(slot, &decision);
        out.decide(slot, decision);
    }

    fn owe(&mut self, slot: Slot, members: MemberSet) {
        for member in members.without(self.quorums.me()).iter() {
            self.owed.entry(slot).or_default().insert(member);
        }
    }
}

impl OpenSlot {
    fn say(
        &mut self,
        quorums: QuorumConfig,
        record: Record,
        now: Instant,
        out: &mut EffectsOf<Rabia>,
    ) {
        self.ballot.say(record.statement.clone());
        (self.written, self.sent_at) = (out.persist(record.clone()), Some(now));
        out.send_after(self.written, quorums.all(), Message::Statement(record));
    }

    fn records(&self, slot: Slot) -> impl Iterator<Item = Record> {
        self.ballot.said().iter().cloned().map(move |statement| Record { slot, statement })
    }
}

impl Engine for Rabia {
    type Message = Message;
    type Record = Record;

    fn cuts(message: &Message) -> impl Iterator<Item = &Cut> {
        match message {
            Message::Offer(cut) => Some(cut),
            Message::Statement(record) => record.statement.value(),
        }
        .into_iter()
    }

    fn urgency(_: &Message) -> Urgency {
        Urgency::Prompt
    }

    fn recover(&mut self, Record { slot, statement }: Record) {
        if self.decided.is_decided(slot) {
            return;
        }
        self.proposed = self.proposed.max(slot);
        let open = self.open.entry(slot).or_default();
        // The log holds them again for each checkpoint that was begun.
        if statement.step() > open.ballot.said().len() as u64 {
            open.ballot.say(statement.clone());
            open.ballot.hear(self.quorums, self.quorums.me(), statement);
        }
    }

    fn live_records(&self) -> Vec<Record> {
        self.open.iter().flat_map(|(&slot, open)| open.records(slot)).collect()
    }

    fn start(&mut self, _: Incarnation) {
        (self.owed, self.report) = Default::default();
    }

    fn handle(&mut self, from: MemberIndex, message: Message, out: &mut EffectsOf<Self>) {
        Self::cuts(&message).for_each(|cut| self.queue.add(cut));
        if let Message::Statement(record) = message {
            self.on_statement(from, record, out);
        }
    }

    /// Statements are made here and not on each message, so that a slot that the same run of inputs
    /// decides costs no write.
    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        for (slot, members) in std::mem::take(&mut self.owed) {
            out.share(slot..=slot, members);
        }
        self.queue.remove(view.ordered);
        self.offer(view, out);
        self.propose(view, alarm.now(), out);
        for (&slot, open) in self.open.iter_mut().filter(|(_, it)| !it.ballot.said().is_empty()) {
            let coin = |round| self.coin.toss(slot, round) & 1 == 1;
            while let Some(statement) = open.ballot.next(self.quorums, coin) {
                open.say(self.quorums, Record { slot, statement }, alarm.now(), out);
            }
            // A member that restarted or lost a message needs the earlier rounds too.
            if open.sent_at.is_none_or(|at| alarm.is_due(at + view.resend_interval())) {
                open.sent_at = Some(alarm.now());
                alarm.after(view.resend_interval());
                for record in open.records(slot) {
                    out.send_after(open.written, self.quorums.all(), Message::Statement(record));
                }
            }
        }
    }

    fn learn(&mut self, slot: LogPosition, decision: &Decision) {
        if !self.decided.insert(slot, ()) {
            return;
        }
        while self.decided.grow().is_some() {}
        let is_forfeited = decision.payload == FORFEITED;
        self.was_busy[self.origin_of(slot).index()] = is_forfeited || !decision.cut.is_empty();
        // Of a slot that it only caught up on, it cannot say how it went.
        if let Some(OpenSlot { ballot, .. }) = self.open.remove(&slot) {
            self.owe(slot, ballot.ahead(self.quorums));
            self.report.count(ballot.rounds() == 1);
            self.report.rounds += ballot.rounds();
            self.report.forfeited += u64::from(is_forfeited);
        }
    }

    fn skip_to(&mut self, slot: LogPosition, _: &[u8]) {
        self.open.retain(|&later, _| later > slot);
        self.decided.skip_to(slot);
        while self.decided.grow().is_some() {}
    }

    fn read_index(&self) -> ReadIndex {
        ReadIndex(self.touched_slot().into())
    }

    fn resolve(&mut self, read_index: ReadIndex) -> Option<LogPosition> {
        let slot = Slot::try_from(read_index.0).ok()?;
        self.demanded = self.demanded.max(slot);
        Some(slot)
    }

    fn leader(&self) -> Option<MemberIndex> {
        None
    }

    fn report(&self) -> Report {
        self.report.clone()
    }
}
