//! `struct`: values laid out as C on x86-64 would.

use crate::lua::native::{Call, Data, Failure, Native, Results};

const INTEGER_BYTES_MAX: usize = 32;

pub(super) const FUNCTIONS: &[(&str, Native)] =
    &[("pack", pack), ("unpack", unpack), ("size", size)];

/// One option of a format, with its layout.
#[derive(Clone, Copy)]
struct Field {
    letter: u8,
    size: usize,
    alignment: usize,
    is_big_endian: bool,
}

fn fields(call: &Call<'_>) -> Result<Vec<Field>, Failure> {
    let (mut format, mut fields) = (call.text(1)?, Vec::new());
    call.spend(8 * format.len())?;
    let (mut alignment_max, mut is_big_endian) = (1, false);
    while let Some(&letter) = format.split_off_first() {
        let mut number_or = |default| {
            let digits = format
                .split_off(..format.iter().take_while(|it| it.is_ascii_digit()).count())
                .unwrap_or_default();
            let number = String::from_utf8_lossy(digits)
                .parse::<i32>()
                .map_err(|_| "integral size overflow");
            if digits.is_empty() { Ok(default) } else { number.map(|it| it as usize) }
        };
        let size = match letter {
            b's' => 0,
            b'b' | b'B' | b'x' => 1,
            b'h' | b'H' => 2,
            b'f' => 4,
            b'l' | b'L' | b'T' | b'd' => 8,
            b'c' => number_or(1)?,
            b'i' | b'I' => match number_or(4)? {
                size @ ..=INTEGER_BYTES_MAX => size,
                size => {
                    return Err(format!(
                        "integral size {size} is larger than limit of {INTEGER_BYTES_MAX}"
                    )
                    .into());
                }
            },
            b'<' | b'>' | b' ' | b'!' => {
                is_big_endian = letter == b'>' || (is_big_endian && letter != b'<');
                alignment_max = if letter == b'!' { number_or(8)? } else { alignment_max };
                if !alignment_max.is_power_of_two() {
                    return Err(format!("alignment {alignment_max} is not a power of 2").into());
                }
                continue;
            }
            _ => {
                return Err(Failure::Argument(
                    1,
                    format!("invalid format option '{}'", char::from(letter)),
                ));
            }
        };
        let alignment = if letter == b'c' { 1 } else { size.clamp(1, alignment_max) };
        fields.push(Field { letter, size, alignment, is_big_endian });
    }
    Ok(fields)
}

impl Field {
    /// The least significant byte first, or back.
    fn turn(self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }

    fn pack_number(self, number: f64) -> Vec<u8> {
        let bits = match self.letter {
            b'f' => (number as f32).to_bits().into(),
            b'd' => number.to_bits(),
            _ if number < 0.0 => number as i64 as u64,
            _ => number as u64,
        };
        self.turn(
            bits.to_le_bytes().into_iter().chain(std::iter::repeat(0)).take(self.size).collect(),
        )
    }

    fn unpack_number(self, bytes: &[u8]) -> f64 {
        let bits =
            self.turn(bytes.into()).iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
        let spare = 64 - 8 * self.size.clamp(1, 8);
        match self.letter {
            b'f' => f32::from_bits(bits as u32).into(),
            b'd' => f64::from_bits(bits),
            b'a'.. => ((bits << spare) as i64 >> spare) as f64,
            _ => bits as f64,
        }
    }
}

fn pack(call: &Call<'_>) -> Results {
    let (mut bytes, mut number) = (Vec::new(), 1);
    for field in fields(call)? {
        bytes.resize(bytes.len().next_multiple_of(field.alignment), 0);
        number += usize::from(field.letter != b'x');
        match field.letter {
            b'x' => bytes.push(0),
            b'c' | b's' => {
                let text = call.text(number)?;
                let text = if field.size == 0 { Some(text) } else { text.get(..field.size) };
                let text =
                    text.ok_or_else(|| Failure::Argument(number + 1, "string too short".into()))?;
                call.spend_on_value(text.len())?;
                bytes.extend(text.iter().chain((field.letter == b's').then_some(&0)));
            }
            _ => bytes.extend(field.pack_number(call.number(number)?)),
        }
    }
    Ok(vec![Data::Text(bytes)])
}

fn unpack(call: &Call<'_>) -> Results {
    let (fields, bytes, mut values) = (fields(call)?, call.text(2)?, Vec::new());
    let first = usize::try_from(call.integer_or(3, 1)?.saturating_sub(1));
    let mut at = first.map_err(|_| Failure::Argument(3, "offset must be 1 or greater".into()))?;
    let too_short = || Failure::Argument(2, "data string too short".into());
    for field in fields {
        at = at.next_multiple_of(field.alignment);
        let rest = bytes.get(at..).ok_or_else(too_short)?;
        let size = match (field.letter, field.size) {
            (b's', _) => {
                rest.iter().position(|&byte| byte == 0).ok_or("unfinished string in data")?
            }
            (b'c', 0) => match values.pop() {
                Some(Data::Number(size)) => size as usize,
                _ => return Err("format 'c0' needs a previous size".into()),
            },
            (_, size) => size,
        };
        let taken = rest.get(..size).ok_or_else(too_short)?;
        call.spend_on_value(size)?;
        match field.letter {
            b'x' => {}
            b'c' | b's' => values.push(Data::text(taken)),
            _ => values.push(Data::Number(field.unpack_number(taken))),
        }
        at += size + usize::from(field.letter == b's');
    }
    values.push(Data::count(at + 1));
    Ok(values)
}

fn size(call: &Call<'_>) -> Results {
    let add = |at: usize, field: Field| match (field.letter, field.size) {
        (b's', _) => Err(Failure::Argument(1, "option 's' has no fixed size".into())),
        (b'c', 0) => Err(Failure::Argument(1, "option 'c0' has no fixed size".into())),
        (_, size) => Ok(at.next_multiple_of(field.alignment) + size),
    };
    Ok(vec![Data::count(fields(call)?.into_iter().try_fold(0, add)?)])
}
