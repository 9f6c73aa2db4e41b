//! Programs: what a session hands to the keyspace. They are logged, so this is a stored format.
//!
//! ```text
//! program:  2 | RESP version u8 | database u8 | salt u16 | sending | user LEB128 | item...
//! sending:  connection u64 | place u8 | breadth u8 | kept from offers since i64, or 0
//! renewal:  1 | 1 | a LeaseRenewal, encoded with postcard
//! ```
//!
//! A program of version 1 starts with 1, and has no sending. The database keeps the commands whose second byte
//! is 0 for itself, and [reservations](crate::steps) those that start with 2 and 1. A
//! [report of reads](crate::reads) starts with 3, and so does a change of the [directory](crate::directory).
//!
//! An [item] is a command with its arguments, or one of these forms that only a session writes:
//!
//! | Item | Means |
//! |---|---|
//! | `WATCH key...` | Reply with a [`Progress`] |
//! | `CONFIG GET pattern` | Reply with a [`Progress`] that has all the replicated settings |
//! | `EXEC watches items [attempt]` | Run `items` unless a watch fails. Each watch is an item: key, [`Watch`]. The last word is there if they log in or subscribe, and is empty or an [`Attempt`] |
//! | `AUTH user reply` | Among those items: the others run as the user with that id, and this is the reply to the login |
//! | `ECHO reply` | The reply to a command that the session answered |
//! | `UPLOAD outline` | Reserve the keys of a command that is too large for the log |
//! | `VISIT attempt item` | A registration's [`Attempt`] at a command that subscribes or may block |

use std::ops::Range;

use hedgerow_machine::memory::MemoryBudget;
use serde::{Deserialize, Serialize};

use crate::commands::{self, Command, Handler, SessionCommand};
use crate::item::{self, push_length, take_length};
use crate::keyspace::{Breadth, ConnectionId, DATABASES, DbIndex, Millis, Watch};
use crate::registration::{Registration, ServerId};
use crate::resp::Protocol;
use crate::settings::Settings;
use crate::users::UserId;
use crate::{LOGGED_STRING_BYTES_MAX, STRING_BYTES_MAX};

const VERSION: u8 = 2;
const VERSION_1: u8 = 1;

/// Where a program has its [`Sending`].
const SENDING: Range<usize> = 5..23;

/// An item may exceed the longest value by this much, for its key and options.
const ITEM_MARGIN_BYTES: usize = 512 << 10;
pub(crate) const LOGGED_ITEM_BYTES_MAX: usize = LOGGED_STRING_BYTES_MAX + ITEM_MARGIN_BYTES;
const _: () = assert!(LOGGED_ITEM_BYTES_MAX + 1024 <= hedgerow_machine::COMMAND_BYTES_MAX);

/// The largest item or transaction that a server takes from its clients.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ItemLimit {
    pub(crate) value_bytes: usize,
}

impl ItemLimit {
    /// A proxy has no worker of its own, so it takes only what fits the log.
    pub(crate) fn within(memory: &MemoryBudget, has_workers: bool) -> Self {
        let limit = Self { value_bytes: STRING_BYTES_MAX.min(memory.request_bytes_max()) };
        if has_workers { limit } else { limit.for_log() }
    }

    pub(crate) fn for_log(self) -> Self {
        Self { value_bytes: self.value_bytes.min(LOGGED_STRING_BYTES_MAX) }
    }

    pub(crate) fn admits(self, bytes: usize) -> bool {
        bytes <= self.value_bytes + ITEM_MARGIN_BYTES
    }

    /// Whether it admits an item that must fit the log.
    pub(crate) fn logs(self, bytes: usize) -> bool {
        self.for_log().admits(bytes)
    }
}

impl std::fmt::Display for ItemLimit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} MiB", self.value_bytes >> 20)?;
        if ![LOGGED_STRING_BYTES_MAX, STRING_BYTES_MAX].contains(&self.value_bytes) {
            formatter.write_str(", the most that this member has memory for")?;
        }
        Ok(())
    }
}

const RENEWAL_HEADER: [u8; 2] = [VERSION_1, 1];

/// The most registrations that one renewal names.
pub(crate) const DEPARTED_MAX: usize = 1 << 20;

/// For whom a program runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Caller {
    pub(crate) protocol: Protocol,
    pub(crate) db: DbIndex,
    pub(crate) user: UserId,
    /// That of its [`Sending`].
    pub(crate) connection: ConnectionId,
    /// Makes random replies differ between calls, though not between members.
    pub(crate) salt: u16,
}

impl Caller {
    /// Becomes what it is after a command of a transaction.
    pub(crate) fn follow(&mut self, command: &Command, words: &[&[u8]]) {
        match command.handler {
            Handler::Session(SessionCommand::Select) => {
                self.db = commands::database(words[1]).unwrap_or(self.db)
            }
            Handler::Session(SessionCommand::Auth) => {
                self.user = words[1].try_into().map_or(self.user, UserId::from_le_bytes)
            }
            _ => {}
        }
    }
}

/// The item with which a transaction goes on as `user`.
pub(crate) fn login_item(user: UserId, reply: &[u8]) -> Vec<u8> {
    item::encode(&[b"AUTH", &user.to_le_bytes()[..], reply])
}

/// Where a program stands among its connection's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Place {
    /// No earlier one was unanswered.
    #[default]
    First,
    /// An earlier one was. If that has stopped, this one must not run.
    Following,
    /// It is the first, and the session passes its replies on unseen. So a worker may stream them.
    FirstAndStreamable,
}

/// How a session has sent a program this time. It may send the same one again.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sending {
    pub(crate) connection: ConnectionId,
    pub(crate) place: Place,
    /// What its first item needs, should it not fit the allowance.
    pub(crate) breadth: Breadth,
    /// Since when its first item has been kept from elements that waiters were offered.
    pub(crate) kept_since: Option<Millis>,
}

impl Sending {
    pub(crate) fn write_into(self, program: &mut [u8]) {
        let (connection, rest) = program[SENDING].split_at_mut(size_of::<ConnectionId>());
        connection.copy_from_slice(&self.connection.to_le_bytes());
        rest[..2].copy_from_slice(&[self.place as u8, self.breadth as u8]);
        rest[2..].copy_from_slice(&self.kept_since.unwrap_or(0).to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (&connection, flags) = bytes.split_off(..SENDING.len())?.split_first_chunk()?;
        let breadths = [Breadth::Keys, Breadth::Databases, Breadth::Everything];
        let breadth = *breadths.get(usize::from(flags[1]))?;
        let place = *[Place::First, Place::Following, Place::FirstAndStreamable]
            .get(usize::from(flags[0]))?;
        let kept_since = Some(Millis::from_le_bytes(*flags.last_chunk()?)).filter(|&it| it != 0);
        Some(Self { connection: u64::from_le_bytes(connection), place, breadth, kept_since })
    }
}

/// A program, taken apart.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Program<'a> {
    pub(crate) caller: Caller,
    pub(crate) sending: Sending,
    pub(crate) items: &'a [u8],
}

/// Its [`Sending`] is written later.
pub(crate) fn push_header(bytes: &mut Vec<u8>, Caller { protocol, db, user, salt, .. }: Caller) {
    bytes.extend([VERSION, protocol as u8, db]);
    bytes.extend(salt.to_le_bytes());
    bytes.extend([0; SENDING.end - SENDING.start]);
    push_length(bytes, user.into());
}

pub(crate) fn open(program: &[u8]) -> Option<Program<'_>> {
    let (&[version, protocol, db, low, high], mut items) = program.split_first_chunk()?;
    let sending = match version {
        VERSION => Sending::take(&mut items)?,
        VERSION_1 => Sending::default(),
        _ => return None,
    };
    let protocol =
        [Protocol::Resp2, Protocol::Resp3].into_iter().find(|&it| it as u8 == protocol)?;
    let (user, salt) = (take_length(&mut items)? as UserId, u16::from_le_bytes([low, high]));
    let caller = Caller { protocol, db, user, connection: sending.connection, salt };
    (usize::from(db) < DATABASES).then_some(Program { caller, sending, items })
}

/// What the words of an item stand for.
pub(crate) enum Form<'a> {
    Transaction(Transaction<'a>),
    Visit { attempt: &'a [u8], item: &'a [u8] },
    Upload { outline: &'a [u8] },
    Command,
}

/// The words of an `EXEC` item.
#[derive(Clone, Copy)]
pub(crate) struct Transaction<'a> {
    pub(crate) watches: &'a [u8],
    pub(crate) items: &'a [u8],
    pub(crate) attempt: Option<&'a [u8]>,
}

impl<'a> Form<'a> {
    #[inline]
    pub(crate) fn of(words: &[&'a [u8]]) -> Self {
        match *words {
            [b"EXEC", watches, items, ref attempt @ ..] => {
                Self::Transaction(Transaction { watches, items, attempt: attempt.first().copied() })
            }
            [b"VISIT", attempt, item] => Self::Visit { attempt, item },
            [b"UPLOAD", outline] => Self::Upload { outline },
            _ => Self::Command,
        }
    }
}

fn encode(header: &[u8], value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, header.to_vec()).expect("it is plain data")
}

/// One try of a command that subscribes or may block.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(crate) registration: Registration,
    /// Its time is up, so it must not wait again.
    pub(crate) is_last: bool,
}

impl Attempt {
    pub(crate) fn at(self, command: &[u8]) -> Vec<u8> {
        item::encode(&[b"VISIT", &self.encode()[..], command])
    }

    pub(crate) fn encode(self) -> Vec<u8> {
        encode(&[], &self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// Whether the first of `items` is an [`Attempt`], which is always alone in its program.
pub(crate) fn is_attempt(items: &[u8]) -> bool {
    items.starts_with(b"\x03\x05VISIT")
}

/// Whether the first of `items` may wait, subscribe or log in, none of which a worker can do.
pub(crate) fn must_run_inline(items: &[u8]) -> bool {
    is_attempt(items) || items.starts_with(b"\x04\x04EXEC")
}

/// Renews a server's lease, and names the registrations that have left it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LeaseRenewal {
    pub(crate) server_id: ServerId,
    pub(crate) departed: Vec<u64>,
}

impl LeaseRenewal {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(&RENEWAL_HEADER, self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let body = bytes.strip_prefix(&RENEWAL_HEADER)?;
        let ((_, count), _): ((ServerId, usize), _) = postcard::take_from_bytes(body).ok()?;
        (count <= DEPARTED_MAX).then(|| postcard::from_bytes(body).ok())?
    }
}

/// A reply for the session rather than its client. It starts with a byte that no RESP does.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Progress {
    Watching(Vec<Watch>),
    /// To how many channels, patterns and shard channels the registration now listens.
    Listening([usize; 3]),
    /// As in a [`Wait`](crate::keyspace::registrations::Wait).
    Waiting {
        timeout: i64,
        retry: Vec<u8>,
    },
    Settings(Settings),
    /// A transaction has not run, since a watch is in doubt. These are the databases' versions.
    InDoubt(Box<[u64; DATABASES]>),
}

impl Progress {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(b"@", self)
    }

    pub(crate) fn decode(reply: &[u8]) -> Option<Self> {
        postcard::from_bytes(reply.strip_prefix(b"@")?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logged_forms_of_watches_attempts_and_renewals_are_pinned() {
        assert_eq!(Watch { db: 2, version: 3, existed: true }.encode(), [2, 3, 1]);
        let attempt =
            Attempt { registration: Registration { server_id: 4, number: 5 }, is_last: true };
        assert!(is_attempt(&attempt.at(b"c")));
        assert_eq!(attempt.at(b"c"), b"\x03\x05VISIT\x03\x04\x05\x01\x01c");
        assert_eq!(
            LeaseRenewal { server_id: 4, departed: vec![5, 6] }.encode(),
            [1, 1, 4, 2, 5, 6]
        );
    }
}
