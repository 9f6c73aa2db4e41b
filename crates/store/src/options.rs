use crate::Error;

/// What makes a write survive a crash. In every case a crash keeps whole batches, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// A write returns once it is synced to the store's log.
    #[default]
    Synced,
    /// The log is synced every 10 ms, and by [`Store::flush`](crate::Store::flush).
    Background,
}

/// How to open a store. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// When a write is synced.
    pub durability: Durability,
    /// About the most memory that changes take before they are in the trie. It also bounds the
    /// log that a reopening replays. Stored data is in the page cache, and may exceed both.
    pub memory_bytes: usize,
    /// No checkpoint begins for fewer changes than this, unless `memory_bytes` calls for one. More
    /// makes writing to a small store cheaper, and its files larger.
    pub checkpoint_bytes_min: usize,
    /// Whether checkpoints and background syncs have threads. Without, writers do that work when
    /// they must, and the store behaves the same in every run.
    pub threads: bool,
    /// For a new store: the children of a trie node. A power of two from 2 to 256.
    pub branching: u16,
    /// For a new store: the most keys in a bucket before it splits. From 1 to 1024.
    pub sluggishness: u16,
    /// For a new store: the hash's key, or `None` for a random one. Stores with the same key scan
    /// in the same order and have comparable digests. Keep it from whoever chooses keys.
    pub hash_key: Option<[u8; 16]>,
    /// For a new store: the bits of the hash to use. Fewer force collisions, for tests.
    #[doc(hidden)]
    pub hash_mask: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            durability: Durability::default(),
            memory_bytes: 256 << 20,
            checkpoint_bytes_min: 1 << 20,
            threads: true,
            branching: 16,
            sluggishness: 32,
            hash_key: None,
            hash_mask: u64::MAX,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { branching, sluggishness, .. } = self;
        if !(branching.is_power_of_two() && (2..=256).contains(branching)) {
            Err(Error::Invalid(format!("branching {branching} is no power of two from 2 to 256")))
        } else if !(1..=1024).contains(sluggishness) {
            Err(Error::Invalid(format!("sluggishness {sluggishness} is not from 1 to 1024")))
        } else {
            Ok(())
        }
    }
}
