//! A transaction's comparisons.
//!
//! One that writes may compare more keys than its allowance. It is then refused, and its server has a worker
//! *survey* them. The transaction comes again with what was found, and looks only at the keys that have changed
//! since. So it holds up nobody, and is still decided at its own place in the log.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use bytes::Bytes;
use prost::Message;

use super::history::{History, Version};
use super::reading::{Budget, PASSING_BYTES};
use crate::proto::compare::Target;
use crate::proto::{Compare, Finding, Survey};
use crate::{Error, Revision};

/// For each encoded comparison, the key that did not fit it, or none.
type Findings = BTreeMap<Bytes, Bytes>;

/// Makes the comparisons of one transaction.
pub(super) struct Comparer<'a> {
    history: &'a History,
    budget: Budget,
    /// `None` where comparisons are not remembered, as under version 1.
    found: Option<Findings>,
    /// What held at an earlier revision.
    surveyed: Findings,
    surveyed_at: Revision,
    changed_since: OnceCell<BTreeSet<&'a [u8]>>,
}

impl<'a> Comparer<'a> {
    pub(super) fn new(history: &'a History, survey: Option<&Survey>) -> Self {
        // A survey is of no use once the events since may have been compacted away.
        let usable = survey.filter(|it| {
            (history.summary.compaction.floor..=history.revision()).contains(&it.revision)
        });
        let findings = usable.into_iter().flat_map(|it| &it.findings);
        Self {
            history,
            budget: Budget::default(),
            found: survey.map(|_| Findings::new()),
            surveyed: findings.map(|it| (it.compare.clone(), it.misfit.clone())).collect(),
            surveyed_at: usable.map_or(0, |it| it.revision),
            changed_since: OnceCell::new(),
        }
    }

    /// What it has found, as of the latest revision.
    pub(super) fn into_survey(self, txn: Bytes) -> Survey {
        let findings = self.found.into_iter().flatten();
        let findings = findings.map(|(compare, misfit)| Finding { compare, misfit }).collect();
        Survey { txn, revision: self.history.revision(), findings }
    }

    pub(super) fn holds(&mut self, compare: &Compare) -> Result<bool, Error> {
        let (history, meter) = (self.history, &self.history.meter);
        let mut versions =
            meter.uncounted(|| history.scan(compare.span(), history.revision()).peekable());
        if meter.uncounted(|| versions.peek().is_none()) {
            return Ok(compare.target() != Target::Value && compare.fits(&Version::default()));
        }
        let Some(found) = self.found.as_ref().filter(|_| !compare.span().is_single()) else {
            return self.first_misfit(compare, versions).map(|misfit| misfit.is_empty());
        };
        let name = Bytes::from(compare.encode_to_vec());
        let misfit = match (found.get(&name), self.surveyed.get(&name)) {
            (Some(misfit), _) => misfit.clone(),
            (None, Some(misfit)) if misfit.is_empty() => {
                self.first_misfit(compare, self.changed_within(compare))?
            }
            (None, earlier) => {
                let suspect = earlier.and_then(|key| meter.uncounted(|| history.latest(key)));
                self.first_misfit(compare, suspect.into_iter().chain(versions))?
            }
        };
        let holds = misfit.is_empty();
        self.found.get_or_insert_default().insert(name, misfit);
        Ok(holds)
    }

    fn changed_within(&self, compare: &Compare) -> impl Iterator<Item = Version<'a>> {
        let (history, span) = (self.history, compare.span());
        let changed = self.changed_since.get_or_init(|| {
            let revisions = (self.surveyed_at + 1..=history.revision())
                .take_while(|_| !history.meter.is_spent());
            revisions
                .flat_map(|revision| history.events_of(revision))
                .map(|event| event.key)
                .collect()
        });
        let keys = Vec::from_iter(
            changed.range::<[u8], _>((Bound::Included(span.0), span.end())).copied(),
        );
        keys.into_iter()
            .take_while(|_| !history.meter.is_spent())
            .filter_map(|key| history.latest(key))
    }

    fn first_misfit(
        &self,
        compare: &Compare,
        versions: impl Iterator<Item = Version<'a>>,
    ) -> Result<Bytes, Error> {
        for version in versions {
            self.budget.spend(PASSING_BYTES + compare.value.len() / PASSING_BYTES)?;
            if !compare.fits(&version) {
                return Ok(Bytes::copy_from_slice(version.key));
            }
        }
        Ok(Bytes::new())
    }
}
