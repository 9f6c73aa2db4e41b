//! One server's view of the Cluster that it is in.

use std::ops::RangeInclusive;

use anyhow::{Context, bail};
use redis_protocol::redis_keyslot;

use super::link::{Lenient, Link, words};

/// Another primary that serves slots.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Peer {
    /// Its address and port.
    pub(super) place: String,
    /// Its name and port, if it has announced a name.
    pub(super) named_place: Option<String>,
}

/// The slots of one server, and who has the others.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Shard {
    /// In order. A replica has none.
    pub(super) slots: Vec<RangeInclusive<u16>>,
    pub(super) others: Vec<Peer>,
}

/// From a word such as `10.0.0.1:6379@16379,name`.
fn peer(word: &str) -> Peer {
    let place = word.split('@').next().unwrap_or(word);
    let name = word.split(',').nth(1).filter(|name| !name.is_empty());
    let named_place =
        name.zip(place.rsplit_once(':')).map(|(name, (_, port))| format!("{name}:{port}"));
    Peer { place: place.into(), named_place }
}

fn parse_range(range: &str, server: &str) -> anyhow::Result<RangeInclusive<u16>> {
    if let Some((slot, _)) = range.strip_prefix('[').and_then(|it| it.split_once('-')) {
        bail!("{server} has only a part of slot {slot}; finish the resharding first");
    }
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let slots = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    slots.with_context(|| format!("{server} says that it serves the slots {range:?}"))
}

impl Shard {
    pub(super) fn read(source: &mut Link) -> anyhow::Result<Self> {
        let mut shard = Self::default();
        for line in source.call(words!["CLUSTER", "NODES"])?.text().lines() {
            let fields = Vec::from_iter(line.split(' '));
            let [_, address, flags, _, _, _, _, _, ranges @ ..] = &fields[..] else { continue };
            if flags.split(',').any(|flag| flag == "myself") {
                shard.slots = ranges
                    .iter()
                    .map(|range| parse_range(range, &source.name))
                    .collect::<Result<_, _>>()?;
            } else if !ranges.is_empty() {
                shard.others.push(peer(address));
            }
        }
        shard.slots.sort_by_key(|range| *range.start());
        shard.others.sort();
        Ok(shard)
    }

    pub(super) fn covers(&self, key: &[u8]) -> bool {
        let slot = redis_keyslot(key);
        self.slots
            .get(self.slots.partition_point(|range| *range.end() < slot))
            .is_some_and(|it| it.contains(&slot))
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.slots.iter().any(|own| {
            other.slots.iter().any(|it| own.start() <= it.end() && it.start() <= own.end())
        })
    }
}
