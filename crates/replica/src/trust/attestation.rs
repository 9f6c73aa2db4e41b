//! Checkpoints that more members have signed than may lie. No other is copied.
//!
//! Signing every checkpoint would take a scan of the whole store each time. So only an audit's is
//! signed, and a member that a peer has asked for a copy calls for an audit.

use std::time::Duration;

use hedgerow_consensus::{Certificate, Instant, MemberId, MemberSet, Position, Signature, Tally};
use hedgerow_store::Checkpoint;
use serde::{Deserialize, Serialize};

use super::Lineage;
use crate::audit::Finding;

/// A checkpoint is kept this long after any peer has seemed to need it.
const KEEP: Duration = Duration::from_secs(60);

/// A peer that still needs a copy asks again within this time.
const WANT: Duration = Duration::from_secs(5);

/// The digest of a checkpoint, and the signatures on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attestation {
    pub(crate) finding: Finding,
    certificate: Certificate,
}

impl Attestation {
    /// A true copy is shorter than this.
    pub fn bytes_max(&self) -> u64 {
        self.finding.copy_bytes_max()
    }

    /// The checkpoint's position, if the lineage vouches for it.
    pub fn position_under(&self, lineage: &Lineage) -> Option<Position> {
        let is_true = lineage.vouches_for(&self.finding.statement(), &self.certificate);
        is_true.then_some(self.finding.position)
    }
}

struct Pin {
    checkpoint: Checkpoint,
    finding: Finding,
    tally: Tally,
    certificate: Option<Certificate>,
}

/// Keeps the latest audit's checkpoint, and has the history behind it kept.
#[derive(Default)]
pub(crate) struct Exhibitor {
    pin: Option<Pin>,
    /// The first position that a copy may still be under way for, and how much was applied by then.
    retained: Option<(Position, u64)>,
    /// The same for the latest audit.
    latest: (Position, u64),
    needed_at: Instant,
    wanted_at: Option<Instant>,
}

impl Exhibitor {
    pub(crate) fn on_audit(&mut self, position: Position, applied_bytes: u64, now: Instant) {
        self.latest = (position, applied_bytes);
        self.retained.get_or_insert(self.latest);
        self.needed_at = now;
    }

    pub(crate) fn on_finding(&mut self, checkpoint: Checkpoint, finding: Finding) {
        let (tally, is_retained) = (Tally::new(finding.statement()), self.retained.is_some());
        self.pin = is_retained.then_some(Pin { checkpoint, finding, tally, certificate: None });
    }

    /// Takes the voters' latest findings, and returns those whose signatures are forged.
    pub(crate) fn gather<'a>(
        &mut self,
        findings: impl Iterator<Item = (MemberId, Finding, &'a Signature)>,
        (epoch, lineage): (u32, &Lineage),
    ) -> MemberSet {
        let mut forgers = MemberSet::default();
        // In another epoch, seats mean other members.
        let is_open = |pin: &&mut Pin| pin.certificate.is_none() && pin.finding.epoch == epoch;
        if let Some(pin) = self.pin.as_mut().filter(is_open)
            && let Some((keyring, needed)) = lineage.witnesses(epoch)
        {
            for (member, _, signature) in findings.filter(|(_, it, _)| *it == pin.finding) {
                pin.tally.add(member, signature.clone(), false);
            }
            pin.certificate = pin.tally.certify(keyring, needed, &mut forgers);
        }
        forgers
    }

    /// What may be copied in `epoch`.
    pub(crate) fn exhibit(&self, epoch: u32) -> Option<(&Checkpoint, Attestation)> {
        let Pin { checkpoint, finding, certificate, .. } = self.pin.as_ref()?;
        let attestation = Attestation { finding: *finding, certificate: certificate.clone()? };
        (finding.epoch == epoch).then_some((checkpoint, attestation))
    }

    pub(crate) fn pinned_at(&self) -> Option<Position> {
        self.pin.as_ref().map(|pin| pin.finding.position)
    }

    pub(crate) fn on_wanted(&mut self, now: Instant) {
        (self.wanted_at, self.needed_at) = (Some(now), now);
    }

    pub(crate) fn is_wanted(&self, epoch: u32, now: Instant) -> bool {
        self.wanted_at.is_some_and(|at| now - at < WANT) && self.exhibit(epoch).is_none()
    }

    /// History after this position must stay.
    pub(crate) fn retained(&self) -> Position {
        self.retained.map_or(Position::MAX, |(position, _)| position)
    }

    /// Lets go of what nobody needs, or what has come to hold back more than `bytes_max`.
    pub(crate) fn release(
        &mut self,
        is_needed: bool,
        (applied_bytes, bytes_max): (u64, u64),
        now: Instant,
    ) -> Option<Checkpoint> {
        self.needed_at = if is_needed { now } else { self.needed_at };
        let is_idle = now - self.needed_at > KEEP;
        let is_over = |&(_, since): &(Position, u64)| is_idle || applied_bytes - since > bytes_max;
        self.retained.take_if(|it| is_over(it))?;
        // Dropping a fresh checkpoint too would call for an audit, whose bytes would make the next
        // member drop its own, without end.
        self.retained = Some(self.latest).filter(|latest| !is_over(latest));
        let kept_from = self.retained();
        self.pin.take_if(|pin| pin.finding.position < kept_from).map(|pin| pin.checkpoint)
    }

    /// History has skipped ahead, and no longer leads on from the checkpoint.
    pub(crate) fn forget(&mut self) {
        *self = Self::default();
    }
}
