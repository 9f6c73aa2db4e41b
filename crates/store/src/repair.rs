//! Replacing damaged blocks by what another store has under the same hashes.
//!
//! Two stores place their blocks differently, so a block cannot be copied as it is. Its keys and values can.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::overlay::Overlay;
use crate::trie::TableChanges;
use crate::{Checkpoint, Damage, DamageWatch, Span};

/// All keys and values of one table within some [`Span`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Excerpt {
    /// In the order of their hashes.
    Pairs(Vec<(ByteBuf, ByteBuf)>),
    /// They are damaged in that store too.
    Damaged,
    /// They take more bytes than were allowed.
    TooLarge,
}

/// A damaged block, and what it held.
pub struct Patch {
    damage: Damage,
    pairs: Vec<(ByteBuf, ByteBuf)>,
}

impl Checkpoint {
    /// Copies a part of a table, and takes its size off `bytes_left`.
    pub fn excerpt(&self, table: &str, span: Span, bytes_left: &mut usize) -> Excerpt {
        /// About what a pair takes besides its bytes.
        const BYTES_PER_PAIR: usize = 16;
        let (watch, mut pairs) = (DamageWatch::begin(), Vec::new());
        let mut left = Some(*bytes_left);
        let _ = self.inspect(table, span.hashes(), |found| {
            let Ok(record) = found else { return ControlFlow::Break(()) };
            left = left.and_then(|it| {
                it.checked_sub(BYTES_PER_PAIR + record.key.len() + record.value.len())
            });
            if left.is_none() {
                return ControlFlow::Break(());
            }
            pairs.push((ByteBuf::from(record.key), ByteBuf::from(record.value)));
            ControlFlow::Continue(())
        });
        // Halving bounds the work for many large parts, and leaves room for the small ones behind them.
        *bytes_left = left.unwrap_or(*bytes_left / 2);
        match left {
            _ if watch.has_met_damage() => Excerpt::Damaged,
            Some(_) => Excerpt::Pairs(pairs),
            None => Excerpt::TooLarge,
        }
    }

    /// The patch that `excerpt` makes for a block that this checkpoint holds, if it is certain to be right.
    ///
    /// A record's checksum shows that. That of a bucket or a node also covers offsets, which differ between stores. So
    /// there the caller must know that the excerpt `is_contemporary`: from a state that has the same keys there.
    pub fn patch(
        &self,
        damage: &Damage,
        excerpt: &Excerpt,
        is_contemporary: bool,
    ) -> Option<Patch> {
        let Excerpt::Pairs(pairs) = excerpt else { return None };
        if !damage.is_record && !is_contemporary {
            return None;
        }
        let slices = Vec::from_iter(pairs.iter().map(|(key, value)| (&key[..], &value[..])));
        let is_within =
            |&(key, _): &(&[u8], _)| damage.span.hashes().contains(&self.image.shape().hash(key));
        let is_right = !damage.is_record
            || self.trie(&damage.table).has_checksums_of(damage.span.first, &slices);
        (is_right && self.holds(damage) && slices.iter().all(is_within))
            .then(|| Patch { damage: damage.clone(), pairs: pairs.clone() })
    }
}

/// What the `patches` change in each table of `checkpoint`.
pub(crate) fn changes_for(checkpoint: &Checkpoint, patches: &[Patch]) -> Vec<TableChanges> {
    let mut tables = BTreeMap::new();
    for Patch { damage, pairs } in patches {
        let blank = || TableChanges::new(&damage.table, Overlay::new(0).into());
        let changes = tables.entry(&damage.table).or_insert_with(blank);
        changes.remove([damage.span]);
        for (key, value) in pairs {
            changes.set(checkpoint.image.shape().hash(key), key, Some(value));
        }
    }
    tables.into_values().collect()
}
