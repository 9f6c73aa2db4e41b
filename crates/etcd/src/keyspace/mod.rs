//! All that is replicated: keys with their history, leases, users, and the members' URLs.

mod alarms;
mod auth;
mod commands;
mod compaction;
mod comparing;
mod counting;
mod dataset;
mod deletions;
mod events;
mod history;
mod importing;
mod lease_clock;
mod leases;
mod leasing;
mod loss;
mod machine;
mod meter;
mod pages;
mod reading;
mod restoring;
mod tokens;
mod transactions;
mod users;
mod validity;

use std::collections::BTreeMap;
use std::sync::Arc;

use hedgerow_machine::memory::is_work_refused;
use hedgerow_machine::{
    Cancellation, Environment, LogTime, OrderedMap, Response, SlowReply, unless_damaged,
};
use serde::{Deserialize, Deserializer, Serialize};

use self::alarms::Alarms;
pub use self::auth::LocalAuth;
use self::auth::{Auth, Rights};
pub use self::dataset::{Claim, Dataset, Datasets};
use self::deletions::Deletions;
use self::events::Pending;
pub use self::events::{Event, Progress};
use self::history::History;
use self::lease_clock::LeaseClock;
use self::leases::Leases;
pub use self::tokens::EXTENSION_INTERVAL;
use crate::command::{Outcome, refusal};
use crate::proto::{Follower, Header, alarm};
use crate::{Caller, Error, Revision};

/// The queues of work for workers. All watchers wait for a page, so it waits for no client.
const REQUESTS: &str = "etcd";
const PAGES: &str = "watchers";

fn decode<'a, T: Deserialize<'a>>(value: &'a [u8]) -> T {
    postcard::from_bytes(value).expect("the store returns what it got")
}

fn owned<'de, D: Deserializer<'de>>(input: D) -> Result<OrderedMap<'static>, D::Error> {
    OrderedMap::deserialize(input).map(OrderedMap::into_owned)
}

/// The replicated state that is neither keys nor leases.
#[derive(Default, Serialize, Deserialize)]
struct Metadata {
    /// The id in the latest command.
    cluster: Option<u64>,
    /// The time of the latest batch.
    clock: LogTime,
    urls: BTreeMap<u64, Vec<String>>,
    auth: Auth,
}

/// The etcd [`StateMachine`](hedgerow_machine::StateMachine).
#[derive(Default)]
pub struct Keyspace {
    history: History,
    leases: Leases,
    lease_clock: LeaseClock,
    deletions: Deletions,
    metadata: Metadata,
    alarms: Alarms,
    follower: Option<Follower>,
    environment: Environment,
    /// How much of the quota the rest of the database leaves, if there is a quota.
    room: Option<i64>,
    pending: Pending,
    datasets: Arc<Datasets>,
}

impl Keyspace {
    /// Tells where to leave the clones that this member's server asks for.
    pub fn serve(&mut self, datasets: Arc<Datasets>) {
        self.datasets = datasets;
    }

    /// The latest revision.
    pub fn revision(&self) -> Revision {
        self.history.revision()
    }

    /// What counts against the quota.
    pub fn used_bytes(&self) -> u64 {
        self.history.summary.used_bytes + self.leases.used_bytes()
    }

    /// Tells how much of the quota the rest of the database leaves, if there is a quota. It must be the same on
    /// every member, at each command.
    pub fn set_room(&mut self, room: Option<i64>) {
        self.room = room;
    }

    /// For tests, in which small requests should go the way of large ones: how many events one may read on the
    /// thread that votes. All members need the same.
    pub fn set_allowance(&mut self, reads: usize) {
        self.history.meter.allowance = reads;
    }

    /// For tests too: watchers get a revision with more events than this in pieces.
    pub fn set_events_per_piece(&mut self, events: usize) {
        self.history.meter.events_per_piece = events;
    }

    /// Has a worker make a reply from a clone of the keys and the leases. The caller's rights must have been checked.
    fn on_worker(
        &self,
        queue: &'static str,
        work: impl FnOnce(&mut Self) -> Outcome + Send + 'static,
    ) -> Response {
        let cancellation = Cancellation::default();
        let mut clone = Self {
            history: self.history.cow_clone(),
            leases: self.leases.cow_clone(),
            ..Self::default()
        };
        clone.history.meter.events_per_piece = self.history.meter.events_per_piece;
        clone.history.meter.cancellation = Some(cancellation.clone());
        let reply = SlowReply::new(cancellation, move || {
            let outcome = work(&mut clone);
            let is_timed_out =
                clone.history.meter.is_spent() && !(is_work_refused() && outcome.is_err());
            if is_timed_out { Err(Error::TIMED_OUT) } else { outcome }.unwrap_or_else(refusal)
        });
        Response::Slow(reply.in_queue(queue))
    }

    /// Makes a reply on the spot if that fits the allowance, and otherwise on a worker.
    fn read(
        &self,
        queue: &'static str,
        read: impl Fn(&Self) -> Outcome + Send + 'static,
    ) -> Result<Response, Error> {
        match self.history.meter.within_allowance(|| read(self)) {
            Some(outcome) => outcome.map(Response::Ready),
            None => Ok(self.on_worker(queue, move |clone| read(clone))),
        }
    }

    fn lacks_space(&self) -> bool {
        self.room.is_some_and(|room| self.used_bytes() as i64 > room)
            || self.alarms.has(alarm::Kind::Nospace)
    }

    fn header(&self) -> Option<Header> {
        crate::header(self.history.revision())
    }

    fn rights(&self, caller: &Caller) -> Result<Rights<'_>, Error> {
        self.metadata.auth.rights(caller, self.metadata.clock)
    }
}
