//! The members of a set, a hash or a sorted set, each with a value.
//!
//! A few are kept as the entries of `items`, in the order in which they came. Beyond that they
//! move to [buckets](super::buckets), and stay there.

use std::ops::Deref;

use hedgerow_machine::Table;

use super::buckets::{Buckets, Pair};
use super::collection::{Collection, Edit, pairs};
use super::density::DensityBound;
use super::pair_list::PairList;
use super::summary::is_worker_id;
use crate::random::Random;

const COMPACT_MEMBERS_MAX: usize = 64;
const COMPACT_BYTES_MAX: usize = 1000;

impl<T: Deref<Target = Table>> Collection<'_, T> {
    fn compact_members(&self) -> impl Iterator<Item = Pair<'_>> {
        pairs(&self.shape.items, &self.parts, 0..usize::MAX)
    }

    fn find_compact(&self, name: &[u8]) -> Option<(usize, &[u8])> {
        let mut all = self.compact_members().enumerate();
        all.find_map(|(at, (key, value))| (key == name).then_some((at, value)))
    }

    pub(crate) fn get(&self, name: &[u8]) -> Option<&[u8]> {
        match &self.shape.buckets {
            Some(buckets) => buckets.get(&self.parts, name),
            None => self.find_compact(name).map(|(_, value)| value),
        }
    }

    pub(crate) fn prefetch<'n>(&self, names: impl Iterator<Item = &'n [u8]>) {
        let Some(buckets) = &self.shape.buckets else { return };
        let addresses = Vec::from_iter(names.map(|name| buckets.address_for(&self.parts, name)));
        self.parts.prefetch(addresses.iter().map(|address| &address[..]));
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = Pair<'_>> {
        let hashed = self.shape.buckets.into_iter().flat_map(|it| it.members(&self.parts));
        self.compact_members().chain(hashed)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &[u8]> {
        let hashed = self.shape.buckets.into_iter().flat_map(|it| it.names(&self.parts));
        self.compact_members().map(|(name, _)| name).chain(hashed)
    }

    /// About `count` names and the next cursor, or 0 at the end. A scan misses none that is
    /// there throughout.
    pub(crate) fn scan(&self, cursor: u64, count: usize) -> (Vec<&[u8]>, u64) {
        match self.shape.buckets {
            Some(buckets) => buckets.scan(&self.parts, cursor, count),
            None => (self.names().collect(), 0),
        }
    }

    /// About how many reads a [draw](Self::draw) takes.
    pub(crate) fn draw_reads(&self) -> usize {
        self.shape.buckets.map_or(1, Buckets::draw_reads)
    }

    pub(crate) fn draw(&self, random: &mut Random) -> Option<&[u8]> {
        match self.shape.buckets {
            Some(buckets) => buckets.draw(&self.parts, random),
            None => self.names().nth(random.below(self.len())),
        }
    }
}

impl Edit<'_> {
    fn set_hashed(&mut self, name: &[u8], value: Option<&[u8]>) -> bool {
        let Some(buckets) = &mut self.shape.buckets else { return false };
        if self.draws_evenly {
            buckets.density.get_or_insert(DensityBound::UNKNOWN);
        }
        let (was_there, bucket_bytes) = buckets.set(self.parts, name, value);
        if buckets.len() == 0 {
            self.shape.buckets = None;
        }
        if was_there || value.is_some() {
            self.count_change(value.map(|value| (name, value)), true);
            self.effects.bucket_bytes += bucket_bytes;
        }
        was_there
    }

    fn move_to_buckets(&mut self) {
        let own = |(name, value): Pair<'_>| (name.to_vec(), value.to_vec());
        let members = Vec::from_iter(self.members().map(own));
        self.splice_items(0..members.len(), None);
        self.shape.buckets = Some(Buckets::new(self.shape.id, self.draws_evenly));
        members.iter().for_each(|(name, value)| _ = self.set_hashed(name, Some(value)));
    }

    /// Returns whether the member is new.
    pub(crate) fn put(&mut self, name: &[u8], value: &[u8]) -> bool {
        if self.shape.buckets.is_none() {
            let (replaced, added) = match self.find_compact(name) {
                Some((at, old)) => (at..at + 1, value.len().saturating_sub(old.len())),
                None => (self.len()..self.len(), name.len() + value.len()),
            };
            if replaced.start < COMPACT_MEMBERS_MAX
                && self.shape.items.bytes() + added <= COMPACT_BYTES_MAX
            {
                self.splice_items(replaced.clone(), Some((name, value)));
                return replaced.is_empty();
            }
            self.move_to_buckets();
        }
        !self.set_hashed(name, Some(value))
    }

    /// Gives an empty collection members whose names all differ.
    ///
    /// A worker lays them out at once. Logged commands add them in turn, as under version 1, since the layout
    /// decides what a replay of `SPOP` draws.
    pub(crate) fn fill(&mut self, members: &PairList) {
        if members.len() <= COMPACT_MEMBERS_MAX || !is_worker_id(self.shape.id) {
            return members.iter().for_each(|(name, value)| _ = self.put(name, value));
        }
        self.shape.buckets =
            Some(Buckets::build(self.shape.id, self.parts, members, self.draws_evenly));
        members.iter().for_each(|member| self.count_change(Some(member), true));
    }

    /// Like `put`, but leaves a member that is there as it is.
    pub(crate) fn add(&mut self, name: &[u8], value: &[u8]) -> bool {
        self.get(name).is_none() && self.put(name, value)
    }

    /// Returns whether the member was there.
    pub(crate) fn remove(&mut self, name: &[u8]) -> bool {
        if self.shape.buckets.is_some() {
            return self.set_hashed(name, None);
        }
        let position = self.find_compact(name).map(|(at, _)| at);
        position.inspect(|&at| self.splice_items(at..at + 1, None)).is_some()
    }
}
