//! Finding out that a member's disk has gone back in time, as a volume that is restored from a
//! snapshot has. Such a member has forgotten promises, and must not vote.
//!
//! Every message says how far its sender's log was synced. A member keeps the furthest such mark of
//! each voter, logs it with its ordinary writes, and shows it to that voter in heartbeats. A voter
//! that does not find the mark in its own history has been rolled back. After each restart its peers
//! ignore it until it has confirmed the marks that they hold.

use crate::protocol::{MarkReport, MarksByPeer, MemberId, SyncMark};

/// What this member knows of its peers' logs, and they of its own.
#[derive(Debug, Default)]
pub(crate) struct Marks {
    seen: MarksByPeer,
    /// What has gone to the log, which may be less.
    logged: MarksByPeer,
    confirmed: MarksByPeer,
}

impl Marks {
    pub(crate) fn recover(logged: MarksByPeer) -> Self {
        Self { seen: logged.clone(), logged, confirmed: MarksByPeer::new() }
    }

    /// Takes the `mark` of a voter's message. Returns whether its boot is known to have all that the
    /// voter ever synced.
    pub(crate) fn observe(&mut self, voter: MemberId, mark: SyncMark) -> bool {
        let Some(seen) = self.seen.get_mut(&voter) else { return true };
        let is_known_boot = seen.boot == mark.boot;
        if is_known_boot {
            seen.frame = seen.frame.max(mark.frame);
        }
        is_known_boot
    }

    /// Takes the `mark` of a heartbeat that comes from the voter's true disk, and has `confirmed` a mark.
    /// Only so does another boot become the known one, or by an admission.
    pub(crate) fn observe_heartbeat(
        &mut self,
        voter: MemberId,
        mark: SyncMark,
        confirmed: Option<SyncMark>,
    ) {
        let seen = self.seen.entry(voter).or_insert(mark);
        let follows =
            (seen.boot == mark.boot || confirmed == Some(*seen)) && mark.frame > seen.frame;
        if mark.admission > seen.admission || (mark.admission == seen.admission && follows) {
            *seen = mark;
        }
    }

    /// Notes that the `mark` which `peer` has shown is in this member's history.
    pub(crate) fn confirm(&mut self, peer: MemberId, mark: SyncMark) {
        self.confirmed.insert(peer, mark);
    }

    pub(crate) fn report_for(&self, peer: MemberId) -> MarkReport {
        MarkReport {
            seen: self.seen.get(&peer).copied(),
            confirmed: self.confirmed.get(&peer).copied(),
        }
    }

    pub(crate) fn has_unlogged(&self) -> bool {
        self.seen != self.logged
    }

    /// All the marks, for a record that replaces any earlier one.
    pub(crate) fn for_log(&mut self) -> MarksByPeer {
        self.logged.clone_from(&self.seen);
        self.seen.clone()
    }

    pub(crate) fn logged(&self, peer: MemberId) -> Option<SyncMark> {
        self.logged.get(&peer).copied()
    }

    pub(crate) fn forget(&mut self, removed: &[MemberId]) {
        self.seen.retain(|peer, _| !removed.contains(peer));
        self.confirmed.retain(|peer, _| !removed.contains(peer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(boot: u32, frame: u64) -> SyncMark {
        SyncMark { admission: 0, boot, frame }
    }

    /// A member that was rolled back may have written more frames since than it lost.
    #[test]
    fn a_new_boot_is_ignored_and_replaces_no_mark_until_it_confirms_the_one_that_is_held() {
        let (mut marks, voter) = (Marks::default(), MemberId(1));
        marks.observe_heartbeat(voter, mark(7, 80), None);
        assert!(marks.observe(voter, mark(7, 90)));
        for confirmed in [None, Some(mark(7, 49))] {
            marks.observe_heartbeat(voter, mark(8, 500), confirmed);
            assert!(!marks.observe(voter, mark(8, 500)));
        }
        assert_eq!(marks.report_for(voter).seen, Some(mark(7, 90)));
        marks.observe_heartbeat(voter, mark(8, 500), Some(mark(7, 90)));
        assert!(marks.observe(voter, mark(8, 499)));
        assert_eq!(marks.report_for(voter).seen, Some(mark(8, 500)));
    }
}
