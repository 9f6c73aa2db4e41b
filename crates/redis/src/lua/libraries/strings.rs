//! The parts of `string` that search.

use super::patterns::Matcher;
use crate::lua::native::{Call, Data, Failure, Native, Results, Table};

pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("find", |call| find(call, true)),
    ("match", |call| find(call, false)),
    ("gmatch", all_matches),
    ("gfind", all_matches),
    ("gsub", substitute),
];

/// In Lua 5.1 a pattern ends at a zero.
fn pattern<'a>(call: &Call<'a>) -> Result<&'a [u8], Failure> {
    let pattern = call.text(2)?;
    call.spend(pattern.len())?;
    Ok(pattern.split(|&byte| byte == 0).next().unwrap_or_default())
}

fn unanchored(pattern: &[u8]) -> (&[u8], bool) {
    pattern.strip_prefix(b"^").map_or((pattern, false), |rest| (rest, true))
}

fn find(call: &Call<'_>, wants_place: bool) -> Results {
    let (text, pattern, first) = (call.text(1)?, pattern(call)?, call.integer_or(3, 1)?);
    let first = if first < 0 { first + text.len() as i64 } else { first - 1 }
        .clamp(0, text.len() as i64) as usize;
    let place = |(start, end)| vec![Data::count(start + 1), Data::count(end)];
    let is_literal = !pattern.iter().any(|byte| b"^$*+?.([%-".contains(byte));
    if wants_place && (is_literal || !matches!(call.data(4, 0)?, Data::Nil | Data::Bool(false))) {
        let (rest, needle) = (&text[first..], call.text(2)?);
        let start = memchr::memmem::find(rest, needle);
        call.spend(start.unwrap_or(rest.len()) / 16)?;
        return Ok(
            start.map_or(vec![Data::Nil], |at| place((first + at, first + at + needle.len())))
        );
    }
    let ((pattern, is_anchored), mut matcher) = (unanchored(pattern), Matcher::new(call, text));
    match matcher.search(pattern, first, is_anchored)? {
        None => Ok(vec![Data::Nil]),
        Some(span) if wants_place => Ok([place(span), matcher.captures(None)?].concat()),
        span => matcher.captures(span),
    }
}

fn all_matches(call: &Call<'_>) -> Results {
    call.spend_on_value(call.text(1)?.len())?;
    let items = vec![Data::text(call.text(1)?), Data::text(pattern(call)?), Data::count(0)];
    Ok(vec![Data::Closure(next_match, Box::new(Table { items, pairs: Vec::new() }))])
}

fn next_match(call: &Call<'_>) -> Results {
    let mut matcher = Matcher::new(call, call.own_text(1));
    let Some((start, end)) = matcher.search(call.own_text(2), call.own_count(3, None), false)?
    else {
        return Ok(Vec::new());
    };
    call.own_count(3, Some(end + usize::from(start == end)));
    matcher.captures(Some((start, end)))
}

fn substitute(call: &Call<'_>) -> Results {
    let (text, (pattern, is_anchored)) = (call.text(1)?, unanchored(pattern(call)?));
    let limit =
        call.integer_or(4, i64::MAX)?.clamp(0, if is_anchored { 1 } else { i64::MAX }) as usize;
    let template = call.text(3).ok();
    if template.is_none() && !call.is_callable_or_table(3) {
        return Err(Failure::Argument(3, "string/function/table expected".into()));
    }
    let (mut matcher, mut output) = (Matcher::new(call, text), Vec::new());
    let mut add = |part: &[u8]| {
        call.gather(2 * part.len())?;
        call.spend(1 + part.len() / 8).map(|()| output.extend_from_slice(part))
    };
    let (mut count, mut copied, mut next) = (0, 0, 0);
    while count < limit
        && let Some((start, end)) = matcher.search(pattern, next, is_anchored)?
    {
        let (whole, captures) = (&text[start..end], matcher.captures(Some((start, end)))?);
        add(&text[copied..start])?;
        match template {
            Some(template) => expand(template, whole, &captures, &mut add)?,
            None => match call.apply(3, &captures)? {
                Data::Nil | Data::Bool(false) => add(whole)?,
                value @ (Data::Text(_) | Data::Number(_)) => add(&value.into_message())?,
                other => {
                    return Err(
                        format!("invalid replacement value (a {})", other.type_name()).into()
                    );
                }
            },
        }
        (count, copied, next) = (count + 1, end, end + usize::from(start == end));
    }
    add(&text[copied..])?;
    Ok(vec![Data::Text(output), Data::count(count)])
}

fn expand(
    mut template: &[u8],
    whole: &[u8],
    captures: &[Data],
    add: &mut impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    while let Some(at) = template.iter().position(|&byte| byte == b'%') {
        add(&template[..at])?;
        match template.get(at + 1).copied().unwrap_or(0) {
            b'0' => add(whole)?,
            digit @ b'1'..=b'9' => {
                let capture =
                    captures.get(usize::from(digit - b'1')).ok_or("invalid capture index")?;
                add(&capture.clone().into_message())?;
            }
            literal => add(&[literal])?,
        }
        template = template.get(at + 2..).unwrap_or_default();
    }
    add(template)
}
