//! Holding, fetching and serving batches whose origins may lie.

use hedgerow_consensus::{
    Alarm, Cut, Digest, Height, LaneId, LogPosition, MemberIndex, MemberSet, QuorumConfig, Tip,
};

use super::chain::{Chain, extend};
use crate::ordering::lanes::{Lane, Lanes};
use crate::ordering::peers::ClusterHealth;
use crate::ordering::seams::Gap;
use crate::ordering::services::Services;
use crate::protocol::{Batch, ChainPage, Fetch, Message};

/// The most batches of one lane that may be undelivered. It bounds the digests that come with a page.
pub(super) const UNDELIVERED_BATCHES_MAX: Height = 4096;

/// Keeps a hash chain in step with each voter's lane. A voter has one lane for a whole epoch.
#[derive(Debug)]
pub(super) struct Chains {
    me: MemberIndex,
    /// The chains, by their origin's index.
    chains: Vec<Chain>,
}

/// A lane and its chain, which change only together.
pub(super) struct ChainedLane<'a> {
    id: LaneId,
    pub(super) lane: &'a mut Lane,
    chain: &'a mut Chain,
}

impl ChainedLane<'_> {
    pub(super) fn has_room(&self, room_bytes: usize) -> bool {
        self.lane.undelivered_bytes() < room_bytes
            && self.lane.held() - self.lane.delivered() < UNDELIVERED_BATCHES_MAX
    }

    /// Holds and logs the next batch. No vote will come before its certificate, so it is synced at once.
    pub(super) fn append(&mut self, batch: Batch, services: &mut Services) {
        self.chain.push(batch.digest());
        self.lane.append(self.id, batch, services);
        services.journal.flush_by(services.time.now);
    }

    /// Drops the batches beyond `height`, which have turned out to be the wrong ones.
    fn rewind(&mut self, height: Height) {
        if height < self.lane.held() {
            self.lane.rewind(height);
            self.chain.truncate(height);
        }
    }

    /// What to ask for next. What is certified may come from anyone.
    /// What is not can come only from its origin.
    fn next_fetch(
        &self,
        room_bytes: usize,
        delivered: LogPosition,
        reachable: MemberSet,
    ) -> Option<Wanted> {
        let (id, held, first) = (self.id, self.lane.held(), self.chain.proven() + 1);
        let Some(through) = self.chain.goal() else {
            let is_claimed = self.lane.held_by(id.member) > held && self.has_room(room_bytes);
            let fetch = Fetch::Batches { lane: id, first: held + 1, delivered };
            let wanted = Wanted { fetch, reached: held, holders: id.member.into() };
            return (is_claimed && reachable.contains(id.member)).then_some(wanted);
        };
        let next = self.lane.delivered() + 1;
        let proven = self.lane.batches_from(next).zip(next..first);
        let fetch = Fetch::ChainPage { lane: id, first, through, delivered };
        // One cut never spans more than that, so the next to deliver always fits.
        (proven.map(|(batch, _)| batch.weight()).sum::<usize>() < room_bytes).then_some(Wanted {
            fetch,
            reached: first,
            holders: reachable,
        })
    }
}

/// A fetch that one lane needs.
struct Wanted {
    fetch: Fetch,
    /// The height whose rise shows that an answer has come.
    reached: Height,
    holders: MemberSet,
}

impl Chains {
    pub(super) fn new(quorums: QuorumConfig) -> Self {
        Self { me: quorums.me(), chains: (0..quorums.size()).map(|_| Chain::default()).collect() }
    }

    fn chain(&self, id: LaneId) -> Option<&Chain> {
        self.chains.get(id.member.index()).filter(|_| id == Tip::lane_of(id.member))
    }

    /// The lane, unless it is not the one lane of a voter.
    pub(super) fn open<'a>(
        &'a mut self,
        lanes: &'a mut Lanes,
        id: LaneId,
    ) -> Option<ChainedLane<'a>> {
        let chain =
            self.chains.get_mut(id.member.index()).filter(|_| id == Tip::lane_of(id.member))?;
        Some(ChainedLane { id, lane: lanes.open(id)?, chain })
    }

    /// How far the batches that are held are known to be the certified ones.
    pub(super) fn proven(&self, id: LaneId) -> Height {
        self.chain(id).map_or(0, Chain::proven)
    }

    pub(super) fn digest_at(&self, id: LaneId, height: Height) -> Option<Digest> {
        self.chain(id)?.digest_at(height)
    }

    /// Takes what a certificate says.
    pub(super) fn on_proven(&mut self, lanes: &mut Lanes, tip: &Tip, is_decided: bool) {
        if let Some(ChainedLane { lane, chain, .. }) = self.open(lanes, tip.entry().lane) {
            lane.certify(tip.height);
            chain.certify(tip.height, tip.digest, is_decided);
        }
    }

    pub(super) fn recover(
        &mut self,
        lanes: &mut Lanes,
        id: LaneId,
        height: Height,
        batch: Batch,
    ) -> Result<(), Gap> {
        let Some(mut chained) = self.open(lanes, id) else { return Ok(()) };
        // A later record replaces one that turned out not to be certified.
        if height > chained.chain.proven()
            && chained.lane.batches_from(height).next() != Some(&batch)
        {
            chained.rewind(height - 1);
        }
        if height == chained.lane.held() + 1 {
            chained.chain.push(batch.digest());
            chained.lane.recover(batch);
        }
        (height <= chained.lane.held()).then_some(()).ok_or(Gap)
    }

    pub(super) fn fetch(
        &mut self,
        lanes: &mut Lanes,
        delivered: LogPosition,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        let room_bytes = lanes.room_bytes();
        for (id, lane) in lanes.iter_open_mut() {
            let chained = ChainedLane { id, lane, chain: &mut self.chains[id.member.index()] };
            let Some(wanted) = chained.next_fetch(room_bytes, delivered, health.reachable) else {
                chained.lane.retry.rest();
                continue;
            };
            if let Some(holder) =
                chained.lane.retry.poll(wanted.reached, wanted.holders, health, alarm)
            {
                services.outbox.send(holder, &Message::Fetch(wanted.fetch));
            }
        }
    }

    /// One page of batches from `first` on.
    pub(super) fn page(&self, lanes: &Lanes, id: LaneId, first: Height) -> Vec<Batch> {
        // After a crash an origin would put other batches in the place of those that it has not synced.
        let last = if id.member == self.me { lanes.stored_height(id) } else { Height::MAX };
        lanes.page(id, first, last)
    }

    /// One page from `first` on that can be checked by itself, if this member holds all up to `through`.
    pub(super) fn chain_page(
        &self,
        lanes: &Lanes,
        id: LaneId,
        first: Height,
        through: Height,
    ) -> Option<ChainPage> {
        let chain = self.chain(id)?;
        let count = through.checked_sub(first).filter(|&it| it <= 2 * UNDELIVERED_BATCHES_MAX)? + 1;
        let mut batches = self.page(lanes, id, first);
        batches.truncate(count as usize);
        let rest = (first + batches.len() as Height..=through).map(|at| chain.content_at(at));
        let rest = rest.collect::<Option<_>>().filter(|_| !batches.is_empty())?;
        Some(ChainPage { lane: id, first, batches, rest })
    }

    /// Takes a page if it leads to a certified digest. One that does not may be from an honest member
    /// that its origin has lied to.
    pub(super) fn on_page(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        page: ChainPage,
        services: &mut Services,
    ) {
        let ChainPage { lane: id, first, batches, rest } = page;
        let Some(mut chained) = self.open(lanes, id) else { return };
        let last = first - 1 + batches.len() as Height;
        let start = chained.chain.digest_at(first - 1);
        let certified = chained.chain.certified_at(last + rest.len() as Height);
        let Some((start, certified)) = start.zip(certified) else {
            return chained.lane.on_arrival(first, &batches, services.now());
        };
        let contents = Vec::from_iter(batches.iter().map(Batch::digest));
        let end = contents.iter().fold(start, extend);
        if rest.iter().fold(end, extend) != certified || last <= chained.chain.proven() {
            return;
        }
        for ((height, batch), content) in (first..).zip(batches).zip(contents) {
            if chained.chain.content_at(height) != Some(content) {
                chained.rewind(height - 1);
                chained.append(batch, services);
            }
        }
        chained.chain.certify(last, end, true);
        chained.lane.retry.on_answer_from(from);
    }

    /// The digest of each lane as far as it is delivered.
    pub(super) fn delivered_tips(&self, lanes: &Lanes) -> Vec<Tip> {
        let tips = lanes.delivered().entries().iter().filter_map(|entry| {
            let digest = self.digest_at(entry.lane, entry.height)?;
            Some(Tip { member: entry.lane.member, height: entry.height, digest })
        });
        tips.collect()
    }

    /// Goes on from a checkpoint. Batches beyond it stay only if they follow from its digests.
    pub(super) fn skip_to(&mut self, lanes: &mut Lanes, delivered: &Cut, tips: &[Tip]) {
        for tip in tips {
            let Some(mut chained) = self.open(lanes, tip.entry().lane) else { continue };
            if chained.chain.digest_at(tip.height) != Some(tip.digest) {
                chained.rewind(chained.lane.delivered());
            }
            chained.chain.skip_to(tip.height, tip.digest);
        }
        lanes.skip_to(delivered);
    }

    pub(super) fn trim(&mut self, lanes: &mut Lanes, cut: &Cut) {
        lanes.trim(cut);
        for entry in cut.entries() {
            if let Some(ChainedLane { lane, chain, .. }) = self.open(lanes, entry.lane) {
                chain.trim(lane.trimmed());
            }
        }
    }
}
