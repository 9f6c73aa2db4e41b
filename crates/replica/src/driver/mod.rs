//! The driver, which runs the groups of one host. The server, the proxy and the simulator all use it.

mod group;
mod host;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Buf, Bytes};
use hedgerow_consensus::Instant;

use self::group::{Group, Role};
pub use self::host::{Answer, Event, Host};
use crate::byzantine::Client;
use crate::interface::{ClientMessage, Contacts, Input, Operation, Time};
use crate::protocol::GroupId;
use crate::replica::Replica;

/// Routes a [`Host`]'s events and requests to its groups, and their outputs back.
///
/// The host gives it all the [events](Self::handle) and [requests](Self::request) that are ready, and then
/// [polls](Self::poll) it once. That is what makes batches grow with the load.
pub struct Driver<Caller> {
    groups: BTreeMap<GroupId, Group<Caller>>,
}

impl<Caller> Default for Driver<Caller> {
    fn default() -> Self {
        Self { groups: BTreeMap::new() }
    }
}

impl<Caller> Driver<Caller> {
    /// Runs a member of a group.
    pub fn add_replica(&mut self, replica: Replica) {
        self.add(replica.group(), Role::Member(replica.into()));
    }

    /// Runs a client of a HotStuff group.
    pub fn add_client(&mut self, client: Client) {
        self.add(client.group(), Role::Client(client.into()));
    }

    fn add(&mut self, id: GroupId, role: Role) {
        let earlier = self.groups.insert(id, Group::new(role));
        assert!(earlier.is_none_or(|group| group.is_stopped()), "a host is in a group only once");
    }

    /// The host's member of `group`, which can still be looked at after it has stopped.
    pub fn replica(&self, group: GroupId) -> Option<&Replica> {
        match &self.groups.get(&group)?.role {
            Role::Member(replica) => Some(replica),
            Role::Client(_) => None,
        }
    }

    /// How long a request to `group` usually takes, as of the last poll. `None` if there was no quorum.
    pub fn round_time(&self, group: GroupId) -> Option<Duration> {
        self.groups.get(&group)?.round_time()
    }

    /// Takes a request. If the group is not running here, `caller` is dropped.
    pub fn request(&mut self, time: Time, group: GroupId, operation: Operation, caller: Caller) {
        if let Some(group) = self.groups.get_mut(&group) {
            group.request(time, operation, caller);
        }
    }

    /// Takes an event. A message for a group that is not running here is lost.
    pub fn handle(&mut self, time: Time, event: Event) {
        match event {
            Event::Message(from, mut bytes) => {
                let Some(group) = take_group(&mut bytes) else { return };
                self.give(time, group, Input::Message(from, bytes));
            }
            Event::Client(ClientMessage { connection, client, mut bytes }) => {
                let Some(group) = take_group(&mut bytes) else { return };
                self.give(time, group, Input::Client(ClientMessage { connection, client, bytes }));
            }
            Event::LinkUp(peer) => self.give_all(time, || Input::LinkUp(peer)),
            Event::LinkDown(peer) => self.give_all(time, || Input::LinkDown(peer)),
            Event::Dismissed(by) => self.give(time, GroupId::ROOT, Input::Dismissed(by)),
            Event::Completion(group, completion) => {
                self.give(time, group, Input::Completion(completion))
            }
            Event::Found(group) => self.give(time, group, Input::Found),
            Event::Shutdown => self.give_all(time, || Input::Shutdown),
        }
    }

    fn give(&mut self, time: Time, group: GroupId, input: Input) {
        if let Some(group) = self.groups.get_mut(&group) {
            group.handle(time, input);
        }
    }

    fn give_all(&mut self, time: Time, input: impl Fn() -> Input) {
        self.groups.values_mut().for_each(|group| group.handle(time, input()));
    }

    /// Lets every group do all that it can now. Returns when to poll again if nothing happens first,
    /// which may be at once. `None` if no group is running.
    pub fn poll(&mut self, time: Time, host: &mut impl Host<Caller = Caller>) -> Option<Instant> {
        let mut wake_at = None;
        let mut has_new_contacts = false;
        for group in self.groups.values_mut().filter(|group| !group.is_stopped()) {
            let due = group.poll(time, host);
            wake_at = Some(wake_at.map_or(due, |earliest: Instant| earliest.min(due)));
            has_new_contacts |= group.take_contacts();
        }
        if has_new_contacts {
            host.set_contacts(self.contacts());
        }
        for (&id, group) in self.groups.iter_mut().filter(|(_, group)| !group.is_stopped()) {
            group.carry_out(id, time.now, host);
        }
        wake_at
    }

    /// The peers of all the groups. Only the root group, which every member is in, turns any away.
    fn contacts(&self) -> Contacts {
        let root = self.groups.get(&GroupId::ROOT);
        let mut all = root.map(|root| root.contacts.clone()).unwrap_or_default();
        for peer in self.groups.values().flat_map(|group| &group.contacts.peers) {
            if all.peers.iter().all(|known| known.id != peer.id) && !all.refused.contains(&peer.id)
            {
                all.peers.push(peer.clone());
            }
        }
        all
    }
}

/// Takes the group's id off the start of a message.
fn take_group(message: &mut Bytes) -> Option<GroupId> {
    let (group, rest) = postcard::take_from_bytes(message).ok()?;
    let id_bytes = message.len() - rest.len();
    message.advance(id_bytes);
    Some(group)
}
