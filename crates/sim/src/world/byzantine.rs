//! Members that lie.

use hedgerow_disk::{Caching, Directory, MemoryDirectory};
use hedgerow_replica::{Adversary, Lie};
use rand::RngExt;

use super::{Crash, World};

/// The start of the workload's lists, and of the value that scripted tests look for.
const NEEDLES: [[u8; 5]; 2] = [*b"list:", *b"preci"];

impl World {
    /// Has a member of a HotStuff cluster tell `lies` from now on. The checkers go on without it.
    pub fn corrupt(&mut self, member: usize, lies: &[Lie]) {
        self.note(("corrupt", member, lies));
        let signer = self.setup.signer(self.hosts[member].identity).expect("it runs HotStuff");
        self.record().time.has_liars = true;
        self.hosts[member].adversary =
            Some(Adversary::new(lies, &NEEDLES, signer, self.rng.random()));
    }

    /// Whether the member on a host lies, or has a twin.
    pub(crate) fn is_byzantine(&self, host: usize) -> bool {
        self.hosts[host].adversary.is_some()
    }

    /// Restarts a member on two hosts, with one key and copies of one disk, and returns the new host.
    /// Each is honest by itself, and gets all that is sent to either. That is from "Twins: BFT Systems
    /// Made Robust".
    pub fn add_twin(&mut self, member: usize) -> usize {
        self.crash(member, Crash { disk_steps: 0, loses_power: false });
        let twin = self.add_host();
        (self.hosts[twin].identity, self.hosts[twin].may_found) =
            (member, self.hosts[member].may_found);
        self.hosts[twin].disk = self.copy_of_disk(member);
        for host in [member, twin] {
            if !self.is_byzantine(host) {
                self.corrupt(host, &[]);
            }
            self.start(host).expect("its disk is sound");
        }
        twin
    }

    /// A disk with all that has been written to a member's.
    pub fn copy_of_disk(&self, member: usize) -> MemoryDirectory {
        let (disk, copy) = (&self.hosts[member].disk, MemoryDirectory::default());
        let copy_file = |name: String| {
            let mut file = disk.open(&name, Caching::Cached)?;
            let mut bytes = vec![0; file.size()? as usize];
            file.read_at(0, &mut bytes)?;
            let mut file = copy.create(&name, Caching::Cached)?;
            file.write_at(0, &bytes).and_then(|()| file.sync())
        };
        let copied = disk.list().and_then(|names| {
            names.into_iter().filter(|name| name != "reserve").try_for_each(copy_file)
        });
        copied.and_then(|()| copy.sync()).expect("memory does not fail");
        copy
    }
}
