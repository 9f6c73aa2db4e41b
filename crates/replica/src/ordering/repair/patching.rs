//! Fetching the keys that damaged blocks have held, while this member goes on applying.
//!
//! Members checkpoint at different positions, and a key from another position would have some command applied to it
//! twice, or never. Two things show that a peer's excerpt is right:
//!
//! - A record has the checksum that the damaged one should have.
//! - The excerpt is from a position between two checkpoints of this member's that both hold the damaged block. No
//!   checkpoint can change a key behind such a block, so those keys were the same at all positions between.
//!
//! Where members may lie, more must send the same excerpt than may lie.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Incarnation, Instant, MemberSet};
use hedgerow_store::{Damage, Excerpt, Patch};

use crate::ordering::checkpoints::Checkpoints;
use crate::ordering::services::Services;
use crate::protocol::{
    ExcerptRequest, Excerpts, Headway, LogPoint, MemberId, Message, Nonce, TablePart,
};

/// The pause before the peers are asked again doubles from the first of these to the second.
const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(3);

/// An answer that fills a whole message gets this long to arrive.
const LAST_RESORT_PAUSE: Duration = Duration::from_secs(30);

/// A damaged block of the latest checkpoint.
#[derive(PartialEq)]
struct Wanted {
    damage: Damage,
    /// The first checkpoint that is known to have held it.
    since: LogPoint,
}

impl Wanted {
    /// Whether `answer` is from a position at which the block's keys were the same as in the latest checkpoint.
    fn is_contemporary(&self, answer: &Excerpts, checkpoints: &Checkpoints) -> bool {
        answer.headway != Headway::Diverged
            && self.since.is_covered_by(answer.point)
            && answer.point.is_covered_by(checkpoints.point())
    }
}

fn part_of(damage: &Damage) -> TablePart {
    TablePart { table: damage.table.clone(), span: damage.span }
}

/// The damaged blocks, and what peers have sent for them.
pub(super) struct Patching {
    wanted: Vec<Wanted>,
    /// No peer has these, so they are asked for last.
    lost: Vec<TablePart>,
    /// Names the request for exactly those.
    request: Nonce,
    answers: BTreeMap<MemberId, Excerpts>,
    /// Whether an answer or a checkpoint has come since the answers were last looked at.
    has_news: bool,
    /// No larger answers are asked for before then.
    last_resort_at: Instant,
    ask_at: Instant,
    pause: Duration,
}

impl Patching {
    pub(super) fn new(incarnation: Incarnation, lost: Vec<TablePart>) -> Self {
        Self {
            wanted: Vec::new(),
            lost,
            request: Nonce { incarnation, round: 0 },
            answers: BTreeMap::new(),
            has_news: false,
            last_resort_at: Instant::default(),
            ask_at: Instant::default(),
            pause: PAUSE_MIN,
        }
    }

    pub(super) fn first_damage(&self) -> Option<&Damage> {
        self.wanted.first().map(|wanted| &wanted.damage)
    }

    /// Whether all damage that is left is in keys that a replay gives up.
    pub(super) fn is_all_lost(&self) -> bool {
        let is_lost = |part: TablePart| self.lost.iter().any(|lost| lost.covers(&part));
        self.wanted.iter().all(|it| is_lost(part_of(&it.damage)))
    }

    pub(super) fn wants(&self, part: &TablePart) -> bool {
        self.wanted.iter().any(|it| part_of(&it.damage) == *part)
    }

    /// Looks for damage that has been met or is gone. It must be called for each new checkpoint.
    pub(super) fn refresh(&mut self, checkpoints: &Checkpoints) {
        let mut known = checkpoints.latest().known_damage();
        // Members with much damage must pick alike, or they would never find what they have in common.
        known.sort_by_cached_key(|damage| {
            let part = part_of(damage);
            (self.lost.iter().any(|lost| lost.intersection(&part).is_some()), part)
        });
        known.truncate(ExcerptRequest::PLACES_MAX);
        let wanted = Vec::from_iter(known.into_iter().map(|damage| {
            let since = self.wanted.iter().find(|it| it.damage == damage).map(|it| it.since);
            if since.is_none() {
                let (file, offset) = (checkpoints.latest().path(), damage.offset());
                tracing::warn!(
                    file,
                    offset,
                    table = damage.table,
                    "a block is damaged, and is fetched from the peers"
                );
            }
            Wanted { damage, since: since.unwrap_or(checkpoints.point()) }
        }));
        if wanted != self.wanted {
            self.start_over();
            self.wanted = wanted;
        }
    }

    pub(super) fn on_checkpoint(&mut self, checkpoints: &Checkpoints) {
        self.refresh(checkpoints);
        self.has_news = true;
    }

    /// Forgets what is known of the blocks' past.
    pub(super) fn start_over(&mut self) {
        let request = Nonce { round: self.request.round + 1, ..self.request };
        *self = Self { request, ..Self::new(request.incarnation, std::mem::take(&mut self.lost)) };
    }

    /// If this member `lacks_snapshot` from any peer, what was too large for an answer is asked for in a larger one.
    pub(super) fn ask(&mut self, peers: MemberSet, lacks_snapshot: bool, services: &mut Services) {
        let Some(since) = self.wanted.iter().map(|it| it.since).max() else { return };
        if services.now() >= self.ask_at && !peers.is_empty() {
            self.ask_at = services.now() + self.pause;
            self.pause = PAUSE_MAX.min(2 * self.pause);
            let places = self.wanted.iter().map(|it| part_of(&it.damage)).collect();
            let is_cut_short = |answer: &Excerpts| answer.excerpts.contains(&Excerpt::TooLarge);
            let is_last_resort = lacks_snapshot
                && services.now() >= self.last_resort_at
                && self.answers.values().any(is_cut_short);
            if is_last_resort {
                self.last_resort_at = services.now() + LAST_RESORT_PAUSE;
            }
            let request = ExcerptRequest { id: self.request, since, places, is_last_resort };
            services.outbox.send(peers, &Message::ExcerptRequest(request));
        }
    }

    /// `own` is the point of the latest checkpoint, and `may_advance` whether a later one can be taken.
    pub(super) fn on_answer(
        &mut self,
        from: MemberId,
        mut answer: Excerpts,
        own: LogPoint,
        may_advance: bool,
    ) {
        // One that waits for the next checkpoint here stays, or a busy peer would always be ahead.
        let is_waiting = |earlier: &Excerpts| may_advance && !earlier.point.is_covered_by(own);
        if answer.id == self.request
            && answer.excerpts.len() == self.wanted.len()
            && !self.answers.get(&from).is_some_and(is_waiting)
        {
            // An ordinary answer must not displace what a larger one has brought from the same checkpoint.
            let earlier =
                self.answers.remove(&from).filter(|it| it.checkpoint == answer.checkpoint);
            let earlier = earlier.into_iter().flat_map(|it| it.excerpts);
            for (excerpt, earlier) in answer.excerpts.iter_mut().zip(earlier) {
                if *excerpt == Excerpt::TooLarge {
                    *excerpt = earlier;
                }
            }
            self.answers.insert(from, answer);
            self.has_news = true;
        }
    }

    /// Whether some answer could be used after a checkpoint at `delivered`, and cannot be with the one at `own`.
    pub(super) fn needs_checkpoint(&self, own: LogPoint, delivered: LogPoint) -> bool {
        self.answers
            .values()
            .any(|it| it.point.is_covered_by(delivered) && !it.point.is_covered_by(own))
    }

    /// Whether `needed` peers have found the first block's keys too many for an excerpt.
    pub(super) fn is_too_large(&self, needed: usize) -> bool {
        self.answers.values().filter(|it| it.excerpts.first() == Some(&Excerpt::TooLarge)).count()
            >= needed
    }

    pub(super) fn damaged_blocks(&self) -> usize {
        self.wanted.len()
    }

    pub(super) fn answer_of(&self, peer: MemberId) -> Option<&Excerpts> {
        self.answers.get(&peer)
    }

    /// Whether that peer could move to give up any of the places, since it has damage there too.
    pub(super) fn may_make_motion(&self, peer: MemberId) -> bool {
        self.answer_of(peer).is_some_and(|it| {
            !it.headway.needs_snapshot() && it.excerpts.contains(&Excerpt::Damaged)
        })
    }

    /// The parts in which each of the `holders` has damage too, or is `excused` and has nothing that could mend it.
    pub(super) fn beyond_repair(
        &self,
        holders: &[MemberId],
        excused: &[MemberId],
        checkpoints: &Checkpoints,
    ) -> Vec<TablePart> {
        let lacks_copy = |index: usize, wanted: &Wanted, holder: &MemberId| {
            let Some(answer) = self.answers.get(holder) else { return false };
            let is_contemporary = wanted.is_contemporary(answer, checkpoints);
            match &answer.excerpts[index] {
                Excerpt::Damaged => true,
                _ if !excused.contains(holder) => false,
                Excerpt::TooLarge => !wanted.damage.is_record && !is_contemporary,
                pairs => {
                    checkpoints.latest().patch(&wanted.damage, pairs, is_contemporary).is_none()
                }
            }
        };
        let wanted = self.wanted.iter().enumerate();
        let lost =
            wanted.filter(|&(index, it)| holders.iter().all(|peer| lacks_copy(index, it, peer)));
        lost.map(|(_, wanted)| part_of(&wanted.damage)).collect()
    }

    /// The patches for the latest checkpoint on which `needed` peers agree.
    pub(super) fn take_patches(&mut self, checkpoints: &Checkpoints, needed: usize) -> Vec<Patch> {
        if !std::mem::take(&mut self.has_news) {
            return Vec::new();
        }
        let patch = |(index, wanted): (usize, &Wanted)| {
            let mut usable = Vec::from_iter(self.answers.values().filter_map(|answer| {
                let is_contemporary = wanted.is_contemporary(answer, checkpoints);
                let excerpt = &answer.excerpts[index];
                Some((
                    excerpt,
                    checkpoints.latest().patch(&wanted.damage, excerpt, is_contemporary)?,
                ))
            }));
            let is_agreed = |(excerpt, _): &(&Excerpt, _)| {
                usable.iter().filter(|other| other.0 == *excerpt).count() >= needed
            };
            usable.iter().position(is_agreed).map(|agreed| usable.swap_remove(agreed).1)
        };
        self.wanted.iter().enumerate().filter_map(patch).collect()
    }
}
