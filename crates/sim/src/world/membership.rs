//! Hosts that come and go. A member's id is its host's number.

use hedgerow_consensus::EngineKind;
use hedgerow_disk::DiskError;
use hedgerow_machine::RequestError;
use hedgerow_replica::{
    Change, Contact, Contacts, Event, Fault, MemberId, Operation, Refusal, Reply, Warrant,
};

use super::process::{Input, RequestId};
use super::{Host, World};

/// Names a request to a member.
#[derive(Clone, Copy, Debug)]
pub struct RequestTicket {
    pub(super) member: usize,
    pub(super) id: RequestId,
}

impl World {
    /// How the member on a host is known.
    pub fn contact(host: usize) -> Contact {
        Contact {
            id: MemberId(host as u64),
            name: format!("m{host}"),
            address: format!("host:{host}"),
            key: None,
        }
    }

    /// How many hosts there are, with a member or without.
    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// The latest epoch that any member has entered.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Its voters and learners.
    pub fn members(&self) -> Vec<usize> {
        self.members.clone()
    }

    /// Adds a host with a blank disk, whose member is down. Returns its number.
    pub fn add_host(&mut self) -> usize {
        self.hosts.push(Host::new(
            self.hosts(),
            self.setup.sync_time,
            self.hosts() < self.setup.members,
        ));
        let count = self.hosts.len();
        self.hosts.iter_mut().for_each(|host| host.wires.resize(count, Default::default()));
        self.reboot(count - 1);
        count - 1
    }

    /// Hands a change to a member, which loses it if it is down.
    pub fn ask_for(&mut self, member: usize, change: Change) -> RequestTicket {
        self.note(("change", member, format!("{change:?}")));
        let id = self.own_request_id();
        let (change, epoch) =
            (self.setup.with_keys(change), self.status(member).map_or(0, |it| it.epoch));
        let warrant = self
            .setup
            .administrator()
            .map(|it| Warrant { epoch, signature: it.sign(&change.statement(epoch)) });
        self.queue_input(member, Input::Request(id, Operation::Change(change, warrant)));
        RequestTicket { member, id }
    }

    /// What has become of a change, if its member has said.
    pub fn verdict(
        &self,
        RequestTicket { member, id }: RequestTicket,
    ) -> Option<Result<Result<(), Refusal>, RequestError>> {
        let reply = self.hosts[member].process.as_ref()?.replies.get(&id)?;
        Some(match reply {
            Ok(Reply::Refused(refusal)) => Ok(Err(refusal.clone())),
            Ok(_) => Ok(Ok(())),
            Err(error) => Err(*error),
        })
    }

    /// Whether a member has good cause to stop with `fault`, or not to start.
    pub(crate) fn excuses(&self, member: usize, fault: &Fault) -> bool {
        match fault {
            _ if self.is_byzantine(member) => true,
            // Under the other engines it waits to be taken back instead.
            Fault::LostData | Fault::Disk(DiskError::Damaged { .. }) => {
                self.hosts[member].has_lost_data && self.setup.engine == EngineKind::HotStuff
            }
            Fault::Removed => !self.members().contains(&member),
            _ => false,
        }
    }

    pub(super) fn follow(&mut self, member: usize, contacts: Contacts) {
        let before = std::mem::replace(&mut self.hosts[member].contacts, contacts.clone());
        for peer in contacts.peers.iter().filter(|peer| !before.peers.contains(peer)) {
            self.give(member, Event::LinkUp(peer.id));
        }
        if let Some(status) = self.status(member).filter(|status| status.epoch > self.epoch()) {
            let hosts = status.members.iter().map(|member| member.contact.id.0 as usize);
            self.watch_version(&status);
            self.epoch = status.epoch;
            self.members = hosts.collect();
        }
        if let Some((light_client, process)) =
            self.light_client.as_mut().zip(self.hosts[member].process.as_ref())
        {
            let _ =
                light_client.follow(&process.replica().proofs_after(light_client.latest().epoch));
        }
    }
}
