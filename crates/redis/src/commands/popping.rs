//! What the commands that pop from lists and sorted sets share, blocking or not.

use super::Call;
use super::words::{at_least, choice};
use crate::error::CommandError;
use crate::keyspace::registrations::{Wait, Want};
use crate::keyspace::{Database, Kind};
use crate::migration::holds_offered_elements;
use crate::number::Float;

/// In milliseconds, with 0 for ever.
pub(super) fn timeout(word: &[u8], call: Call<'_>) -> Result<i64, CommandError> {
    let seconds = Float::parse(word);
    let seconds = seconds.ok_or(CommandError::new("ERR timeout is not a float or out of range"))?;
    checked_timeout(seconds.thousandths(), call)
}

pub(super) fn checked_timeout(millis: i64, call: Call<'_>) -> Result<i64, CommandError> {
    match millis.checked_add(call.now) {
        _ if millis < 0 => Err(CommandError::NEGATIVE_TIMEOUT),
        None => Err(CommandError::new("ERR timeout is out of range")),
        Some(_) => Ok(millis),
    }
}

/// Where a command may pop.
pub(super) struct Sources<'w, 'a> {
    pub(super) keys: &'w [&'a [u8]],
    pub(super) kind: Kind,
    pub(super) from_end: bool,
}

/// The first key that has something for this caller, and how much. If there is none, a caller that
/// may block waits for `timeout`.
pub(super) fn first_ready<'a>(
    db: &Database,
    Sources { keys, kind, from_end }: Sources<'_, 'a>,
    timeout: i64,
    call: Call<'_>,
) -> Result<Option<(&'a [u8], usize)>, CommandError> {
    for key in keys {
        let len = db.read(key, kind, call.now)?.len();
        let share = call.turn.map_or(len, |turn| turn.share(key, Want::Pop(kind), len));
        if share > 0 {
            return Ok(Some((key, share)));
        }
    }
    if let Some(turn) = call.turn {
        let end = holds_offered_elements(call.version).then_some(Want::End { is_last: from_end });
        let each = [Want::Pop(kind)].into_iter().chain(end);
        let wants = keys.iter().flat_map(|key| each.clone().map(|it| (key.to_vec(), it))).collect();
        turn.wait(Wait { wants, timeout, retry: Vec::new() });
    }
    Ok(None)
}

/// The arguments of LMPOP, ZMPOP and their blocking forms.
pub(super) struct MultiPop<'a> {
    pub(super) key: Option<&'a [u8]>,
    pub(super) from_end: bool,
    pub(super) count: usize,
}

impl<'a> MultiPop<'a> {
    pub(super) fn choose(
        db: &Database,
        (kind, ends): (Kind, [&str; 2]),
        call: Call<'a>,
    ) -> Result<Self, CommandError> {
        let (timed, args) = call.args.split_at(call.name.starts_with('b').into());
        let keys = at_least(1, args[0], "ERR numkeys should be greater than 0")?;
        let Some((keys, [end, options @ ..])) = args[1..].split_at_checked(keys) else {
            return Err(CommandError::SYNTAX);
        };
        let from_end = choice(end, ends)?;
        let count = match options {
            [] => 1,
            [name, count, rest @ ..] if name.eq_ignore_ascii_case(b"COUNT") => {
                let count = at_least(1, count, "ERR count should be greater than 0")?;
                rest.is_empty().then_some(count).ok_or(CommandError::SYNTAX)?
            }
            _ => return Err(CommandError::SYNTAX),
        };
        let timeout = timed.first().map_or(Ok(0), |word| timeout(word, call))?;
        let (key, share) =
            first_ready(db, Sources { keys, kind, from_end }, timeout, call)?.unzip();
        Ok(Self { key, from_end, count: count.min(share.unwrap_or(0)) })
    }
}

/// The positions of up to `count` elements at one end.
pub(super) fn end_of(len: usize, from_end: bool, count: usize) -> std::ops::Range<usize> {
    if from_end { len - count.min(len)..len } else { 0..count.min(len) }
}

pub(super) fn directed<T>(
    mut items: impl DoubleEndedIterator<Item = T>,
    is_reversed: bool,
) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || if is_reversed { items.next_back() } else { items.next() })
}
