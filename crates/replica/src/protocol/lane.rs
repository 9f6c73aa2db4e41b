//! The messages that spread a lane's batches and certify them.

use std::fmt;

use hedgerow_consensus::{Digest, Height, LaneCertificate, LaneId, Signature, Tip};
use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::batch::Batch;

/// No message has more batches. It is above what fits into a page.
pub(super) const BATCHES_MAX: usize = 1 << 16;

/// A message about lanes. Each fault model uses some kinds, and rejects the others.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum LaneMessage {
    /// Consecutive batches: a new one from its origin, or the answer to a fetch.
    Batches {
        lane: LaneId,
        first: Height,
        #[serde(deserialize_with = "few_batches")]
        batches: Vec<Batch>,
        fetched: bool,
    },
    /// Under crash faults, to a lane's origin: the sender has synced every batch up to `height`.
    Stored { lane: LaneId, height: Height },
    /// Under crash faults, from a lane's origin: a quorum has synced every batch up to `height`.
    Certified { lane: LaneId, height: Height },
    /// Under Byzantine faults, from a lane's origin: what it says that its lane holds.
    Claim(LaneClaim),
    /// Under Byzantine faults, to a lane's origin: the sender has synced what it claimed.
    Custody { height: Height, signature: Signature },
    /// Under Byzantine faults: a quorum has signed for its custody of a lane.
    Certificate(LaneCertificate),
    /// Under Byzantine faults: the answer to a fetch of certified batches.
    ChainPage(ChainPage),
}

/// An origin's signature on the height and the digest of its lane.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LaneClaim {
    pub(crate) tip: Tip,
    pub(crate) signature: Signature,
}

/// Batches from any member, with the digests of those that follow them up to a certified height. So a
/// page can be checked by itself.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ChainPage {
    pub(crate) lane: LaneId,
    pub(crate) first: Height,
    #[serde(deserialize_with = "few_batches")]
    pub(crate) batches: Vec<Batch>,
    pub(crate) rest: Vec<Digest>,
}

/// The part of a heartbeat that says how much of one lane its sender has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LaneReport {
    pub(crate) lane: LaneId,
    pub(crate) held: Height,
    pub(crate) stored: Height,
    pub(crate) certified: Height,
}

/// The part of a heartbeat that repeats its sender's latest claim and certificates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LaneProofs {
    pub(crate) claim: Option<LaneClaim>,
    pub(crate) certificates: Vec<LaneCertificate>,
}

/// Decodes a list of batches, which may take far more memory than bytes if they are empty.
fn few_batches<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Batch>, D::Error> {
    struct Few;

    impl<'de> Visitor<'de> for Few {
        type Value = Vec<Batch>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(formatter, "at most {BATCHES_MAX} batches")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Batch>, A::Error> {
            let batches =
                std::iter::from_fn(|| list.next_element().transpose()).take(BATCHES_MAX + 1);
            let batches: Vec<_> = batches.collect::<Result<_, _>>()?;
            let count = batches.len();
            (count <= BATCHES_MAX)
                .then_some(batches)
                .ok_or_else(|| A::Error::invalid_length(count, &self))
        }
    }

    list.deserialize_seq(Few)
}
