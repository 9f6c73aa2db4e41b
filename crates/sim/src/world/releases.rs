//! The release that each host has installed, and the checker of the cluster version.

use hedgerow_machine::Version;
use hedgerow_replica::Status;

use super::{Crash, World};
use crate::Bug;

impl World {
    /// The version of an imagined release after this one. It differs in nothing but its number.
    pub const NEXT_VERSION: Version = Version::LATEST.successor();

    /// The highest cluster version that any member has entered.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The highest version that a host's release supports.
    pub fn release(&self, host: usize) -> Version {
        self.hosts[host].release
    }

    /// Stops a host's member, and installs the release that supports up to `version`.
    pub fn install(&mut self, host: usize, version: Version) {
        self.note(("install", host, u32::from(version)));
        self.crash(host, Crash { disk_steps: u32::MAX, loses_power: false });
        self.hosts[host].release = version;
    }

    /// What the member on a host tells its peers.
    pub(super) fn claimed_version(&self, host: usize) -> Version {
        let overstates = self.setup.bug == Some(Bug::OverstatedVersion);
        if overstates { Self::NEXT_VERSION } else { self.release(host) }
    }

    /// Takes the status of the first member to enter an epoch, before the world's members follow it.
    pub(super) fn watch_version(&mut self, status: &Status) {
        // After an epoch that nobody has shown, it is not known who the members were.
        if status.version > self.version && status.epoch == self.epoch() + 1 {
            let mut honest =
                self.members().into_iter().filter(|&member| !self.is_byzantine(member));
            let behind = honest.find(|&member| self.release(member) < status.version);
            self.left_behind = self.left_behind.or(behind);
        }
        self.version = self.version.max(status.version);
    }
}
