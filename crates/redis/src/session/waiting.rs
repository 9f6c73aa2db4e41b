//! A connection's side of blocking commands and subscriptions.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Hold, State};
use crate::budget::Budget;
use crate::commands::{Command, Handler, SessionCommand};
use crate::error::{CommandError, Outcome};
use crate::events::confirm_subscription;
use crate::keyspace::registrations::Scope;
use crate::permissions::SWITCH_CHANNEL;
use crate::program::{Attempt, Progress};
use crate::registry::{Activity, RegistrationGuard, Unblocking};
use crate::resp::Protocol;
use crate::{glob, item};

/// A proxy asks again after a quarter of the time that it has waited, within these bounds.
const POLL_PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(200)];

/// A listener hears of switches through this many of its patterns.
const SWITCH_PATTERNS_MAX: usize = 16;

/// On the sentinel port it may have this many topics of each kind, each of this many bytes.
const SENTINEL_TOPICS_MAX: usize = 256;

/// A command that may block, until it has its reply.
#[derive(Debug)]
pub(super) struct Blocked {
    guard: RegistrationGuard,
    item: Vec<u8>,
    began: Duration,
    /// Whether its keys are tracked, which each attempt must renew.
    is_cached: bool,
    /// Known once the keyspace has read the command.
    deadline: Option<Duration>,
    /// When its latest attempt came back empty, unless another is under way.
    resting_since: Option<Duration>,
    /// How another client has ended its wait, if one has.
    unblocking: Option<Unblocking>,
}

impl Blocked {
    /// The keyspace holds its keys too.
    pub(super) fn held_bytes(&self) -> usize {
        3 * self.item.len()
    }
}

/// A connection that subscribes, or is about to.
#[derive(Debug)]
pub(super) struct Listener {
    guard: RegistrationGuard,
    /// Its subscriptions that take in `+switch-master`: the patterns, and `None` for the channel itself.
    switch_topics: BTreeSet<Option<Vec<u8>>>,
    /// Its channels, patterns and shard channels on the sentinel port, of which the keyspace knows nothing.
    sentinel_topics: [BTreeSet<Vec<u8>>; 3],
}

impl Listener {
    fn follow_switch_topics(&mut self, command: &Command, names: &[&[u8]]) {
        let budget = Budget::default();
        let topics = names.iter().filter_map(|&name| match command.name {
            "subscribe" | "unsubscribe" => (name == SWITCH_CHANNEL).then_some(None),
            "psubscribe" | "punsubscribe" => (glob::matches((name, SWITCH_CHANNEL), 0, &budget)
                == Ok(true))
            .then(|| Some(name.to_vec())),
            _ => None,
        });
        match command.name {
            "subscribe" | "psubscribe" => self
                .switch_topics
                .extend(topics.take(SWITCH_PATTERNS_MAX.saturating_sub(self.switch_topics.len()))),
            "unsubscribe" | "punsubscribe" if names.is_empty() => {
                self.switch_topics.retain(|it| it.is_some() == (command.name == "unsubscribe"))
            }
            _ => topics.for_each(|topic| _ = self.switch_topics.remove(&topic)),
        }
    }
}

impl State {
    /// Attempts are programs of their own, so that their replies come alone.
    fn attempt(&mut self, attempt: Attempt, item: &[u8], is_cached: bool) {
        if is_cached
            && let Some(words) = item::split(item).next()
            && let Ok(command) = Command::resolve(&words)
        {
            self.client.track_keys(command, &words);
        }
        self.pipeline.push_alone(self.client.caller(), &attempt.at(item), true);
    }

    pub(super) fn block(&mut self, command: &Command, item: &[u8], words: &[&[u8]]) {
        self.client.count_reads(command, words);
        let is_cached = self.client.may_cache(command);
        self.client.mailbox.mail().unblocking = None;
        let guard = self.client.register(Activity::Waiting);
        guard.rest_on(self.client.user());
        self.attempt(Attempt { registration: guard.registration, is_last: false }, item, is_cached);
        let (item, began) = (item.to_vec(), self.now);
        self.hold = Some(Hold::Block(Blocked {
            guard,
            item,
            began,
            is_cached,
            deadline: None,
            resting_since: None,
            unblocking: None,
        }));
    }

    /// Returns whether `reply` is for the client.
    pub(super) fn on_attempt(&mut self, mut blocked: Blocked, reply: Option<&[u8]>) -> bool {
        match reply.map(Progress::decode) {
            Some(Some(Progress::Waiting { timeout, retry })) => {
                blocked.deadline =
                    (timeout > 0).then(|| blocked.began + Duration::from_millis(timeout as u64));
                blocked.item = if retry.is_empty() { blocked.item } else { retry };
                blocked.resting_since = Some(self.now);
                self.hold = Some(Hold::Block(blocked));
                return false;
            }
            Some(_) => {
                blocked.guard.settle();
                let is_empty = matches!(reply, Some(b"*-1\r\n" | b"_\r\n"));
                if is_empty && blocked.unblocking == Some(Unblocking::Error) {
                    self.answer(|_, reply| {
                        reply.error(b"UNBLOCKED client unblocked via CLIENT UNBLOCK")
                    });
                    return false;
                }
            }
            None => {}
        }
        true
    }

    /// When the blocked command is tried again, unless it is woken first.
    pub(super) fn next_attempt(&self) -> Option<Duration> {
        let Some(Hold::Block(Blocked { began, deadline, resting_since: Some(since), .. })) =
            self.hold
        else {
            return None;
        };
        let poll = since + ((since - began) / 4).clamp(POLL_PAUSES[0], POLL_PAUSES[1]);
        deadline
            .into_iter()
            .chain((!self.client.server.registry.has_keyspace()).then_some(poll))
            .min()
    }

    pub(super) fn is_resting(&self) -> bool {
        matches!(self.hold, Some(Hold::Block(Blocked { resting_since: Some(_), .. })))
    }

    pub(super) fn retry_if_due(&mut self) {
        if !self.is_resting() {
            return;
        }
        let (is_woken, unblocking) = {
            let mut mail = self.client.mailbox.mail();
            (std::mem::take(&mut mail.is_woken), mail.unblocking.take())
        };
        let is_due = is_woken
            || unblocking.is_some()
            || self.next_attempt().is_some_and(|at| at <= self.now);
        if let Some(Hold::Block(mut blocked)) = self.hold.take_if(|_| is_due) {
            blocked.unblocking = unblocking;
            let is_last = unblocking.is_some() || blocked.deadline.is_some_and(|it| it <= self.now);
            self.attempt(
                Attempt { registration: blocked.guard.registration, is_last },
                &blocked.item,
                blocked.is_cached,
            );
            blocked.resting_since = None;
            self.hold = Some(Hold::Block(blocked));
        }
    }

    /// Its listener, which now rests on its user too.
    fn listen(&mut self) -> Result<&mut Listener, CommandError> {
        if !self.client.server.registry.has_keyspace() {
            return Err(CommandError::new(
                "ERR a proxy cannot subscribe, since no quorum signs messages",
            ));
        }
        let listener = self.listener.get_or_insert_with(|| Listener {
            guard: self.client.register(Activity::Listening),
            switch_topics: BTreeSet::new(),
            sentinel_topics: Default::default(),
        });
        listener.guard.rest_on(self.client.user());
        Ok(listener)
    }

    /// SUBSCRIBE, UNSUBSCRIBE and their kin.
    pub(super) fn subscribe(&mut self, command: &Command, item: &[u8], names: &[&[u8]]) -> Outcome {
        let is_new = self.listener.is_none();
        let listener = self.listen()?;
        listener.follow_switch_topics(command, names);
        let registration = listener.guard.registration;
        if self.client.is_on_sentinel_port() {
            return self.subscribe_to_sentinel(command.name, names);
        }
        self.attempt(Attempt { registration, is_last: false }, item, false);
        self.hold = Some(Hold::Subscribe { is_new });
        Ok(())
    }

    /// What a transaction needs for such a command.
    pub(super) fn attempt_in_transaction(
        &mut self,
        command: &Command,
    ) -> Result<Attempt, CommandError> {
        if command.name == "ssubscribe" || self.client.is_on_sentinel_port() {
            let name = command.name.to_uppercase();
            return Err(format!("ERR {name} isn't allowed for a DENY BLOCKING client").into());
        }
        Ok(Attempt { registration: self.listen()?.guard.registration, is_last: false })
    }

    /// Takes the `items` that such a transaction has run. An event has brought the counts of its subscriptions.
    pub(super) fn on_subscribing_transaction(&mut self, items: &[u8]) {
        if let Some(messages) = self.client.mailbox.mail().take_before_transaction() {
            self.pipeline.output.append(messages);
        }
        for words in item::split(items) {
            if let (Ok(command), Some(listener)) = (Command::resolve(&words), &mut self.listener)
                && matches!(command.handler, Handler::Session(SessionCommand::Subscribe))
            {
                listener.follow_switch_topics(command, &words[1..]);
            }
        }
        let is_over = self.client.mailbox.profile().subscriptions == [0; 3];
        if let Some(listener) = self.listener.take_if(|_| is_over) {
            listener.guard.settle();
        }
    }

    /// Closes a connection of which nobody knows what it listens to.
    pub(super) fn forget_subscriptions(&mut self) {
        (self.listener, self.closing) = (None, true);
    }

    /// A sentinel has only its own events, and not the messages of applications. So any user may listen to anything there.
    fn subscribe_to_sentinel(&mut self, command: &'static str, names: &[&[u8]]) -> Outcome {
        let Some(mut listener) = self.listener.take() else { return Ok(()) };
        let (scope, leaves) = (Scope::of(command) as usize, command.contains("unsub"));
        let topics = &mut listener.sentinel_topics;
        let fits = topics[scope].len() + names.len() <= SENTINEL_TOPICS_MAX
            && names.iter().all(|it| it.len() <= SENTINEL_TOPICS_MAX);
        let mut chosen: Vec<Option<Vec<u8>>> = match names {
            [] => topics[scope].iter().cloned().map(Some).collect(),
            _ if leaves || fits => names.iter().map(|&name| Some(name.into())).collect(),
            _ => Vec::new(),
        };
        chosen.extend((leaves && chosen.is_empty()).then_some(None));
        for topic in chosen {
            topic.iter().for_each(|it| {
                _ = if leaves { topics[scope].remove(it) } else { topics[scope].insert(it.clone()) }
            });
            let [channels, patterns, shard_channels] = topics.each_ref().map(BTreeSet::len);
            let count =
                if scope == Scope::Shard as usize { shard_channels } else { channels + patterns };
            self.answer(|_, reply| confirm_subscription(command, topic.as_deref(), count, reply));
        }
        let counts = topics.each_ref().map(BTreeSet::len);
        self.client.mailbox.profile().subscriptions = counts;
        self.listener = (counts != [0; 3]).then_some(listener);
        (leaves || fits)
            .then_some(())
            .ok_or(CommandError::new("ERR a sentinel takes 256 topics of 256 bytes"))
    }

    /// Returns whether `reply` is for the client. The confirmations come by mail.
    pub(super) fn on_subscribed(&mut self, is_new: bool, reply: Option<&[u8]>) -> bool {
        let progress = reply.map(Progress::decode);
        let is_over = match progress {
            Some(Some(Progress::Listening(counts))) => {
                self.client.mailbox.profile().subscriptions = counts;
                counts == [0; 3]
            }
            Some(_) => is_new,
            None => {
                self.forget_subscriptions();
                false
            }
        };
        if let Some(listener) = self.listener.take_if(|_| is_over) {
            listener.guard.settle();
        }
        !matches!(progress, Some(Some(_)))
    }

    /// Messages wait while a subscription is unanswered, so that its confirmation follows the
    /// replies to earlier commands.
    pub(super) fn collect_mail(&mut self) {
        match &self.hold {
            Some(Hold::Subscribe { .. }) => return,
            Some(Hold::Exec(sent)) if sent.attempt.is_some() => return,
            _ => {}
        }
        let mut mail = self.client.mailbox.mail();
        self.is_cut_off |= mail.is_cut_off;
        mail.awaits_tracked_read &= self.pipeline.has_unanswered();
        if let Some(messages) = mail.take_messages() {
            self.pipeline.output.append(messages);
        }
        let after_replies = mail.take_after_replies();
        let has_switch = std::mem::take(&mut mail.has_switch);
        let has_user_changed = std::mem::take(&mut mail.has_user_changed);
        drop(mail);
        // It may have stopped listening since they were sent, and would take them for replies.
        let expects_messages = self.client.protocol() == Protocol::Resp3
            || self.listener.is_some()
            || self.client.is_monitor;
        if let Some(messages) = after_replies.filter(|_| expects_messages) {
            self.pipeline.push_after_replies(messages);
        }
        if has_user_changed {
            self.client.follow_user();
        }
        for pattern in self.listener.iter().filter(|_| has_switch).flat_map(|it| &it.switch_topics)
        {
            let (mut message, switch) = (self.client.reply(), self.client.switch(self.now));
            let heading: &[&[u8]] = match pattern {
                Some(pattern) => &[b"pmessage", pattern],
                None => &[b"message"],
            };
            message.push(heading.len() + 2);
            heading
                .iter()
                .chain(&[SWITCH_CHANNEL, switch.as_bytes()])
                .for_each(|it| message.bulk(it));
            self.pipeline.output.push(message.into_bytes());
        }
    }
}
