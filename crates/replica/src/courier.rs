//! Groups the routine messages that nobody is waiting for.
//!
//! Of three members a write needs two: the leader, and its origin or else the next in line. The
//! third gets batches, proposals and votes up to a millisecond late, several at a time, and so
//! wakes and syncs that much less often. If one of the two stumbles, a write takes that much
//! longer; if one is slow or absent, nothing is held back.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Instant, MemberId, MemberSet, Seat};

use crate::Priority;
use crate::peers::Weather;
use crate::wire::Letter;

const DELAY: Duration = Duration::from_millis(1);

/// Grouping saves nothing once there is this much.
const HELD_BYTES_MAX: usize = 16 << 10;

/// A member is slow if its round takes more than this many times a quorum's.
const SLOW_FACTOR: u32 = 3;

#[derive(Clone, Debug, Default)]
struct Bag {
    messages: Vec<(Bytes, Priority)>,
    bytes: usize,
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

    fn bystanders(&self, leader: Option<MemberId>, weather: &Weather, now: Instant) -> MemberSet {
        let seat = self.seat;
        let is_calm = seat.others().without(weather.reachable).is_empty()
            && weather.slowest_round_time <= SLOW_FACTOR * weather.round_time;
        let Some(leader) = leader.filter(|_| seat.size() == 3 && is_calm) else {
            return MemberSet::default();
        };
        let memory = DELAY + 2 * weather.round_time;
        let is_idle =
            |peer: &MemberId| self.bags[peer.index()].asked.is_none_or(|at| now - at > memory);
        let idle: MemberSet = seat.others().without(leader).iter().filter(is_idle).collect();
        match seat.ring_from(leader).nth(1) {
            Some(next_in_line) if idle == seat.others() => idle.without(next_in_line),
            _ => idle,
        }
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
        let mut patient = self.bystanders(leader, weather, alarm.now());
        for Letter { to, bytes, is_routine, priority } in letters {
            if !is_routine {
                patient = patient.without(to);
            }
            for peer in to.iter() {
                let bag = &mut self.bags[peer.index()];
                if bag.messages.is_empty() {
                    bag.since = alarm.now();
                }
                bag.bytes += bytes.len();
                bag.messages.push((bytes.clone(), priority));
            }
        }
        for (peer, bag) in (0..).map(MemberId).zip(&mut self.bags) {
            let may_wait = patient.contains(peer) && bag.bytes < HELD_BYTES_MAX;
            if !bag.messages.is_empty() && (!may_wait || alarm.is_due(bag.since + DELAY)) {
                bag.bytes = 0;
                bag.messages.drain(..).for_each(|(bytes, priority)| send(peer, bytes, priority));
            }
        }
    }
}
