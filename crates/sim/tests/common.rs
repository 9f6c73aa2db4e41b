use std::time::Duration;

use hedgerow_consensus::EngineKind as Engine;
use hedgerow_disk::{Caching, Directory, MemoryDirectory};
use hedgerow_replica::{Fault, Limits};
use hedgerow_sim::{ConnectionId, Crash, Setup, Traffic, World};

pub(crate) const MS: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const POWER_LOSS: Crash = Crash { disk_steps: 1, loses_power: true };

pub(crate) fn started(setup: Setup) -> World {
    let mut world = World::new(setup);
    world.run_for(SECOND);
    world
}

/// Rabia has none.
pub(crate) fn leader_or_any(world: &World) -> usize {
    world.leader().unwrap_or(0)
}

pub(crate) fn syncs_per_write(world: &World) -> u32 {
    match world.setup().engine {
        Engine::Rabia => 3,
        Engine::HotStuff => 4,
        _ => 1,
    }
}

/// No write takes this long on a local network, whatever fails. HotStuff has a timer to wait for.
pub(crate) fn hiccup(world: &World) -> Duration {
    if world.setup().engine == Engine::HotStuff { 150 * MS } else { 15 * MS }
}

pub(crate) fn founders(world: &World) -> std::ops::Range<usize> {
    0..world.setup().members
}

pub(crate) fn until(world: &mut World, holds: impl Fn(&World) -> bool) {
    let deadline = world.now() + 60 * SECOND;
    while !holds(world) {
        world.run_for(MS);
        assert!(world.now() < deadline, "{:?}", world.check());
    }
}

pub(crate) fn is_ready(world: &World, member: usize) -> bool {
    world.status(member).is_some_and(|status| status.ready)
}

/// Whether a member has found that its data is lost, and has given up its vote. Under HotStuff that is for good.
pub(crate) fn has_stepped_down(world: &mut World, member: usize) -> bool {
    match world.status(member) {
        Some(status) => status.is_rejoining || world.sync_mark(member).unwrap().admission > 0,
        None => {
            world.setup().engine == Engine::HotStuff
                && matches!(world.start(member), Err(Fault::LostData))
        }
    }
}

/// Runs until the condition `holds`, and fails if any write is refused or takes long.
pub(crate) fn smoothly(world: &mut World, traffic: &mut Traffic, holds: impl Fn(&World) -> bool) {
    let slowest = under_load(world, traffic, holds);
    assert!(slowest < hiccup(world), "{slowest:?}");
}

/// Returns the slowest write meanwhile. `Traffic` panics on any error.
pub(crate) fn under_load(
    world: &mut World,
    traffic: &mut Traffic,
    holds: impl Fn(&World) -> bool,
) -> Duration {
    let (deadline, mut slowest) = (world.now() + 60 * SECOND, Duration::ZERO);
    while !holds(world) || traffic.longest_wait(world) > hiccup(world) / 3 {
        slowest = traffic.run(world, MS).iter().map(|it| it.latency).fold(slowest, Duration::max);
        assert!(world.now() < deadline);
    }
    world.check().unwrap();
    slowest
}

pub(crate) fn with_frequent_checkpoints(setup: Setup) -> Setup {
    let limits = Limits { checkpoint_bytes: 100 << 10, chunk_bytes: 96, ..setup.limits };
    Setup { limits, ..setup }
}

pub(crate) fn send(world: &mut World, member: usize, commands: &str) -> ConnectionId {
    let connection = world.connect(member).unwrap();
    world.send(connection, format!("{commands}\n"));
    connection
}

pub(crate) fn reply(world: &mut World, connection: ConnectionId) -> String {
    let deadline = world.now() + 60 * SECOND;
    loop {
        let bytes = world.receive(connection);
        if !bytes.is_empty() {
            return String::from_utf8(bytes).unwrap().trim_end().replace("\r\n", " ");
        }
        world.run_until(deadline).expect("no reply came");
    }
}

pub(crate) fn call(world: &mut World, member: usize, commands: &str) -> String {
    let connection = send(world, member, commands);
    reply(world, connection)
}

pub(crate) fn files(disk: &MemoryDirectory, suffix: &str) -> Vec<String> {
    disk.list().unwrap().into_iter().filter(|name| name.ends_with(suffix)).collect()
}

fn read(disk: &MemoryDirectory, name: &str) -> Vec<u8> {
    let mut file = disk.open(name, Caching::Cached).unwrap();
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read_at(0, &mut bytes).unwrap();
    bytes
}

/// Flips a bit of every `needle` in the files that end in `suffix`.
pub(crate) fn rot(disk: &MemoryDirectory, suffix: &str, needle: &[u8]) {
    let mut flipped = 0;
    for name in files(disk, suffix) {
        let (mut file, bytes) = (disk.open(&name, Caching::Cached).unwrap(), read(disk, &name));
        for at in (0..bytes.len()).filter(|&at| bytes[at..].starts_with(needle)) {
            file.write_at(at as u64, &[needle[0] ^ 1]).and_then(|()| file.sync()).unwrap();
            flipped += 1;
        }
    }
    assert!(flipped > 0, "no {suffix} file holds it");
}
