//! The keyspace's state outside its tables, which is its snapshot: the version of the whole
//! keyspace's format as one byte, then a [`Metadata`] and each database's summary in postcard, and then the
//! reservations, and each database's lost keys and pending deadlines.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::deadlines::Change;
use super::lost_keys::LostKeys;
use super::reservations::Reservations;
use super::summary::Summary;
use super::{DATABASES, Keyspace, Millis};
use crate::keyspace::registrations::Registrations;
use crate::library::Library;

const FORMAT: u8 = 2;

/// The libraries of functions, by their names.
pub(crate) type Libraries = BTreeMap<String, Library>;

/// The replicated state that belongs to no one database.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Metadata {
    /// The time of the latest batch.
    pub(crate) clock: Millis,
    /// Where each database is.
    pub(crate) slots: [u8; DATABASES],
    pub(crate) registrations: Registrations,
    pub(crate) libraries: Arc<Libraries>,
    pub(crate) script_bytes: u64,
    /// The snapshots of version 1 end without them.
    #[serde(skip)]
    pub(crate) reservations: Reservations,
}

impl Default for Metadata {
    fn default() -> Self {
        let slots = std::array::from_fn(|index| index as u8);
        Self {
            clock: 0,
            slots,
            registrations: Registrations::default(),
            libraries: Arc::default(),
            script_bytes: 0,
            reservations: Reservations::default(),
        }
    }
}

impl Keyspace {
    /// The state outside the tables. Equal states give equal bytes.
    pub fn snapshot(&self) -> Vec<u8> {
        let summaries = self.databases.each_ref().map(|db| &db.summary);
        let pending = summaries.map(|it| Vec::from_iter(it.deadlines.pending.iter()));
        let since_version_1 = (&self.metadata.reservations, summaries.map(|it| &it.lost), pending);
        let state = (&self.metadata, summaries, since_version_1);
        postcard::to_extend(&state, vec![FORMAT]).expect("it is plain data")
    }

    pub(crate) fn decode(&mut self, reader: &mut dyn Read) -> io::Result<()> {
        let (mut format, mut bytes) = ([0], Vec::new());
        reader.read_exact(&mut format)?;
        if format != [FORMAT] {
            return Err(io::Error::other(format!("keyspace format {} is unknown", format[0])));
        }
        reader.read_to_end(&mut bytes)?;
        let (summaries, rest): ([Summary; DATABASES], _);
        ((self.metadata, summaries), rest) =
            postcard::take_from_bytes(&bytes).map_err(io::Error::other)?;
        let mut lost: [LostKeys; DATABASES] = Default::default();
        let mut pending: [Vec<Change>; DATABASES] = Default::default();
        if !rest.is_empty() {
            (self.metadata.reservations, lost, pending) =
                postcard::from_bytes(rest).map_err(io::Error::other)?;
        }
        let additions = lost.into_iter().zip(pending);
        for ((db, summary), (lost, pending)) in
            self.databases.iter_mut().zip(summaries).zip(additions)
        {
            db.summary = summary;
            db.summary.deadlines.pending = pending.into_iter().collect();
            db.summary.lost = lost;
            db.before_installing = None;
        }
        self.follow_reservations();
        Ok(())
    }
}
