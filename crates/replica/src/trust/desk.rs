//! Where each session's receipts go.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::Instant;

use super::ClientId;
use super::parcel::{SessionId, UNANSWERED_MAX};

/// A client says hello several times a second.
const SILENCE_MAX: Duration = Duration::from_secs(30);

/// For each client key.
const LISTENERS_MAX: usize = 4096;

/// The driver's name for a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineId(pub u64);

#[derive(Debug, Default)]
pub(crate) struct Desk(BTreeMap<ClientId, BTreeMap<SessionId, (LineId, Instant)>>);

impl Desk {
    pub(crate) const RECEIPTS_PER_HELLO_MAX: usize = UNANSWERED_MAX;

    pub(crate) fn listen(
        &mut self,
        client: ClientId,
        session: SessionId,
        line: LineId,
        now: Instant,
    ) {
        let listeners = self.0.entry(client).or_default();
        if !listeners.contains_key(&session) {
            listeners.retain(|_, (other, heard)| *other != line && now - *heard < SILENCE_MAX);
        }
        if listeners.len() < LISTENERS_MAX || listeners.contains_key(&session) {
            listeners.insert(session, (line, now));
        }
    }

    pub(crate) fn line_of(&self, client: ClientId, session: SessionId) -> Option<LineId> {
        Some(self.0.get(&client)?.get(&session)?.0)
    }
}
