//! The state of an import that follows another server. Until it ends, no other connection may write, and nothing
//! expires or is evicted, as on a replica of that server.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::database::Hold;
use super::{ConnectionId, KeySet, Keyspace, Millis};

/// The import that may write.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Follower {
    /// What the importer calls this run of itself. It may change connections until another run has begun.
    pub(crate) run: Vec<u8>,
    /// Requests that an earlier connection still has in flight are refused, so none can undo a later one.
    pub(crate) connection: ConnectionId,
    /// It grows with each connection of the run, so that no earlier one can take its place back.
    pub(crate) attempt: i64,
    /// How far the source's clock is ahead. The dates in the follower's later programs are by that clock.
    pub(crate) skew: Millis,
    /// Whatever the importer must remember together with the data, such as its offset.
    pub(crate) notes: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Keyspace {
    pub(crate) fn set_follower(&mut self, follower: Option<Follower>) {
        self.metadata.follower = follower.map(Arc::new);
        self.follow_reservations();
    }

    /// Holds every key since the beginning of time, if there is a follower. It must come before any other hold.
    pub(super) fn leave_expiry_to_source(&mut self) {
        let is_following = self.metadata.follower.is_some();
        for db in self.databases.iter_mut() {
            db.is_following = is_following;
            db.holds
                .extend(is_following.then(|| Hold { keys: KeySet::EVERYTHING.into(), since: 0 }));
        }
    }
}
