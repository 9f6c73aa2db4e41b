//! A connection's side of blocking commands and subscriptions.

use std::time::Duration;

use super::{Hold, State};
use crate::error::{CommandError, Outcome};
use crate::program::{Attempt, Progress};
use crate::registry::{Activity, RegistrationGuard};

/// A proxy asks again after a quarter of the time that it has waited, within these bounds.
const POLL_PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(200)];

const SWITCH_CHANNEL: &[u8] = b"+switch-master";

/// A command that may block, until it has its reply.
#[derive(Debug)]
pub(super) struct Blocked {
    guard: RegistrationGuard,
    item: Vec<u8>,
    began: Duration,
    /// Known once the keyspace has read the command.
    deadline: Option<Duration>,
    /// When its latest attempt came back empty, unless another is under way.
    resting_since: Option<Duration>,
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
    pub(super) hears_switches: bool,
}

impl State {
    /// Attempts are programs of their own, so that their replies come alone.
    fn attempt(&mut self, attempt: Attempt, item: &[u8]) {
        self.pipeline.push_alone(self.client.caller(), &attempt.at(item), true);
    }

    pub(super) fn block(&mut self, item: &[u8]) {
        let guard = self.client.register(Activity::Waiting);
        guard.rest_on(self.client.user());
        self.attempt(Attempt { registration: guard.registration, is_last: false }, item);
        let (item, began) = (item.to_vec(), self.now);
        self.hold =
            Some(Hold::Block(Blocked { guard, item, began, deadline: None, resting_since: None }));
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
            Some(_) => blocked.guard.settle(),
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
        let is_woken = std::mem::take(&mut self.client.mailbox.mail().is_woken);
        let is_due = is_woken || self.next_attempt().is_some_and(|at| at <= self.now);
        if let Some(Hold::Block(mut blocked)) = self.hold.take_if(|_| is_due) {
            let is_last = blocked.deadline.is_some_and(|it| it <= self.now);
            self.attempt(
                Attempt { registration: blocked.guard.registration, is_last },
                &blocked.item,
            );
            blocked.resting_since = None;
            self.hold = Some(Hold::Block(blocked));
        }
    }

    /// SUBSCRIBE, UNSUBSCRIBE and their kin.
    pub(super) fn subscribe(&mut self, item: &[u8], names: &[&[u8]]) -> Outcome {
        if !self.client.server.registry.has_keyspace() {
            return Err(CommandError::new(
                "ERR a proxy cannot subscribe, since no quorum signs messages",
            ));
        }
        let is_new = self.listener.is_none();
        let listener = self.listener.get_or_insert_with(|| Listener {
            guard: self.client.register(Activity::Listening),
            hears_switches: false,
        });
        listener.hears_switches |= names.contains(&SWITCH_CHANNEL);
        listener.guard.rest_on(self.client.user());
        let registration = listener.guard.registration;
        self.attempt(Attempt { registration, is_last: false }, item);
        self.hold = Some(Hold::Subscribe { is_new });
        Ok(())
    }

    /// Returns whether `reply` is for the client. The confirmations come by mail.
    pub(super) fn on_subscribed(&mut self, is_new: bool, reply: Option<&[u8]>) -> bool {
        let progress = reply.map(Progress::decode);
        let is_over = match progress {
            Some(Some(Progress::Listening(listens))) => !listens,
            Some(_) => is_new,
            // Nobody knows what it listens to now.
            None => {
                (self.listener, self.closing) = (None, true);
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
        if matches!(self.hold, Some(Hold::Subscribe { .. })) {
            return;
        }
        let mut mail = self.client.mailbox.mail();
        self.is_cut_off |= mail.is_cut_off;
        if mail.has_messages() {
            self.pipeline.output.append(mail.take_messages());
        }
        let has_switch = std::mem::take(&mut mail.has_switch);
        let revoked_user = mail.revoked_user.take();
        drop(mail);
        self.client.is_revoked |=
            revoked_user.is_some_and(|id| id != 0 && id == self.client.user());
        if has_switch && self.listener.as_ref().is_some_and(|it| it.hears_switches) {
            let mut message = self.client.reply();
            message.push(3);
            [b"message", SWITCH_CHANNEL, self.client.switch().as_bytes()]
                .iter()
                .for_each(|it| message.bulk(it));
            self.pipeline.output.push(message.into_bytes());
        }
    }
}
