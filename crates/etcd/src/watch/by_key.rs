//! Finds a watcher's events in a page without looking at all of them.

use super::stream::Watcher;
use crate::Revision;
use crate::proto::Event;

/// A page's events, indexed by key.
pub(super) struct ByKey<'a> {
    events: &'a [Event],
    /// Each event's key and place, sorted.
    places: Vec<(&'a [u8], usize)>,
}

impl<'a> ByKey<'a> {
    /// Events after revision `last` are left out.
    pub(super) fn new(events: &'a [Event], last: Revision) -> Self {
        let place = |(at, event): (usize, &'a Event)| {
            event.kv.as_ref().filter(|kv| kv.mod_revision <= last).map(|kv| (&kv.key[..], at))
        };
        let mut places = Vec::from_iter(events.iter().enumerate().filter_map(place));
        places.sort_unstable();
        Self { events, places }
    }

    /// Their places in the page, in order.
    pub(super) fn wanted_by(&self, watcher: &Watcher) -> Vec<usize> {
        let (span, events) = (watcher.span(), self.events);
        let from = &self.places[self.places.partition_point(|&(key, _)| key < span.0)..];
        let within = from.iter().take_while(|(key, _)| span.contains(key)).map(|&(_, at)| at);
        let mut wanted = Vec::from_iter(within.filter(|&at| watcher.wants(&events[at])));
        wanted.sort_unstable();
        wanted
    }
}
