//! Payments and messages that no honest client or peer would send.

use hedgerow_ledger::bitcoin::absolute::LockTime;
use hedgerow_ledger::bitcoin::hashes::Hash;
use hedgerow_ledger::bitcoin::{Amount, PubkeyHash, ScriptBuf, Sequence, Transaction, Txid};
use hedgerow_ledger::{Input, Message, Vertex, Want};
use hedgerow_sim::ledger::Conduct;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

#[test]
fn each_bad_payment_gets_its_code_and_reason_and_contests_nothing() {
    type Spoil = fn(&mut Transaction);
    let (mut world, mut payer, coins) = start();
    let cases: [(Spoil, i32, &str); 14] = [
        (|it| it.output.clear(), -26, "bad-txns-vout-empty"),
        (|it| it.input.push(it.input[0].clone()), -26, "bad-txns-inputs-duplicate"),
        (|it| it.output[0].value = Amount::MAX, -26, "bad-txns-vout-negative"),
        (
            |it| it.output[0].value = Amount::MAX_MONEY + Amount::ONE_SAT,
            -26,
            "bad-txns-vout-toolarge",
        ),
        (|it| it.output[0].value = Amount::MAX_MONEY, -26, "bad-txns-txouttotal-toolarge"),
        (|it| it.output[0].value = Amount::ONE_BTC, -26, "bad-txns-in-belowout"),
        (|it| it.output[0].value += Amount::from_sat(999), -26, "min relay fee not met"),
        (|it| it.output[0].value -= Amount::ONE_SAT, -26, "mandatory-script-verify-flag-failed"),
        (|it| it.input[0].witness.clear(), -26, "mandatory-script-verify-flag-failed"),
        (|it| it.output = vec![it.output[0].clone(); 3300], -26, "tx-size"),
        (|it| it.input[0].previous_output.vout = 99, -25, "bad-txns-inputs-missingorspent"),
        (|it| it.input[0].sequence = Sequence::from_height(1), -26, "non-BIP68-final"),
        (
            |it| {
                (it.lock_time, it.input[0].sequence) = (LockTime::from_consensus(1), Sequence::ZERO)
            },
            -26,
            "non-final",
        ),
        (
            |it| it.output[0].script_pubkey = ScriptBuf::new_p2pkh(&PubkeyHash::all_zeros()),
            -26,
            "scriptpubkey",
        ),
    ];
    for (spoil, code, reason) in cases {
        let mut transaction = payer.transaction(&[&coins[0]]);
        spoil(&mut transaction);
        let refusal = Payment::new(&transaction).map_or_else(Some, |payment| {
            world.inject_vertex(0, 0..NODES, &[], std::slice::from_ref(&payment));
            refusal(&mut world, 0, &payment)
        });
        assert!(
            refusal
                .as_ref()
                .is_some_and(|it| it.code() == code && it.to_string().starts_with(reason)),
            "{reason}: {refusal:?}"
        );
    }
    settle(&mut world);
    assert!((0..NODES).all(|node| standing(&mut world, node).polls == 0));

    let [genuine, rival] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    world.register(&genuine);
    assert_eq!(
        [&genuine, &genuine, &rival].map(|it| refusal(&mut world, 0, it)),
        [None, None, Some(Refusal::Conflict)]
    );
    settle(&mut world);
    assert!(standing(&mut world, 1).convincing_polls < 40);
    assert_eq!(refusal(&mut world, 1, &genuine), Some(Refusal::AlreadyAccepted));
    assert_eq!(refusal(&mut world, 1, &rival), Some(Refusal::MissingOrSpent));
}

#[test]
fn a_chain_is_taken_in_order_up_to_its_limit() {
    let (mut world, mut payer, coins) = start();
    let (mut chain, mut left) = (Vec::new(), vec![coins[0].clone()]);
    for _ in 0..27 {
        chain.push(payer.pay(&Vec::from_iter(&left)));
        left = [0, 1].map(|number| Payer::coin(&chain[chain.len() - 1], number)).into();
    }
    let requests = Vec::from_iter(chain.iter().map(|payment| world.pay(0, payment)));
    settle(&mut world);
    assert_eq!(world.reply(requests[26]), Some(&Err(Refusal::TooDeep)));
    assert!(chain[..26].iter().all(|payment| acceptors(&world, payment) == NODES));
}

#[test]
fn a_flood_of_rivals_holds_few_at_a_time_and_one_that_peers_vote_for_still_wins() {
    let (mut world, mut payer, coins) = start();
    let favourite = payer.pay(&[&coins[0]]);
    world.partition(&[1]);
    gossip(&mut world, (0..NODES).filter(|&node| node != 1), &favourite);
    for _ in 0..20 {
        let rivals = Vec::from_iter((0..30).map(|_| payer.pay(&[&coins[0]])));
        rivals.iter().for_each(|rival| world.register(rival));
        world.inject_vertex(0, [1], &[], &rivals);
        world.run_for(MILLISECOND);
        assert!(standing(&mut world, 1).pending <= 8);
    }
    assert_eq!(standing(&mut world, 1).pending, 8);
    world.heal();
    // Before any list could be read.
    world.run_for(800 * MILLISECOND);
    assert_eq!(acceptors(&world, &favourite), NODES);
    settle(&mut world);
}

#[test]
fn a_flood_of_orphans_is_held_within_a_quota_and_delays_nobody() {
    let (mut world, mut payer, coins) = start();
    world.corrupt(0, Conduct::Silent);
    let (mut orphan, honest) = (payer.transaction(&[&coins[1]]), payer.pay(&[&coins[0]]));
    world.pay(1, &honest);
    for number in 0..3000u32 {
        orphan.input[0].previous_output.txid = Txid::hash(&number.to_le_bytes());
        orphan.input[0].witness =
            [vec![0; if number < 2000 { 1 } else { 100_000 }]].as_slice().into();
        world.inject_vertex(0, [1], &[], &[Payment::new(&orphan).unwrap()]);
        world.run_for(MILLISECOND / 4);
        let standing = standing(&mut world, 1);
        assert!(standing.vertices <= 513 && standing.vertex_bytes < 5 << 20, "{standing:?}");
    }
    assert_eq!(acceptors(&world, &honest), NODES - 1);
    settle(&mut world);
    assert_eq!((standing(&mut world, 1).vertices, standing(&mut world, 2).verified), (0, 1));
}

#[test]
fn a_contest_that_nobody_can_win_leaves_memory_but_not_its_preferences() {
    let (mut world, mut payer, coins) = start();
    let rivals = [(); 4].map(|()| payer.pay(&[&coins[0]]));
    (0..NODES).for_each(|node| _ = world.pay(node, &rivals[node % 4]));
    settle(&mut world);
    assert!((0..NODES).all(|node| matches!(
        standing(&mut world, node),
        Standing { vertices: 0, shelved: 4.., .. }
    )));

    // Were the contest forgotten, this would be accepted early, though a node may have decided.
    let late = payer.pay(&[&coins[0]]);
    assert_eq!(refusal(&mut world, 0, &late), Some(Refusal::Conflict));
    gossip(&mut world, 0..NODES, &late);
    settle(&mut world);
    assert_eq!(rivals.iter().chain([&late]).map(|it| acceptors(&world, it)).sum::<usize>(), 0);
}

#[test]
fn a_payment_that_peers_will_never_vote_for_is_not_reissued_for_ever() {
    let (mut world, mut payer, coins) = start();
    let rivals = [(); 4].map(|()| payer.pay(&[&coins[0]]));
    world.crash(0);
    (1..NODES).for_each(|node| _ = world.pay(node, &rivals[node % 4]));
    settle(&mut world);
    world.restart(0);
    world.run_for(SECOND);
    world.pay(0, &payer.pay(&[&coins[0]]));
    settle(&mut world);
    let standing = standing(&mut world, 0);
    assert!(matches!(standing, Standing { reissued: 5, shelved: 1, .. }), "{standing:?}");
}

#[test]
fn nothing_is_taken_that_rests_on_a_contest() {
    let (mut world, mut payer, coins) = start();
    let [a, b] = [(); 2].map(|()| payer.pay(&[&coins[0]]));
    let child = payer.pay(&[&Payer::coin(&a, 0)]);
    for payment in [&a, &b, &child] {
        gossip(&mut world, 0..NODES, payment);
        world.run_for(10 * MILLISECOND);
    }
    assert_eq!(standing(&mut world, 1).pending, 2);
    assert_eq!(refusal(&mut world, 1, &payer.pay(&[&Payer::coin(&a, 1)])), Some(Refusal::Conflict));
    settle(&mut world);
    assert_eq!(acceptors(&world, &child), NODES);
}

#[test]
fn forgeries_that_keep_coming_hold_up_neither_their_id_nor_other_clients() {
    let (mut world, mut payer, coins) = start();
    let [genuine, other] = [0, 1].map(|coin| payer.pay(&[&coins[coin]]));
    let forged = Payer::corrupt(&genuine);
    (0..200).for_each(|_| _ = world.inject_vertex(0, [1], &[], std::slice::from_ref(&forged)));
    world.submit(1, &forged);
    let request = world.pay(1, &other);
    gossip(&mut world, [1], &genuine);
    world.run_for(12 * MILLISECOND);
    assert!(matches!(standing(&mut world, 1), Standing { verified: ..10, pending: 2, .. }));
    assert_eq!(world.reply(request), Some(&Ok(other.id())));
}

#[test]
fn junk_beside_a_payment_does_not_stay_on_disk() {
    let (mut world, mut payer, coins) = start();
    let (honest, mut junk) = (payer.pay(&[&coins[0]]), payer.transaction(&[&coins[1]]));
    junk.input[0].witness = [vec![0; 300_000]].as_slice().into();
    world.register(&honest);
    world.inject_vertex(0, [1], &[], &[Payment::new(&junk).unwrap(), honest.clone()]);
    settle(&mut world);

    // A newcomer is sent whatever has been kept.
    let (_, before) = world.sent();
    world.wipe(1);
    world.restart(1);
    settle(&mut world);
    assert!(acceptors(&world, &honest) == NODES && world.sent().1 - before < 10_000);
}

#[test]
fn a_peer_that_offers_and_never_sends_cannot_keep_a_vertex_back() {
    let (mut world, mut payer, coins) = start();
    let payment = payer.pay(&[&coins[0]]);
    world.register(&payment);
    world.corrupt(0, Conduct::Silent);
    world.partition(&[1, 2]);
    world.set_link(1, 2, hedgerow_sim::Link::CUT);
    let vertex = world.inject_vertex(0, [2], &[], &[payment]);
    for round in 0..2000 {
        world.inject(0, 1, &Message::Offer(vec![vertex]));
        world.run_for(MILLISECOND);
        if round == 100 {
            world.set_link(1, 2, hedgerow_sim::Link::default());
        }
    }
    assert_eq!(standing(&mut world, 1).pending, 1);
}

#[test]
fn a_peer_that_asks_too_much_is_not_answered() {
    let (mut world, ..) = start();
    (0..1000).for_each(|number| world.inject(0, 1, &Message::List(number, 0)));
    assert!((800..1000).contains(&standing(&mut world, 1).dropped_messages));
}

#[test]
fn mangled_messages_are_dropped_or_harmless() {
    let (mut world, mut payer, coins) = start();
    let (payment, rng) = (payer.pay(&[&coins[0]]), &mut ChaCha8Rng::seed_from_u64(0));
    let vertex = Vertex::new(0, Vec::new(), std::slice::from_ref(&payment)).unwrap();
    let child = Vertex::new(
        1,
        vec![vertex.id()],
        &[payer.pay(&[&Payer::coin(&payment, 0)])].map(|it| Payer::corrupt(&it)),
    )
    .unwrap();
    let messages = [
        Message::Vertex(vertex.bytes().clone()),
        Message::Vertex(child.bytes().clone()),
        Message::Fetch(vec![Want::Vertex(vertex.id()), Want::Payment(payment.id())]),
        Message::Query(u64::MAX, vec![vertex.id(), child.id()]),
        Message::Standing { accepted: u64::MAX, asks: true },
        Message::List(1, u64::MAX),
        Message::Listed(1, vec![payment.id()], u64::MAX),
        Message::Confirm(1, vec![payment.id()]),
    ];
    world.register(&payment);
    for round in 0..4000 {
        let (mut bytes, now) = (messages[round % messages.len()].encode().to_vec(), world.now());
        for _ in 0..rng.random_range(0..3) {
            let place = rng.random_range(0..bytes.len());
            bytes[place] = *[0, 0xff, rng.random()].get(round % 3).unwrap();
        }
        let input =
            Input::Message(hedgerow_consensus::snow::Voter(rng.random_range(0..14)), bytes.into());
        world.validator(1).unwrap().handle(hedgerow_consensus::Instant::default() + now, input);
        world.inject(0, 1, &Message::Offer(Vec::new()));
        world.run_for(MILLISECOND);
    }
    settle(&mut world);
    assert!(standing(&mut world, 1).dropped_messages > 500);
    assert_eq!(acceptors(&world, &payment), NODES);
}
