//! Unions, intersections and differences of sorted sets, among which plain sets may be.

use super::{own, show, store};
use crate::budget::{cost, memory};
use crate::commands::Call;
use crate::commands::sets::{Operation, check_inputs, limit};
use crate::commands::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Database, Kind, View};
use crate::number::parse_double;
use crate::resp::Reply;

/// The sets to combine, and the options for doing so.
struct Combination<'a> {
    sets: Vec<View<'a>>,
    weights: Vec<f64>,
    aggregate: fn(f64, f64) -> f64,
    with_scores: bool,
    limit: usize,
}

/// Infinity times zero, or minus infinity, counts as zero.
fn or_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

fn sum(a: f64, b: f64) -> f64 {
    or_zero(a + b)
}

impl<'a> Combination<'a> {
    fn parse(db: &'a Database, call: Call<'_>) -> Result<Self, CommandError> {
        let (stores, counts) = (call.name.ends_with("store"), call.name.ends_with("card"));
        let args = &call.args[stores.into()..];
        let count @ 1.. = integer(args[0])? else {
            return Err(
                format!("ERR at least 1 input key is needed for '{}' command", call.name).into()
            );
        };
        let (keys, mut options) =
            args[1..].split_at_checked(count as usize).ok_or(CommandError::SYNTAX)?;
        let read = |key: &&[u8]| {
            db.read(key, Kind::SortedSet, call.now).or_else(|_| db.read(key, Kind::Set, call.now))
        };
        let (sets, weights) =
            (keys.iter().map(read).collect::<Result<_, _>>()?, vec![1.0; keys.len()]);
        let mut it = Self { sets, weights, aggregate: sum, with_scores: false, limit: usize::MAX };
        let weighs = Operation::of(call) != Operation::Difference && !counts;
        while let [option, rest @ ..] = options {
            options = match (&keyword(option)[..], rest) {
                (b"WEIGHTS", _) if weighs && rest.len() >= keys.len() => {
                    let weights = rest[..keys.len()].iter().map(|word| parse_double(word));
                    let refusal = CommandError::new("ERR weight value is not a float");
                    it.weights = weights.collect::<Option<_>>().ok_or(refusal)?;
                    &rest[keys.len()..]
                }
                (b"AGGREGATE", [name, rest @ ..]) if weighs => {
                    it.aggregate = match &keyword(name)[..] {
                        b"SUM" => sum,
                        b"MIN" => |a, b| if b < a { b } else { a },
                        b"MAX" => |a, b| if b > a { b } else { a },
                        _ => return Err(CommandError::SYNTAX),
                    };
                    rest
                }
                (b"WITHSCORES", _) if !stores && !counts => {
                    it.with_scores = true;
                    rest
                }
                (b"LIMIT", [word, rest @ ..]) if counts => {
                    it.limit = limit(word)?;
                    rest
                }
                _ => return Err(CommandError::SYNTAX),
            };
        }
        check_inputs(&it.sets, call).map(|()| it)
    }

    /// The members of the result, in order.
    fn run(&self, call: Call<'_>) -> Result<Vec<(&[u8], f64)>, CommandError> {
        let operation = Operation::of(call);
        let mut inputs = Vec::from_iter(self.sets.iter().zip(&self.weights));
        match operation {
            Operation::Difference => inputs.truncate(1),
            // Sums round as in Redis, which adds the smaller sets first.
            _ => inputs.sort_by_key(|(set, _)| set.len()),
        }
        let names = operation.apply(&self.sets, usize::MAX, call)?;
        call.budget.pay_ahead(names.len(), 2 * cost::LOOKUP)?;
        call.budget.gather(names.len(), memory::INDEXED)?;
        let mut scores = foldhash::HashMap::from_iter(names.iter().map(|&name| (name, None)));
        for (set, weight) in inputs {
            let add = |name: &[u8]| {
                let (Some(total), Some(score)) = (scores.get_mut(name), set.score(name)) else {
                    return;
                };
                // Redis's intersection leaves a later product as it is.
                let is_raw = operation == Operation::Intersection && total.is_some();
                let score = if is_raw { score * weight } else { or_zero(score * weight) };
                *total = Some(total.map_or(score, |total| (self.aggregate)(total, score)));
            };
            match set.len() < names.len() {
                true => set.names().for_each(add),
                false => names.iter().copied().for_each(add),
            }
        }
        let mut members =
            Vec::from_iter(scores.into_iter().map(|(name, it)| (name, it.unwrap_or(0.0) + 0.0)));
        members.sort_unstable_by(|a, b| a.1.total_cmp(&b.1).then_with(|| a.0.cmp(b.0)));
        Ok(members)
    }
}

/// ZUNION, ZINTER and ZDIFF.
pub(crate) fn combine(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let combination = Combination::parse(db, call)?;
    let members = combination.run(call)?;
    show(members.iter().copied(), members.len(), combination.with_scores, reply);
    Ok(())
}

/// Their forms with STORE.
pub(crate) fn combine_and_store(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let members = own(Combination::parse(db, call)?.run(call)?, call)?;
    store(db, call.args[0], call.name, &members, reply)
}

pub(crate) fn zintercard(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let Combination { sets, limit, .. } = Combination::parse(db, call)?;
    reply.count(Operation::Intersection.apply(&sets, limit, call)?.len());
    Ok(())
}
