//! A client that believes no single member, without I/O.
//!
//! It hands its signed requests to one member, and moves on to the next if they do not come back. Every
//! member signs a receipt, and a reply counts once more of those match than members may lie.

mod slow;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Digest, Instant, LogPosition, Pace, Signer, Statement};
use hedgerow_machine::{COMMAND_BYTES_MAX, Cancellation, RequestError, SlowHandle};

use self::slow::{Believed, Caller, SlowFlight, SlowFlights};
use super::light_client::LightClient;
use super::routes::time_to_pass;
use crate::config::{NO_QUORUM_TIMEOUT, QUORUM_HICCUP, REQUEST_TIMEOUT};
use crate::interface::{Contacts, Input, Operation, Output, Priority, Reply, RequestId, Time};
use crate::protocol::{
    BUNDLE_REQUESTS_MAX, BundleReply, ClientId, GroupId, Hello, MemberId, MemberState, Receipt,
    RequestLabel, SessionId, SignedRequest, SlowId, SlowReceipt, ToClient, ToMember,
    UNANSWERED_MAX, ValidatorSet, Voucher, encode_for, packing, receipt_statement,
};

const SIGNED_REQUEST_BYTES: usize = 128 << 10;
const UNANSWERED_BYTES_MAX: usize = 16 << 20;

const HELLO_INTERVAL: Duration = Duration::from_millis(200);
const HELLO_INTERVAL_WITHOUT_QUORUM: Duration = Duration::from_millis(40);
const ABSENCE: Duration = Duration::from_secs(1);

/// A member gets at least this long for each signed request's worth. Each member that fails doubles it.
const RETRY_MIN: Duration = Duration::from_millis(60);
/// An answer brings it down to this many of the usual times, so no member earns more by being slow.
const RETRY_LATENCIES: u32 = 3;
const RETRY_MAX: Duration = Duration::from_secs(4);
const PATIENCE_MAX: Duration = Duration::from_secs(240);
const LATENCY_MAX: Duration = Duration::from_secs(2);

/// What a request asks for.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Command,
    Query,
    Barrier,
}

impl Kind {
    /// What its caller is told if it has run, and its reply does not come.
    fn error_if_unanswered(self) -> RequestError {
        if self == Self::Query { RequestError::NotExecuted } else { RequestError::OutcomeUnknown }
    }
}

/// A request that is in no signed request yet.
struct Queued {
    id: RequestId,
    kind: Kind,
    bytes: Bytes,
    arrived: Instant,
}

/// Requests that are about to be signed together.
struct Bundled {
    bundle: Vec<u8>,
    requests: Vec<(RequestId, Kind)>,
    /// When the oldest of them came.
    arrived: Instant,
}

/// A signed request that waits for enough matching receipts.
struct Flight {
    message: Bytes,
    statement: Statement,
    requests: Vec<(RequestId, Kind)>,
    arrived: Instant,
    sent: Instant,
    /// Each member's first word. `None` for a forgery.
    receipts: BTreeMap<MemberId, Option<Digest>>,
}

/// A member's latest answer to a hello, and when that came.
struct Heard {
    state: MemberState,
    at: Instant,
}

/// The client of a HotStuff cluster, which a [`Driver`](crate::Driver) runs as it does a replica.
/// Its requests run in the order of their arrival.
pub struct Client {
    group: GroupId,
    signer: Signer,
    light_client: LightClient,
    /// The label of the next signed request.
    label: RequestLabel,
    queue: VecDeque<Queued>,
    /// They go before any request in the queue, each in a signed request of its own.
    vouchers: VecDeque<Voucher>,
    flights: BTreeMap<u64, Flight>,
    slow_flights: SlowFlights,
    pace: Pace,
    members: BTreeMap<MemberId, Heard>,
    greeted_at: Instant,
    quorum_lost_at: Option<Instant>,
    /// Counts through the voters, to the one that gets the signed requests.
    turn: usize,
    origin: Option<MemberId>,
    moved_at: Instant,
    allowance: Duration,
    latency: Duration,
    /// How long a request may wait while there is a quorum. It grows while the cluster is slower.
    patience: Duration,
    outputs: Vec<Output>,
}

impl Client {
    /// `validator_set` may be of any epoch. `entropy` must be new, and chooses the first member to use.
    pub fn new(
        group: GroupId,
        signer: Signer,
        validator_set: ValidatorSet,
        time: Time,
        entropy: u64,
    ) -> Self {
        let session = SessionId::from(time.wall.as_micros()) << 64 | SessionId::from(entropy);
        let client = ClientId::of(&signer.public_key());
        Self {
            group,
            outputs: vec![contacts_of(&validator_set)],
            light_client: LightClient::new(validator_set, signer.domain()),
            signer,
            label: RequestLabel { client, session, sequence: 1, follows: false },
            queue: VecDeque::new(),
            vouchers: VecDeque::new(),
            flights: BTreeMap::new(),
            slow_flights: SlowFlights::new(),
            pace: Pace::new(2),
            members: BTreeMap::new(),
            greeted_at: time.now,
            quorum_lost_at: Some(Instant::default()),
            turn: entropy as u8 as usize,
            origin: None,
            moved_at: time.now,
            allowance: RETRY_MIN,
            latency: Duration::ZERO,
            patience: REQUEST_TIMEOUT,
        }
    }

    pub(crate) fn group(&self) -> GroupId {
        self.group
    }

    fn validator_set(&self) -> &ValidatorSet {
        self.light_client.latest()
    }

    /// The usual time for an answer. `None` if there was no quorum at the last poll.
    pub(crate) fn round_time(&self) -> Option<Duration> {
        self.quorum_lost_at.is_none().then_some(self.latency)
    }

    pub(crate) fn handle(&mut self, Time { now, .. }: Time, input: Input) {
        match input {
            Input::Request(id, operation) => self.on_request(id, operation, now),
            Input::Message(from, _) if self.validator_set().index_of(from).is_none() => {}
            Input::Message(from, bytes) => match ToClient::decode(&bytes) {
                Some(ToClient::MemberState(state)) => self.on_member_state(from, state, now),
                Some(ToClient::Receipt(receipt)) => self.on_receipt(from, &receipt, now),
                Some(ToClient::SlowReceipt(receipt)) => self.on_slow_receipt(from, receipt, now),
                None => {}
            },
            Input::LinkUp(member) => self.greet(member, true),
            Input::LinkDown(member) => _ = self.members.remove(&member),
            // Only a member has clients, a disk, and a place in the cluster to lose.
            Input::Client(_)
            | Input::Completion(_)
            | Input::Found
            | Input::Dismissed(_)
            | Input::Shutdown => {}
        }
    }

    fn on_request(&mut self, id: RequestId, operation: Operation, arrived: Instant) {
        let (kind, bytes) = match operation {
            Operation::Command(bytes) | Operation::Query(bytes) | Operation::LocalQuery(bytes)
                if bytes.len() > COMMAND_BYTES_MAX =>
            {
                return self.outputs.push(Output::Reply(id, Err(RequestError::TooLarge)));
            }
            Operation::Command(command) => (Kind::Command, command),
            Operation::Query(query) | Operation::LocalQuery(query) => (Kind::Query, query),
            Operation::Barrier => (Kind::Barrier, Bytes::new()),
            Operation::Change(..)
            | Operation::Checkpoint { .. }
            | Operation::Shrink
            | Operation::Nominate(_)
            | Operation::Skip(_)
            | Operation::KeyUsed { .. } => {
                return self.outputs.push(Output::Reply(id, Err(RequestError::NotExecuted)));
            }
        };
        self.queue.push_back(Queued { id, kind, bytes, arrived });
    }

    fn on_member_state(&mut self, from: MemberId, mut state: MemberState, now: Instant) {
        let before = self.validator_set().epoch;
        state.held_replies.sort_unstable();
        if self.light_client.follow(&std::mem::take(&mut state.epoch_change_proofs)).is_ok() {
            self.members.insert(from, Heard { state, at: now });
        }
        if self.validator_set().epoch > before {
            let validator_set = self.light_client.latest();
            self.members.retain(|&member, _| validator_set.index_of(member).is_some());
            self.outputs
                .extend([contacts_of(validator_set), Output::Validators(validator_set.clone())]);
            self.greet_all(now, true);
        }
    }

    fn on_receipt(&mut self, from: MemberId, receipt: &Receipt, now: Instant) {
        let Receipt { session, sequence, position, ref replies, ref signature } = *receipt;
        let flight = self.flights.get_mut(&sequence).filter(|_| session == self.label.session);
        let Some(flight) = flight.filter(|it| !it.receipts.contains_key(&from)) else { return };
        let (validator_set, keyring) = (self.light_client.latest(), self.light_client.keyring());
        let statement = receipt_statement(&flight.statement, position, replies);
        let is_signed = |index| keyring.verify_one(index, &statement, signature);
        let word = validator_set.index_of(from).is_some_and(is_signed).then_some(statement.digest);
        flight.receipts.insert(from, word);
        let alike =
            validator_set.voters.iter().filter(|it| flight.receipts.get(&it.id) == Some(&word));
        if word.is_none() || alike.count() <= validator_set.max_byzantine() {
            return;
        }

        let flight = self.flights.remove(&sequence).expect("it was just found");
        let latency = LATENCY_MAX.min(now - flight.sent);
        self.latency =
            if self.latency.is_zero() { latency } else { (3 * self.latency + latency) / 4 };
        self.patience = REQUEST_TIMEOUT.max(2 * (now - flight.sent));
        self.allowance = self.allowance.min(RETRY_MIN + RETRY_LATENCIES * self.latency);
        self.answer(sequence, &flight, position, replies, now);
    }

    /// Passes on the replies of a receipt that is believed.
    fn answer(
        &mut self,
        sequence: u64,
        flight: &Flight,
        position: LogPosition,
        replies: &[u8],
        now: Instant,
    ) {
        let mut replies = (0..).zip(BundleReply::all_in(replies));
        for &(id, kind) in &flight.requests {
            if kind == Kind::Barrier {
                self.outputs.push(Output::Reply(id, Ok(Reply::Done(position))));
                continue;
            }
            let output = match replies.next() {
                Some((_, BundleReply::Ready(reply))) => {
                    Output::Reply(id, Ok(Reply::Machine(reply.into())))
                }
                Some((index, BundleReply::Slow(summary))) => {
                    let (error, cancellation) =
                        (kind.error_if_unanswered(), Cancellation::default());
                    let slow = self.slow_flights.entry(SlowId { sequence, index });
                    slow.or_insert_with(|| SlowFlight::new(flight.statement, now)).caller =
                        Some(Caller { id, error, cancellation: cancellation.clone() });
                    Output::SlowReply(id, SlowHandle::new(summary, cancellation))
                }
                Some((_, BundleReply::LeftOut)) | None => {
                    Output::Reply(id, Err(RequestError::OutcomeUnknown))
                }
            };
            self.outputs.push(output);
        }
    }

    fn on_slow_receipt(&mut self, from: MemberId, receipt: SlowReceipt, now: Instant) {
        if receipt.session != self.label.session {
            return;
        }
        let id = receipt.id;
        if let Some(flight) = self.flights.get(&id.sequence)
            && (id.index as usize) < flight.requests.len()
        {
            self.slow_flights.entry(id).or_insert_with(|| SlowFlight::new(flight.statement, now));
        }
        if let Some(slow) = self.slow_flights.get_mut(&id) {
            slow.on_receipt(from, receipt, &self.light_client);
        }
    }

    /// Passes on the slow replies that are believed, and gives up those that nobody wants or that cannot come.
    fn follow_slow_flights(&mut self, now: Instant) {
        let max_byzantine = self.validator_set().max_byzantine();
        let patience = NO_QUORUM_TIMEOUT + RETRY_LATENCIES * self.latency;
        let Self { slow_flights, flights, members, vouchers, outputs, .. } = self;
        slow_flights.retain(|id, slow| {
            let holders =
                members.iter().filter(|(_, it)| it.state.held_replies.binary_search(id).is_ok());
            let is_lost =
                slow.is_lost(holders.map(|(&member, _)| member), max_byzantine, patience, now);
            let Some(caller) = &slow.caller else { return flights.contains_key(&id.sequence) };
            let result = match slow.believed.take() {
                Some(Believed { reply, voucher }) => {
                    vouchers.extend(voucher);
                    Ok(Reply::Machine(reply.into()))
                }
                None if is_lost || caller.cancellation.is_cancelled() => Err(caller.error),
                None => return true,
            };
            outputs.push(Output::Reply(caller.id, result));
            false
        });
    }

    pub(crate) fn outputs(&mut self) -> impl Iterator<Item = Output> {
        self.outputs.drain(..)
    }

    /// Does all that can be done now. Returns when to poll again if no input comes first.
    pub(crate) fn poll(&mut self, time: Time) -> Instant {
        let (now, alarm) = (time.now, &mut Alarm::new(time.now));
        let absence = ABSENCE.max(RETRY_LATENCIES * self.latency);
        self.members.retain(|_, heard| !alarm.is_due(heard.at + absence));
        let in_touch = self.members.values().filter(|it| it.state.has_quorum).count();
        let has_quorum = in_touch > self.validator_set().max_byzantine();
        self.quorum_lost_at = (!has_quorum).then(|| self.quorum_lost_at.unwrap_or(now));
        self.renew_if_forgotten(now);
        self.give_up(alarm);
        self.follow_slow_flights(now);
        if has_quorum {
            self.keep_origin(alarm);
            self.seal(alarm);
            if let Some(deadline) = self.origin_deadline() {
                alarm.ring_by(deadline);
            }
        }
        let is_waiting = !has_quorum && !self.queue.is_empty();
        let interval = if is_waiting { HELLO_INTERVAL_WITHOUT_QUORUM } else { HELLO_INTERVAL };
        if alarm.is_due(self.greeted_at + interval) {
            self.greet_all(now, false);
            alarm.after(interval);
        }
        alarm.earliest().expect("the next hello is always scheduled")
    }

    fn greet(&mut self, member: MemberId, asks_again: bool) {
        let lacking = self.flights.iter().filter(|(_, it)| !it.receipts.contains_key(&member));
        let lacks = lacking.map(|(&sequence, _)| sequence).filter(|_| asks_again).collect();
        let awaited =
            self.slow_flights.iter().filter(|(_, it)| it.caller.is_some() && it.awaits(member));
        let hello = Hello {
            session: self.label.session,
            epoch: self.validator_set().epoch,
            lacks,
            first_unanswered: self.flights.keys().next().map_or(self.label.sequence, |&it| it),
            awaits: awaited.map(|(&id, _)| id).collect(),
        };
        self.outputs.push(Output::Send(
            member,
            encode_for(self.group, &ToMember::Hello(hello)),
            Priority::Urgent,
        ));
    }

    fn greet_all(&mut self, now: Instant, asks_again: bool) {
        self.greeted_at = now;
        for member in Vec::from_iter(self.validator_set().voters.iter().map(|voter| voter.id)) {
            self.greet(member, asks_again);
        }
    }

    fn renew_if_forgotten(&mut self, now: Instant) {
        let floors = self.members.values().filter_map(|it| it.state.floor);
        let mut floors = Vec::from_iter(floors.filter(|&floor| floor >= self.label.session));
        floors.sort_unstable();
        if let Some(floor) = floors.into_iter().rev().nth(self.validator_set().max_byzantine()) {
            self.abandon();
            let own_bits = self.label.session & SessionId::from(u64::MAX);
            self.label.session = (floor >> 64).saturating_add(1) << 64 | own_bits;
            self.greet_all(now, false);
        }
    }

    /// The next signed request does not wait for these, and once it has run they never will.
    fn abandon(&mut self) {
        let requests = std::mem::take(&mut self.flights).into_values().flat_map(|it| it.requests);
        let unknown = |(id, _)| Output::Reply(id, Err(RequestError::OutcomeUnknown));
        self.outputs.extend(requests.map(unknown));
        self.label.follows = false;
    }

    fn give_up(&mut self, alarm: &mut Alarm) {
        let is_lost = self.quorum_lost_at.is_some_and(|lost| alarm.is_due(lost + QUORUM_HICCUP));
        let patience = if is_lost { NO_QUORUM_TIMEOUT } else { self.patience };
        let is_revoked =
            self.quorum_lost_at.is_none() && !self.validator_set().admits(self.label.client);
        let is_late = |it: &Flight| is_revoked || alarm.is_due(it.arrived + patience);
        if self.flights.values().next().is_some_and(is_late) {
            self.abandon();
            self.patience = PATIENCE_MAX.min(self.patience.max(2 * patience));
        }
        let error = if is_revoked { RequestError::Unsigned } else { RequestError::NotExecuted };
        let mut is_over = |it: &mut Queued| is_revoked || alarm.is_due(it.arrived + patience);
        while let Some(queued) = self.queue.pop_front_if(&mut is_over) {
            self.outputs.push(Output::Reply(queued.id, Err(error)));
        }
    }

    fn unanswered_bytes(&self) -> usize {
        self.flights.values().map(|flight| flight.message.len()).sum()
    }

    /// When the oldest signed request must have come back.
    fn origin_deadline(&self) -> Option<Instant> {
        let oldest = self.flights.values().next()?;
        let sizes = 1 + oldest.message.len() / SIGNED_REQUEST_BYTES;
        let wait =
            RETRY_MAX.min(self.allowance * sizes as u32) + time_to_pass(self.unanswered_bytes());
        Some(oldest.sent.max(self.moved_at) + wait)
    }

    /// Moves on to another member if this one is gone, or has not got the signed requests through.
    fn keep_origin(&mut self, alarm: &mut Alarm) {
        let is_late = self.origin_deadline().is_some_and(|deadline| alarm.is_due(deadline));
        let voters = &self.light_client.latest().voters;
        // Byzantine members may be alone in saying that they are ready.
        let ready = self.members.values().filter(|it| it.state.is_ready).count();
        let is_choosy = ready > self.validator_set().max_byzantine();
        let is_fit = |id| {
            let state = self.members.get(&id).map(|heard| &heard.state);
            state.is_some_and(|it| it.has_quorum && (it.is_ready || !is_choosy))
        };
        if !is_late && self.origin.is_some_and(is_fit) {
            return;
        }
        let first = self.turn + usize::from(is_late);
        let next = (first..first + voters.len()).find(|at| is_fit(voters[at % voters.len()].id));
        self.turn = next.unwrap_or(first);
        let origin = *self.origin.insert(voters[self.turn % voters.len()].id);
        self.moved_at = alarm.now();
        self.allowance = RETRY_MAX.min(self.allowance * (1 + u32::from(is_late)));
        let resend = |flight: &Flight| Output::Send(origin, flight.message.clone(), Priority::Bulk);
        self.outputs.extend(self.flights.values().map(resend));
        if !self.flights.is_empty() {
            self.greet_all(alarm.now(), true);
        }
    }

    fn seal(&mut self, alarm: &mut Alarm) {
        while let Some(origin) = self.origin
            && self.flights.len() < UNANSWERED_MAX
            && self.unanswered_bytes() < UNANSWERED_BYTES_MAX
            && let Some(Bundled { bundle, requests, arrived }) = self.next_bundle(alarm)
        {
            let (signed_request, statement) =
                SignedRequest::seal(self.label, &bundle, &self.signer);
            let message = encode_for(self.group, &ToMember::SignedRequest(signed_request));
            let sent = alarm.now();
            self.outputs.push(Output::Send(origin, message.clone(), Priority::Bulk));
            let flight =
                Flight { message, statement, requests, arrived, sent, receipts: BTreeMap::new() };
            self.flights.insert(self.label.sequence, flight);
            self.label.sequence += 1;
            self.label.follows = true;
        }
    }

    /// What is to be signed next, unless it is better to wait for more.
    fn next_bundle(&mut self, alarm: &mut Alarm) -> Option<Bundled> {
        if let Some(voucher) = self.vouchers.pop_front() {
            return Some(Bundled {
                bundle: voucher.to_bundle(),
                requests: Vec::new(),
                arrived: alarm.now(),
            });
        }
        let (arrived, mut bytes) = (self.queue.front()?.arrived, 0);
        let beyond = self.queue.iter().enumerate().position(|(count, queued)| {
            bytes += packing::HEADER_BYTES + queued.bytes.len();
            bytes > SIGNED_REQUEST_BYTES || count == BUNDLE_REQUESTS_MAX
        });
        if beyond.is_none() && !self.pace.admit(self.flights.len(), self.latency, alarm) {
            return None;
        }
        let (mut bundle, mut requests) = (Vec::with_capacity(bytes), Vec::new());
        for queued in self.queue.drain(..beyond.map_or(self.queue.len(), |at| at.max(1))) {
            if queued.kind != Kind::Barrier {
                packing::push(&mut bundle, queued.kind == Kind::Query, &queued.bytes);
            }
            requests.push((queued.id, queued.kind));
        }
        Some(Bundled { bundle, requests, arrived })
    }
}

fn contacts_of(validators: &ValidatorSet) -> Output {
    Output::Contacts(Contacts { peers: validators.voters.clone(), ..Contacts::default() })
}
