//! How a member's keyspace reaches the member's own connections. None of it is replicated.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

use crate::guests::{DoorId, Guest};
use crate::keyspace::DbIndex;
use crate::program::{DEPARTED_MAX, Notice};
use crate::resp::{Protocol, Reply};

/// A subscriber that leaves this much unread is cut off, as by Redis's default.
pub(crate) const MAIL_BYTES_MAX: usize = 32 << 20;

/// What has come for a connection, other than replies.
#[derive(Debug, Default)]
pub(crate) struct Mail {
    pub(crate) messages: Vec<u8>,
    /// Its blocked command must be tried again.
    pub(crate) is_woken: bool,
    pub(crate) is_cut_off: bool,
    /// Another member has gone, which Sentinel clients should hear.
    pub(crate) has_switch: bool,
}

/// What the member's other connections can see of one.
#[derive(Debug, Default)]
pub(crate) struct Profile {
    pub(crate) id: u64,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) name: String,
    pub(crate) db: DbIndex,
    pub(crate) user: Option<String>,
    pub(crate) protocol: Protocol,
    /// Whether it is on each kind of [`Visit`].
    pub(crate) visits: [bool; 2],
    pub(crate) library_name: String,
    pub(crate) library_version: String,
}

#[derive(Debug, Default)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    profile: Mutex<Profile>,
    pub(crate) bell: Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder of a lock panics")
}

impl Mailbox {
    pub(crate) fn mail(&self) -> MutexGuard<'_, Mail> {
        lock(&self.mail)
    }

    pub(crate) fn profile(&self) -> MutexGuard<'_, Profile> {
        lock(&self.profile)
    }

    pub(crate) fn deliver(&self, change: impl FnOnce(&mut Mail)) {
        change(&mut self.mail());
        self.bell.notify_one();
    }

    fn interrupt(&self, visit: Visit) {
        self.deliver(|mail| match visit {
            Visit::Waiting => mail.is_woken = true,
            Visit::Listening => mail.is_cut_off = true,
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visit {
    Waiting,
    Listening,
}

#[derive(Debug, Default)]
struct Register {
    /// By their ids.
    connections: BTreeMap<u64, Arc<Mailbox>>,
    /// By their numbers.
    guests: BTreeMap<u64, (Arc<Mailbox>, Visit)>,
    last_number: u64,
    /// Guests that went without telling the keyspace.
    departed: Vec<u64>,
}

/// Joins one member's [`Keyspace`](crate::Keyspace) to its sessions, so that they can wait for
/// elements and hear messages. The default one has no keyspace, as in a proxy: its sessions poll,
/// and cannot subscribe.
#[derive(Debug, Default)]
pub struct Switchboard {
    door: DoorId,
    register: Mutex<Register>,
    pub(crate) departure: Notify,
}

impl Switchboard {
    pub(crate) fn new(door: DoorId) -> Self {
        Self { door, ..Self::default() }
    }

    pub(crate) fn has_keyspace(&self) -> bool {
        self.door != 0
    }

    pub(crate) fn connect(&self, id: u64, mailbox: Arc<Mailbox>) {
        lock(&self.register).connections.insert(id, mailbox);
    }

    pub(crate) fn disconnect(&self, id: u64) {
        lock(&self.register).connections.remove(&id);
    }

    pub(crate) fn connections(&self) -> Vec<Arc<Mailbox>> {
        lock(&self.register).connections.values().cloned().collect()
    }

    pub(crate) fn check_in(self: &Arc<Self>, mailbox: &Arc<Mailbox>, visit: Visit) -> Booking {
        mailbox.profile().visits[visit as usize] = true;
        let mut register = lock(&self.register);
        register.last_number += 1;
        let guest = Guest { door: self.door, number: register.last_number };
        register.guests.insert(guest.number, (mailbox.clone(), visit));
        Booking { guest, switchboard: self.clone(), is_settled: false }
    }

    fn find(&self, guest: Guest) -> Option<(Arc<Mailbox>, Visit)> {
        (guest.door == self.door)
            .then(|| lock(&self.register).guests.get(&guest.number).cloned())?
    }

    /// Sends a subscriber what `write` writes, if it is this door's.
    pub(crate) fn post(&self, guest: Guest, write: impl FnOnce(&mut Reply)) {
        let Some((mailbox, _)) = self.find(guest) else { return };
        let mut message = Reply::new(mailbox.profile().protocol, true);
        write(&mut message);
        mailbox.deliver(|mail| {
            mail.is_cut_off |= mail.messages.len() + message.len() > MAIL_BYTES_MAX;
            if !mail.is_cut_off {
                mail.messages.extend_from_slice(&message.into_bytes());
            }
        });
    }

    /// Wakes a waiter, or cuts a subscriber off, if it is this door's.
    pub(crate) fn interrupt(&self, guest: Guest) {
        self.find(guest).inspect(|(mailbox, visit)| mailbox.interrupt(*visit));
    }

    /// For when mail may have been missed.
    pub(crate) fn interrupt_all(&self) {
        lock(&self.register).guests.values().for_each(|(mailbox, visit)| mailbox.interrupt(*visit));
    }

    /// The command that keeps this door's lease and reports who has left, if any is needed.
    pub(crate) fn notice(&self) -> Option<Vec<u8>> {
        let mut register = lock(&self.register);
        let count = register.departed.len().min(DEPARTED_MAX);
        let departed = Vec::from_iter(register.departed.drain(..count));
        let is_needed = self.has_keyspace() && count + register.guests.len() > 0;
        is_needed.then(|| Notice { door: self.door, departed }.encode())
    }

    /// Takes a [`notice`](Self::notice) back that may not have run. Without a quorum no mail comes,
    /// so the guests are told to look elsewhere.
    pub(crate) fn on_notice_failed(&self, notice: &[u8]) {
        let departed = Notice::decode(notice).into_iter().flat_map(|it| it.departed);
        let mut register = lock(&self.register);
        register.departed.extend(departed);
        // By the time that so many have gone, the lease has lapsed.
        register.departed.truncate(DEPARTED_MAX);
        drop(register);
        self.interrupt_all();
    }

    /// Whether any client is subscribed, and so may care for
    /// [`announce_switch`](Self::announce_switch).
    pub fn has_subscribers(&self) -> bool {
        lock(&self.register).guests.values().any(|(_, visit)| *visit == Visit::Listening)
    }

    /// Tells the subscribers of `+switch-master` that this member is the one to use.
    pub fn announce_switch(&self) {
        let register = lock(&self.register);
        let subscribers = register.guests.values().filter(|(_, visit)| *visit == Visit::Listening);
        subscribers.for_each(|(mailbox, _)| mailbox.deliver(|mail| mail.has_switch = true));
    }
}

/// A guest's place on the switchboard, for as long as it lives.
#[derive(Debug)]
pub(crate) struct Booking {
    pub(crate) guest: Guest,
    switchboard: Arc<Switchboard>,
    is_settled: bool,
}

impl Booking {
    /// Ends it where the keyspace has already forgotten the guest.
    pub(crate) fn settle(mut self) {
        self.is_settled = true;
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        let mut register = lock(&self.switchboard.register);
        if let Some((mailbox, visit)) = register.guests.remove(&self.guest.number) {
            mailbox.profile().visits[visit as usize] = false;
        }
        if !self.is_settled && self.switchboard.has_keyspace() {
            register.departed.push(self.guest.number);
            self.switchboard.departure.notify_one();
        }
    }
}
