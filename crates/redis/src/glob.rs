//! The patterns of KEYS, SCAN and CONFIG GET: `*`, `?`, `[a-z]`, `[^a]` and `\`.

use crate::budget::Budget;
use crate::error::CommandError;

/// Going back only to the latest star keeps any pattern within pattern × text steps. Those beyond
/// `free_steps` are charged to `budget`.
pub(crate) fn matches(
    (mut pattern, mut text): (&[u8], &[u8]),
    mut free_steps: usize,
    budget: &Budget,
) -> Result<bool, CommandError> {
    if text.is_empty() {
        return Ok(matches!(pattern, b"" | b"*"));
    }
    let (mut steps, mut after_star) = (0, None::<(&[u8], &[u8])>);
    let is_match = loop {
        steps += 1;
        if let [b'*', rest @ ..] = pattern {
            pattern = rest;
            after_star = Some((pattern, text));
            continue;
        }
        let Some((&byte, rest)) = text.split_first() else { break pattern.is_empty() };
        let (fits, further) = match_one(pattern, byte);
        steps += pattern.len() - further.len();
        (pattern, text) = match &mut after_star {
            _ if fits => (further, rest),
            Some((pattern, text)) => {
                if steps > free_steps {
                    budget.spend(steps - std::mem::replace(&mut free_steps, steps))?;
                }
                *text = &text[1..];
                (*pattern, *text)
            }
            None => break false,
        };
    };
    if steps > free_steps { budget.spend(steps - free_steps) } else { Ok(()) }.map(|()| is_match)
}

/// Whether the pattern's first element matches `byte`, and the rest of the pattern.
fn match_one(pattern: &[u8], byte: u8) -> (bool, &[u8]) {
    match pattern {
        [] => (false, pattern),
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = search_class(class, byte);
            (!found, rest)
        }
        [b'[', class @ ..] => search_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    }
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
