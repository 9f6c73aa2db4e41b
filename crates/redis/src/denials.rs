//! What a member has refused its own clients for lack of rights, as ACL LOG shows it. None of it is replicated.

use std::collections::VecDeque;
use std::time::Duration;

use crate::permissions::{Denial, Reason};
use crate::resp::Reply;
use crate::users::User;

/// An entry keeps this much of a key, a channel or a name.
const KEPT_BYTES_MAX: usize = 1024;

/// As in Valkey, a refusal counts in one of the latest entries if that is the same and no older than this.
const GROUPED_ENTRIES: usize = 10;
const GROUPED_TIME: Duration = Duration::from_secs(60);

/// Where a refused command stood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Context {
    Alone,
    Transaction,
    Script,
}

/// One refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) reason: Reason,
    context: Context,
    object: Vec<u8>,
    user: Vec<u8>,
}

impl Refusal {
    pub(crate) fn new(
        Denial { reason, object, .. }: Denial<'_>,
        context: Context,
        user: &str,
    ) -> Self {
        let kept = |bytes: &[u8]| bytes[..bytes.len().min(KEPT_BYTES_MAX)].to_vec();
        Self { reason, context, object: kept(object), user: kept(user.as_bytes()) }
    }
}

/// Equal refusals that came close together.
#[derive(Debug)]
struct Entry {
    id: u64,
    refusal: Refusal,
    count: u64,
    /// The line of CLIENT INFO of the latest client.
    client: String,
    /// Both since the Unix epoch.
    created: Duration,
    updated: Duration,
}

/// The latest refusals, newest first.
#[derive(Debug, Default)]
pub(crate) struct DenialLog {
    entries: VecDeque<Entry>,
    next_id: u64,
}

impl Entry {
    /// Keys and channels are their user's own business.
    fn is_shown_to(&self, viewer: &User) -> bool {
        viewer.is_administrator
            || (self.refusal.user == viewer.name.as_bytes() && self.refusal.reason != Reason::Login)
    }

    fn describe(&self, date: Duration, reply: &mut Reply) {
        let Refusal { reason, context, object, user } = &self.refusal;
        reply.map(10);
        reply.field("count").count(self.count as usize);
        reply.field("reason").bulk(match reason {
            Reason::Login => "auth",
            Reason::Database => "database",
            Reason::Command | Reason::Administering => "command",
            Reason::Key | Reason::Lookup => "key",
            Reason::Channel => "channel",
        });
        reply.field("context").bulk(match context {
            Context::Alone => "toplevel",
            Context::Transaction => "multi",
            Context::Script => "lua",
        });
        reply.field("object").bulk(object);
        reply.field("username").bulk(user);
        let age_millis = date.saturating_sub(self.updated).as_millis();
        reply.field("age-seconds").double(age_millis as f64 / 1000.0);
        reply.field("client-info").bulk(self.client.trim_end());
        reply.field("entry-id").count(self.id as usize);
        reply.field("timestamp-created").integer(self.created.as_millis() as i64);
        reply.field("timestamp-last-updated").integer(self.updated.as_millis() as i64);
    }
}

impl DenialLog {
    pub(crate) fn add(&mut self, refusal: Refusal, client: String, date: Duration) {
        let is_same =
            |it: &Entry| it.refusal == refusal && date.abs_diff(it.updated) <= GROUPED_TIME;
        let same = self.entries.iter().take(GROUPED_ENTRIES).position(is_same);
        let entry = match same.and_then(|at| self.entries.remove(at)) {
            Some(entry) => Entry { count: entry.count + 1, client, updated: date, ..entry },
            None => {
                self.next_id += 1;
                Entry {
                    id: self.next_id - 1,
                    refusal,
                    count: 1,
                    client,
                    created: date,
                    updated: date,
                }
            }
        };
        self.entries.push_front(entry);
    }

    pub(crate) fn truncate(&mut self, length: usize) {
        self.entries.truncate(length);
    }

    pub(crate) fn reset(&mut self, viewer: &User) {
        self.entries.retain(|entry| !entry.is_shown_to(viewer));
    }

    pub(crate) fn show(&self, viewer: &User, count: usize, date: Duration, reply: &mut Reply) {
        let shown =
            Vec::from_iter(self.entries.iter().filter(|it| it.is_shown_to(viewer)).take(count));
        reply.array(shown.len());
        shown.into_iter().for_each(|entry| entry.describe(date, reply));
    }
}
