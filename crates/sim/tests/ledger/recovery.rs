//! Nodes that are new, or have missed something.

use hedgerow_sim::ledger::Conduct;

use super::*;

fn pay_all(world: &mut World, payer: &mut Payer, coins: &[Coin]) -> Vec<Arc<Payment>> {
    let payments = Vec::from_iter(coins.iter().map(|coin| payer.pay(&[coin])));
    payments.iter().for_each(|payment| _ = world.pay(2, payment));
    settle(world);
    payments
}

#[test]
fn a_new_node_is_silent_until_it_has_what_a_majority_of_the_stake_has() {
    let (mut world, mut payer, coins) = start_with(Kind::Taproot, 5, 1100);
    let first = pay_all(&mut world, &mut payer, &coins[1..]);
    let second =
        pay_all(&mut world, &mut payer, &Vec::from_iter(first.iter().map(|it| Payer::coin(it, 0))));
    world.wipe(0);
    world.partition(&[0, 1]);
    world.restart(0);
    world.run_for(10 * SECOND);
    assert!(matches!(standing(&mut world, 0), Standing { ready: false, accepted: 0, .. }));
    assert_eq!(refusal(&mut world, 0, &payer.pay(&[&coins[0]])), Some(Refusal::Bootstrapping));

    world.heal();
    assert!(world.run_until(30 * SECOND, |world| standing(world, 0).ready));
    assert_eq!(standing(&mut world, 0).accepted as usize, first.len() + second.len());
    settle(&mut world);
    assert!(matches!(standing(&mut world, 0), Standing { polls: 0, verified: 2198, .. }));
}

#[test]
fn a_liar_cannot_teach_a_new_node_the_loser() {
    for seed in 0..8 {
        let (mut world, mut payer, coins) = start_with(Kind::Segwit, 5 + seed, 1);
        let [winner, loser] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
        world.pay(2, &winner);
        settle(&mut world);
        world.register(&loser);
        world.corrupt(1, Conduct::Eager);
        world.wipe(0);
        world.restart(0);
        for _ in 0..300 {
            world.inject_vertex(1, [0], &[], std::slice::from_ref(&loser));
            world.run_for(20 * MILLISECOND);
        }
        settle(&mut world);
        assert!(world.has_accepted(0, winner.id()));
    }
}

#[test]
fn a_node_that_was_down_or_cut_off_finds_a_gap_far_back_in_an_idle_network() {
    let (mut world, mut payer, coins) = start_with(Kind::Taproot, NODES, 300);
    world.crash(0);
    let missed = pay_all(&mut world, &mut payer, &coins[..1]);
    // It comes back with nobody noticing, and takes part in the next payments.
    world.partition(&[0]);
    world.restart(0);
    world.run_for(SECOND);
    (1..NODES).for_each(|peer| world.set_link(0, peer, hedgerow_sim::Link::default()));
    pay_all(&mut world, &mut payer, &coins[1..]);
    assert_eq!(acceptors(&world, &missed[0]), NODES);
}

#[test]
fn a_payment_that_was_taken_survives_the_power_failing_everywhere() {
    let (mut world, mut payer, coins) = start();
    let payment = payer.pay(&[&coins[0]]);
    world.partition(&[0]);
    let request = world.pay(0, &payment);
    while world.reply(request).is_none() {
        world.run_for(MILLISECOND / 10);
    }
    (0..NODES).for_each(|node| world.crash(node));
    world.heal();
    (0..NODES).for_each(|node| world.restart(node));
    settle(&mut world);
    assert_eq!(acceptors(&world, &payment), NODES);
}

#[test]
fn a_payment_that_peers_have_given_up_on_is_reissued() {
    let (mut world, mut payer, coins) = start();
    let payment = payer.pay(&[&coins[0]]);
    // They answer, but will not vote, for longer than anybody but its origin waits.
    (6..NODES).for_each(|node| world.corrupt(node, Conduct::Sullen));
    world.pay(0, &payment);
    world.run_for(40 * SECOND);
    assert!(acceptors(&world, &payment) == 0 && standing(&mut world, 0).reissued > 0);
    (6..NODES).for_each(|node| world.reform(node));
    settle(&mut world);
    assert_eq!(acceptors(&world, &payment), NODES);
}

#[test]
fn a_node_with_almost_no_stake_hears_of_every_payment() {
    let mut payer = Payer::new(Kind::Segwit);
    let stakes = Vec::from_iter((0..60).map(|node| if node < 10 { 1 << 40 } else { 1 }));
    let mut world = World::new(Setup { stakes, ..Setup::local(60, payer.grants(5)) });
    for coin in Payer::first_coins(world.genesis()) {
        let payment = payer.pay(&[&coin]);
        world.pay(59, &payment);
        world.run_for(700 * MILLISECOND);
        assert_eq!(acceptors(&world, &payment), 60);
    }
}
