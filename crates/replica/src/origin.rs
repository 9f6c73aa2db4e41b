//! This member's own lane: its clients' commands, from arrival to reply.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, CutEntry, Height, Instant, LaneId, Pace, Seat};

use crate::batch::{Batch, Command};
use crate::journal::Journal;
use crate::lanes::Lanes;
use crate::peers::Weather;
use crate::post::Post;
use crate::wire::Message;
use crate::{LogTime, RequestError, RequestId, Version};

/// While its lane has not been ordered any further for this long, an origin seals nothing more. Its
/// commands can then still fail as not executed, and the stall shows as a gap in log time, which
/// etcd's leases do not count.
const STALL: Duration = Duration::from_millis(500);
const STALL_ROUND_TRIPS: u32 = 8;

#[derive(Debug)]
struct Queued {
    id: RequestId,
    command: Command<Bytes>,
    arrived: Instant,
}

/// A batch that has left, and whose clients still wait.
#[derive(Debug)]
struct Awaited {
    height: Height,
    batch: Batch,
    clients: Vec<RequestId>,
    arrived: Instant,
}

#[derive(Debug)]
pub(crate) struct Origin {
    seat: Seat,
    lane: LaneId,
    batch_bytes: usize,
    queue: VecDeque<Queued>,
    awaited: VecDeque<Awaited>,
    queued_bytes: usize,
    /// The lane's height when this boot took it up.
    opened_at: Height,
    sealed: Height,
    announced: Height,
    /// How far the lane is ordered, and since when it has waited there.
    ordered: Height,
    waiting_since: Instant,
    wants_tick: bool,
    /// Whether the epoch is of an earlier version. Only control commands go then, and log time
    /// stands still, so that nothing new happens under that version's rules.
    is_upgrading: bool,
    pace: Pace,
}

impl Origin {
    pub(crate) fn new(
        seat: Seat,
        (lane, lanes): (LaneId, &Lanes),
        version: Version,
        batch_bytes: usize,
    ) -> Self {
        Self {
            seat,
            lane,
            batch_bytes,
            queue: VecDeque::new(),
            awaited: VecDeque::new(),
            queued_bytes: 0,
            opened_at: lanes.held_height(lane),
            sealed: lanes.held_height(lane),
            announced: 0,
            ordered: 0,
            waiting_since: Instant::default(),
            // An empty first batch closes the lanes of earlier boots, and once it has been
            // applied this member knows that it has caught up.
            wants_tick: true,
            is_upgrading: version < Version::LATEST,
            pace: Pace::new(2),
        }
    }

    pub(crate) fn lane(&self) -> LaneId {
        self.lane
    }

    pub(crate) fn sealed(&self) -> Height {
        self.sealed
    }

    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub(crate) fn is_upgrading(&self) -> bool {
        self.is_upgrading
    }

    fn may_send(&self, command: &Command<Bytes>) -> bool {
        !self.is_upgrading || matches!(command, Command::Control(_))
    }

    /// Whether a batch of this boot has been applied under the latest version.
    pub(crate) fn has_run(&self, lanes: &Lanes) -> bool {
        !self.is_upgrading && lanes.applied_height(self.lane) > self.opened_at
    }

    /// Whether a batch is on its way through the log, or about to be.
    pub(crate) fn is_busy(&self, lanes: &Lanes) -> bool {
        self.wants_tick || !self.queue.is_empty() || self.sealed > lanes.applied_height(self.lane)
    }

    pub(crate) fn enqueue(&mut self, id: RequestId, command: Command<Bytes>, now: Instant) {
        self.queued_bytes += Batch::packed_len(&command);
        let place = match self.is_upgrading && self.may_send(&command) {
            true => self.queue.partition_point(|queued| self.may_send(&queued.command)),
            false => self.queue.len(),
        };
        self.queue.insert(place, Queued { id, command, arrived: now });
    }

    /// Has a batch sealed even if no command waits, and returns its height.
    pub(crate) fn tick(&mut self) -> Height {
        self.wants_tick = true;
        self.sealed + 1
    }

    /// Seals and sends what may go. Without a quorum nothing does, so that commands can still
    /// fail as not executed.
    pub(crate) fn seal(
        &mut self,
        weather: &Weather,
        lanes: &mut Lanes,
        journal: &mut Journal,
        alarm: &mut Alarm,
        post: &mut Post,
    ) {
        let lane = self.lane;
        self.sealed = lanes.held_height(lane);
        if self.is_stalled(lanes, weather, alarm.now()) {
            return;
        }
        while (self.wants_tick || self.queue.front().is_some_and(|it| self.may_send(&it.command)))
            && weather.has_quorum
            && lanes.has_window(lane)
            && !journal.is_full()
        {
            let (count, full) = self.next_batch();
            let in_flight = (self.sealed - lanes.applied_height(lane)) as usize;
            if !full && !self.pace.admit(in_flight, weather.round_time, alarm) {
                break;
            }
            let commands = self.queue.range(..count).map(|queued| &queued.command);
            self.queued_bytes -= commands.clone().map(Batch::packed_len).sum::<usize>();
            let time = if self.is_upgrading { LogTime::default() } else { weather.clock };
            let batch = Batch::new(time, commands);
            (self.sealed, self.wants_tick) = (self.sealed + 1, false);
            if let Some(arrived) = self.queue.range(..count).next().map(|oldest| oldest.arrived) {
                let clients = self.queue.drain(..count).map(|queued| queued.id).collect();
                let (height, batch) = (self.sealed, batch.clone());
                self.awaited.push_back(Awaited { height, batch, clients, arrived });
            }
            if !lanes.is_chained() {
                let (first, batches) = (self.sealed, vec![batch.clone()]);
                let message = Message::Batches { lane, first, batches, fetched: false };
                post.send(self.seat.others(), message);
            }
            lanes.accept(lane, self.sealed, batch, alarm.now(), journal);
        }
    }

    fn is_stalled(&mut self, lanes: &Lanes, weather: &Weather, now: Instant) -> bool {
        let entry = lanes.ordered().entry(self.lane.member).filter(|entry| entry.lane == self.lane);
        let ordered = entry.map_or(0, |entry| entry.height).max(self.opened_at);
        if ordered > self.ordered || ordered >= self.sealed {
            (self.ordered, self.waiting_since) = (ordered, now);
        }
        now - self.waiting_since > STALL + STALL_ROUND_TRIPS * weather.round_trip
    }

    /// How many queued commands go into the next batch, and whether they fill it.
    fn next_batch(&self) -> (usize, bool) {
        let (mut count, mut bytes) = (0, 0);
        for queued in self.queue.iter().take_while(|queued| self.may_send(&queued.command)) {
            (count, bytes) = (count + 1, bytes + Batch::packed_len(&queued.command));
            if bytes >= self.batch_bytes {
                return (count, true);
            }
        }
        (count, false)
    }

    /// Tells the others of a certified height, unless a decision has told them already.
    pub(crate) fn announce(&mut self, lanes: &Lanes, post: &mut Post) {
        let (lane, height) = (self.lane, lanes.certified_height(self.lane));
        if height > self.announced && !lanes.is_chained() {
            self.announced = height;
            if !lanes.ordered().reaches(&CutEntry { lane, height, certified: true }) {
                post.send(self.seat.others(), Message::Certified { lane, height });
            }
        }
    }

    /// The clients of a batch that is being applied, one per command; none if they gave up.
    pub(crate) fn take_clients(&mut self, lane: LaneId, height: Height) -> Vec<RequestId> {
        let own = |awaited: &mut Awaited| (self.lane, awaited.height) == (lane, height);
        self.awaited.pop_front_if(own).map(|awaited| awaited.clients).unwrap_or_default()
    }

    /// Opens a lane in the next epoch. The batches that the `ended` one did not run never will
    /// there, so their commands go first.
    pub(crate) fn move_to(
        &mut self,
        seat: Seat,
        lane: (LaneId, &Lanes),
        version: Version,
        ended: &Lanes,
        post: &mut Post,
    ) {
        let applied = ended.applied_height(self.lane);
        self.abandon(|sent| sent.height <= applied, post);
        let mut queue = VecDeque::new();
        for Awaited { batch, clients, arrived, .. } in self.awaited.drain(..) {
            let requeue = |(id, command)| Queued { id, command, arrived };
            queue.extend(clients.into_iter().zip(batch.unpack()).map(requeue));
        }
        queue.append(&mut self.queue);
        *self = Self::new(seat, lane, version, self.batch_bytes);
        for Queued { id, command, arrived } in queue {
            self.enqueue(id, command, arrived);
        }
    }

    /// A snapshot has skipped the end of this epoch, and so which batches ran in it.
    pub(crate) fn abandon_all(&mut self, post: &mut Post) {
        self.abandon(|_| true, post);
    }

    fn abandon(&mut self, mut is_lost: impl FnMut(&mut Awaited) -> bool, post: &mut Post) {
        while let Some(Awaited { clients, .. }) = self.awaited.pop_front_if(&mut is_lost) {
            clients.into_iter().for_each(|id| post.reply(id, Err(RequestError::OutcomeUnknown)));
        }
    }

    /// Fails the commands that waited too long, and those whose replies a snapshot skipped.
    pub(crate) fn give_up(
        &mut self,
        weather: &Weather,
        lanes: &Lanes,
        alarm: &mut Alarm,
        post: &mut Post,
    ) {
        let mut is_late = |arrived| alarm.is_due(arrived + weather.patience);
        let applied = lanes.applied_height(self.lane);
        self.abandon(|sent| sent.height <= applied || is_late(sent.arrived), post);
        while let Some(queued) = self.queue.pop_front_if(|queued| is_late(queued.arrived)) {
            self.queued_bytes -= Batch::packed_len(&queued.command);
            post.reply(queued.id, Err(RequestError::NotExecuted));
        }
    }
}
