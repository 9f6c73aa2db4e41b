//! Copies of the keyspace that share its data, for workers and for reads beside an installation.

use std::sync::Arc;

use hedgerow_machine::Table;

use super::reader_scripts::ReaderScripts;
use super::reservations::{Phase, Reservation};
use super::summary::Summary;
use super::{Database, DbIndex, Keyspace, Metadata};

/// Changes of less than this are freed on the spot.
const RETIRED_BYTES_MIN: usize = 1 << 20;

impl Database {
    pub(super) fn cow_clone(&self) -> Self {
        self.clone_with(self.summary.clone())
    }

    /// A smaller clone, for a read that checks no watch.
    pub(crate) fn clone_to_read(&self) -> Self {
        self.clone_with(self.summary.contents())
    }

    fn clone_with(&self, summary: Summary) -> Self {
        let (records, parts) = (self.records.cow_clone(), self.parts.cow_clone());
        Self {
            records,
            parts,
            summary,
            holds: self.holds.clone(),
            is_following: self.is_following,
            measure: self.measure,
            ..Self::default()
        }
    }

    /// The database as queries see it.
    #[inline]
    pub(crate) fn settled(&self) -> &Self {
        self.before_installing.as_deref().unwrap_or(self)
    }
}

impl Keyspace {
    /// All that a worker can read, as queries see it now.
    pub(crate) fn cow_clone(&self) -> Self {
        let mut reservations = self.metadata.reservations.cow_clone();
        for reservation in reservations.all.iter_mut().filter(|it| self.shows_before(it)) {
            reservation.phase = Phase::Running;
        }
        Self {
            databases: Box::new(self.databases.each_ref().map(|db| db.settled().cow_clone())),
            scripts: self.scripts.cow_clone(),
            reader_scripts: ReaderScripts { table: self.reader_scripts.table.cow_clone() },
            pieces: Table::default(),
            metadata: Metadata {
                registrations: self.metadata.registrations.cow_clone(),
                libraries: self.metadata.libraries.clone(),
                directory: Arc::default(),
                users: self.metadata.users.clone(),
                follower: self.metadata.follower.clone(),
                reservations,
                ..self.metadata
            },
            batch_written_bytes: 0,
            batch_eviction_work: 0,
            batch_reply_bytes: 0,
            environment: self.environment,
            events: Default::default(),
            lookups: self.lookups.clone(),
            matching: Default::default(),
            announced_settings: self.announced_settings,
            is_eviction_stuck: false,
            announced_directory: Arc::default(),
            savepoint: Default::default(),
            retired: Vec::new(),
            slices: self.slices,
            slow_commands: self.slow_commands.clone(),
        }
    }

    /// Lets queries read these databases as they are now, while changes are installed in them.
    ///
    /// Nothing else writes to a database that is reserved whole, so its clone stays true until the command takes
    /// effect, which is once all is installed. It is not replicated: after a restart queries wait instead.
    pub(crate) fn show_as_they_are(&mut self, databases: impl Iterator<Item = DbIndex>) {
        for index in databases {
            let db = self.db_mut(index);
            db.before_installing = Some(db.cow_clone().into());
        }
    }

    /// Ends that, if it has begun.
    pub(crate) fn show_latest(&mut self, databases: impl Iterator<Item = DbIndex>) {
        for index in databases {
            let before = self.db_mut(index).before_installing.take();
            if let Some(before) = before {
                self.retired.push(*before);
                // A client may have cached an old value again since it was told of the new one.
                self.invalidate_all();
            }
        }
    }

    /// Whether queries see the reservation's keys as they were before it.
    pub(crate) fn shows_before(&self, reservation: &Reservation) -> bool {
        let keys = &reservation.claim.keys;
        keys.hashes().is_none()
            && keys.databases().any(|it| self.db(it).before_installing.is_some())
    }

    /// Removes all the keys of a database.
    pub(crate) fn clear(&mut self, index: DbIndex) {
        let db = self.db(index);
        // The clone is then the last to hold the changes, and another thread frees them.
        let is_large = db.records.unsaved_bytes() + db.parts.unsaved_bytes() >= RETIRED_BYTES_MIN;
        if is_large && !db.summary.is_of_a_worker() {
            self.retired.push(db.cow_clone());
        }
        // The members must hear of a worker's own keys, since each fails a watch on its absence.
        let db = self.db_mut(index);
        let changed = db.summary.is_of_a_worker().then(|| db.records.changes());
        let own_keys = Vec::from_iter(changed.into_iter().flatten().map(|(key, _)| key.to_vec()));
        db.clear();
        own_keys.iter().for_each(|key| db.records.delete(key));
    }

    /// What has been let go of since the last call, and may take long to free.
    pub fn take_garbage(&mut self) -> Option<Box<dyn Send>> {
        (!self.retired.is_empty()).then(|| Box::new(std::mem::take(&mut self.retired)) as _)
    }
}
