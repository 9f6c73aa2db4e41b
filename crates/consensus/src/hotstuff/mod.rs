//! Event-driven chained HotStuff, from chapter 3 of Maofan Yin's thesis "Scaling the Infrastructure
//! of Practical Blockchain Systems". Of 3f+1 members, f may lie.
//!
//! A leader proposes a block on the last that a quorum has voted for, with that quorum's certificate.
//! A block is committed once it and its next descendant, or two, are certified in consecutive views.
//! `safety` holds the rules, and `pacemaker` decides when a leader goes.
//!
//! It differs from the thesis's Algorithms 4 and 5 in these ways:
//!
//! | Here | Because |
//! |---|---|
//! | A quorum is n − f | Two quorums of 2f+1 need not share an honest member among five or six |
//! | No blank blocks; a parent is exactly the block that is certified | A certificate could otherwise be borrowed from another branch |
//! | Votes go by view, not by height | A leader could use up heights with a chain that is not certified |
//! | A commit needs consecutive views | Two branches could certify views in turn, and both commit |
//! | A leader stays for a *term*, until a quorum times out | If leaders took turns, one dead member of four would stop all commits |
//! | Timeouts are signed, sent to all and joined at f+1 | The thesis leaves it open how members come to be in one view |
//! | Votes are counted by block | One vote for another block would spoil a certificate |
//! | The commit point only rises | An old proposal would rewind it |
//! | State is synced before a vote or a timeout | The thesis has no restarts |
//!
//! The two-chain rule is that of "Jolteon and Ditto: Network-Adaptive Efficient Consensus with
//! Asynchronous Fallback", with timeouts that end a term instead of one view.

mod block;
mod leader;
mod message;
mod pacemaker;
mod safety;
mod sync;
#[cfg(test)]
mod tests;
mod tree;
mod voter;

use std::sync::Arc;

pub use self::block::Block;
use self::block::{
    BlockId, CommitProof, QuorumCertificate, Term, TimeoutCertificate, timeout_statement,
};
use self::leader::Office;
use self::message::{Body, Kept, Message, Proposal, Record, State, SyncInfo, Timeout};
use self::pacemaker::Pacemaker;
pub use self::safety::CommitRule;
use self::safety::Safety;
use self::sync::Search;
use self::tree::Tree;
pub use self::voter::BLOCK_AHEAD_MAX;
use crate::{
    Alarm, Cut, Decision, EffectsOf, Engine, Evidence, Incarnation, LogPosition, MemberIndex,
    QuorumConfig, ReadIndex, Report, Signature, SigningContext, Urgency, View, WriteId,
};

/// One member's HotStuff engine.
#[derive(Clone, Debug)]
pub struct HotStuff {
    signing_context: Arc<SigningContext>,
    rule: CommitRule,
    genesis: BlockId,
    safety: Safety,
    /// The write that holds the safety state.
    write: WriteId,
    pacemaker: Pacemaker,
    tree: Tree,
    /// How far the blocks that this boot knows to be committed reach.
    ordered: Cut,
    /// The latest proposal that was sound.
    seen: Option<(BlockId, Signature)>,
    /// The latest proposal, until its ancestors are here and it has been judged.
    proposal: Option<Box<Proposal>>,
    led: Option<Term>,
    office: Option<Office>,
    search: Option<Search>,
    last_asked: Option<MemberIndex>,
    report: Report,
}

impl HotStuff {
    /// A blank engine.
    pub fn new(signing_context: Arc<SigningContext>, rule: CommitRule) -> Self {
        let (genesis, safety, write, pacemaker, tree, ordered, report) = Default::default();
        let (seen, proposal, led, office, search, last_asked) = Default::default();
        Self {
            signing_context,
            rule,
            genesis,
            safety,
            write,
            pacemaker,
            tree,
            ordered,
            seen,
            proposal,
            led,
            office,
            search,
            last_asked,
            report,
        }
    }

    fn quorums(&self) -> QuorumConfig {
        self.signing_context.quorums
    }

    /// The time of the block that a `path` leads from.
    fn time_at(&self, path: &[&Block]) -> u64 {
        path.first().map_or(self.tree.root_time(), |block| block.time)
    }

    fn sync_info(&self) -> SyncInfo {
        SyncInfo { high: self.safety.high().clone(), entry: self.pacemaker.entry().cloned() }
    }

    fn state(&self) -> Record {
        let (safety, entry) = (self.safety.clone(), self.pacemaker.entry().cloned());
        Record(Kept::State(State { safety, entry, led: self.led }.into()))
    }

    fn persist(&mut self, out: &mut EffectsOf<Self>) -> WriteId {
        self.write = out.persist(self.state());
        self.write
    }

    fn accuse(&self, member: MemberIndex, evidence: Evidence, out: &mut EffectsOf<Self>) {
        out.reject(member, self.signing_context.convicts(member, &evidence).then_some(evidence));
    }

    fn raise_high(&mut self, certificate: &QuorumCertificate) {
        self.safety.raise_high(certificate);
        self.pacemaker.on_certified(self.safety.high().block.view);
    }

    /// Takes a certificate that is known to be true.
    fn adopt(&mut self, certificate: &QuorumCertificate, out: &mut EffectsOf<Self>) {
        self.raise_high(certificate);
        self.commit(out);
    }

    fn commit(&mut self, out: &mut EffectsOf<Self>) {
        while let Some(Ok(path)) = self.tree.gap_end().map(|end| self.tree.path(end)) {
            self.decide(path.into_iter().cloned().collect(), None, out);
        }
        let high = self.safety.high();
        if let Ok(path) = self.tree.path(high.block)
            && self.rule.commits(&path).is_some()
        {
            let mut descendants = Vec::from_iter(path.into_iter().cloned());
            let committed = descendants.split_off(self.rule.depth());
            self.decide(
                committed,
                Some(CommitProof { descendants, votes: high.votes.clone() }),
                out,
            );
        }
    }

    /// `blocks` are last first, and `proof` is that of the last.
    fn decide(
        &mut self,
        blocks: Vec<Block>,
        proof: Option<CommitProof>,
        out: &mut EffectsOf<Self>,
    ) {
        for (at, block) in blocks.into_iter().enumerate().rev() {
            let proof = proof.as_ref().filter(|_| at == 0);
            out.decide(block.parent.position + 1, block.decision(proof));
            self.take_committed(block, proof.is_some());
        }
    }

    fn take_committed(&mut self, block: Block, is_fast: bool) {
        block.tips.iter().for_each(|tip| self.ordered.raise(tip.entry()));
        if self.tree.commit(block) {
            self.report.count(is_fast);
            self.pacemaker.on_commit();
        }
    }

    /// Checks only what is news. Returns false for a forgery.
    fn on_sync_info(
        &mut self,
        SyncInfo { high, entry }: &SyncInfo,
        out: &mut EffectsOf<Self>,
    ) -> bool {
        if high.block.view > self.safety.high().block.view {
            if !high.is_valid(&self.signing_context) {
                return false;
            }
            self.adopt(high, out);
        }
        let news = entry.as_ref().filter(|it| it.term >= self.pacemaker.term());
        news.is_none_or(|it| it.is_valid(&self.signing_context) && self.end_term(it))
    }

    /// Takes timeouts that are known to be signed, and returns whether they are of use. A Byzantine member among
    /// them may have reported a view that was never certified, which no leader could then extend.
    fn end_term(&mut self, timeouts: &TimeoutCertificate) -> bool {
        let is_backed = timeouts.highest() <= self.safety.high().block.view;
        if is_backed {
            self.pacemaker.on_ended(timeouts);
        }
        is_backed
    }

    fn on_timeout(&mut self, from: MemberIndex, timeout: Timeout, out: &mut EffectsOf<Self>) {
        let Timeout { term, reported, signature, sync_info } = timeout;
        // The next leader must hold a certificate as high as any that is reported.
        if reported > sync_info.high.block.view || !self.on_sync_info(&sync_info, out) {
            return out.reject(from, None);
        }
        let statement = timeout_statement(self.signing_context.epoch, term, reported);
        if term < self.pacemaker.term() {
            if self.pacemaker.is_left_behind(from) {
                out.send(from, Message(Body::SyncInfo(self.sync_info().into())));
            }
        } else if term == self.pacemaker.term() && !self.pacemaker.has_timeout_of(from) {
            match self.signing_context.is_signed(from, &statement, &signature) {
                true => {
                    self.pacemaker.on_timeout(from, (reported, signature), &self.signing_context)
                }
                false => out.reject(from, None),
            }
        }
    }

    fn pace(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let (quorums, term) = (self.quorums(), self.pacemaker.term());
        let is_over = self.pacemaker.is_over(quorums, view, alarm)
            || (self.has_lost_office() && !view.pending.is_empty());
        if is_over && self.safety.report_in(term).is_none() {
            self.safety.time_out(term);
            self.persist(out);
        }
        if let Some(reported) = self.safety.report_in(term)
            && self.pacemaker.takes_turn(quorums, view, alarm)
        {
            let statement = timeout_statement(self.signing_context.epoch, term, reported);
            let signature = self.signing_context.signer.sign(&statement);
            let timeout = Timeout { term, reported, signature, sync_info: self.sync_info() };
            out.send_after(self.write, quorums.all(), Message(Body::Timeout(timeout.into())));
        }
    }
}

impl Engine for HotStuff {
    type Message = Message;
    type Record = Record;

    /// Every lane in a block is certified, so none need be held.
    fn cuts(_: &Message) -> impl Iterator<Item = &Cut> {
        std::iter::empty()
    }

    fn urgency(_: &Message) -> Urgency {
        Urgency::Prompt
    }

    fn recover(&mut self, Record(kept): Record) {
        match kept {
            Kept::Block(block) => self.tree.insert(block.id(), block, true),
            Kept::State(state) => {
                let learned = std::mem::replace(&mut self.safety, state.safety).high().clone();
                self.led = state.led;
                state.entry.iter().for_each(|entry| self.pacemaker.on_ended(entry));
                self.raise_high(&learned);
            }
        }
    }

    fn live_records(&self) -> Vec<Record> {
        let blocks = self.tree.logged().map(|block| Record(Kept::Block(block.clone())));
        blocks.chain([self.state()]).collect()
    }

    fn start(&mut self, _: Incarnation) {
        self.report = Report::default();
    }

    fn handle(&mut self, from: MemberIndex, Message(body): Message, out: &mut EffectsOf<Self>) {
        match body {
            Body::Proposal(proposal) => self.on_proposal(from, proposal, out),
            Body::Vote(block, signature) => self.on_vote(from, (block, signature), out),
            Body::Timeout(timeout) => self.on_timeout(from, *timeout, out),
            Body::SyncInfo(sync_info) => {
                if !self.on_sync_info(&sync_info, out) {
                    out.reject(from, None);
                }
            }
            Body::Fetch(block, committed) => self.on_fetch(from, (block, committed), out),
            Body::Blocks(blocks) => self.on_blocks(blocks, out),
        }
    }

    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        if view.is_clock_guessed {
            return;
        }
        // A member is believed about itself, and not about who else would lead well.
        let view = View { absent: view.absent.iter().chain(view.unfit.iter()).collect(), ..view };
        self.commit(out);
        self.vote(view, out);
        self.fetch(view, alarm, out);
        self.pace(view, alarm, out);
        if self.leader() == Some(self.quorums().me()) {
            self.lead(view, out);
        }
    }

    fn vet(&self, first: LogPosition, decisions: &mut [Decision]) -> bool {
        // Only the last proof is checked, so no other may be passed on.
        decisions.iter_mut().rev().skip(1).for_each(|decision| decision.proof.clear());
        self.are_proven(first, decisions).is_some()
    }

    fn learn(&mut self, _: LogPosition, decision: &Decision) {
        self.take_committed(Block::of(decision), false);
        if let Some(proof) = CommitProof::of(decision) {
            proof.certificate().iter().for_each(|certificate| self.raise_high(certificate));
            proof.descendants.into_iter().for_each(|it| self.tree.insert(it.id(), it, false));
        }
    }

    fn skip_to(&mut self, position: LogPosition, payload: &[u8]) {
        match Block::decode(payload) {
            Some(block) => self.tree.skip_to(block.id(), block.time),
            None if position > self.genesis.position => {
                self.genesis = BlockId::genesis(position);
                self.safety = Safety::new(self.genesis);
                self.tree.skip_to(self.genesis, 0);
            }
            None => {}
        }
    }

    /// A member's word for how far it has come is worth nothing, so reads go through the log.
    fn read_index(&self) -> ReadIndex {
        ReadIndex::default()
    }

    fn resolve(&mut self, _: ReadIndex) -> Option<LogPosition> {
        None
    }

    fn leader(&self) -> Option<MemberIndex> {
        Some(Pacemaker::leader_of(self.pacemaker.term(), self.quorums()))
    }

    fn report(&self) -> Report {
        let schedule =
            self.leader().into_iter().flat_map(|leader| self.quorums().ring_from(leader));
        Report { schedule: schedule.collect(), ..self.report.clone() }
    }
}
