//! What control commands act on: the roster, what is about to happen to it, the date's offset and
//! the keys that are revoked.
//!
//! Where members may lie, a change needs the administrator's signature, and anything else needs
//! more voters to move it than may lie. As many then sign the next lineup before the epoch ends.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hedgerow_consensus::{MemberId, MemberSet, Position, Realm, Signature, Verifier};
use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::roster::{Amendment, DiskId, Roster};
use crate::trust::{Forged, Handover};
use crate::{Change, Environment, KeyGenerations, PeerId, Refusal, Version};

/// What checks signatures on control commands.
pub(crate) struct Authority {
    pub(crate) realm: Realm,
    pub(crate) administrator: Verifier,
}

impl Authority {
    pub(crate) fn has_signed(
        &self,
        epoch: u32,
        change: &Change,
        warrant: Option<&Signature>,
    ) -> bool {
        warrant.is_some_and(|it| self.administrator.verify(&change.statement(epoch), it))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Agenda {
    pub(crate) roster: Roster,
    /// A roster that is agreed on, and the voters that have signed it so far.
    pub(crate) unsigned: Option<(Roster, BTreeMap<MemberId, Signature>)>,
    /// What the cut that is being applied ends with.
    pub(crate) next_roster: Option<Roster>,
    pub(crate) audits: bool,
    pub(crate) audited_at: Position,
    pub(crate) audit_movers: MemberSet,
    pub(crate) promotions: BTreeMap<(PeerId, MemberId), DiskId>,
    /// Each epoch's voters' signatures on the next.
    pub(crate) handovers: Vec<Handover>,
    /// Those whose lanes have held a forgery in this epoch. Nothing more of theirs is run, or checked.
    pub(crate) discredited: MemberSet,
    /// The version that each voter has moved to go to.
    pub(crate) upgrades: BTreeMap<MemberId, Version>,
    /// In microseconds.
    pub(crate) date_offset: i64,
    /// The offset that each voter has moved to take instead.
    pub(crate) date_motions: BTreeMap<MemberId, i64>,
    pub(crate) key_generations: KeyGenerations,
}

impl Agenda {
    pub(crate) fn environment(&self) -> Environment {
        Environment { version: self.roster.version, date_offset_micros: self.date_offset }
    }

    pub(crate) fn run(
        &mut self,
        origin: MemberId,
        control: &[u8],
        authority: Option<&Authority>,
    ) -> Result<Result<(), Refusal>, Forged> {
        let is_closed = self.next_roster.is_some() || self.unsigned.is_some();
        match postcard::from_bytes(control).map_err(|_| Forged)? {
            Control::Barrier => {}
            Control::Audit(asked_at) if self.audits || asked_at < self.audited_at => {}
            Control::Audit(_) => {
                self.audit_movers.insert(origin);
                if self.audit_movers.len() > self.roster.liars() {
                    (self.audits, self.audit_movers) = (true, MemberSet::default());
                }
            }
            Control::Amend(epoch, _) if epoch != self.roster.epoch || is_closed => {
                return Ok(Err(Refusal::Overtaken));
            }
            Control::Amend(_, amendment) => return self.amend(origin, &amendment, authority),
            Control::Endorse(epoch, signature) if epoch == self.roster.epoch => {
                self.endorse(origin, signature, authority.ok_or(Forged)?.realm)?;
            }
            Control::Endorse(..) => {}
            Control::SetDateOffset { from, .. } if from != self.date_offset => {}
            Control::SetDateOffset { to, .. } => self.move_date(origin, to),
            // Those keys are never renewed, and a liar could otherwise lock anybody out.
            Control::KeyUsed(..) if authority.is_some() => return Err(Forged),
            Control::KeyUsed(holder, generation) => {
                let oldest = self.key_generations.entry(holder).or_default();
                *oldest = generation.max(*oldest);
            }
        }
        Ok(Ok(()))
    }

    /// The offset moves only as far as some voter that does not lie wants it to.
    fn move_date(&mut self, origin: MemberId, offset: i64) {
        self.date_motions.insert(origin, offset);
        let (seat, motions) = (self.roster.seat(0), self.date_motions.values().copied());
        let later = seat.credible_high(motions.clone()).filter(|&it| it > self.date_offset);
        let earlier = seat.credible_high(motions.map(Reverse)).map(|Reverse(it)| it);
        if let Some(offset) = later.or(earlier.filter(|&it| it < self.date_offset)) {
            self.date_offset = offset;
            self.date_motions.clear();
        }
    }

    fn amend(
        &mut self,
        origin: MemberId,
        amendment: &Amendment,
        authority: Option<&Authority>,
    ) -> Result<Result<(), Refusal>, Forged> {
        let next = match self.roster.amended(amendment) {
            Ok(Some(next)) => next,
            other => return Ok(other.map(drop)),
        };
        match amendment {
            Amendment::Ordered(change, warrant) => {
                let is_signed =
                    |it: &Authority| it.has_signed(self.roster.epoch, change, warrant.as_ref());
                authority.is_none_or(is_signed).then_some(()).ok_or(Forged)?;
            }
            &Amendment::Promote(id, disk) => {
                self.promotions.insert((id, origin), disk);
                let alike = self.promotions.iter().filter(|&(key, &it)| (key.0, it) == (id, disk));
                if alike.count() <= self.roster.liars() {
                    return Ok(Ok(()));
                }
            }
            &Amendment::Upgrade(version) => {
                self.upgrades.insert(origin, version);
                let alike = self.upgrades.values().filter(|&&it| it == version);
                if alike.count() <= self.roster.liars() {
                    return Ok(Ok(()));
                }
            }
        }
        match authority {
            Some(_) => self.unsigned = Some((next, BTreeMap::new())),
            None => self.next_roster = Some(next),
        }
        Ok(Ok(()))
    }

    fn endorse(
        &mut self,
        origin: MemberId,
        signature: Signature,
        realm: Realm,
    ) -> Result<(), Forged> {
        let unsigned = self.unsigned.as_mut();
        let Some((next, signatures)) = unsigned.filter(|(_, it)| !it.contains_key(&origin)) else {
            return Ok(());
        };
        let (lineup, keyring) = (next.lineup(), self.roster.lineup().keyring(realm));
        keyring.verify_one(origin, &lineup.statement(), &signature).then_some(()).ok_or(Forged)?;
        signatures.insert(origin, signature);
        if signatures.len() > self.roster.liars() {
            let shares = signatures.iter().map(|(&member, signature)| (member, signature));
            let certificate = keyring.join(&lineup.statement(), shares).expect("each is checked");
            self.handovers.push(Handover { lineup, certificate });
            self.next_roster = self.unsigned.take().map(|(next, _)| next);
        }
        Ok(())
    }

    /// The roster that waits for the signature of `voter`.
    pub(crate) fn awaits(&self, voter: MemberId) -> Option<&Roster> {
        self.unsigned.as_ref().filter(|(_, it)| !it.contains_key(&voter)).map(|(next, _)| next)
    }

    pub(crate) fn audit_movers(&self) -> MemberSet {
        self.audit_movers
    }

    pub(crate) fn has_moved(&self, voter: MemberId, newcomer: PeerId, disk: DiskId) -> bool {
        self.promotions.get(&(newcomer, voter)) == Some(&disk)
    }

    /// Ends the cut at `position`. Returns whether members now audit their state.
    pub(crate) fn end_cut(&mut self, position: Position) -> bool {
        let audits = std::mem::take(&mut self.audits);
        self.audited_at = if audits { position } else { self.audited_at };
        if let Some(next) = self.next_roster.take() {
            let Self { handovers, date_offset, key_generations, .. } = std::mem::take(self);
            let roster = Roster { since: position, ..next };
            *self = Self { roster, handovers, date_offset, key_generations, ..Self::default() };
        }
        audits
    }

    /// A page of the handovers that lead on from `epoch`.
    pub(crate) fn handovers_after(&self, epoch: u32) -> Vec<Handover> {
        let first = self.handovers.partition_point(|it| it.lineup.epoch <= epoch);
        self.handovers[first..].iter().take(Handover::PER_PAGE).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use hedgerow_consensus::EngineKind;

    use super::*;
    use crate::roster::tests::contact;

    #[test]
    fn one_liar_among_four_neither_moves_the_date_nor_raises_the_version() {
        let roster = Roster::of_founders(&[0, 1, 2, 3].map(contact), EngineKind::HotStuff, 0);
        let roster = Roster { version: Version::V1, ..roster };
        let mut agenda = Agenda { roster, ..Agenda::default() };
        let mut run = |voter, control: Control| {
            agenda.run(MemberId(voter), &control.encode(), None).unwrap().unwrap();
            agenda.end_cut(1);
            agenda.environment()
        };
        let upgrade = || Control::Amend(1, Amendment::Upgrade(Version::V2));
        for _ in 0..2 {
            run(0, Control::SetDateOffset { from: 0, to: 9000 });
            assert_eq!(
                run(0, upgrade()),
                Environment { version: Version::V1, date_offset_micros: 0 }
            );
        }
        assert_eq!(run(1, Control::SetDateOffset { from: 0, to: -5 }).date_offset_micros, 0);
        assert_eq!(run(2, Control::SetDateOffset { from: 0, to: -7 }).date_offset_micros, -5);
        assert_eq!(run(1, upgrade()), Environment { version: Version::V2, date_offset_micros: -5 });
    }
}
