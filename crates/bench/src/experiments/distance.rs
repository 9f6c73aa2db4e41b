use std::time::Duration;

use super::Lab;
use crate::load::{Load, Plan};
use crate::report::Table;
use crate::statistics::{median, millis};
use crate::{Network, Outcome, Shape};

const ROUND_TRIP: Duration = Duration::from_millis(100);
const SPAN: Duration = Duration::from_secs(4);

/// The median write and read with 100 ms between three members, in round trips, with a client on
/// each at once.
pub fn distance(lab: &Lab) -> anyhow::Result<Outcome> {
    let header = [
        "Round trips",
        "Write on the leader",
        "On the slower other",
        "Read on the leader",
        "On the slower other",
    ];
    let mut table = Table::new(header);
    for system in lab.consensus_systems() {
        let network = Network::start(3)?;
        network.shape(|_, _| Shape::delayed(ROUND_TRIP / 2));
        let cluster = lab.deploy(system, 3, Some((&network, ROUND_TRIP)))?;
        let leader = cluster.leader()?;
        let endpoints = [0, 1, 2].map(|offset| cluster.endpoint((leader + offset) % 3));
        let mut cells = vec![system.to_string()];
        for reads in [false, true] {
            let samples =
                Load::run(&endpoints, Plan { reads, ..Plan::ONE_AT_A_TIME }.at(50.0), SPAN)?;
            let [on_leader, next, third] = [0, 1, 2].map(|endpoint| {
                let own = samples.iter().filter(|sample| sample.endpoint == endpoint);
                median(own.map(|sample| sample.millis())) / millis(ROUND_TRIP)
            });
            cells.extend([on_leader, next.max(third)].map(|trips| format!("{trips:.2}")));
        }
        table.push::<5>(cells.try_into().expect("each column has a cell"));
    }
    Ok(Outcome::real("100 ms between three members", table))
}
