//! `cmsgpack`: MessagePack, without binary strings and extensions, as in Redis.

use crate::lua::native::{Call, Data, Failure, Native, Results};

/// Deeper tables are packed as nil.
const PACKED_DEPTH_MAX: usize = 16;
const UNPACKED_DEPTH_MAX: usize = 1000;

pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("pack", pack),
    ("unpack", |call| Ok(unpack(call, usize::MAX, 0)?.split_off(1))),
    ("unpack_one", |call| unpack(call, 1, call.integer_or(2, 0)?)),
    ("unpack_limit", |call| unpack(call, call.number(2)? as usize, call.integer_or(3, 0)?)),
];

fn pack(call: &Call<'_>) -> Results {
    if call.count == 0 {
        return Err(Failure::Argument(0, "MessagePack pack needs input.".into()));
    }
    let mut bytes = Vec::new();
    for number in 1..=call.count {
        write(&call.data(number, PACKED_DEPTH_MAX)?, &mut bytes);
    }
    Ok(vec![Data::Text(bytes)])
}

/// Of the markers from `first` on, each is for a number twice as wide as the one before.
fn write_sized(bytes: &mut Vec<u8>, (first, least_bytes): (u8, u32), number: u64, bits: u32) {
    let size = bits.div_ceil(8).next_power_of_two().max(least_bytes);
    bytes.push(first + (size / least_bytes).ilog2() as u8);
    bytes.extend(&number.to_be_bytes()[8 - size as usize..]);
}

/// `small` is the marker that holds a length below `limit` itself.
fn write_length(bytes: &mut Vec<u8>, (small, limit): (u8, usize), sized: (u8, u32), length: usize) {
    match length < limit {
        true => bytes.push(small + length as u8),
        false => write_sized(bytes, sized, length as u64, length.ilog2() + 1),
    }
}

fn write(value: &Data, bytes: &mut Vec<u8>) {
    match value {
        Data::Bool(it) => bytes.push(0xc2 + u8::from(*it)),
        Data::Number(it)
            if it.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(it) =>
        {
            match *it as i64 {
                small @ -32..128 => bytes.push(small as u8),
                it @ 0.. => write_sized(bytes, (0xcc, 1), it as u64, it.ilog2() + 1),
                it => write_sized(bytes, (0xd0, 1), it as u64, 65 - it.leading_ones()),
            }
        }
        Data::Number(it) if f64::from(*it as f32) == *it => {
            write_sized(bytes, (0xca, 4), (*it as f32).to_bits().into(), 32)
        }
        Data::Number(it) => write_sized(bytes, (0xca, 4), it.to_bits(), 64),
        Data::Text(text) => {
            write_length(bytes, (0xa0, 32), (0xd9, 1), text.len());
            bytes.extend(text);
        }
        Data::Table(table) if table.pairs.is_empty() => {
            write_length(bytes, (0x90, 16), (0xdc, 2), table.len());
            table.items.iter().for_each(|item| write(item, bytes));
        }
        Data::Table(table) => {
            write_length(bytes, (0x80, 16), (0xde, 2), table.len());
            let Ok(()) = table.try_for_each::<std::convert::Infallible>(|key, value| {
                [key, value].into_iter().for_each(|it| write(it, bytes));
                Ok(())
            });
        }
        _ => bytes.push(0xc0),
    }
}

/// The offset to go on from, or -1, and then up to `limit` values.
fn unpack(call: &Call<'_>, limit: usize, offset: i64) -> Results {
    let all = call.text(1)?;
    let beyond = || format!("Start offset {offset} greater than input length {}.", all.len());
    let mut rest = all.get(offset as usize..).ok_or_else(beyond)?;
    let mut values = vec![Data::Nil];
    while !rest.is_empty() && values.len() <= limit {
        values.push(read(&mut rest, call, 0)?);
    }
    values[0] =
        if rest.is_empty() { Data::Number(-1.0) } else { Data::count(all.len() - rest.len()) };
    Ok(values)
}

fn take<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8], Failure> {
    bytes.split_off(..len as usize).ok_or_else(|| "Missing bytes in input.".into())
}

fn read(bytes: &mut &[u8], call: &Call<'_>, depth: usize) -> Result<Data, Failure> {
    call.spend_on_value(0)?;
    let marker = take(bytes, 1)?[0];
    let mut number = |size: u64| {
        take(bytes, size).map(|it| it.iter().fold(0, |all, &byte| all << 8 | u64::from(byte)))
    };
    let length = match marker {
        0x00..=0x7f | 0xe0.. => return Ok(Data::Number((marker as i8).into())),
        0xc0 => return Ok(Data::Nil),
        0xc2 | 0xc3 => return Ok(Data::Bool(marker == 0xc3)),
        0xca => return Ok(Data::Number(f32::from_bits(number(4)? as u32).into())),
        0xcb => return Ok(Data::Number(f64::from_bits(number(8)?))),
        0xcc..=0xcf => return Ok(Data::Number(number(1 << (marker - 0xcc))? as f64)),
        0xd0..=0xd3 => {
            let size = 1 << (marker - 0xd0);
            return Ok(Data::Number(
                ((number(size)? << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as f64,
            ));
        }
        0x80..=0x9f => (marker & 0xf).into(),
        0xa0..=0xbf => (marker & 0x1f).into(),
        0xd9..=0xdb => number(1 << (marker - 0xd9))?,
        0xdc..=0xdf => number(2 << (marker & 1))?,
        _ => return Err("Bad data format in input.".into()),
    };
    if matches!(marker, 0xa0..=0xbf | 0xd9..=0xdb) {
        let text = take(bytes, length)?;
        return call.spend_on_value(text.len()).map(|()| Data::text(text));
    } else if depth == UNPACKED_DEPTH_MAX {
        return Err("Too deeply nested input.".into());
    }
    let (mut table, mut next) = (call.new_table()?, || read(bytes, call, depth + 1));
    for _ in 0..length {
        match marker {
            0x90..=0x9f | 0xdc | 0xdd => table.items.push(next()?),
            _ => table.pairs.push((next()?, next()?)),
        }
    }
    Ok(Data::Table(table))
}
