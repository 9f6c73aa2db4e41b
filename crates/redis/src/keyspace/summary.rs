//! A database's state outside its tables.

use hedgerow_machine::OrderedMap;
use serde::{Deserialize, Deserializer, Serialize};

use super::deadlines::Deadlines;
use super::lost_keys::LostKeys;
use super::value;

/// Nothing is kept of a removed key. So a watch on an absent key is in doubt if another key with
/// these top bits of its hash was both written and removed since.
const SHARD_BITS: u32 = 12;

/// The ids of a database's own maps. Under version 1 keys have taken those from 2 on.
const DEADLINES_ID: u64 = 0;
const GARBAGE_ID: u64 = 1;
const FIELD_DEADLINES_ID: u64 = FIRST_WORKER_ID - 1;
pub(super) const USES_ID: u64 = FIRST_WORKER_ID - 2;

/// Each reservation has this many bits' worth of ids for the parts that its worker makes. They start above
/// all that other commands can come to.
const WORKER_ID_BITS: u32 = 32;
const FIRST_WORKER_ID: u64 = 1 << 44;

/// A database's counts, and the roots of its own maps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// Counts changes.
    pub(super) version: u64,
    /// Expired ones count until they are swept.
    pub(super) keys: u64,
    pub(super) used_bytes: u64,
    /// Each map and each long string has an id of its own in the table of parts.
    pub(super) next_id: u64,
    pub(super) deadlines: Deadlines,
    /// The ids of collections that have been removed, and whose parts have not.
    #[serde(deserialize_with = "owned")]
    pub(super) garbage: OrderedMap<'static>,
    /// Deadlines and members since the latest batch began. The sweep keeps up with them.
    pub(super) added: usize,
    /// The version when all keys were last removed.
    cleared_version: u64,
    /// The version when the database last took another's place.
    pub(super) swapped_version: u64,
    /// For each shard, the highest version of any key that was removed from it since.
    removed_versions: Vec<u64>,
    /// The summaries of version 1 have none, so a snapshot keeps them apart.
    #[serde(skip)]
    pub(super) lost: LostKeys,
    /// When the first field of each hash expires. A snapshot keeps these apart too.
    #[serde(skip, default = "no_field_deadlines")]
    pub(super) field_deadlines: Deadlines,
    /// Whether any key has had its [use](super::uses) kept. A snapshot keeps this apart too.
    #[serde(skip)]
    pub(super) has_uses: bool,
}

fn no_field_deadlines() -> Deadlines {
    Deadlines::new(FIELD_DEADLINES_ID)
}

pub(super) fn owned<'de, D: Deserializer<'de>>(input: D) -> Result<OrderedMap<'static>, D::Error> {
    OrderedMap::deserialize(input).map(OrderedMap::into_owned)
}

/// Whether a worker makes the parts with this id.
pub(super) fn is_worker_id(id: u64) -> bool {
    id >= FIRST_WORKER_ID
}

fn shard(hash: u64) -> usize {
    (hash >> (u64::BITS - SHARD_BITS)) as usize
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            version: 0,
            keys: 0,
            used_bytes: 0,
            next_id: 2,
            deadlines: Deadlines::new(DEADLINES_ID),
            garbage: OrderedMap::new(GARBAGE_ID),
            added: 0,
            cleared_version: 0,
            swapped_version: 0,
            removed_versions: Vec::new(),
            lost: LostKeys::default(),
            field_deadlines: no_field_deadlines(),
            has_uses: false,
        }
    }
}

impl Summary {
    /// Whether a part belongs to the database, and not to any one key.
    pub(super) fn owns(address: &[u8]) -> bool {
        [DEADLINES_ID, GARBAGE_ID, FIELD_DEADLINES_ID, USES_ID].contains(&value::id_in(address))
    }

    /// Makes a clone's summary take the ids of that reservation, and list only the garbage that is new.
    pub(super) fn give_to_worker(&mut self, reservation: u64) {
        self.next_id = FIRST_WORKER_ID + (reservation << WORKER_ID_BITS);
        self.garbage = OrderedMap::new(GARBAGE_ID);
    }

    pub(super) fn is_of_a_worker(&self) -> bool {
        is_worker_id(self.next_id)
    }

    /// A copy but for the versions of removed keys, which take far more room than the rest.
    pub(super) fn contents(&self) -> Self {
        Self {
            deadlines: self.deadlines.clone(),
            field_deadlines: self.field_deadlines.clone(),
            garbage: self.garbage.clone(),
            removed_versions: Vec::new(),
            lost: self.lost.clone(),
            ..*self
        }
    }

    /// The versions stay where they have come to. That can only put a watch on an absent key in doubt.
    pub(super) fn restore_contents(&mut self, earlier: Self) {
        let Self { version, cleared_version, .. } = *self;
        let removed_versions = std::mem::take(&mut self.removed_versions);
        *self = Self { version, cleared_version, removed_versions, ..earlier };
    }

    /// Puts every watch on an absent key in doubt, since any might be among those that have gone unseen.
    pub(super) fn count_unknown_removal(&mut self) {
        self.version += 1;
        self.cleared_version = self.version;
    }

    /// Starts the counts and the maps anew. Their pages stay in the table.
    pub(super) fn forget_contents(&mut self) {
        (self.keys, self.used_bytes) = (0, 0);
        self.deadlines = Deadlines::new(DEADLINES_ID);
        self.field_deadlines = no_field_deadlines();
        self.garbage = OrderedMap::new(GARBAGE_ID);
    }

    pub(super) fn take_ids(&mut self, count: u64) -> u64 {
        self.next_id += count;
        self.next_id - count
    }

    pub(super) fn count_removal(&mut self, hash: u64, version: u64) {
        self.keys -= 1;
        self.removed_versions.resize(1 << SHARD_BITS, 0);
        // A key that came with a swap has the version that it had elsewhere.
        let highest = &mut self.removed_versions[shard(hash)];
        *highest = version.max(self.swapped_version).max(*highest);
    }

    pub(super) fn count_removal_of_all(&mut self) {
        let Self { version, swapped_version, .. } = *self;
        let worker_id = self.is_of_a_worker().then_some(self.next_id);
        *self = Self { version, swapped_version, cleared_version: version, ..Self::default() };
        self.next_id = worker_id.unwrap_or(self.next_id);
    }

    /// `version` is the higher of the two databases'.
    pub(super) fn count_swap(&mut self, version: u64) {
        (self.version, self.swapped_version) = (version + 1, version + 1);
    }

    /// No key with this hash that was removed had a higher version.
    pub(super) fn removed_version(&self, hash: u64) -> u64 {
        self.removed_versions.get(shard(hash)).map_or(0, |&it| it).max(self.cleared_version)
    }
}
