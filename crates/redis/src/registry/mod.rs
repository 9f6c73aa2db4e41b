//! One member's own connections, and how the keyspace's events reach them. None of it is replicated.

mod mailbox;
mod oversight;
mod profile;
mod tracking;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::Duration;

pub(crate) use self::mailbox::{Mailbox, Unblocking};
pub(crate) use self::oversight::Pause;
pub use self::profile::Address;
pub(crate) use self::profile::{Choices, Profile, TrackingProfile, Usage};
use self::tracking::Tracking;
pub(crate) use self::tracking::{Tracker, TrackingFigures, prefix_of};
use crate::events::{Event, EventKind, Push};
use crate::gauges::LookupTotals;
use crate::keyspace::ConnectionId;
use crate::program::{DEPARTED_MAX, LeaseRenewal};
use crate::random::Random;
use crate::registration::{Registration, ServerId};
use crate::resp::Protocol;
use crate::settings::{Number, Settings};
use crate::slow_commands::{Abort, Role, SlowCommands};
use crate::statistics::Statistics;
use crate::steps::Step;
use crate::users::{Logins, UserId};

/// The table of tracked keys takes at most one part in this many of the member's memory.
const MEMORY_PARTS_FOR_TRACKING: usize = 32;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder of a lock panics")
}

/// What a client is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Waiting,
    Listening,
    /// Only this member knows of it. It ends when invalidations may have been missed.
    Tracking,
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
}

/// Encodes `push` once for each protocol that the subscribers speak.
fn send_to_all<'a>(subscribers: impl Iterator<Item = &'a Registrant>, push: &Push) {
    let (mut in_resp2, mut in_resp3) = (None, None);
    for subscriber in subscribers {
        let protocol = subscriber.mailbox.profile().choices.protocol;
        let encoded = match protocol {
            Protocol::Resp2 => &mut in_resp2,
            Protocol::Resp3 => &mut in_resp3,
        };
        subscriber
            .mailbox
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
    tracking: Tracking,
    tracked_keys_max: Option<usize>,
    pauses: BTreeMap<UserId, Pause>,
    /// By their ids.
    monitors: BTreeMap<u64, Arc<Mailbox>>,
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
    pub(crate) lookups: Arc<LookupTotals>,
    statistics: Mutex<Statistics>,
    /// These spare the lock where there are none.
    pub(crate) has_trackers: Arc<AtomicBool>,
    has_pauses: AtomicBool,
    has_monitors: AtomicBool,
    idle_seconds_max: AtomicU64,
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
        self.statistics().counts.connections += 1;
    }

    pub(crate) fn disconnect(&self, id: u64) {
        lock(&self.entries).connections.remove(&id);
    }

    pub(crate) fn connection(&self, id: u64) -> Option<Arc<Mailbox>> {
        lock(&self.entries).connections.get(&id).cloned()
    }

    fn wake_all(&self) {
        self.connections().iter().for_each(|mailbox| mailbox.deliver(|_| {}));
    }

    pub(crate) fn server_id(&self) -> ServerId {
        self.server_id
    }

    pub(crate) fn statistics(&self) -> MutexGuard<'_, Statistics> {
        lock(&self.statistics)
    }

    /// How long a connection may stay idle.
    pub(crate) fn idle_time_max(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.idle_seconds_max.load(Relaxed))).filter(|it| !it.is_zero())
    }

    /// Lets these settings hold for this server's connections.
    pub(crate) fn follow_settings(&self, settings: Settings) {
        self.statistics().follow_settings(settings);
        lock(&self.entries).tracked_keys_max = Some(settings[Number::TrackedKeysMax] as usize);
        let idle_seconds = settings[Number::IdleSeconds] as u64;
        if self.idle_seconds_max.swap(idle_seconds, Relaxed) != idle_seconds {
            self.wake_all();
        }
    }

    /// Whether `user` may hear of every key that starts with `prefix`.
    pub(crate) fn covers(&self, user: UserId, prefix: &[u8]) -> bool {
        lock(&self.entries).logins.covers(user, prefix)
    }

    pub(crate) fn set_tracker(&self, id: u64, tracker: Option<Tracker>) {
        let mut entries = lock(&self.entries);
        let unused = entries.tracking.set(id, tracker);
        self.has_trackers.store(entries.tracking.is_on(), Release);
        drop((entries, unused));
    }

    /// Has the connection told when any of `keys` next changes. It must come before the read is sent.
    pub(crate) fn track(&self, mailbox: &Mailbox, id: u64, user: UserId, keys: &[&[u8]]) {
        // The member's votes wait while the lock is held.
        const KEYS_PER_LOCK: usize = 256;
        mailbox.mail().awaits_tracked_read = true;
        let bytes_max = mailbox.memory.total_bytes() / MEMORY_PARTS_FOR_TRACKING;
        for keys in keys.chunks(KEYS_PER_LOCK) {
            let Entries { tracking, connections, logins, tracked_keys_max, .. } =
                &mut *lock(&self.entries);
            keys.iter()
                .filter(|key| logins.covers(user, key))
                .for_each(|key| tracking.note_read(id, key, connections));
            let keys_max = match tracked_keys_max
                .unwrap_or(Settings::default()[Number::TrackedKeysMax] as usize)
            {
                0 => usize::MAX,
                most => most,
            };
            tracking.trim(keys_max, bytes_max, connections);
        }
    }

    pub(crate) fn tracking_figures(&self) -> TrackingFigures {
        lock(&self.entries).tracking.figures()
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
        RegistrationGuard {
            registration,
            registry: self.clone(),
            is_settled: activity == Activity::Tracking,
        }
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
        if let EventKind::Settings(settings) = &event.0 {
            return self.follow_settings(**settings);
        }
        let Entries { registrations, tracking, connections, .. } = &mut *lock(&self.entries);
        match &event.0 {
            EventKind::Invalidate { key, writer } => tracking.invalidate(key, *writer, connections),
            EventKind::InvalidateAll => tracking.invalidate_all(connections),
            EventKind::Settings(_) => {}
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
