//! What one member knows as a sentinel: the [directory](crate::directory), and whom it reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{Activity, ConnectionRegistry, lock};
use crate::directory::{Directory, DirectoryChange, Endpoint};

/// A member renews the pins that are in use this often, so that those of hosts that have gone are the oldest.
const RENEWAL: Duration = Duration::from_secs(600);

/// Beyond this many, a member forgets when it has renewed their pins.
const PINNED_HOSTS_MAX: usize = 4096;

/// It lies under the registry's lock.
#[derive(Debug, Default)]
pub(super) struct SentinelState {
    pub(super) directory: Arc<Directory>,
    /// The names of the members that are fit to serve.
    healthy: BTreeSet<String>,
    /// When this member last asked for each host's pin.
    requested: BTreeMap<IpAddr, Duration>,
    /// The member that each host should be pinned to.
    unsent: BTreeMap<IpAddr, String>,
    on_pin: Option<Waker>,
}

/// A healthy member that serves Redis.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) name: String,
    pub(crate) endpoint: Endpoint,
}

impl SentinelState {
    fn peers(&self) -> impl Iterator<Item = Peer> {
        let endpoints = self.directory.endpoints.iter().filter(|it| self.healthy.contains(it.0));
        endpoints.map(|(name, endpoint)| Peer { name: name.clone(), endpoint: endpoint.clone() })
    }
}

impl ConnectionRegistry {
    /// Tells which members are fit to serve. If one no longer is, the subscribers of `+switch-master` hear whom to use.
    pub fn follow_health(&self, healthy: BTreeSet<String>) {
        let entries = &mut *lock(&self.entries);
        if !std::mem::replace(&mut entries.sentinel.healthy, healthy)
            .is_subset(&entries.sentinel.healthy)
        {
            let subscribers =
                entries.registrations.values().filter(|it| it.activity == Activity::Listening);
            subscribers.for_each(|it| it.mailbox.deliver(|mail| mail.has_switch = true));
        }
    }

    /// The commands that put this member's `endpoint` into the directory, and take out all but `members`.
    pub fn directory_corrections(
        &self,
        member: &str,
        endpoint: Option<&Endpoint>,
        members: &BTreeSet<String>,
    ) -> Vec<Vec<u8>> {
        let directory = lock(&self.entries).sentinel.directory.clone();
        let own = (directory.endpoints.get(member) != endpoint).then(|| {
            DirectoryChange::Endpoint { member: member.into(), endpoint: endpoint.cloned() }
        });
        let gone = directory.endpoints.keys().filter(|name| !members.contains(*name));
        let removals =
            gone.map(|name| DirectoryChange::Endpoint { member: name.clone(), endpoint: None });
        removals.chain(own).map(|change| change.encode()).collect()
    }

    /// The commands for the pins that sessions have asked for since the last call. One that fails is asked for again.
    pub fn take_pins(&self) -> Vec<Vec<u8>> {
        let unsent = std::mem::take(&mut lock(&self.entries).sentinel.unsent);
        unsent
            .into_iter()
            .map(|(host, member)| DirectoryChange::Pin { host, member }.encode())
            .collect()
    }

    /// Has `waker` woken whenever a session asks for a pin. Only the first call counts.
    pub fn wake_on_pin(&self, waker: Waker) {
        lock(&self.entries).sentinel.on_pin.get_or_insert(waker);
    }

    /// All the healthy members that serve Redis, this one included.
    pub(crate) fn peers(&self) -> Vec<Peer> {
        lock(&self.entries).sentinel.peers().collect()
    }

    /// The healthy member that `host` is pinned to.
    pub(crate) fn pinned_peer(&self, host: IpAddr) -> Option<Peer> {
        let sentinel = &lock(&self.entries).sentinel;
        let pin = sentinel.directory.pins.get(&host)?;
        sentinel.peers().find(|peer| peer.name == pin.member)
    }

    /// Has `host` pinned to `member`, if it `needs_pin` or has ever had one.
    pub(crate) fn keep_pin(&self, host: IpAddr, member: &str, needs_pin: bool, now: Duration) {
        let SentinelState { directory, requested, unsent, on_pin, .. } =
            &mut lock(&self.entries).sentinel;
        let pin = directory.pins.get(&host);
        let is_current = pin.is_some_and(|pin| pin.member == member)
            && requested.get(&host).is_some_and(|&at| now < at + RENEWAL);
        if (needs_pin || pin.is_some()) && !is_current && directory.endpoints.contains_key(member) {
            if requested.len() == PINNED_HOSTS_MAX {
                requested.clear();
            }
            requested.insert(host, now);
            unsent.insert(host, member.into());
            on_pin.iter().for_each(Waker::wake_by_ref);
        }
    }
}
