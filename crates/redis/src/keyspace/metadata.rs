//! The keyspace's state outside its tables, which is its snapshot: the version of the whole
//! keyspace's format as one byte, then a [`Metadata`] and each database's summary in postcard.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use super::summary::Summary;
use super::{DATABASES, Keyspace, Millis};
use crate::library::Library;
use crate::registrations::Registrations;

const FORMAT: u8 = 2;

/// The replicated state that belongs to no one database.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Metadata {
    /// The time of the latest batch.
    pub(crate) clock: Millis,
    /// Where each database is.
    pub(super) slots: [u8; DATABASES],
    pub(crate) registrations: Registrations,
    pub(crate) libraries: BTreeMap<String, Library>,
    pub(crate) script_bytes: u64,
}

impl Default for Metadata {
    fn default() -> Self {
        let slots = std::array::from_fn(|index| index as u8);
        Self {
            clock: 0,
            slots,
            registrations: Registrations::default(),
            libraries: BTreeMap::new(),
            script_bytes: 0,
        }
    }
}

impl Keyspace {
    /// The state outside the tables. Equal states give equal bytes.
    pub fn snapshot(&self) -> Vec<u8> {
        let state = (&self.metadata, self.databases.each_ref().map(|db| &db.summary));
        postcard::to_extend(&state, vec![FORMAT]).expect("it is plain data")
    }

    pub(crate) fn decode(&mut self, reader: &mut dyn Read) -> io::Result<()> {
        let (mut format, mut bytes) = ([0], Vec::new());
        reader.read_exact(&mut format)?;
        if format != [FORMAT] {
            return Err(io::Error::other(format!("keyspace format {} is unknown", format[0])));
        }
        reader.read_to_end(&mut bytes)?;
        let summaries: [Summary; DATABASES];
        (self.metadata, summaries) = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
        self.databases.iter_mut().zip(summaries).for_each(|(db, summary)| db.summary = summary);
        Ok(())
    }
}
