//! The records as the validator sees them: its latest changes, over those that are on disk.
//!
//! The store only ever gets whole, synced batches, so whoever reads it sees nothing that a crash
//! could take back.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashMap;
use hedgerow_consensus::snow::Voter;
use hedgerow_store::{Batch, Store};
use smallvec::SmallVec;

use crate::records::{FORMAT, Fate, Identity, Key, Record, Summary};
use crate::{Accounts, Fault, Genesis};

/// Counts batches from 1.
pub(crate) type WriteNumber = u64;

/// Their order in a batch is random, and matters to nothing.
type Changes = HashMap<Key, Option<SmallVec<[u8; 48]>>>;

/// The validator's records, with the changes that are not synced yet.
pub(crate) struct Books {
    store: Arc<Store>,
    /// As of the last batch that is known to be synced.
    pub(crate) accounts: Accounts,
    pub(crate) summary: Summary,
    summary_written: Summary,
    pub(crate) synced_summary: Summary,
    open: Changes,
    writing: Option<Changes>,
    synced: WriteNumber,
    /// A read that fails finds nothing. Nothing leaves the validator before it has looked here.
    fault: RefCell<Option<Fault>>,
}

impl Books {
    /// Writes the genesis into a store that is new.
    pub(crate) fn open(store: Arc<Store>, genesis: &Genesis, me: Voter) -> Result<Self, Fault> {
        let accounts = Accounts(store.snapshot());
        let identity = Identity { format: FORMAT, genesis: genesis.digest, validator: me.0 };
        let found = accounts.get::<Identity>(&())?;
        match &found {
            Some(it) if it.format != FORMAT => return Err(Fault::UnknownFormat(it.format)),
            Some(it) if *it != identity => return Err(Fault::ForeignData),
            None if accounts.0.scan().next().is_some() => return Err(Fault::ForeignData),
            _ => {}
        }
        let (summary, (open, writing, fault)) = (accounts.summary()?, Default::default());
        let mut books = Self {
            store,
            accounts,
            summary,
            summary_written: summary,
            synced_summary: summary,
            open,
            writing,
            synced: 0,
            fault,
        };
        if found.is_none() {
            books.put(&(), &identity);
            books.put(&genesis.txid, &Fate::Accepted(None));
            genesis.coins().for_each(|(name, coin)| books.put(&name, coin));
            let batch = books.begin_write();
            books.store.write(&batch)?;
            books.end_write();
        }
        Ok(books)
    }

    pub(crate) fn get<R: Record>(&self, name: &R::Name) -> Option<R> {
        let key = R::key(name);
        match self.open.get(&key).or_else(|| self.writing.as_ref()?.get(&key)) {
            Some(changed) => self.checked(changed.as_deref().map(R::decode).transpose()),
            None => self.get_synced(name),
        }
    }

    pub(crate) fn get_synced<R: Record>(&self, name: &R::Name) -> Option<R> {
        self.checked(self.accounts.get(name))
    }

    fn checked<R>(&self, read: Result<Option<R>, Fault>) -> Option<R> {
        read.unwrap_or_else(|fault| {
            self.fault.borrow_mut().get_or_insert(fault);
            None
        })
    }

    pub(crate) fn check(&self) -> Result<(), Fault> {
        self.fault.take().map_or(Ok(()), Err)
    }

    pub(crate) fn put<R: Record>(&mut self, name: &R::Name, record: &R) {
        let value = postcard::to_extend(record, SmallVec::new()).expect("a record is plain data");
        self.open.insert(R::key(name), Some(value));
    }

    pub(crate) fn delete<R: Record>(&mut self, name: &R::Name) {
        self.open.insert(R::key(name), None);
    }

    /// The batch that will hold a change which is made now.
    pub(crate) fn next_write(&self) -> WriteNumber {
        self.synced + 1 + u64::from(self.writing.is_some())
    }

    pub(crate) fn is_synced(&self, write: WriteNumber) -> bool {
        write <= self.synced
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.open.is_empty() || self.summary != self.summary_written
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// How many changes wait for the disk.
    pub(crate) fn backlog(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn begin_write(&mut self) -> Batch {
        assert!(self.writing.is_none(), "one batch is written at a time");
        self.summary_written = self.summary;
        self.put(&(), &{ self.summary });
        let mut batch = Batch::new();
        for (key, value) in self.writing.insert(std::mem::take(&mut self.open)) {
            match value {
                Some(value) => batch.put(key, value),
                None => batch.delete(key),
            };
        }
        batch
    }

    pub(crate) fn end_write(&mut self) {
        self.writing.take().expect("a batch was being written");
        self.accounts = Accounts(self.store.snapshot());
        (self.synced, self.synced_summary) = (self.synced + 1, self.summary_written);
    }
}
