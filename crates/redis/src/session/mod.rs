//! One client's connection, without I/O.

mod about;
mod client;
mod command_logs;
mod config;
mod connections;
mod dispatch;
mod exec;
mod filters;
mod greeting;
mod info;
mod monitoring;
mod observer;
mod pipeline;
mod reserved;
mod rights;
mod scripts;
mod sentinel;
mod server_commands;
mod tracking;
mod transaction;
mod uploads;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use hedgerow_machine::memory::{Account, Charge};
use hedgerow_machine::{Request, RequestError};

pub use self::about::{ProcessUsage, ServerInfo, System};
use self::client::Client;
pub use self::greeting::{Login, Verdict};
use self::pipeline::Pipeline;
use self::transaction::{Queue, SentTransaction, Watches};
use self::waiting::{Blocked, Listener};
use crate::commands::{Command, Handler};
use crate::events::UNREAD_BYTES_MAX;
use crate::item;
use crate::output::{HeldBytes, Output};
use crate::program::{LOGGED_ITEM_BYTES_MAX, Progress};
use crate::rdb::Dataset;
use crate::registry::Address;
use crate::registry::Usage;
use crate::resp::Parser;

/// A blocked client is read this much further, so that its leaving is noticed.
const READ_AHEAD_BYTES_MAX: usize = 1 << 20;

/// The longest command of a client that has yet to log in, and the most that it may leave unread.
const STRANGER_BYTES_MAX: usize = 16 << 10;
const STRANGER_UNREAD_BYTES_MAX: usize = 256 << 10;

/// What has been sent to a client that says nothing is counted in steps of this size.
const UNCOUNTED_BYTES_MAX: u64 = 64 << 10;

/// Turns a client's bytes into requests for a node, and the node's replies into bytes.
///
/// Append to [`input`](Self::input), submit every [`next_request`](Self::next_request) in order,
/// hand the replies to [`on_reply`](Self::on_reply) in that order, and drain
/// [`output`](Self::output). If there is a [`login`](Self::login), it waits for the verdict.
/// Look for requests again when the keyspace has changed, and at the [`alarm`](Self::alarm).
#[derive(Debug)]
pub struct Session {
    input: BytesMut,
    parser: Parser,
    /// How much the parser has taken of the command that it is in.
    partial_bytes: usize,
    /// A request has timed out. The commands behind it have waited as long, and fail with it.
    giving_up: bool,
    state: State,
}

/// A command after which nothing is read until it has been answered.
#[derive(Debug)]
enum Hold {
    Watch(Vec<u8>),
    Login(Vec<u8>),
    Block(Blocked),
    Subscribe {
        is_new: bool,
    },
    /// A SENTINEL command, which is answered once the member is known to have a quorum.
    Sentinel {
        item: Vec<u8>,
        needs_health: bool,
    },
    /// A CONFIG GET, which is answered once the member is known to have the latest settings.
    Settings(Vec<u8>),
    /// A change of settings or of users.
    Change,
    /// A command that has not been sent, since its user is paused.
    Pause {
        item: Vec<u8>,
        until: Duration,
    },
    /// A transaction with session commands, or with watches that may be in doubt.
    Exec(Box<SentTransaction>),
    Upload,
    Sync,
}

/// All of a session but its input.
#[derive(Debug)]
struct State {
    client: Client,
    pipeline: Pipeline,
    queue: Option<Queue>,
    watches: Watches,
    hold: Option<Hold>,
    /// The whole of the command that is being seen to, if that is too large for the log.
    upload: Option<Arc<Vec<u8>>>,
    listener: Option<Listener>,
    /// What SYNC has asked for.
    dataset: Option<Box<Dataset>>,
    /// Other connections see it as of the last [`show_usage`](Self::show_usage).
    usage: Usage,
    now: Duration,
    has_time: bool,
    closing: bool,
    is_cut_off: bool,
}

impl Session {
    /// A session for the member's connection number `id`.
    pub fn new(id: u64, server: Arc<ServerInfo>) -> Self {
        server.registry.slow_commands().server.get_or_init(|| Box::new(Arc::downgrade(&server)));
        let (parser, client) = (Parser::new(server.item_limit()), Client::new(id, server));
        let pipeline = Pipeline::new(id, client.observer());
        let state = State {
            client,
            pipeline,
            queue: None,
            watches: Watches::default(),
            hold: None,
            upload: None,
            listener: None,
            dataset: None,
            usage: Usage::default(),
            now: Duration::ZERO,
            has_time: false,
            closing: false,
            is_cut_off: false,
        };
        Self { input: BytesMut::new(), parser, partial_bytes: 0, giving_up: false, state }
    }

    /// Tells the connection's addresses, for CLIENT to show.
    pub fn set_addresses(&mut self, local: Address, peer: Address) {
        let mut profile = self.state.client.mailbox.profile();
        (profile.local, profile.peer) = (local, peer);
    }

    /// Opens the account that this connection's memory counts against.
    pub fn open_account(&self) -> Account {
        let Client { server, mailbox, .. } = &self.state.client;
        // The mailbox holds the account in turn.
        let weak_mailbox = Arc::downgrade(mailbox);
        let account = server
            .memory
            .open(move || weak_mailbox.upgrade().map(|it| it.identity()).unwrap_or_default());
        self.state.pipeline.outlet.charge_to(Charge::own(&account));
        mailbox.mail().share = Some(Charge::share(&account));
        account
    }

    /// About the memory that it holds.
    pub fn held_bytes(&self) -> HeldBytes {
        let State { pipeline, queue, watches, hold, .. } = &self.state;
        let output = pipeline.output.held();
        let held_item = match hold {
            Some(
                Hold::Watch(item)
                | Hold::Login(item)
                | Hold::Settings(item)
                | Hold::Sentinel { item, .. }
                | Hold::Pause { item, .. },
            ) => item.len(),
            Some(Hold::Block(blocked)) => blocked.held_bytes(),
            Some(Hold::Exec(sent)) => sent.held_bytes(),
            _ => 0,
        };
        let requests =
            self.input.capacity() + self.parser.bytes() + held_item + pipeline.request_bytes();
        let upload = self.state.upload.as_ref().map_or(0, |it| it.len());
        let transaction = queue.as_ref().map_or(0, |it| it.items.len()) + watches.held_bytes();
        HeldBytes { own: requests + upload + transaction + output.own, ..output }
    }

    /// Has `waker` woken whenever an event has come for this session. Only the first call counts.
    pub fn wake_on_events(&self, waker: Waker) {
        self.state.pipeline.outlet.waker.get_or_init(|| waker.clone());
        self.state.client.mailbox.waker.get_or_init(|| waker);
    }

    /// Tells the time since the member started.
    pub fn set_time(&mut self, now: Duration) {
        self.state.now = now;
        if !std::mem::replace(&mut self.state.has_time, true) {
            self.state.usage.active_at = now;
            self.state.client.mailbox.profile().opened_at = Some(now);
            self.state.show_usage();
        }
    }

    /// When a command that waits next needs a request, or an idle connection must be closed.
    pub fn alarm(&self) -> Option<Duration> {
        let pause_end =
            if let Some(Hold::Pause { until, .. }) = self.state.hold { Some(until) } else { None };
        let alarms = [
            self.state.next_attempt(),
            self.state.pipeline.alarm(),
            pause_end,
            self.state.idle_deadline(),
        ];
        alarms.into_iter().flatten().min()
    }

    /// Whether nothing but replies would be lost if the connection closed now, and some would.
    pub fn only_reads(&self) -> bool {
        self.input.is_empty() && self.state.pipeline.only_reads()
    }

    /// Whether to read from the client now.
    pub fn wants_input(&self) -> bool {
        self.state.takes_commands()
            || (self.is_blocked() && self.input.len() < READ_AHEAD_BYTES_MAX)
    }

    /// Whether a command waits for an element, for reserved keys, or for a pause to end.
    pub fn is_blocked(&self) -> bool {
        self.state.is_resting() || self.state.pipeline.alarm().is_some() || self.state.is_paused()
    }

    /// Ends a blocked command without a reply, so that it takes nothing for a client that has gone.
    pub fn abandon_wait(&mut self) {
        let is_blocking = matches!(self.state.hold, Some(Hold::Block(_)));
        if self.state.is_resting()
            || self.state.is_paused()
            || (is_blocking && self.state.pipeline.abandon_wait())
        {
            (self.state.hold, self.state.closing) = (None, true);
        }
    }

    /// Where the client's bytes go.
    pub fn input(&mut self) -> &mut BytesMut {
        &mut self.input
    }

    /// The bytes for the client.
    pub fn output(&mut self) -> &mut Output {
        &mut self.state.pipeline.output
    }

    /// Both [`input`](Self::input) and [`output`](Self::output).
    pub fn buffers(&mut self) -> (&mut BytesMut, &mut Output) {
        (&mut self.input, &mut self.state.pipeline.output)
    }

    /// Whether the connection must be closed once the requests in flight have been answered.
    pub fn is_closing(&self) -> bool {
        self.state.closing
    }

    /// What must be sent as an RDB file after all other output, before the connection is closed.
    pub fn take_dataset(&mut self) -> Option<Dataset> {
        let mut dataset = *self.state.dataset.take()?;
        dataset.is_only_functions = self.state.client.replication.wants_only_functions;
        Some(dataset)
    }

    /// Why the connection must be closed at once, if it must.
    pub fn cut_off(&self) -> Option<&'static str> {
        let State { client, pipeline, listener, is_cut_off, .. } = &self.state;
        let gets_messages = listener.is_some() || client.is_monitor;
        let is_ignored = pipeline.is_ignored()
            || (gets_messages && pipeline.output.len() > UNREAD_BYTES_MAX)
            || (self.is_stranger() && pipeline.output.len() > STRANGER_UNREAD_BYTES_MAX);
        match is_ignored {
            true => Some("it left too much unread"),
            false if pipeline.is_broken => Some("its command failed amid a long reply"),
            false => is_cut_off.then_some(
                "it was killed, may have missed messages, or gets them as a user that is gone",
            ),
        }
    }

    /// Whether the client must log in before it is served.
    pub fn is_stranger(&self) -> bool {
        self.state.client.must_log_in()
    }

    /// Adds what a worker has streamed so far to the output.
    pub fn collect_streamed(&mut self) {
        self.state.pipeline.collect_streamed();
    }

    /// The next request that may be submitted.
    pub fn next_request(&mut self) -> Option<Request> {
        self.state.collect_mail();
        self.state.retry_if_due();
        self.state.resume_if_paused();
        self.state.closing |= self.input.is_empty()
            && self.state.idle_deadline().is_some_and(|it| it <= self.state.now);
        if *self.state.pipeline.output.sent_bytes() >= UNCOUNTED_BYTES_MAX {
            self.state.count_traffic(0, 0);
        }
        loop {
            self.read_commands();
            let State { pipeline, client, now, hold, listener, .. } = &mut self.state;
            self.giving_up &= pipeline.unanswered() > 0;
            if !self.giving_up {
                let may_stream = hold.is_none() && listener.is_none();
                return pipeline.next_request(*now, client.mailbox.waker.get(), may_stream);
            }
            if pipeline.in_flight() > 0 {
                return None;
            }
            pipeline.next_request(*now, None, false);
            self.finish_program(Err(RequestError::NotExecuted));
        }
    }

    fn read_commands(&mut self) {
        if self.input.is_empty() {
            return;
        }
        let (state, mut rest) = (&mut self.state, &self.input[..]);
        let commands_before = state.usage.commands;
        state.usage.active_at = state.now;
        while !rest.is_empty() && state.takes_commands() {
            let before = rest.len();
            match self.parser.next(&mut rest) {
                Ok(Some(item)) if item.len() > LOGGED_ITEM_BYTES_MAX => {
                    self.partial_bytes = 0;
                    state.on_upload(self.parser.take_request());
                }
                Ok(Some(item)) => {
                    self.partial_bytes = 0;
                    state.on_new_command(item);
                }
                Ok(None) => {
                    self.partial_bytes += before - rest.len();
                    if self.partial_bytes + rest.len() > STRANGER_BYTES_MAX
                        && state.client.must_log_in()
                    {
                        state.hang_up(&"unauthenticated request length");
                    }
                    break;
                }
                Err(cause) => state.hang_up(&cause),
            }
        }
        let taken = self.input.len() - rest.len();
        self.input.advance(taken);
        state.usage.input_bytes = self.input.len() + self.parser.bytes();
        state.usage.input_room = self.input.capacity() - self.input.len();
        if taken > 0 {
            state.count_traffic(state.usage.commands - commands_before, taken as u64);
        }
        self.parser.release();
    }

    /// Whether the registry must be [told who is healthy](crate::ConnectionRegistry::follow_health) before the next
    /// reply. It says so once for each command that needs that.
    pub fn take_need_for_health(&mut self) -> bool {
        match &mut self.state.hold {
            Some(Hold::Sentinel { needs_health, .. }) => std::mem::take(needs_health),
            _ => false,
        }
    }

    /// What must be judged before the session goes on.
    pub fn login(&self) -> Option<Login> {
        let Some(Hold::Login(item)) = &self.state.hold else { return None };
        let words = item::split(item).next()?;
        let Handler::Session(command) = Command::resolve(&words).ok()?.handler else { return None };
        Login::within(command, &words[1..])
    }

    /// Takes the verdict on the [`login`](Self::login).
    pub fn on_verdict(&mut self, verdict: Verdict) {
        if let Some(Hold::Login(item)) = self.state.hold.take_if(|it| matches!(it, Hold::Login(_)))
        {
            self.state.client.verdict = Some(verdict);
            self.state.on_command(&item);
            self.state.client.verdict = None;
        }
    }

    /// Takes the reply to the oldest request that has none yet.
    pub fn on_reply(&mut self, result: Result<Vec<u8>, RequestError>) {
        self.giving_up = false;
        for result in self.state.pipeline.on_answer(result, self.state.now) {
            self.finish_program(result);
        }
    }

    fn finish_program(&mut self, mut result: Result<Vec<u8>, RequestError>) {
        self.giving_up = result.as_ref().is_err_and(|&error| error != RequestError::TooLarge);
        let (state, reply) = (&mut self.state, result.as_deref().ok());
        if let (Some(user), Some(reply)) = (state.pipeline.oldest_user(), reply) {
            state.client.log_out_if_refused(user, reply);
        }
        // Those that know Sentinel look for another member only when their connection closes.
        state.closing |= self.giving_up && state.client.server.has_sentinel_clients.load(Relaxed);
        let is_held = |hold: &mut Hold| {
            state.pipeline.unanswered() == 1 && !matches!(hold, Hold::Login(_) | Hold::Pause { .. })
        };
        let is_refusal = reply.is_some_and(|it| it.starts_with(b"-"));
        let is_shown = match (state.hold.take_if(is_held), reply) {
            (Some(Hold::Watch(item)), _) => {
                match reply.and_then(Progress::decode) {
                    Some(Progress::Watching(watches)) => {
                        state.watches.add(&item, watches);
                        state.show_usage();
                        result = Ok(b"+OK\r\n".to_vec());
                    }
                    _ => state.watches.broken = true,
                }
                true
            }
            (Some(Hold::Block(blocked)), _) => state.on_attempt(blocked, reply),
            (Some(Hold::Subscribe { is_new }), _) => state.on_subscribed(is_new, reply),
            (Some(Hold::Exec(sent)), _) => state.on_transaction(sent, reply),
            (Some(Hold::Upload), _) => {
                state.end_upload();
                true
            }
            (Some(Hold::Sync), Some(_)) if !is_refusal => {
                state.dataset = state.pipeline.outlet.take_dataset().map(Box::new);
                state.closing = true;
                false
            }
            // Without a quorum it gets the settings that this member last knew.
            (Some(Hold::Settings(item)), _) if !is_refusal => {
                reply.into_iter().for_each(|reply| state.client.server.registry.on_settings(reply));
                state.answer_held(&item);
                false
            }
            // They take an error as final, and a closed connection as a reason to ask the next.
            (Some(Hold::Sentinel { .. }), None) => false,
            (Some(Hold::Sentinel { item, .. }), _) if !is_refusal => {
                state.answer_held(&item);
                false
            }
            _ => true,
        };
        state.pipeline.finish(if is_shown { result } else { Ok(Vec::new()) }, state.now);
        state.usage.active_at = state.now;
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.count_traffic(0, 0);
    }
}

impl State {
    fn is_paused(&self) -> bool {
        matches!(self.hold, Some(Hold::Pause { .. }))
    }

    /// When the setting `timeout` closes the connection, unless something happens first.
    fn idle_deadline(&self) -> Option<Duration> {
        let is_idle = || {
            let gets_messages = self.listener.is_some() || self.client.is_monitor;
            !gets_messages
                && !self.closing
                && self.hold.is_none()
                && self.pipeline.unanswered() == 0
        };
        Some(
            self.usage.active_at
                + self.client.server.registry.idle_time_max().filter(|_| is_idle())?,
        )
    }

    /// Counts what has been read, and what has been sent since the last call.
    fn count_traffic(&mut self, commands: u64, received_bytes: u64) {
        let sent_bytes = std::mem::take(self.pipeline.output.sent_bytes());
        self.usage.received_bytes += received_bytes;
        self.usage.sent_bytes += sent_bytes;
        self.show_usage();
        self.client.server.gauges.commands.fetch_add(commands, Relaxed);
        let mut statistics = self.client.server.registry.statistics();
        statistics.latest_time = statistics.latest_time.max(self.now);
        statistics.counts.received_bytes += received_bytes;
        statistics.counts.sent_bytes += sent_bytes;
        statistics.command_rate.add(commands, self.now);
        statistics.input_rate.add(received_bytes, self.now);
        statistics.output_rate.add(sent_bytes, self.now);
    }

    /// Brings up to date what CLIENT LIST shows of this connection.
    fn show_usage(&mut self) {
        self.client.mailbox.profile().usage = Usage {
            queued: self.queue.as_ref().map(|it| it.count),
            queued_bytes: self.queue.as_ref().map_or(0, |it| it.items.len()),
            watched_keys: self.watches.len(),
            request_bytes: self.pipeline.request_bytes(),
            output_bytes: self.pipeline.output.len(),
            ..self.usage
        };
    }

    fn takes_commands(&self) -> bool {
        !self.closing && self.hold.is_none() && self.pipeline.has_room()
    }
}
