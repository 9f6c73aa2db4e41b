//! What one member knows as a sentinel: the [directory](crate::directory), and whom it reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{Activity, ConnectionRegistry, lock};
use crate::directory::{Directory, DirectoryChange, Endpoint, Pin};

/// A pin is renewed once it is this old, and lapses at the second age.
const RENEWAL: Duration = Duration::from_secs(60);
const LIFETIME: Duration = Duration::from_secs(300);

/// Beyond this many, further hosts must ask again.
const UNSENT_PINS_MAX: usize = 4096;

/// It lies under the registry's lock.
#[derive(Debug, Default)]
pub(super) struct SentinelState {
    pub(super) directory: Arc<Directory>,
    /// The ids of the members that are fit to serve.
    healthy: BTreeSet<String>,
    /// Whether a member has failed, and the subscribers have yet to hear of it.
    owes_switch: bool,
    unsent: BTreeMap<IpAddr, Pin>,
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
        let endpoints =
            self.directory.endpoints.iter().filter(|it| self.healthy.contains(&it.1.member_id));
        endpoints.map(|(name, endpoint)| Peer { name: name.clone(), endpoint: endpoint.clone() })
    }
}

impl ConnectionRegistry {
    /// Tells the ids of the members that are fit to serve. If one no longer is, the subscribers of `+switch-master` hear whom to use,
    /// but not while that would draw them to a member that is not fit itself.
    pub fn follow_health(&self, healthy: BTreeSet<String>, is_fit_itself: bool) {
        let entries = &mut *lock(&self.entries);
        let earlier = std::mem::replace(&mut entries.sentinel.healthy, healthy);
        entries.sentinel.owes_switch |= !earlier.is_subset(&entries.sentinel.healthy);
        if is_fit_itself && std::mem::take(&mut entries.sentinel.owes_switch) {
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
        unsent.into_iter().map(|(host, pin)| DirectoryChange::Pin { host, pin }.encode()).collect()
    }

    /// Has `waker` woken whenever a session asks for a pin. Only the first call counts.
    pub fn wake_on_pin(&self, waker: Waker) {
        lock(&self.entries).sentinel.on_pin.get_or_insert(waker);
    }

    /// All the healthy members that serve Redis, this one included.
    pub(crate) fn peers(&self) -> Vec<Peer> {
        lock(&self.entries).sentinel.peers().collect()
    }

    /// The name of the member that `host` is pinned to at that `date`.
    pub(crate) fn pinned_member(&self, host: IpAddr, date: Duration) -> Option<String> {
        let sentinel = &lock(&self.entries).sentinel;
        sentinel
            .directory
            .pins
            .get(&host)
            .filter(|pin| date < pin.renewed.saturating_add(LIFETIME))
            .map(|pin| pin.member.clone())
    }

    /// Has `host` pinned to `member` from that `date` on, unless it has been lately.
    pub(crate) fn pin(&self, host: IpAddr, member: &str, date: Duration) {
        let SentinelState { directory, unsent, on_pin, .. } = &mut lock(&self.entries).sentinel;
        let is_current = directory
            .pins
            .get(&host)
            .is_some_and(|pin| pin.member == member && date < pin.renewed.saturating_add(RENEWAL));
        if !is_current && unsent.len() < UNSENT_PINS_MAX {
            unsent.insert(host, Pin { member: member.into(), renewed: date });
            on_pin.iter().for_each(Waker::wake_by_ref);
        }
    }
}
