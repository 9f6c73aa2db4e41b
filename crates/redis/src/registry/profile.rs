//! What a member's other connections can see of one.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Activity;
use crate::keyspace::DbIndex;
use crate::resp::Protocol;
use crate::users::UserId;

/// What a connection has chosen for itself. A transaction that does not run takes its choices back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    pub(crate) name: String,
    pub(crate) db: DbIndex,
    pub(crate) protocol: Protocol,
    pub(crate) library_name: String,
    pub(crate) library_version: String,
    pub(crate) is_read_only: bool,
    pub(crate) is_no_evict: bool,
    pub(crate) is_no_touch: bool,
    pub(crate) follows_redirects: bool,
}

/// What a session holds and has done, as of its latest command.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Since the member started.
    pub(crate) active_at: Duration,
    pub(crate) last_command: Option<&'static str>,
    pub(crate) commands: u64,
    pub(crate) received_bytes: u64,
    pub(crate) sent_bytes: u64,
    /// The commands since MULTI, and their size.
    pub(crate) queued: Option<usize>,
    pub(crate) queued_bytes: usize,
    pub(crate) watched_keys: usize,
    pub(crate) input_bytes: usize,
    pub(crate) input_room: usize,
    pub(crate) request_bytes: usize,
    pub(crate) output_bytes: usize,
}

/// How a connection has its keys tracked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TrackingProfile {
    pub(crate) redirect: Option<u64>,
    pub(crate) is_broadcast: bool,
    pub(crate) is_redirect_broken: bool,
}

/// All that CLIENT LIST shows of a connection.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profile {
    pub(crate) id: u64,
    pub(crate) peer: Address,
    pub(crate) local: Address,
    /// Since the member started.
    pub(crate) opened_at: Option<Duration>,
    pub(crate) user: Option<String>,
    pub(crate) user_id: UserId,
    pub(crate) choices: Choices,
    /// Whether it is on each kind of [`Activity`].
    pub(super) activities: [bool; 3],
    /// To how many channels, patterns and shard channels it listens.
    pub(crate) subscriptions: [usize; 3],
    pub(crate) tracking: Option<TrackingProfile>,
    pub(crate) is_monitor: bool,
    pub(crate) usage: Usage,
}

/// One end of a connection.
#[derive(Clone, Debug, Default)]
pub enum Address {
    /// That of a session without a socket.
    #[default]
    Unknown,
    /// A host's address and a port.
    Tcp(SocketAddr),
    /// The path of the server's socket, for both ends.
    Unix(Arc<str>),
}

impl Address {
    pub(crate) fn tcp(&self) -> Option<SocketAddr> {
        if let Self::Tcp(address) = self { Some(*address) } else { None }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => Ok(()),
            Self::Tcp(address) => address.fmt(out),
            Self::Unix(path) => write!(out, "{path}:0"),
        }
    }
}

impl Profile {
    pub(crate) fn user(&self) -> &str {
        self.user.as_deref().unwrap_or("default")
    }

    pub(crate) fn is_on(&self, activity: Activity) -> bool {
        self.activities[activity as usize]
    }

    pub(crate) fn age_seconds(&self, now: Duration) -> u64 {
        now.saturating_sub(self.opened_at.unwrap_or(now)).as_secs()
    }

    pub(crate) fn idle_seconds(&self, now: Duration) -> u64 {
        now.saturating_sub(self.usage.active_at).as_secs()
    }

    pub(crate) fn flags(&self) -> String {
        let flags = [
            ('O', self.is_monitor),
            ('P', self.is_on(Activity::Listening)),
            ('x', self.usage.queued.is_some()),
            ('b', self.is_on(Activity::Waiting)),
            ('t', self.tracking.is_some()),
            ('R', self.tracking.is_some_and(|it| it.is_redirect_broken)),
            ('B', self.tracking.is_some_and(|it| it.is_broadcast)),
            ('U', matches!(self.peer, Address::Unix(_))),
            ('r', self.choices.is_read_only),
            ('e', self.choices.is_no_evict),
            ('T', self.choices.is_no_touch),
        ];
        let letters = String::from_iter(
            flags.into_iter().filter_map(|(letter, is_set)| is_set.then_some(letter)),
        );
        if letters.is_empty() { "N".into() } else { letters }
    }

    pub(crate) fn capabilities(&self) -> &str {
        if self.choices.follows_redirects { "r" } else { "" }
    }

    /// Its line in CLIENT LIST.
    pub(crate) fn line(&self, now: Duration) -> String {
        let Self { id, subscriptions: [sub, psub, ssub], .. } = self;
        let Choices { name, db, library_name, library_version, .. } = &self.choices;
        let Usage {
            commands,
            received_bytes,
            sent_bytes,
            queued_bytes,
            watched_keys,
            input_bytes,
            input_room,
            request_bytes,
            output_bytes,
            ..
        } = self.usage;
        let Self { peer, local, .. } = self;
        let (age, idle, flags, capa) =
            (self.age_seconds(now), self.idle_seconds(now), self.flags(), self.capabilities());
        let multi = self.usage.queued.map_or(-1, |count| count as i64);
        let redirect = self.tracking.map_or(-1, |it| it.redirect.unwrap_or(0) as i64);
        let total_bytes = input_bytes + input_room + request_bytes + queued_bytes + output_bytes;
        let (command, user, resp) =
            (self.usage.last_command.unwrap_or("NULL"), self.user(), self.choices.protocol as u8);
        let events = if output_bytes > 0 { "rw" } else { "r" };
        // A session has no descriptor of its own, and no fixed buffer for replies.
        format!(
            "id={id} addr={peer} laddr={local} fd=-1 name={name} age={age} idle={idle} flags={flags} capa={capa} db={db} \
             sub={sub} psub={psub} ssub={ssub} multi={multi} watch={watched_keys} qbuf={input_bytes} qbuf-free={input_room} \
             argv-mem={request_bytes} multi-mem={queued_bytes} rbs=0 rbp=0 obl=0 oll={} omem={output_bytes} \
             tot-mem={total_bytes} events={events} cmd={command} user={user} redir={redirect} resp={resp} \
             lib-name={library_name} lib-ver={library_version} tot-net-in={received_bytes} tot-net-out={sent_bytes} \
             tot-cmds={commands}\n",
            u8::from(output_bytes > 0)
        )
    }
}
