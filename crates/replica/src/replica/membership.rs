//! Changing the members: vetting a change, entering an epoch, and knowing whom to talk to.

use std::time::Duration;

use hedgerow_consensus::{Engine, Instant, MemberId, Signature};

use super::Replica;
use crate::agenda::Authority;
use crate::charter::Bar;
use crate::control::Control;
use crate::courier::Courier;
use crate::epoch::Epoch;
use crate::journal::Record;
use crate::peers::Weather;
use crate::roster::{Amendment, Roster};
use crate::{
    Change, Contact, Contacts, Fault, Output, PeerId, Refusal, RequestId, StateMachine, Version,
};

/// How long a promotion or an upgrade may take before it is proposed again.
const PROPOSAL_PAUSE: Duration = Duration::from_secs(1);

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// The roster that this member has applied, or else the best that it knows.
    pub(super) fn known_roster(&self) -> &Roster {
        Some(self.applier.roster()).filter(|it| !it.is_blank()).unwrap_or_else(|| self.rumour())
    }

    /// A roster that this member is yet to apply.
    fn rumour(&self) -> &Roster {
        self.later_roster.as_ref().unwrap_or(self.charter.founders())
    }

    pub(super) fn on_change(
        &mut self,
        id: RequestId,
        change: Change,
        warrant: Option<(u32, Signature)>,
    ) {
        let (own_epoch, (epoch, signature)) = (self.epoch.number, warrant.unzip());
        let is_signed =
            |it: &Authority| it.has_signed(epoch.unwrap_or(0), &change, signature.as_ref());
        let refusal = match self.applier.authority().map(is_signed) {
            // The administrator asks before it signs, since a liar could use its signature later.
            Some(false) => {
                self.vet(&Amendment::Ordered(change, None)).err().unwrap_or(Refusal::Unsigned)
            }
            Some(true) if epoch != Some(own_epoch) => Refusal::Overtaken,
            _ => return self.amend(id, Amendment::Ordered(change, signature)),
        };
        self.post.reply(id, Ok(Refusal::reply(Err(refusal))));
    }

    fn vet(&self, amendment: &Amendment) -> Result<(), Refusal> {
        let roster = self.applier.roster();
        let Some(next) = roster.amended(amendment)? else { return Ok(()) };
        if let Amendment::Ordered(Change::Replace(old, _), _) = *amendment
            && let Some(waiting) = roster.newcomers.first()
            && !roster.is_newcomer(old)
            && self.is_well(old)
        {
            return Err(Refusal::NewcomerWaits(waiting.name.clone()));
        }
        self.check_quorum(&next)
    }

    fn is_well(&self, id: PeerId) -> bool {
        match self.peers.find(id) {
            _ if id == self.config.me => self.survey().is_well(),
            peer => peer.is_some_and(|peer| self.peers.is_well(peer, self.time.now)),
        }
    }

    /// Proposes an amendment, unless it makes no sense or would leave too few voters that are well.
    /// It counts only in the epoch that it was vetted in, so two at once cannot both pass.
    fn amend(&mut self, id: RequestId, amendment: Amendment) {
        match self.vet(&amendment) {
            Ok(()) => self.submit(id, &Control::Amend(self.applier.roster().epoch, amendment)),
            refused => self.post.reply(id, Ok(Refusal::reply(refused))),
        }
    }

    /// A voter counts in the next epoch only once it has applied all of this one.
    fn check_quorum(&self, next: &Roster) -> Result<(), Refusal> {
        let unwell =
            next.voters.iter().map(|voter| &voter.contact).filter(|it| !self.is_well(it.id));
        let unwell = Vec::from_iter(unwell.map(|it| it.name.clone()));
        let (voters, needed) = (next.voters.len(), next.seat(0).quorum());
        let is_enough = voters - unwell.len() >= needed;
        is_enough.then_some(()).ok_or(Refusal::NoQuorum { voters, needed, unwell })
    }

    /// Gives a newcomer that has caught up its vote. It takes one voter more than may lie.
    pub(super) fn promote(&mut self, newcomer: PeerId, disk: u64) {
        if self.epoch.seat.is_voter()
            && self.applier.roster().is_newcomer(newcomer)
            && !self.applier.agenda().has_moved(self.epoch.seat.me(), newcomer, disk)
            && self.time.now >= self.propose_at
        {
            self.propose_at = self.time.now + PROPOSAL_PAUSE;
            self.amend(RequestId::OWN, Amendment::Promote(newcomer, disk));
        }
    }

    /// Members of an earlier release cannot talk to this one, so any quorum that decides this knows
    /// the version. It takes one voter more than may lie.
    pub(super) fn propose_upgrade(&mut self, weather: &Weather) {
        if weather.has_quorum && self.time.now >= self.propose_at {
            self.propose_at = self.time.now + PROPOSAL_PAUSE;
            let upgrade = Amendment::Upgrade(Version::LATEST);
            self.submit(RequestId::OWN, &Control::Amend(self.epoch.number, upgrade));
        }
    }

    /// Whether this member is a newcomer that would not slow the voters.
    pub(super) fn wants_vote(&self) -> bool {
        self.applier.roster().is_newcomer(self.config.me)
            && self.readiness.is_close(self.time.now, self.weather().round_time)
            && self.survey().is_well()
    }

    /// Moves on to the epoch of the roster that has been applied, and returns the one before.
    pub(super) fn enter_epoch(&mut self) -> Epoch<E> {
        let roster = self.applier.roster();
        let names = |members: &mut dyn Iterator<Item = &Contact>| {
            Vec::from_iter(members.map(|member| member.name.clone())).join(",")
        };
        let voters = names(&mut roster.voters.iter().map(|voter| &voter.contact));
        let (epoch, newcomers) = (roster.epoch, names(&mut roster.newcomers.iter()));
        let (engine, version) = (roster.engine, roster.version);
        tracing::info!(epoch, %engine, %version, voters, newcomers, "entered an epoch");
        let next = Epoch::new(roster, &self.config, &mut self.make_engine);
        let (ended, seat) =
            (std::mem::replace(&mut self.epoch, next), roster.seat_of(self.config.me));
        if self.charter.is_disowned_by(roster) {
            self.bar(Bar::Lost);
        }
        version.check().unwrap_or_else(|fault| self.stop(fault));
        let incarnation = self.charter.incarnation();
        self.epoch.engine.start(incarnation);
        self.log(Record::Epoch(self.epoch.number));
        let lane = (self.epoch.own_lane(incarnation), &self.epoch.lanes);
        self.origin.move_to(seat, lane, version, &ended.lanes, &mut self.post);
        self.reads.start_over(seat);
        self.update_contacts();
        self.steer_clock();
        (self.post.epoch, self.has_early_mail) = (self.epoch.number, true);
        (self.heartbeat_at, self.propose_at) = (Instant::default(), Instant::default());
        ended
    }

    /// Takes a roster from a heartbeat. Those in it may be the only ones left that can help.
    pub(super) fn hear_of(&mut self, roster: &Roster) {
        if roster.epoch > self.epoch.number.max(self.rumour().epoch) {
            self.later_roster = Some(roster.clone());
            self.update_contacts();
        }
    }

    /// Follows what has been applied within an epoch.
    pub(super) fn refresh_contacts(&mut self) {
        // Any decision of an epoch shows that a quorum of its voters has the state that it began with.
        let parts_with_leaver =
            self.has_leaver && self.applier.position() > self.applier.roster().since;
        let has_revoked = self.key_generations != self.applier.agenda().key_generations;
        if has_revoked {
            // Decisions are logged lazily, and a restart without a quorum must not bring a key back.
            self.journal.flush_by(self.time.now);
        }
        if parts_with_leaver || has_revoked {
            self.update_contacts();
        }
    }

    /// Numbers the peers anew, and tells the driver of them.
    pub(super) fn update_contacts(&mut self) {
        self.send_all_now();
        self.later_roster.take_if(|later| later.epoch <= self.epoch.number);
        let (roster, me) = (self.applier.roster(), self.config.me);
        self.guard.iter_mut().for_each(|guard| guard.lineage.skip_to(roster.lineup()));
        let leaver = roster.leaver.as_ref().filter(|_| self.applier.position() == roster.since);
        let mut peers = Vec::from_iter(roster.members().chain(leaver).cloned());
        if self.rumour().epoch > roster.epoch {
            let is_new = |guest: &&Contact| !peers.iter().any(|known| known.id == guest.id);
            peers.extend(Vec::from_iter(self.rumour().members().filter(is_new).cloned()));
        }
        peers.retain(|peer| peer.id != me);
        let is_refused = |id: &PeerId| leaver.is_none_or(|leaver| leaver.id != *id);
        let refused = Vec::from_iter(roster.removed.iter().copied().filter(is_refused));

        let mut ids = Vec::from_iter(peers.iter().map(|peer| peer.id));
        ids.insert(self.epoch.seat.me().index(), me);
        self.courier = Courier::new(self.epoch.seat, ids.len());
        self.peers.reseat(self.epoch.seat, roster, ids, self.time.now);
        self.marks.forget(&refused);
        self.key_generations.clone_from(&self.applier.agenda().key_generations);
        let (is_dismissed, key_generations) = (refused.contains(&me), self.key_generations.clone());
        self.has_leaver = leaver.is_some();
        self.outputs.push(Output::Contacts(Contacts { peers, refused, key_generations }));
        if is_dismissed {
            self.stop(Fault::Removed);
        }
    }

    /// Sends what is addressed by numbers that are about to change.
    fn send_all_now(&mut self) {
        let send = |peer: MemberId, bytes, priority| {
            self.outputs.push(Output::Send(self.peers.id(peer), bytes, priority));
        };
        self.courier.deliver_all(self.post.messages.drain(..), send);
    }
}
