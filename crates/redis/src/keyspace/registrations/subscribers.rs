//! Who listens to what.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{RangeBounds, RangeInclusive};

use serde::{Deserialize, Serialize};

use super::{ENTRY_BYTES, NAMES_BYTES_MAX, Registration};
use crate::error::{CommandError, Outcome};
use crate::share::Share;

/// Each PUBLISH is matched against every pattern, and fails if that takes too long.
const READER_PATTERNS_BYTES_MAX: usize = 256 << 10;

/// What kind of name a subscription is to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Channel,
    Pattern,
    Shard,
}

/// The arrays have an entry for each scope.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Subscribers {
    by_topic: [BTreeMap<Vec<u8>, BTreeSet<Registration>>; 3],
    by_registration: BTreeMap<Registration, [BTreeSet<Vec<u8>>; 3]>,
    bytes: usize,
}

impl Subscribers {
    pub(crate) fn topics(&self, scope: Scope) -> impl Iterator<Item = &[u8]> {
        self.by_topic[scope as usize].keys().map(Vec::as_slice)
    }

    pub(crate) fn patterns_within(
        &self,
        range: impl RangeBounds<Vec<u8>>,
    ) -> impl Iterator<Item = &[u8]> {
        self.by_topic[Scope::Pattern as usize].range(range).map(|(pattern, _)| &pattern[..])
    }

    pub(crate) fn topic_counts(&self) -> [usize; 3] {
        self.by_topic.each_ref().map(BTreeMap::len)
    }

    /// How many topics of each scope it listens to.
    pub(crate) fn counts_of(&self, registration: Registration) -> [usize; 3] {
        self.by_registration
            .get(&registration)
            .map_or([0; 3], |topics| topics.each_ref().map(BTreeSet::len))
    }

    pub(crate) fn topics_of(&self, registration: Registration, scope: Scope) -> Vec<Vec<u8>> {
        self.by_registration
            .get(&registration)
            .iter()
            .flat_map(|it| &it[scope as usize])
            .cloned()
            .collect()
    }

    pub(crate) fn listening_to(
        &self,
        (scope, name): (Scope, &[u8]),
    ) -> impl ExactSizeIterator<Item = Registration> {
        self.by_topic[scope as usize].get(name).map(BTreeSet::iter).unwrap_or_default().copied()
    }

    pub(crate) fn has_any(&self, registrations: RangeInclusive<Registration>) -> bool {
        self.by_registration.range(registrations).next().is_some()
    }

    /// What a confirmation counts: shard channels apart, and the others together.
    pub(crate) fn count_beside(&self, registration: Registration, scope: Scope) -> usize {
        let [channels, patterns, shards] = self.counts_of(registration);
        if scope == Scope::Shard { shards } else { channels + patterns }
    }

    pub(crate) fn check_room(&self, scope: Scope, names: &[Vec<u8>], share: Share) -> Outcome {
        let bytes = self.bytes + names.iter().map(|name| name.len() + ENTRY_BYTES).sum::<usize>();
        let bytes_max = share.of_limit(NAMES_BYTES_MAX);
        if bytes > bytes_max {
            let mebibytes = bytes_max >> 20;
            return Err(
                format!("OOM the cluster's subscriptions would take over {mebibytes} MiB").into()
            );
        }
        if scope == Scope::Pattern && share == Share::Reader {
            let new = names.iter().filter(|name| self.listening_to((scope, name)).len() == 0);
            let new_bytes: usize = new.map(Vec::len).sum();
            let old_bytes = || self.topics(scope).map(<[u8]>::len).sum::<usize>();
            if new_bytes > 0 && old_bytes() + new_bytes > READER_PATTERNS_BYTES_MAX {
                return Err(CommandError::new(
                    "OOM a read-only user cannot take the cluster's patterns over 256 KiB",
                ));
            }
        }
        Ok(())
    }

    /// Returns whether that was a change.
    pub(crate) fn set(
        &mut self,
        registration: Registration,
        (scope, name): (Scope, &[u8]),
        listens: bool,
    ) -> bool {
        let bytes_before = self.bytes;
        let (by_topic, own) = (
            &mut self.by_topic[scope as usize],
            self.by_registration.entry(registration).or_default(),
        );
        if listens && own[scope as usize].insert(name.to_vec()) {
            by_topic.entry(name.to_vec()).or_default().insert(registration);
            self.bytes += name.len() + ENTRY_BYTES;
        } else if !listens && own[scope as usize].remove(name) {
            if by_topic.get_mut(name).is_some_and(|it| it.remove(&registration) && it.is_empty()) {
                by_topic.remove(name);
            }
            self.bytes -= name.len() + ENTRY_BYTES;
        }
        if own.iter().all(BTreeSet::is_empty) {
            self.by_registration.remove(&registration);
        }
        self.bytes != bytes_before
    }

    /// Returns those of `registrations` that listened to anything.
    pub(super) fn dismiss(
        &mut self,
        registrations: &RangeInclusive<Registration>,
    ) -> Vec<Registration> {
        let present = Vec::from_iter(
            self.by_registration
                .range(registrations.clone())
                .map(|(&registration, _)| registration),
        );
        for &registration in &present {
            for scope in [Scope::Channel, Scope::Pattern, Scope::Shard] {
                self.topics_of(registration, scope)
                    .iter()
                    .for_each(|it| _ = self.set(registration, (scope, it), false));
            }
        }
        present
    }
}
