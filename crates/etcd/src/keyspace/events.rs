//! What commands have for this member's own server, besides their replies. None of it is replicated.

use std::collections::BTreeMap;

use prost::Message;

use super::Keyspace;
use super::auth::LocalAuth;
use crate::Revision;
use crate::proto::{Alarm, Page, PageRequest};

/// No more changes are collected for watchers beyond this. The hub reads the rest from the history.
const CHANGES_BYTES_MAX: usize = 1 << 20;

/// Something that this member's server must know.
#[derive(Debug)]
pub enum Event {
    /// Users, roles or tokens have changed. It comes before any change of keys that followed.
    AuthChanged(LocalAuth),
    /// The members' client URLs, by their ids.
    UrlsChanged(BTreeMap<u64, Vec<String>>),
    /// The alarms that have been raised by hand.
    AlarmsChanged(Vec<Alarm>),
    /// The latest changes of keys, for the [hub](crate::Hub::on_page).
    Changes {
        /// What a hub would ask to get them.
        request: PageRequest,
        /// The changes.
        page: Page,
    },
    /// The history has moved on.
    Progress(Progress),
}

/// How far the history reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The latest revision.
    pub revision: Revision,
    /// The last revision that a compaction has named.
    pub compacted: Revision,
    /// The versions that a compaction to this revision leaves no use for have been deleted.
    pub swept: Revision,
    /// How many keys there are at the latest revision.
    pub keys: usize,
}

/// What has happened since events were last taken.
#[derive(Default)]
pub(super) struct Pending {
    pub(super) has_auth_changed: bool,
    pub(super) have_urls_changed: bool,
    pub(super) have_alarms_changed: bool,
    /// The progress that was last told.
    told: Progress,
    /// The changes since then, if anybody was watching.
    pub(super) changes: Option<Page>,
    changes_bytes: usize,
}

impl Keyspace {
    /// Adds the revisions that have just been made to the changes for watchers. That reads the store, so it
    /// cannot wait until the node has checked for damage.
    pub(super) fn collect_changes(&mut self) {
        let Pending { changes: Some(changes), changes_bytes, .. } = &mut self.pending else {
            return;
        };
        if changes.last < self.history.revision() && *changes_bytes < CHANGES_BYTES_MAX {
            let request = PageRequest::live(changes.last + 1);
            let read =
                || self.history.page(request, self.deletions.first_unfinished(request.first));
            let page = self.history.meter.within_allowance(read);
            let Some(page) = page.filter(|it| it.next_event == 0) else {
                *changes_bytes = CHANGES_BYTES_MAX;
                return;
            };
            if page.compact_revision == 0 {
                *changes_bytes += page.encoded_len();
                changes.last = page.last;
                changes.events.extend(page.events);
            }
        }
    }

    /// The events since the last call. `is_watched` says whether to collect the changes of keys until the next.
    pub fn take_events(&mut self, is_watched: bool) -> Vec<Event> {
        let compaction = &self.history.summary.compaction;
        let progress = Progress {
            revision: self.revision(),
            compacted: compaction.revision,
            swept: compaction.floor.min(compaction.cursor.0 - 1),
            keys: self.history.summary.live.len(),
        };
        let changes = is_watched.then(|| Page { last: progress.revision, ..Page::default() });
        let before = std::mem::replace(
            &mut self.pending,
            Pending { told: progress, changes, ..Pending::default() },
        );
        let mut events = Vec::new();
        if before.has_auth_changed {
            events.push(Event::AuthChanged(self.metadata.auth.local()));
        }
        if before.have_urls_changed {
            events.push(Event::UrlsChanged(self.metadata.urls.clone()));
        }
        if before.have_alarms_changed {
            events.push(Event::AlarmsChanged(self.alarms.list()));
        }
        if let Some(page) = before.changes.filter(|page| page.last > before.told.revision) {
            let request = PageRequest::live(before.told.revision + 1);
            events.push(Event::Changes { request, page: Page { header: self.header(), ..page } });
        }
        if progress != before.told {
            events.push(Event::Progress(progress));
        }
        events
    }
}
