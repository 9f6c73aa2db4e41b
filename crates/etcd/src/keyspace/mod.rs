//! All that is replicated: keys with their history, leases, users, and the members' URLs.

mod auth;
mod compaction;
mod history;
mod importing;
mod lease_clock;
mod leases;
mod leasing;
mod machine;
mod orders;
mod reading;
mod restoring;
mod tokens;
mod transactions;
mod users;
mod validity;

use std::collections::BTreeMap;

use hedgerow::{Environment, LogTime, OrderedMap};
use serde::{Deserialize, Deserializer, Serialize};
use tokio::sync::watch;

pub(crate) use self::auth::LocalAuth;
use self::auth::{Auth, Rights};
use self::history::History;
use self::lease_clock::LeaseClock;
use self::leases::Leases;
pub(crate) use self::tokens::EXTENSION_INTERVAL;
use crate::proto::Header;
use crate::{Caller, Error, Revision};

/// A read fails only on damage, and then the node stops before anything that follows gets out.
fn unless_damaged<T: Default, E>(read: Result<T, E>) -> T {
    read.unwrap_or_default()
}

fn decode<'a, T: Deserialize<'a>>(value: &'a [u8]) -> T {
    postcard::from_bytes(value).expect("the store returns what it got")
}

fn owned<'de, D: Deserializer<'de>>(input: D) -> Result<OrderedMap<'static>, D::Error> {
    OrderedMap::deserialize(input).map(OrderedMap::into_owned)
}

/// What the keyspace must know of the one that shares its store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbour {
    /// How much of the quota it leaves, if there is one.
    pub room: Option<i64>,
    /// Whether it has data or users, which a snapshot leaves out.
    pub is_in_use: bool,
}

/// This member's state at a glance, which may be stale.
#[derive(Clone, Debug, Default)]
pub struct Gauges {
    pub(crate) revision: Revision,
    pub(crate) compacted: Revision,
    pub(crate) used_bytes: u64,
    pub(crate) is_over_quota: bool,
    pub(crate) is_neighbour_in_use: bool,
    pub(crate) urls: BTreeMap<u64, Vec<String>>,
    /// A channel of its own, which notifies only when users or roles change.
    pub(crate) auth: watch::Sender<LocalAuth>,
}

#[derive(Default, Serialize, Deserialize)]
struct Register {
    /// The id in the latest command.
    cluster: Option<u64>,
    /// The time of the latest batch.
    clock: LogTime,
    urls: BTreeMap<u64, Vec<String>>,
    auth: Auth,
}

/// The etcd [`StateMachine`](hedgerow::StateMachine).
#[derive(Default)]
pub struct Keyspace {
    history: History,
    leases: Leases,
    lease_clock: LeaseClock,
    register: Register,
    environment: Environment,
    neighbour: Neighbour,
    gauges: watch::Sender<Gauges>,
}

impl Keyspace {
    /// For this member's door, which is woken by each change.
    pub fn gauges(&self) -> watch::Receiver<Gauges> {
        self.gauges.subscribe()
    }

    /// The latest.
    pub fn revision(&self) -> Revision {
        self.history.revision()
    }

    /// What counts against the quota.
    pub fn used_bytes(&self) -> u64 {
        self.history.summary.used_bytes + self.leases.used_bytes()
    }

    /// It must be the same on every member, at each command.
    pub fn set_neighbour(&mut self, neighbour: Neighbour) {
        let before = (self.is_over_quota(), self.neighbour.is_in_use);
        self.neighbour = neighbour;
        if (self.is_over_quota(), neighbour.is_in_use) != before {
            self.update_gauges();
        }
    }

    fn is_over_quota(&self) -> bool {
        self.neighbour.room.is_some_and(|room| self.used_bytes() as i64 > room)
    }

    fn header(&self) -> Option<Header> {
        crate::header(self.history.revision())
    }

    fn rights(&self, caller: &Caller) -> Result<Rights<'_>, Error> {
        self.register.auth.rights(caller, self.register.clock)
    }

    fn update_gauges(&self) {
        self.gauges.send_if_modified(|it| {
            it.compacted = self.history.summary.compaction.revision;
            (it.used_bytes, it.is_over_quota) = (self.used_bytes(), self.is_over_quota());
            it.is_neighbour_in_use = self.neighbour.is_in_use;
            std::mem::replace(&mut it.revision, self.history.revision()) != it.revision
        });
    }

    /// The door must learn of a change of rights before it can read any later event.
    fn update_local_auth(&self) {
        let new = self.register.auth.local();
        let replace = |old: &mut LocalAuth| std::mem::replace(old, new).revision != old.revision;
        self.gauges.borrow().auth.send_if_modified(replace);
    }

    fn update_urls(&self) {
        self.gauges.send_modify(|it| it.urls.clone_from(&self.register.urls));
    }
}
