//! Steady payments among nodes that are spread over twenty cities.

use std::sync::LazyLock;
use std::time::Duration;

use hedgerow_consensus::snow::Parameters;
use hedgerow_ledger::Kind;
use rand::RngExt;

use super::{Payer, Setup, World};
use crate::Violation;

/// Latitude and longitude.
const CITIES: [(f64, f64); 20] = [
    (40.7, -74.0),  // New York
    (37.8, -122.4), // San Francisco
    (41.9, -87.6),  // Chicago
    (32.8, -96.8),  // Dallas
    (47.6, -122.3), // Seattle
    (43.7, -79.4),  // Toronto
    (51.5, -0.1),   // London
    (50.1, 8.7),    // Frankfurt
    (52.4, 4.9),    // Amsterdam
    (48.9, 2.4),    // Paris
    (47.4, 8.5),    // Zurich
    (55.8, 37.6),   // Moscow
    (41.0, 29.0),   // Istanbul
    (25.2, 55.3),   // Dubai
    (1.4, 103.8),   // Singapore
    (22.3, 114.2),  // Hong Kong
    (31.2, 121.5),  // Shanghai
    (37.6, 127.0),  // Seoul
    (35.7, 139.7),  // Tokyo
    (-33.9, 151.2), // Sydney
];

/// Light in glass, on a route that is 1.8 times the great circle.
const KILOMETRES_PER_SECOND: f64 = 200_000.0 / 1.8;
const LAST_MILE: Duration = Duration::from_millis(1);

/// The thesis's 20 Mbit/s for each node.
const BANDWIDTH: u64 = 2_500_000;

const PAYMENT_INTERVAL: Duration = Duration::from_millis(10);
const WARM_UP_PAYMENTS: usize = 150;
const MEASURED_PAYMENTS: usize = 200;

/// The load goes on while the measured payments are decided.
const LATER_PAYMENTS: usize = 150;

static ONE_WAY: LazyLock<[[Duration; 20]; 20]> = LazyLock::new(|| {
    CITIES.map(|from| {
        CITIES.map(|to| {
            let [a, b, turn] = [from.0, to.0, from.1 - to.1].map(f64::to_radians);
            let kilometres =
                6371.0 * (a.sin() * b.sin() + a.cos() * b.cos() * turn.cos()).min(1.0).acos();
            LAST_MILE + Duration::from_micros((kilometres / KILOMETRES_PER_SECOND * 1e6) as u64)
        })
    })
});

/// Between two of the cities.
pub fn mean_round_trip() -> Duration {
    2 * ONE_WAY.as_flattened().iter().sum::<Duration>() / (CITIES.len() as u32).pow(2)
}

/// What the measured payments cost.
pub struct Survey {
    /// For each honest one, from its submission until that node has its acceptance on disk.
    pub latencies: Vec<Duration>,
    /// What a node sends for each payment, on average.
    pub messages: f64,
    /// The size of that.
    pub bytes: f64,
}

/// A client in each city pays through one node, at the thesis's parameters. A share of the payments
/// each have a rival, which goes to another city at the same moment.
pub fn survey(nodes: usize, double_spends: f64, seed: u64) -> Result<Survey, Violation> {
    let (mut payer, measured) =
        (Payer::new(Kind::Segwit), WARM_UP_PAYMENTS..WARM_UP_PAYMENTS + MEASURED_PAYMENTS);
    let mut world = World::new(Setup {
        seed,
        parameters: Parameters::THESIS,
        latency: |from, to| ONE_WAY[from % CITIES.len()][to % CITIES.len()],
        bandwidth: Some(BANDWIDTH),
        ..Setup::local(nodes, payer.grants(measured.end + LATER_PAYMENTS))
    });
    let (mut honest, mut sent) = (Vec::new(), Vec::new());
    for (number, coin) in Payer::first_coins(world.genesis()).iter().enumerate() {
        sent.push(world.sent());
        let (city, payment) = (world.rng.random_range(0..CITIES.len()), payer.pay(&[coin]));
        world.pay(city, &payment);
        if world.rng.random_bool(double_spends) {
            let other = (city + world.rng.random_range(1..CITIES.len())) % CITIES.len();
            world.pay(other, &payer.pay(&[coin]));
        } else if measured.contains(&number) {
            honest.push((city, payment.id(), world.now()));
        }
        world.run_for(PAYMENT_INTERVAL);
    }
    let latencies = |world: &World| {
        honest
            .iter()
            .map(|&(node, id, start)| Some(world.accepted_at(node, id)? - start))
            .collect::<Option<Vec<_>>>()
    };
    world.run_until(Duration::from_secs(30), |world| latencies(world).is_some());
    world.check()?;
    let (from, to, each) =
        (sent[measured.start], sent[measured.end], (nodes * MEASURED_PAYMENTS) as f64);
    Ok(Survey {
        latencies: latencies(&world)
            .ok_or(Violation::Progress("an honest payment was not accepted".into()))?,
        messages: (to.0 - from.0) as f64 / each,
        bytes: (to.1 - from.1) as f64 / each,
    })
}
