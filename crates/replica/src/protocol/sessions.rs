//! Which signed requests have run. It is replicated, so each runs once and in its session's order.

use std::collections::BTreeMap;

use hedgerow_consensus::LogPosition;
use serde::{Deserialize, Serialize};

use super::ids::{ClientId, SessionId};
use super::signed_request::RequestLabel;

/// Beyond this many for one key, the one that was idle longest is forgotten.
const SESSIONS_MAX: usize = 1024;

/// How far one client process has come.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Session {
    last_sequence: u64,
    used_at: LogPosition,
}

/// The sessions that share one client key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ClientSessions {
    sessions: BTreeMap<SessionId, Session>,
    /// The highest that was forgotten. None up to it may begin, or its signed requests could run again.
    floor: SessionId,
}

/// Every client key's sessions. A key that is revoked stays, in case it is admitted again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sessions(BTreeMap<ClientId, ClientSessions>);

impl Sessions {
    /// What a new session must be above, if this one can never run a signed request again.
    pub(crate) fn floor_over(&self, client: ClientId, session: SessionId) -> Option<SessionId> {
        let known = self.0.get(&client)?;
        (session <= known.floor && !known.sessions.contains_key(&session)).then_some(known.floor)
    }

    fn last_sequence(&self, label: &RequestLabel) -> u64 {
        let session = self.0.get(&label.client).and_then(|it| it.sessions.get(&label.session));
        session.map_or(0, |session| session.last_sequence)
    }

    /// Whether it has run, or never will.
    pub(crate) fn is_past(&self, label: &RequestLabel) -> bool {
        label.sequence <= self.last_sequence(label)
            || self.floor_over(label.client, label.session).is_some()
    }

    pub(crate) fn is_next(&self, label: &RequestLabel) -> bool {
        !self.is_past(label) && (!label.follows || label.sequence - 1 == self.last_sequence(label))
    }

    pub(crate) fn on_run(&mut self, label: &RequestLabel, used_at: LogPosition) {
        let ClientSessions { sessions, floor } = self.0.entry(label.client).or_default();
        if sessions.len() == SESSIONS_MAX && !sessions.contains_key(&label.session) {
            let (&idle, _) = sessions.iter().min_by_key(|(_, it)| it.used_at).expect("it is full");
            sessions.remove(&idle);
            *floor = idle.max(*floor);
        }
        sessions.insert(label.session, Session { last_sequence: label.sequence, used_at });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_that_is_forgotten_cannot_be_played_again() {
        let mut sessions = Sessions::default();
        let first = RequestLabel { client: ClientId(7), session: 1, sequence: 1, follows: true };
        for session in 1..=SESSIONS_MAX as u64 + 1 {
            assert!(sessions.is_next(&RequestLabel { session: session.into(), ..first }));
            sessions.on_run(&RequestLabel { session: session.into(), ..first }, session);
        }
        assert!(!sessions.is_next(&first) && sessions.floor_over(first.client, 1) == Some(1));
        assert!(sessions.is_next(&RequestLabel { session: 2, sequence: 2, ..first }));
    }
}
