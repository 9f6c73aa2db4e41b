//! Peers' messages, of every engine. They reach a member of HotStuff, the one engine under which
//! even a well-formed lie must do no harm.

use std::time::Duration;

use hedgerow::Engine;
use hedgerow_sim::{Setup, World};

use crate::{Target, messages, pinned};

const EPOCH: u8 = 1;
/// The sync mark and the epoch, before the body of each pinned message.
const PINNED_HEAD_BYTES: usize = 3;
const FOUNDING: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_millis(1);

pub(crate) const PEERS: Target = Target { name: "peers", seeds, run };

fn seeds() -> Vec<Vec<u8>> {
    let of_replica = pinned(include_str!("../../replica/src/protocol/messages-2.txt"));
    let of_engines = pinned(include_str!("../../consensus/src/testing/pinned.txt"));
    let bodies = of_replica
        .map(|it| it[PINNED_HEAD_BYTES..].to_vec())
        .chain(of_engines.map(|it| [vec![0], it].concat()));
    bodies.map(|body| [vec![EPOCH], body].concat()).collect()
}

fn run(input: &[u8]) {
    let mut world = World::new(Setup { engine: Engine::HotStuff, ..Setup::local(4) });
    world.run_for(FOUNDING);
    assert!(world.status(1).is_some_and(|status| status.epoch == u32::from(EPOCH)));
    let client = world.connect(2).expect("the member is up");
    for message in messages(input).take(16) {
        world.send(client, "INCR n\n");
        (1..4).for_each(|member| world.forge(0, member, message.to_vec()));
        world.run_for(PAUSE);
    }
    world.run_for(5 * PAUSE);
    assert_eq!(world.check(), Ok(()));
}
