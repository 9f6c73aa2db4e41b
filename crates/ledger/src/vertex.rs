//! A batch of payments, and its place in the DAG.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Payment;

/// One bit of a [`Slots`] for each.
pub(crate) const PAYMENTS_MAX: usize = 64;
pub(crate) const PARENTS_MAX: usize = 4;
pub(crate) const VERTEX_BYTES_MAX: usize = 512 << 10;

/// A set of the places in a vertex, as bits.
pub type Slots = u64;

/// The places in a set, lowest first.
pub(crate) fn each_slot(slots: Slots) -> impl Iterator<Item = usize> {
    let rests = std::iter::successors(Some(slots), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

/// Names a vertex. Ancestors sort before their descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VertexId {
    /// One more than its highest parent's, or 0 below the genesis.
    pub(crate) height: u64,
    digest: [u8; 32],
}

impl VertexId {
    pub(crate) const LOWEST: Self = Self { height: 0, digest: [0; 32] };
}

/// A vertex as it is encoded.
#[derive(Serialize, Deserialize)]
struct Written<'a> {
    /// Tells a reissue from the original.
    nonce: u64,
    parents: Vec<VertexId>,
    #[serde(borrow)]
    payments: Vec<Raw<'a>>,
}

/// A slice that serde copies at once, and not byte by byte.
#[derive(Deserialize)]
struct Raw<'a>(&'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(self.0)
    }
}

/// A vertex whose payments have not been read, which is enough to know it again.
pub struct Vertex {
    pub(crate) id: VertexId,
    pub(crate) parents: Vec<VertexId>,
    pub(crate) bytes: Bytes,
    payments: Vec<Bytes>,
}

impl Vertex {
    /// `None` unless it is within the limits.
    pub fn new(nonce: u64, parents: Vec<VertexId>, payments: &[Arc<Payment>]) -> Option<Self> {
        let payments = payments.iter().map(|payment| Raw(payment.bytes())).collect();
        Self::decode(postcard::to_stdvec(&Written { nonce, parents, payments }).ok()?.into())
    }

    /// Reads a vertex from its bytes.
    pub fn decode(bytes: Bytes) -> Option<Self> {
        let within = (bytes.len() <= VERTEX_BYTES_MAX).then_some(&bytes[..])?;
        let (Written { parents, payments, .. }, []) = postcard::take_from_bytes(within).ok()?
        else {
            return None;
        };
        if parents.len() > PARENTS_MAX || !(1..=PAYMENTS_MAX).contains(&payments.len()) {
            return None;
        }
        let highest = parents.iter().map(|parent| parent.height).max();
        let height = highest.map_or(Some(0), |it| it.checked_add(1).filter(|&it| it < u64::MAX))?;
        let payments = payments.iter().map(|raw| bytes.slice_ref(raw.0)).collect();
        let id = VertexId { height, digest: blake3::hash(&bytes).into() };
        Some(Self { id, parents, bytes, payments })
    }

    /// Its name.
    pub fn id(&self) -> VertexId {
        self.id
    }

    /// As it is sent and stored.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// `None` if any is malformed or there twice, which no honest node would send.
    pub(crate) fn payments(&self) -> Option<Vec<Arc<Payment>>> {
        let decode = |bytes: &Bytes| Payment::decode(bytes.clone()).ok();
        let payments: Vec<_> = self.payments.iter().map(decode).collect::<Option<_>>()?;
        let ids = BTreeSet::from_iter(payments.iter().map(|payment| payment.id()));
        (ids.len() == payments.len()).then_some(payments)
    }
}
