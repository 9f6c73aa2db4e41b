//! Getting messages from one host to another, past any Byzantine member.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_replica::{ClientConnection, ClientMessage, Event, MemberId};

use super::process::{Channel, Outgoing};
use super::{Host, Occurrence, World};

/// How a message for the root group starts.
const ROOT_GROUP: u8 = 0;

impl World {
    pub(super) fn id(&self, host: usize) -> MemberId {
        MemberId(self.hosts[host].identity as u64)
    }

    /// Hands a member any bytes, as if a peer that is running had sent them after its sync mark.
    pub fn forge(&mut self, from: usize, to: usize, message: Vec<u8>) {
        let mark = self.sync_mark(from).unwrap_or_default().to_bytes();
        self.deliver((from, to), Channel::Peer, [vec![ROOT_GROUP], mark, message].concat().into());
    }

    pub(super) fn deliver(&mut self, (from, to): (usize, usize), channel: Channel, bytes: Bytes) {
        let (sender, is_up) = (self.id(from), self.is_up(to));
        let Host { contacts, adversary, .. } = &mut self.hosts[to];
        match channel {
            Channel::Peer if is_up && contacts.refused.contains(&sender) => {
                self.give(from, Event::Dismissed(self.id(to)));
            }
            Channel::Peer => {
                let heard = adversary
                    .as_mut()
                    .map_or(Some(bytes.clone()), |adversary| adversary.hear(sender, &bytes));
                heard.into_iter().for_each(|bytes| self.give(to, Event::Message(sender, bytes)));
            }
            Channel::FromProxy
                if adversary.as_mut().is_some_and(|adversary| !adversary.hears_client(&bytes)) => {}
            Channel::FromProxy => self.give(
                to,
                Event::Client(ClientMessage {
                    connection: ClientConnection(from as u64),
                    client: self.client,
                    bytes,
                }),
            ),
            Channel::ToProxy => self.give_proxy(to, Event::Message(sender, bytes)),
        }
    }

    pub(super) fn dispatch(
        &mut self,
        from: usize,
        Outgoing { to, channel, bytes, priority }: Outgoing,
    ) {
        let told = match (&mut self.hosts[from].adversary, channel) {
            (Some(adversary), Channel::Peer) => adversary.tell(MemberId(to as u64), bytes),
            (Some(adversary), Channel::ToProxy) => adversary.tell_client(bytes),
            _ => vec![bytes],
        };
        for host in 0..self.hosts() {
            let name = if channel == Channel::ToProxy { host } else { self.hosts[host].identity };
            for bytes in told.iter().filter(|_| name == to) {
                let size = (bytes.len(), priority);
                let (departure, wire) =
                    (self.departure(from, size), &mut self.hosts[from].wires[host]);
                for arrival in wire.carry(departure, (self.setup.latency, priority), &mut self.rng)
                {
                    let message =
                        Occurrence::Message { from, to: host, channel, bytes: bytes.clone() };
                    self.schedule_arrival(arrival, host, size, message);
                }
            }
        }
    }

    pub(super) fn give_proxy(&mut self, host: usize, event: Event) {
        if let Some(proxy) = self.hosts[host].process.as_mut().and_then(|it| it.proxy.as_mut()) {
            proxy.inbox.push(event);
            self.wake(host, Duration::ZERO);
        }
    }
}
