//! Decoding a peer's message within bounds.

use hedgerow_consensus::{AnyEngine, Engine, LaneId, MEMBERS_MAX, PEERS_MAX, QuorumConfig};
use hedgerow_machine::COMMAND_BYTES_MAX;

use super::heartbeat::Heartbeat;
use super::ids::EpochNumber;
use super::lane::{ChainPage, LaneMessage};
use super::manifest::Manifest;
use super::membership::Membership;
use super::message::{Envelope, ExcerptRequest, Fetch, Message};
use super::validators::EpochChangeProof;

/// The largest command behind others. Any larger batch might not fit into a page.
pub(super) const BATCH_BYTES_MAX: usize = COMMAND_BYTES_MAX + (1 << 20);

/// A list of empty things takes far more memory than bytes, so only data may come in larger messages.
pub(super) const PLAIN_BYTES_MAX: usize = 8 << 20;

/// The numbers of the variants [`Message::Lane`] and [`Message::Transfer`], which carry data.
const BULK_VARIANTS: [u32; 2] = [1, 2];

/// The number of the variant [`Message::Excerpts`]. It carries data as a list, so it may be large only where no member lies.
const EXCERPTS_VARIANT: u32 = 10;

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

/// Decodes a message. Its lanes are checked only if it is of `epoch`, since those of other epochs are
/// never kept. `may_lie` is whether the cluster must bear members that do.
pub(crate) fn decode(
    bytes: &[u8],
    epoch: EpochNumber,
    quorums: QuorumConfig,
    may_lie: bool,
) -> Result<Envelope, Malformed> {
    let Envelope::<u32> { message: variant, .. } = postcard::from_bytes(bytes)?;
    let may_be_large =
        BULK_VARIANTS.contains(&variant) || (variant == EXCERPTS_VARIANT && !may_lie);
    if bytes.len() > PLAIN_BYTES_MAX && !may_be_large {
        return Err(Malformed::Size);
    }
    let envelope: Envelope = postcard::from_bytes(bytes)?;
    let has_known_lanes = envelope.epoch != epoch || has_known_lanes(&envelope.message, quorums);
    let is_sound = has_known_lanes && is_in_range(&envelope.message);
    is_sound.then_some(envelope).ok_or(Malformed::Contents)
}

fn has_known_lanes(message: &Message, quorums: QuorumConfig) -> bool {
    let is_known = |lane: &LaneId| quorums.knows(lane.member);
    match message {
        Message::Engine(message) => AnyEngine::cuts(message).all(|cut| cut.is_well_formed(quorums)),
        Message::Heartbeat(heartbeat) => heartbeat.lanes.iter().all(|it| is_known(&it.lane)),
        Message::Lane(
            LaneMessage::Batches { lane, .. }
            | LaneMessage::Stored { lane, .. }
            | LaneMessage::Certified { lane, .. }
            | LaneMessage::ChainPage(ChainPage { lane, .. }),
        )
        | Message::Fetch(Fetch::Batches { lane, .. } | Fetch::ChainPage { lane, .. }) => {
            is_known(lane)
        }
        Message::Decisions { decisions, .. } => {
            decisions.iter().all(|decision| decision.cut.is_well_formed(quorums))
        }
        Message::Lane(
            LaneMessage::Claim(_) | LaneMessage::Custody { .. } | LaneMessage::Certificate(_),
        )
        | Message::Fetch(Fetch::Decisions { .. })
        | Message::ReadIndexRequest(_)
        | Message::ReadIndexReply(..)
        | Message::Transfer(_)
        | Message::ExcerptRequest(_)
        | Message::Excerpts(_)
        | Message::Rejoin(..)
        | Message::Readmitted(..)
        | Message::ManifestOffer(_)
        | Message::Forked(_) => true,
    }
}

fn is_in_range(message: &Message) -> bool {
    let is_possible = |first: &u64| (1..u64::MAX / 2).contains(first);
    match message {
        Message::Heartbeat(heartbeat) => has_short_lists(heartbeat),
        Message::ExcerptRequest(request) => request.places.len() <= ExcerptRequest::PLACES_MAX,
        Message::Excerpts(answer) => answer.excerpts.len() <= ExcerptRequest::PLACES_MAX,
        Message::ManifestOffer(offer) => {
            let Manifest { position, is_amid_cut, control_state, delivered, .. } = &offer.manifest;
            let membership = &control_state.membership;
            is_possible(position)
                && !is_amid_cut
                && membership.is_well_formed()
                && delivered.is_well_formed(membership.quorums())
        }
        Message::Lane(LaneMessage::Batches { first, batches, .. }) => {
            is_possible(first) && batches.iter().all(|batch| batch.weight() <= BATCH_BYTES_MAX)
        }
        Message::Decisions { first, .. }
        | Message::Lane(LaneMessage::ChainPage(ChainPage { first, .. }))
        | Message::Fetch(
            Fetch::Batches { first, .. }
            | Fetch::Decisions { first }
            | Fetch::ChainPage { first, .. },
        ) => is_possible(first),
        _ => true,
    }
}

fn has_short_lists(heartbeat: &Heartbeat) -> bool {
    heartbeat.credentials.membership.iter().all(Membership::is_well_formed)
        && heartbeat.stats.round_trips.len() <= PEERS_MAX
        && heartbeat.membership_proofs.proofs.len() <= EpochChangeProof::PER_PAGE
        && heartbeat.lane_proofs.certificates.len() <= MEMBERS_MAX
}
