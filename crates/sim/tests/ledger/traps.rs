//! Where Avalanche as printed, or a careless use of Bitcoin's code, goes wrong.

use hedgerow_consensus::snow::Parameters;
use hedgerow_ledger::bitcoin::ScriptBuf;
use hedgerow_ledger::{Message, Vertex};
use hedgerow_sim::Link;
use hedgerow_sim::ledger::Conduct;

use super::*;

#[test]
fn the_rival_of_a_payment_with_a_full_streak_does_not_win_too() {
    let (mut world, mut payer, coins) = start();
    let [a, b] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    gossip(&mut world, 0..NODES, &a);
    world.run_for(20 * MILLISECOND);
    gossip(&mut world, 0..NODES, &b);
    settle(&mut world);
    assert_eq!([acceptors(&world, &a), acceptors(&world, &b)], [NODES, 0]);
    for node in 0..NODES {
        assert_eq!(
            world.validator(node).unwrap().accounts().is_accepted(b.id()).unwrap(),
            Some(false)
        );
        assert!(
            standing(&mut world, node).convincing_polls >= Parameters::default().beta_rogue.into()
        );
    }
}

#[test]
fn votes_for_both_sides_count_for_neither_and_cannot_fund_a_child() {
    let (mut world, mut payer, coins) = start();
    (1..NODES).for_each(|node| world.corrupt(node, Conduct::Eager));
    let [a, b] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    let (child, unrelated) = (payer.pay(&[&Payer::coin(&b, 0)]), payer.pay(&[&coins[1]]));
    [&a, &b, &child, &unrelated].into_iter().for_each(|payment| world.register(payment));
    world.inject_vertex(1, [0], &[], std::slice::from_ref(&b));
    let parent = world.inject_vertex(1, [0], &[], std::slice::from_ref(&unrelated));
    world.inject_vertex(1, [0], &[parent], std::slice::from_ref(&child));
    world.run_for(5 * MILLISECOND);
    world.inject_vertex(1, [0], &[], std::slice::from_ref(&a));
    world.run_for(2 * SECOND);
    world.check().unwrap();
    assert_eq!([&a, &b, &child, &unrelated].map(|it| acceptors(&world, it)), [0, 0, 0, 1]);
    assert_eq!(standing(&mut world, 0).pending, 3);
}

#[test]
fn what_rests_on_a_loser_is_rejected_under_any_parents() {
    let (mut world, mut payer, coins) = start();
    let [a, b] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    let child = payer.pay(&[&Payer::coin(&b, 0), &coins[1]]);
    // Two nodes take the child, under a vertex that all accept, before they hear of the winner.
    let unrelated = payer.pay(&[&coins[2]]);
    [&b, &child, &unrelated].into_iter().for_each(|payment| world.register(payment));
    let parent = world.inject_vertex(0, 0..NODES, &[], std::slice::from_ref(&unrelated));
    world.partition(&[2, 3]);
    world.inject_vertex(0, [2, 3], &[parent], &[b.clone(), child.clone()]);
    gossip(&mut world, (0..2).chain(4..NODES), &a);
    world.run_for(20 * MILLISECOND);
    world.heal();
    settle(&mut world);
    assert_eq!(
        world.validator(3).unwrap().accounts().is_accepted(child.id()).unwrap(),
        Some(false)
    );

    // The coin that it took with it is free again, and was never contested.
    let (again, polls) = (payer.pay(&[&coins[1]]), standing(&mut world, 3).convincing_polls);
    world.pay(0, &again);
    settle(&mut world);
    assert_eq!(acceptors(&world, &again), NODES);
    assert!(
        standing(&mut world, 3).convincing_polls - polls < Parameters::default().beta_rogue.into()
    );
}

/// The time for an honest payment on node 1. Its vertex gets one child after another, each with a
/// payment that is soon spent twice, and with a second parent that only node 1 is shown.
fn time_beside_children(children: usize) -> Duration {
    let (mut world, mut payer, coins) = start_with(Kind::Segwit, NODES, 2 + children);
    let (old, honest) = (payer.pay(&[&coins[0]]), payer.pay(&[&coins[1]]));
    world.pay(0, &old);
    world.register(&honest);
    settle(&mut world);

    let start = world.now();
    let parent = world.inject_vertex(0, 0..NODES, &[], std::slice::from_ref(&honest));
    for coin in &coins[2..] {
        let [bait, rival] = [(); 2].map(|()| payer.pay(&[coin]));
        [&bait, &rival].into_iter().for_each(|payment| world.register(payment));
        let hidden = world.inject_vertex(0, [1], &[], std::slice::from_ref(&old));
        let child = Vertex::new(0, vec![parent, hidden], &[bait]).unwrap();
        // The others will ask node 0 for the hidden parent, which it does not have.
        (1..NODES).for_each(|node| world.inject(0, node, &Message::Vertex(child.bytes().clone())));
        world.run_for(30 * MILLISECOND);
        world.inject_vertex(0, 0..NODES, &[parent], &[rival]);
    }
    settle(&mut world);
    world.accepted_at(1, honest.id()).unwrap() - start
}

#[test]
fn children_do_not_hold_an_honest_payment_back() {
    let (alone, beset) = (time_beside_children(0), time_beside_children(40));
    assert!(beset < 2 * alone, "{beset:?} against {alone:?}");
}

#[test]
fn neither_half_of_a_partition_accepts_its_own_spend() {
    let (mut world, mut payer, coins) = start();
    let [a, b] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    world.partition(&[0, 1, 2, 3, 4, 5]);
    world.pay(0, &a);
    world.pay(6, &b);
    world.run_for(60 * SECOND);
    assert_eq!([acceptors(&world, &a), acceptors(&world, &b)], [0, 0]);
    world.heal();
    settle(&mut world);
    assert_eq!(acceptors(&world, &a) + acceptors(&world, &b), NODES);
}

#[test]
fn both_ends_of_an_overlap_win() {
    let (mut world, mut payer, coins) = start();
    let (x, y) = (&coins[0], &coins[1]);
    let (a, b, c) = (payer.pay(&[x]), payer.pay(&[x, y]), payer.pay(&[y]));
    for (nodes, payment) in [(0..2, &b), (0..NODES, &a), (0..NODES, &c)] {
        gossip(&mut world, nodes, payment);
        world.run_for(MILLISECOND);
    }
    settle(&mut world);
    assert_eq!([&a, &b, &c].map(|it| acceptors(&world, it)), [NODES, 0, NODES]);
}

#[test]
fn a_stranger_can_neither_make_a_rival_nor_blacklist_an_id() {
    let (mut world, mut payer, coins) = start();
    let mut transaction = payer.transaction(&[&coins[0]]);
    let genuine = Payment::new(&transaction).unwrap();
    for padding in [&[0x61][..], &[0x00], &[0x01, 0x07, 0x75]] {
        transaction.input[0].script_sig = ScriptBuf::from_bytes(padding.into());
        assert!(
            Payment::new(&transaction).unwrap_err().to_string().starts_with("scriptsig-not-segwit")
        );
    }
    // A script that looks like wrapped segwit gets as far as the engine.
    transaction.input[0].script_sig =
        ScriptBuf::from_bytes([&[22], coins[0].1.script_pubkey.as_bytes()].concat());
    let wrapped = Payment::new(&transaction).unwrap();
    world.inject_vertex(0, 0..NODES, &[], &[Payer::corrupt(&genuine), wrapped]);
    assert_eq!(refusal(&mut world, 5, &Payer::corrupt(&genuine)), Some(Refusal::BadScript(0)));
    assert_eq!(standing(&mut world, 5).pending, 0);

    // The forgery is still being verified when the real one comes.
    world.inject_vertex(0, 0..NODES, &[], &[Payer::corrupt(&genuine)]);
    gossip(&mut world, 0..NODES, &genuine);
    settle(&mut world);
    assert_eq!(acceptors(&world, &genuine), NODES);
    assert!(standing(&mut world, 5).convincing_polls < Parameters::default().beta_rogue.into());
}

#[test]
fn nodes_that_restart_remember_what_they_voted_for() {
    let (mut world, mut payer, coins) = start();
    let [a, b] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    for node in 1..NODES {
        (1..node).for_each(|other| world.set_link(node, other, Link::CUT));
    }
    world.pay(0, &a);
    assert!(world.run_until(10 * SECOND, |world| world.has_accepted(0, a.id())));
    assert_eq!(acceptors(&world, &a), 1);

    (0..NODES).for_each(|node| world.crash(node));
    world.heal();
    (1..NODES).for_each(|node| world.restart(node));
    gossip(&mut world, 1..NODES, &b);
    settle(&mut world);
    assert_eq!([acceptors(&world, &a), acceptors(&world, &b)], [NODES - 1, 0]);
}

#[test]
fn a_preference_is_not_voiced_before_it_is_on_disk() {
    let (mut world, mut payer, coins) = start();
    let vertex = world.inject_vertex(0, [1], &[], &[payer.pay(&[&coins[0]])]);
    let votes = |world: &mut World| world.validator(1).unwrap().answers(&[vertex]).0[0].votes;
    world.run_for(MILLISECOND);
    assert_eq!((standing(&mut world, 1).pending, votes(&mut world)), (1, 0));
    world.run_for(3 * MILLISECOND);
    assert_eq!(votes(&mut world), 1);
}

#[test]
fn a_lone_payment_finishes_everywhere_and_then_all_fall_silent() {
    for nodes in [1, 2, 4, NODES, 150] {
        let (mut world, mut payer, coins) = start_with(Kind::Segwit, nodes, 1);
        assert_eq!((world.is_at_rest(), world.sent().0), (true, 0));
        let payment = payer.pay(&[&coins[0]]);
        world.pay(0, &payment);
        world.run_for(SECOND);
        assert_eq!(acceptors(&world, &payment), nodes);
        settle(&mut world);
        for node in 0..nodes {
            let standing = standing(&mut world, node);
            assert_eq!((standing.verified, standing.pending, standing.vertices), (1, 0, 0));
        }
    }
}

#[test]
fn a_taproot_coin_cannot_be_spent_with_a_wrong_signature() {
    let (mut world, mut payer, coins) = start_with(Kind::Taproot, NODES, 2);
    let genuine = payer.pay(&[&coins[0], &coins[1]]);
    assert_eq!(refusal(&mut world, 0, &Payer::corrupt(&genuine)), Some(Refusal::BadScript(0)));
    world.inject_vertex(0, 0..NODES, &[], &[Payer::corrupt(&genuine)]);
    settle(&mut world);
    assert_eq!(acceptors(&world, &genuine), 0);
    world.pay(0, &genuine);
    settle(&mut world);
    assert_eq!(acceptors(&world, &genuine), NODES);
}
