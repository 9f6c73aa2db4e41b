//! One moment's data, to be written as a snapshot.

use std::collections::{BTreeMap, BinaryHeap};
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard};

use hedgerow_machine::Source;

use super::Keyspace;
use super::history::{EventId, History};
use super::leases::Leases;
use crate::proto::{Accounts, KeyValue, StoredLease, Ticket};
use crate::snapshot::{self, Contents};
use crate::span::Span;
use crate::{Error, Revision};

/// A snapshot has its keys in the order of their revisions. Each pass over the keys sorts this many, in 48 MiB.
const SORTED_KEYS_MAX: usize = 2 << 20;

/// The latest keys, the leases and the users as they were at one moment. It shares its data with the keyspace, whose
/// store reuses no space while it is held.
pub struct Dataset {
    history: History,
    leases: Leases,
    accounts: Accounts,
    auth_revision: u64,
    sorted_keys_max: usize,
}

/// Where a keyspace leaves datasets for its server, under the numbers of their tickets.
#[derive(Default)]
pub struct Datasets(Mutex<BTreeMap<u64, Option<Dataset>>>);

/// A place in [`Datasets`], which is given up with this.
pub struct Claim<'a> {
    datasets: &'a Datasets,
    /// For the query that fills the place.
    pub ticket: Ticket,
}

impl Datasets {
    fn places(&self) -> MutexGuard<'_, BTreeMap<u64, Option<Dataset>>> {
        self.0.lock().expect("no holder of the map panics")
    }

    /// The `number` must be new.
    pub fn claim(&self, number: u64) -> Claim<'_> {
        self.places().insert(number, None);
        Claim { datasets: self, ticket: Ticket { number } }
    }
}

impl Claim<'_> {
    /// What the query has left.
    pub fn take(self) -> Option<Dataset> {
        self.datasets.places().get_mut(&self.ticket.number)?.take()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.datasets.places().remove(&self.ticket.number);
    }
}

impl Keyspace {
    fn dataset(&self) -> Dataset {
        Dataset {
            history: self.history.cow_clone(),
            leases: self.leases.cow_clone(),
            accounts: self.metadata.auth.accounts(),
            auth_revision: self.metadata.auth.revision,
            sorted_keys_max: SORTED_KEYS_MAX,
        }
    }

    pub(super) fn hand_over_data(&self, Ticket { number }: Ticket) -> Result<(), Error> {
        if !self.deletions.is_empty() {
            return Err(Error::BEING_DELETED);
        }
        if let Some(place) = self.datasets.places().get_mut(&number) {
            *place = Some(self.dataset());
        }
        Ok(())
    }

    /// All its data, for a keyspace that no member runs. Large deletions are finished first.
    pub fn take_dataset(&mut self) -> Dataset {
        while !self.deletions.is_empty() {
            self.delete_slice();
        }
        self.dataset()
    }
}

impl Dataset {
    /// How many keys it has.
    pub fn keys(&self) -> usize {
        self.history.count_live(Span::ALL)
    }

    /// Its users and roles.
    pub fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    /// For tests, in which a few keys should take several passes.
    pub fn set_sorted_keys_max(&mut self, keys: usize) {
        self.sorted_keys_max = keys;
    }

    /// The first keys that were modified `after` that, in order. An imported key's event has another revision.
    fn sorted_run(&self, after: Option<(Revision, EventId)>) -> Vec<(Revision, EventId)> {
        let mut run = BinaryHeap::new();
        for version in self.history.scan(Span::ALL, self.history.revision()) {
            let place = self.history.head(version.key).map(|id| (version.modified, id));
            run.extend(place.filter(|_| place > after));
            if run.len() > self.sorted_keys_max {
                run.pop();
            }
        }
        run.into_sorted_vec()
    }

    /// Writes a file that `etcdutl` restores. It has no history.
    pub fn write(&self, output: &mut dyn Write) -> io::Result<()> {
        if !self.history.summary.lost.is_empty() {
            return Err(io::Error::other(
                "some keys are lost, which a snapshot cannot say; see `hedgerow lost`",
            ));
        }
        let source = Source::default();
        source.watch();
        let check = || {
            source.is_intact().then_some(()).ok_or_else(|| {
                io::Error::other("this member's copy is damaged; try another member")
            })
        };
        let each_key = |take: &mut dyn FnMut(KeyValue) -> io::Result<()>| {
            let mut after = None;
            loop {
                let run = self.sorted_run(after);
                run.iter()
                    .filter_map(|&(_, id)| self.history.version(id))
                    .try_for_each(|it| take(it.show()))?;
                if run.len() < self.sorted_keys_max {
                    return check();
                }
                after = run.last().copied();
            }
        };
        // Without its checkpoints of leases, etcd would go on giving a lease only the time that it had left.
        let stored = |id| Some(StoredLease { id, ttl: self.leases.get(id)?.ttl, remaining_ttl: 0 });
        let each_lease = |take: &mut dyn FnMut(StoredLease) -> io::Result<()>| {
            self.leases.ids().filter_map(stored).try_for_each(take).and_then(|()| check())
        };
        let contents = Contents {
            revision: self.history.revision(),
            each_key: &each_key,
            each_lease: &each_lease,
            accounts: &self.accounts,
            auth_revision: self.auth_revision,
        };
        snapshot::write(&contents, output)
    }
}
