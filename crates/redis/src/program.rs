//! Programs: what a session hands to the keyspace. They are logged, so this is a stored format.
//!
//! ```text
//! program:  version u8 | RESP version u8 | user | item...
//! item:     count | (length | bytes)...          the user's id, counts and lengths are LEB128
//! order:    version u8 | 0 | an Order, encoded with postcard
//! ```
//!
//! An item is a command with its arguments, or one of three forms that only a session writes:
//!
//! | Item | Means |
//! |---|---|
//! | `WATCH key...` | Reply with `+` and one [`Watch`] for each key, not in RESP |
//! | `EXEC watches items` | Run `items` unless a watch fails. Each watch is an item: key, [`Watch`] |
//! | `ECHO reply` | Within `EXEC`: the reply to a command that the session answered |

use smallvec::SmallVec;

use crate::STRING_BYTES_MAX;
use crate::resp::Protocol;
use crate::rules::UserId;

const VERSION: u8 = 1;

/// The largest item or transaction: the longest value, and room for its key and options.
pub(crate) const ITEM_BYTES_MAX: usize = STRING_BYTES_MAX + (512 << 10);
const _: () = assert!(ITEM_BYTES_MAX + 1024 <= hedgerow::COMMAND_BYTES_MAX);

/// An item's words. The first is the command's name.
pub(crate) type Words<'a> = SmallVec<[&'a [u8]; 8]>;

pub(crate) const ORDER_HEADER: [u8; 2] = [VERSION, 0];

/// For whom a program runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Caller {
    pub(crate) protocol: Protocol,
    pub(crate) user: UserId,
}

pub(crate) fn push_header(bytes: &mut Vec<u8>, Caller { protocol, user }: Caller) {
    bytes.extend([VERSION, protocol as u8]);
    push_length(bytes, user as usize);
}

/// Splits a program into its caller and its items.
pub(crate) fn open(program: &[u8]) -> Option<(Caller, &[u8])> {
    let (protocol, mut rest) = match program {
        [VERSION, 2, rest @ ..] => (Protocol::Resp2, rest),
        [VERSION, 3, rest @ ..] => (Protocol::Resp3, rest),
        _ => return None,
    };
    Some((Caller { protocol, user: take_length(&mut rest)? as UserId }, rest))
}

pub(crate) fn push_length(bytes: &mut Vec<u8>, mut length: usize) {
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
}

pub(crate) fn push_item(bytes: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    push_length(bytes, words.len());
    for word in words {
        push_length(bytes, word.as_ref().len());
        bytes.extend_from_slice(word.as_ref());
    }
}

fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *bytes.split_off_first()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(length);
        }
    }
    None
}

/// Reads the next item into `words`, and returns whether there was one.
pub(crate) fn take_item<'a>(bytes: &mut &'a [u8], words: &mut Words<'a>) -> bool {
    words.clear();
    let mut take = || {
        for _ in 0..take_length(bytes)? {
            let length = take_length(bytes)?;
            words.push(bytes.split_off(..length)?);
        }
        Some(!words.is_empty())
    };
    take().unwrap_or(false)
}

pub(crate) fn items(mut bytes: &[u8]) -> impl Iterator<Item = Words<'_>> {
    std::iter::from_fn(move || {
        let mut words = Words::new();
        take_item(&mut bytes, &mut words).then_some(words)
    })
}

/// What a key was like when a client watched it. It means the same on every member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watch {
    /// The keyspace's count of changes.
    pub(crate) version: u64,
    pub(crate) existed: bool,
}

impl Watch {
    pub(crate) const BYTES: usize = 8;

    pub(crate) fn encode(self) -> [u8; Self::BYTES] {
        (self.version << 1 | u64::from(self.existed)).to_le_bytes()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let packed = u64::from_le_bytes(bytes.try_into().ok()?);
        Some(Self { version: packed >> 1, existed: packed & 1 == 1 })
    }
}
