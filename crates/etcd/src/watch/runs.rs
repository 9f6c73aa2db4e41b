//! Encodes a page's events once, however many watchers get them.
//!
//! Protobuf merges messages that follow each other. So a response is a few bytes of its own, and then *runs*: responses
//! that have nothing but some neighbouring events of a page. Watchers that want the same run share it.

use std::collections::BTreeMap;

use bytes::Bytes;
use hedgerow_machine::memory::{Charge, Charged, MemoryBudget};
use prost::Message;

use crate::proto::{Event, WatchResponse};

/// A run takes no event that would bring it beyond this, so a large event is shared whatever goes with it.
const RUN_BYTES_MAX: usize = 16 << 10;

/// What a run takes beyond its bytes.
const RUN_OVERHEAD_BYTES: usize = 96;

/// Which events a run has, and how they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RunId {
    first: usize,
    count: usize,
    shows_previous: bool,
}

/// The runs that have been made of one page.
pub(super) struct Runs<'a> {
    events: &'a [Event],
    sizes: Vec<usize>,
    encoded: BTreeMap<RunId, Bytes>,
}

impl<'a> Runs<'a> {
    pub(super) fn of(events: &'a [Event]) -> Self {
        Self {
            events,
            sizes: events.iter().map(Event::encoded_len).collect(),
            encoded: BTreeMap::new(),
        }
    }

    /// A little more than the events at those places would take.
    pub(super) fn bytes(&self, places: &[usize], shows_previous: bool) -> usize {
        let hidden = |event: &Event| {
            event.prev_kv.as_ref().filter(|_| !shows_previous).map_or(0, Message::encoded_len)
        };
        places
            .iter()
            .map(|&at| self.sizes[at] - hidden(&self.events[at]) + RUN_OVERHEAD_BYTES)
            .sum()
    }

    /// The events at those places in the page, which must rise. New runs count against `memory`.
    pub(super) fn encode(
        &mut self,
        mut places: &[usize],
        shows_previous: bool,
        memory: &MemoryBudget,
    ) -> Vec<Bytes> {
        let mut runs = Vec::new();
        while let Some(&first) = places.first() {
            let mut bytes = 0;
            let joins = |&(&at, next): &(&usize, usize)| {
                bytes += self.sizes[at];
                at == next && bytes <= RUN_BYTES_MAX
            };
            let count = places.iter().zip(first..).take_while(joins).count().max(1);
            runs.push(self.run(RunId { first, count, shows_previous }, memory));
            places = &places[count..];
        }
        runs
    }

    fn run(&mut self, id: RunId, memory: &MemoryBudget) -> Bytes {
        let show = |event: &Event| Event {
            prev_kv: event.prev_kv.clone().filter(|_| id.shows_previous),
            kv: event.kv.clone(),
            ..*event
        };
        let encode = || {
            let events = self.events[id.first..][..id.count].iter().map(show).collect();
            let run = WatchResponse { events, ..Default::default() }.encode_to_vec();
            Bytes::from_owner(Charged::new(run, Charge::common(memory).of(RUN_OVERHEAD_BYTES)))
        };
        self.encoded.entry(id).or_insert_with(encode).clone()
    }
}
