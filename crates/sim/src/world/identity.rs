//! Disks that are lost or go back in time, and the founding of the cluster.

use hedgerow_disk::MemoryDirectory;
use hedgerow_replica::{Event, GroupId, SyncMark};

use super::World;

impl World {
    /// Erases the disk of a member that is down.
    pub fn wipe(&mut self, member: usize) {
        self.roll_back(member, MemoryDirectory::default());
    }

    /// Gives a member that is down an earlier [copy](Self::copy_of_disk) of its disk. A voter must
    /// never be ready again, so some peer in each of its quorums must have seen it further on.
    pub fn roll_back(&mut self, member: usize, copy: MemoryDirectory) {
        self.note(("roll back", member));
        let host = &mut self.hosts[member];
        (host.disk, host.has_lost_data, host.has_lost_promises) = (copy, true, host.has_been_ready);
        self.reboot(member);
    }

    /// How far the log of a running member is synced.
    pub fn sync_mark(&self, member: usize) -> Option<SyncMark> {
        Some(self.hosts[member].process.as_ref()?.replica().sync_mark())
    }

    /// Whether the disks of all other members say that `member` has synced beyond `frame`.
    pub fn has_been_seen_beyond(&self, member: usize, frame: u64) -> bool {
        self.members().into_iter().filter(|&peer| peer != member).all(|peer| {
            let replica = self.hosts[peer].process.as_ref().map(|it| it.replica());
            replica
                .and_then(|it| it.logged_mark_of(self.id(member)))
                .is_some_and(|it| it.frame > frame)
        })
    }

    /// Makes a member one that cannot record its founding, or can again from its next start.
    pub fn withhold_founding(&mut self, member: usize, is_withheld: bool) {
        self.hosts[member].is_founding_withheld = is_withheld;
    }

    /// Does what a real host does at the founding, and checks a member that has lost data.
    pub(super) fn watch_identity(&mut self, member: usize) {
        let host = &mut self.hosts[member];
        let Some(process) = &mut host.process else { return };
        let replica = process.replica();
        if (host.has_lost_promises || !host.has_been_ready) && replica.is_ready() {
            host.has_been_ready = true;
            let finding = (member, "is ready, although it has lost promises".into());
            self.stops.extend(host.has_lost_promises.then_some(finding));
        }
        if process.has_met_founders && !host.is_founding_withheld {
            process.has_met_founders = false;
            host.may_found = false;
            self.give(member, Event::Found(GroupId::ROOT));
        }
    }
}
