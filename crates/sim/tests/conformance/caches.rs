//! A cluster that evicts.

use hedgerow_database::AdminCommand;
use hedgerow_machine::Request;
use hedgerow_sim::Setup;

use super::local;
use crate::common::*;

#[test]
fn a_key_that_is_read_on_another_member_survives_while_members_crash() {
    for (seed, policy) in (0..).zip(["allkeys-lru", "allkeys-lfu", "volatile-lru", "volatile-lfu"]) {
        let mut world = started(with_frequent_checkpoints(Setup { seed, ..local(3) }));
        for command in [AdminCommand::SetQuota(Some(20_000)), AdminCommand::SetEviction(policy.parse().unwrap())] {
            world.submit(0, Request::Command(command.encode()));
        }
        call(&mut world, 0, "SETEX read 9000 v\nSETEX unread 9000 v");
        for round in 0..200 {
            let write = |at| format!("SETEX key:{round}:{at} 9000 {}", "x".repeat(100));
            assert!(!call(&mut world, 0, &Vec::from_iter((0..4).map(write)).join("\n")).contains('-'));
            assert_eq!(call(&mut world, 1, "GET read"), "$1 v", "{policy}");
            match round % 40 {
                10 => world.crash(2, POWER_LOSS),
                30 => world.start(2).unwrap(),
                _ => world.run_for(MS),
            }
        }
        until(&mut world, |world| is_ready(world, 2));
        assert_eq!(call(&mut world, 2, "MGET read unread"), "*2 $1 v $-1", "{policy}");
        world.check().unwrap();
    }
}
