//! RACS, from "RACS and SADL: Towards Robust SMR in the Wide-Area Network".
//!
//! In each view a leader [pipelines a chain of blocks](leader_path). When a quorum's
//! [timers](timer) run out, every member builds two blocks of its own, and a common coin picks
//! whose are committed: the [fallback]. It needs no leader and no timing, and ends the view.
//!
//! **Faults.** A minority may be down at a time, and all may crash and recover. Messages may be
//! lost, repeated and delayed. Liveness assumes that the network cannot foresee the coin.
//!
//! **Invariants.**
//! - A block is committed only once a quorum has synced it, or a descendant, as its highest.
//! - A block's parent is the best report of a quorum, or a block of the same author and view.
//! - So whatever [outranks](block::Rank) a block that a quorum has taken descends from it.
//!
//! **Departures from Algorithm 1**, which as printed commits conflicting blocks:
//!
//! | The paper | Here | Or else |
//! |---|---|---|
//! | A member votes on after its timeout | A timer only complains. A quorum's complaints freeze it, and then it reports | A commit can be in no report |
//! | Rank is (view, round) | (view, elected, round) | A tail that nobody voted for beats the coin's committed block |
//! | A leader proposes at any time | Only after a quorum's new-views | It can miss the last view's commit |
//! | `B_fall` restores the coin's block on leaving | A member takes that block as its highest before it votes for it | A stale entry rewinds the view, or a restart forgets the block |
//! | Fallback blocks must outrank the voter's | They are always approved | One long tail stalls the fallback |
//! | Timeouts and completes are sent once | A timeout is echoed, and every message shows its view | A partial broadcast leaves a member waiting for ever |
//! | Members never restart | Fallback blocks are synced before they are sent, and a leader that restarts freezes | Two blocks share an id |
//!
//! **Departures for speed.** Votes go to every member and relay the block. Views are numbered so
//! that their leaders take turns, and a member may skip to any later view, which is always safe.
//! So the next leader is one that is well, and a leader can [hand over](crate::tuning) without a
//! fallback. And a member that alone reaches a quorum, which no fallback survives, takes the lead.

mod block;
mod fallback;
mod leader_path;
mod message;
#[cfg(test)]
mod tests;
mod timer;
mod tree;

use std::collections::VecDeque;

use self::block::{Block, BlockId, Chain, Level, Rank, ViewNumber};
use self::fallback::Fallback;
use self::leader_path::LeaderPath;
use self::message::{Body, Message, Promises, Record};
use self::timer::{Outlook, Timer};
use self::tree::{Fate, Tree};
use crate::tuning::{self, Term, Tuning};
use crate::{
    Alarm, Coin, Cut, Decision, EffectsOf, Engine, Incarnation, Instant, LogPosition, MemberIndex,
    MemberSet, Pace, QuorumConfig, ReadIndex, Report, Timing, Urgency, View, WriteId,
};

/// The oldest then makes way, as if the network had lost it.
const ORPHANS_MAX: usize = 256;

/// A member that has missed more decisions than this is left to its replica's catch-up.
const SHARED_MAX: LogPosition = 256;

/// The RACS engine of one member.
#[derive(Clone, Debug)]
pub struct Racs {
    quorums: QuorumConfig,
    coin: Coin,
    window: u64,
    tree: Tree,
    view_state: Promises,
    boot: Boot,
    /// The write that holds `view_state` and every open block.
    written: WriteId,
    /// Messages whose blocks lack an ancestor, and when to ask for it.
    orphans: VecDeque<(MemberIndex, Message)>,
    ask_at: Instant,
    /// The sender of the latest, until it has been asked.
    to_ask: Option<MemberIndex>,
    /// The highest rank that a read or a peer waits for.
    demanded: Rank,

    leader_path: LeaderPath,
    fallback: Fallback,
    heard_in_view: MemberSet,
    /// What was committed when this member last abandoned a fallback.
    abandoned_at: Option<BlockId>,
    /// Whether the last view ended without a fallback, until a poll has seen that.
    was_granted: Option<bool>,

    timer: Timer,
    tuning: Tuning,
    pace: Pace,
    report: Report,
}

/// What a member must do before anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Boot {
    Blank,
    Recovered,
    Done,
}

/// New-views or timeouts.
#[derive(Clone, Debug, Default)]
struct Reports {
    senders: MemberSet,
    best: (Rank, BlockId),
}

impl Reports {
    fn add(&mut self, from: MemberIndex, report: (Rank, BlockId)) {
        self.senders.insert(from);
        self.best = self.best.max(report);
    }

    fn best(&self, quorums: QuorumConfig) -> Option<BlockId> {
        (self.senders.len() >= quorums.quorum()).then_some(self.best.1)
    }
}

impl Racs {
    /// A blank engine.
    pub fn new(quorums: QuorumConfig, coin: Coin, Timing { window, forced_delay }: Timing) -> Self {
        Self {
            quorums,
            coin,
            window,
            tree: Tree::default(),
            view_state: Promises::default(),
            boot: Boot::Blank,
            written: WriteId::default(),
            orphans: VecDeque::new(),
            ask_at: Instant::default(),
            to_ask: None,
            demanded: Rank::default(),
            leader_path: LeaderPath::default(),
            fallback: Fallback::default(),
            heard_in_view: MemberSet::default(),
            abandoned_at: None,
            was_granted: None,
            timer: Timer::new(forced_delay),
            tuning: Tuning::default(),
            pace: Pace::new(2),
            report: Report::default(),
        }
    }

    fn member_at(&self, turn: u64) -> MemberIndex {
        MemberIndex((turn % self.quorums.size() as u64) as u8)
    }

    fn leader_of(&self, view: ViewNumber) -> MemberIndex {
        self.member_at(view)
    }

    fn rank(&self, BlockId { round, view, level }: BlockId) -> Rank {
        let is_elected =
            matches!(level, Level::Second(by) if by == self.member_at(self.coin.toss(view, 0)));
        Rank { view, is_elected, round }
    }

    fn high(&self) -> BlockId {
        self.tree.or_committed(self.view_state.high)
    }

    /// Returns whether it rose. The caller saves it.
    fn raise_high(&mut self, id: BlockId) -> bool {
        let rises = self.tree.is_open(id) && self.rank(id) > self.rank(self.high());
        if rises {
            self.view_state.high = id;
        }
        rises
    }

    fn save(&mut self, out: &mut EffectsOf<Self>) {
        self.written = out.persist(Record::Promises(self.view_state));
    }

    fn adopt(&mut self, block: &Block, out: &mut EffectsOf<Self>) {
        if self.tree.adopt(block) {
            self.written = out.persist(Record::Block(block.clone()));
        }
    }

    fn build_on(
        &mut self,
        parent: BlockId,
        level: Level,
        cut: &Cut,
        out: &mut EffectsOf<Self>,
    ) -> Block {
        let id = BlockId { round: parent.round + 1, view: self.view_state.view, level };
        let block = Block { id, parent, cut: cut.clone() };
        self.adopt(&block, out);
        block
    }

    /// Commits an open block and its ancestors.
    fn commit(&mut self, tip: BlockId, out: &mut EffectsOf<Self>) {
        for Block { id, cut, .. } in self.tree.chain_to(tip).blocks {
            if self.tree.learn(id) {
                let is_fast = tip.level == Level::Leader && id.view == tip.view;
                self.report.count(is_fast);
                out.decide(id.round, Decision { cut, payload: id.to_payload(), proof: Vec::new() });
            }
        }
    }

    fn message(&self, body: Body) -> Message {
        Message { view: self.view_state.view, committed: self.tree.committed(), body }
    }

    fn tell(&self, to: impl Into<MemberSet>, body: Body, out: &mut EffectsOf<Self>) {
        out.send(to, self.message(body));
    }

    fn vouch(&self, to: impl Into<MemberSet>, body: Body, out: &mut EffectsOf<Self>) {
        out.send_after(self.written, to, self.message(body));
    }

    /// Says again all that it has said in this view and that still matters.
    fn restate(&mut self, to: MemberSet, out: &mut EffectsOf<Self>) {
        match self.is_frozen() {
            true => self.restate_fallback(to, out),
            false => self.restate_leader_path(to, out),
        }
    }

    fn enter(&mut self, view: ViewNumber, out: &mut EffectsOf<Self>) {
        self.was_granted = Some(!self.is_frozen());
        self.view_state = Promises { view, high: self.high(), frozen: None };
        (self.leader_path, self.fallback, self.heard_in_view) = Default::default();
        self.timer.restart();
        self.save(out);
        self.tell(self.quorums.others(), Body::Status, out);
        self.vouch(self.leader_of(view), Body::NewView(self.tree.chain_to(self.high())), out);
    }

    fn enter_view_of(&mut self, leader: MemberIndex, out: &mut EffectsOf<Self>) {
        let mut later = (1..=self.quorums.size() as u64).map(|skip| self.view_state.view + skip);
        let view = later.find(|&view| self.leader_of(view) == leader);
        self.enter(view.expect("every voter has its turn"), out);
    }

    /// Enters the latest view that a peer or a decision has shown to exist.
    fn keep_up(&mut self, shown: ViewNumber, out: &mut EffectsOf<Self>) {
        let (committed, own) = (self.tree.committed(), self.view_state.view);
        let is_overtaken = self.own_block().is_some_and(|block| !self.tree.is_open(block));
        let view = shown
            .max(committed.view + u64::from(committed.level != Level::Leader))
            .max(own + u64::from(is_overtaken));
        let boot = std::mem::replace(&mut self.boot, Boot::Done);
        if view > own || boot == Boot::Blank {
            self.enter(view, out);
        } else if boot == Boot::Recovered && self.leader_of(view) == self.quorums.me() {
            self.freeze(out);
        }
    }

    /// Returns a message that must wait for its blocks' ancestors.
    fn receive(
        &mut self,
        from: MemberIndex,
        message: Message,
        out: &mut EffectsOf<Self>,
    ) -> Option<Message> {
        self.commit(message.committed, out);
        self.keep_up(message.view, out);
        if message.view < self.view_state.view {
            if message.body.urgency() == Urgency::Prompt {
                self.tell(from, Body::Status, out);
            }
            return None;
        }
        self.heard_in_view.insert(from);
        if matches!(message.body, Body::Timeout(_) | Body::Fallback(_) | Body::Complete(_)) {
            self.freeze(out);
        }
        let fate = message.body.chain().map(|chain| {
            chain.blocks.iter().for_each(|block| self.adopt(block, out));
            self.tree.fate(chain)
        });
        if fate == Some(Fate::Unknown) {
            return Some(message);
        }
        let is_settled = fate == Some(Fate::Settled);
        match message.body {
            Body::NewView(chain) => self.leader_path.new_views.add(from, self.as_report(&chain)),
            Body::Timeout(chain) => self.fallback.timeouts.add(from, self.as_report(&chain)),
            Body::Propose(_) | Body::Vote(_) if is_settled => {}
            Body::Propose(chain) => self.on_proposal(chain, out),
            Body::Vote(chain) => self.on_vote(from, chain, out),
            // Only this fallback's end, or a later view, can have settled one of its blocks.
            Body::Fallback(_) | Body::Complete(_) if is_settled => {
                self.enter(self.view_state.view + 1, out);
            }
            Body::Fallback(chain) => self.on_fallback(from, chain.tip, out),
            Body::Approve(id) => self.on_approve(from, id, out),
            Body::Complete(chain) => self.on_complete(from, chain.tip),
            Body::Complaint { is_waiting } => {
                self.on_complaint(from, message.committed, is_waiting)
            }
            Body::Behind => self.restate(from.into(), out),
            Body::Status => {}
        }
        None
    }

    fn as_report(&self, chain: &Chain) -> (Rank, BlockId) {
        let id = self.tree.or_committed(chain.tip);
        (self.rank(id), id)
    }

    /// The peer may wait for something that only it knows of. Waiting with it for one more block
    /// shows whether the leader is at fault.
    fn on_complaint(&mut self, from: MemberIndex, theirs: BlockId, is_waiting: bool) {
        self.timer.complaints.insert(from);
        let (view, ours) = (self.view_state.view, self.tree.committed());
        if is_waiting && theirs == ours {
            let next = Rank { view, is_elected: false, round: ours.round + 1 };
            self.demanded = self.demanded.max(next);
        }
    }

    fn retry_orphans(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let mut before = usize::MAX;
        while (1..before).contains(&self.orphans.len()) {
            before = self.orphans.len();
            for (from, message) in std::mem::take(&mut self.orphans) {
                let orphan = self.receive(from, message, out);
                self.orphans.extend(orphan.map(|message| (from, message)));
            }
        }
        self.to_ask.take_if(|_| self.orphans.is_empty());
        if let Some(sender) = self.to_ask.take_if(|_| alarm.is_due(self.ask_at)) {
            self.ask_at = alarm.now() + view.patience();
            self.tell(sender, Body::Behind, out);
        }
    }

    fn watch(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let (number, is_frozen) = (self.view_state.view, self.is_frozen());
        let first_commit = Rank { view: number, is_elected: is_frozen, round: 0 };
        let outlook = Outlook {
            committed: self.rank(self.tree.committed()),
            goal: self.rank(self.high()).max(self.demanded).max(first_commit),
            is_leader_absent: view.absent.contains(self.leader_of(number)),
            is_frozen,
        };
        if self.timer.poll(outlook, view, alarm) {
            self.restate(self.quorums.all(), out);
            let is_waiting = outlook.is_waiting(view);
            self.tell(self.quorums.all(), Body::Complaint { is_waiting }, out);
            self.consider_abandoning(out);
        }
    }

    fn tune(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let leader = self.leader_of(self.view_state.view);
        if let Some(is_granted) = self.was_granted.take() {
            let boot = view.candidates.iter().map(|it| it.boot).find(|it| it.member == leader);
            self.tuning.observe(Term { leader: boot, is_granted }, view, alarm.now());
        }
        self.timer.review(self.heard_in_view, view, alarm.now());
        if self.is_leading()
            && let Some(better) = self.tuning.advise(leader, [], view, alarm)
        {
            self.enter_view_of(better.member, out);
        }
    }
}

impl Engine for Racs {
    type Message = Message;
    type Record = Record;

    fn cuts(message: &Message) -> impl Iterator<Item = &Cut> {
        message.body.chain().into_iter().flat_map(|chain| &chain.blocks).map(|block| &block.cut)
    }

    fn urgency(message: &Message) -> Urgency {
        message.body.urgency()
    }

    fn recover(&mut self, record: Record) {
        match record {
            Record::Block(block) => _ = self.tree.adopt(&block),
            Record::Promises(view_state) => {
                (self.view_state, self.boot) = (view_state, Boot::Recovered)
            }
        }
    }

    fn live_records(&self) -> Vec<Record> {
        let view_state = (self.boot != Boot::Blank).then_some(Record::Promises(self.view_state));
        self.tree.open_blocks().cloned().map(Record::Block).chain(view_state).collect()
    }

    fn start(&mut self, _: Incarnation) {
        self.report = Report::default();
    }

    fn handle(&mut self, from: MemberIndex, message: Message, out: &mut EffectsOf<Self>) {
        let (theirs, ours) = (message.committed.round, self.tree.committed().round);
        let asks = matches!(message.body, Body::Behind | Body::Complaint { .. });
        if asks
            && (1..=SHARED_MAX).contains(&ours.saturating_sub(theirs))
            && from != self.quorums.me()
        {
            out.share(theirs + 1..=ours, from);
        }
        if let Some(orphan) = self.receive(from, message, out) {
            if self.orphans.len() == ORPHANS_MAX {
                self.orphans.pop_front();
            }
            self.orphans.push_back((from, orphan));
            self.to_ask = Some(from);
        }
    }

    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        self.keep_up(0, out);
        self.retry_orphans(view, alarm, out);
        if self.conclude(out) {
            let deposed = self.leader_of(self.view_state.view);
            self.timer.on_deposed(deposed, alarm.now());
            self.enter_view_of(tuning::successor(self.quorums, deposed, view), out);
        }
        self.tune(view, alarm, out);
        self.lead(view, alarm, out);
        self.watch(view, alarm, out);
        if self.timer.complaints.len() >= self.quorums.quorum() {
            self.freeze(out);
            alarm.after(view.resend_interval());
        }
        self.climb(view.pending, out);
    }

    fn learn(&mut self, position: LogPosition, decision: &Decision) {
        if self.tree.learn(BlockId::from_payload(position, &decision.payload)) {
            self.report.count(false);
        }
    }

    fn skip_to(&mut self, position: LogPosition, payload: &[u8]) {
        self.tree.skip_to(position, payload);
    }

    fn read_index(&self) -> ReadIndex {
        self.rank(self.high()).into()
    }

    /// The block of that rank may have lost, but then the next view's first block outranks it.
    fn resolve(&mut self, read_index: ReadIndex) -> Option<LogPosition> {
        let (rank, committed) = (Rank::from(read_index), self.tree.committed());
        self.demanded = self.demanded.max(rank);
        let is_ancestor = committed.level == Level::Leader && committed.view == rank.view;
        let position = if is_ancestor { rank.round } else { committed.round };
        (self.rank(committed) >= rank).then_some(position)
    }

    fn leader(&self) -> Option<MemberIndex> {
        let leader = self.leader_of(self.view_state.view.max(self.tree.committed().view));
        (!self.is_frozen()).then_some(leader)
    }

    fn report(&self) -> Report {
        Report { schedule: Vec::from_iter(self.leader()), ..self.report.clone() }
    }
}
