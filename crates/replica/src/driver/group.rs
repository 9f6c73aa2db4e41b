//! One group of a host: its replica or its client, and the requests that it has yet to answer.

use std::collections::HashMap;
use std::time::Duration;

use foldhash::fast::FixedState;
use hedgerow_consensus::Instant;
use hedgerow_machine::{Cancellation, SlowReply};

use super::host::{Answer, Host};
use crate::byzantine::Client;
use crate::config::REQUEST_TIMEOUT;
use crate::error::Fault;
use crate::interface::{Contacts, Input, Operation, Output, RequestId, Time};
use crate::protocol::GroupId;
use crate::replica::{Pacer, Replica};

/// How long a group gets to hand over its lead and answer its requests.
const SHUTDOWN_MAX: Duration = Duration::from_secs(2);

/// There can be many slow replies, so they are not reviewed at every poll.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// What a host is in a group.
pub(super) enum Role {
    Member(Box<Replica>),
    Client(Box<Client>),
}

impl Role {
    /// A client waits until the members have had time to say that the limit has passed.
    fn slow_reply_time_max(&self) -> Duration {
        match self {
            Self::Member(_) => SlowReply::TIME_LIMIT,
            Self::Client(_) => SlowReply::TIME_LIMIT + REQUEST_TIMEOUT,
        }
    }
}

/// A request that has not been answered.
struct Waiter<Caller> {
    caller: Caller,
    since: Instant,
}

type Waiters<Caller> = HashMap<RequestId, Waiter<Caller>, FixedState>;

/// The host, as one group's execution asks it.
struct GroupPacer<'a, H: Host> {
    host: &'a mut H,
    waiters: &'a Waiters<H::Caller>,
}

impl<H: Host> Pacer for GroupPacer<'_, H> {
    fn pause_execution(&mut self, executed_bytes: usize) -> Option<Instant> {
        self.host.pause_execution(executed_bytes)
    }

    fn interrupts_execution(&mut self) -> bool {
        self.host.interrupts_execution()
    }

    fn is_awaited(&self, request: RequestId) -> bool {
        self.waiters.get(&request).is_some_and(|waiter| self.host.is_waiting(&waiter.caller))
    }
}

/// A reply that a worker is building. It is cancelled when this is dropped.
struct Building {
    request: RequestId,
    cancellation: Cancellation,
    deadline: Instant,
}

impl Drop for Building {
    fn drop(&mut self) {
        self.cancellation.cancel();
    }
}

/// How near a group is to its end.
#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    StoppingBy(Instant),
    Stopped,
}

/// One group of a host.
pub(super) struct Group<Caller> {
    pub(super) role: Role,
    /// Whom this group talks to.
    pub(super) contacts: Contacts,
    waiters: Waiters<Caller>,
    building: Vec<Building>,
    /// When to look again whether any of those should be cancelled.
    review_at: Instant,
    requests: u64,
    life: Life,
    /// When to poll it, unless it has had an input since its last poll.
    wake_at: Option<Instant>,
    /// Kept between polls for its memory alone.
    outputs: Vec<Output>,
}

impl<Caller> Group<Caller> {
    pub(super) fn new(role: Role) -> Self {
        Self {
            role,
            contacts: Contacts::default(),
            waiters: HashMap::default(),
            building: Vec::new(),
            review_at: Instant::default(),
            requests: 0,
            life: Life::Running,
            wake_at: None,
            outputs: Vec::new(),
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.life == Life::Stopped
    }

    pub(super) fn round_time(&self) -> Option<Duration> {
        match &self.role {
            Role::Member(replica) => replica.round_time(),
            Role::Client(client) => client.round_time(),
        }
    }

    pub(super) fn request(&mut self, time: Time, operation: Operation, caller: Caller) {
        if !self.is_stopped() {
            self.requests += 1;
            let id = RequestId(self.requests);
            self.waiters.insert(id, Waiter { caller, since: time.now });
            self.handle(time, Input::Request(id, operation));
        }
    }

    pub(super) fn handle(&mut self, time: Time, input: Input) {
        if self.life == Life::Running && matches!(input, Input::Shutdown) {
            self.life = Life::StoppingBy(time.now + SHUTDOWN_MAX);
        }
        self.wake_at = None;
        match &mut self.role {
            _ if self.life == Life::Stopped => {}
            Role::Member(replica) => replica.handle(time, input),
            Role::Client(client) => client.handle(time, input),
        }
    }

    /// Polls the group if it has had an input or its timer is due, so that an idle one costs nothing.
    /// Returns when to poll it again.
    pub(super) fn poll(&mut self, time: Time, host: &mut impl Host<Caller = Caller>) -> Instant {
        if let Some(wake_at) = self.wake_at.filter(|&wake_at| wake_at > time.now) {
            return wake_at;
        }
        let wake_at = match &mut self.role {
            Role::Member(replica) => {
                let wake_at = replica.poll(time, &mut GroupPacer { host, waiters: &self.waiters });
                self.outputs.extend(replica.outputs());
                wake_at
            }
            Role::Client(client) => {
                let wake_at = client.poll(time);
                self.outputs.extend(client.outputs());
                wake_at
            }
        };
        *self.wake_at.insert(wake_at)
    }

    /// Takes the contacts among the outputs of the last poll, and returns whether there were any.
    pub(super) fn take_contacts(&mut self) -> bool {
        let mut has_changed = false;
        for output in &mut self.outputs {
            if let Output::Contacts(contacts) = output {
                self.contacts = std::mem::take(contacts);
                has_changed = true;
            }
        }
        has_changed
    }

    /// Has the host carry out the other outputs of the last poll.
    pub(super) fn carry_out(
        &mut self,
        id: GroupId,
        now: Instant,
        host: &mut impl Host<Caller = Caller>,
    ) {
        let mut fault = None;
        for output in self.outputs.drain(..) {
            match output {
                // A member that is removed still knows what became of its requests.
                _ if fault.as_ref().is_some_and(|fault| !matches!(fault, Fault::Removed)) => {}
                Output::Send(to, message, priority) => host.send(to, message, priority),
                Output::SendToClient(to, message, priority) => {
                    host.send_to_client(to, message, priority)
                }
                Output::Reply(request, result) => {
                    let waiter =
                        self.waiters.remove(&request).expect("each request is answered once");
                    host.answer(Answer {
                        caller: waiter.caller,
                        result,
                        elapsed: now - waiter.since,
                    });
                }
                Output::SlowReply(request, handle) => {
                    let waiter = self.waiters.get_mut(&request).expect("it has no answer yet");
                    host.on_slow_reply(&mut waiter.caller, &handle);
                    let (cancellation, deadline) =
                        (handle.cancellation, now + self.role.slow_reply_time_max());
                    self.building.push(Building { request, cancellation, deadline });
                }
                Output::SlowReceipt(handle) => host.on_slow_receipt(handle),
                Output::Contacts(_) => {}
                Output::Validators(validators) => host.record_validators(validators),
                Output::FoundersMet(met) => host.record_founding(id, met),
                Output::Job(job) => host.start_job(id, job),
                Output::Stop(cause) => fault = Some(cause),
            }
        }
        self.review_slow_replies(now, host);
        if fault.is_some() || self.has_shut_down(now) {
            self.life = Life::Stopped;
            self.building.clear();
            self.waiters.clear();
            host.on_stopped(id, fault.map_or(Ok(()), Err));
        }
    }

    /// Heartbeats bring polls often enough for this.
    fn review_slow_replies(&mut self, now: Instant, host: &impl Host<Caller = Caller>) {
        if !self.building.is_empty() && now >= self.review_at {
            self.review_at = now + REVIEW_INTERVAL;
            self.building.retain(|Building { request, deadline, .. }| {
                let waiter = self.waiters.get(request);
                now < *deadline && waiter.is_some_and(|it| host.is_waiting(&it.caller))
            });
        }
    }

    fn has_shut_down(&self, now: Instant) -> bool {
        let Life::StoppingBy(deadline) = self.life else { return false };
        let leads = matches!(&self.role, Role::Member(replica) if replica.has_lead_to_hand_over());
        (self.waiters.is_empty() && !leads) || now >= deadline
    }
}
