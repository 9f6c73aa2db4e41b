//! Encodes a page's events once, however many watchers get them.
//!
//! Protobuf merges messages that follow each other. So a response is a few bytes of its own, and then *runs*: responses
//! that have nothing but some neighbouring events of a page. Watchers that want the same run share it.

use std::collections::BTreeMap;

use bytes::Bytes;
use hedgerow_machine::memory::{Charge, Charged, MemoryBudget};
use prost::Message;
use prost::encoding::message;

use crate::proto::Event;

/// A run takes no event that would bring it beyond this, so a large event is shared whatever goes with it.
const RUN_BYTES_MAX: usize = 16 << 10;

/// What a run takes beyond its bytes.
const RUN_OVERHEAD_BYTES: usize = 96;

/// The number of `events` in a `WatchResponse`, and the most that each takes there beyond its bytes.
const EVENTS_FIELD: u32 = 11;
const FIELD_OVERHEAD_BYTES: usize = 6;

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
        let encode = || {
            let places = id.first..id.first + id.count;
            let sizes = self.sizes[places.clone()].iter();
            let mut run = Vec::with_capacity(sizes.map(|size| size + FIELD_OVERHEAD_BYTES).sum());
            for event in &self.events[places] {
                if id.shows_previous || event.prev_kv.is_none() {
                    message::encode(EVENTS_FIELD, event, &mut run);
                } else {
                    let event = Event { prev_kv: None, kv: event.kv.clone(), ..*event };
                    message::encode(EVENTS_FIELD, &event, &mut run);
                }
            }
            // Only its length counts against the memory.
            run.shrink_to_fit();
            Bytes::from_owner(Charged::new(run, Charge::common(memory).of(RUN_OVERHEAD_BYTES)))
        };
        self.encoded.entry(id).or_insert_with(encode).clone()
    }
}
