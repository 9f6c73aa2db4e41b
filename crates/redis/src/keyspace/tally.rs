//! The keyspace's state outside its tables, which is its snapshot: the version of the whole
//! keyspace's format as one byte, then a [`Tally`] and each database's summary in postcard.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use super::summary::Summary;
use super::{DATABASES, Keyspace, Millis};
use crate::Rules;
use crate::guests::Guests;
use crate::library::Library;

const FORMAT: u8 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The time of the latest batch.
    pub(crate) clock: Millis,
    /// Where each database is.
    pub(super) slots: [u8; DATABASES],
    pub(crate) rules: Rules,
    pub(crate) guests: Guests,
    pub(crate) libraries: BTreeMap<String, Library>,
    pub(crate) script_bytes: u64,
}

impl Default for Tally {
    fn default() -> Self {
        let (clock, rules, guests, libraries, script_bytes) = Default::default();
        let slots = std::array::from_fn(|index| index as u8);
        Self { clock, slots, rules, guests, libraries, script_bytes }
    }
}

impl Keyspace {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let state = (&self.tally, self.databases.each_ref().map(|db| &db.summary));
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
        (self.tally, summaries) = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
        self.databases.iter_mut().zip(summaries).for_each(|(db, summary)| db.summary = summary);
        Ok(())
    }
}
