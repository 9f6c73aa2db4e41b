//! Keeping the reserve, and telling the cluster how much room its disks have.
//!
//! The state machine learns two things from the log: the size of the smallest disk, and whether the voters that have
//! room still make a quorum. So all members refuse the same commands, before the reserve runs out.

use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_disk::{Directory, Reserve};

use super::log::ReplicatedLog;
use super::peers::ClusterHealth;
use super::services::Services;
use crate::protocol::{Control, PeerStats};
use crate::storage::{Task, UpkeepTask};

const REFILL_PAUSE: Duration = Duration::from_secs(1);

/// How long a motion may take before it is made again.
const MOTION_PAUSE: Duration = Duration::from_secs(1);

/// On some file systems the size drifts, so it is told again only once it has changed by one part in this many.
const SIZE_TOLERANCE: u64 = 16;

/// This member's reserve, and its motions.
pub(super) struct DiskSpace {
    reserve: Reserve,
    disk_bytes: Option<u64>,
    /// `None` while the reader has the job, and for good if the disk does not tell how much room it has.
    refill_at: Option<Instant>,
    tell_size_at: Instant,
    /// What this member has last found.
    is_out_of_space: bool,
    tell_room_at: Instant,
}

impl DiskSpace {
    /// This asks the disk for its size, so it belongs to the start.
    pub(super) fn new(reserve: Reserve) -> Self {
        let (disk_bytes, at_once) =
            (reserve.space().map(|space| space.total_bytes), Instant::default());
        Self {
            reserve,
            disk_bytes,
            refill_at: disk_bytes.and(Some(at_once)),
            tell_size_at: at_once,
            is_out_of_space: false,
            tell_room_at: at_once,
        }
    }

    /// Returns whether this member has begun or ceased to live on its reserve.
    pub(super) fn poll(&mut self, services: &mut Services) -> bool {
        if self.refill_at.take_if(|at| *at <= services.now()).is_some() {
            services
                .outbox
                .start_job(Task::Upkeep(UpkeepTask::RefillReserve(self.reserve.clone())));
        }
        let is_on_reserve = self.reserve.is_in_use();
        let has_changed =
            std::mem::replace(&mut services.is_on_reserve, is_on_reserve) != is_on_reserve;
        match is_on_reserve {
            true if has_changed => tracing::error!(
                "the disk is full; this member goes on in the space that it had set aside"
            ),
            false if has_changed => tracing::info!("the disk has room again"),
            _ => {}
        }
        has_changed
    }

    pub(super) fn on_refilled(&mut self, disk_bytes: Option<u64>, now: Instant) {
        self.disk_bytes = disk_bytes;
        self.refill_at = Some(now + REFILL_PAUSE);
    }

    /// This voter's motion, if the log says otherwise than it finds.
    pub(super) fn motion(
        &mut self,
        log: &ReplicatedLog,
        health: &ClusterHealth,
        services: &Services,
    ) -> Option<Control> {
        if !health.has_quorum || !services.readiness.is_caught_up() || services.is_paused() {
            return None;
        }
        let (state, now) = (log.control_state(), services.now());
        let is_out = is_out_of_space(log, health, services);
        // A motion of its own that no longer holds is taken back by the same command.
        let has_moved = state.space_motions.contains(log.quorums().me());
        if std::mem::replace(&mut self.is_out_of_space, is_out) != is_out {
            self.tell_room_at = now;
        }
        if (is_out != state.is_out_of_space) != has_moved && now >= self.tell_room_at {
            self.tell_room_at = now + MOTION_PAUSE;
            return Some(Control::SetOutOfSpace(is_out));
        }
        let is_told = match (state.disk_sizes.get(&services.me), self.disk_bytes) {
            (Some(told), Some(bytes)) => told.abs_diff(bytes) <= bytes / SIZE_TOLERANCE,
            (told, bytes) => told.is_none() && bytes.is_none(),
        };
        if !is_told && now >= self.tell_size_at {
            self.tell_size_at = now + MOTION_PAUSE;
            return Some(Control::SetDiskSize(self.disk_bytes));
        }
        None
    }
}

/// Whether no quorum can be had without a voter whose disk is full.
fn is_out_of_space(log: &ReplicatedLog, health: &ClusterHealth, services: &Services) -> bool {
    let is_full = |stats: &PeerStats| stats.is_on_reserve || stats.is_disk_full;
    let voters = || health.reachable.iter().filter(|&peer| log.quorums().others().contains(peer));
    let full_peers = voters().filter(|&peer| is_full(services.peers.stats_of(peer))).count();
    let full = full_peers + usize::from(services.is_on_reserve || services.full_disk.is_full());
    full > 0 && voters().count() + 1 - full < log.quorums().quorum()
}
