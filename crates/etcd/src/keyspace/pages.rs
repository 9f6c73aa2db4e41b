//! Reading the history for watchers, a bounded page at a time.

use super::history::{Compaction, EventId, History};
use crate::proto::{Event, Page, PageRequest, event};
use crate::{Revision, header};

/// A page ends with the revision that brings it to either.
const PAGE_BYTES: usize = 1 << 20;
const PAGE_EVENTS: usize = 1000;

/// A revision comes in pieces if it has more than this, or too many events.
const PIECE_BYTES: usize = 2 << 20;

impl PageRequest {
    /// For the watchers that have had all before `first`, and have kept up.
    pub fn live(first: Revision) -> Self {
        Self { first, is_live: true, ..Self::default() }
    }
}

/// Some of one revision's events.
struct Piece {
    events: Vec<Event>,
    bytes: usize,
    is_last: bool,
}

impl History {
    /// Whole revisions, or one piece of a large one. It ends before `unfinished`, which lacks events.
    pub(super) fn page(&self, request: PageRequest, unfinished: Option<Revision>) -> Page {
        let PageRequest { first, is_live, is_excused, skipped } = request;
        let Compaction { revision: compacted, floor, .. } = self.summary.compaction;
        let oldest = if is_live || is_excused { floor } else { compacted };
        let mut page = Page { header: header(self.revision()), ..Page::default() };
        if first < oldest.max(0) {
            return Page { compact_revision: oldest.max(1), ..page };
        }
        let mut bytes = 0;
        page.last = first - 1;
        let last = unfinished.map_or(self.revision(), |it| it - 1);
        while page.last < last
            && !self.meter.is_spent()
            && bytes < PAGE_BYTES
            && page.events.len() < PAGE_EVENTS
        {
            let piece = self.piece(EventId(page.last + 1, skipped), page.last + 1 > oldest);
            if !piece.is_last {
                if page.last < first {
                    page.next_event = skipped + piece.events.len() as u32;
                    page.events = piece.events;
                }
                break;
            }
            page.last += 1;
            page.events.extend(piece.events);
            bytes += piece.bytes;
            if skipped > 0 {
                break;
            }
        }
        page
    }

    fn piece(&self, EventId(revision, first): EventId, shows_previous: bool) -> Piece {
        let events_max = self.meter.events_per_piece;
        let mut piece = Piece { events: Vec::new(), bytes: 0, is_last: true };
        for version in (first..).map_while(|number| self.version(EventId(revision, number))) {
            if piece.events.len() == events_max || piece.bytes >= PIECE_BYTES {
                return Piece { is_last: false, ..piece };
            }
            let previous = version.previous.filter(|_| shows_previous);
            let previous =
                previous.and_then(|id| self.version(id)).filter(|it| it.exists() && !it.is_lost());
            piece.bytes += version.bytes() + previous.map_or(0, |it| it.bytes());
            let kind = if version.exists() { event::Kind::Put } else { event::Kind::Delete };
            let (kv, prev_kv) = (Some(version.show()), previous.map(|it| it.show()));
            piece.events.push(Event { r#type: kind.into(), kv, prev_kv });
        }
        piece
    }
}
