//! One client's connection, without I/O.

mod about;
mod client;
mod greeting;
mod pipeline;
mod transaction;

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use hedgerow::{Request, RequestError};

pub use self::about::ServerInfo;
use self::client::Client;
pub use self::greeting::{Login, Verdict};
use self::pipeline::Pipeline;
use self::transaction::{Queue, Watches};
use crate::commands::{Command, CommandError, Handler, Outcome, SessionCommand};
use crate::program::{self, Words, push_item};
use crate::resp::{Parser, Reply};
use crate::rules::NO_AUTH;

/// The longest command of a client that has yet to log in, and the most that it may leave unread.
const STRANGER_BYTES_MAX: usize = 16 << 10;
const STRANGER_UNREAD_BYTES_MAX: usize = 256 << 10;

/// Turns a client's bytes into requests for a node, and the node's replies into bytes.
///
/// Append to [`input`](Self::input), submit every [`next_request`](Self::next_request) in order,
/// hand the replies to [`on_reply`](Self::on_reply) in that order, and drain
/// [`output`](Self::output). If there is a [`login`](Self::login), it waits for the verdict.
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

#[derive(Debug)]
struct State {
    client: Client,
    pipeline: Pipeline,
    queue: Option<Queue>,
    watches: Watches,
    /// A WATCH that is unanswered. Nothing after it is read until then.
    watching: Option<Vec<u8>>,
    /// The same for a command that logs in.
    logging_in: Option<Vec<u8>>,
    closing: bool,
}

impl Session {
    /// A session for the member's connection number `id`.
    pub fn new(id: u64, server: Arc<ServerInfo>) -> Self {
        let (pipeline, queue, watches, watching, logging_in, closing) = Default::default();
        let client = Client::new(id, server);
        let state = State { client, pipeline, queue, watches, watching, logging_in, closing };
        Self {
            input: BytesMut::new(),
            parser: Parser::default(),
            partial_bytes: 0,
            giving_up: false,
            state,
        }
    }

    /// Whether to read from the client now.
    pub fn wants_input(&self) -> bool {
        self.state.takes_commands()
    }

    /// Where the client's bytes go.
    pub fn input(&mut self) -> &mut BytesMut {
        &mut self.input
    }

    /// The bytes for the client.
    pub fn output(&mut self) -> &mut BytesMut {
        &mut self.state.pipeline.output
    }

    pub(crate) fn buffers(&mut self) -> (&mut BytesMut, &mut BytesMut) {
        (&mut self.input, &mut self.state.pipeline.output)
    }

    /// Whether the connection must be closed once the requests in flight have been answered.
    pub fn is_closing(&self) -> bool {
        self.state.closing
    }

    /// Whether the client has left so many replies unread that it must be cut off.
    pub(crate) fn is_ignored(&self) -> bool {
        let pipeline = &self.state.pipeline;
        pipeline.is_ignored()
            || (self.is_stranger() && pipeline.output.len() > STRANGER_UNREAD_BYTES_MAX)
    }

    /// Whether the client must log in before it is served.
    pub(crate) fn is_stranger(&self) -> bool {
        self.state.client.must_log_in()
    }

    /// The next request that may be submitted.
    pub fn next_request(&mut self) -> Option<Request> {
        loop {
            self.read_commands();
            let pipeline = &mut self.state.pipeline;
            self.giving_up &= pipeline.unanswered() > 0;
            if !self.giving_up {
                return pipeline.next_request();
            }
            if pipeline.in_flight() > 0 {
                return None;
            }
            pipeline.next_request();
            self.on_reply(Err(RequestError::NotExecuted));
        }
    }

    fn read_commands(&mut self) {
        let (state, mut rest, mut commands) = (&mut self.state, &self.input[..], 0);
        while !rest.is_empty() && state.takes_commands() {
            let before = rest.len();
            match self.parser.next(&mut rest) {
                Ok(Some(item)) => {
                    (commands, self.partial_bytes) = (commands + 1, 0);
                    state.on_command(item);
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
        state.client.count_commands(commands);
        self.input.advance(self.input.len() - rest.len());
        self.parser.release();
    }

    /// What must be judged before the session goes on.
    pub fn login(&self) -> Option<Login> {
        let words = program::items(self.state.logging_in.as_ref()?).next()?;
        let Handler::Session(command) = Command::resolve(&words).ok()?.handler else { return None };
        Login::within(command, &words[1..])
    }

    /// Takes the verdict on the [`login`](Self::login).
    pub fn on_verdict(&mut self, verdict: Verdict) {
        if let Some(item) = self.state.logging_in.take() {
            self.state.client.verdict = Some(verdict);
            self.state.on_command(&item);
        }
    }

    /// Takes the reply to the oldest request that has none yet.
    pub fn on_reply(&mut self, mut result: Result<Vec<u8>, RequestError>) {
        self.giving_up = result.as_ref().is_err_and(|&error| error != RequestError::TooLarge);
        let state = &mut self.state;
        if let Some(item) = state.watching.take_if(|_| state.pipeline.unanswered() == 1) {
            match result.as_ref().map(|reply| reply.strip_prefix(b"+")) {
                Ok(Some(watches)) => {
                    state.watches.add(&item, watches);
                    result = Ok(b"+OK\r\n".to_vec());
                }
                _ => state.watches.broken = true,
            }
        }
        state.pipeline.on_reply(result);
    }
}

impl State {
    fn takes_commands(&self) -> bool {
        !self.closing
            && self.watching.is_none()
            && self.logging_in.is_none()
            && self.pipeline.has_room()
    }

    fn answer(&mut self, write: impl FnOnce(&mut Self, &mut Reply)) {
        let mut reply = Reply::new(self.client.protocol, true);
        write(self, &mut reply);
        self.pipeline.push_reply(reply);
    }

    fn hang_up(&mut self, cause: &dyn std::fmt::Display) {
        self.answer(|_, reply| reply.error(format!("ERR Protocol error: {cause}").as_bytes()));
        self.closing = true;
    }

    fn on_command(&mut self, item: &[u8]) {
        let mut words = Words::new();
        program::take_item(&mut &*item, &mut words);
        let outcome = match Command::resolve(&words) {
            Ok(command) => self.dispatch(command.handler, item, &words[1..]),
            Err(error) => Err(self.refuse(words[0], error)),
        };
        if let Err(error) = outcome {
            self.answer(|_, reply| reply.error(error.text()));
        }
    }

    fn refuse(&mut self, name: &[u8], error: CommandError) -> CommandError {
        // A web page can make a browser send commands to this port, in the body of a request.
        self.closing |= name.eq_ignore_ascii_case(b"POST") || name.eq_ignore_ascii_case(b"Host:");
        if name.eq_ignore_ascii_case(b"EXEC") {
            (self.queue, self.watches) = Default::default();
            let cause = error.text().strip_prefix(b"ERR ").unwrap_or_default();
            return CommandError::quoting(
                "EXECABORT Transaction discarded because of: ",
                cause,
                "",
            );
        }
        if let Some(queue) = &mut self.queue {
            queue.spoiled = true;
        }
        error
    }

    fn dispatch(&mut self, handler: Handler, item: &[u8], args: &[&[u8]]) -> Outcome {
        use SessionCommand::{Auth, Discard, Exec, Hello, Multi, Quit, Reset, Unwatch, Watch};
        let writes = matches!(handler, Handler::Write(_));
        let command = match handler {
            Handler::Session(command) => Some(command),
            Handler::Read(_) | Handler::Write(_) => None,
        };
        if self.client.must_log_in() && !matches!(command, Some(Auth | Hello | Quit | Reset)) {
            self.queue.iter_mut().for_each(|queue| queue.spoiled = true);
            return Err(NO_AUTH);
        }
        let status = match (command, &mut self.queue) {
            (None, None) => {
                self.pipeline.push_item(self.client.caller(), item, writes);
                return Ok(());
            }
            (Some(Exec), Some(_)) => return self.exec(),
            (Some(Watch), None) => return self.watch(item, args),
            (Some(Exec), None) => return Err(CommandError::new("ERR EXEC without MULTI")),
            (Some(Discard), None) => return Err(CommandError::new("ERR DISCARD without MULTI")),
            (Some(Multi), Some(_)) => {
                return Err(CommandError::new("ERR MULTI calls can not be nested"));
            }
            (Some(Watch), Some(_)) => {
                return Err(CommandError::new("ERR WATCH inside MULTI is not allowed"));
            }
            (Some(Multi), None) => {
                self.queue = Some(Queue::default());
                "OK"
            }
            (Some(Discard), Some(_)) | (Some(Unwatch), None) => {
                (self.queue, self.watches) = Default::default();
                "OK"
            }
            (Some(Reset), _) => {
                (self.queue, self.watches) = Default::default();
                self.client.reset();
                "RESET"
            }
            (Some(Quit), _) => {
                self.closing = true;
                "OK"
            }
            (_, Some(queue)) => {
                queue.push(item, &self.watches).inspect_err(|_| queue.spoiled = true)?;
                queue.writes |= writes;
                queue.has_session_commands |= command.is_some();
                "QUEUED"
            }
            (Some(command), None)
                if self.client.verdict.is_none() && Login::within(command, args).is_some() =>
            {
                self.logging_in = Some(item.to_vec());
                return Ok(());
            }
            (Some(command), None) => {
                self.answer(|state, reply| state.run_alone(command, args, reply));
                return Ok(());
            }
        };
        self.answer(|_, reply| reply.status(status));
        Ok(())
    }

    fn run_alone(&mut self, command: SessionCommand, args: &[&[u8]], reply: &mut Reply) {
        if let Err(error) = self.client.run(command, args, reply) {
            reply.error(error.text());
        }
    }

    fn watch(&mut self, item: &[u8], keys: &[&[u8]]) -> Outcome {
        self.watches.check_room(keys)?;
        self.pipeline.end_program();
        self.pipeline.push_item(self.client.caller(), item, false);
        self.watching = Some(item.to_vec());
        Ok(())
    }

    fn exec(&mut self) -> Outcome {
        let (mut queue, watches) =
            (self.queue.take().unwrap_or_default(), std::mem::take(&mut self.watches));
        if queue.spoiled {
            let refusal = "EXECABORT Transaction discarded because of previous errors.";
            return Err(CommandError::new(refusal));
        }
        if watches.broken {
            self.answer(|_, reply| reply.null_array());
            return Ok(());
        }
        let caller = self.client.caller();
        if queue.has_session_commands {
            queue.items = self.answer_session_commands(&queue.items, &watches)?;
        }
        self.pipeline.push_item(caller, &watches.guard(&queue.items), queue.writes);
        self.pipeline.end_program();
        Ok(())
    }

    /// Runs a transaction's session commands here, and puts their replies in their place.
    fn answer_session_commands(
        &mut self,
        items: &[u8],
        watches: &Watches,
    ) -> Result<Vec<u8>, CommandError> {
        let (mut answered, mut item) = (Queue::default(), Vec::new());
        for words in program::items(items) {
            item.clear();
            if let Handler::Session(command) = Command::resolve(&words)?.handler {
                let mut reply = Reply::new(self.client.protocol, true);
                self.run_alone(command, &words[1..], &mut reply);
                push_item(&mut item, &[&b"ECHO"[..], &reply.into_bytes()]);
            } else {
                push_item(&mut item, &words);
            }
            answered.push(&item, watches)?;
        }
        Ok(answered.items)
    }
}
