//! Replies as Lua values, and Lua values as replies.

use super::native::{Call, Data, Failure, Table};
use crate::number::{parse_double, parse_integer};
use crate::resp::{Protocol, Reply};

/// Takes one reply that a command has written.
pub(super) fn read(bytes: &mut &[u8], call: &Call<'_>) -> Result<Data, Failure> {
    let end = bytes.iter().position(|&byte| byte == b'\r').expect("a reply is whole");
    let (kind, line) = (bytes[0], &bytes[1..end]);
    *bytes = &bytes[end + 2..];
    let number = parse_integer(line).unwrap_or(0);
    call.spend_on_value(if kind == b'$' { number.max(0) as usize } else { 0 })?;
    let (count, mut next) = (0..number, || read(bytes, call));
    Ok(match kind {
        b'$' | b'*' if number < 0 => Data::Bool(false),
        b'+' => Data::field("ok", Data::text(line)),
        b'-' => Data::field("err", Data::text(line)),
        b':' => Data::Number(number as f64),
        b',' => Data::field("double", Data::Number(parse_double(line).unwrap_or(f64::NAN))),
        b'*' => Data::array(count.map(|_| next()).collect::<Result<Vec<_>, _>>()?),
        b'%' => Data::field(
            "map",
            Data::map(count.map(|_| Ok((next()?, next()?))).collect::<Result<_, Failure>>()?),
        ),
        b'~' => Data::field(
            "set",
            Data::map(
                count.map(|_| Ok((next()?, Data::Bool(true)))).collect::<Result<_, Failure>>()?,
            ),
        ),
        b'$' => {
            let (text, rest) = bytes.split_at(number as usize);
            *bytes = &rest[2..];
            Data::text(text)
        }
        _ => Data::Nil,
    })
}

/// `spoken` is the protocol that the script has chosen, which need not be its client's.
pub(super) fn write(value: &Data, spoken: Protocol, reply: &mut Reply) {
    match value {
        Data::Bool(it) if spoken == Protocol::Resp3 && reply.protocol == spoken => {
            reply.line(b'#', if *it { b"t" } else { b"f" })
        }
        Data::Bool(it) if *it || spoken == Protocol::Resp3 => reply.integer((*it).into()),
        // As x86 casts what is out of range.
        Data::Number(it) => {
            reply.integer(if it.abs() < i64::MAX as f64 { *it as i64 } else { i64::MIN })
        }
        Data::Text(it) => reply.bulk(it),
        Data::Table(it) => write_table(it, spoken, reply),
        Data::TooDeep => reply.error(b"ERR reached lua stack limit"),
        _ => reply.null(),
    }
}

fn write_table(table: &Table, spoken: Protocol, reply: &mut Reply) {
    let text = |name| table.get(name).and_then(Data::as_text);
    let inner =
        |name| if let Some(Data::Table(inner)) = table.get(name) { Some(inner) } else { None };
    let verbatim = |it: &'_ Table| {
        Some([it.get("format")?.as_text()?.to_vec(), it.get("string")?.as_text()?.to_vec()])
    };
    if let Some(error) = text("err") {
        reply.error(error.strip_prefix(b"-").unwrap_or(error));
    } else if let Some(status) = text("ok") {
        reply.line(b'+', status);
    } else if let Some(Data::Number(double)) = table.get("double") {
        reply.double(*double);
    } else if let Some(digits) = text("big_number") {
        if reply.protocol == Protocol::Resp3 {
            reply.line(b'(', digits)
        } else {
            reply.bulk(digits)
        }
    } else if let Some([format, string]) = inner("verbatim_string").and_then(|it| verbatim(it)) {
        reply.verbatim(std::array::from_fn(|at| format.get(at).copied().unwrap_or(b' ')), &string);
    } else if let Some((entries, is_map)) =
        inner("map").zip(Some(true)).or(inner("set").zip(Some(false)))
    {
        if is_map {
            reply.map(entries.len())
        } else {
            reply.set(entries.len())
        }
        let Ok(()) = entries.try_for_each::<std::convert::Infallible>(|key, value| {
            [key]
                .into_iter()
                .chain(is_map.then_some(value))
                .for_each(|it| write(it, spoken, reply));
            Ok(())
        });
    } else {
        reply.array(table.items.len());
        table.items.iter().for_each(|item| write(item, spoken, reply));
    }
}
