//! Groups the routine messages that nobody is waiting for.
//!
//! Of three members a write needs only two: the leader, and the write's origin or else the next in
//! line. Messages to the third may wait for up to a millisecond, so that it gets several at a time,
//! and wakes and syncs that much less often. The leader's own vote may likewise wait for its next
//! proposal, unless the receiver has a client that waits for the decision. A read needs only two
//! members as well, so its question to the third waits too.
//!
//! If one of the two stumbles, a request takes that millisecond longer. While one of them is slow, or
//! any member is absent, nothing is held back.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Instant, MemberIndex, MemberSet, QuorumConfig, Urgency};

use crate::interface::Priority;
use crate::ordering::peers::ClusterHealth;

const DELAY: Duration = Duration::from_millis(1);

/// Grouping saves nothing once there is this much.
const HELD_BYTES_MAX: usize = 16 << 10;

/// An encoded message that is free to leave.
#[derive(Clone, Debug)]
pub(crate) struct Outgoing {
    pub(crate) bytes: Bytes,
    pub(crate) urgency: Urgency,
    pub(crate) priority: Priority,
}

/// The messages that wait for one peer.
#[derive(Clone, Debug, Default)]
struct Queue {
    messages: Vec<Outgoing>,
    bytes: usize,
    /// The highest among them.
    urgency: Urgency,
    /// When the first was considered for sending.
    since: Option<Instant>,
    /// When the peer last sent a batch or asked for a read index, for which a client of its waits.
    asked: Option<Instant>,
}

impl Queue {
    fn drain(&mut self) -> impl Iterator<Item = Outgoing> {
        self.bytes = 0;
        self.urgency = Urgency::default();
        self.since = None;
        self.messages.drain(..)
    }
}

/// Holds each peer's messages, in order, until they must leave.
#[derive(Debug)]
pub(crate) struct Coalescer {
    quorums: QuorumConfig,
    /// The queues, by member index.
    queues: Vec<Queue>,
}

impl Coalescer {
    pub(crate) fn new(quorums: QuorumConfig, peers: usize) -> Self {
        Self { quorums, queues: vec![Queue::default(); peers] }
    }

    pub(crate) fn push(&mut self, to: MemberSet, message: &Outgoing) {
        for peer in to.iter() {
            let queue = &mut self.queues[peer.index()];
            queue.bytes += message.bytes.len();
            queue.urgency = queue.urgency.max(message.urgency);
            queue.messages.push(message.clone());
        }
    }

    pub(crate) fn on_client_waiting_at(&mut self, peer: MemberIndex, now: Instant) {
        self.queues[peer.index()].asked = Some(now);
    }

    /// The most urgent kind of message that may wait for `peer`, if any.
    fn patience(
        &self,
        peer: MemberIndex,
        leader: Option<MemberIndex>,
        health: &ClusterHealth,
        now: Instant,
    ) -> Option<Urgency> {
        let quorums = self.quorums;
        let is_calm = quorums.others().without(health.reachable).is_empty()
            && health.slow.without(peer).is_empty();
        let leader = leader.filter(|_| quorums.size() == 3 && is_calm)?;
        let memory = DELAY + 2 * health.round_time;
        let is_idle =
            |peer: &MemberIndex| self.queues[peer.index()].asked.is_none_or(|at| now - at > memory);
        let idle: MemberSet = quorums.others().without(leader).iter().filter(is_idle).collect();
        let is_needed = idle == quorums.others() && quorums.ring_from(leader).nth(1) == Some(peer);
        idle.contains(peer).then_some(if is_needed { Urgency::Vote } else { Urgency::Routine })
    }

    /// Lets nothing wait.
    pub(crate) fn send_all(&mut self, mut send: impl FnMut(MemberIndex, Outgoing)) {
        for (peer, queue) in (0..).map(MemberIndex).zip(&mut self.queues) {
            queue.drain().for_each(|message| send(peer, message));
        }
    }

    /// Sends what may not wait.
    pub(crate) fn send_due(
        &mut self,
        leader: Option<MemberIndex>,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        mut send: impl FnMut(MemberIndex, Outgoing),
    ) {
        for peer in (0..self.queues.len() as u8).map(MemberIndex) {
            let Queue { ref messages, bytes, urgency, .. } = self.queues[peer.index()];
            if messages.is_empty() {
                continue;
            }
            let may_wait = bytes < HELD_BYTES_MAX
                && Some(urgency) <= self.patience(peer, leader, health, alarm.now());
            let queue = &mut self.queues[peer.index()];
            if !may_wait || alarm.is_due(*queue.since.get_or_insert(alarm.now()) + DELAY) {
                queue.drain().for_each(|message| send(peer, message));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant(1_000_000);
    const THIRD: MemberIndex = MemberIndex(2);

    /// The coalescer of the leader of three.
    struct Leader {
        coalescer: Coalescer,
        health: ClusterHealth,
    }

    impl Leader {
        fn new() -> Self {
            let quorums = QuorumConfig::new(0, 3);
            let health = ClusterHealth::calm(quorums.others(), Duration::from_micros(300));
            Self { coalescer: Coalescer::new(quorums, 3), health }
        }

        fn push(&mut self, text: &'static str, urgency: Urgency) {
            let message = Outgoing { bytes: text.into(), urgency, priority: Priority::Urgent };
            self.coalescer.push(self.coalescer.quorums.others(), &message);
        }

        /// Each message that leaves at `now`, behind its receiver's index.
        fn sent_at(&mut self, now: Instant) -> Vec<String> {
            let mut sent = Vec::new();
            let send = |to: MemberIndex, message: Outgoing| {
                sent.push(format!("{}{}", to.0, message.bytes.escape_ascii()));
            };
            self.coalescer.send_due(Some(MemberIndex(0)), &self.health, &mut Alarm::new(now), send);
            sent
        }
    }

    #[test]
    fn a_proposal_goes_at_once_to_the_member_that_a_quorum_needs_and_soon_to_the_other() {
        let mut leader = Leader::new();
        leader.push("a", Urgency::Routine);
        assert_eq!(leader.sent_at(START), ["1a"]);
        leader.push("b", Urgency::Vote);
        assert_eq!(leader.sent_at(START), [""; 0]);
        assert_eq!(leader.sent_at(START + DELAY), ["1b", "2a", "2b"]);
    }

    #[test]
    fn the_third_member_gets_a_proposal_at_once_only_if_one_of_the_other_two_is_slow() {
        for (slow, sent) in [(0, &["1a", "2a"][..]), (1, &["1a", "2a"]), (2, &["1a"])] {
            let mut leader = Leader::new();
            leader.health.slow = MemberIndex(slow).into();
            leader.push("a", Urgency::Routine);
            assert_eq!(leader.sent_at(START), sent, "member {slow} is slow");
        }
    }

    #[test]
    fn a_prompt_message_takes_those_before_it_along_in_order() {
        let mut leader = Leader::new();
        leader.push("a", Urgency::Vote);
        leader.push("b", Urgency::Prompt);
        assert_eq!(leader.sent_at(START), ["1a", "1b", "2a", "2b"]);
    }

    #[test]
    fn nothing_waits_for_a_member_whose_client_does_nor_while_one_is_gone() {
        let mut leader = Leader::new();
        leader.coalescer.on_client_waiting_at(THIRD, START);
        leader.push("a", Urgency::Vote);
        assert_eq!(leader.sent_at(START), ["2a"]);
        leader.health.reachable = MemberIndex(1).into();
        assert_eq!(leader.sent_at(START), ["1a"]);
    }
}
