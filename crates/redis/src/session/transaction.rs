//! MULTI, EXEC and WATCH. A transaction goes to the keyspace as one item, so it runs whole or not
//! at all, and it carries its watches with it, so the keyspace remembers no connection.

use std::collections::BTreeMap;

use crate::error::Outcome;
use crate::item;
use crate::keyspace::{DbIndex, Watch};
use crate::program::ItemLimit;

fn check_size(bytes: usize, limit: ItemLimit) -> Outcome {
    let refusal = || format!("ERR the transaction and its watched keys are larger than {limit}");
    limit.admits(bytes).then_some(()).ok_or_else(|| refusal().into())
}

/// What a watch takes in memory beyond its key.
const WATCH_BYTES: usize = 96;

/// What a watch or a queued command may add to the transaction beyond its own bytes.
const FRAMING_BYTES: usize = 24;

/// The commands since MULTI.
#[derive(Debug, Default)]
pub(super) struct Queue {
    pub(super) items: Vec<u8>,
    pub(super) count: usize,
    pub(super) writes: bool,
    pub(super) has_session_commands: bool,
    /// The database that its latest SELECT has chosen.
    pub(super) db: Option<DbIndex>,
    /// A command was refused, so EXEC will be too.
    pub(super) spoiled: bool,
}

impl Queue {
    pub(super) fn push(&mut self, item: &[u8], watches: &Watches, limit: ItemLimit) -> Outcome {
        check_size(self.items.len() + item.len() + watches.bytes, limit)?;
        if !self.spoiled {
            self.items.extend_from_slice(item);
        }
        self.count += 1;
        Ok(())
    }
}

/// The keys that a connection watches.
#[derive(Debug, Default)]
pub(super) struct Watches {
    /// A key's first watch stands until EXEC.
    keys: BTreeMap<(DbIndex, Vec<u8>), Watch>,
    bytes: usize,
    /// A WATCH failed, so nobody knows whether its keys have changed.
    pub(super) broken: bool,
}

impl Watches {
    pub(super) fn check_room(&mut self, keys: &[&[u8]], limit: ItemLimit) -> Outcome {
        let added: usize = keys.iter().map(|key| key.len() + FRAMING_BYTES).sum();
        check_size(self.bytes + added, limit).inspect_err(|_| self.broken = true)
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    /// The memory that they take.
    pub(super) fn held_bytes(&self) -> usize {
        self.bytes + self.keys.len() * WATCH_BYTES
    }

    /// Takes the keyspace's reply to the WATCH `item`.
    pub(super) fn add(&mut self, item: &[u8], watches: Vec<Watch>) {
        let keys = item::split(item).flatten().skip(1);
        for (key, watch) in keys.zip(watches) {
            self.keys.entry((watch.db, key.to_vec())).or_insert_with(|| {
                self.bytes += key.len() + FRAMING_BYTES;
                watch
            });
        }
    }

    /// The item that runs `items` if every watch holds.
    pub(super) fn guard(&self, items: &[u8]) -> Vec<u8> {
        let mut watches = Vec::new();
        self.keys
            .iter()
            .for_each(|((_, key), watch)| item::push(&mut watches, &[key, &watch.encode()]));
        item::encode(&[b"EXEC", &watches[..], items])
    }
}
