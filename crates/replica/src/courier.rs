//! Groups the routine messages that nobody is waiting for.
//!
//! Of three members a write needs two: the leader, and its origin or else the next in line. The
//! third gets batches, proposals and votes up to a millisecond late, several at a time, and so
//! wakes and syncs that much less often. Unless it is the origin, the second gets the leader's vote
//! with the next proposal. If one of the two stumbles, a write takes that much longer; if one is
//! slow or absent, nothing is held back.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Instant, MemberId, MemberSet, Seat, Urgency};

use crate::Priority;
use crate::peers::Weather;
use crate::post::Letter;

const DELAY: Duration = Duration::from_millis(1);

/// Grouping saves nothing once there is this much.
const HELD_BYTES_MAX: usize = 16 << 10;

/// A member is slow if its round takes more than this many times a quorum's.
const SLOW_FACTOR: u32 = 3;

#[derive(Clone, Debug, Default)]
struct Bag {
    messages: Vec<(Bytes, Priority)>,
    bytes: usize,
    /// The highest among them.
    urgency: Urgency,
    since: Instant,
    /// When the peer last sent a batch or a probe, for which a client of its waits.
    asked: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct Courier {
    seat: Seat,
    /// Indexed by member.
    bags: Vec<Bag>,
}

impl Courier {
    pub(crate) fn new(seat: Seat, peers: usize) -> Self {
        Self { seat, bags: vec![Bag::default(); peers] }
    }

    pub(crate) fn note_waiting(&mut self, peer: MemberId, now: Instant) {
        self.bags[peer.index()].asked = Some(now);
    }

    /// The most urgent kind of message that may wait for `peer`, if any.
    fn patience(
        &self,
        peer: MemberId,
        leader: Option<MemberId>,
        weather: &Weather,
        now: Instant,
    ) -> Option<Urgency> {
        let seat = self.seat;
        let is_calm = seat.others().without(weather.reachable).is_empty()
            && weather.slowest_round_time <= SLOW_FACTOR * weather.round_time;
        let leader = leader.filter(|_| seat.size() == 3 && is_calm)?;
        let memory = DELAY + 2 * weather.round_time;
        let is_idle =
            |peer: &MemberId| self.bags[peer.index()].asked.is_none_or(|at| now - at > memory);
        let idle: MemberSet = seat.others().without(leader).iter().filter(is_idle).collect();
        let is_needed = idle == seat.others() && seat.ring_from(leader).nth(1) == Some(peer);
        idle.contains(peer).then_some(if is_needed { Urgency::Vote } else { Urgency::Routine })
    }

    /// Lets nothing wait.
    pub(crate) fn deliver_all(
        &mut self,
        letters: impl Iterator<Item = Letter>,
        mut send: impl FnMut(MemberId, Bytes, Priority),
    ) {
        for (peer, bag) in (0..).map(MemberId).zip(&mut self.bags) {
            let messages = std::mem::take(bag).messages.into_iter();
            messages.for_each(|(bytes, priority)| send(peer, bytes, priority));
        }
        for Letter { to, bytes, priority, .. } in letters {
            to.iter().for_each(|peer| send(peer, bytes.clone(), priority));
        }
    }

    /// Sends what may not wait. Messages to one peer keep their order.
    pub(crate) fn deliver(
        &mut self,
        letters: impl Iterator<Item = Letter>,
        leader: Option<MemberId>,
        weather: &Weather,
        alarm: &mut Alarm,
        mut send: impl FnMut(MemberId, Bytes, Priority),
    ) {
        for Letter { to, bytes, urgency, priority } in letters {
            for peer in to.iter() {
                let bag = &mut self.bags[peer.index()];
                if bag.messages.is_empty() {
                    (bag.since, bag.bytes, bag.urgency) = (alarm.now(), 0, urgency);
                }
                (bag.bytes, bag.urgency) = (bag.bytes + bytes.len(), bag.urgency.max(urgency));
                bag.messages.push((bytes.clone(), priority));
            }
        }
        for peer in (0..self.bags.len()).map(|index| MemberId(index as u8)) {
            let Bag { ref messages, bytes, urgency, since, .. } = self.bags[peer.index()];
            let may_wait = || {
                bytes < HELD_BYTES_MAX
                    && Some(urgency) <= self.patience(peer, leader, weather, alarm.now())
            };
            if !messages.is_empty() && (!may_wait() || alarm.is_due(since + DELAY)) {
                let messages = self.bags[peer.index()].messages.drain(..);
                messages.for_each(|(bytes, priority)| send(peer, bytes, priority));
            }
        }
    }
}
