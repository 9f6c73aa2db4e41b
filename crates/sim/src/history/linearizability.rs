//! One key's history, put to Porcupine.

use porcupine_rs::Model;

use super::{Action, Operation, Outcome};
use crate::Violation;

/// One operation on a key, with its result.
#[derive(Clone, Debug, PartialEq)]
enum Step {
    Append {
        text: String,
        length: usize,
    },
    Set(String),
    Get(String),
    /// A read that found an expiring key gone, which it may be at any time, but then stays.
    Expired,
}

/// The sequential model of one key.
#[derive(Clone)]
struct StringKey;

impl Model for StringKey {
    type State = String;
    type Op = Step;
    type Metadata = ();

    fn init() -> String {
        String::new()
    }

    fn step(value: &String, step: &Step) -> (bool, String) {
        match step {
            Step::Append { text, length } => {
                (value.len() + text.len() == *length, value.clone() + text)
            }
            Step::Set(token) => (true, token.clone()),
            Step::Get(seen) => (seen == value, value.clone()),
            Step::Expired => (true, String::new()),
        }
    }
}

type Timed = porcupine_rs::Operation<StringKey>;

/// The search is exponential in the reads that overlap, so it is spared those that others imply.
fn without_implied_reads(mut history: Vec<Timed>) -> Vec<Timed> {
    for at in (0..history.len()).rev() {
        let read = history.remove(at);
        let mut alike = history.iter().filter(|other| other.op == read.op);
        let ends_sooner = |other: &Timed| other.return_time <= read.return_time;
        let starts_later = |other: &Timed| other.call_time >= read.call_time;
        let is_implied = match read.op {
            // No value ever comes back, so it held all the time between two reads of it.
            Step::Get(_) => alike.clone().any(ends_sooner) && alike.any(starts_later),
            Step::Expired => alike.any(|other| ends_sooner(other) && starts_later(other)),
            Step::Append { .. } | Step::Set(_) => false,
        };
        if !is_implied {
            history.insert(at, read);
        }
    }
    history
}

/// `step_of` leaves out a write of unknown outcome that nobody saw: it fits after all else.
fn check(
    key: &str,
    operations: &[&Operation],
    step_of: impl Fn(&Operation) -> Option<Step>,
) -> Result<(), Violation> {
    let timed = |operation: &&Operation| {
        let unbounded = operation.outcome == Outcome::Unknown;
        Some(Timed {
            op: step_of(operation)?,
            call_time: operation.called.as_nanos() as i64,
            return_time: if unbounded { i64::MAX } else { operation.returned.as_nanos() as i64 },
            client_id: None,
            metadata: None,
        })
    };
    let history = without_implied_reads(operations.iter().filter_map(timed).collect());
    if history.is_empty() || porcupine_rs::check_operations(&history) {
        return Ok(());
    }
    Err(Violation::Linearizability(format!(
        "no order explains the {} operations on {key}",
        operations.len()
    )))
}

pub(super) fn check_list(
    key: &str,
    list: &str,
    operations: &[&Operation],
) -> Result<(), Violation> {
    check(key, operations, |operation| match (&operation.action, &operation.outcome) {
        (Action::Append { parts, .. }, &Outcome::Appended(length)) => {
            Some(Step::Append { text: parts.concat(), length })
        }
        // The final list shows where it went, which spares the search every other place.
        (Action::Append { parts, .. }, Outcome::Unknown) => {
            let text = parts.concat();
            Some(Step::Append { length: list.find(&text)? + text.len(), text })
        }
        (_, Outcome::Got(seen)) => Some(Step::Get(seen.clone().unwrap_or_default())),
        _ => None,
    })
}

pub(super) fn check_expiring(key: &str, operations: &[&Operation]) -> Result<(), Violation> {
    let was_seen = |token: &String| {
        operations
            .iter()
            .any(|read| matches!(&read.outcome, Outcome::Got(Some(seen)) if seen == token))
    };
    check(key, operations, |operation| match (&operation.action, &operation.outcome) {
        (Action::SetExpiring { token, .. }, Outcome::Done) => Some(Step::Set(token.clone())),
        (Action::SetExpiring { token, .. }, Outcome::Unknown) => {
            was_seen(token).then(|| Step::Set(token.clone()))
        }
        (_, Outcome::Got(seen)) => Some(seen.clone().map_or(Step::Expired, Step::Get)),
        _ => None,
    })
}
