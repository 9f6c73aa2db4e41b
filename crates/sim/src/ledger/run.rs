//! One seed, from start to verdict.

use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::snow::Parameters;
use hedgerow_ledger::bitcoin::Txid;
use hedgerow_ledger::{Kind, Payment, RequestId};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Coin, Conduct, Payer, Setup, World};
use crate::{Link, Violation};

const STEPS: usize = 40;

/// A contest that keeps leaning one way is shelved only after a thousand polls, at four a second.
const PATIENCE: Duration = Duration::from_secs(600);

/// What is chosen for all seeds.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// How the nodes poll.
    pub parameters: Parameters,
    /// The most stake that lies or loses its disk, as a share.
    pub faulty: f64,
}

/// What a run that passed has done.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    /// Honest payments that a node took, and that all accepted.
    pub payments: usize,
    /// Double spends.
    pub contests: usize,
    /// Those that had a winner.
    pub contests_won: usize,
    /// What honest nodes sent. It is the same whenever the seed is played.
    pub messages: u64,
}

/// Plays one seed: payments and double spends amid liars, partitions and crashes, and then calm.
pub fn run(seed: u64, scenario: Scenario) -> Result<Report, Violation> {
    Violation::unless_panic(|| {
        let mut rng = ChaCha8Rng::seed_from_u64(!seed);
        let payer = Payer::new(if rng.random() { Kind::Segwit } else { Kind::Taproot });
        let stakes = Vec::from_iter((0..rng.random_range(8..=16)).map(|_| rng.random_range(1..=4)));
        let latency = *[
            |_, _| Duration::from_millis(2),
            |a, b| Duration::from_millis(5 + 15 * ((a ^ b) % 4) as u64),
        ]
        .choose(&mut rng)
        .expect("there are some");
        let parameters = scenario.parameters;
        let setup = Setup {
            seed,
            stakes,
            parameters,
            coins: payer.grants(3 * STEPS),
            latency,
            bandwidth: None,
        };
        let world = World::new(setup.clone());
        let (coins, (honest, contests, forgetful, liars)) =
            (Payer::first_coins(world.genesis()), Default::default());
        let mut run = Run { world, rng, payer, coins, honest, contests, forgetful, liars };
        run.choose_faulty(&setup.stakes, scenario.faulty);
        run.play()
    })
}

/// One seed's world, and its load.
struct Run {
    world: World,
    rng: ChaCha8Rng,
    payer: Payer,
    /// Nobody has tried to spend these. Some are not accepted yet.
    coins: Vec<Coin>,
    honest: Vec<(RequestId, Txid)>,
    contests: Vec<Vec<Txid>>,
    liars: Vec<usize>,
    /// A node that loses its disk forgets its votes, so it counts among the faulty.
    forgetful: Vec<usize>,
}

impl Run {
    fn choose_faulty(&mut self, stakes: &[u64], share: f64) {
        let (mut nodes, mut left) =
            (Vec::from_iter(self.world.nodes()), stakes.iter().sum::<u64>() as f64 * share);
        nodes.shuffle(&mut self.rng);
        for node in nodes {
            if stakes[node] as f64 > left {
                continue;
            }
            left -= stakes[node] as f64;
            if self.rng.random_bool(0.2) {
                self.forgetful.push(node);
            } else {
                self.world
                    .corrupt(node, *Conduct::ALL.choose(&mut self.rng).expect("there are some"));
                self.liars.push(node);
            }
        }
    }

    fn play(mut self) -> Result<Report, Violation> {
        for _ in 0..STEPS {
            match self.rng.random_range(0..10) {
                0..4 => self.pay(),
                4..6 => self.double_spend(),
                6 => self.forge(),
                _ => self.break_something(),
            }
            let pause = Duration::from_secs(2).mul_f64(self.rng.random::<f64>().powi(6));
            self.world.run_for(Duration::from_millis(pause.as_millis() as u64));
        }
        self.world.heal();
        self.world.nodes().for_each(|node| self.world.restart(node));
        // A client whose node was slow to answer may be told only now.
        self.world.run_for(Duration::from_secs(1));
        let (nodes, is_taken) =
            (self.world.honest(), |it: &&(_, _)| self.world.reply(it.0).is_some_and(Result::is_ok));
        let taken = Vec::from_iter(self.honest.iter().filter(is_taken).map(|it| it.1));
        let mut owed =
            Vec::from_iter(nodes.iter().flat_map(|&node| taken.iter().map(move |&id| (node, id))));
        self.world.run_until(PATIENCE, |world| {
            while owed.pop_if(|&mut (node, id)| world.has_accepted(node, id)).is_some() {}
            owed.is_empty()
        });
        // A liar could keep the others answering it.
        self.world.run_for(Duration::from_secs(2));
        self.liars.iter().for_each(|&liar| self.world.crash(liar));
        let is_silent = self.world.run_until(PATIENCE, |world| world.is_at_rest());
        self.world.check()?;
        let describe = |&node| {
            let it = self.world.validator(node)?.standing();
            Some(format!(
                "{node}: ready {}, {} accepted, {} undecided, {} shelved",
                it.ready, it.accepted, it.pending, it.shelved
            ))
        };
        let states = Vec::from_iter(nodes.iter().filter_map(describe)).join("; ");
        if let Some((node, id)) = owed.pop() {
            return Err(Violation::Progress(format!(
                "node {node} has not accepted the honest payment {id} ({states})"
            )));
        } else if !is_silent {
            return Err(Violation::Progress(format!(
                "the network does not fall silent ({states})"
            )));
        }

        let world = &self.world;
        let is_won =
            |rivals: &&Vec<Txid>| rivals.iter().any(|&id| world.has_accepted(nodes[0], id));
        let (contests, contests_won) =
            (self.contests.len(), self.contests.iter().filter(is_won).count());
        Ok(Report { payments: taken.len(), contests, contests_won, messages: world.sent().0 })
    }

    fn any_node(&mut self) -> usize {
        self.rng.random_range(self.world.nodes())
    }

    fn some_nodes(&mut self) -> Vec<usize> {
        let share = self.rng.random_range(0.1..0.6);
        self.world.nodes().filter(|_| self.rng.random_bool(share)).collect()
    }

    /// Often one of the newest, whose payment may be undecided.
    fn take_coin(&mut self) -> Coin {
        let newest = self.coins.len() - 1;
        let place = if self.rng.random() { newest } else { self.rng.random_range(0..newest) };
        self.coins.swap_remove(place)
    }

    fn pay(&mut self) {
        let node = self.any_node();
        for _ in 0..self.rng.random_range(1..=3) {
            let coins = Vec::from_iter((0..self.rng.random_range(1..=2)).map(|_| self.take_coin()));
            let payment = self.payer.pay(&Vec::from_iter(&coins));
            if self.rng.random_bool(0.2) {
                self.spread(&[Payer::corrupt(&payment)]);
            }
            let request = self.world.pay(node, &payment);
            if !self.liars.contains(&node) && !self.forgetful.contains(&node) {
                self.honest.push((request, payment.id()));
                self.coins.extend([0, 1].map(|number| Payer::coin(&payment, number)));
            }
        }
    }

    /// Through a liar, or else as a client would.
    fn spread(&mut self, payments: &[Arc<Payment>]) {
        let (liar, to) = (self.liars.choose(&mut self.rng).copied(), self.some_nodes());
        match liar.filter(|_| self.rng.random()) {
            Some(liar) => _ = self.world.inject_vertex(liar, to, &[], payments),
            None => to
                .iter()
                .take(2)
                .for_each(|&node| payments.iter().for_each(|it| _ = self.world.submit(node, it))),
        }
    }

    fn double_spend(&mut self) {
        let (x, y) = (&self.take_coin(), &self.take_coin());
        let spends = match self.rng.random_range(0..8) {
            0 => vec![vec![x]; 12],
            1..3 => vec![vec![x], vec![x, y], vec![y]],
            _ => vec![vec![x]; 2],
        };
        let rivals = Vec::from_iter(spends.iter().map(|coins| self.payer.pay(coins)));
        self.contests.push(rivals.iter().map(|rival| rival.id()).collect());
        let head_start = Duration::from_millis(
            *[0, 0, 5, 50, 300].choose(&mut self.rng).expect("there are some"),
        );
        for rival in rivals {
            let child =
                self.rng.random_bool(0.3).then(|| self.payer.pay(&[&Payer::coin(&rival, 0)]));
            let payments = Vec::from_iter([rival].into_iter().chain(child));
            payments.iter().for_each(|payment| self.world.register(payment));
            self.spread(&payments);
            self.world.run_for(head_start);
        }
    }

    /// A payment that is not signed, and an orphan that rests on it.
    fn forge(&mut self) {
        let coin = self.take_coin();
        let forged = Payer::corrupt(&self.payer.pay(&[&coin]));
        let orphan = self.payer.pay(&[&Payer::coin(&forged, 0)]);
        self.spread(&[orphan, forged]);
        self.coins.push(coin);
    }

    fn break_something(&mut self) {
        let (node, some) = (self.any_node(), self.some_nodes());
        match self.rng.random_range(0..10) {
            0..2 => self.world.partition(&some),
            2 => self.world.partition(&[node]),
            3 => {
                let jitter = Duration::from_millis(self.rng.random_range(0..500));
                let link = Link {
                    loss: self.rng.random_range(0.0..0.5),
                    repeats: 0.1,
                    jitter,
                    ..Link::default()
                };
                some.into_iter()
                    .filter(|&it| it != node)
                    .for_each(|peer| self.world.set_link(node, peer, link));
            }
            4 => self.world.crash(node),
            5 => {
                some.iter().for_each(|&node| self.world.crash(node));
                some.iter().for_each(|&node| self.world.restart(node));
            }
            6 => self.forgetful.iter().for_each(|&node| self.world.wipe(node)),
            _ => {
                self.world.heal();
                self.world.nodes().for_each(|node| self.world.restart(node));
            }
        }
    }
}
