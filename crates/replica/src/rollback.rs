//! Finding out that a member's disk has gone back in time, as a volume that is restored from a
//! snapshot has. Such a member has forgotten promises, and must not vote.
//!
//! Every message says how far its sender's log was synced. A member keeps the furthest such mark of
//! each voter, logs it with its ordinary writes, and shows it to that voter in heartbeats. A voter
//! that does not find the mark in its own history has been rolled back. After each restart its peers
//! ignore it until it has confirmed the marks that they hold.

use std::collections::{BTreeMap, VecDeque};

use hedgerow_consensus::WriteId;
use serde::{Deserialize, Serialize};

use crate::PeerId;
use crate::wire::encode;

/// A mark from before this many restarts cannot be checked, and is believed.
const BOOTS_MAX: usize = 1024;

/// Drawn at each start. Incarnations would not do, since a disk that is rolled back repeats them.
pub(crate) type BootId = u32;

/// A point in a member's history: that boot had synced its log up to that frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyncMark {
    pub(crate) boot: BootId,
    /// The frame's number, which goes on rising from boot to boot.
    pub frame: u64,
}

impl SyncMark {
    /// As it stands at the start of every message.
    pub fn to_bytes(self) -> Vec<u8> {
        encode(&self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Boot {
    id: BootId,
    first_frame: u64,
}

/// Which boot wrote which frames of this member's log, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Boots(VecDeque<Boot>);

impl Boots {
    pub(crate) fn begin(&mut self, id: BootId, first_frame: u64) {
        if self.0.len() == BOOTS_MAX {
            self.0.pop_front();
        }
        self.0.push_back(Boot { id, first_frame });
    }

    /// The mark of this boot, once it has `synced` that write.
    pub(crate) fn mark(&self, synced: WriteId) -> SyncMark {
        SyncMark { boot: self.0.back().expect("this boot has begun").id, frame: synced.0 }
    }

    /// Whether `mark` is in the history of a log that has `synced` that write.
    pub(crate) fn contains(&self, mark: SyncMark, synced: WriteId) -> bool {
        let writer = self.0.iter().rfind(|boot| boot.first_frame <= mark.frame);
        mark.frame <= synced.0 && writer.map_or(self.0.len() == BOOTS_MAX, |it| it.id == mark.boot)
    }
}

pub(crate) type MarksByPeer = BTreeMap<PeerId, SyncMark>;

/// The part of a heartbeat that checks for a rollback, in both directions.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct MarkReport {
    /// The furthest mark that the sender has seen of the receiver.
    pub(crate) seen: Option<SyncMark>,
    /// The latest mark that the receiver has shown the sender, who found it in its history.
    pub(crate) confirmed: Option<SyncMark>,
}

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
    pub(crate) fn observe(&mut self, voter: PeerId, mark: SyncMark) -> bool {
        let Some(seen) = self.seen.get_mut(&voter) else { return true };
        let is_known_boot = seen.boot == mark.boot;
        if is_known_boot {
            seen.frame = seen.frame.max(mark.frame);
        }
        is_known_boot
    }

    /// The same for a heartbeat that comes from the voter's true disk, and has `confirmed` a mark.
    /// Only so does another boot become the known one.
    pub(crate) fn observe_heartbeat(
        &mut self,
        voter: PeerId,
        mark: SyncMark,
        confirmed: Option<SyncMark>,
    ) {
        let seen = self.seen.entry(voter).or_insert(mark);
        if (seen.boot == mark.boot || confirmed == Some(*seen)) && mark.frame > seen.frame {
            *seen = mark;
        }
    }

    /// Notes that the `mark` which `peer` has shown is in this member's history.
    pub(crate) fn confirm(&mut self, peer: PeerId, mark: SyncMark) {
        self.confirmed.insert(peer, mark);
    }

    pub(crate) fn report_for(&self, peer: PeerId) -> MarkReport {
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

    pub(crate) fn logged(&self, peer: PeerId) -> Option<SyncMark> {
        self.logged.get(&peer).copied()
    }

    pub(crate) fn forget(&mut self, removed: &[PeerId]) {
        self.seen.retain(|peer, _| !removed.contains(peer));
        self.confirmed.retain(|peer, _| !removed.contains(peer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(boot: BootId, frame: u64) -> SyncMark {
        SyncMark { boot, frame }
    }

    #[test]
    fn a_mark_is_in_the_history_only_if_that_very_boot_synced_that_frame() {
        let mut boots = Boots::default();
        boots.begin(7, 1);
        boots.begin(8, 50);
        let contains = |mark| boots.contains(mark, WriteId(60));
        assert!([mark(7, 1), mark(7, 49), mark(8, 50), mark(8, 60)].into_iter().all(contains));
        assert!(![mark(7, 50), mark(8, 61), mark(9, 55), mark(9, 0)].into_iter().any(contains));
    }

    /// A member that was rolled back may have written more frames since than it lost.
    #[test]
    fn a_new_boot_is_ignored_and_replaces_no_mark_until_it_confirms_the_one_that_is_held() {
        let (mut marks, voter) = (Marks::default(), PeerId(1));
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
