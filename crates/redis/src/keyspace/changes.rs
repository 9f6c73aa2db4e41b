//! What a worker has changed in its clone, in a form that every member can install. It is logged.
//!
//! Other commands go on beside a worker, so a change must concern a reserved key alone. A key's record and its
//! parts go as they are, since new parts have ids from a range that no other command has. The counts, the
//! versions and the index of deadlines are shared by all keys, and are worked out again as a record is installed.

use hedgerow_machine::Table;
use serde::{Deserialize, Serialize};

use super::reservations::ReservationId;
use super::summary::Summary;
use super::{Database, DbIndex, Keyspace, Notice, unless_damaged};

/// A piece takes no more changes beyond this size.
const PIECE_BYTES: usize = 256 << 10;

/// One change, encoded with postcard. A piece is a run of them.
#[derive(Serialize, Deserialize)]
pub(crate) enum Change<'a> {
    /// Removes every key of the database.
    Clear(DbIndex),
    Part {
        db: DbIndex,
        #[serde(with = "serde_bytes")]
        address: &'a [u8],
        #[serde(with = "serde_bytes", borrow)]
        part: Option<&'a [u8]>,
    },
    Record {
        db: DbIndex,
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        #[serde(with = "serde_bytes", borrow)]
        record: Option<&'a [u8]>,
    },
    /// The collection with this id has been removed, and its parts must be swept.
    Garbage { db: DbIndex, id: u64 },
    /// An item that concerns no key, such as `PUBLISH`. It is run again, after all other changes.
    Command(#[serde(with = "serde_bytes")] &'a [u8]),
    /// A script to cache, which has compiled on the worker.
    Script {
        digest: &'a str,
        #[serde(with = "serde_bytes")]
        code: &'a [u8],
    },
    /// A keyspace notification, in its place among the commands.
    Notification {
        db: DbIndex,
        event: &'a str,
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
    },
}

/// What a worker has done besides changing keys. The members do it again, in order.
pub(crate) enum Deferred {
    Command(Vec<u8>),
    Notification(DbIndex, Notice),
}

impl Deferred {
    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        let (Self::Command(bytes) | Self::Notification(_, Notice { key: bytes, .. })) = self;
        size_of::<Self>() + bytes.len()
    }

    fn as_change(&self) -> Change<'_> {
        match self {
            Self::Command(item) => Change::Command(item),
            Self::Notification(db, Notice { event, key, .. }) => {
                Change::Notification { db: *db, event, key }
            }
        }
    }
}

impl<'a> Change<'a> {
    pub(crate) fn all_in(mut piece: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let change;
            (change, piece) = postcard::take_from_bytes(piece).ok()?;
            Some(change)
        })
    }
}

impl Database {
    fn changes(&self, db: DbIndex) -> impl Iterator<Item = Change<'_>> {
        let parts = self.parts.changes().filter(|(address, _)| !Summary::owns(address));
        let garbage = self.summary.garbage.range(&self.parts, 0..usize::MAX).map_while(Result::ok);
        let garbage = garbage.filter_map(|(id, _)| id.try_into().ok().map(u64::from_be_bytes));
        (self.records.is_cleared().then_some(Change::Clear(db)).into_iter())
            .chain(parts.map(move |(address, part)| Change::Part { db, address, part }))
            .chain(self.records.changes().map(move |(key, record)| Change::Record {
                db,
                key,
                record,
            }))
            .chain(garbage.map(move |id| Change::Garbage { db, id }))
    }
}

impl Keyspace {
    /// A clone in which a worker can run the command of that reservation.
    pub(crate) fn clone_to_change(&self, id: ReservationId) -> Self {
        let mut clone = self.cow_clone();
        for db in clone.databases.iter_mut() {
            db.summary.give_to_worker(id);
            db.notices.now = self.metadata.clock;
        }
        clone.follow_settings();
        clone
    }

    /// About the memory that the changes take.
    pub(crate) fn changed_bytes(&self) -> usize {
        let tables = self.databases.iter().flat_map(|db| [&db.records, &db.parts]);
        tables.chain([&self.scripts, &self.reader_scripts.table]).map(Table::changed_bytes).sum()
    }

    /// The changes of a clone, and then those that it has `deferred`, as at least one piece. The databases go by the numbers
    /// that they had when the clone was made of a keyspace with these `slots`.
    pub(crate) fn pieces_of_changes(&self, slots: &[u8], deferred: &[Deferred]) -> Vec<Vec<u8>> {
        let databases =
            (0..).zip(slots).map(|(db, &slot)| self.databases[usize::from(slot)].changes(db));
        let scripts = self.scripts.changes().chain(self.reader_scripts.changes());
        let scripts = scripts.filter_map(|(digest, code)| {
            Some(Change::Script { digest: str::from_utf8(digest).ok()?, code: code? })
        });
        let (mut pieces, mut piece, mut count) = (Vec::new(), Vec::new(), 0);
        for change in
            databases.flatten().chain(deferred.iter().map(Deferred::as_change)).chain(scripts)
        {
            let bytes = postcard::experimental::serialized_size(&change).expect("it is plain data");
            if count == self.slices.changes_per_piece
                || (count > 0 && piece.len() + bytes > PIECE_BYTES)
            {
                pieces.push(std::mem::take(&mut piece));
                count = 0;
            }
            postcard::to_io(&change, &mut piece).expect("it is plain data");
            count += 1;
        }
        pieces.push(piece);
        pieces
    }

    /// Makes a change to a database. It ignores all others.
    pub(crate) fn install(&mut self, change: Change<'_>) {
        match change {
            Change::Clear(db) => {
                self.clear(db);
                self.invalidate_all();
            }
            Change::Part { db, address, part: Some(part) } => {
                self.db_mut(db).parts.put(address, part)
            }
            Change::Part { db, address, part: None } => self.db_mut(db).parts.delete(address),
            Change::Record { db, key, record } => self.db_mut(db).install_record(key, record),
            Change::Garbage { db, id } => {
                let Database { summary, parts, .. } = self.db_mut(db);
                unless_damaged(summary.garbage.insert(parts, &id.to_be_bytes(), &[]));
            }
            Change::Command(_) | Change::Script { .. } | Change::Notification { .. } => {}
        }
    }
}
