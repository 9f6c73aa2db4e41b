//! Reading arguments, with Redis's errors.

use std::ops::{Range, RangeInclusive};

use smallvec::SmallVec;

use crate::ELEMENT_BYTES_MAX;
use crate::error::{CommandError, Outcome};
use crate::keyspace::{DATABASES, DbIndex};
use crate::number::{parse_double, parse_integer};

pub(super) const NOT_FLOAT: CommandError = CommandError::new("ERR value is not a valid float");
pub(super) const NO_SUCH_KEY: CommandError = CommandError::new("ERR no such key");

/// An option's name in capitals, for matching; empty if it is too long to be one.
#[inline]
pub(crate) fn keyword(word: &[u8]) -> SmallVec<[u8; 24]> {
    let mut name = [0; 24];
    name.iter_mut().zip(word).for_each(|(capital, letter)| *capital = letter.to_ascii_uppercase());
    SmallVec::from_buf_and_len(name, if word.len() <= name.len() { word.len() } else { 0 })
}

pub(crate) fn integer(word: &[u8]) -> Result<i64, CommandError> {
    parse_integer(word).ok_or(CommandError::NOT_INTEGER)
}

pub(super) fn double(word: &[u8]) -> Result<f64, CommandError> {
    parse_double(word).ok_or(NOT_FLOAT)
}

pub(super) fn integer_within(word: &[u8], range: RangeInclusive<i64>) -> Result<i64, CommandError> {
    Some(integer(word)?).filter(|it| range.contains(it)).ok_or_else(|| {
        let (low, high) = range.into_inner();
        format!("ERR value is out of range, value must between {low} and {high}").into()
    })
}

/// One that can be negated.
pub(super) fn signed_count(word: &[u8]) -> Result<i64, CommandError> {
    integer_within(word, -i64::MAX..=i64::MAX)
}

pub(super) fn at_least(
    least: i64,
    word: &[u8],
    refusal: &'static str,
) -> Result<usize, CommandError> {
    let number = parse_integer(word).filter(|&it| it >= least);
    number.map(|it| it as usize).ok_or(CommandError::new(refusal))
}

pub(super) fn count(word: &[u8]) -> Result<usize, CommandError> {
    at_least(0, word, "ERR value is out of range, must be positive")
}

pub(crate) fn database(word: &[u8]) -> Result<DbIndex, CommandError> {
    database_numbered(integer_within(word, i32::MIN.into()..=i32::MAX.into())?)
}

pub(super) fn database_numbered(index: i64) -> Result<DbIndex, CommandError> {
    let index = DbIndex::try_from(index).ok().filter(|&it| usize::from(it) < DATABASES);
    index.ok_or(CommandError::new("ERR DB index is out of range"))
}

/// Whether `word` is the second of two keywords.
pub(super) fn choice(word: &[u8], names: [&str; 2]) -> Result<bool, CommandError> {
    let found = names.iter().position(|name| word.eq_ignore_ascii_case(name.as_bytes()));
    found.map(|at| at == 1).ok_or(CommandError::SYNTAX)
}

/// The positions from `first` to `last` that exist. A negative one counts from the end.
pub(super) fn span(first: i64, last: i64, len: usize) -> Range<usize> {
    let index = |at: i64| if at < 0 { at + len as i64 } else { at };
    let end = index(last).saturating_add(1).clamp(0, len as i64);
    index(first).clamp(0, end) as usize..end as usize
}

/// The count and the option of HRANDFIELD and ZRANDMEMBER.
pub(super) fn random_count(args: &[&[u8]], option: &str) -> Result<(i64, bool), CommandError> {
    let count = signed_count(args[0])?;
    match args[1..] {
        [] => Ok((count, false)),
        [word] if !word.eq_ignore_ascii_case(option.as_bytes()) => Err(CommandError::SYNTAX),
        [_] if count.abs() > i64::MAX / 2 => Err(CommandError::new("ERR value is out of range")),
        [_] => Ok((count, true)),
        _ => Err(CommandError::SYNTAX),
    }
}

pub(super) fn check_sizes(sizes: impl IntoIterator<Item = usize>) -> Outcome {
    let fit = sizes.into_iter().all(|size| size <= ELEMENT_BYTES_MAX);
    fit.then_some(()).ok_or(CommandError::new("ERR an element is longer than 16 MiB"))
}

pub(super) fn check_elements(elements: &[&[u8]]) -> Outcome {
    check_sizes(elements.iter().map(|element| element.len()))
}

/// The keys or members of a long command are fetched from memory this many at a time. A shorter one is
/// [prefetched](crate::interpreter) with its neighbours.
const PREFETCHED_ARGUMENTS: usize = 32;

/// Those to prefetch before the one `at` that place, if any.
#[inline]
pub(super) fn upcoming<T>(arguments: &[T], at: usize) -> Option<&[T]> {
    arguments.get(at..at + PREFETCHED_ARGUMENTS).filter(|_| at.is_multiple_of(PREFETCHED_ARGUMENTS))
}
