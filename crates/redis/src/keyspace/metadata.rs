//! The keyspace's state outside its tables, which is its snapshot: the version of the whole
//! keyspace's format as one byte, then a [`Metadata`] and each database's summary in postcard, and then the
//! reservations, the settings, the users, the directory, the follower, and the [`Additions`] to each summary.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::deadlines::{Change, Deadlines};
use super::lost_keys::LostKeys;
use super::reservations::Reservations;
use super::summary::Summary;
use super::{DATABASES, Follower, Keyspace, Millis};
use crate::directory::Directory;
use crate::keyspace::registrations::Registrations;
use crate::library::Library;
use crate::settings::Settings;
use crate::users::Users;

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
    /// Likewise.
    #[serde(skip)]
    pub(crate) settings: Settings,
    /// Likewise.
    #[serde(skip)]
    pub(crate) users: Arc<Users>,
    /// Likewise.
    #[serde(skip)]
    pub(crate) directory: Arc<Directory>,
    /// Likewise.
    #[serde(skip)]
    pub(crate) follower: Option<Arc<Follower>>,
    /// It is taken before any snapshot.
    #[serde(skip)]
    pub(crate) requested_quota: Option<u64>,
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
            settings: Settings::default(),
            users: Arc::default(),
            directory: Arc::default(),
            follower: None,
            requested_quota: None,
        }
    }
}

/// The parts of a [`Summary`] that version 1 did not have.
#[derive(Serialize, Deserialize)]
struct Additions {
    lost: LostKeys,
    pending_deadlines: Vec<Change>,
    field_deadlines: Deadlines,
    pending_field_deadlines: Vec<Change>,
    has_uses: bool,
}

impl Additions {
    fn of(summary: &Summary) -> Self {
        Self {
            lost: summary.lost.clone(),
            pending_deadlines: summary.deadlines.pending.iter().copied().collect(),
            field_deadlines: summary.field_deadlines.clone(),
            pending_field_deadlines: summary.field_deadlines.pending.iter().copied().collect(),
            has_uses: summary.has_uses,
        }
    }

    fn add_to(self, summary: &mut Summary) {
        summary.lost = self.lost;
        summary.has_uses = self.has_uses;
        summary.deadlines.pending = self.pending_deadlines.into_iter().collect();
        summary.field_deadlines = self.field_deadlines;
        summary.field_deadlines.pending = self.pending_field_deadlines.into_iter().collect();
    }
}

impl Keyspace {
    /// The state outside the tables. Equal states give equal bytes.
    pub fn snapshot(&self) -> Vec<u8> {
        let summaries = self.databases.each_ref().map(|db| &db.summary);
        let Metadata { reservations, settings, users, directory, follower, .. } = &self.metadata;
        let since_version_1 =
            (reservations, settings, users, directory, follower, summaries.map(Additions::of));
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
        let (mut summaries, rest): ([Summary; DATABASES], _);
        ((self.metadata, summaries), rest) =
            postcard::take_from_bytes(&bytes).map_err(io::Error::other)?;
        if !rest.is_empty() {
            let additions: [Additions; DATABASES];
            (
                self.metadata.reservations,
                self.metadata.settings,
                self.metadata.users,
                self.metadata.directory,
                self.metadata.follower,
                additions,
            ) = postcard::from_bytes(rest).map_err(io::Error::other)?;
            additions.into_iter().zip(&mut summaries).for_each(|(it, summary)| it.add_to(summary));
        }
        for (db, summary) in self.databases.iter_mut().zip(summaries) {
            db.summary = summary;
            db.before_installing = None;
            db.notices.now = self.metadata.clock;
        }
        self.follow_reservations();
        self.follow_settings();
        Ok(())
    }
}
