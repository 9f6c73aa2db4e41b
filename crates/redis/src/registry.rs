//! One member's own connections, and how the keyspace's events reach them. None of it is replicated.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_machine::memory::{Charge, MemoryBudget};

use crate::events::{Event, EventKind, Push, UNREAD_BYTES_MAX};
use crate::keyspace::{ConnectionId, DbIndex};
use crate::output::Output;
use crate::program::{DEPARTED_MAX, LeaseRenewal};
use crate::random::Random;
use crate::registration::{Registration, ServerId};
use crate::resp::Protocol;
use crate::slow_commands::{Abort, Role, SlowCommands};
use crate::steps::Step;
use crate::users::{Logins, UserId};

/// What has come for a connection, other than replies.
#[derive(Debug, Default)]
pub(crate) struct Mail {
    messages: Output,
    /// Shows at once who holds the messages, which may be long before the session takes them.
    pub(crate) share: Option<Charge>,
    /// Its blocked command must be tried again.
    pub(crate) is_woken: bool,
    pub(crate) is_cut_off: bool,
    /// Another member has gone, which Sentinel clients should hear.
    pub(crate) has_switch: bool,
    /// The latest user of this connection that has been removed or replaced.
    pub(crate) revoked_user: Option<UserId>,
}

impl Mail {
    pub(crate) fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }

    pub(crate) fn take_messages(&mut self) -> Output {
        self.share.iter_mut().for_each(|share| share.set(0));
        std::mem::take(&mut self.messages)
    }

    fn interrupt(&mut self, activity: Activity) {
        match activity {
            Activity::Waiting => self.is_woken = true,
            Activity::Listening => self.is_cut_off = true,
        }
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
    /// Whether it is on each kind of [`Activity`].
    pub(crate) activities: [bool; 2],
    pub(crate) library_name: String,
    pub(crate) library_version: String,
}

/// What the rest of the member shares with one session.
#[derive(Debug)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    profile: Mutex<Profile>,
    /// Woken whenever mail comes.
    pub(crate) waker: OnceLock<Waker>,
    /// What the messages in it count against.
    memory: MemoryBudget,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder of a lock panics")
}

impl Mailbox {
    pub(crate) fn new(id: u64, memory: MemoryBudget) -> Self {
        let profile = Profile { id, ..Profile::default() }.into();
        Self { mail: Mutex::default(), profile, waker: OnceLock::new(), memory }
    }

    pub(crate) fn mail(&self) -> MutexGuard<'_, Mail> {
        lock(&self.mail)
    }

    pub(crate) fn profile(&self) -> MutexGuard<'_, Profile> {
        lock(&self.profile)
    }

    pub(crate) fn deliver(&self, change: impl FnOnce(&mut Mail)) {
        change(&mut self.mail());
        self.waker.get().inspect(|waker| waker.wake_by_ref());
    }

    pub(crate) fn kill(&self) {
        self.deliver(|mail| mail.is_cut_off = true);
    }
}

/// What a client is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Waiting,
    Listening,
}

/// The session behind one registration.
#[derive(Debug)]
struct Registrant {
    mailbox: Arc<Mailbox>,
    activity: Activity,
    /// Those whose rights the registration rests on. A subscriber may log in anew and keep its channels.
    users: BTreeSet<UserId>,
}

impl Registrant {
    fn interrupt(&self) {
        self.mailbox.deliver(|mail| mail.interrupt(self.activity));
    }

    fn send(&self, pieces: &[Bytes]) {
        let bytes: usize = pieces.iter().map(Bytes::len).sum();
        self.mailbox.deliver(|mail| {
            mail.is_cut_off |= mail.messages.len() + bytes > UNREAD_BYTES_MAX;
            if !mail.is_cut_off {
                pieces.iter().for_each(|piece| mail.messages.share(piece));
                let shared_bytes = mail.messages.held().shared;
                mail.share.iter_mut().for_each(|share| share.set(shared_bytes));
            }
        });
    }
}

/// Encodes `push` once for each protocol that the subscribers speak.
fn send_to_all<'a>(subscribers: impl Iterator<Item = &'a Registrant>, push: &Push) {
    let (mut in_resp2, mut in_resp3) = (None, None);
    for subscriber in subscribers {
        let protocol = subscriber.mailbox.profile().protocol;
        let encoded = match protocol {
            Protocol::Resp2 => &mut in_resp2,
            Protocol::Resp3 => &mut in_resp3,
        };
        subscriber
            .send(encoded.get_or_insert_with(|| push.encode(protocol, &subscriber.mailbox.memory)));
    }
}

/// What the registry's lock guards.
#[derive(Debug, Default)]
struct Entries {
    /// By their ids.
    connections: BTreeMap<u64, Arc<Mailbox>>,
    /// By their numbers.
    registrations: BTreeMap<u64, Registrant>,
    last_number: u64,
    /// Registrations that went without telling the keyspace.
    departed: Vec<u64>,
    logins: Logins,
}

/// Joins one member's [`Keyspace`](crate::Keyspace) to its sessions, so that they can wait for
/// elements and hear messages. A proxy's has no keyspace, and neither has the default one: their
/// sessions poll, and cannot subscribe.
#[derive(Debug, Default)]
pub struct ConnectionRegistry {
    server_id: ServerId,
    has_keyspace: bool,
    entries: Mutex<Entries>,
    /// Woken when a registration ends without the keyspace knowing.
    on_departure: OnceLock<Waker>,
    slow_commands: Arc<SlowCommands>,
}

impl ConnectionRegistry {
    /// The registry of a member whose keyspace [serves](crate::Keyspace::serve) that id. It must differ
    /// between members, and between starts of one.
    pub fn new(server_id: NonZeroU64) -> Self {
        Self { has_keyspace: true, ..Self::for_proxy(server_id) }
    }

    /// The registry of a proxy, whose id must differ likewise.
    pub fn for_proxy(server_id: NonZeroU64) -> Self {
        Self { server_id: server_id.get(), ..Self::default() }
    }

    /// Has `waker` woken whenever a [`renewal`](Self::renewal) has become urgent. Only the first call counts.
    pub fn wake_on_departure(&self, waker: Waker) {
        self.on_departure.get_or_init(|| waker);
    }

    /// What this member's workers run for its clients.
    pub fn slow_commands(&self) -> &Arc<SlowCommands> {
        &self.slow_commands
    }

    /// The command that keeps this server's reservations, if one is due at that time since the member started.
    pub fn slow_renewal(&self, now: Duration) -> Option<Vec<u8>> {
        let renewal = self.slow_commands.renewal(now)?;
        Some(Step::Renew { server_id: self.server_id, renewal }.encode())
    }

    /// The name in the cluster of this member's connection number `id`. Servers' ids are random, so two
    /// seldom share one, and that would only make a session send some programs again.
    pub(crate) fn connection_id(&self, id: u64) -> ConnectionId {
        Random::default().with(self.server_id).with(id).next()
    }

    pub(crate) fn has_keyspace(&self) -> bool {
        self.has_keyspace
    }

    pub(crate) fn connect(&self, id: u64, mailbox: Arc<Mailbox>) {
        lock(&self.entries).connections.insert(id, mailbox);
    }

    pub(crate) fn disconnect(&self, id: u64) {
        lock(&self.entries).connections.remove(&id);
    }

    pub(crate) fn connections(&self) -> Vec<Arc<Mailbox>> {
        lock(&self.entries).connections.values().cloned().collect()
    }

    pub(crate) fn register(
        self: &Arc<Self>,
        mailbox: &Arc<Mailbox>,
        activity: Activity,
    ) -> RegistrationGuard {
        mailbox.profile().activities[activity as usize] = true;
        let mut entries = lock(&self.entries);
        entries.last_number += 1;
        // No event can reach a proxy, so the keyspace must not queue its registrations.
        let server_id = if self.has_keyspace { self.server_id } else { 0 };
        let registration = Registration { server_id, number: entries.last_number };
        let registrant = Registrant { mailbox: mailbox.clone(), activity, users: BTreeSet::new() };
        entries.registrations.insert(registration.number, registrant);
        RegistrationGuard { registration, registry: self.clone(), is_settled: false }
    }

    /// Records who a connection has logged in as. Returns false if that user has gone meanwhile.
    pub(crate) fn log_in(&self, mailbox: &Mailbox, id: UserId, name: &str) -> bool {
        let entries = lock(&self.entries);
        if entries.logins.is_revoked(id) {
            return false;
        }
        let mut profile = mailbox.profile();
        profile.user_id = id;
        profile.user = Some(name.into());
        true
    }

    /// Logs out the connections whose users have gone, wakes their waiters and cuts off their
    /// subscribers. It must come before the events of any later command.
    pub fn follow_logins(&self, logins: Logins) {
        let mut entries = lock(&self.entries);
        for mailbox in entries.connections.values() {
            let id = mailbox.profile().user_id;
            if logins.is_revoked(id) {
                mailbox.deliver(|mail| mail.revoked_user = Some(id));
            }
        }
        let is_revoked = |it: &&Registrant| it.users.iter().any(|&id| logins.is_revoked(id));
        entries.registrations.values().filter(is_revoked).for_each(Registrant::interrupt);
        entries.logins = logins;
    }

    /// Takes an event to the sessions that it is for.
    pub fn deliver(&self, event: &Event) {
        let registrations = &lock(&self.entries).registrations;
        match &event.0 {
            EventKind::Push { subscribers, push } => {
                send_to_all(
                    subscribers.iter().filter_map(|number| registrations.get(number)),
                    push,
                );
            }
            EventKind::Interrupt(number) => {
                registrations.get(number).into_iter().for_each(Registrant::interrupt)
            }
            EventKind::InterruptAll => {
                registrations.values().for_each(Registrant::interrupt);
                self.slow_commands.on_end();
            }
            &EventKind::ReservationEnded { id, abort } => {
                abort
                    .into_iter()
                    .for_each(|abort| self.slow_commands.stop(Role::Worker(id), abort));
                self.slow_commands.on_end();
            }
            EventKind::KillScripts => self.slow_commands.stop(Role::Script, Abort::Killed),
        }
    }

    /// The command that keeps this server's lease and reports who has left, if any is needed.
    pub fn renewal(&self) -> Option<Vec<u8>> {
        let mut entries = lock(&self.entries);
        let count = entries.departed.len().min(DEPARTED_MAX);
        let departed = Vec::from_iter(entries.departed.drain(..count));
        let is_needed = self.has_keyspace() && count + entries.registrations.len() > 0;
        is_needed.then(|| LeaseRenewal { server_id: self.server_id, departed }.encode())
    }

    /// Takes a [`renewal`](Self::renewal) back that may not have run. Without a quorum no mail comes,
    /// so the registrations are told to look elsewhere.
    pub fn on_renewal_failed(&self, renewal: &[u8]) {
        let departed = LeaseRenewal::decode(renewal).into_iter().flat_map(|it| it.departed);
        let mut entries = lock(&self.entries);
        entries.departed.extend(departed);
        // By the time that so many have gone, the lease has lapsed.
        entries.departed.truncate(DEPARTED_MAX);
        entries.registrations.values().for_each(Registrant::interrupt);
    }

    /// Whether any client is subscribed, and so may care for
    /// [`announce_switch`](Self::announce_switch).
    pub fn has_subscribers(&self) -> bool {
        lock(&self.entries).registrations.values().any(|it| it.activity == Activity::Listening)
    }

    /// Tells the subscribers of `+switch-master` that this member is the one to use.
    pub fn announce_switch(&self) {
        let entries = lock(&self.entries);
        let subscribers =
            entries.registrations.values().filter(|it| it.activity == Activity::Listening);
        subscribers.for_each(|it| it.mailbox.deliver(|mail| mail.has_switch = true));
    }
}

/// Keeps a registration in the registry for as long as it lives.
#[derive(Debug)]
pub(crate) struct RegistrationGuard {
    pub(crate) registration: Registration,
    registry: Arc<ConnectionRegistry>,
    is_settled: bool,
}

impl RegistrationGuard {
    /// Makes the registration end when `user` is revoked. It must come before that user's attempt is sent.
    pub(crate) fn rest_on(&self, user: UserId) {
        if let Some(registrant) =
            lock(&self.registry.entries).registrations.get_mut(&self.registration.number)
        {
            registrant.users.insert(user);
        }
    }

    /// Ends it where the keyspace has already forgotten the registration.
    pub(crate) fn settle(mut self) {
        self.is_settled = true;
    }
}

impl Drop for RegistrationGuard {
    fn drop(&mut self) {
        let mut entries = lock(&self.registry.entries);
        if let Some(Registrant { mailbox, activity, .. }) =
            entries.registrations.remove(&self.registration.number)
        {
            mailbox.profile().activities[activity as usize] = false;
        }
        if !self.is_settled && self.registry.has_keyspace() {
            entries.departed.push(self.registration.number);
            self.registry.on_departure.get().inspect(|waker| waker.wake_by_ref());
        }
    }
}
