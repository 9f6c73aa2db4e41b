//! Decoding a peer's message within bounds.

use std::fmt;

use hedgerow_consensus::{Engine, MEMBERS_MAX, PEERS_MAX, Seat};
use serde::Deserializer;
use serde::de::{Error as _, SeqAccess, Visitor};

use super::{Body, Envelope, Fetch, Message, Testimony};
use crate::batch::Batch;
use crate::lanes::Links;
use crate::rollback::SyncMark;
use crate::roster::{EpochNumber, Roster};
use crate::{COMMAND_BYTES_MAX, Handover};

/// The largest command behind others. Any larger batch might not fit into a page.
pub(super) const BATCH_BYTES_MAX: usize = COMMAND_BYTES_MAX + (1 << 20);

/// A list of empty things takes far more memory than bytes, so only data may come in larger messages.
pub(super) const PLAIN_BYTES_MAX: usize = 8 << 20;

/// The variants of `Body` and `Message` that are `Batches`, `Transfer` and `Links`.
const BULK_KINDS: [(u32, u32); 3] = [(1, 1), (1, 8), (1, 10)];

/// Above what fits into a page.
pub(super) const BATCHES_MAX: usize = 1 << 16;

/// A peer's message that no member of this version would send.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Malformed {
    #[error(transparent)]
    Encoding(#[from] postcard::Error),
    #[error("it names an impossible member, lane or position")]
    Contents,
    #[error("it is too large for its kind")]
    Size,
}

pub(crate) fn few_batches<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Batch>, D::Error> {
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

/// Lanes are checked only in a message of `epoch`, since those of others are never kept.
pub(crate) fn decode<E: Engine>(
    bytes: &[u8],
    epoch: EpochNumber,
    seat: Seat,
) -> Result<Envelope<E::Message>, Malformed> {
    let (_, _, body, kind): (SyncMark, EpochNumber, u32, u32) = postcard::from_bytes(bytes)?;
    if bytes.len() > PLAIN_BYTES_MAX && !BULK_KINDS.contains(&(body, kind)) {
        return Err(Malformed::Size);
    }
    let envelope: Envelope<E::Message> = postcard::from_bytes(bytes)?;
    let has_known_lanes = match &envelope.body {
        _ if envelope.epoch != epoch => true,
        Body::Engine(message) => E::cuts(message).all(|cut| cut.is_well_formed(seat)),
        Body::Replica(message) => message.has_known_lanes(seat),
    };
    let is_in_range = !matches!(&envelope.body, Body::Replica(it) if !it.is_in_range());
    (has_known_lanes && is_in_range).then_some(envelope).ok_or(Malformed::Contents)
}

impl Message {
    fn has_known_lanes(&self, seat: Seat) -> bool {
        match self {
            Self::Heartbeat(it) => it.lanes.iter().all(|report| seat.knows(report.lane.member)),
            Self::Batches { lane, .. }
            | Self::Links(Links { lane, .. })
            | Self::Fetch(Fetch::Batches { lane, .. } | Fetch::Links { lane, .. })
            | Self::Stored { lane, .. }
            | Self::Certified { lane, .. } => seat.knows(lane.member),
            Self::Decisions { decisions, .. } => {
                decisions.iter().all(|it| it.cut.is_well_formed(seat))
            }
            Self::Fetch(_)
            | Self::Probe(_)
            | Self::Touched(..)
            | Self::Transfer(_)
            | Self::Forked(_)
            | Self::Vouch(_) => true,
        }
    }

    fn is_in_range(&self) -> bool {
        match self {
            Self::Heartbeat(it) => {
                let is_short = |it: &Testimony| {
                    it.handovers.len() <= Handover::PER_PAGE && it.certificates.len() <= MEMBERS_MAX
                };
                it.credentials.roster.iter().all(Roster::is_well_formed)
                    && it.survey.round_trips.len() <= PEERS_MAX
                    && it.testimony.iter().all(is_short)
            }
            Self::Batches { batches, .. }
                if batches.iter().any(|it| it.weight() > BATCH_BYTES_MAX) =>
            {
                false
            }
            Self::Batches { first, .. }
            | Self::Decisions { first, .. }
            | Self::Links(Links { first, .. })
            | Self::Fetch(Fetch::Batches { first, .. } | Fetch::Decisions { first })
            | Self::Fetch(Fetch::Links { first, .. }) => (1..u64::MAX / 2).contains(first),
            _ => true,
        }
    }
}
