//! The keyspace's state outside its tables, which is its snapshot: the version of the whole
//! keyspace's format as one byte, and a [`Tally`] encoded with postcard.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use super::Millis;
use crate::Rules;

const FORMAT: u8 = 1;

/// Nothing is kept of a removed key. So a watch on an absent key also fails if another key with
/// these top bits of its hash was both written and removed since.
const SHARD_BITS: u32 = 12;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// Counts changes.
    pub(super) version: u64,
    /// Expired ones count until they are swept.
    pub(crate) keys: u64,
    /// The time of the latest batch.
    pub(super) clock: Millis,
    pub(crate) first_deadline: Option<Millis>,
    /// Since the latest batch began.
    pub(super) deadlines_added: u64,
    /// The version when all keys were last removed.
    cleared_version: u64,
    /// For each shard, the highest version of any key that was removed from it since.
    removed_versions: Vec<u64>,
    pub(crate) rules: Rules,
}

fn shard(hash: u64) -> usize {
    (hash >> (u64::BITS - SHARD_BITS)) as usize
}

impl Tally {
    pub(super) fn count_removal(&mut self, hash: u64, version: u64) {
        self.keys -= 1;
        self.removed_versions.resize(1 << SHARD_BITS, 0);
        self.removed_versions[shard(hash)] = version.max(self.removed_versions[shard(hash)]);
    }

    pub(super) fn count_removal_of_all(&mut self) {
        let Self { version, clock, .. } = *self;
        let mut rules = std::mem::take(&mut self.rules);
        rules.used_bytes = 0;
        *self = Self { version, clock, cleared_version: version, rules, ..Self::default() };
    }

    /// No key with this hash that was removed had a higher version.
    pub(super) fn removed_version(&self, hash: u64) -> u64 {
        self.removed_versions.get(shard(hash)).map_or(0, |&it| it).max(self.cleared_version)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("a tally is plain data")
    }

    pub(crate) fn decode(reader: &mut dyn Read) -> io::Result<Self> {
        let (mut format, mut bytes) = ([0], Vec::new());
        reader.read_exact(&mut format)?;
        if format != [FORMAT] {
            return Err(io::Error::other(format!("keyspace format {} is unknown", format[0])));
        }
        reader.read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}
