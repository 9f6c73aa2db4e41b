//! Checks of one list's history that linearizability would miss, or not explain.

use std::collections::BTreeMap;

use super::{Action, Operation, Outcome};
use crate::Violation;

pub(super) fn final_list<'a>(
    key: &str,
    operations: &[&'a Operation],
) -> Result<&'a str, Violation> {
    match operations.last().map(|operation| &operation.outcome) {
        Some(Outcome::Got(list)) => Ok(list.as_deref().unwrap_or_default()),
        _ => Err(Violation::Progress(format!("the final read of {key} did not succeed"))),
    }
}

/// Once if acknowledged, never if refused, at most once if unknown, and always whole.
pub(super) fn each_write_counts_as_told(
    list: &str,
    operations: &[&Operation],
) -> Result<(), Violation> {
    for Operation { action, outcome, .. } in operations {
        let Action::Append { parts, .. } = action else { continue };
        let whole = list.matches(&parts.concat()).count();
        let allowed = match outcome {
            Outcome::Appended(_) => 1..=1,
            Outcome::NotExecuted => 0..=0,
            _ => 0..=1,
        };
        if !allowed.contains(&whole) || parts.iter().any(|part| list.matches(part).count() != whole)
        {
            return Err(Violation::Durability(format!(
                "{action:?} was {outcome:?}, but left {list:?}"
            )));
        }
    }
    Ok(())
}

/// Pipelined commands overlap in time, so linearizability alone would let them swap.
pub(super) fn connections_keep_their_order(operations: &[&Operation]) -> Result<(), Violation> {
    let mut length_seen = BTreeMap::new();
    for Operation { connection, action, outcome, .. } in operations {
        let (before, after) = match (action, outcome) {
            (Action::Append { parts, .. }, &Outcome::Appended(length)) => {
                (length.saturating_sub(parts.concat().len()), length)
            }
            (_, Outcome::Got(list)) => [list.as_ref().map_or(0, String::len); 2].into(),
            _ => continue,
        };
        if length_seen.insert(connection, after) > Some(before) {
            let overtaking =
                format!("{action:?} overtook an earlier command of connection {connection}");
            return Err(Violation::Order(overtaking));
        }
    }
    Ok(())
}

/// Each token that was pushed was popped once or is `left`, but for one for each pop whose outcome
/// is unknown.
pub(super) fn each_token_is_taken_once(
    left: &str,
    operations: &[&Operation],
) -> Result<(), Violation> {
    let (mut seen, mut may_be_lost) = (left.to_owned(), 0);
    for operation in operations {
        match (&operation.action, &operation.outcome) {
            (Action::Pop(_), Outcome::Got(Some(token))) => seen += token,
            (Action::Pop(_), Outcome::Unknown) => may_be_lost += 1,
            _ => {}
        }
    }
    for Operation { action, outcome, .. } in operations {
        let Action::Push(token) = action else { continue };
        match (seen.matches(token).count(), outcome) {
            (0, Outcome::NotExecuted) | (1, Outcome::Done) | (0 | 1, Outcome::Unknown) => {}
            (0, _) if may_be_lost > 0 => may_be_lost -= 1,
            (times, _) => {
                return Err(Violation::Durability(format!(
                    "{action:?} was {outcome:?}, but came out {times} times"
                )));
            }
        }
    }
    Ok(())
}
