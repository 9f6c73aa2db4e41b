//! The log lines that tell an operator of a new leader, and of a quorum that goes or returns.

use crate::protocol::{Contact, MemberId};

/// What this member has last logged.
#[derive(Default)]
pub(super) struct News {
    leader: Option<MemberId>,
    /// `None` until this boot has had a quorum.
    has_quorum: Option<bool>,
    leader_changes: u64,
}

impl News {
    /// How many new leaders this boot has seen, with its first.
    pub(super) fn leader_changes(&self) -> u64 {
        self.leader_changes
    }

    /// Logs what has changed. A member without a quorum may be wrong about the leader.
    pub(super) fn follow(&mut self, has_quorum: bool, leader: Option<&Contact>) {
        match (self.has_quorum, has_quorum) {
            (None, false) => return,
            (Some(true), false) => tracing::warn!("lost the quorum"),
            (Some(false), true) => tracing::info!("has a quorum again"),
            _ => {}
        }
        self.has_quorum = Some(has_quorum);
        if let Some(leader) = leader.filter(|leader| has_quorum && self.leader != Some(leader.id)) {
            self.leader = Some(leader.id);
            self.leader_changes += 1;
            tracing::info!(leader = leader.name, "the leader has changed");
        }
    }
}
