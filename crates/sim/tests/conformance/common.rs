use std::time::Duration;

use hedgerow::Engine;
use hedgerow_disk::{Caching, Directory, MemoryDirectory};
use hedgerow_replica::Limits;
use hedgerow_sim::{ConnectionId, Crash, Setup, World};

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
    if world.setup().engine == Engine::Rabia { 3 } else { 1 }
}

pub(crate) fn with_frequent_checkpoints(setup: Setup) -> Setup {
    let limits = Limits { checkpoint_bytes: 100 << 10, chunk_bytes: 64, ..setup.limits };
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

pub(crate) fn copy_of(disk: &MemoryDirectory) -> MemoryDirectory {
    let copy = MemoryDirectory::default();
    for name in files(disk, "") {
        copy.create(&name, Caching::Cached).unwrap().write_at(0, &read(disk, &name)).unwrap();
    }
    copy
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
