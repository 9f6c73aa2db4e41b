//! This member's own lane: its clients' commands, from their arrival until they are delivered.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Cut, Height, Instant, LaneId, Pace};
use hedgerow_machine::{LogTime, RequestError};

use super::lanes::Lanes;
use super::log::Callers;
use super::peers::ClusterHealth;
use super::seams::Certifier;
use super::services::{Outbox, Services};
use crate::interface::RequestId;
use crate::protocol::{Batch, Command, Control, encode};

/// While its lane has not been ordered any further for this long, a member seals nothing more. Its
/// commands can then still fail as not executed, and the stall shows as a gap in log time, which
/// etcd's leases do not count.
const STALL: Duration = Duration::from_millis(500);
const STALL_ROUND_TRIPS: u32 = 8;

/// A command that is in no batch yet.
#[derive(Debug)]
struct Queued {
    caller: Option<RequestId>,
    command: Command<Bytes>,
    arrived: Instant,
}

/// A batch that has left, and whose callers still wait.
#[derive(Debug)]
struct Awaited {
    height: Height,
    batch: Batch,
    callers: Callers,
    arrived: Instant,
}

/// This member's lane in one epoch.
#[derive(Clone, Copy, Debug)]
pub(super) struct OwnLane {
    pub(super) id: LaneId,
    /// Its height when this boot took it up.
    pub(super) opened_at: Height,
    /// Whether the epoch is of a version that this release only replays. Only control commands go
    /// then, and log time stands still, so that nothing new happens under that version's rules.
    pub(super) is_migrating: bool,
}

/// Packs commands into batches, and keeps their callers until those are delivered.
#[derive(Debug)]
pub(super) struct Batcher {
    lane: OwnLane,
    queue: VecDeque<Queued>,
    awaited: VecDeque<Awaited>,
    queued_bytes: usize,
    sealed: Height,
    /// How far the lane is ordered, and since when it has waited there.
    ordered: Height,
    waiting_since: Instant,
    wants_tick: bool,
    pace: Pace,
}

impl Batcher {
    pub(super) fn new(lane: OwnLane) -> Self {
        Self {
            lane,
            queue: VecDeque::new(),
            awaited: VecDeque::new(),
            queued_bytes: 0,
            sealed: lane.opened_at,
            ordered: 0,
            waiting_since: Instant::default(),
            // An empty first batch closes the lanes of earlier boots, and once it has been
            // delivered this member knows that it has caught up.
            wants_tick: true,
            pace: Pace::new(2),
        }
    }

    pub(super) fn lane(&self) -> LaneId {
        self.lane.id
    }

    pub(super) fn sealed(&self) -> Height {
        self.sealed
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    fn may_send(&self, command: &Command<Bytes>) -> bool {
        !self.lane.is_migrating || matches!(command, Command::Control(_))
    }

    /// How much of its lane has been delivered.
    pub(super) fn delivered(&self, lanes: &Lanes) -> Height {
        lanes.delivered().height_of(self.lane.id)
    }

    /// Whether a batch of this boot has been delivered, under a version that serves clients.
    pub(super) fn has_run(&self, lanes: &Lanes) -> bool {
        !self.lane.is_migrating && self.delivered(lanes) > self.lane.opened_at
    }

    /// Whether a batch is on its way through the log, or about to be.
    pub(super) fn is_busy(&self, lanes: &Lanes) -> bool {
        self.wants_tick || !self.queue.is_empty() || self.sealed > self.delivered(lanes)
    }

    pub(super) fn enqueue(
        &mut self,
        caller: Option<RequestId>,
        command: Command<Bytes>,
        now: Instant,
    ) {
        self.queued_bytes += Batch::packed_len(&command);
        let place = match self.lane.is_migrating && self.may_send(&command) {
            true => self.queue.partition_point(|queued| self.may_send(&queued.command)),
            false => self.queue.len(),
        };
        self.queue.insert(place, Queued { caller, command, arrived: now });
    }

    pub(super) fn enqueue_control(
        &mut self,
        caller: Option<RequestId>,
        control: &Control,
        now: Instant,
    ) {
        self.enqueue(caller, Command::Control(encode(control).into()), now);
    }

    /// Has a batch sealed even if no command waits, so that log time advances. Returns its height.
    pub(super) fn tick(&mut self) -> Height {
        self.wants_tick = true;
        self.sealed + 1
    }

    /// Seals and sends what may go. Without a quorum nothing does, so that commands can still
    /// fail as not executed.
    pub(super) fn seal(
        &mut self,
        lanes: &mut Lanes,
        certifier: &mut dyn Certifier,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        let lane = self.lane.id;
        self.sealed = lanes.held_height(lane);
        if self.is_stalled(lanes, health, alarm.now()) {
            return;
        }
        while (self.wants_tick || self.queue.front().is_some_and(|it| self.may_send(&it.command)))
            && health.has_quorum
            && certifier.has_window(lanes, lane)
            && !services.journal.is_full()
        {
            let full_count = self.count_of_full_batch(services.limits.batch_bytes);
            let in_flight = (self.sealed - self.delivered(lanes)) as usize;
            if full_count.is_none() && !self.pace.admit(in_flight, health.round_time, alarm) {
                break;
            }
            let sendable = || self.queue.partition_point(|queued| self.may_send(&queued.command));
            let time = if self.lane.is_migrating { LogTime::default() } else { health.clock };
            let batch = self.take_batch(full_count.unwrap_or_else(sendable), time);
            certifier.on_sealed(lanes, lane, batch, services);
        }
    }

    fn is_stalled(&mut self, lanes: &Lanes, health: &ClusterHealth, now: Instant) -> bool {
        let ordered = lanes.ordered().height_of(self.lane.id).max(self.lane.opened_at);
        if ordered > self.ordered || ordered >= self.sealed {
            self.ordered = ordered;
            self.waiting_since = now;
        }
        now - self.waiting_since > STALL + STALL_ROUND_TRIPS * health.round_trip
    }

    /// How many of the queued commands fill a batch, if enough wait.
    fn count_of_full_batch(&self, batch_bytes: usize) -> Option<usize> {
        let mut bytes = 0;
        let mut sendable = self.queue.iter().take_while(|queued| self.may_send(&queued.command));
        let last = sendable.position(|queued| {
            bytes += Batch::packed_len(&queued.command);
            bytes >= batch_bytes
        });
        last.map(|last| last + 1)
    }

    /// Makes the lane's next batch of the first `count` commands.
    fn take_batch(&mut self, count: usize, time: LogTime) -> Batch {
        let commands = self.queue.range(..count).map(|queued| &queued.command);
        self.queued_bytes -= commands.clone().map(Batch::packed_len).sum::<usize>();
        let batch = Batch::new(time, commands);
        self.sealed += 1;
        self.wants_tick = false;
        if let Some(arrived) = self.queue.range(..count).next().map(|oldest| oldest.arrived) {
            let callers = self.queue.drain(..count).map(|queued| queued.caller).collect();
            self.awaited.push_back(Awaited {
                height: self.sealed,
                batch: batch.clone(),
                callers,
                arrived,
            });
        }
        batch
    }

    /// The callers of a batch that is being delivered; none if it is another's, or they gave up.
    pub(super) fn take_callers(&mut self, lane: LaneId, height: Height) -> Callers {
        let is_it = |awaited: &mut Awaited| lane == self.lane.id && awaited.height == height;
        self.awaited.pop_front_if(is_it).map(|awaited| awaited.callers).unwrap_or_default()
    }

    /// Opens a lane in the next epoch. `ran` is how much of each lane the last one ran. The batches
    /// beyond that never will run there, so their commands go first.
    ///
    /// Without `ran`, a snapshot has skipped the end of that epoch, so nobody knows which ran.
    pub(super) fn move_to(&mut self, lane: OwnLane, ran: Option<&Cut>, outbox: &mut Outbox) {
        let last_run = ran.map_or(Height::MAX, |ran| ran.height_of(self.lane.id));
        self.abandon(|sent| sent.height <= last_run, outbox);
        let Self { awaited, queue, .. } = std::mem::replace(self, Self::new(lane));
        for Awaited { batch, callers, arrived, .. } in awaited {
            for (caller, command) in callers.into_iter().zip(batch.unpack()) {
                self.enqueue(caller, command, arrived);
            }
        }
        for Queued { caller, command, arrived } in queue {
            self.enqueue(caller, command, arrived);
        }
    }

    fn abandon(&mut self, mut is_lost: impl FnMut(&mut Awaited) -> bool, outbox: &mut Outbox) {
        while let Some(Awaited { callers, .. }) = self.awaited.pop_front_if(&mut is_lost) {
            for caller in callers {
                outbox.reply(caller, Err(RequestError::OutcomeUnknown));
            }
        }
    }

    /// Fails the commands that waited too long, and those whose replies a snapshot skipped.
    pub(super) fn give_up(
        &mut self,
        lanes: &Lanes,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        outbox: &mut Outbox,
    ) {
        let mut is_late = |arrived| alarm.is_due(arrived + health.patience);
        let delivered = self.delivered(lanes);
        self.abandon(|sent| sent.height <= delivered || is_late(sent.arrived), outbox);
        while let Some(queued) = self.queue.pop_front_if(|queued| is_late(queued.arrived)) {
            self.queued_bytes -= Batch::packed_len(&queued.command);
            outbox.reply(queued.caller, Err(RequestError::NotExecuted));
        }
    }
}

#[cfg(test)]
mod tests;
