//! Getting messages from one host to another, past any liar.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_replica::{ClientInput, Input, LineId, PeerId, Priority};

use super::process::Channel;
use super::{Event, Host, World};

impl World {
    pub(super) fn id(&self, host: usize) -> PeerId {
        PeerId(self.hosts[host].identity as u64)
    }

    /// Hands a member any bytes, as if a peer that is running had sent them after its sync mark.
    pub fn forge(&mut self, from: usize, to: usize, message: Vec<u8>) {
        let mark = self.sync_mark(from).unwrap_or_default().to_bytes();
        self.deliver((from, to), Channel::Peer, [mark, message].concat().into());
    }

    pub(super) fn deliver(&mut self, (from, to): (usize, usize), channel: Channel, bytes: Bytes) {
        let (sender, is_up) = (self.id(from), self.is_up(to));
        let Host { contacts, liar, .. } = &mut self.hosts[to];
        match channel {
            Channel::Peer if is_up && contacts.refused.contains(&sender) => {
                self.give(from, Input::Dismissed(self.id(to)));
            }
            Channel::Peer => {
                let heard =
                    liar.as_mut().map_or(Some(bytes.clone()), |liar| liar.hear(sender, &bytes));
                heard.into_iter().for_each(|bytes| self.give(to, Input::Message(sender, bytes)));
            }
            Channel::FromProxy if liar.as_mut().is_some_and(|liar| !liar.hears_client(&bytes)) => {}
            Channel::FromProxy => {
                self.give(to, Input::Client(LineId(from as u64), self.client, bytes))
            }
            Channel::ToProxy => self.give_proxy(to, ClientInput::Message(sender, bytes)),
        }
    }

    pub(super) fn dispatch(
        &mut self,
        from: usize,
        (to, channel): (usize, Channel),
        bytes: Bytes,
        priority: Priority,
    ) {
        let told = match (&mut self.hosts[from].liar, channel) {
            (Some(liar), Channel::Peer) => liar.tell(PeerId(to as u64), bytes),
            (Some(liar), Channel::ToProxy) => liar.tell_client(bytes),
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
                    let message = Event::Message { from, to: host, channel, bytes: bytes.clone() };
                    self.schedule_arrival(arrival, host, size, message);
                }
            }
        }
    }

    pub(super) fn give_proxy(&mut self, host: usize, input: ClientInput) {
        if let Some((_, inbox)) = self.hosts[host].process.as_mut().and_then(|it| it.proxy.as_mut())
        {
            inbox.push(input);
            self.wake(host, Duration::ZERO);
        }
    }
}
