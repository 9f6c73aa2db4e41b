//! Which parcels have run. It is replicated, so each runs once and in its session's order.

use std::collections::BTreeMap;

use hedgerow_consensus::Position;
use serde::{Deserialize, Serialize};

use super::ClientId;
use super::parcel::{Label, SessionId};

/// Beyond this many for one key, the one that was idle longest is forgotten.
pub(super) const SESSIONS_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Session {
    last_sequence: u64,
    used_at: Position,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct OfClient {
    sessions: BTreeMap<SessionId, Session>,
    /// The highest that was forgotten. None up to it may begin, or its parcels could run again.
    floor: SessionId,
}

/// A key that is revoked stays, in case it is admitted again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sessions(BTreeMap<ClientId, OfClient>);

impl Sessions {
    /// What a new session must be above, if this one can never run a parcel again.
    pub(crate) fn floor_over(&self, client: ClientId, session: SessionId) -> Option<SessionId> {
        let known = self.0.get(&client)?;
        (session <= known.floor && !known.sessions.contains_key(&session)).then_some(known.floor)
    }

    fn last_sequence(&self, label: &Label) -> u64 {
        let session = self.0.get(&label.client).and_then(|it| it.sessions.get(&label.session));
        session.map_or(0, |session| session.last_sequence)
    }

    /// Whether it has run, or never will.
    pub(crate) fn is_past(&self, label: &Label) -> bool {
        label.sequence <= self.last_sequence(label)
            || self.floor_over(label.client, label.session).is_some()
    }

    pub(super) fn is_next(&self, label: &Label) -> bool {
        !self.is_past(label) && (!label.follows || label.sequence - 1 == self.last_sequence(label))
    }

    pub(super) fn on_run(&mut self, label: &Label, used_at: Position) {
        let OfClient { sessions, floor } = self.0.entry(label.client).or_default();
        if sessions.len() == SESSIONS_MAX && !sessions.contains_key(&label.session) {
            let (&idle, _) = sessions.iter().min_by_key(|(_, it)| it.used_at).expect("it is full");
            sessions.remove(&idle);
            *floor = idle.max(*floor);
        }
        sessions.insert(label.session, Session { last_sequence: label.sequence, used_at });
    }
}
