//! What commands have done to a database's keys, for keyspace notifications and for clients that cache.
//!
//! A database only lists its notices. The keyspace [takes them](crate::notifications) after each command.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::record::Head;
use super::{Database, Kind, Millis};

/// A kind of notice. The first ten are those that `A` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Generic = 0,
    String = 1,
    List = 2,
    Set = 3,
    Hash = 4,
    SortedSet = 5,
    Expired = 6,
    Evicted = 7,
    Stream = 8,
    New = 10,
    Miss = 13,
    /// Any change to a key. It is never published, and only ends clients' cached copies.
    Modified = 14,
    /// It is never published either, and settles doubts about watches.
    Created = 15,
}

impl Class {
    pub(super) fn of(kind: Kind) -> Self {
        match kind {
            Kind::List => Self::List,
            Kind::Set => Self::Set,
            Kind::Hash => Self::Hash,
            Kind::SortedSet => Self::SortedSet,
            Kind::Stream => Self::Stream,
        }
    }
}

/// The value of `notify-keyspace-events`, with a bit for each of [`Self::LETTERS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Classes(u16);

impl Classes {
    const LETTERS: &[u8] = b"g$lshzxetdnKEm";
    const ALL: u16 = (1 << 10) - 1;
    const KEYSPACE: u16 = 1 << 11;
    const KEYEVENT: u16 = 1 << 12;

    pub(crate) fn parse(letters: &[u8]) -> Option<Self> {
        let bits = |letter: &u8| match letter {
            b'A' => Some(Self::ALL),
            _ => Self::LETTERS.iter().position(|it| it == letter).map(|at| 1 << at),
        };
        letters.iter().try_fold(0, |all, letter| Some(all | bits(letter)?)).map(Self)
    }

    #[inline]
    pub(crate) fn has(self, class: Class) -> bool {
        self.0 >> class as u16 & 1 == 1
    }

    pub(crate) fn with(self, class: Class) -> Self {
        Self(self.0 | 1 << class as u16)
    }

    /// Whether events are published on a channel for each key.
    pub(crate) fn has_keyspace_channels(self) -> bool {
        self.0 & Self::KEYSPACE != 0
    }

    /// Whether keys are published on a channel for each event.
    pub(crate) fn has_keyevent_channels(self) -> bool {
        self.0 & Self::KEYEVENT != 0
    }

    /// None, unless there are channels to publish them on.
    #[inline]
    pub(crate) fn published(self) -> Self {
        if self.0 & (Self::KEYSPACE | Self::KEYEVENT) == 0 { Self(0) } else { self }
    }
}

impl fmt::Display for Classes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_all = self.0 & Self::ALL == Self::ALL;
        let spelled = if has_all { self.0 & !Self::ALL } else { self.0 };
        let letters = (0..).zip(Self::LETTERS).filter(|(at, _)| spelled >> at & 1 == 1);
        let letters = String::from_iter(letters.map(|(_, &letter)| char::from(letter)));
        write!(out, "{}{letters}", if has_all { "A" } else { "" })
    }
}

/// One thing that has happened to one key.
#[derive(Debug)]
pub(crate) struct Notice {
    pub(crate) class: Class,
    pub(crate) event: &'static str,
    pub(crate) key: Vec<u8>,
}

/// A database's notices since they were last taken. None of this is replicated.
#[derive(Default)]
pub(crate) struct Notices {
    pub(crate) wanted: Classes,
    /// The time of the latest batch, which tells a key that is replaced from one that had expired.
    pub(crate) now: Millis,
    pub(crate) list: Vec<Notice>,
}

impl Database {
    #[inline]
    pub(crate) fn notify(&mut self, class: Class, event: &'static str, key: &[u8]) {
        if self.notices.wanted.has(class) {
            self.notices.list.push(Notice { class, event, key: key.to_vec() });
        }
    }

    /// Notes that `key` has got a new record in place of `old`, or has lost that one.
    #[inline]
    pub(super) fn note_change(&mut self, key: &[u8], old: Option<Head>, exists: bool) {
        if self.notices.wanted != Classes::default() {
            self.list_change(key, old, exists);
        }
    }

    #[inline(never)]
    fn list_change(&mut self, key: &[u8], old: Option<Head>, exists: bool) {
        let was_live = old.is_some_and(|head| self.is_live(key, head, self.notices.now));
        self.notify(Class::Modified, "", key);
        if old.is_some() && !was_live {
            self.notify(Class::Expired, "expired", key);
        }
        if exists && !was_live {
            self.notify(Class::Created, "", key);
            self.notify(Class::New, "new", key);
        }
    }
}
