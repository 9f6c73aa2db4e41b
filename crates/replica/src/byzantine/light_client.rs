//! Following the members from epoch to epoch, by their signatures alone.

use hedgerow_consensus::{Certificate, Keyring, LogPosition, SigningDomain, Statement};

use crate::error::Forged;
use crate::protocol::{Attestation, EpochChangeProof, EpochNumber, ValidatorSet};

/// The keys of one epoch's voters, and how many of their signatures include an honest one.
#[derive(Clone, Debug)]
pub(super) struct Witnesses {
    pub(super) keyring: Keyring,
    pub(super) needed: usize,
}

/// Knows the latest validator set that is proven, and checks what its voters have signed.
#[derive(Clone, Debug)]
pub struct LightClient {
    domain: SigningDomain,
    latest: ValidatorSet,
    witnesses: Witnesses,
    /// The witnesses of the epoch before, since all honest members may still be in that.
    witnesses_before: Option<Witnesses>,
}

impl LightClient {
    /// Starts from a validator set that is trusted.
    pub fn new(trusted: ValidatorSet, domain: SigningDomain) -> Self {
        let witnesses =
            Witnesses { keyring: trusted.keyring(domain), needed: trusted.max_byzantine() + 1 };
        Self { domain, latest: trusted, witnesses, witnesses_before: None }
    }

    /// The latest validator set.
    pub fn latest(&self) -> &ValidatorSet {
        &self.latest
    }

    /// Where its voters' signatures count.
    pub fn domain(&self) -> SigningDomain {
        self.domain
    }

    pub(super) fn keyring(&self) -> &Keyring {
        &self.witnesses.keyring
    }

    /// The witnesses of `epoch`, if they are known.
    pub(super) fn witnesses(&self, epoch: EpochNumber) -> Option<&Witnesses> {
        match self.latest.epoch.checked_sub(epoch)? {
            0 => Some(&self.witnesses),
            1 => self.witnesses_before.as_ref(),
            _ => None,
        }
    }

    /// Whether more voters than may lie have signed `statement`.
    fn verify(&self, statement: &Statement, certificate: &Certificate) -> bool {
        let witnesses = self.witnesses(statement.epoch);
        witnesses.is_some_and(|it| it.keyring.verify(statement, certificate, it.needed))
    }

    /// The position of the checkpoint, if its attestation is true.
    pub fn attested_position(&self, attestation: &Attestation) -> Option<LogPosition> {
        let is_true = self.verify(&attestation.digest.statement(), &attestation.certificate);
        is_true.then_some(attestation.digest.position)
    }

    /// Takes a validator set that is trusted, if it is a later one.
    pub(super) fn skip_to(&mut self, trusted: ValidatorSet) {
        if trusted.epoch > self.latest.epoch {
            let is_next = trusted.epoch == self.latest.epoch + 1;
            let before = std::mem::replace(self, Self::new(trusted, self.domain));
            self.witnesses_before = is_next.then_some(before.witnesses);
        }
    }

    /// Follows the proofs that lead on from here, and returns whether there were any.
    pub fn follow(&mut self, proofs: &[EpochChangeProof]) -> Result<bool, Forged> {
        let before = self.latest.epoch;
        for EpochChangeProof { validator_set, certificate } in proofs {
            if validator_set.epoch == self.latest.epoch + 1 {
                self.verify(&validator_set.statement(), certificate).then_some(()).ok_or(Forged)?;
                self.skip_to(validator_set.clone());
            }
        }
        Ok(self.latest.epoch > before)
    }
}
