//! The payment network, in stories and in seeds.

mod bad_input;
mod recovery;
mod seeds;
mod traps;

use std::sync::Arc;
use std::time::Duration;

use hedgerow_ledger::{Kind, Payment, Refusal, Standing};
use hedgerow_sim::ledger::{Coin, Payer, Setup, World};

const NODES: usize = 12;
const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

fn start_with(kind: Kind, nodes: usize, coins: usize) -> (World, Payer, Vec<Coin>) {
    let payer = Payer::new(kind);
    let mut world = World::new(Setup::local(nodes, payer.grants(coins)));
    world.run_for(SECOND);
    let coins = Payer::first_coins(world.genesis());
    (world, payer, coins)
}

fn start() -> (World, Payer, Vec<Coin>) {
    start_with(Kind::Segwit, NODES, 8)
}

/// Gives these nodes a payment, as their peers' gossip would.
fn gossip(world: &mut World, nodes: impl IntoIterator<Item = usize>, payment: &Arc<Payment>) {
    world.register(payment);
    let (some, others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|&node| node != 0);
    world.inject_vertex(0, some, &[], std::slice::from_ref(payment));
    world.inject_vertex(1, others, &[], std::slice::from_ref(payment));
}

/// Runs until the network is silent, and checks it.
fn settle(world: &mut World) {
    let is_silent = world.run_until(120 * SECOND, |world| world.is_at_rest());
    world.check().unwrap();
    assert!(is_silent, "it does not fall silent");
}

/// How many honest nodes have accepted it.
fn acceptors(world: &World, payment: &Payment) -> usize {
    world.honest().into_iter().filter(|&node| world.has_accepted(node, payment.id())).count()
}

fn standing(world: &mut World, node: usize) -> Standing {
    world.validator(node).unwrap().standing()
}

fn refusal(world: &mut World, node: usize, payment: &Arc<Payment>) -> Option<Refusal> {
    let request = world.submit(node, payment);
    assert!(world.run_until(SECOND, |world| world.reply(request).is_some()));
    world.reply(request).unwrap().clone().err()
}
