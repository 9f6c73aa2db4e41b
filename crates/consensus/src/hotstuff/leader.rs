//! Proposing blocks, and counting the votes for them.

use std::collections::BTreeMap;

use super::HotStuff;
use super::block::{Block, BlockId, QuorumCertificate, Term, ViewNumber};
use super::message::{Body, Message, Proposal};
use super::safety::Justification;
use crate::{
    Cut, EffectsOf, Evidence, LaneCertificate, MemberIndex, MemberSet, Signature,
    SignatureCollector, Topic, View, WriteId,
};

/// This boot's time as leader.
#[derive(Clone, Debug)]
pub(super) struct Office {
    term: Term,
    /// The write that keeps a later boot from proposing in this term too. Blocks wait for no other.
    write: WriteId,
    ballot: Option<Ballot>,
    /// The highest certified view that the others have been told of.
    announced: ViewNumber,
}

/// The votes for the leader's latest block.
#[derive(Clone, Debug)]
struct Ballot {
    block: BlockId,
    tally: SignatureCollector,
    /// Each member's first vote in the block's view, whatever it was for.
    cast: BTreeMap<MemberIndex, (BlockId, Signature)>,
}

impl HotStuff {
    /// Whether an earlier boot may have proposed in this term, so that this one must not.
    pub(super) fn has_lost_office(&self) -> bool {
        let term = self.pacemaker.term();
        self.led >= Some(term) && self.office.as_ref().is_none_or(|office| office.term != term)
    }

    pub(super) fn lead(&mut self, view: View<'_>, out: &mut EffectsOf<Self>) {
        let (term, high) = (self.pacemaker.term(), self.safety.high().clone());
        self.office.take_if(|office| office.term != term);
        let (next, timeouts) = match self.pacemaker.entry() {
            Some(entry) => (ViewNumber { term, step: 0 }, Some(entry.clone())),
            None => (ViewNumber { term, step: high.block.view.step + 1 }, None),
        };
        let ballot = self.office.as_ref().and_then(|office| office.ballot.as_ref());
        if self.has_lost_office() || ballot.is_some_and(|ballot| ballot.block.view >= next) {
            return;
        }
        let Ok(path) = self.tree.path(high.block) else { return };
        let mut reach = Cut::from_iter(path.iter().flat_map(|it| &it.tips).map(|tip| tip.entry()));
        let is_unfinished = !reach.is_empty();
        self.ordered.entries().iter().for_each(|&entry| reach.raise(entry));
        let is_new = |lane: &&LaneCertificate| !reach.reaches(&lane.tip.entry());
        let lanes = view.certified.iter().filter(is_new);
        let (tips, custody): (Vec<_>, _) = lanes.map(|it| (it.tip, it.certificate.clone())).unzip();
        if tips.is_empty() && !is_unfinished {
            return self.announce(out);
        }

        let time = view.clock.max(self.time_at(&path) + 1);
        let block = Block { view: next, parent: high.block, time, tips };
        let (id, epoch, announced) = (block.id(), self.signing_context.epoch, high.block.view);
        let write = self.office.as_ref().map(|office| office.write).unwrap_or_else(|| {
            self.led = Some(term);
            self.persist(out)
        });
        let tally = SignatureCollector::new(id.statement(epoch, Topic::Vote));
        let ballot = Some(Ballot { block: id, tally, cast: BTreeMap::new() });
        self.office = Some(Office { term, write, ballot, announced });
        let signature = self.signing_context.signer.sign(&id.statement(epoch, Topic::Proposal));
        let justification = Justification { parent: high, timeouts };
        let proposal = Proposal { block, justification, custody, signature };
        out.send_after(write, self.quorums().all(), Message(Body::Proposal(proposal.into())));
    }

    /// No block will carry the last certificate, which the others need in order to commit.
    fn announce(&mut self, out: &mut EffectsOf<Self>) {
        let high = self.safety.high().block.view;
        if let Some(office) = self.office.as_mut().filter(|office| office.announced < high) {
            office.announced = high;
            out.send(self.quorums().others(), Message(Body::SyncInfo(self.sync_info().into())));
        }
    }

    pub(super) fn on_vote(
        &mut self,
        from: MemberIndex,
        vote: (BlockId, Signature),
        out: &mut EffectsOf<Self>,
    ) {
        let ballot = self.office.as_mut().and_then(|office| office.ballot.as_mut());
        let Some(ballot) = ballot.filter(|it| it.block.view == vote.0.view) else { return };
        let (signing_context, mut forgers) = (&*self.signing_context, MemberSet::default());
        let first = ballot.cast.entry(from).or_insert_with(|| vote.clone());
        if first.0 != vote.0 {
            let signed =
                |(id, it): (BlockId, _)| (id.statement(signing_context.epoch, Topic::Vote), it);
            let evidence = Evidence([first.clone(), vote].map(signed));
            return self.accuse(from, evidence, out);
        }
        if vote.0 != ballot.block || self.safety.high().block.view >= ballot.block.view {
            return;
        }
        ballot.tally.add(from, vote.1, from == signing_context.quorums.me());
        let votes = ballot.tally.certify(
            &signing_context.keyring,
            signing_context.quorums.quorum(),
            &mut forgers,
        );
        forgers.iter().for_each(|forger| out.reject(forger, None));
        if let Some(votes) = votes {
            self.adopt(&QuorumCertificate { block: vote.0, votes }, out);
        }
    }
}
