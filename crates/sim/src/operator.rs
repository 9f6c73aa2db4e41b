//! Random changes to the members, and disks that are lost for good or go back in time.

use hedgerow_consensus::EngineKind;
use hedgerow_disk::MemoryDirectory;
use hedgerow_replica::{Change, MemberId, Status};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::{Crash, World};

const HOSTS_ADDED_MAX: usize = 6;

/// It takes no care but to leave a quorum of voters with their disks, without which nothing could
/// go on.
#[derive(Default)]
pub(crate) struct Operator {
    casualty: Option<Casualty>,
    /// The last epoch in which a removal was asked for, which may yet happen.
    removing_in: u32,
    snapshot: Option<Snapshot>,
}

/// A member whose data is lost.
#[derive(Clone, Copy)]
struct Casualty {
    member: usize,
    /// The host that is to take its place, unless it is left to rejoin by itself.
    successor: Option<usize>,
}

impl Casualty {
    fn new(member: usize, world: &mut World, rng: &mut impl RngExt) -> Self {
        let is_replaced = world.setup().engine == EngineKind::HotStuff || rng.random_bool(0.3);
        // It fails if the member must be replaced, or its disk is full.
        let _ = world.start(member);
        Self { member, successor: is_replaced.then(|| world.add_host()) }
    }

    fn is_mended(&self, world: &World) -> bool {
        !world.members().contains(&self.member)
            || (self.successor.is_none() && world.has_rejoined(self.member))
    }
}

/// A copy of a running member's disk.
struct Snapshot {
    member: usize,
    disk: MemoryDirectory,
    /// The last frame that it may hold, which is the one that was being written.
    last_frame: u64,
}

fn id(member: usize) -> MemberId {
    MemberId(member as u64)
}

impl Operator {
    pub(crate) fn act(&mut self, world: &mut World, rng: &mut impl RngExt) {
        let members = world.members();
        let (&through, &victim) =
            (members.choose(rng).unwrap_or(&0), members.choose(rng).unwrap_or(&0));
        let victim = world.leader().filter(|_| rng.random_bool(0.3)).unwrap_or(victim);
        // Without one honest voter, the rest might be too few to bear the Byzantine members.
        let liar = members.iter().copied().find(|&member| world.is_byzantine(member));
        let victim = liar.unwrap_or(victim);
        let has_hosts = world.hosts() < world.setup().members + HOSTS_ADDED_MAX;
        let may_lose_a_disk = has_hosts && liar.is_none() && self.can_spare_a_disk(world);
        let change = match rng.random_range(0..8) {
            _ if self.mend(world, through) => return,
            _ if may_lose_a_disk && self.roll_back(world, victim, rng) => return,
            0..3 if has_hosts => Change::Add(World::contact(world.add_host())),
            3 if has_hosts => Change::Replace(id(victim), World::contact(world.add_host())),
            4 | 5 if may_lose_a_disk => {
                world.crash(victim, Crash { disk_steps: 0, loses_power: true });
                if rng.random() {
                    world.wipe(victim)
                } else {
                    world.ruin(victim, rng.random())
                }
                self.casualty = Some(Casualty::new(victim, world, rng));
                return;
            }
            _ => Change::Remove(id(victim)),
        };
        if !matches!(change, Change::Add(_)) {
            self.removing_in = world.epoch();
        }
        world.ask_for(through, change);
    }

    /// Puts an earlier snapshot back, if every peer can tell, or else takes one of `victim`. Returns
    /// whether it put one back.
    fn roll_back(&mut self, world: &mut World, victim: usize, rng: &mut impl RngExt) -> bool {
        self.snapshot.take_if(|it| !world.members().contains(&it.member));
        let is_due = |it: &mut Snapshot| world.has_been_seen_beyond(it.member, it.last_frame);
        if let Some(Snapshot { member, disk, .. }) = self.snapshot.take_if(is_due) {
            world.crash(member, Crash { disk_steps: 0, loses_power: true });
            world.roll_back(member, disk);
            self.casualty = Some(Casualty::new(member, world, rng));
            return true;
        }
        if let Some(mark) = world.sync_mark(victim).filter(|_| self.snapshot.is_none()) {
            let disk = world.copy_of_disk(victim);
            self.snapshot = Some(Snapshot { member: victim, disk, last_frame: mark.frame + 1 });
        }
        false
    }

    /// Until an epoch has decided something, one member may be alone in knowing of it.
    fn can_spare_a_disk(&self, world: &World) -> bool {
        let mut statuses = (0..world.hosts()).filter_map(|member| world.status(member));
        let settled = statuses.find(|it| it.epoch == world.epoch() && it.engine.decisions > 0);
        let is_removing = self.removing_in >= world.epoch();
        let is_signed = world.setup().engine == EngineKind::HotStuff;
        let needed = 3 + usize::from(is_removing || is_signed);
        // There a vacancy counts as one more member that is lost.
        let has_vacancy = |it: &Status| is_removing || it.members.iter().any(|it| !it.is_voter);
        let settled = settled.filter(|it| !(is_signed && has_vacancy(it)));
        settled
            .is_some_and(|it| it.members.iter().filter(|member| member.is_voter).count() >= needed)
    }

    /// Returns whether a member has lost its data and is not back, and asks for any replacement again.
    pub(crate) fn mend(&mut self, world: &mut World, through: usize) -> bool {
        self.casualty.take_if(|it| it.is_mended(world));
        if let Some(Casualty { member: lost, successor: Some(new) }) = self.casualty {
            self.removing_in = world.epoch();
            world.ask_for(through, Change::Replace(id(lost), World::contact(new)));
        }
        self.casualty.is_some()
    }
}
