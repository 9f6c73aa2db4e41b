//! One member's own connections, and how the keyspace's events reach them. None of it is replicated.

mod mailbox;
mod oversight;
mod profile;
mod sentinel;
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
pub(crate) use self::sentinel::Peer;
use self::sentinel::SentinelState;
use self::tracking::Tracking;
pub(crate) use self::tracking::{Tracker, TrackingFigures, prefix_of};
use crate::events::{Event, EventKind, Push};
use crate::gauges::LookupTotals;
use crate::keyspace::{ConnectionId, DATABASES, DbIndex};
use crate::program::{DEPARTED_MAX, LeaseRenewal, Progress};
use crate::random::Random;
use crate::reads::{self, ReadCounter};
use crate::registration::{Registration, ServerId};
use crate::resp::Protocol;
use crate::settings::{Number, Settings};
use crate::slow_commands::{Abort, Obstacle, Role, SlowCommands};
use crate::statistics::Statistics;
use crate::steps::Step;
use crate::users::{DEFAULT_USER, User, UserId, Users};
use crate::watched_keys::WatchedKeys;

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

/// What a change of the users means for the connections of one.
#[derive(Clone, Copy, Debug, Default)]
struct UserChange {
    is_any: bool,
    loses_channels: bool,
    loses_keys: bool,
    ends_monitoring: bool,
}

impl UserChange {
    fn of(id: UserId, earlier: &Users, latest: &Users) -> Self {
        match (earlier.get(id), latest.get(id)) {
            (Some(old), Some(new)) if Arc::ptr_eq(old, new) => Self::default(),
            (None, None) if !latest.is_revoked(id) => Self::default(),
            (_, None) => {
                Self { is_any: true, loses_channels: true, loses_keys: true, ends_monitoring: true }
            }
            (old, Some(new)) => Self {
                is_any: true,
                loses_channels: old.is_some_and(|old| {
                    old.losses.of_channels != new.losses.of_channels || !new.keeps_channels_of(old)
                }),
                loses_keys: old.is_some_and(|old| {
                    old.losses.of_keys != new.losses.of_keys || !new.keeps_keys_of(old)
                }),
                ends_monitoring: !new.may_monitor(),
            },
        }
    }

    fn interrupts(self, activity: Activity) -> bool {
        match activity {
            Activity::Waiting => self.is_any,
            Activity::Listening => self.loses_channels,
            Activity::Tracking => self.loses_keys,
        }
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
    users: Arc<Users>,
    sentinel: SentinelState,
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
    /// Which keys its clients have read.
    pub reads: ReadCounter,
    pub(crate) watched: Arc<WatchedKeys>,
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

    /// A proxy does not know the users, so it lacks none.
    pub(crate) fn lacks_user(&self, name: &[u8]) -> bool {
        self.has_keyspace()
            && name != DEFAULT_USER.as_bytes()
            && lock(&self.entries).users.named(name).is_none()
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
        self.reads.set_wanted(settings.measure().is_some());
        lock(&self.entries).tracked_keys_max = Some(settings[Number::TrackedKeysMax] as usize);
        let idle_seconds = settings[Number::IdleSeconds] as u64;
        if self.idle_seconds_max.swap(idle_seconds, Relaxed) != idle_seconds {
            self.wake_all();
        }
    }

    /// A query that needs no user, and is answered with the settings.
    pub fn settings_query() -> Vec<u8> {
        reads::encode_report(&[])
    }

    /// Whether any client is connected.
    pub fn has_connections(&self) -> bool {
        !lock(&self.entries).connections.is_empty()
    }

    /// Takes a reply that has the settings. A member needs none, since it hears of each change in order.
    pub fn on_settings(&self, reply: &[u8]) {
        if let (Some(Progress::Settings(settings)), false) =
            (Progress::decode(reply), self.has_keyspace)
        {
            self.follow_settings(settings);
        }
    }

    pub(crate) fn set_tracker(&self, id: u64, tracker: Option<Tracker>) {
        let mut entries = lock(&self.entries);
        let unused = entries.tracking.set(id, tracker);
        self.has_trackers.store(entries.tracking.is_on(), Release);
        drop((entries, unused));
    }

    /// Has the connection told when any of `keys` next changes. It must come before the read is sent.
    pub(crate) fn track(&self, mailbox: &Mailbox, id: u64, keys: &[&[u8]]) {
        // The member's votes wait while the lock is held.
        const KEYS_PER_LOCK: usize = 256;
        mailbox.mail().awaits_tracked_read = true;
        let bytes_max = mailbox.memory.total_bytes() / MEMORY_PARTS_FOR_TRACKING;
        for keys in keys.chunks(KEYS_PER_LOCK) {
            let Entries { tracking, connections, tracked_keys_max, .. } = &mut *lock(&self.entries);
            keys.iter().for_each(|key| tracking.note_read(id, key, connections));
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

    /// Whose rights a client has that has logged in with `id`: nobody's, if it must log in again. The outer `None`
    /// means that this server does not know.
    pub(crate) fn user(&self, id: UserId) -> Option<Option<Arc<User>>> {
        let users = &lock(&self.entries).users;
        let user = users.get(id).cloned();
        (self.has_keyspace && (user.is_some() || users.is_revoked(id))).then_some(user)
    }

    /// Records who a connection has logged in as. Returns false if that user has gone meanwhile.
    pub(crate) fn log_in(&self, mailbox: &Mailbox, user: &User) -> bool {
        let entries = lock(&self.entries);
        if entries.users.is_revoked(user.id) {
            return false;
        }
        let mut profile = mailbox.profile();
        profile.user_id = user.id;
        profile.user = Some(user.name.clone());
        true
    }

    /// Tells the connections whose users have changed or gone. It wakes their waiters, and cuts off those that could
    /// hear what they no longer may. It must come before the events of any later command.
    pub fn follow_users(&self, users: Arc<Users>) {
        let mut entries = lock(&self.entries);
        let earlier = std::mem::replace(&mut entries.users, users.clone());
        let mut changes = BTreeMap::new();
        let mut change_of =
            |id| *changes.entry(id).or_insert_with(|| UserChange::of(id, &earlier, &users));
        for mailbox in entries.connections.values() {
            let (change, is_monitor) = {
                let profile = mailbox.profile();
                (change_of(profile.user_id), profile.is_monitor)
            };
            if change.is_any {
                mailbox.deliver(|mail| {
                    mail.has_user_changed = true;
                    mail.is_cut_off |= is_monitor && change.ends_monitoring;
                });
            }
        }
        for registrant in entries.registrations.values() {
            if registrant.users.iter().any(|&id| change_of(id).interrupts(registrant.activity)) {
                registrant.interrupt();
            }
        }
    }

    /// Takes an event to the sessions that it is for.
    pub fn deliver(&self, event: &Event) {
        if let EventKind::Settings(settings) = &event.0 {
            return self.follow_settings(**settings);
        }
        let Entries { registrations, tracking, connections, sentinel, .. } =
            &mut *lock(&self.entries);
        match &event.0 {
            EventKind::Invalidate { key, writer } => tracking.invalidate(key, *writer, connections),
            EventKind::InvalidateAll => tracking.invalidate_all(connections),
            EventKind::Created { db, key, version } => self.watched.on_created(*db, key, *version),
            EventKind::UnknownCreations(db) => self.watched.on_gap(*db),
            EventKind::Subscribing(number) => {
                registrations.get(number).inspect(|it| it.mailbox.mail().on_transaction());
            }
            EventKind::Subscriptions { number, counts } => {
                if let Some(registrant) = registrations.get(number) {
                    registrant.mailbox.profile().subscriptions = *counts;
                }
            }
            EventKind::OfferEnded => self.slow_commands.on_end(Obstacle::Offer),
            EventKind::Settings(_) => {}
            EventKind::Directory(directory) => sentinel.directory = directory.clone(),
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
                (0..DATABASES as DbIndex).for_each(|db| self.watched.on_gap(db));
                self.slow_commands.on_end(Obstacle::Offer);
                registrations.values().for_each(Registrant::interrupt);
                self.slow_commands.on_end(Obstacle::Reservation);
            }
            &EventKind::ReservationEnded { id, abort } => {
                abort
                    .into_iter()
                    .for_each(|abort| self.slow_commands.stop(Role::Worker(id), abort));
                self.slow_commands.on_end(Obstacle::Reservation);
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

    /// Whether any client is subscribed, and so may care for a [switch](Self::follow_health).
    pub fn has_subscribers(&self) -> bool {
        lock(&self.entries).registrations.values().any(|it| it.activity == Activity::Listening)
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
