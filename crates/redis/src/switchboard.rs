//! How a member's keyspace reaches the member's own connections. None of it is replicated.
//!
//! A command may have read a damaged block, which the node finds out only after it. So the mail
//! that commands produce is held here until the node releases it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

use crate::guests::{DoorId, Guest};
use crate::keyspace::DbIndex;
use crate::program::{DEPARTED_MAX, Notice};
use crate::resp::{Protocol, Reply};
use crate::rules::{Logins, UserId};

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
    /// The latest user of this connection that has been removed or replaced.
    pub(crate) revoked_user: Option<UserId>,
}

impl Mail {
    fn interrupt(&mut self, visit: Visit) {
        match visit {
            Visit::Waiting => self.is_woken = true,
            Visit::Listening => self.is_cut_off = true,
        }
    }

    fn append(&mut self, mut held: Self) {
        if self.messages.is_empty() && !self.is_cut_off {
            self.messages = held.messages;
        } else if !self.is_cut_off {
            self.messages.append(&mut held.messages);
        }
        self.is_woken |= held.is_woken;
        self.is_cut_off |= held.is_cut_off;
    }
}

/// What the member's other connections can see of one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profile {
    pub(crate) id: u64,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) name: String,
    pub(crate) db: DbIndex,
    pub(crate) user: Option<String>,
    pub(crate) user_id: UserId,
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

    pub(crate) fn kill(&self) {
        self.deliver(|mail| mail.is_cut_off = true);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visit {
    Waiting,
    Listening,
}

/// One of this member's guests.
#[derive(Debug)]
struct Visitor {
    mailbox: Arc<Mailbox>,
    visit: Visit,
    /// Those whose rights the visit rests on. A subscriber may log in anew and keep its channels.
    users: BTreeSet<UserId>,
    /// What commands have produced for it since the last release.
    held: Option<Mail>,
}

impl Visitor {
    fn interrupt_now(&self) {
        self.mailbox.deliver(|mail| mail.interrupt(self.visit));
    }
}

#[derive(Debug, Default)]
struct Register {
    /// By their ids.
    connections: BTreeMap<u64, Arc<Mailbox>>,
    /// By their numbers.
    guests: BTreeMap<u64, Visitor>,
    last_number: u64,
    /// The guests for which mail is held.
    addressees: Vec<u64>,
    /// Guests that went without telling the keyspace.
    departed: Vec<u64>,
    logins: Logins,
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
        let visitor =
            Visitor { mailbox: mailbox.clone(), visit, users: BTreeSet::new(), held: None };
        register.guests.insert(guest.number, visitor);
        Booking { guest, switchboard: self.clone(), is_settled: false }
    }

    /// Records who a connection has logged in as. Returns false if that user has gone meanwhile.
    pub(crate) fn log_in(&self, mailbox: &Mailbox, id: UserId, name: &str) -> bool {
        let register = lock(&self.register);
        if register.logins.is_revoked(id) {
            return false;
        }
        let mut profile = mailbox.profile();
        profile.user_id = id;
        profile.user = Some(name.into());
        true
    }

    /// Logs out the connections whose users have gone, wakes their waiters and cuts off their
    /// subscribers. It does so at once, so that they get nothing of any later command.
    pub(crate) fn follow_logins(&self, logins: Logins) {
        let mut register = lock(&self.register);
        for mailbox in register.connections.values() {
            let id = mailbox.profile().user_id;
            if logins.is_revoked(id) {
                mailbox.deliver(|mail| mail.revoked_user = Some(id));
            }
        }
        let is_revoked = |it: &&Visitor| it.users.iter().any(|&id| logins.is_revoked(id));
        register.guests.values().filter(is_revoked).for_each(Visitor::interrupt_now);
        register.logins = logins;
    }

    /// Changes the mail that is held for `guest`, if it is this door's.
    fn hold(&self, guest: Guest, change: impl FnOnce(&mut Mail, &Mailbox, Visit)) {
        if guest.door != self.door {
            return;
        }
        let Register { guests, addressees, .. } = &mut *lock(&self.register);
        let Some(Visitor { mailbox, visit, held, .. }) = guests.get_mut(&guest.number) else {
            return;
        };
        if held.is_none() {
            addressees.push(guest.number);
        }
        change(held.get_or_insert_default(), mailbox, *visit);
    }

    /// Sends a subscriber what `write` writes, at the next release.
    pub(crate) fn post(&self, guest: Guest, write: impl FnOnce(&mut Reply)) {
        self.hold(guest, |held, mailbox, _| {
            let mut message = Reply::new(mailbox.profile().protocol, true);
            write(&mut message);
            let unread_bytes = mailbox.mail().messages.len() + held.messages.len();
            held.is_cut_off |= unread_bytes + message.len() > MAIL_BYTES_MAX;
            if !held.is_cut_off {
                held.messages.extend_from_slice(&message.into_bytes());
            }
        });
    }

    /// Wakes a waiter, or cuts a subscriber off, at the next release.
    pub(crate) fn interrupt(&self, guest: Guest) {
        self.hold(guest, |held, _, visit| held.interrupt(visit));
    }

    /// Delivers the mail that is held.
    pub(crate) fn release_mail(&self) {
        let Register { guests, addressees, .. } = &mut *lock(&self.register);
        for number in addressees.drain(..) {
            if let Some(visitor) = guests.get_mut(&number)
                && let Some(held) = visitor.held.take()
            {
                visitor.mailbox.deliver(|mail| mail.append(held));
            }
        }
    }

    /// For when mail may have been missed.
    pub(crate) fn interrupt_all(&self) {
        lock(&self.register).guests.values().for_each(Visitor::interrupt_now);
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
        lock(&self.register).guests.values().any(|it| it.visit == Visit::Listening)
    }

    /// Tells the subscribers of `+switch-master` that this member is the one to use.
    pub fn announce_switch(&self) {
        let register = lock(&self.register);
        let subscribers = register.guests.values().filter(|it| it.visit == Visit::Listening);
        subscribers.for_each(|it| it.mailbox.deliver(|mail| mail.has_switch = true));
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
    /// Makes the visit end when `user` is revoked. It must come before that user's attempt is sent.
    pub(crate) fn rest_on(&self, user: UserId) {
        if let Some(visitor) = lock(&self.switchboard.register).guests.get_mut(&self.guest.number) {
            visitor.users.insert(user);
        }
    }

    /// Ends it where the keyspace has already forgotten the guest.
    pub(crate) fn settle(mut self) {
        self.is_settled = true;
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        let mut register = lock(&self.switchboard.register);
        if let Some(Visitor { mailbox, visit, .. }) = register.guests.remove(&self.guest.number) {
            mailbox.profile().visits[visit as usize] = false;
        }
        if !self.is_settled && self.switchboard.has_keyspace() {
            register.departed.push(self.guest.number);
            self.switchboard.departure.notify_one();
        }
    }
}
