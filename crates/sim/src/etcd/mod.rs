//! etcd clients, beside the Redis ones: they write, read, compact, hold leases and watch.

mod checks;
mod clients;
#[cfg(test)]
mod tests;
mod watchers;

use std::ops::Range;
use std::time::Duration;

use hedgerow_etcd::proto::{Event, Page, PageRequest};
use hedgerow_etcd::{Caller, Command, Error, Keyspace, Op, Revision, open_reply};
use hedgerow_machine::{LogTime, Request, RequestError, StateMachine};
use prost::Message;
use rand_chacha::ChaCha8Rng;

use self::clients::Clients;
use self::watchers::Watchers;
use crate::{Violation, World};

/// A request as a server makes it.
pub fn order(op: Op, request: &impl Message) -> Request {
    Command { cluster: 1, op, caller: Caller::default() }.with(&request.encode_to_vec())
}

/// A response as a server reads it.
pub fn response<T: Message + Default>(reply: Result<Vec<u8>, RequestError>) -> Result<T, Error> {
    Ok(T::decode(open_reply(reply?)?)?)
}

/// One revision.
#[derive(Clone, Debug)]
struct Entry {
    events: Vec<Event>,
    /// If no command made it: the times of the batch before, and of its own.
    expired_between: Option<[LogTime; 2]>,
}

/// Every revision, as the first member to make it had it. The checkers hold it against a plain map,
/// and everything that clients saw against both.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chronicle {
    entries: Vec<Entry>,
    /// The stretches of log time that a lease need not count, since no batch came for so long.
    gaps: Vec<Range<LogTime>>,
}

/// A gap between two batches counts in full up to this length.
const GAP_COUNTED: Duration = Duration::from_millis(500);

impl Chronicle {
    /// An empty keyspace is at revision 1.
    pub(crate) fn revision(&self) -> Revision {
        self.entries.len() as Revision + 1
    }

    fn entry(&self, revision: Revision) -> Option<&Entry> {
        self.entries.get(usize::try_from(revision - 2).ok()?)
    }

    pub(crate) fn note_gap(&mut self, last_batch: LogTime, now: LogTime) {
        let gap = last_batch.after(GAP_COUNTED)..now;
        self.gaps.extend((!gap.is_empty()).then_some(gap));
    }

    /// The least time that a lease must have counted between two log times.
    fn counted(&self, from: LogTime, to: LogTime) -> Duration {
        let overlaps = self.gaps.iter().map(|gap| gap.end.min(to).since(gap.start.max(from)));
        to.since(from) - overlaps.sum::<Duration>()
    }

    pub(crate) fn follow(&mut self, keyspace: &Keyspace, expired_between: Option<[LogTime; 2]>) {
        let (mut request, mut events) = (PageRequest::live(self.revision() + 1), Vec::new());
        while request.first <= keyspace.revision() {
            let Request::Query(query) = order(Op::Page, &request) else {
                unreachable!("a page is read")
            };
            let page: Page =
                response(Ok(keyspace.query(&query, LogTime::default()))).expect("it is recent");
            request = PageRequest { first: page.last + 1, skipped: page.next_event, ..request };
            events.extend(page.events);
        }
        let revision = |event: &Event| event.kv.as_ref().map(|kv| kv.mod_revision);
        let entries = events.chunk_by(|a, b| revision(a) == revision(b));
        self.entries.extend(entries.map(|events| Entry { events: events.into(), expired_between }));
    }
}

#[derive(Default)]
pub(crate) struct Load {
    clients: Clients,
    watchers: Watchers,
}

impl Load {
    pub(crate) fn step(&mut self, world: &mut World, rng: &mut ChaCha8Rng) {
        self.clients.collect(world);
        self.clients.send(world, rng);
        self.watchers.step(world, rng, None);
    }

    /// Returns whether every watcher has had all that there is, from `member` if it had to move.
    pub(crate) fn catch_up(
        &mut self,
        world: &mut World,
        rng: &mut ChaCha8Rng,
        member: usize,
    ) -> bool {
        self.clients.collect(world);
        self.watchers.step(world, rng, Some(member));
        self.watchers.have_reached(world.with_chronicle(Chronicle::revision))
    }

    /// Returns how many calls succeeded.
    pub(crate) fn check(&self, world: &World) -> Result<usize, Violation> {
        let (chronicle, now) = (world.with_chronicle(Chronicle::clone), world.log_time());
        checks::check(&chronicle, &self.clients.calls, &self.watchers.sightings, now)
    }
}
