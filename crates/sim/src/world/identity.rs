//! Disks that are lost or go back in time, and the founding of the cluster.

use hedgerow_disk::{BLOCK_BYTES, Directory, Format, MemoryDirectory};
use hedgerow_replica::{Event, GroupId, SyncMark};

use super::World;

impl World {
    /// Erases the disk of a member that is down.
    pub fn wipe(&mut self, member: usize) {
        self.roll_back(member, MemoryDirectory::default());
    }

    /// Gives a member that is down an earlier [copy](Self::copy_of_disk) of its disk. A voter must
    /// not be ready again until it has been readmitted, so some peer in each of its quorums must have seen it further on.
    pub fn roll_back(&mut self, member: usize, copy: MemoryDirectory) {
        self.note(("roll back", member));
        self.hosts[member].disk = copy;
        self.on_data_lost(member);
    }

    /// Makes the log of a member that is down unreadable, or else its store.
    pub fn ruin(&mut self, member: usize, is_log: bool) {
        self.note(("ruin", member, is_log));
        let disk = &self.hosts[member].disk;
        let names = disk.list().expect("the disk works");
        for name in
            names.iter().filter(|name| name.ends_with(if is_log { ".log" } else { ".trie" }))
        {
            // What a file holds after its format's stamp is damage, where another stamp would be another format.
            for block in [0, 1] {
                let _ = disk.corrupt(name, block * BLOCK_BYTES + Format::BYTES, &[0xa5; 64]);
            }
        }
        self.on_data_lost(member);
    }

    fn on_data_lost(&mut self, member: usize) {
        let host = &mut self.hosts[member];
        (host.has_lost_data, host.promises_lost_under) = (true, host.ready_under);
        self.reboot(member);
    }

    /// Whether a member that has lost data has been ready since.
    pub fn has_rejoined(&self, member: usize) -> bool {
        self.hosts[member].ready_under > self.hosts[member].promises_lost_under
    }

    /// How often a member has been ready again after it had lost promises.
    pub fn rejoins(&self) -> u64 {
        self.rejoins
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
        let admission = Some(replica.sync_mark().admission);
        let has_lost_promises = admission <= host.promises_lost_under;
        if (has_lost_promises || admission > host.ready_under) && replica.is_ready() {
            host.ready_under = host.ready_under.max(admission);
            self.rejoins += u64::from(host.promises_lost_under.is_some());
            let finding = (member, "is ready, although it has lost promises".into());
            self.stops.extend(has_lost_promises.then_some(finding));
        }
        if process.has_met_founders && !host.is_founding_withheld {
            process.has_met_founders = false;
            host.may_found = false;
            self.give(member, Event::Found(GroupId::ROOT));
        }
    }
}
