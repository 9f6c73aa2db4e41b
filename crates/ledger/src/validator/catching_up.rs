//! Learning what was accepted while this node was new, down or cut off.
//!
//! Snow yields no certificate. So a node reads one peer's list of accepted payments, which it does
//! not trust, and asks the validators about those that it lacks. It accepts what a majority of the
//! stake has accepted, once it has fetched and verified it like any other payment.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bitcoin::Txid;
use hedgerow_consensus::snow::{Sample, Voter};
use hedgerow_consensus::{Alarm, Instant};
use rand::seq::IteratorRandom;

use super::Validator;
use super::gossip::FANOUT;
use crate::Message;
use crate::records::Fate;
use crate::wire::{PAGE, WANTS_MAX, Want};

/// Between looks at a peer's list while payments flow, and between a newcomer's greetings.
const INTERVAL: Duration = Duration::from_secs(1);

/// Lists differ in order, so reading starts this far back, and further if that was not enough.
const OVERLAP: u64 = 64;
const OVERLAP_GROWTH: u64 = 16;

/// A candidate this young is left to the polls.
const POLLING_TIME: Duration = Duration::from_secs(5);

/// A larger network is asked through this many draws of its stake. If a fifth of that is faulty,
/// the chance that it makes up a majority of them is below 10^-26.
const JURY_DRAWS: u8 = 255;

/// How often a peer is asked for the same payments.
const FETCHES_MAX: u32 = 3;
const SLACK_MAX: u32 = 8;

/// How far this node has gone through its peers' lists of accepted payments.
pub(super) struct CatchUp {
    /// About how far down any honest peer's list this node has everything.
    checked: u64,
    scan: Option<Scan>,
    /// Multiplies the time for each step. It doubles when one is late, so slow links get through.
    slack: u32,
    /// Every second source is drawn by stake, so that no liar can be the only lead.
    is_turn_of_leads: bool,
    /// How many payments each peer last said it has accepted.
    standings: BTreeMap<Voter, u64>,
    /// Peers that have said that they are ahead, and have not been read since.
    leads: BTreeSet<Voter>,
    /// When it last read a list or greeted, and how many it had accepted then.
    scanned: (Instant, u64),
    greeted: (Instant, u64),
}

impl CatchUp {
    pub(super) fn new(accepted: u64) -> Self {
        let last = (Instant::default(), accepted);
        let (standings, leads) = Default::default();
        Self {
            checked: accepted,
            scan: None,
            slack: 1,
            is_turn_of_leads: true,
            standings,
            leads,
            scanned: last,
            greeted: last,
        }
    }
}

/// One pass over the end of one peer's list.
struct Scan {
    source: Voter,
    overlap: u64,
    position: u64,
    /// The length of the list when it was first read.
    end: Option<u64>,
    /// The first position whose payment was left to the polls.
    skipped: Option<u64>,
    /// The number of the question that is out.
    number: u64,
    deadline: Instant,
    step: Step,
}

/// What the scan of one page of such a list waits for.
enum Step {
    Listing,
    Confirming {
        jury: Sample,
        majority: u64,
        votes: Vec<(Txid, u64)>,
    },
    /// Those yet to be accepted, in order, and how many of the first have been asked for how often.
    Fetching {
        rest: Vec<Txid>,
        asked: usize,
        times: u32,
        is_whole: bool,
    },
}

impl Validator {
    fn standing_message(&self) -> Message {
        Message::Standing { accepted: self.books.synced_summary.accepted, asks: !self.is_ready() }
    }

    pub(super) fn tell_standing(&mut self, peer: Voter) {
        self.send(peer, &self.standing_message());
    }

    pub(super) fn on_standing(&mut self, from: Voter, accepted: u64, asks: bool) {
        let own = self.books.synced_summary.accepted;
        self.catch_up.standings.insert(from, accepted);
        if accepted > own {
            self.catch_up.leads.insert(from);
        }
        if asks || own > accepted {
            self.send(from, &Message::Standing { accepted: own, asks: false });
        }
    }

    pub(super) fn on_list(&mut self, from: Voter, number: u64, position: u64) {
        let total = self.books.synced_summary.accepted;
        let ids =
            (position..total).take(PAGE).filter_map(|at| self.books.get_synced(&at)).collect();
        self.send(from, &Message::Listed(number, ids, total));
    }

    pub(super) fn on_confirm(&mut self, from: Voter, number: u64, ids: &[Txid]) {
        let is_accepted = |id| matches!(self.books.get_synced(id), Some(Fate::Accepted(_)));
        self.send(from, &Message::Confirmed(number, ids.iter().map(is_accepted).collect()));
    }

    pub(super) fn catch_up(&mut self, alarm: &mut Alarm) {
        if let Some(scan) = self.catch_up.scan.take() {
            self.catch_up.scan = self.advance(scan, alarm);
        }
        if self.catch_up.scan.is_none() {
            self.conflicts.confirmed.clear();
            self.catch_up.scan = self.choose_source(alarm).map(|it| self.begin_scan(it, OVERLAP));
            self.catch_up.scan.iter().for_each(|scan| alarm.ring_by(scan.deadline));
        }
        if self.is_ready() { self.announce_rest(alarm) } else { self.bootstrap(alarm) }
    }

    /// A newcomer votes once a majority of the stake has no more than it has.
    fn bootstrap(&mut self, alarm: &mut Alarm) {
        let (stakes, own) = (&self.genesis.stakes, self.books.summary.accepted);
        let is_level = |it: &Voter| {
            *it == self.me || self.catch_up.standings.get(it).is_some_and(|&it| it <= own)
        };
        let (level, others): (Vec<_>, Vec<_>) = stakes.voters().partition(is_level);
        if level.into_iter().map(|it| stakes.of(it)).sum::<u64>() > stakes.total() / 2 {
            self.books.summary.is_bootstrapped = true;
            self.announce_rest(alarm);
        } else if alarm.is_due(self.catch_up.greeted.0 + INTERVAL) {
            alarm.after(INTERVAL);
            // Under load, asking again would move the goal for ever.
            let is_stuck = std::mem::replace(&mut self.catch_up.greeted, (self.now, own)).1 == own;
            let asked = Vec::from_iter(
                others
                    .into_iter()
                    .filter(|it| is_stuck || !self.catch_up.standings.contains_key(it)),
            );
            self.send_to_all(asked, &self.standing_message());
        }
    }

    /// The last word before silence, which shows this node or a peer that it has missed something.
    fn announce_rest(&mut self, alarm: &mut Alarm) {
        let accepted = self.books.summary.accepted;
        let is_at_rest = self.conflicts.len() == 0 && self.catch_up.scan.is_none();
        let is_due = |alarm: &mut Alarm| {
            alarm.is_due(self.tempo.progress_at.max(self.catch_up.scanned.0) + INTERVAL)
        };
        if is_at_rest && self.catch_up.greeted.1 != accepted && is_due(alarm) {
            self.catch_up.greeted = (self.now, accepted);
            let peers = self.any_peers(FANOUT);
            self.send_to_all(peers, &self.standing_message());
        }
    }

    fn choose_source(&mut self, alarm: &mut Alarm) -> Option<Voter> {
        let accepted = self.books.summary.accepted;
        let CatchUp { standings, leads, scanned, is_turn_of_leads, .. } = &mut self.catch_up;
        leads.retain(|lead| standings.get(lead).is_some_and(|&theirs| theirs > accepted));
        let is_behind = !self.books.summary.is_bootstrapped && !standings.is_empty();
        let is_busy = self.conflicts.len() > 0 || scanned.1 != accepted || is_behind;
        if (leads.is_empty() && !is_busy) || !alarm.is_due(scanned.0 + INTERVAL) {
            return None;
        }
        *scanned = (self.now, accepted);
        alarm.after(INTERVAL);
        let is_turn = std::mem::replace(is_turn_of_leads, !*is_turn_of_leads);
        let lead = leads
            .iter()
            .copied()
            .filter(|_| is_turn)
            .choose(&mut self.rng)
            .inspect(|lead| _ = leads.remove(lead));
        Some(lead.unwrap_or_else(|| self.genesis.stakes.draw(&mut self.rng)))
            .filter(|&it| it != self.me)
    }

    fn begin_scan(&mut self, source: Voter, overlap: u64) -> Scan {
        let (position, deadline) = (self.catch_up.checked.saturating_sub(overlap), self.now);
        let step = Step::Listing;
        self.read_on(Scan {
            source,
            overlap,
            position,
            end: None,
            skipped: None,
            number: 0,
            deadline,
            step,
        })
    }

    fn read_on(&mut self, scan: Scan) -> Scan {
        let number = self.next_number();
        self.send(scan.source, &Message::List(number, scan.position));
        Scan { number, deadline: self.scan_deadline(), step: Step::Listing, ..scan }
    }

    /// A page is large, and may wait behind vertices.
    fn scan_deadline(&self) -> Instant {
        self.now + (self.tempo.patience() + INTERVAL) * self.catch_up.slack
    }

    pub(super) fn on_listed(&mut self, from: Voter, number: u64, ids: Vec<Txid>, total: u64) {
        let is_awaited = |it: &mut Scan| {
            (it.source, it.number) == (from, number) && matches!(it.step, Step::Listing)
        };
        let Some(mut scan) = self.catch_up.scan.take_if(is_awaited) else { return };
        let end = *scan.end.get_or_insert(total);
        // Nobody but a liar sends a short page, or lists more of this node's payments than it has.
        let known =
            self.books.summary.accepted + (self.conflicts.len() + self.verifying.len()) as u64;
        if ids.len() < PAGE.min(end.saturating_sub(scan.position) as usize)
            || scan.position > known + PAGE as u64
        {
            return self.catch_up.scan = self.widen(&scan);
        }
        let mut missing = Vec::new();
        for (position, &id) in (scan.position..).zip(&ids) {
            let is_young =
                self.conflicts.get(id).is_some_and(|it| self.now - it.stall.arrived < POLLING_TIME);
            if self.is_ready() && (is_young || self.verifying.contains(&id)) {
                scan.skipped.get_or_insert(position);
            } else if !matches!(self.books.get(&id), Some(Fate::Accepted(_))) {
                missing.push(id);
            }
        }
        scan.position += ids.len() as u64;
        self.catch_up.scan = if missing.is_empty() {
            self.next_page(scan)
        } else {
            Some(self.summon_jury(scan, missing))
        };
    }

    fn summon_jury(&mut self, scan: Scan, ids: Vec<Txid>) -> Scan {
        let (stakes, is_small) =
            (&self.genesis.stakes, self.genesis.stakes.voters().len() <= JURY_DRAWS.into());
        let mut jury =
            if is_small { stakes.census() } else { stakes.sample(JURY_DRAWS, &mut self.rng) };
        let (majority, number) = (jury.outstanding() / 2 + 1, self.next_number());
        jury.take(self.me);
        let votes = ids.iter().map(|&id| (id, 0)).collect();
        self.send_to_all(jury.awaited(), &Message::Confirm(number, ids));
        Scan {
            number,
            deadline: self.scan_deadline(),
            step: Step::Confirming { jury, majority, votes },
            ..scan
        }
    }

    pub(super) fn on_confirmed(&mut self, from: Voter, number: u64, are_accepted: &[bool]) {
        if let Some(Scan { step: Step::Confirming { jury, votes, .. }, number: asked, .. }) =
            &mut self.catch_up.scan
            && *asked == number
            && let Some(weight) = jury.take(from)
        {
            votes
                .iter_mut()
                .zip(are_accepted)
                .for_each(|((_, votes), &yes)| *votes += weight * u64::from(yes));
        }
    }

    pub(super) fn excuse_juror(&mut self, peer: Voter) {
        if let Some(Scan { step: Step::Confirming { jury, .. }, .. }) = &mut self.catch_up.scan {
            jury.take(peer);
        }
    }

    fn advance(&mut self, mut scan: Scan, alarm: &mut Alarm) -> Option<Scan> {
        let is_late = alarm.is_due(scan.deadline);
        self.catch_up.slack = SLACK_MAX.min(self.catch_up.slack << u32::from(is_late));
        match &mut scan.step {
            Step::Listing => (!is_late).then_some(scan),
            Step::Confirming { jury, majority, votes } => {
                let is_open = |&(_, votes): &_| {
                    (votes..=votes + jury.outstanding()).contains(majority) && votes < *majority
                };
                if !is_late && votes.iter().any(is_open) {
                    return Some(scan);
                }
                let rest =
                    Vec::from_iter(votes.iter().filter(|it| it.1 >= *majority).map(|it| it.0));
                self.conflicts.confirmed.extend(&rest);
                rest.iter().for_each(|&id| self.conflicts.accept_if_due(id, &mut self.books));
                let is_whole = rest.len() == votes.len();
                self.advance(
                    Scan {
                        step: Step::Fetching { rest, asked: 0, times: 0, is_whole },
                        deadline: self.scan_deadline(),
                        ..scan
                    },
                    alarm,
                )
            }
            Step::Fetching { rest, asked, times, is_whole } => {
                let is_done = |id: &&Txid| self.books.get::<Fate>(id).is_some();
                let done = rest.iter().take_while(is_done).count();
                rest.drain(..done);
                if done > 0 {
                    (*asked, *times) = (asked.saturating_sub(done), 0);
                }
                if rest.is_empty() {
                    let next = if *is_whole { self.next_page(scan) } else { None };
                    return next.inspect(|scan| alarm.ring_by(scan.deadline));
                } else if *asked > 0 && !is_late {
                    return Some(scan);
                } else if *times == FETCHES_MAX {
                    return self.widen(&scan).inspect(|scan| alarm.ring_by(scan.deadline));
                }
                (*asked, *times) = (rest.len().min(WANTS_MAX), *times + 1);
                let missing = rest[..*asked].iter().filter(|id| !self.verifying.contains(id));
                self.send(
                    scan.source,
                    &Message::Fetch(missing.copied().map(Want::Payment).collect()),
                );
                scan.deadline = self.scan_deadline();
                alarm.ring_by(scan.deadline);
                Some(scan)
            }
        }
    }

    fn next_page(&mut self, scan: Scan) -> Option<Scan> {
        let end = scan.end.expect("a page has been read");
        if scan.position < end {
            return Some(self.read_on(scan));
        }
        let accepted = self.books.summary.accepted;
        if accepted + ((self.conflicts.len() + self.verifying.len()) as u64) < end {
            return self.widen(&scan);
        }
        self.catch_up.slack = 1;
        let level = scan.skipped.unwrap_or(end).min(accepted);
        self.catch_up.checked =
            if scan.skipped.is_some() { level } else { level.max(self.catch_up.checked) };
        None
    }

    /// What is missing lies further back.
    fn widen(&mut self, scan: &Scan) -> Option<Scan> {
        (scan.overlap < self.catch_up.checked)
            .then(|| self.begin_scan(scan.source, scan.overlap * OVERLAP_GROWTH))
    }
}
