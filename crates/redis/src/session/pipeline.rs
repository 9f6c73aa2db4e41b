//! Keeps one connection's order while several of its requests are in flight.
//!
//! A read behind an unanswered write travels in the lane too, and a write waits for the reads
//! before it to clear their barrier. So the requests in flight are all of one kind, and the node
//! answers each kind in order.

use std::collections::VecDeque;

use hedgerow_machine::{Request, RequestError};

use crate::output::Output;
use crate::program::{self, Caller};
use crate::resp::Reply;
use crate::users::UserId;

/// A program takes no more commands beyond this size.
const PROGRAM_BYTES: usize = 64 << 10;

/// The connection is not read while this many programs, or this many bytes, are unanswered.
const UNANSWERED_MAX: usize = 256;
const UNANSWERED_BYTES_MAX: usize = 8 << 20;

/// A client that leaves this many bytes of replies unread is cut off. Waiting for it instead
/// would deadlock clients that write a whole pipeline before they read.
const UNREAD_BYTES_MAX: usize = 1 << 30;

/// A request that has no reply yet.
#[derive(Debug)]
struct Program {
    /// Taken when it is sent.
    bytes: Vec<u8>,
    /// Who it runs as.
    user: UserId,
    size: usize,
    commands: usize,
    writes: bool,
    /// The session's own replies that come next.
    followed_by: Vec<u8>,
}

/// One connection's unanswered requests, and its output.
#[derive(Debug, Default)]
pub(super) struct Pipeline {
    programs: VecDeque<Program>,
    /// How many of `programs` are in flight.
    sent: usize,
    sent_as_commands: bool,
    /// Whether the last program may take more commands.
    extendable: bool,
    unanswered_bytes: usize,
    pub(super) output: Output,
}

impl Pipeline {
    pub(super) fn has_room(&self) -> bool {
        self.programs.len() < UNANSWERED_MAX
            && self.unanswered_bytes < UNANSWERED_BYTES_MAX
            && !self.is_ignored()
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

    /// Who the oldest unanswered request runs as.
    pub(super) fn oldest_user(&self) -> Option<UserId> {
        self.programs.front().map(|program| program.user)
    }

    /// Adds a reply that needs no request.
    pub(super) fn push_reply(&mut self, reply: Reply) {
        let bytes = reply.into_bytes();
        match self.programs.back_mut() {
            Some(last) => {
                last.followed_by.extend_from_slice(&bytes);
                self.unanswered_bytes += bytes.len();
            }
            None => self.output.push(bytes),
        }
        self.end_program();
    }

    pub(super) fn push_item(&mut self, caller: Caller, item: &[u8], writes: bool) {
        let fits = |last: &Program| last.size + item.len() <= PROGRAM_BYTES;
        if !(self.extendable && self.programs.back().is_some_and(fits)) {
            let mut bytes = Vec::with_capacity(item.len() + 64);
            program::push_header(&mut bytes, caller);
            let (user, followed_by) = (caller.user, Vec::new());
            self.programs.push_back(Program {
                bytes,
                user,
                size: 0,
                commands: 0,
                writes,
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
    }

    pub(super) fn push_alone(&mut self, caller: Caller, item: &[u8], writes: bool) {
        self.end_program();
        self.push_item(caller, item, writes);
        self.end_program();
    }

    pub(super) fn end_program(&mut self) {
        self.extendable = false;
    }

    pub(super) fn next_request(&mut self) -> Option<Request> {
        let is_last = self.sent + 1 == self.programs.len();
        let next = self.programs.get_mut(self.sent)?;
        if self.sent == 0 {
            self.sent_as_commands = next.writes;
        } else if next.writes && !self.sent_as_commands {
            return None;
        }
        self.sent += 1;
        self.extendable &= !is_last;
        let bytes = std::mem::take(&mut next.bytes);
        Some(if self.sent_as_commands { Request::Command(bytes) } else { Request::Query(bytes) })
    }

    /// Takes the reply to the oldest request.
    pub(super) fn on_reply(&mut self, result: Result<Vec<u8>, RequestError>) {
        self.sent -= 1;
        let program = self.programs.pop_front().expect("a request is in flight");
        self.unanswered_bytes -= program.size + program.followed_by.len();
        match result {
            Ok(replies) => self.output.push(replies),
            Err(error) => {
                // Clients retry on CLUSTERDOWN, so it is only for what can never take effect.
                let (code, error) = match error {
                    RequestError::OutcomeUnknown if program.writes => ("UNKNOWN", error),
                    RequestError::OutcomeUnknown | RequestError::NotExecuted => {
                        ("CLUSTERDOWN", RequestError::NotExecuted)
                    }
                    other => ("ERR", other),
                };
                let line = format!("-{code} {error}\r\n");
                self.output.push(line.repeat(program.commands).into());
            }
        }
        self.output.push(program.followed_by);
    }
}
