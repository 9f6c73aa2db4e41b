//! Strings as bitmaps. Bit 0 is the highest of the first byte.

use std::ops::Range;

use super::Call;
use super::strings::{clamped, store};
use super::words::{choice, integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Class, Database, Value};
use crate::migration::{follows_valkey, string_bytes_max};
use crate::number::parse_integer;
use crate::resp::Reply;

/// This many bytes are counted or combined in one step of the budget.
const BYTES_PER_STEP: usize = 16;

pub(super) fn offset(number: Option<i64>, call: Call<'_>) -> Result<usize, CommandError> {
    let offset = number
        .and_then(|it| usize::try_from(it).ok())
        .filter(|it| it / 8 < string_bytes_max(call.version));
    offset.ok_or(CommandError::new("ERR bit offset is not an integer or out of range"))
}

/// The bytes from `first` on, with zeros beyond the end.
pub(super) fn window<const N: usize>(value: Value<'_>, first: usize) -> [u8; N] {
    let (mut bytes, mut filled) = ([0; N], 0);
    value.read(first.min(value.len())..(first + N).min(value.len()), |part| {
        bytes[filled..][..part.len()].copy_from_slice(part);
        filled += part.len();
    });
    bytes
}

pub(super) fn getbit(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let offset = offset(parse_integer(call.args[1]), call)?;
    let [byte] = window(db.string(call.args[0], call.now)?.unwrap_or_default(), offset / 8);
    reply.integer((byte << (offset % 8) >> 7).into());
    Ok(())
}

pub(super) fn setbit(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let offset = offset(parse_integer(call.args[1]), call)?;
    let is_set = choice(call.args[2], ["0", "1"])
        .map_err(|_| CommandError::new("ERR bit is not an integer or out of range"))?;
    let value = db.string(call.args[0], call.now)?.unwrap_or_default();
    let ([old], mask) = (window(value, offset / 8), 0x80 >> (offset % 8));
    let new = if is_set { old | mask } else { old & !mask };
    if new != old || offset / 8 >= value.len() {
        db.patch(call.args[0], offset / 8, &[new], call.now);
        db.notify(Class::String, "setbit", call.args[0]);
    }
    reply.integer((old & mask != 0).into());
    Ok(())
}

/// The bits between two ends, which are in bytes unless `unit` says otherwise.
fn bit_range(
    ends: (i64, i64),
    unit: Option<&&[u8]>,
    value: Value<'_>,
) -> Result<Range<usize>, CommandError> {
    let width = if unit.map_or(Ok(false), |it| choice(it, ["BYTE", "BIT"]))? { 1 } else { 8 };
    let range = clamped(ends.0, ends.1, 8 * value.len() / width);
    Ok(range.start * width..range.end * width)
}

/// Hands `take` the bytes that `bits` touch, with the bits outside them cleared, and after flipping
/// all if asked.
fn visit(value: Value<'_>, bits: Range<usize>, flips: bool, mut take: impl FnMut(usize, u8)) {
    let (mut at, last) = (bits.start / 8, bits.end.saturating_sub(1));
    value.read(at..bits.end.div_ceil(8), |part| {
        for &byte in part {
            let head = if at == bits.start / 8 { 0xff >> (bits.start % 8) } else { 0xff };
            let tail = if at == last / 8 { 0xff << (7 - last % 8) } else { 0xff };
            take(at, if flips { !byte } else { byte } & head & tail);
            at += 1;
        }
    });
}

/// Valkey reads the ends of a range before it looks at the key, where Redis 7.2 did so afterwards.
fn check_range(words: &[&[u8]]) -> Outcome {
    if words.len() > 3 {
        return Err(CommandError::SYNTAX);
    }
    words.first().map(|word| integer(word)).transpose()?;
    let unit = words.get(2).map(|word| choice(word, ["BYTE", "BIT"])).transpose();
    unit.and(words.get(1).map(|word| integer(word)).transpose()).map(drop)
}

pub(super) fn bitcount(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if follows_valkey(call.version) {
        check_range(&call.args[1..])?;
    }
    let mut count = 0;
    if let Some(value) = db.string(call.args[0], call.now)? {
        let bits = match &call.args[1..] {
            [] => 0..8 * value.len(),
            [first] if follows_valkey(call.version) => {
                bit_range((integer(first)?, -1), None, value)?
            }
            [first, last, unit @ ..] if unit.len() < 2 => {
                bit_range((integer(first)?, integer(last)?), unit.first(), value)?
            }
            _ => return Err(CommandError::SYNTAX),
        };
        call.budget.admit_run(bits.len() / 8 / BYTES_PER_STEP)?;
        visit(value, bits, false, |_, byte| count += byte.count_ones() as usize);
    }
    reply.count(count);
    Ok(())
}

pub(super) fn bitpos(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    const STRIDE_BITS: usize = 1 << 16;
    let seeks_zero = match integer(call.args[1])? {
        bit @ (0 | 1) => bit == 0,
        _ => return Err(CommandError::new("ERR The bit argument must be 1 or 0.")),
    };
    if follows_valkey(call.version) {
        check_range(&call.args[2..])?;
    }
    let Some(value) = db.string(call.args[0], call.now)? else {
        reply.integer(if seeks_zero { 0 } else { -1 });
        return Ok(());
    };
    let (ends, unit) = (&call.args[2..], call.args.get(4));
    if ends.len() > 3 {
        return Err(CommandError::SYNTAX);
    }
    let end = |at: usize, default| ends.get(at).map_or(Ok(default), |word| integer(word));
    let bits = bit_range((end(0, 0)?, end(1, -1)?), unit, value)?;
    let mut found = None;
    for start in bits.clone().step_by(STRIDE_BITS) {
        call.budget.admit_run(STRIDE_BITS.min(bits.len()) / 8 / BYTES_PER_STEP)?;
        visit(value, start..bits.end.min(start + STRIDE_BITS), seeks_zero, |at, byte| {
            found = found.or((byte != 0).then(|| 8 * at + byte.leading_zeros() as usize));
        });
        if found.is_some() {
            break;
        }
    }
    // Unless it is given an end, a string goes on with zeros.
    let beyond = (seeks_zero && ends.len() < 2 && !bits.is_empty()).then_some(bits.end);
    reply.integer(found.or(beyond).map_or(-1, |at| at as i64));
    Ok(())
}

pub(super) fn bitop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (operation, sources) = (keyword(call.args[0]), &call.args[2..]);
    let is_and = &operation[..] == b"AND";
    match &operation[..] {
        b"AND" | b"OR" | b"XOR" => {}
        b"NOT" if sources.len() == 1 => {}
        b"NOT" => {
            return Err(CommandError::new(
                "ERR BITOP NOT must be called with a single source key.",
            ));
        }
        _ => return Err(CommandError::SYNTAX),
    }
    let values = sources.iter().map(|key| db.string(key, call.now).map(Option::unwrap_or_default));
    let values = values.collect::<Result<Vec<_>, _>>()?;
    let len = values.iter().map(|value| value.len()).max().unwrap_or(0);
    call.budget.spend(len / BYTES_PER_STEP * values.len())?;
    call.budget.gather(len, 2)?;
    let mut result = vec![if is_and || &operation[..] == b"NOT" { 0xff } else { 0 }; len];
    for value in values {
        let bytes = value.whole();
        let (within, beyond) = result.split_at_mut(bytes.len());
        let pairs = within.iter_mut().zip(bytes.iter());
        match &operation[..] {
            b"AND" => pairs.for_each(|(a, b)| *a &= b),
            b"OR" => pairs.for_each(|(a, b)| *a |= b),
            _ => pairs.for_each(|(a, b)| *a ^= b),
        }
        if is_and {
            beyond.fill(0);
        }
    }
    match len {
        0 => _ = db.delete(call.args[1], call.now),
        _ => store(db, call.args[1], &result, None),
    }
    reply.count(len);
    Ok(())
}
