//! The four places where it matters whether members may lie.
//!
//! | Seam | Under crash faults | Under Byzantine faults |
//! |---|---|---|
//! | [`Certifier`] | Counted acknowledgements | A hash chain and signatures |
//! | [`Admission`] | Every command, as it is | Signed requests, each once |
//! | [`SnapshotTrust`] | Any peer's checkpoint | One that enough members have signed |
//! | [`Authority`] | Any change, and any peer's word | The administrator's signature, then the voters' |
//!
//! A replica is given one [`FaultModel`] when it opens. Ordering calls it, and never asks which it is.

mod admission;
mod authority;
mod certifier;
mod snapshot_trust;

use hedgerow_consensus::{CommitRule, SigningContext};
use std::sync::Arc;

pub(crate) use self::admission::{Admission, MemberView};
pub(crate) use self::authority::{Accusation, Authority};
pub(crate) use self::certifier::{Certifier, Gap, Proposable};
pub(crate) use self::snapshot_trust::{
    DeliveryPoint, DownloadTerms, Offering, SnapshotSource, SnapshotTrust,
};
use super::retry::Rotation;
use super::services::PeerLimits;
use crate::protocol::Membership;

/// One implementation of all four seams.
pub(crate) trait FaultModel: Admission + SnapshotTrust + Authority + Send {
    /// What a new epoch needs of the fault model.
    fn begin_epoch(&self, membership: &Membership) -> EpochParts;

    /// How to treat peers that send forgeries, or ask for too much.
    fn peer_limits(&self) -> PeerLimits;
}

/// What a [`FaultModel`] makes for each epoch.
pub(crate) struct EpochParts {
    pub(crate) certifier: Box<dyn Certifier>,
    /// The keys and the commit rule, for an engine that signs.
    pub(crate) signing: Option<(Arc<SigningContext>, CommitRule)>,
    /// Whom to ask for the batches and decisions that are missing.
    pub(crate) rotation: Rotation,
}
