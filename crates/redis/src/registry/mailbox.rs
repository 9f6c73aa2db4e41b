//! What reaches one session from the rest of its member.

use std::sync::{Mutex, MutexGuard, OnceLock};
use std::task::Waker;

use bytes::Bytes;
use hedgerow_machine::memory::{Charge, Identity, MemoryBudget};

use super::profile::Profile;
use super::{Activity, lock};
use crate::events::UNREAD_BYTES_MAX;
use crate::output::Output;

/// Logs keep this much of a client's name.
const SHOWN_NAME_CHARS_MAX: usize = 128;

/// What has come for a connection, other than replies.
#[derive(Debug, Default)]
pub(crate) struct Mail {
    messages: Output,
    /// The messages that came before a transaction which subscribes or unsubscribes, and so precede its reply.
    before_transaction: Output,
    /// What must come after the replies to all the commands that it has sent so far.
    after_replies: Output,
    /// Shows at once who holds the messages, which may be long before the session takes them.
    pub(crate) share: Option<Charge>,
    /// A read whose keys are tracked may be unanswered.
    pub(crate) awaits_tracked_read: bool,
    /// Its blocked command must be tried again.
    pub(crate) is_woken: bool,
    /// Another client has ended its wait.
    pub(crate) unblocking: Option<Unblocking>,
    pub(crate) is_cut_off: bool,
    /// Another member has gone, which Sentinel clients should hear.
    pub(crate) has_switch: bool,
    /// Its user has been changed, removed or replaced.
    pub(crate) has_user_changed: bool,
}

/// How CLIENT UNBLOCK ends a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unblocking {
    Timeout,
    Error,
}

impl Mail {
    pub(crate) fn take_messages(&mut self) -> Option<Output> {
        self.take(|mail| &mut mail.messages)
    }

    pub(crate) fn take_before_transaction(&mut self) -> Option<Output> {
        self.take(|mail| &mut mail.before_transaction)
    }

    pub(super) fn on_transaction(&mut self) {
        self.before_transaction.append(std::mem::take(&mut self.messages));
    }

    pub(crate) fn take_after_replies(&mut self) -> Option<Output> {
        self.take(|mail| &mut mail.after_replies)
    }

    #[inline]
    fn take(&mut self, queue: fn(&mut Self) -> &mut Output) -> Option<Output> {
        let taken = (!queue(self).is_empty()).then(|| std::mem::take(queue(self)))?;
        self.update_share();
        Some(taken)
    }

    fn add(&mut self, queue: fn(&mut Self) -> &mut Output, pieces: &[Bytes]) {
        let bytes: usize = pieces.iter().map(Bytes::len).sum();
        self.is_cut_off |= queue(self).len() + bytes > UNREAD_BYTES_MAX;
        if !self.is_cut_off {
            pieces.iter().for_each(|piece| queue(self).share(piece));
            self.update_share();
        }
    }

    fn update_share(&mut self) {
        let shared_bytes = [&self.messages, &self.before_transaction, &self.after_replies]
            .map(|it| it.held().shared)
            .iter()
            .sum();
        self.share.iter_mut().for_each(|share| share.set(shared_bytes));
    }

    pub(super) fn interrupt(&mut self, activity: Activity) {
        match activity {
            Activity::Waiting => self.is_woken = true,
            Activity::Listening | Activity::Tracking => self.is_cut_off = true,
        }
    }
}

/// What the rest of the member shares with one session.
#[derive(Debug)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    profile: Mutex<Profile>,
    /// Woken whenever mail comes.
    pub(crate) waker: OnceLock<Waker>,
    /// What the messages in it count against.
    pub(super) memory: MemoryBudget,
}

impl Mailbox {
    pub(crate) fn new(id: u64, memory: MemoryBudget) -> Self {
        let profile = Profile { id, ..Profile::default() }.into();
        Self { mail: Mutex::default(), profile, waker: OnceLock::new(), memory }
    }

    pub(crate) fn mail(&self) -> MutexGuard<'_, Mail> {
        lock(&self.mail)
    }

    pub(crate) fn profile(&self) -> MutexGuard<'_, Profile> {
        lock(&self.profile)
    }

    /// What the member's logs call the connection.
    pub(crate) fn identity(&self) -> Identity {
        let profile = self.profile();
        Identity {
            address: profile.peer.to_string(),
            name: profile.choices.name.chars().take(SHOWN_NAME_CHARS_MAX).collect(),
        }
    }

    pub(crate) fn deliver(&self, change: impl FnOnce(&mut Mail)) {
        change(&mut self.mail());
        self.waker.get().inspect(|waker| waker.wake_by_ref());
    }

    /// Sends the pieces of a message that others may get too.
    pub(super) fn send(&self, pieces: &[Bytes]) {
        self.deliver(|mail| mail.add(|it| &mut it.messages, pieces));
    }

    pub(super) fn send_after_replies(&self, piece: Bytes) {
        self.deliver(|mail| mail.add(|it| &mut it.after_replies, &[piece]));
    }

    pub(crate) fn kill(&self) {
        self.deliver(|mail| mail.is_cut_off = true);
    }
}
