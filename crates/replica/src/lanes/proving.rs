//! Fetching and serving batches where any member may lie.

use hedgerow_consensus::{
    Alarm, Digest, Height, Instant, LaneId, MemberId, MemberSet, Position, Tip,
};

use super::Lanes;
use super::chain::{Links, UNAPPLIED_BATCHES_MAX, extend};
use crate::batch::Batch;
use crate::journal::Journal;
use crate::peers::Weather;
use crate::post::Post;
use crate::wire::{Fetch, Message};

impl Lanes {
    pub(crate) fn digest_at(&self, id: LaneId, height: Height) -> Option<Digest> {
        self.lanes.get(&id)?.chain.as_ref()?.digest_at(height)
    }

    /// Takes what a certificate says.
    pub(crate) fn on_proven(&mut self, tip: &Tip, is_decided: bool) {
        if let Some(lane) = self.open_lane(tip.entry().lane) {
            lane.certify(tip.height);
            lane.chain.iter_mut().for_each(|it| it.certify(tip.height, tip.digest, is_decided));
        }
    }

    /// How far each lane is applied, for a checkpoint.
    pub(crate) fn applied_tips(&self) -> Vec<Tip> {
        let tip = |entry: &hedgerow_consensus::CutEntry| {
            let digest = self.digest_at(entry.lane, entry.height)?;
            Some(Tip { member: entry.lane.member, height: entry.height, digest })
        };
        self.applied.entries().iter().filter_map(tip).collect()
    }

    /// What is certified may come from anyone. What is not can come only from its origin.
    pub(super) fn fetch_proven(
        &mut self,
        applied: Position,
        weather: &Weather,
        alarm: &mut Alarm,
        post: &mut Post,
    ) {
        let room = self.room();
        for (&id, lane) in &mut self.lanes {
            let (chain, held) = (lane.chain.as_ref().expect("every lane has one"), lane.held());
            let (first, goal) = (chain.proven() + 1, chain.goal());
            let proven_bytes = || {
                let proven = lane.batches_from(lane.applied() + 1).zip(lane.applied() + 1..first);
                proven.map(|(batch, _)| batch.weight()).sum::<usize>()
            };
            let is_claimed = lane.held_by[id.member.index()] > held && lane.has_room(room);
            let (fetch, reached, holders) = match goal {
                // One cut never spans more than that, so the next to apply always fits.
                Some(through) if proven_bytes() < room => {
                    let fetch = Fetch::Links { lane: id, first, through, applied };
                    (fetch, first, weather.reachable)
                }
                None if is_claimed && weather.reachable.contains(id.member) => (
                    Fetch::Batches { lane: id, first: held + 1, applied },
                    held,
                    MemberSet::from(id.member),
                ),
                _ => {
                    lane.chase.rest();
                    continue;
                }
            };
            if let Some(holder) = lane.chase.poll(reached, holders, weather, alarm) {
                post.send(holder, Message::Fetch(fetch));
            }
        }
    }

    /// One page from `first` on, if this member holds all up to `through`.
    pub(crate) fn links(&self, id: LaneId, first: Height, through: Height) -> Option<Links> {
        let chain = self.lanes.get(&id)?.chain.as_ref()?;
        let count = through.checked_sub(first).filter(|&it| it <= 2 * UNAPPLIED_BATCHES_MAX)? + 1;
        let mut batches = self.page(id, first);
        batches.truncate(count as usize);
        let rest = (first + batches.len() as Height..=through).map(|at| chain.content_at(at));
        let rest = rest.collect::<Option<_>>().filter(|_| !batches.is_empty())?;
        Some(Links { lane: id, first, batches, rest })
    }

    /// Takes a page if it leads to a certified digest. One that does not may be from an honest member
    /// that its origin has lied to.
    pub(crate) fn on_links(
        &mut self,
        (from, links): (MemberId, Links),
        now: Instant,
        journal: &mut Journal,
    ) {
        let Links { lane: id, first, batches, rest } = links;
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let chain = lane.chain.as_ref().expect("every lane has one");
        let last = first - 1 + batches.len() as Height;
        let (Some(start), Some(certified)) =
            (chain.digest_at(first - 1), chain.certified_at(last + rest.len() as Height))
        else {
            return self.on_arrival(id, first, &batches, now);
        };
        let contents = Vec::from_iter(batches.iter().map(Batch::digest));
        let end = contents.iter().fold(start, extend);
        if rest.iter().fold(end, extend) != certified || last <= chain.proven() {
            return;
        }
        for ((height, batch), content) in (first..).zip(batches).zip(contents) {
            if lane.chain.as_ref().and_then(|chain| chain.content_at(height)) != Some(content) {
                lane.rewind(height - 1);
                lane.log(id, batch, now, journal);
            }
        }
        lane.chain.iter_mut().for_each(|chain| chain.certify(last, end, true));
        lane.chase.on_answer_from(from);
    }
}
