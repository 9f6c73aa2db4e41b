//! Which keys a command may touch.

use serde::{Deserialize, Serialize};

use super::{DATABASES, DbIndex};

/// A reservation of more keys than this takes their whole databases.
const RESERVED_KEYS_MAX: usize = 4096;

const _: () = assert!(DATABASES == u16::BITS as usize);

/// The same keys in each of some databases. Keys go by their hashes, so two that share one count as the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KeySet {
    /// A bit for each database.
    databases: u16,
    /// Sorted, or `None` for all keys.
    hashes: Option<Vec<u64>>,
}

/// How much a reservation takes at least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Breadth {
    /// The keys that its command names.
    #[default]
    Keys,
    /// All the keys of their databases.
    Databases,
    /// Every database.
    Everything,
}

impl KeySet {
    pub(crate) const NOTHING: Self = Self { databases: 0, hashes: Some(Vec::new()) };
    pub(crate) const EVERYTHING: Self = Self { databases: u16::MAX, hashes: None };

    pub(crate) fn database(db: DbIndex) -> Self {
        Self { databases: 1 << db, hashes: None }
    }

    pub(crate) fn keys(db: DbIndex, hashes: impl IntoIterator<Item = u64>) -> Self {
        let mut hashes = Vec::from_iter(hashes);
        hashes.sort_unstable();
        hashes.dedup();
        Self { databases: 1 << db, hashes: Some(hashes) }
    }

    pub(crate) fn in_every_database(self) -> Self {
        Self { databases: u16::MAX, ..self }
    }

    /// The smallest set that holds all of `sets` and is as broad as `breadth`, within a reservation's size.
    pub(crate) fn covering(sets: impl IntoIterator<Item = Self>, breadth: Breadth) -> Self {
        let (mut databases, mut all) = (0, (breadth == Breadth::Keys).then(Vec::new));
        for set in sets {
            databases |= set.databases;
            all = all.zip(set.hashes).map(|(mut all, more)| {
                all.extend(more);
                all
            });
        }
        let hashes = all.and_then(|all| Self::keys(0, all).hashes);
        match breadth {
            Breadth::Everything => Self::EVERYTHING,
            _ => Self { databases, hashes: hashes.filter(|it| it.len() <= RESERVED_KEYS_MAX) },
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.databases == 0 || self.hashes.as_ref().is_some_and(Vec::is_empty)
    }

    /// `None` for all keys.
    pub(crate) fn hashes(&self) -> Option<&[u64]> {
        self.hashes.as_deref()
    }

    pub(crate) fn databases(&self) -> impl Iterator<Item = DbIndex> + use<> {
        let databases = self.databases;
        (0..DATABASES as DbIndex).filter(move |db| databases >> db & 1 == 1)
    }

    /// Whether it has that key, in those databases that it has.
    pub(crate) fn has(&self, hash: u64) -> bool {
        self.hashes().is_none_or(|hashes| hashes.binary_search(&hash).is_ok())
    }

    /// It takes a time in proportion to the size of `other`.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.databases & other.databases != 0
            && other.hashes().map_or(!self.is_empty(), |it| it.iter().any(|&hash| self.has(hash)))
    }

    /// How broad this set would have to be to hold `other`. `None` if it does.
    pub(crate) fn breadth_for(&self, other: &Self) -> Option<Breadth> {
        let has_all = |hashes: &[u64]| hashes.iter().all(|&hash| self.has(hash));
        if other.is_empty() {
            None
        } else if other.databases & !self.databases != 0 {
            Some(Breadth::Everything)
        } else {
            (!other.hashes().map_or(self.hashes.is_none(), has_all)).then_some(Breadth::Databases)
        }
    }
}
