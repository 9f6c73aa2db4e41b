//! Each checker finds a fault that is planted in a sound history.

use std::time::Duration;

use hedgerow_machine::LogTime;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::clients::{Action, Call};
use super::watchers::Sighting;
use super::{Chronicle, Load, checks};
use crate::{Setup, World};

type Plant = fn(&mut Chronicle, &mut [Call], &mut [Sighting]);

fn expiry(chronicle: &mut Chronicle) -> &mut [LogTime; 2] {
    chronicle.entries.iter_mut().find_map(|it| it.expired_between.as_mut()).unwrap()
}

fn first_success(calls: &mut [Call], is_it: fn(&Action) -> bool) -> &mut Call {
    calls.iter_mut().find(|it| it.outcome.is_ok() && is_it(&it.action)).unwrap()
}

#[test]
fn each_planted_fault_is_found() {
    let (mut world, mut load, rng) =
        (World::new(Setup::local(3)), Load::default(), &mut ChaCha8Rng::seed_from_u64(0));
    for step in 1..=600 {
        load.step(&mut world, rng);
        world.run_for(Duration::from_millis(if step % 50 == 0 { 3000 } else { 10 }));
    }
    assert!(load.check(&world).unwrap() > 400);
    let plants: [(&str, Plant); 6] = [
        ("linearizability", |_, calls, _| {
            first_success(calls, |it| matches!(it, Action::Range(_))).floor += 9
        }),
        ("durability", |_, calls, _| {
            first_success(calls, |it| matches!(it, Action::Put(_))).outcome =
                Err(hedgerow_etcd::Error::NO_LEADER)
        }),
        ("too soon", |chronicle, _, _| expiry(chronicle)[1] = LogTime::default()),
        ("still lasted", |chronicle, _, _| expiry(chronicle)[0] = LogTime::from_micros(u64::MAX)),
        ("watch", |_, _, all| {
            let mut responses = all.iter_mut().flat_map(|it| &mut it.responses);
            responses.find(|it| !it.events.is_empty()).unwrap().events.pop();
        }),
        ("watch", |_, _, all| {
            let mut responses = all.iter_mut().flat_map(|it| &mut it.responses);
            responses.find(|it| it.watch_id == -1).unwrap().header.as_mut().unwrap().revision = 0;
        }),
    ];
    for (finding, plant) in plants {
        let mut chronicle = world.with_chronicle(Chronicle::clone);
        let (mut calls, mut sightings) =
            (load.clients.calls.clone(), load.watchers.sightings.clone());
        plant(&mut chronicle, &mut calls, &mut sightings);
        let violation =
            checks::check(&chronicle, &calls, &sightings, world.log_time()).unwrap_err();
        assert!(violation.to_string().contains(finding), "{finding}: {violation}");
    }
}
