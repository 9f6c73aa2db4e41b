//! `bit`: operations on 32-bit integers.

use crate::lua::native::{Call, Data, Failure, Native, Results};

pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("tobit", |call| signed(bits(call, 1)?)),
    ("bnot", |call| signed(!bits(call, 1)?)),
    ("bswap", |call| signed(bits(call, 1)?.swap_bytes())),
    ("band", |call| fold(call, |a, b| a & b)),
    ("bor", |call| fold(call, |a, b| a | b)),
    ("bxor", |call| fold(call, |a, b| a ^ b)),
    ("lshift", |call| shift(call, u32::wrapping_shl)),
    ("rshift", |call| shift(call, u32::wrapping_shr)),
    ("arshift", |call| shift(call, |it, by| (it as i32).wrapping_shr(by) as u32)),
    ("rol", |call| shift(call, u32::rotate_left)),
    ("ror", |call| shift(call, u32::rotate_right)),
    ("tohex", to_hex),
];

/// Adding 1.5 × 2⁵² rounds a number, and leaves its low bits at the end of the double.
fn bits(call: &Call<'_>, number: usize) -> Result<u32, Failure> {
    Ok((call.number(number)? + 6_755_399_441_055_744.0).to_bits() as u32)
}

fn signed(bits: u32) -> Results {
    Ok(vec![Data::Number((bits as i32).into())])
}

fn fold(call: &Call<'_>, join: fn(u32, u32) -> u32) -> Results {
    signed(
        (2..=call.count)
            .try_fold(bits(call, 1)?, |all, at| bits(call, at).map(|it| join(all, it)))?,
    )
}

fn shift(call: &Call<'_>, shift: fn(u32, u32) -> u32) -> Results {
    signed(shift(bits(call, 1)?, bits(call, 2)?))
}

/// A negative width asks for capitals.
fn to_hex(call: &Call<'_>) -> Results {
    let (bits, width) = (bits(call, 1)?, if call.count < 2 { 8 } else { bits(call, 2)? as i32 });
    let digits = if width < 0 { format!("{bits:08X}") } else { format!("{bits:08x}") };
    Ok(vec![Data::text(&digits[8 - width.unsigned_abs().min(8) as usize..])])
}
