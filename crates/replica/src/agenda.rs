//! What control commands act on: the roster, and what is about to happen to it.
//!
//! Where members may lie, a change needs the administrator's signature, and a promotion or an audit
//! needs more voters to move it than may lie. As many then sign the next lineup before the epoch ends.

use std::collections::BTreeMap;

use hedgerow_consensus::{MemberId, MemberSet, Position, Realm, Signature, Verifier};
use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::roster::{Amendment, DiskId, Roster};
use crate::trust::{Forged, Handover};
use crate::{Change, PeerId, Refusal};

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
    unsigned: Option<(Roster, BTreeMap<MemberId, Signature>)>,
    /// What the cut that is being applied ends with.
    next_roster: Option<Roster>,
    audits: bool,
    audited_at: Position,
    audit_movers: MemberSet,
    promotions: BTreeMap<(PeerId, MemberId), DiskId>,
    /// Each epoch's voters' signatures on the next.
    pub(crate) handovers: Vec<Handover>,
    /// Those whose lanes have held a forgery in this epoch. Nothing more of theirs is run, or checked.
    pub(crate) discredited: MemberSet,
}

impl Agenda {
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
        }
        Ok(Ok(()))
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
            let handovers = std::mem::take(&mut self.handovers);
            *self =
                Self { roster: Roster { since: position, ..next }, handovers, ..Self::default() };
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
    use super::*;
    use crate::wire::encode;

    /// The stored fixtures have no change under way.
    #[test]
    fn the_stored_form_of_a_change_under_way_is_pinned() {
        let agenda = Agenda {
            next_roster: Some(Roster::default()),
            audits: true,
            audited_at: 4,
            audit_movers: MemberId(1).into(),
            promotions: [((PeerId(7), MemberId(8)), 9)].into(),
            discredited: MemberId(0).into(),
            ..Agenda::default()
        };
        let roster = encode(&Roster::default());
        let expected = [&roster[..], &[0, 1], &roster, &[1, 4, 2, 1, 7, 8, 9, 0, 1]].concat();
        assert_eq!(encode(&agenda), expected);
    }
}
