use hedgerow_consensus::snow::Risk;

use crate::arguments::ledger::{Params, Snow};
use crate::output::say;

pub(super) fn run(params: &Params) -> anyhow::Result<()> {
    let (Params { nodes, faulty, .. }, parameters) = (params, params.snow.parameters()?);
    let risk = Risk::of(&parameters, *nodes, *faulty);
    let chance = |bound: f64| match bound {
        1.0.. => "no bound".into(),
        bound => format!("at most {:.1e}", bound.max(1e-300)),
    };
    let polls = |count: f64| match count {
        ..1e6 => format!("{count:.0}"),
        ..1e300 => format!("{count:.1e}"),
        _ => "over 1e300".into(),
    };
    say!(
        "For {nodes} validators, with {:.1}% of the stake faulty, and\n{}\n\n\
         Chance of a safety failure, for each double spend\n  \
           if every node hears of both spends:  {}\n  \
           if some node hears of only one:      {}\n\n\
         Expected polls, while the faulty stake is silent\n  \
           for a payment without a rival:       {}\n  \
           for the winner of a contest:         {}, once all prefer it\n\n\
         This assumes that:\n\
         - Honest validators have equal stakes, poll equally often, and start on either side.\n\
         - The faulty stake sees everything and votes at will, for {} polls of each node. It cannot\n  \
           predict a sample, or choose which messages between honest nodes are late.\n\
         - A node changes sides after any one poll, as in Snowflake. The ledger runs Snowball,\n  \
           for which this is an estimate.\n\
         - Polls are independent. Those that run at once see nearly the same network.\n\
         No bound is given on the time to settle a contest, which liars can put off.",
        faulty * 100.0,
        Snow::flags_for(&parameters),
        chance(risk.contested),
        chance(risk.early),
        polls(risk.polls_uncontested),
        polls(risk.polls_contested),
        Risk::HORIZON,
    );
    Ok(())
}
