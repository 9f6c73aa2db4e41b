//! Keeps one connection's order while several of its requests are in flight.
//!
//! A read behind an unanswered write travels in the lane too, and a write waits for the reads
//! before it to clear their barrier. So the requests in flight are all of one kind, and the node
//! answers each kind in order.
//!
//! A program can [stop](Stop) part way. The keyspace then runs none of the logged programs that were sent behind
//! it, and the replies to such queries are thrown away. Once those have all come back, the pipeline sees to
//! the item that has stopped, and sends the rest again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use hedgerow_machine::{Request, RequestError};
use smallvec::{SmallVec, smallvec};

use super::observer::{Answered, Observer, Tally};
use super::reserved::{End, Reserved};
use crate::item;
use crate::keyspace::{Breadth, ConnectionId, Millis};
use crate::outlet::{Arrivals, Outlet};
use crate::output::Output;
use crate::program::{self, Caller, Place, Sending};
use crate::resp::Reply;
use crate::slow_commands::{Obstacle, SlowCommands};
use crate::steps::{Cause, Stop};
use crate::users::UserId;

/// A program takes no more commands beyond this size or this count. Other clients wait behind whole programs.
const PROGRAM_BYTES: usize = 64 << 10;
const PROGRAM_COMMANDS: usize = 512;

/// The connection is not read while this many programs, or this many bytes, are unanswered.
const UNANSWERED_MAX: usize = 256;
const UNANSWERED_BYTES_MAX: usize = 8 << 20;

/// A program is held by its session, by the node and by its batch, each with some bookkeeping.
const REQUEST_COPIES: usize = 3;
const PROGRAM_OVERHEAD_BYTES: usize = 512;

/// A client that leaves this many bytes of replies unread is cut off. Waiting for it instead
/// would deadlock clients that write a whole pipeline before they read.
const UNREAD_BYTES_MAX: usize = 1 << 30;

/// A program that waits for reserved keys is woken when they are free. In case it is not, it tries again after
/// this long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Nothing wakes a proxy's. It pauses for one part in this many of the time that it has waited, so that it comes
/// back while the reservation still yields.
const POLL_PARTS: u32 = 8;
const POLL_PAUSE_MIN: Duration = Duration::from_millis(5);

/// A program fails at the next lapse, since each keeps others off its keys for seconds.
const LAPSES_MAX: u8 = 2;

/// The node's answer to a request.
type Answer = Result<Vec<u8>, RequestError>;

/// A request that has no reply yet.
#[derive(Debug)]
struct Program {
    /// Its header, and the items that have not run.
    bytes: Vec<u8>,
    /// Who it runs as.
    user: UserId,
    /// Of those items.
    size: usize,
    commands: usize,
    writes: bool,
    /// What its first item has turned out to need.
    breadth: Breadth,
    /// How often a reservation of its has lapsed.
    lapses: u8,
    /// Since when, in log time, its first item has been kept from what waiters were offered.
    kept_since: Option<Millis>,
    /// When its first item first had to wait.
    waiting_since: Option<Duration>,
    /// When its first item that has not run was read, or became the first.
    began: Duration,
    tally: Tally,
    /// Whether the client wants no replies to it.
    is_silent: bool,
    /// The session's own replies and messages that come next.
    followed_by: Output,
}

impl Program {
    /// Where its first `count` items lie.
    fn first_items(&self, count: usize) -> std::ops::Range<usize> {
        let start = self.bytes.len() - self.size;
        let (mut rest, mut words) = (&self.bytes[start..], item::Words::new());
        (0..count).for_each(|_| _ = item::take(&mut rest, &mut words));
        start..self.bytes.len() - rest.len()
    }

    /// What the client is told of `commands` of its commands that have failed.
    fn errors(&self, error: RequestError, commands: usize) -> Vec<u8> {
        // Clients retry on CLUSTERDOWN, so it is only for what can never take effect.
        let (code, error) = match error {
            RequestError::OutcomeUnknown if self.writes => ("UNKNOWN", error),
            RequestError::OutcomeUnknown | RequestError::NotExecuted => {
                ("CLUSTERDOWN", RequestError::NotExecuted)
            }
            other => ("ERR", other),
        };
        format!("-{code} {error}\r\n").repeat(commands).into()
    }
}

/// What holds up the first program, which has stopped.
#[derive(Debug)]
enum Detour {
    /// The answers to the requests behind it are still coming.
    Recalling {
        cause: Cause,
        answers: Vec<Answer>,
    },
    /// It waits for one such to end, or until then.
    Waiting {
        obstacle: Obstacle,
        until: Duration,
    },
    Reserved(Box<Reserved>),
}

/// One connection's unanswered requests, and its output.
#[derive(Debug)]
pub(super) struct Pipeline {
    pub(super) connection: ConnectionId,
    slow_commands: Arc<SlowCommands>,
    /// Whether its server hears of the ends of reservations.
    is_woken: bool,
    programs: VecDeque<Program>,
    /// How many of `programs` are in flight.
    sent: usize,
    /// How many may be. It is one after a stop, since those behind the next would be sent in vain.
    sent_max: usize,
    sent_as_commands: bool,
    /// How many of each obstacle had ended when the first of them was sent.
    ends_at_sending: [u64; 2],
    detour: Option<Detour>,
    /// Whether the last program may take more commands.
    extendable: bool,
    unanswered_bytes: usize,
    pub(super) output: Output,
    pub(super) outlet: Arc<Outlet>,
    pub(super) observer: Observer,
    /// Whether the client wants no replies to the commands that it sends now.
    is_silent: bool,
    /// How much of the oldest request's replies is in the output already.
    streamed_bytes: usize,
    /// Whether the rest of them will never come.
    pub(super) is_broken: bool,
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.slow_commands.set_outlet(self.connection, None);
        self.outlet.close();
    }
}

impl Pipeline {
    /// The pipeline of the server's connection number `id`.
    pub(super) fn new(id: u64, observer: Observer) -> Self {
        let registry = &observer.server.registry;
        let (connection, slow_commands) =
            (registry.connection_id(id), registry.slow_commands().clone());
        let outlet = Arc::<Outlet>::default();
        slow_commands.set_outlet(connection, Some(outlet.clone()));
        Self {
            connection,
            slow_commands,
            is_woken: registry.has_keyspace(),
            programs: VecDeque::new(),
            sent: 0,
            sent_max: UNANSWERED_MAX,
            sent_as_commands: false,
            ends_at_sending: [0; 2],
            detour: None,
            extendable: false,
            unanswered_bytes: 0,
            output: Output::default(),
            outlet,
            is_silent: false,
            streamed_bytes: 0,
            is_broken: false,
            observer,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        // The last program must fill up, or a long pipeline would go on with one command in each.
        let is_last_open = self.extendable
            && self.programs.back().is_some_and(|last| last.commands < PROGRAM_COMMANDS);
        self.programs.len() < UNANSWERED_MAX + usize::from(is_last_open)
            && self.unanswered_bytes < UNANSWERED_BYTES_MAX
            && !self.is_ignored()
    }

    /// About the memory that its unanswered requests take.
    pub(super) fn request_bytes(&self) -> usize {
        let detour = match &self.detour {
            Some(Detour::Reserved(reserved)) => reserved.result_bytes,
            Some(Detour::Recalling { answers, .. }) => answers.iter().flatten().map(Vec::len).sum(),
            _ => 0,
        };
        REQUEST_COPIES * self.unanswered_bytes
            + self.programs.len() * PROGRAM_OVERHEAD_BYTES
            + detour
    }

    pub(super) fn has_unanswered(&self) -> bool {
        !self.programs.is_empty()
    }

    pub(super) fn is_ignored(&self) -> bool {
        self.output.len() > UNREAD_BYTES_MAX
    }

    pub(super) fn in_flight(&self) -> usize {
        self.sent
    }

    pub(super) fn unanswered(&self) -> usize {
        self.programs.len()
    }

    /// When a program that waits for reserved keys tries again, unless it is woken first.
    pub(super) fn alarm(&self) -> Option<Duration> {
        if let Some(Detour::Waiting { until, .. }) = self.detour { Some(until) } else { None }
    }

    /// Whether commands are unanswered, and none of them writes.
    pub(super) fn only_reads(&self) -> bool {
        let is_reserved_read = matches!(&self.detour, Some(Detour::Reserved(it)) if !it.may_write);
        let is_read = |(at, program): (usize, &Program)| {
            !program.writes || (at == 0 && program.commands == 1 && is_reserved_read)
        };
        !self.programs.is_empty() && self.programs.iter().enumerate().all(is_read)
    }

    /// Forgets the only program, if it waits for reserved keys. Returns whether it did.
    pub(super) fn abandon_wait(&mut self) -> bool {
        let is_waiting = self.programs.len() == 1 && self.alarm().is_some();
        if is_waiting {
            self.programs.clear();
            self.detour = None;
        }
        is_waiting
    }

    /// Who the oldest unanswered request runs as.
    pub(super) fn oldest_user(&self) -> Option<UserId> {
        self.programs.front().map(|program| program.user)
    }

    #[inline]
    pub(super) fn set_silent(&mut self, is_silent: bool) {
        if std::mem::replace(&mut self.is_silent, is_silent) != is_silent {
            self.end_program();
        }
    }

    /// Adds a reply that needs no request.
    pub(super) fn push_reply(&mut self, reply: Reply) {
        if !self.is_silent {
            let bytes = reply.into_bytes();
            self.after_replies(bytes.len()).push(bytes);
        }
        self.end_program();
    }

    /// Adds messages behind the replies to all the commands so far.
    pub(super) fn push_after_replies(&mut self, messages: Output) {
        self.after_replies(messages.len()).append(messages);
        self.end_program();
    }

    /// Where so many bytes go that must follow the replies to all the commands so far.
    fn after_replies(&mut self, bytes: usize) -> &mut Output {
        let Some(last) = self.programs.back_mut() else { return &mut self.output };
        self.unanswered_bytes += bytes;
        &mut last.followed_by
    }

    /// Adds a command that counts under its `name` once it is answered.
    #[inline]
    pub(super) fn push_command(
        &mut self,
        caller: Caller,
        item: &[u8],
        name: &'static str,
        writes: bool,
        now: Duration,
    ) {
        let program = self.push_item(caller, item, writes);
        if program.commands == 1 {
            program.began = now;
        }
        program.tally.push(name);
    }

    #[inline]
    fn push_item(&mut self, caller: Caller, item: &[u8], writes: bool) -> &mut Program {
        let fits = |last: &Program| {
            last.size + item.len() <= PROGRAM_BYTES && last.commands < PROGRAM_COMMANDS
        };
        if !(self.extendable && self.programs.back().is_some_and(fits)) {
            let mut bytes = Vec::with_capacity(item.len() + 64);
            program::push_header(&mut bytes, caller);
            let (user, followed_by) = (caller.user, Output::default());
            self.programs.push_back(Program {
                bytes,
                user,
                size: 0,
                commands: 0,
                writes,
                breadth: Breadth::default(),
                lapses: 0,
                kept_since: None,
                waiting_since: None,
                began: Duration::ZERO,
                tally: Tally::default(),
                is_silent: self.is_silent,
                followed_by,
            });
        }
        let last = self.programs.back_mut().expect("a program was just ensured");
        last.bytes.extend_from_slice(item);
        last.size += item.len();
        last.commands += 1;
        last.writes |= writes;
        self.unanswered_bytes += item.len();
        self.extendable = true;
        last
    }

    pub(super) fn push_alone(&mut self, caller: Caller, item: &[u8], writes: bool) {
        self.end_program();
        self.push_item(caller, item, writes);
        self.end_program();
    }

    pub(super) fn end_program(&mut self) {
        self.extendable = false;
    }

    /// Adds what a worker has streamed to the output.
    pub(super) fn collect_streamed(&mut self) {
        if self.sent > 0 && !self.sent_as_commands {
            let Arrivals { pieces, is_broken } = self.outlet.take();
            self.streamed_bytes += pieces.iter().map(Vec::len).sum::<usize>();
            self.is_broken |= is_broken;
            pieces.into_iter().for_each(|piece| self.output.push(piece));
        }
    }

    /// `waker` is woken when keys that it waits for may have become free. `may_stream` says whether the replies go
    /// to the client as they are, and with nothing between them.
    pub(super) fn next_request(
        &mut self,
        now: Duration,
        waker: Option<&Waker>,
        may_stream: bool,
    ) -> Option<Request> {
        match &mut self.detour {
            None => {}
            Some(Detour::Recalling { .. }) => return None,
            Some(Detour::Reserved(reserved)) => return reserved.next_request(),
            &mut Some(Detour::Waiting { obstacle, until }) => {
                waker.inspect(|waker| {
                    self.slow_commands.wake_on_end(obstacle, self.connection, waker)
                });
                if now < until
                    && self.slow_commands.ends()[obstacle as usize]
                        == self.ends_at_sending[obstacle as usize]
                {
                    return None;
                }
                self.detour = None;
            }
        }
        let (is_last, follows) = (self.sent + 1 == self.programs.len(), self.sent > 0);
        let next = self.programs.get_mut(self.sent).filter(|_| self.sent < self.sent_max)?;
        if !follows {
            self.sent_as_commands = next.writes;
            self.ends_at_sending = self.slow_commands.ends();
        } else if next.writes && !self.sent_as_commands {
            return None;
        }
        self.sent += 1;
        self.extendable &= !is_last;
        let mut bytes = next.bytes.clone();
        let place = match follows {
            true => Place::Following,
            false if may_stream && !self.sent_as_commands && !next.is_silent => {
                Place::FirstAndStreamable
            }
            false => Place::First,
        };
        Sending {
            connection: self.connection,
            place,
            breadth: next.breadth,
            kept_since: next.kept_since,
        }
        .write_into(&mut bytes);
        Some(if self.sent_as_commands { Request::Command(bytes) } else { Request::Query(bytes) })
    }

    /// Takes the answer to the oldest request. Returns the last answers of the programs that it ends, each of
    /// which must go to [`finish`](Self::finish).
    pub(super) fn on_answer(&mut self, mut answer: Answer, now: Duration) -> SmallVec<[Answer; 1]> {
        self.collect_streamed();
        self.is_broken |= self.streamed_bytes > 0 && answer.is_err();
        match &mut self.detour {
            Some(Detour::Reserved(reserved)) => match reserved.on_reply(answer) {
                Some(end) => self.on_reservation_end(end, now).into_iter().collect(),
                None => SmallVec::new(),
            },
            Some(Detour::Recalling { answers, .. }) => {
                answers.push(answer);
                self.end_recall(now)
            }
            _ => {
                let Some(Stop { done, cause }) = answer.as_mut().ok().and_then(Stop::take_from)
                else {
                    self.sent_max = UNANSWERED_MAX.min(self.sent_max + 1);
                    return smallvec![answer];
                };
                self.pass_items(done, answer.unwrap_or_default(), now);
                self.detour = Some(Detour::Recalling { cause, answers: Vec::new() });
                self.end_recall(now)
            }
        }
    }

    /// The first program's first `count` items have run, and there are more.
    fn pass_items(&mut self, count: usize, replies: Vec<u8>, now: Duration) {
        let program = &mut self.programs[0];
        let (tally, items) =
            (program.tally.split_off(count as u32), &program.bytes[program.first_items(count)]);
        let (user, streamed_bytes) = (program.user, std::mem::take(&mut self.streamed_bytes));
        let latency = now.saturating_sub(program.began);
        self.observer.count_answered(
            Answered { tally, user, items, replies: &replies, streamed_bytes, latency },
            now,
        );
        let bytes = program.bytes.drain(program.first_items(count)).len();
        program.size -= bytes;
        program.commands -= count;
        if count > 0 {
            program.breadth = Breadth::default();
            program.lapses = 0;
            program.began = now;
            program.kept_since = None;
            program.waiting_since = None;
        }
        self.unanswered_bytes -= bytes;
        if !program.is_silent {
            self.output.push(replies);
        }
    }

    /// Goes on once all the requests behind the program that has stopped are answered.
    fn end_recall(&mut self, now: Duration) -> SmallVec<[Answer; 1]> {
        let is_whole = |it: &mut Detour| matches!(it, Detour::Recalling { answers, .. } if answers.len() + 1 == self.sent);
        let Some(Detour::Recalling { cause, answers }) = self.detour.take_if(is_whole) else {
            return SmallVec::new();
        };
        let answers = Vec::from_iter(answers.into_iter().zip(self.programs.range(1..)).map(
            |(answer, program)| {
                let mut replies = answer?;
                match Stop::take_from(&mut replies) {
                    None => Ok(replies),
                    Some(Stop { done: 0, .. }) => Err(RequestError::NotExecuted),
                    Some(Stop { done, .. }) => Ok([
                        replies,
                        program.errors(RequestError::NotExecuted, program.commands - done),
                    ]
                    .concat()),
                }
            },
        ));
        // If a later command may have run, the one that has stopped would now run after it.
        if self.sent_as_commands && answers.iter().any(|it| *it != Err(RequestError::NotExecuted)) {
            return [Err(RequestError::NotExecuted)].into_iter().chain(answers).collect();
        }
        self.sent = 0;
        self.sent_max = 1;
        self.follow(cause, now);
        SmallVec::new()
    }

    fn follow(&mut self, cause: Cause, now: Duration) {
        let program = &mut self.programs[0];
        match cause {
            Cause::Interrupted => {}
            Cause::MustWait => self.wait_for(Obstacle::Reservation, now),
            Cause::Offered { until } => {
                program.kept_since = Some(until);
                self.wait_for(Obstacle::Offer, now);
            }
            Cause::MustBeLogged => program.writes = true,
            Cause::Needs(breadth) => program.breadth = breadth,
            Cause::Reserved { id, may_write } => {
                let alone = program.bytes[..program.first_items(1).end].to_vec();
                let reserved = Reserved::new(id, may_write, alone, &self.slow_commands);
                self.detour = Some(Detour::Reserved(reserved.into()));
            }
        }
    }

    fn wait_for(&mut self, obstacle: Obstacle, now: Duration) {
        let waited = now.saturating_sub(*self.programs[0].waiting_since.get_or_insert(now));
        let poll_pause = (waited / POLL_PARTS).clamp(POLL_PAUSE_MIN, RETRY_PAUSE);
        let pause = if self.is_woken { RETRY_PAUSE } else { poll_pause };
        self.detour = Some(Detour::Waiting { obstacle, until: now + pause });
    }

    /// Returns the program's last answer, if this ends it.
    fn on_reservation_end(&mut self, end: End, now: Duration) -> Option<Answer> {
        self.detour = None;
        match end {
            End::Stopped(cause) => self.follow(cause, now),
            End::Lapsed if self.programs[0].lapses < LAPSES_MAX => self.programs[0].lapses += 1,
            End::Lapsed => {
                return self.on_reservation_end(End::Answered(Err(RequestError::NotExecuted)), now);
            }
            End::Answered(Ok(reply)) if self.programs[0].commands > 1 => {
                self.pass_items(1, reply, now)
            }
            End::Answered(answer) => {
                self.sent = 1;
                return Some(answer);
            }
        }
        None
    }

    /// Ends the oldest program.
    pub(super) fn finish(&mut self, answer: Answer, now: Duration) {
        self.sent -= 1;
        for refusal in self.outlet.take_refusals().into_iter().flatten() {
            self.observer.log_refusal(refusal, now);
        }
        let program = self.programs.pop_front().expect("a request is in flight");
        self.unanswered_bytes -= program.size + program.followed_by.len();
        let replies = answer.unwrap_or_else(|error| program.errors(error, program.commands));
        let Program { tally, user, bytes, size, began, .. } = program;
        let (items, streamed_bytes) =
            (&bytes[bytes.len() - size..], std::mem::take(&mut self.streamed_bytes));
        let latency = now.saturating_sub(began);
        self.observer.count_answered(
            Answered { tally, user, items, replies: &replies, streamed_bytes, latency },
            now,
        );
        if !program.is_silent {
            self.output.push(replies);
        }
        self.output.append(program.followed_by);
    }
}
