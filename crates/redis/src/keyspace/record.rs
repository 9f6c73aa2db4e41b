//! What is stored under a key: a [`Head`], encoded with postcard, and then a tail.

use serde::{Deserialize, Serialize};

use super::{Kind, Millis};

const HEAD_BYTES_MAX: usize = 48;

/// About what the store needs for a key beyond its bytes and its value's.
const OVERHEAD_BYTES: usize = 40;

/// What every key's record starts with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Head {
    /// The database's count of changes at this key's last one, for WATCH.
    pub(super) version: u64,
    pub(super) deadline: Option<Millis>,
    pub(super) body: Body,
}

/// What kind of value a key has, and where it is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    /// The tail is the string.
    Short,
    /// The string is in pieces under `id`. The tail has a bit for each piece that is there.
    Long { id: u64, len: usize },
    /// The tail is its [`Shape`](super::collection::Shape), and its members take `bytes`.
    Collection { kind: Kind, bytes: usize },
    /// The same, for a hash with fields that expire.
    ExpiringHash { bytes: usize, first_deadline: Millis },
}

impl Head {
    /// `None` for a string.
    pub(super) fn kind(self) -> Option<Kind> {
        match self.body {
            Body::Short | Body::Long { .. } => None,
            Body::Collection { kind, .. } => Some(kind),
            Body::ExpiringHash { .. } => Some(Kind::Hash),
        }
    }

    /// The earliest among those of its fields.
    #[inline]
    pub(super) fn field_deadline(self) -> Option<Millis> {
        if let Body::ExpiringHash { first_deadline, .. } = self.body {
            Some(first_deadline)
        } else {
            None
        }
    }

    pub(super) fn is_live(self, now: Millis) -> bool {
        self.deadline.is_none_or(|deadline| now <= deadline)
    }
}

/// A key's record, decoded as far as its head.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record<'a> {
    pub(super) head: Head,
    pub(super) tail: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline]
    pub(super) fn decode(bytes: &'a [u8]) -> Self {
        let (head, tail) = postcard::take_from_bytes(bytes).expect("the store returns what it got");
        Self { head, tail }
    }

    /// What it counts for against the quota.
    pub(super) fn weight(self, key: &[u8]) -> u64 {
        let value = match self.head.body {
            Body::Short => self.tail.len(),
            Body::Long { len: bytes, .. }
            | Body::Collection { bytes, .. }
            | Body::ExpiringHash { bytes, .. } => bytes,
        };
        (key.len() + value + OVERHEAD_BYTES) as u64
    }

    pub(super) fn encode(self, bytes: &mut Vec<u8>) {
        let mut head = [0; HEAD_BYTES_MAX];
        bytes.clear();
        bytes.extend_from_slice(postcard::to_slice(&self.head, &mut head).expect("any head fits"));
        bytes.extend_from_slice(self.tail);
    }
}
