//! BITFIELD and BITFIELD_RO: integers of any width, at any bit of a string.

use super::Call;
use super::bits::{offset, window};
use super::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Class, Database, Value};
use crate::migration::string_bytes_max;
use crate::number::parse_integer;
use crate::resp::Reply;

/// What to do with a result that does not fit its field.
#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

/// A write to a field.
#[derive(Clone, Copy)]
enum Change {
    Set(i64),
    Add(i64),
}

/// An integer within a string. Its offset and width are in bits.
#[derive(Clone, Copy)]
struct Field {
    offset: usize,
    width: usize,
    is_signed: bool,
}

type Operation = (Field, Option<(Change, Overflow)>);

impl Field {
    fn parse(spelling: &[u8], place: &[u8], call: Call<'_>) -> Result<Self, CommandError> {
        let (is_signed, width) = match spelling.split_first().map(|it| (it.0, parse_integer(it.1)))
        {
            Some((b'i', Some(width @ 1..=64))) => (true, width),
            Some((b'u', Some(width @ 1..=63))) => (false, width),
            _ => {
                return Err(CommandError::new(
                    "ERR Invalid bitfield type. Use something like i16 u8. Note that u64 is not \
                     supported but i64 is.",
                ));
            }
        };
        let first = offset(
            match place.strip_prefix(b"#") {
                Some(index) => parse_integer(index).and_then(|index| index.checked_mul(width)),
                None => parse_integer(place),
            },
            call,
        )?;
        let field = Self { offset: first, width: width as usize, is_signed };
        offset((field.end() <= string_bytes_max(call.version)).then_some(0), call).map(|_| field)
    }

    /// In bytes.
    fn end(self) -> usize {
        (self.offset + self.width).div_ceil(8)
    }

    /// The bytes from the field's first on, and how many of their bits come after it.
    fn around(self, value: Value<'_>) -> (i128, usize) {
        (i128::from_be_bytes(window(value, self.offset / 8)), 128 - self.offset % 8 - self.width)
    }

    fn bounds(self) -> (i128, i128) {
        let low = if self.is_signed { -1 << (self.width - 1) } else { 0 };
        (low, low + (1 << self.width) - 1)
    }

    fn wrap(self, number: i128) -> i128 {
        let low = self.bounds().0;
        (number.wrapping_sub(low) & ((1 << self.width) - 1)) + low
    }

    fn get(self, value: Value<'_>) -> i128 {
        let (bits, after) = self.around(value);
        self.wrap(bits >> after)
    }

    /// Its bytes, with `number` in it.
    fn with(self, value: Value<'_>, number: i128) -> Vec<u8> {
        let (bits, after) = self.around(value);
        let mask = ((1 << self.width) - 1) << after;
        (bits & !mask | number << after & mask).to_be_bytes()[..self.end() - self.offset / 8]
            .to_vec()
    }
}

fn parse(mut words: &[&[u8]], call: Call<'_>) -> Result<Vec<Operation>, CommandError> {
    let (mut operations, mut overflow) = (Vec::new(), Overflow::Wrap);
    while let [name, rest @ ..] = words {
        words = match (&keyword(name)[..], rest) {
            (b"GET", [spelling, place, rest @ ..]) => {
                operations.push((Field::parse(spelling, place, call)?, None));
                rest
            }
            (name @ (b"SET" | b"INCRBY"), [spelling, place, number, rest @ ..]) => {
                let (field, number) = (Field::parse(spelling, place, call)?, integer(number)?);
                let change = if name == b"SET" { Change::Set(number) } else { Change::Add(number) };
                operations.push((field, Some((change, overflow))));
                rest
            }
            (b"OVERFLOW", [mode, rest @ ..]) => {
                overflow = match &keyword(mode)[..] {
                    b"WRAP" => Overflow::Wrap,
                    b"SAT" => Overflow::Saturate,
                    b"FAIL" => Overflow::Fail,
                    _ => return Err(CommandError::new("ERR Invalid OVERFLOW type specified")),
                };
                rest
            }
            _ => return Err(CommandError::SYNTAX),
        };
    }
    Ok(operations)
}

pub(super) fn bitfield_ro(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let operations = parse(&call.args[1..], call)?;
    if operations.iter().any(|(_, change)| change.is_some()) {
        return Err(CommandError::new("ERR BITFIELD_RO only supports the GET subcommand"));
    }
    let value = db.string(call.args[0], call.now)?.unwrap_or_default();
    reply.array(operations.len());
    operations.iter().for_each(|(field, _)| reply.integer(field.get(value) as i64));
    Ok(())
}

pub(super) fn bitfield(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (key, operations) = (call.args[0], parse(&call.args[1..], call)?);
    let len = db.string(key, call.now)?.unwrap_or_default().len();
    let ends = operations.iter().filter(|it| it.1.is_some()).map(|(field, _)| field.end());
    crate::budget::check_copy(
        ends.clone().map(|end| end.max(len).min(crate::keyspace::PIECE_BYTES)),
    )?;
    let (version, mut has_applied) = (db.version(), false);
    // The string grows even for a change that fails.
    if let Some(end) = ends.max().filter(|&end| end > len) {
        db.patch(key, end - 1, &[0], call.now);
    }
    reply.array(operations.len());
    for (field, change) in operations {
        let value = db.string(key, call.now)?.unwrap_or_default();
        let (old, (low, high)) = (field.get(value), field.bounds());
        let Some((change, overflow)) = change else {
            reply.integer(old as i64);
            continue;
        };
        let wanted = match change {
            Change::Set(number) if field.is_signed => number.into(),
            Change::Set(number) => (number as u64).into(),
            Change::Add(number) => old + i128::from(number),
        };
        let new = match overflow {
            Overflow::Saturate => wanted.clamp(low, high),
            Overflow::Fail if !(low..=high).contains(&wanted) => {
                reply.null();
                continue;
            }
            _ => field.wrap(wanted),
        };
        reply.integer(if matches!(change, Change::Set(_)) { old } else { new } as i64);
        has_applied = true;
        if new != old {
            let bytes = field.with(value, new);
            db.patch(key, field.offset / 8, &bytes, call.now);
        }
    }
    if has_applied && db.version() != version {
        db.notify(Class::String, "setbit", key);
    }
    Ok(())
}
