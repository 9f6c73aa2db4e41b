//! Every member's lanes: SADL, from "RACS and SADL: Towards Robust SMR in the Wide-Area Network".
//!
//! This module only holds the batches. A [`Certifier`](super::seams::Certifier) decides which to
//! take, and when a quorum has them.

mod lane;
mod punctuality;

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Cut, CutEntry, Height, Instant, LaneId, MemberIndex};

pub(crate) use self::lane::Lane;
use super::retry::Rotation;
use crate::config::Limits;
use crate::protocol::{Batch, LaneReport, Record};

/// The lanes of one epoch.
#[derive(Debug)]
pub(crate) struct Lanes {
    limits: Limits,
    rotation: Rotation,
    lanes: BTreeMap<LaneId, Lane>,
    delivered: Cut,
    ordered: Cut,
}

/// A batch whose turn has come.
pub(crate) struct NextBatch {
    pub(crate) lane: LaneId,
    pub(crate) height: Height,
    pub(crate) batch: Batch,
}

/// A lane is closed once a later one of the same member has been delivered from.
fn is_closed(delivered: &Cut, id: LaneId) -> bool {
    delivered.entry(id.member).is_some_and(|entry| entry.lane.incarnation > id.incarnation)
}

impl Lanes {
    pub(crate) fn new(limits: Limits, rotation: Rotation) -> Self {
        Self {
            limits,
            rotation,
            lanes: BTreeMap::new(),
            delivered: Cut::default(),
            ordered: Cut::default(),
        }
    }

    /// The furthest that any delivered batch reaches.
    pub(crate) fn delivered(&self) -> &Cut {
        &self.delivered
    }

    /// The furthest that any decided cut reaches.
    pub(crate) fn ordered(&self) -> &Cut {
        &self.ordered
    }

    /// The lane, if anything is known of it. It may be closed.
    pub(crate) fn get(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    /// The lane, which is made if it is new. `None` if it is closed.
    pub(crate) fn open(&mut self, id: LaneId) -> Option<&mut Lane> {
        let blank = || Lane::new(self.rotation);
        (!is_closed(&self.delivered, id)).then(|| self.lanes.entry(id).or_insert_with(blank))
    }

    fn iter_open(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        let open = self.lanes.iter().filter(|(id, _)| !is_closed(&self.delivered, **id));
        open.map(|(&id, lane)| (id, lane))
    }

    /// Every lane that is not closed.
    pub(crate) fn iter_open_mut(&mut self) -> impl Iterator<Item = (LaneId, &mut Lane)> {
        let open = self.lanes.iter_mut().filter(|(id, _)| !is_closed(&self.delivered, **id));
        open.map(|(&id, lane)| (id, lane))
    }

    pub(crate) fn held_height(&self, id: LaneId) -> Height {
        self.get(id).map_or(0, Lane::held)
    }

    pub(crate) fn stored_height(&self, id: LaneId) -> Height {
        self.get(id).map_or(0, Lane::stored)
    }

    pub(crate) fn certified_height(&self, id: LaneId) -> Height {
        self.get(id).map_or(0, Lane::certified)
    }

    /// Whether this member has the batches that `entry` names, or no longer needs them.
    pub(crate) fn holds(&self, entry: &CutEntry) -> bool {
        self.delivered.reaches(entry) || self.held_height(entry.lane) >= entry.height
    }

    /// Whether the origin of `id` may seal another batch.
    pub(crate) fn has_window(&self, id: LaneId) -> bool {
        self.get(id).is_none_or(|lane| lane.undelivered_bytes() < self.limits.lane_window_bytes)
    }

    /// How much of one lane may be undelivered here. No cut spans more than an origin's window, so
    /// the next one to deliver always fits.
    pub(crate) fn room_bytes(&self) -> usize {
        2 * self.limits.lane_window_bytes
    }

    /// A cut is decided only after a quorum has synced it, and so its batches too.
    pub(crate) fn on_decided(&mut self, cut: &Cut) {
        for &entry in cut.entries() {
            self.ordered.raise(entry);
            if let Some(lane) = self.open(entry.lane) {
                lane.certify(entry.height);
            }
        }
    }

    pub(crate) fn reports(&self) -> Vec<LaneReport> {
        let report = |(id, lane): (LaneId, &Lane)| LaneReport {
            lane: id,
            held: lane.held(),
            stored: lane.stored(),
            certified: lane.certified(),
        };
        self.iter_open().map(report).collect()
    }

    /// Every lane that has something to order. One that is punctual counts as far as it is held, and any
    /// other as far as it is certified.
    pub(crate) fn eager_cut(&mut self, now: Instant, round_time: Duration) -> Cut {
        let entries = self.lanes.iter_mut().map(|(&id, lane)| {
            let height = lane.proposable(now, round_time);
            CutEntry { lane: id, height, certified: height <= lane.certified() }
        });
        entries.filter(|entry| entry.height > 0 && !self.ordered.reaches(entry)).collect()
    }

    /// Forgets what `peer` was known to hold, since it may have restarted.
    pub(crate) fn forget_holdings_of(&mut self, peer: MemberIndex) {
        self.lanes.values_mut().for_each(|lane| lane.held_by[peer.index()] = 0);
    }

    /// One page of the batches from `first` to `last`; empty if this member cannot serve the first.
    pub(crate) fn page(&self, id: LaneId, first: Height, last: Height) -> Vec<Batch> {
        let Some(lane) = self.get(id) else { return Vec::new() };
        let mut bytes = 0;
        let fits = |batch: &&Batch| {
            let fits = bytes < self.limits.page_bytes;
            bytes += batch.weight();
            fits
        };
        let batches = lane.batches_from(first).zip(first..=last);
        batches.map(|(batch, _)| batch).take_while(fits).cloned().collect()
    }

    /// Takes the cut's next batch: each lane up to its height, in member order. Returns `None` if
    /// there is none left. All of the cut must be held.
    pub(crate) fn deliver_next(&mut self, cut: &Cut) -> Option<NextBatch> {
        let &entry = cut.entries().iter().find(|entry| !self.delivered.reaches(entry))?;
        let lane = self.lanes.get_mut(&entry.lane).expect("the cut is held");
        let batch = lane.deliver_next().clone();
        let height = lane.delivered();
        self.raise_delivered(CutEntry { height, ..entry });
        Some(NextBatch { lane: entry.lane, height, batch })
    }

    pub(crate) fn has_delivered(&self, cut: &Cut) -> bool {
        cut.entries().iter().all(|entry| self.delivered.reaches(entry))
    }

    pub(crate) fn undelivered_bytes(&self) -> usize {
        self.iter_open().map(|(_, lane)| lane.undelivered_bytes()).sum()
    }

    fn raise_delivered(&mut self, entry: CutEntry) {
        self.delivered.raise(CutEntry { certified: true, ..entry });
        let first = LaneId { incarnation: 0, ..entry.lane };
        self.lanes.range_mut(first..entry.lane).for_each(|(_, older)| older.close());
    }

    /// Forgets the batches of a cut that was delivered and that no peer needs.
    pub(crate) fn trim(&mut self, cut: &Cut) {
        for entry in cut.entries() {
            self.lanes.entry(entry.lane).and_modify(|lane| lane.trim(entry.height));
        }
        self.lanes.retain(|&id, lane| !lane.is_empty() || !is_closed(&self.delivered, id));
    }

    /// Takes the heights of a snapshot. Batches beyond them stay, since they were vouched for.
    pub(crate) fn skip_to(&mut self, delivered: &Cut) {
        self.on_decided(delivered);
        for &entry in delivered.entries() {
            if let Some(lane) = self.open(entry.lane) {
                lane.skip_to(entry.height);
            }
            self.raise_delivered(entry);
        }
        self.lanes.retain(|&id, _| !is_closed(&self.delivered, id));
    }

    /// Every batch that a checkpoint of what has been delivered would not cover.
    pub(crate) fn live_records(&self) -> impl Iterator<Item = Record> {
        self.iter_open().flat_map(|(id, lane)| {
            let first = lane.delivered() + 1;
            let numbered = (first..).zip(lane.batches_from(first));
            numbered.map(move |(height, batch)| Record::Batch(id, height, batch.clone()))
        })
    }
}
