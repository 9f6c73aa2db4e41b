//! What two cores cannot carry, in the simulator. Its processors are infinitely quick.

use std::time::Duration;

use hedgerow_sim::{Arrivals, Link, Sample, Setup, Traffic, World};

use super::Lab;
use crate::report::{Plot, Table};
use crate::statistics::{median, millis};
use crate::{Outcome, geography};

const SECOND: Duration = Duration::from_secs(1);

/// 100 Mbit/s each way.
const BANDWIDTH: u64 = 12_500_000;

fn setup(lab: &Lab, members: usize) -> Setup {
    let mut setup = Setup { engine: lab.engine, audits_tables: false, ..Setup::local(members) };
    setup.limits.segment_bytes = 1 << 20;
    setup
}

fn median_millis(samples: &[Sample]) -> f64 {
    median(samples.iter().map(|sample| millis(sample.latency)))
}

/// Five regions with 200 writes a second in each, under hedging delays that are forced.
pub fn hedging(lab: &Lab) -> anyhow::Result<Outcome> {
    let header = [
        "Hedging delay",
        "Writes a second",
        "Median",
        "Bytes sent for a write",
        "Longest wait once the leader is frozen",
        "To the least for three rounds",
    ];
    let mut table = Table::new(header);
    let forced = [0, 50, 100, 200, 500, 3000].map(|millis| Some(Duration::from_millis(millis)));
    for hedge_delay in [None].into_iter().chain(forced) {
        let name =
            hedge_delay.map_or("Measured".into(), |delay| format!("{} ms", delay.as_millis()));
        lab.note(&name);
        let mut world = World::new(Setup { hedge_delay, ..setup(lab, 5) });
        for (from, to) in (0..5).flat_map(|from| (0..5).map(move |to| (from, to))) {
            world.set_link(
                from,
                to,
                Link { delay: geography::one_way(from, to), ..Link::default() },
            );
        }
        world.run_for(5 * SECOND);
        let mut traffic = Traffic::new(&mut world, 0..5, Arrivals::Poisson(200.0));
        traffic.run(&mut world, 3 * SECOND);
        let sent_before = world.bytes_sent();
        let samples = traffic.run(&mut world, 10 * SECOND);
        let bytes = (world.bytes_sent() - sent_before) / samples.len() as u64;
        let leader = world.leader().unwrap_or(0);
        world.set_paused(leader, true);
        let longest = traffic.run(&mut world, 5 * SECOND).iter().map(|sample| sample.latency).max();
        let longest = longest.unwrap_or_default();
        world.check()?;
        table.push([
            name,
            (samples.len() / 10).to_string(),
            format!("{:.0} ms", median_millis(&samples)),
            bytes.to_string(),
            format!("{:.0} ms", millis(longest)),
            format!("{:.2}", longest.div_duration_f64(geography::least_takeover(leader))),
        ]);
    }
    Ok(Outcome::simulated("Hedging delays", table))
}

/// Five members on a local network. The leader becomes the slowest machine of the five.
pub fn unequal(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut world = World::new(setup(lab, 5));
    world.run_for(SECOND);
    let mut traffic = Traffic::new(&mut world, 2..5, Arrivals::Poisson(300.0));
    let mut table = Table::new(["Seconds", "Leader", "Its slowness", "Median write"]);
    let slowness = [8, 4, 0, 0, 0].map(Duration::from_millis);
    slowness.iter().enumerate().for_each(|(member, &by)| world.set_slowness(member, by));
    for step in 0..6 {
        let leader = world.leader();
        let samples = traffic.run(&mut world, SECOND / 4);
        table.push([
            format!("{:.2}", f64::from(step) / 4.0),
            leader.map_or("None".into(), |leader| leader.to_string()),
            leader.map_or(String::new(), |leader| format!("{} ms", slowness[leader].as_millis())),
            format!("{:.1} ms", median_millis(&samples)),
        ]);
    }
    world.check()?;
    Ok(Outcome::simulated("Unequal machines", table))
}

/// Throughput where each member has 100 Mbit/s: with clients on every member, and with all of them
/// on the leader, whose lane then ships every payload.
pub fn scale(lab: &Lab) -> anyhow::Result<Outcome> {
    const SIZES: [usize; 6] = [3, 5, 7, 9, 11, 13];
    let mut table = Table::new([
        "Thousands of writes a second",
        "3 members",
        "5",
        "7",
        "9",
        "11",
        "13",
        "11 to 3",
    ]);
    let mut plot = Plot::new("Throughput at 100 Mbit/s", "Members", "Thousands of writes a second");
    for command_bytes in [17, 73, 265] {
        for (is_spread, how) in [(true, "lanes"), (false, "one shipper")] {
            let name = format!("{command_bytes} bytes, {how}");
            lab.note(&name);
            let rates = SIZES.map(|members| saturate(lab, members, is_spread, command_bytes) / 1e3);
            let cells = rates.map(|rate| format!("{rate:.1}"));
            let row =
                [&[name.clone()][..], &cells, &[format!("{:.0}%", rates[4] / rates[0] * 100.0)]]
                    .concat();
            table.push::<8>(row.try_into().expect("each column has a cell"));
            plot.add(name, SIZES.map(|members| members as f64).into_iter().zip(rates));
        }
    }
    Ok(Outcome::simulated("3 to 13 members", table).and_plot(plot))
}

fn saturate(lab: &Lab, members: usize, is_spread: bool, command_bytes: usize) -> f64 {
    let mut world = World::new(Setup { bandwidth: Some(BANDWIDTH), ..setup(lab, members) });
    world.run_for(SECOND);
    let (origins, burst) = (if is_spread { members } else { 1 }, 4096 / command_bytes);
    // About a twentieth of a second's worth for each origin's card.
    let depth = (BANDWIDTH as usize / 20 / 4096 / (members - 1)).max(2);
    let traffic = Traffic::new(&mut world, 0..origins, Arrivals::Closed(depth));
    let mut traffic = traffic.with_bursts(burst, command_bytes);
    traffic.run(&mut world, SECOND / 2);
    (traffic.run(&mut world, SECOND).len() * burst) as f64
}
