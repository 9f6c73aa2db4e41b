use hedgerow_sim::ledger::{Report, Scenario};

use crate::arguments::ledger::{Sim, Snow};
use crate::commands::sim::play;

pub(super) fn run(sim: &Sim) -> anyhow::Result<()> {
    let scenario = Scenario { parameters: sim.snow.parameters()?, faulty: sim.faulty };
    let flags = Snow::flags_for(&scenario.parameters);
    let replay = |seed| format!("ledger sim --seed {seed} --faulty {} {flags}", sim.faulty);
    let add_up = |reports: &[Report]| {
        let sum = |of: fn(&Report) -> usize| reports.iter().map(of).sum::<usize>();
        format!(
            "{} honest payments, {} double spends of which {} had a winner, {} messages",
            sum(|it| it.payments),
            sum(|it| it.contests),
            sum(|it| it.contests_won),
            sum(|it| it.messages as usize),
        )
    };
    play(&sim.seeds, false, |seed| hedgerow_sim::ledger::run(seed, scenario), replay, add_up)
}
