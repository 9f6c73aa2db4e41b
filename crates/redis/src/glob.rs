//! The patterns of KEYS, SCAN and CONFIG GET: `*`, `?`, `[a-z]`, `[^a]` and `\`.

use crate::budget::Budget;
use crate::error::CommandError;

/// Patterns up to this long cost nothing, however many keys there are.
const FREE_BYTES: usize = 64;

/// Going back only to the latest star keeps any pattern within pattern × text steps. Each
/// attempt with a long pattern is charged to `budget`.
pub(crate) fn matches(
    mut pattern: &[u8],
    mut text: &[u8],
    budget: &Budget,
) -> Result<bool, CommandError> {
    let charge = |pattern_bytes: usize| match pattern_bytes.checked_sub(FREE_BYTES) {
        Some(steps @ 1..) => budget.spend(steps),
        _ => Ok(()),
    };
    if text.is_empty() {
        return Ok(matches!(pattern, b"" | b"*"));
    }
    charge(pattern.len())?;
    let mut after_star: Option<(&[u8], &[u8])> = None;
    loop {
        if let [b'*', rest @ ..] = pattern {
            pattern = rest;
            after_star = Some((pattern, text));
            continue;
        }
        let Some((&byte, rest)) = text.split_first() else { return Ok(pattern.is_empty()) };
        (pattern, text) = match (match_one(pattern, byte), &mut after_star) {
            (Some(pattern), _) => (pattern, rest),
            (None, Some((pattern, text))) => {
                charge(pattern.len())?;
                *text = &text[1..];
                (*pattern, *text)
            }
            (None, None) => return Ok(false),
        };
    }
}

/// The rest of the pattern, if its first element matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (matched, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = search_class(class, byte);
            (!found, rest)
        }
        [b'[', class @ ..] => search_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    matched.then_some(rest)
}

fn search_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (low, high);
        (low, high, class) = match class {
            [b'\\', one, rest @ ..] => (one, one, rest),
            [b']', rest @ ..] | rest @ [] => return (found, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [one, rest @ ..] => (one, one, rest),
        };
        found |= (low..=high).contains(&&byte);
    }
}
