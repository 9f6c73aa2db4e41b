//! A client that believes no single member, without I/O.
//!
//! It hands its parcels to one member, and moves on to the next if they do not come back. Every
//! member signs a receipt, and a reply counts once more of those match than members may lie.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Alarm, Digest, Instant, Pace, Signer, Statement};

use super::parcel::{Label, Receipt, SessionId, UNANSWERED_MAX, receipt_statement};
use super::{ClientId, Hello, Lineage, Lineup, Parcel, Standing, ToClient, ToMember};
use crate::config::QUORUM_HICCUP;
use crate::wire::encode;
use crate::{
    COMMAND_BYTES_MAX, NO_QUORUM_TIMEOUT, PeerId, Priority, REQUEST_TIMEOUT, RequestError,
    RequestId, Time, packing,
};

const PARCEL_BYTES: usize = 128 << 10;
const UNANSWERED_BYTES_MAX: usize = 16 << 20;

const HELLO_INTERVAL: Duration = Duration::from_millis(200);
const HELLO_INTERVAL_WITHOUT_QUORUM: Duration = Duration::from_millis(40);
const ABSENCE: Duration = Duration::from_secs(1);

/// A member gets at least this long for each parcel's worth. Each member that fails doubles it.
const RETRY_MIN: Duration = Duration::from_millis(60);
/// An answer brings it down to this many of the usual times, so no member earns more by being slow.
const RETRY_LATENCIES: u32 = 3;
/// On top comes the time to pass the unanswered bytes at this rate.
const RETRY_BYTES_PER_SECOND: f64 = 8e6;
const RETRY_MAX: Duration = Duration::from_secs(4);
const PATIENCE_MAX: Duration = Duration::from_secs(240);
const LATENCY_MAX: Duration = Duration::from_secs(2);

/// Something that happened to a client.
pub enum ClientInput {
    /// For [`StateMachine::apply`](crate::StateMachine::apply). Requests run in the order of arrival.
    Command(RequestId, Bytes),
    /// For [`StateMachine::query`](crate::StateMachine::query).
    Query(RequestId, Bytes),
    /// Answered with its position, as eight bytes, least significant first.
    Barrier(RequestId),
    /// A message from an authenticated member.
    Message(PeerId, Bytes),
    /// Messages can now be sent to this member.
    LinkUp(PeerId),
    /// Its connection closed.
    LinkDown(PeerId),
}

/// Something that a client needs done.
pub enum ClientOutput {
    /// Send a message, or lose it.
    Send(PeerId, Bytes, Priority),
    /// Answer a request.
    Reply(RequestId, Result<Vec<u8>, RequestError>),
    /// Talk to these voters from now on. The first output is one of these.
    Lineup(Lineup),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Command,
    Query,
    Barrier,
}

struct Queued {
    id: RequestId,
    kind: Kind,
    bytes: Bytes,
    arrived: Instant,
}

struct Flight {
    message: Bytes,
    statement: Statement,
    requests: Vec<(RequestId, Kind)>,
    arrived: Instant,
    sent: Instant,
    /// Each member's first word. `None` for a forgery.
    receipts: BTreeMap<PeerId, Option<Digest>>,
}

/// Feed it inputs with [`handle`](Self::handle), then [`poll`](Self::poll) it.
pub struct Client {
    signer: Signer,
    lineage: Lineage,
    /// That of the next parcel.
    label: Label,
    queue: VecDeque<Queued>,
    flights: BTreeMap<u64, Flight>,
    pace: Pace,
    standings: BTreeMap<PeerId, (Standing, Instant)>,
    greeted_at: Instant,
    quorum_lost_at: Option<Instant>,
    /// Counts through the voters, to the one that gets the parcels.
    turn: usize,
    origin: Option<PeerId>,
    moved_at: Instant,
    allowance: Duration,
    latency: Duration,
    /// How long a request may wait while there is a quorum. It grows while the cluster is slower.
    patience: Duration,
    outputs: Vec<ClientOutput>,
}

impl Client {
    /// `lineup` may be of any epoch. `entropy` must be new, and chooses the first member to use.
    pub fn new(signer: Signer, lineup: Lineup, time: Time, entropy: u64) -> Self {
        let session = SessionId::from(time.wall.as_micros()) << 64 | SessionId::from(entropy);
        let client = ClientId::of(&signer.public_key());
        Self {
            outputs: vec![ClientOutput::Lineup(lineup.clone())],
            lineage: Lineage::new(lineup, signer.realm()),
            signer,
            label: Label { client, session, sequence: 1, follows: false },
            queue: VecDeque::new(),
            flights: BTreeMap::new(),
            pace: Pace::new(2),
            standings: BTreeMap::new(),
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

    fn lineup(&self) -> &Lineup {
        self.lineage.latest()
    }

    /// The usual time for an answer. `None` if there was no quorum at the last poll.
    pub fn round_time(&self) -> Option<Duration> {
        self.quorum_lost_at.is_none().then_some(self.latency)
    }

    /// Takes one input.
    pub fn handle(&mut self, Time { now, .. }: Time, input: ClientInput) {
        let queued = |id, kind, bytes| Queued { id, kind, bytes, arrived: now };
        match input {
            ClientInput::Command(id, bytes) | ClientInput::Query(id, bytes)
                if bytes.len() > COMMAND_BYTES_MAX =>
            {
                self.outputs.push(ClientOutput::Reply(id, Err(RequestError::TooLarge)));
            }
            ClientInput::Command(id, bytes) => {
                self.queue.push_back(queued(id, Kind::Command, bytes))
            }
            ClientInput::Query(id, bytes) => self.queue.push_back(queued(id, Kind::Query, bytes)),
            ClientInput::Barrier(id) => {
                self.queue.push_back(queued(id, Kind::Barrier, Bytes::new()))
            }
            ClientInput::Message(from, _) if self.lineup().seat_of(from).is_none() => {}
            ClientInput::Message(from, bytes) => match ToClient::decode(&bytes) {
                Some(ToClient::Standing(standing)) => self.on_standing(from, standing, now),
                Some(ToClient::Receipt(receipt)) => self.on_receipt(from, &receipt, now),
                None => {}
            },
            ClientInput::LinkUp(member) => self.greet(member, true),
            ClientInput::LinkDown(member) => _ = self.standings.remove(&member),
        }
    }

    fn on_standing(&mut self, from: PeerId, mut standing: Standing, now: Instant) {
        let before = self.lineup().epoch;
        if self.lineage.follow(&std::mem::take(&mut standing.handovers)).is_ok() {
            self.standings.insert(from, (standing, now));
        }
        if self.lineup().epoch > before {
            let lineup = self.lineage.latest();
            self.standings.retain(|&member, _| lineup.seat_of(member).is_some());
            self.outputs.push(ClientOutput::Lineup(lineup.clone()));
            self.greet_all(now, true);
        }
    }

    fn on_receipt(&mut self, from: PeerId, receipt: &Receipt, now: Instant) {
        let Receipt { session, sequence, position, ref replies, ref signature } = *receipt;
        let flight = self.flights.get_mut(&sequence).filter(|_| session == self.label.session);
        let Some(flight) = flight.filter(|it| !it.receipts.contains_key(&from)) else { return };
        let (lineup, keyring) = (self.lineage.latest(), self.lineage.keyring());
        let statement = receipt_statement(&flight.statement, position, replies);
        let is_signed = |seat| keyring.verify_one(seat, &statement, signature);
        let word = lineup.seat_of(from).is_some_and(is_signed).then_some(statement.digest);
        flight.receipts.insert(from, word);
        let alike = lineup.voters.iter().filter(|it| flight.receipts.get(&it.id) == Some(&word));
        if word.is_none() || alike.count() <= lineup.liars() {
            return;
        }

        let flight = self.flights.remove(&sequence).expect("it was just found");
        self.latency = (3 * self.latency + LATENCY_MAX.min(now - flight.sent)) / 4;
        self.patience = REQUEST_TIMEOUT.max(2 * (now - flight.sent));
        self.allowance = self.allowance.min(RETRY_MIN + RETRY_LATENCIES * self.latency);
        let mut replies = packing::items(replies);
        for (id, kind) in flight.requests {
            let reply = match kind {
                Kind::Barrier => Some(position.to_le_bytes().into()),
                _ => {
                    replies.next().filter(|(is_left_out, _)| !is_left_out).map(|(_, it)| it.into())
                }
            };
            self.outputs.push(ClientOutput::Reply(id, reply.ok_or(RequestError::OutcomeUnknown)));
        }
    }

    /// Does all that can be done now, and hands the outputs to `carry_out`. Returns when to poll
    /// again if no input comes first.
    pub fn poll(&mut self, time: Time, carry_out: impl FnMut(ClientOutput)) -> Instant {
        let (now, alarm) = (time.now, &mut Alarm::new(time.now));
        let absence = ABSENCE.max(RETRY_LATENCIES * self.latency);
        self.standings.retain(|_, (_, heard)| !alarm.is_due(*heard + absence));
        let in_touch = self.standings.values().filter(|(it, _)| it.has_quorum).count();
        let has_quorum = in_touch > self.lineup().liars();
        self.quorum_lost_at = (!has_quorum).then(|| self.quorum_lost_at.unwrap_or(now));
        self.renew_if_forgotten(now);
        self.give_up(alarm);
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
        self.outputs.drain(..).for_each(carry_out);
        alarm.earliest().expect("the next hello is always scheduled")
    }

    fn greet(&mut self, member: PeerId, asks_again: bool) {
        let lacking = self.flights.iter().filter(|(_, it)| !it.receipts.contains_key(&member));
        let lacks = lacking.map(|(&sequence, _)| sequence).filter(|_| asks_again).collect();
        let hello = Hello { session: self.label.session, epoch: self.lineup().epoch, lacks };
        self.outputs.push(ClientOutput::Send(
            member,
            encode(&ToMember::Hello(hello)).into(),
            Priority::Urgent,
        ));
    }

    fn greet_all(&mut self, now: Instant, asks_again: bool) {
        self.greeted_at = now;
        for member in Vec::from_iter(self.lineup().voters.iter().map(|voter| voter.id)) {
            self.greet(member, asks_again);
        }
    }

    fn renew_if_forgotten(&mut self, now: Instant) {
        let floors = self.standings.values().filter_map(|(standing, _)| standing.floor);
        let mut floors = Vec::from_iter(floors.filter(|&floor| floor >= self.label.session));
        floors.sort_unstable();
        if let Some(floor) = floors.into_iter().rev().nth(self.lineup().liars()) {
            self.abandon();
            let own_bits = self.label.session & SessionId::from(u64::MAX);
            self.label.session = (floor >> 64).saturating_add(1) << 64 | own_bits;
            self.greet_all(now, false);
        }
    }

    /// The next parcel does not wait for these, and once it has run they never will.
    fn abandon(&mut self) {
        let requests = std::mem::take(&mut self.flights).into_values().flat_map(|it| it.requests);
        let unknown = |(id, _)| ClientOutput::Reply(id, Err(RequestError::OutcomeUnknown));
        self.outputs.extend(requests.map(unknown));
        self.label.follows = false;
    }

    fn give_up(&mut self, alarm: &mut Alarm) {
        let is_lost = self.quorum_lost_at.is_some_and(|lost| alarm.is_due(lost + QUORUM_HICCUP));
        let patience = if is_lost { NO_QUORUM_TIMEOUT } else { self.patience };
        let is_revoked = self.quorum_lost_at.is_none() && !self.lineup().admits(self.label.client);
        let is_late = |it: &Flight| is_revoked || alarm.is_due(it.arrived + patience);
        if self.flights.values().next().is_some_and(is_late) {
            self.abandon();
            self.patience = PATIENCE_MAX.min(self.patience.max(2 * patience));
        }
        let error = if is_revoked { RequestError::Unsigned } else { RequestError::NotExecuted };
        let mut is_over = |it: &mut Queued| is_revoked || alarm.is_due(it.arrived + patience);
        while let Some(queued) = self.queue.pop_front_if(&mut is_over) {
            self.outputs.push(ClientOutput::Reply(queued.id, Err(error)));
        }
    }

    fn unanswered_bytes(&self) -> usize {
        self.flights.values().map(|flight| flight.message.len()).sum()
    }

    /// When the oldest parcel must have come back.
    fn origin_deadline(&self) -> Option<Instant> {
        let oldest = self.flights.values().next()?;
        let passing =
            Duration::from_secs_f64(self.unanswered_bytes() as f64 / RETRY_BYTES_PER_SECOND);
        let sizes = 1 + oldest.message.len() / PARCEL_BYTES;
        let wait = RETRY_MAX.min(self.allowance * sizes as u32) + passing;
        Some(oldest.sent.max(self.moved_at) + wait)
    }

    /// Moves on to another member if this one is gone, or has not got the parcels through.
    fn keep_origin(&mut self, alarm: &mut Alarm) {
        let is_late = self.origin_deadline().is_some_and(|deadline| alarm.is_due(deadline));
        let voters = &self.lineage.latest().voters;
        // Liars may be alone in saying that they are ready.
        let ready = self.standings.values().filter(|(it, _)| it.is_ready).count();
        let is_choosy = ready > self.lineup().liars();
        let is_fit = |id| {
            let standing = self.standings.get(&id);
            standing.is_some_and(|(it, _)| it.has_quorum && (it.is_ready || !is_choosy))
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
        let resend =
            |flight: &Flight| ClientOutput::Send(origin, flight.message.clone(), Priority::Bulk);
        self.outputs.extend(self.flights.values().map(resend));
        if !self.flights.is_empty() {
            self.greet_all(alarm.now(), true);
        }
    }

    fn seal(&mut self, alarm: &mut Alarm) {
        while let (Some(origin), Some(oldest)) = (self.origin, self.queue.front())
            && self.flights.len() < UNANSWERED_MAX
            && self.unanswered_bytes() < UNANSWERED_BYTES_MAX
        {
            let (arrived, mut bytes) = (oldest.arrived, 0);
            let beyond = self.queue.iter().position(|queued| {
                bytes += packing::HEADER_BYTES + queued.bytes.len();
                bytes > PARCEL_BYTES
            });
            if beyond.is_none() && !self.pace.admit(self.flights.len(), self.latency, alarm) {
                break;
            }
            let (mut packed, mut requests) = (Vec::with_capacity(bytes), Vec::new());
            for queued in self.queue.drain(..beyond.map_or(self.queue.len(), |at| at.max(1))) {
                if queued.kind != Kind::Barrier {
                    packing::push(&mut packed, queued.kind == Kind::Query, &queued.bytes);
                }
                requests.push((queued.id, queued.kind));
            }
            let (parcel, statement) = Parcel::seal(self.label, &packed, &self.signer);
            let (message, sent) = (Bytes::from(encode(&ToMember::Parcel(parcel))), alarm.now());
            self.outputs.push(ClientOutput::Send(origin, message.clone(), Priority::Bulk));
            let flight =
                Flight { message, statement, requests, arrived, sent, receipts: BTreeMap::new() };
            self.flights.insert(self.label.sequence, flight);
            (self.label.sequence, self.label.follows) = (self.label.sequence + 1, true);
        }
    }
}
