//! What a session and the keyspace say to each other about a command that cannot run at once. The steps are
//! logged, so this is a stored format.
//!
//! ```text
//! step:            2 | 1 | a Step, encoded with postcard
//! stopped reply:   the replies so far | a Stop, encoded with postcard | its length u8 | '!'
//! worker's reply:  '=' | an item: the client's reply, and then the pieces
//! ```

use serde::{Deserialize, Serialize};

use crate::item::{self, Words};
use crate::keyspace::{Breadth, Millis, PiecesDigest, ReservationId};
use crate::registration::ServerId;
use crate::slow_commands::{Abort, Renewal};

const HEADER: [u8; 2] = [2, 1];

/// A server renews a few reservations at a time. Far more would take every member long to go through.
const RENEWAL_VARIANT: u32 = 3;
const RENEWAL_BYTES_MAX: usize = 16 << 10;

/// No RESP ends with it. A [`Progress`](crate::program::Progress) may, and starts with `@`.
const STOP_MARK: u8 = b'!';
const RESULT_MARK: &[u8] = b"=";

/// Why a program has not run to its end. The item that it stopped at has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// It has had its share of the member's time, or followed one that stopped. The rest can go again at once.
    Interrupted,
    /// The item must wait for a reservation to end, or for room in a worker's queue.
    MustWait,
    /// The program was a query, and the item changes the state.
    MustBeLogged,
    /// The item does not fit the allowance, and now has a reservation.
    Reserved { id: ReservationId, may_write: bool },
    /// On its worker, the item has gone beyond its reservation.
    Needs(Breadth),
    /// The item must wait until the waiters have taken what they were offered by that time.
    Offered { until: Millis },
}

/// Where and why a program has stopped.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stop {
    /// How many of its items have run.
    pub(crate) done: usize,
    pub(crate) cause: Cause,
}

impl Stop {
    /// It goes last, so that large replies need not move.
    pub(crate) fn after(self, replies: Vec<u8>) -> Vec<u8> {
        let start = replies.len();
        let mut reply = postcard::to_extend(&self, replies).expect("it is plain data");
        reply.extend([(reply.len() - start) as u8, STOP_MARK]);
        reply
    }

    /// Takes it off the end of a reply that has one.
    pub(crate) fn take_from(reply: &mut Vec<u8>) -> Option<Self> {
        let [first, .., length, STOP_MARK] = reply[..] else { return None };
        let start = (reply.len() - 2).checked_sub(length.into()).filter(|_| first != b'@')?;
        let stop = postcard::from_bytes(&reply[start..]).ok()?;
        reply.truncate(start);
        Some(stop)
    }
}

/// A request about reservations. Only the first is a query.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Step<'a> {
    /// Runs the program's one item on a worker. It is answered with a [`Computed`] or a [`Stop`], or as
    /// [`Standing::Aborted`].
    Run {
        id: ReservationId,
        #[serde(with = "serde_bytes")]
        program: &'a [u8],
    },
    /// Stores the next piece of the changes. The last one commits them.
    Piece {
        id: ReservationId,
        number: u32,
        is_last: bool,
        #[serde(with = "serde_bytes")]
        piece: &'a [u8],
    },
    /// Installs the next piece of a reservation that has been committed.
    Install(ReservationId),
    Renew {
        server_id: ServerId,
        renewal: Renewal,
    },
    /// Says which pieces the members' workers have computed. Only HotStuff needs it.
    Vouch {
        id: ReservationId,
        pieces: PiecesDigest,
    },
}

impl<'a> Step<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_io(self, HEADER.to_vec()).expect("it is plain data")
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.strip_prefix(&HEADER)?;
        let is_oversized =
            postcard::from_bytes(body) == Ok(RENEWAL_VARIANT) && bytes.len() > RENEWAL_BYTES_MAX;
        (!is_oversized).then(|| postcard::from_bytes(body).ok())?
    }
}

/// The reply to a [`Step`], encoded with postcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Standing {
    Running,
    Installing,
    Installed,
    /// It has had no effect, and never will.
    Aborted(Abort),
}

impl Standing {
    pub(crate) fn encode(self) -> Vec<u8> {
        postcard::to_stdvec(&self).expect("it is plain data")
    }

    /// `None` for a worker's reply too.
    pub(crate) fn decode(reply: &[u8]) -> Option<Self> {
        let (standing, rest) = postcard::take_from_bytes(reply).ok()?;
        rest.is_empty().then_some(standing)
    }
}

/// What a worker has made of a reserved item.
pub(crate) struct Computed<'a> {
    pub(crate) reply: &'a [u8],
    pub(crate) pieces: Words<'a>,
}

impl<'a> Computed<'a> {
    /// Each piece is freed as soon as it has been copied.
    pub(crate) fn encode(reply: Vec<u8>, pieces: Vec<Vec<u8>>) -> Vec<u8> {
        let mut bytes = RESULT_MARK.to_vec();
        item::push_length(&mut bytes, 1 + pieces.len() as u64);
        for word in [reply].into_iter().chain(pieces) {
            item::push_length(&mut bytes, word.len() as u64);
            bytes.extend(word);
        }
        bytes
    }

    pub(crate) fn is_in(reply: &[u8]) -> bool {
        reply.starts_with(RESULT_MARK)
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut pieces = item::split(bytes.strip_prefix(RESULT_MARK)?).next()?;
        Some(Self { reply: pieces.remove(0), pieces })
    }

    /// The step that lets these pieces, and no others, commit that reservation.
    pub(crate) fn voucher(&self, id: ReservationId) -> Vec<u8> {
        let pieces =
            self.pieces.iter().fold(PiecesDigest::default(), |all, it| all.followed_by(it));
        Step::Vouch { id, pieces }.encode()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logged_forms_of_steps_are_pinned() {
        let piece = Step::Piece { id: 4, number: 5, is_last: true, piece: b"p" };
        assert_eq!(piece.encode(), [2, 1, 1, 4, 5, 1, 1, b'p']);
        assert_eq!(Step::Install(4).encode(), [2, 1, 2, 4]);
        let renewal = Renewal { renewed: vec![5], abandoned: vec![6], runs_scripts: true };
        assert_eq!(Step::Renew { server_id: 4, renewal }.encode(), [2, 1, 3, 4, 1, 5, 1, 6, 1]);
        assert!(Step::decode(&[2, 1, 3, 4, 1, 5, 1, 6, 1]).is_some());
        let renewal =
            Renewal { renewed: vec![5; RENEWAL_BYTES_MAX], abandoned: vec![], runs_scripts: true };
        assert!(Step::decode(&Step::Renew { server_id: 4, renewal }.encode()).is_none());
        let voucher = Computed { reply: b"r", pieces: Words::from_slice(&[b"p"]) }.voucher(4);
        let digest = blake3::hash(&[&[0; 32][..], b"p"].concat());
        assert_eq!(voucher, [&[2, 1, 4, 4, 1, 1][..], digest.as_bytes()].concat());
    }
}
