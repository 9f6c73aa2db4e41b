//! Counting the signatures that HotStuff's engines send each other, at sizes beyond a cluster's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::{
    Alarm, CommitRule, Cut, Effect, Effects, Engine, HotStuff, Instant, Keyring, LaneCertificate,
    MemberIndex, MemberSet, QuorumConfig, Scheme, Signer, SigningContext, SigningDomain, Tip,
    Topic, View, WriteId,
};

type Message = <HotStuff as Engine>::Message;

/// What all members together receive from each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The messages.
    pub messages: usize,
    /// The signatures in them, if certificates are lists.
    pub in_lists: usize,
    /// The signatures in them, if certificates are aggregates.
    pub in_aggregates: usize,
}

/// Engines on a network and disks that take no time.
struct Assembly {
    signers: Vec<Signer>,
    keyring: Keyring,
    engines: Vec<(HotStuff, Cut)>,
    lane: Vec<LaneCertificate>,
    dead: MemberSet,
    wire: VecDeque<(MemberIndex, MemberIndex, Message)>,
    cost: Cost,
}

impl Assembly {
    fn new(members: usize, rule: CommitRule) -> Self {
        let domain = SigningDomain { cluster: 1, scheme: Scheme::Simulated };
        let signers = Vec::from_iter((0..members).map(|it| Signer::new([it as u8; 32], domain)));
        let keyring = Keyring::new(&Vec::from_iter(signers.iter().map(Signer::public_key)), domain);
        let engine = |(me, signer): (_, &Signer)| {
            let (quorums, signer) = (QuorumConfig::byzantine(me, members, 0), signer.clone());
            let signing_context =
                SigningContext { epoch: 1, quorums, signer, keyring: keyring.clone() };
            (HotStuff::new(Arc::new(signing_context), rule), Cut::default())
        };
        let engines = signers.iter().enumerate().map(engine).collect();
        let (lane, dead, wire, cost) = Default::default();
        Self { signers, keyring, engines, lane, dead, wire, cost }
    }

    fn quorums(&self) -> QuorumConfig {
        QuorumConfig::byzantine(0, self.engines.len(), 0)
    }

    /// Certifies one more batch.
    fn write(&mut self) {
        let height = self.lane.pop().map_or(1, |last| last.tip.height + 1);
        let tip = Tip { member: MemberIndex(1), height, digest: [0; 32] };
        let statement = tip.statement(1, Topic::Custody);
        let signers = &self.signers[..self.quorums().quorum()];
        let signatures = Vec::from_iter(signers.iter().map(|signer| signer.sign(&statement)));
        let certificate = self.keyring.join(&statement, (0..).map(MemberIndex).zip(&signatures));
        self.lane.extend(certificate.map(|certificate| LaneCertificate { tip, certificate }));
    }

    /// Gives a member a message, if there is one, and its turn.
    fn step(&mut self, me: MemberIndex, mail: Option<(MemberIndex, Message)>) {
        let ((engine, ordered), mut out) =
            (&mut self.engines[me.index()], Effects::new(WriteId(1)));
        mail.into_iter().for_each(|(from, message)| engine.handle(from, message, &mut out));
        let entries = self.lane.iter().map(|lane| lane.tip.entry());
        let pending = &entries.filter(|entry| !ordered.reaches(entry)).collect();
        let (round_time, absent, certified) = (Duration::from_millis(1), self.dead, &self.lane[..]);
        let view = View {
            pending,
            ordered,
            round_time,
            absent,
            unfit: MemberSet::default(),
            candidates: &[],
            certified,
            clock: 1,
            is_clock_guessed: false,
        };
        engine.poll(view, &mut Alarm::new(Instant::default()), &mut out);
        for effect in out.into_effects() {
            match effect {
                Effect::Send { to, message, .. } => {
                    self.wire.extend(to.without(absent).iter().map(|to| (me, to, message.clone())));
                }
                Effect::Decide(_, it) => {
                    it.cut.entries().iter().for_each(|&entry| ordered.raise(entry))
                }
                _ => {}
            }
        }
    }

    /// Runs until all is quiet, and returns what that took. Each of the leader's next `blocks` has a new batch.
    fn run(&mut self, mut blocks: usize) -> Cost {
        self.quorums().all().without(self.dead).iter().for_each(|member| self.step(member, None));
        while let Some((from, to, message)) = self.wire.pop_front() {
            let [in_lists, in_aggregates] = message.authenticators();
            if from != to {
                self.cost.messages += 1;
                self.cost.in_lists += in_lists;
                self.cost.in_aggregates += in_aggregates;
            } else if in_lists > 1 && blocks > 0 {
                blocks -= 1;
                self.write();
            }
            self.step(to, Some((from, message)));
        }
        let mut living = self.quorums().all().without(self.dead).iter();
        let last = self.lane.last().expect("something was written").tip.entry();
        assert!(
            living.all(|it| self.engines[it.index()].1.reaches(&last)),
            "not all have committed"
        );
        std::mem::take(&mut self.cost)
    }
}

impl Cost {
    fn beyond(self, other: Self) -> Self {
        Self {
            messages: self.messages - other.messages,
            in_lists: self.in_lists - other.in_lists,
            in_aggregates: self.in_aggregates - other.in_aggregates,
        }
    }
}

/// What one more decision costs while the leader is busy, and what it costs to replace a dead one.
pub fn census(members: usize, rule: CommitRule) -> [Cost; 2] {
    let mut assembly = Assembly::new(members, rule);
    let write = |assembly: &mut Assembly, more| {
        assembly.write();
        assembly.run(more)
    };
    let [_, one, two] = [0, 0, 1].map(|more| write(&mut assembly, more));
    assembly.dead.insert(MemberIndex(0));
    let [with_change, without] = [0, 0].map(|more| write(&mut assembly, more));
    [two.beyond(one), with_change.beyond(without)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A proposal has its own signature and two certificates, and a vote one signature.
    #[test]
    fn with_aggregates_a_decision_costs_four_signatures_for_each_member() {
        for members in [4, 7, 32] {
            let ([decision, change], others) = (census(members, CommitRule::TwoChain), members - 1);
            assert_eq!((decision.messages, decision.in_aggregates), (2 * others, 4 * others));
            assert_eq!(change.messages, others * (others - 1));
        }
    }
}
