//! Every member's lanes: SADL, from "RACS and SADL: Towards Robust SMR in the Wide-Area Network".
//!
//! The paper has one batch in flight per origin and assumes that members never restart. Here
//! members acknowledge their synced prefix, which allows a window, and each boot opens a new lane,
//! so an origin may send a batch that its own disk does not have yet. Where members may lie, an
//! origin has one lane for an epoch and syncs first; `vouching` then certifies it.

mod chain;
mod lane;
mod proving;
mod punctuality;
#[cfg(test)]
mod tests;
mod vouching;

use std::collections::BTreeMap;

use hedgerow_consensus::{
    Alarm, Cut, CutEntry, Height, Instant, LaneId, MemberId, Position, Seat, Tip,
};

pub(crate) use self::chain::Links;
use self::chain::UNAPPLIED_BATCHES_MAX;
use self::lane::Lane;
pub(crate) use self::vouching::{Claim, Vouch, Vouching};
use crate::Limits;
use crate::batch::Batch;
use crate::journal::{Journal, Record};
use crate::peers::Weather;
use crate::post::Post;
use crate::wire::{Fetch, LaneReport, Message};

const DUPLICATE_BYTES_HARMLESS: usize = 4 << 10;

#[derive(Debug)]
pub(crate) struct Lanes {
    seat: Seat,
    limits: Limits,
    is_chained: bool,
    lanes: BTreeMap<LaneId, Lane>,
    applied: Cut,
    ordered: Cut,
}

/// A batch in the log whose predecessor is neither there nor in the snapshot.
#[derive(Debug)]
pub(crate) struct Gap;

fn is_closed(applied: &Cut, id: LaneId) -> bool {
    applied.entry(id.member).is_some_and(|entry| entry.lane.incarnation > id.incarnation)
}

impl Lanes {
    pub(crate) fn new(seat: Seat, limits: Limits, is_chained: bool) -> Self {
        let (applied, ordered) = Default::default();
        Self { seat, limits, is_chained, lanes: BTreeMap::new(), applied, ordered }
    }

    /// The furthest that any applied cut reaches.
    pub(crate) fn applied(&self) -> &Cut {
        &self.applied
    }

    /// The furthest that any decided cut reaches.
    pub(crate) fn ordered(&self) -> &Cut {
        &self.ordered
    }

    fn open_lane(&mut self, id: LaneId) -> Option<&mut Lane> {
        let is_possible = !self.is_chained || id == Tip::lane_of(id.member);
        let blank = || Lane::new(self.is_chained);
        (is_possible && !is_closed(&self.applied, id))
            .then(|| self.lanes.entry(id).or_insert_with(blank))
    }

    fn open_lanes(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        let open = self.lanes.iter().filter(|(id, _)| !is_closed(&self.applied, **id));
        open.map(|(&id, lane)| (id, lane))
    }

    pub(crate) fn applied_height(&self, id: LaneId) -> Height {
        self.applied.entry(id.member).filter(|entry| entry.lane == id).map_or(0, |at| at.height)
    }

    pub(crate) fn certified_height(&self, id: LaneId) -> Height {
        self.lanes.get(&id).map_or(0, Lane::certified)
    }

    pub(crate) fn held_height(&self, id: LaneId) -> Height {
        self.lanes.get(&id).map_or(0, Lane::held)
    }

    pub(crate) fn stored_height(&self, id: LaneId) -> Height {
        self.lanes.get(&id).map_or(0, |lane| lane.stored.synced())
    }

    pub(crate) fn is_chained(&self) -> bool {
        self.is_chained
    }

    pub(crate) fn batches_after(&self, id: LaneId, height: Height) -> impl Iterator<Item = &Batch> {
        let lane = self.lanes.get(&id).into_iter();
        lane.flat_map(move |lane| lane.batches_from(height.saturating_add(1)))
    }

    /// Whether `entry` could be applied now. What does nothing counts as held.
    pub(crate) fn holds(&self, entry: &CutEntry) -> bool {
        self.applied.reaches(entry)
            || self.lanes.get(&entry.lane).is_some_and(|lane| lane.usable() >= entry.height)
    }

    /// Whether the origin of `id` may seal another batch.
    pub(crate) fn has_window(&self, id: LaneId) -> bool {
        self.lanes.get(&id).is_none_or(|lane| {
            lane.unapplied_bytes() < self.limits.lane_window_bytes
                && (!self.is_chained || lane.held() - lane.applied() < UNAPPLIED_BATCHES_MAX / 2)
        })
    }

    /// Holds and logs a batch if it is the next of its lane, and there is room.
    pub(crate) fn accept(
        &mut self,
        id: LaneId,
        height: Height,
        batch: Batch,
        now: Instant,
        journal: &mut Journal,
    ) {
        let room = self.room();
        if let Some(lane) = self.open_lane(id)
            && height == lane.held() + 1
            && lane.has_room(room)
        {
            lane.log(id, batch, now, journal);
        }
    }

    /// No cut spans more than an origin's window, so the next one to apply always fits.
    fn room(&self) -> usize {
        2 * self.limits.lane_window_bytes
    }

    /// Takes a batch from the log.
    pub(crate) fn recover(&mut self, id: LaneId, height: Height, batch: Batch) -> Result<(), Gap> {
        let Some(lane) = self.open_lane(id) else { return Ok(()) };
        // A later record replaces one that turned out not to be certified.
        if height > lane.usable() && lane.batches_from(height).next() != Some(&batch) {
            lane.rewind(height - 1);
        }
        if height == lane.held() + 1 {
            lane.push(batch);
            lane.stored.raise_synced(height);
        }
        (height <= lane.held()).then_some(()).ok_or(Gap)
    }

    /// Acknowledges what the last sync covered.
    pub(crate) fn on_synced(&mut self, journal: &Journal, post: &mut Post) {
        let seat = self.seat;
        for (&id, lane) in &mut self.lanes {
            let (rose, height) = (lane.stored.settle(journal), lane.stored.synced());
            if self.is_chained {
                continue;
            }
            lane.acknowledge(seat, seat.me(), height);
            if rose && seat.is_voter() && id.member != seat.me() && height > lane.certified() {
                post.send(id.member, Message::Stored { lane: id, height });
            }
        }
    }

    pub(crate) fn on_stored(&mut self, from: MemberId, id: LaneId, height: Height) {
        let seat = self.seat;
        self.open_lane(id).into_iter().for_each(|lane| lane.acknowledge(seat, from, height));
    }

    pub(crate) fn on_certified(&mut self, id: LaneId, height: Height) {
        self.open_lane(id).into_iter().for_each(|lane| lane.certify(height));
    }

    /// Notes that `from` holds the lane up to `height`, and can be asked for it.
    pub(crate) fn on_seen(&mut self, from: MemberId, id: LaneId, height: Height) {
        if let Some(lane) = self.open_lane(id) {
            lane.held_by[from.index()] = height.max(lane.held_by[from.index()]);
        }
    }

    /// Call it before any of a message's batches is accepted.
    pub(crate) fn on_arrival(
        &mut self,
        id: LaneId,
        first: Height,
        batches: &[Batch],
        now: Instant,
    ) {
        let Some(lane) = self.open_lane(id) else { return };
        let known = (first..=lane.held()).zip(batches).map(|(_, batch)| batch.weight());
        if known.sum::<usize>() > DUPLICATE_BYTES_HARMLESS {
            lane.chase.on_duplicate(now);
        }
    }

    pub(crate) fn on_fetched(&mut self, id: LaneId) {
        self.open_lane(id).into_iter().for_each(|lane| lane.chase.on_answer());
    }

    /// A cut is decided only after a quorum has synced it, and so its batches too.
    pub(crate) fn on_decided(&mut self, cut: &Cut) {
        for &entry in cut.entries() {
            self.ordered.raise(entry);
            self.on_certified(entry.lane, entry.height);
        }
    }

    pub(crate) fn reports(&self) -> Vec<LaneReport> {
        let report = |(id, lane): (LaneId, &Lane)| LaneReport {
            lane: id,
            held: lane.held(),
            stored: lane.stored.synced(),
            certified: lane.certified(),
        };
        self.open_lanes().map(report).collect()
    }

    pub(crate) fn on_reports(&mut self, from: MemberId, reports: &[LaneReport]) {
        self.lanes.values_mut().for_each(|lane| lane.held_by[from.index()] = 0);
        for report in reports {
            self.on_seen(from, report.lane, report.held);
            if !self.is_chained {
                self.on_certified(report.lane, report.certified);
                self.on_stored(from, report.lane, report.stored);
            }
        }
    }

    /// The cut to propose.
    pub(crate) fn pending(&mut self, now: Instant, weather: &Weather) -> Cut {
        let entries = self.lanes.iter_mut().map(|(&id, lane)| {
            let height = lane.proposable(now, weather.round_time);
            CutEntry { lane: id, height, certified: height <= lane.certified() }
        });
        entries.filter(|entry| entry.height > 0 && !self.ordered.reaches(entry)).collect()
    }

    /// Asks for batches that are missing.
    pub(crate) fn fetch(
        &mut self,
        applied: Position,
        weather: &Weather,
        alarm: &mut Alarm,
        post: &mut Post,
    ) {
        if self.is_chained {
            return self.fetch_proven(applied, weather, alarm, post);
        }
        let room = self.room();
        for (&id, lane) in &mut self.lanes {
            if !weather.reachable.contains(id.member) {
                lane.chase.lose_patience();
            }
            let holders = lane.holders(weather.reachable);
            if holders.is_empty() || is_closed(&self.applied, id) || lane.unapplied_bytes() >= room
            {
                lane.chase.rest();
            } else if let Some(holder) = lane.chase.poll(lane.held(), holders, weather, alarm) {
                let first = lane.held() + 1;
                post.send(holder, Message::Fetch(Fetch::Batches { lane: id, first, applied }));
            }
        }
    }

    /// One page of batches from `first` on; empty if this member cannot serve that one.
    pub(crate) fn page(&self, id: LaneId, first: Height) -> Vec<Batch> {
        let mut bytes = 0;
        let fits = |batch: &&Batch| {
            let fits = bytes < self.limits.page_bytes;
            bytes += batch.weight();
            fits
        };
        // After a crash an origin would put other batches in the place of those that it has not synced.
        let is_own = self.is_chained && id.member == self.seat.me();
        let last = if is_own { self.stored_height(id) } else { Height::MAX };
        let batches = self.batches_after(id, first - 1).zip(first..=last);
        batches.map(|(batch, _)| batch).take_while(fits).cloned().collect()
    }

    /// Runs the cut's next batch: each lane up to its height, in member order. Returns `None` if
    /// there is none left. All of the cut must be held.
    pub(crate) fn apply_next<T>(
        &mut self,
        cut: &Cut,
        run: impl FnOnce(LaneId, Height, &Batch) -> T,
    ) -> Option<T> {
        let &entry = cut.entries().iter().find(|entry| !self.applied.reaches(entry))?;
        let lane = self.lanes.get_mut(&entry.lane).expect("the cut is held");
        let (height, batch) = lane.apply_next();
        let result = run(entry.lane, height, batch);
        self.raise_applied(CutEntry { height, ..entry });
        Some(result)
    }

    pub(crate) fn has_applied(&self, cut: &Cut) -> bool {
        cut.entries().iter().all(|entry| self.applied.reaches(entry))
    }

    pub(crate) fn unapplied_bytes(&self) -> usize {
        self.open_lanes().map(|(_, lane)| lane.unapplied_bytes()).sum()
    }

    fn raise_applied(&mut self, entry: CutEntry) {
        self.applied.raise(CutEntry { certified: true, ..entry });
        let first = LaneId { incarnation: 0, ..entry.lane };
        self.lanes.range_mut(first..entry.lane).for_each(|(_, older)| older.close());
    }

    /// Forgets the batches of a cut that was applied and that no peer needs.
    pub(crate) fn trim(&mut self, cut: &Cut) {
        for entry in cut.entries() {
            self.lanes.entry(entry.lane).and_modify(|lane| lane.trim(entry.height));
        }
        self.lanes.retain(|&id, lane| !lane.is_empty() || !is_closed(&self.applied, id));
    }

    /// Takes the heights of a snapshot. Batches beyond them stay, since they were vouched for.
    pub(crate) fn skip_to(&mut self, applied: &Cut, tips: &[Tip]) {
        self.on_decided(applied);
        for &entry in applied.entries() {
            let digest =
                tips.iter().find(|tip| tip.member == entry.lane.member).map(|it| it.digest);
            self.open_lane(entry.lane)
                .into_iter()
                .for_each(|lane| lane.skip_to(entry.height, digest));
            self.raise_applied(entry);
        }
        self.lanes.retain(|&id, _| !is_closed(&self.applied, id));
    }

    /// Every batch that a snapshot of the present state would not cover.
    pub(crate) fn live_records(&self) -> impl Iterator<Item = Record> {
        self.open_lanes().flat_map(|(id, lane)| {
            let first = lane.applied() + 1;
            let numbered = (first..).zip(lane.batches_from(first));
            numbered.map(move |(height, batch)| Record::Batch(id, height, batch.clone()))
        })
    }
}
