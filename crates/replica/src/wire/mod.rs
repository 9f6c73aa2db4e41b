//! What members send each other, encoded with postcard.

#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    Decision, Engine, Height, Incarnation, Instant, LaneCertificate, LaneId, MEMBERS_MAX, Mark,
    MemberSet, PEERS_MAX, Position, Seat,
};
use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::audit::AuditReport;
use crate::batch::Batch;
use crate::charter::Credentials;
use crate::lanes::{Claim, Links, Vouch};
use crate::ranking::Survey;
use crate::roster::{EpochNumber, Roster};
use crate::snapshot::{ChunkId, Offer};
use crate::trust::Outcome;
use crate::{COMMAND_BYTES_MAX, Handover, LogTime, Priority, RequestError, RequestId};

/// Rises with every change to the messages of the replica or of an engine.
pub const PROTOCOL_VERSION: u32 = 1;

/// The largest command behind others. Any larger batch might not fit into a page.
const BATCH_BYTES_MAX: usize = COMMAND_BYTES_MAX + (1 << 20);

/// A list of empty things takes far more memory than bytes, so only data may come in larger messages.
pub(crate) const PLAIN_BYTES_MAX: usize = 8 << 20;

/// The variants of `Body` and `Message` that are `Batches`, `Transfer` and `Links`.
const BULK_KINDS: [(u32, u32); 3] = [(1, 1), (1, 8), (1, 10)];

/// Above what fits into a page.
const BATCHES_MAX: usize = 1 << 16;

const REPLY_BYTES_PER_POLL: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope<E> {
    /// Seats, lanes and the positions beyond an epoch's end mean nothing in another.
    pub(crate) epoch: EpochNumber,
    pub(crate) body: Body<E>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Body<E> {
    Engine(E),
    Replica(Message),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Heartbeat(Box<Heartbeat>),
    /// Consecutive batches: a new one from its origin, or the answer to a fetch from anyone.
    Batches {
        lane: LaneId,
        first: Height,
        #[serde(deserialize_with = "few_batches")]
        batches: Vec<Batch>,
        fetched: bool,
    },
    /// To a lane's origin: the sender has synced every batch up to `height`.
    Stored {
        lane: LaneId,
        height: Height,
    },
    /// From a lane's origin: a quorum has.
    Certified {
        lane: LaneId,
        height: Height,
    },
    Fetch(Fetch),
    Decisions {
        first: Position,
        decisions: Vec<Decision>,
        fetched: bool,
    },
    Probe(Nonce),
    Touched(Nonce, Mark),
    Transfer(Transfer),
    /// Under HotStuff, in the place of `Stored` and `Certified`.
    Vouch(Vouch),
    Links(Links),
}

/// Answered in the sender's epoch, even by a member that has left it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Fetch {
    Batches { lane: LaneId, first: Height, applied: Position },
    Decisions { first: Position },
    Links { lane: LaneId, first: Height, through: Height, applied: Position },
}

/// Copying a store, which goes on across epochs.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Transfer {
    /// The answer to a request for something that was trimmed.
    Offer(Offer),
    /// The first chunk starts a copy, under a name that the asker has chosen.
    Fetch(ChunkId),
    Chunk(ChunkId, Bytes),
    /// The donor has forgotten the copy.
    Gone(Nonce),
}

/// Names a round of the read barrier or a copy of the store, across restarts too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Nonce {
    pub(crate) incarnation: Incarnation,
    pub(crate) round: u64,
}

/// A member's whole standing. It repeats every acknowledgement and announcement, so none of
/// those needs a timer of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub(crate) credentials: Credentials,
    pub(crate) pulse: Pulse,
    pub(crate) survey: Survey,
    pub(crate) progress: Progress,
    pub(crate) lanes: Vec<LaneReport>,
    pub(crate) audit: AuditReport,
    /// From a newcomer that has caught up.
    pub(crate) wants_vote: bool,
    pub(crate) testimony: Option<Testimony>,
}

/// The part of a heartbeat that a member of a HotStuff cluster can check.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Testimony {
    /// That of the latest lineup that the sender knows.
    pub(crate) lineup_epoch: EpochNumber,
    pub(crate) handovers: Vec<Handover>,
    pub(crate) claim: Option<Claim>,
    pub(crate) certificates: Vec<LaneCertificate>,
}

/// The part of a heartbeat that measures the link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub(crate) stamp: Stamp,
    /// The receiver's latest stamp, and how long ago it arrived.
    pub(crate) echo: Option<(Stamp, Duration)>,
    pub(crate) wants_echo: bool,
    pub(crate) wall: LogTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) incarnation: Incarnation,
    pub(crate) sent: Instant,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Every decision up to here is known.
    pub(crate) decided: Position,
    pub(crate) applied: Position,
    /// After a crash, the sender would get this far from its own disk.
    pub(crate) recoverable: Position,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LaneReport {
    pub(crate) lane: LaneId,
    pub(crate) held: Height,
    pub(crate) stored: Height,
    pub(crate) certified: Height,
}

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
    let (_, body, kind): (EpochNumber, u32, u32) = postcard::from_bytes(bytes)?;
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

#[derive(Debug)]
pub(crate) struct Letter {
    pub(crate) to: MemberSet,
    pub(crate) bytes: Bytes,
    /// Whether it is part of every write, and so worth grouping.
    pub(crate) is_routine: bool,
    pub(crate) priority: Priority,
}

/// Messages and replies that are free to leave.
#[derive(Debug, Default)]
pub(crate) struct Post {
    pub(crate) epoch: EpochNumber,
    pub(crate) messages: Vec<Letter>,
    pub(crate) replies: Vec<(RequestId, Result<Vec<u8>, RequestError>)>,
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) reply_bytes: usize,
}

impl Post {
    pub(crate) fn send(&mut self, to: impl Into<MemberSet>, message: Message) {
        self.send_in(self.epoch, to, message);
    }

    pub(crate) fn send_in(
        &mut self,
        epoch: EpochNumber,
        to: impl Into<MemberSet>,
        message: Message,
    ) {
        let is_routine =
            matches!(message, Message::Batches { fetched: false, .. } | Message::Stored { .. });
        let priority = match message {
            Message::Batches { .. }
            | Message::Links(_)
            | Message::Transfer(Transfer::Chunk(..)) => Priority::Bulk,
            _ => Priority::Urgent,
        };
        self.push(
            to.into(),
            &Envelope { epoch, body: Body::<()>::Replica(message) },
            is_routine,
            priority,
        );
    }

    pub(crate) fn send_for_engine(
        &mut self,
        to: MemberSet,
        message: impl Serialize,
        is_routine: bool,
    ) {
        self.push(
            to,
            &Envelope { epoch: self.epoch, body: Body::Engine(message) },
            is_routine,
            Priority::Urgent,
        );
    }

    fn push(
        &mut self,
        to: MemberSet,
        envelope: &impl Serialize,
        is_routine: bool,
        priority: Priority,
    ) {
        if !to.is_empty() {
            self.messages.push(Letter { to, bytes: encode(envelope).into(), is_routine, priority });
        }
    }

    pub(crate) fn reply(&mut self, id: RequestId, result: Result<Vec<u8>, RequestError>) {
        if id != RequestId::OWN {
            self.reply_bytes += result.as_ref().map_or(0, Vec::len);
            self.replies.push((id, result));
        }
    }

    /// Whether to build no more replies until the driver has passed these on. Small requests can
    /// ask for large replies, and their clients may be about to be cut off.
    pub(crate) fn is_laden(&self) -> bool {
        self.reply_bytes >= REPLY_BYTES_PER_POLL
    }
}

pub(crate) fn encode_into(bytes: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, bytes).expect("every value of ours can be encoded into memory");
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    encode_into(&mut bytes, value);
    bytes
}
