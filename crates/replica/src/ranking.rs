//! Who would lead best, by every member's measurements of its links and its disk.

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{Candidate, LaneId, MemberId, Seat};
use serde::{Deserialize, Serialize};

use crate::PeerId;

/// What a link counts as if nothing passes it, since other members then relay.
const CUT: Duration = Duration::from_secs(2);

/// A leader needs its own disk only to have room for batches, so only one this slow counts.
const SYNC_TIME_HARMLESS: Duration = Duration::from_millis(50);

/// Clients may come to any member, so this share of the load is taken to be spread over all.
const EVEN_SHARE: f64 = 0.1;

/// What one member has measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// To the peers that it reaches.
    pub(crate) round_trips: Vec<(PeerId, Duration)>,
    pub(crate) sync_time: Duration,
    /// About how many commands its clients have sent in the last second.
    pub(crate) commands: u32,
    /// Whether it should not be counted on: it is about to stop, its disk is full, or it is so far
    /// behind that it would not even learn that it leads.
    pub(crate) is_unfit: bool,
    pub(crate) is_disk_full: bool,
    pub(crate) is_lagging: bool,
}

impl Survey {
    pub(crate) fn is_well(&self) -> bool {
        !self.is_unfit && !self.is_lagging
    }
}

/// The present boot and survey of each member that this one reaches, and its own.
pub(crate) struct Map<'a> {
    pub(crate) seat: Seat,
    pub(crate) ids: Vec<PeerId>,
    pub(crate) surveys: Vec<Option<(LaneId, &'a Survey)>>,
}

impl Map<'_> {
    fn survey(&self, member: MemberId) -> Option<&Survey> {
        self.surveys[member.index()].map(|(_, survey)| survey)
    }

    /// Either end may have been heard from. If both were, the worse view counts.
    fn one_way(&self, from: MemberId, to: MemberId) -> Duration {
        let view = |by, of: MemberId| {
            let link = self.survey(by)?.round_trips.iter().find(|it| it.0 == self.ids[of.index()]);
            Some(link.map_or(CUT, |&(_, round_trip)| CUT.min(round_trip / 2)))
        };
        if from == to { Duration::ZERO } else { view(from, to).max(view(to, from)).unwrap_or(CUT) }
    }

    /// A batch goes to the leader, its proposal to all, and a quorum's votes back to the origin.
    fn write_time(&self, origin: MemberId, leader: MemberId) -> Duration {
        let sync_time =
            |member| self.survey(member).map_or(Duration::ZERO, |it| CUT.min(it.sync_time));
        let vote =
            |by| Reverse(self.one_way(leader, by) + sync_time(by) + self.one_way(by, origin));
        let quorum = self.seat.quorum_high(self.seat.all().iter().map(vote));
        self.one_way(origin, leader)
            + quorum.map_or(CUT, |time| time.0)
            + sync_time(leader).saturating_sub(SYNC_TIME_HARMLESS)
    }

    pub(crate) fn candidates(&self) -> Vec<Candidate> {
        let members = || self.seat.all().iter();
        let is_alive = |&it: &MemberId| members().any(|by| by != it && self.one_way(by, it) < CUT);
        let origins: Vec<_> = members().filter(is_alive).collect();
        let commands = |member| self.survey(member).map_or(0.0, |it| f64::from(it.commands));
        let total: f64 = origins.iter().copied().map(commands).sum();
        let even = 1.0 / origins.len() as f64;
        let weight = |origin| match total > 0.0 {
            true => EVEN_SHARE * even + (1.0 - EVEN_SHARE) * commands(origin) / total,
            false => even,
        };
        let candidate = |&(boot, survey): &(LaneId, &Survey)| {
            let times =
                origins.iter().map(|&it| self.write_time(it, boot.member).mul_f64(weight(it)));
            Candidate { boot, handicap: times.chain(survey.is_unfit.then_some(CUT)).sum() }
        };
        let mut candidates: Vec<_> = self.surveys.iter().flatten().map(candidate).collect();
        candidates.sort_by_key(|candidate| candidate.handicap);
        let best = candidates.first().map_or(Duration::ZERO, |best| best.handicap);
        candidates.iter_mut().for_each(|candidate| candidate.handicap -= best);
        candidates
    }
}
