//! Counting one connection's commands into its member's statistics and command logs.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use hedgerow_machine::{RequestSummary, SlowRequest};
use smallvec::SmallVec;

use super::ServerInfo;
use crate::commands::{Command, Handler, SessionCommand};
use crate::denials::Refusal;
use crate::item::{self, Words};
use crate::program::Form;
use crate::registry::Mailbox;
use crate::resp::split_replies;
use crate::settings::Number;
use crate::statistics::{Delay, LogKind, Statistics};
use crate::summary::summarize;
use crate::users::UserId;

const REDACTED: &[u8] = b"(redacted)";

/// The commands of a program that have yet to be counted, as runs of one name.
#[derive(Debug, Default)]
pub(super) struct Tally(SmallVec<[(&'static str, u32); 1]>);

impl Tally {
    #[inline]
    pub(super) fn push(&mut self, name: &'static str) {
        match self.0.last_mut() {
            Some((last, count)) if std::ptr::eq(*last, name) => *count += 1,
            _ => self.0.push((name, 1)),
        }
    }

    /// Takes off the first `count`.
    pub(super) fn split_off(&mut self, mut count: u32) -> Self {
        let mut first = Self::default();
        for (name, own) in &mut self.0 {
            let taken = count.min(*own);
            (count, *own) = (count - taken, *own - taken);
            first.0.extend((taken > 0).then_some((*name, taken)));
        }
        self.0.retain(|(_, own)| *own > 0);
        first
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().flat_map(|&(name, count)| std::iter::repeat_n(name, count as usize))
    }
}

/// Commands that have been answered together.
pub(super) struct Answered<'a> {
    pub(super) tally: Tally,
    pub(super) user: UserId,
    pub(super) items: &'a [u8],
    pub(super) replies: &'a [u8],
    /// What has been streamed before `replies`, which may then start amid one.
    pub(super) streamed_bytes: usize,
    pub(super) latency: Duration,
}

/// A command's words without its secrets.
pub(super) fn redacted<'a>(command: &Command, words: &[&'a [u8]]) -> Words<'a> {
    let shown = match command.handler {
        Handler::Session(SessionCommand::Auth) => 1,
        Handler::Session(SessionCommand::Hello) => words
            .iter()
            .position(|it| it.eq_ignore_ascii_case(b"AUTH"))
            .map_or(words.len(), |at| at + 1),
        _ if matches!(command.name, "acl|setuser" | "config|set") => 3,
        _ if command.name == "acl|dryrun" => 4,
        _ => words.len(),
    };
    words.iter().enumerate().map(|(at, &word)| if at < shown { word } else { REDACTED }).collect()
}

/// One connection's way to the statistics.
#[derive(Clone, Debug)]
pub(super) struct Observer {
    pub(super) server: Arc<ServerInfo>,
    pub(super) mailbox: Arc<Mailbox>,
}

/// From which time or size on commands go into each log.
#[derive(Clone, Copy)]
struct Thresholds {
    time: Duration,
    request_bytes: usize,
    reply_bytes: usize,
}

impl Thresholds {
    fn of(statistics: &Statistics) -> Self {
        let bytes = |number| usize::try_from(statistics.settings[number]).unwrap_or(usize::MAX);
        Self {
            time: statistics.sessions_slow_threshold().unwrap_or(Duration::MAX),
            request_bytes: bytes(Number::LargeRequestBytes),
            reply_bytes: bytes(Number::LargeReplyBytes),
        }
    }
}

impl Observer {
    /// Counts a command that the session has answered itself, has queued, or will see to in several steps.
    pub(super) fn count_own(&self, command: &Command, error: Option<&[u8]>) {
        let mut statistics = self.server.registry.statistics();
        statistics.count_calls(command.name, 1, Duration::ZERO, Duration::ZERO);
        if let Some(text) = error {
            statistics.counts.commands.entry(command.name).or_default().failed += 1;
            statistics.count_error(text);
        }
    }

    pub(super) fn count_refusal(&self, command: Option<&Command>, text: &[u8]) {
        let mut statistics = self.server.registry.statistics();
        command
            .into_iter()
            .for_each(|it| statistics.counts.commands.entry(it.name).or_default().rejected += 1);
        statistics.count_error(text);
    }

    #[cold]
    pub(super) fn log_refusal(&self, refusal: Refusal, now: Duration) {
        let (client, date) = (self.mailbox.profile().line(now), self.server.date(now));
        self.server.registry.statistics().log_refusal(refusal, client, date);
    }

    pub(super) fn count_answered(&self, answered: Answered<'_>, now: Duration) {
        let Answered { tally, items, replies, streamed_bytes, latency, .. } = &answered;
        // Most replies have no line that starts like an error, and need not be taken apart.
        let may_have_errors = *streamed_bytes == 0
            && memchr::memchr_iter(b'-', replies).any(|at| at == 0 || replies[at - 1] == b'\n');
        let mut errors = Vec::new();
        if may_have_errors {
            let names = tally.names().map(Some).chain(std::iter::repeat(None));
            errors.extend(
                split_replies(replies)
                    .zip(names)
                    .filter_map(|(reply, name)| Some((reply.strip_prefix(b"-")?, name))),
            );
        }
        let share = *latency / tally.0.iter().map(|(_, count)| count).sum::<u32>().max(1);
        let mut statistics = self.server.registry.statistics();
        tally
            .0
            .iter()
            .for_each(|&(name, count)| statistics.count_calls(name, count, *latency, share));
        for (text, name) in errors {
            name.into_iter()
                .for_each(|name| statistics.counts.commands.entry(name).or_default().failed += 1);
            statistics.count_error(text);
        }
        if tally.0.is_empty() {
            return;
        }
        if statistics.is_delay(*latency) {
            statistics.note_delay(Delay {
                second: self.server.date(now).as_secs(),
                millis: latency.as_millis() as u64,
            });
        }
        let thresholds = Thresholds::of(&statistics);
        drop(statistics);
        if share >= thresholds.time
            || items.len() >= thresholds.request_bytes
            || replies.len() + streamed_bytes >= thresholds.reply_bytes
        {
            self.log_each(&answered, share, thresholds, now);
        }
    }

    #[cold]
    fn log_each(
        &self,
        answered: &Answered<'_>,
        duration: Duration,
        thresholds: Thresholds,
        now: Duration,
    ) {
        let Answered { user, items, replies, streamed_bytes, latency, .. } = *answered;
        let streamed = (streamed_bytes > 0).then_some(streamed_bytes + replies.len());
        let own_sizes = split_replies(replies).map(<[u8]>::len).take_while(|_| streamed.is_none());
        let reply_sizes = streamed.into_iter().chain(own_sizes).chain(std::iter::repeat(0));
        let (began, client) =
            (UNIX_EPOCH + self.server.date(now).saturating_sub(latency), self.mailbox.identity());
        for (words, reply_bytes) in item::split(items).zip(reply_sizes) {
            let request_bytes = words.iter().map(|word| word.len()).sum();
            let entries = [
                (LogKind::Slow, duration >= thresholds.time, 0),
                (LogKind::LargeRequest, request_bytes >= thresholds.request_bytes, request_bytes),
                (LogKind::LargeReply, reply_bytes >= thresholds.reply_bytes, reply_bytes),
            ];
            for (kind, _, bytes) in entries.into_iter().filter(|(_, is_due, _)| *is_due) {
                let summary = match (Form::of(&words), Command::resolve(&words)) {
                    (Form::Command, Ok(command)) => {
                        RequestSummary::default().shown_to(user, &redacted(command, &words))
                    }
                    _ => summarize(
                        crate::program::Caller { user, ..Default::default() },
                        &item::encode(&words),
                    ),
                };
                let log = self.server.registry.statistics().log(kind).clone();
                log.keep(SlowRequest {
                    id: 0,
                    began,
                    duration,
                    bytes,
                    summary,
                    client: client.clone(),
                });
            }
        }
    }
}
