//! Numbers as Redis reads and prints them.

use num_bigint::BigUint;
use rustc_apfloat::ieee::X87DoubleExtended;
use rustc_apfloat::{Float as _, Round, Status};

const FLOAT_BYTES_MAX: usize = 5 * 1024 - 1;
const DECIMALS: usize = 17;

/// Only the shortest spelling is an integer: no plus sign, spaces or leading zeros.
pub(crate) fn parse_integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = match text {
        b"0" => return Some(0),
        [b'-', digits @ ..] => (-1, digits),
        digits => (1, digits),
    };
    digits.first().filter(|&&first| first != b'0')?;
    digits.iter().try_fold(0i64, |value, &digit| {
        let digit = digit.is_ascii_digit().then(|| i64::from(digit - b'0'))?;
        value.checked_mul(10)?.checked_add(sign * digit)
    })
}

/// The `long double` of x86-64, which is why 0.1 + 0.2 prints as 0.3 in Redis. Doing it in
/// software gives every member the same digits, whatever its processor.
#[derive(Clone, Copy)]
pub(crate) struct Float(X87DoubleExtended);

impl Float {
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() <= FLOAT_BYTES_MAX)?;
        let magnitude = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
        let spelled = match magnitude.strip_prefix("0x") {
            _ if magnitude == "inf" || magnitude == "infinity" => "inf".to_owned(),
            Some(hex) => format!("0x{}", spell_out(hex, 16, 'p')?),
            None => spell_out(&magnitude, 10, 'e')?,
        };
        let parsed = X87DoubleExtended::from_str_r(&spelled, Round::NearestTiesToEven).ok()?;
        let vanished = parsed.value.is_zero() && parsed.status.contains(Status::INEXACT);
        let in_range = !vanished && !parsed.status.contains(Status::OVERFLOW);
        in_range.then(|| Self(if text.starts_with('-') { -parsed.value } else { parsed.value }))
    }

    /// The sum with up to 17 decimals and no exponent, or `None` if it is not finite.
    pub(crate) fn print_sum(self, other: Self) -> Option<String> {
        let sum = Some((self.0 + other.0).value).filter(|sum| sum.is_finite())?;
        let bits = sum.to_bits();
        let exponent = ((bits >> 64) as i64 & 0x7fff).max(1) - 16_383 - 63;
        let scaled = BigUint::from(bits as u64) * 10u64.pow(DECIMALS as u32);
        let rounded = match exponent.unsigned_abs() {
            shift if exponent >= 0 => scaled << shift,
            shift => {
                let above_half = scaled.trailing_zeros() < Some(shift - 1);
                let round_up = scaled.bit(shift - 1) && (above_half || scaled.bit(shift));
                (scaled >> shift) + u8::from(round_up)
            }
        };
        let sign = if sum.is_negative() && rounded.bits() > 0 { "-" } else { "" };
        let digits = format!("{rounded:0>width$}", width = DECIMALS + 1);
        let (whole, decimals) = digits.split_at(digits.len() - DECIMALS);
        let decimals = decimals.trim_end_matches('0');
        Some(format!("{sign}{whole}{}{decimals}", if decimals.is_empty() { "" } else { "." }))
    }
}

/// Checks the grammar of C's `strtold`, and gives the number an exponent of modest size.
fn spell_out(text: &str, radix: u32, marker: char) -> Option<String> {
    let (mantissa, exponent) = text.split_once(marker).unwrap_or((text, "0"));
    let all_digits =
        |text: &str, radix| !text.is_empty() && text.chars().all(|c| c.is_digit(radix));
    let size = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
    if !all_digits(&mantissa.replacen('.', "", 1), radix) || !all_digits(size, 10) {
        return None;
    }
    // Beyond this, any mantissa that fits the length limit is out of range.
    let limit = if radix == 10 { 12_000 } else { 40_000 };
    let size = size.parse().unwrap_or(u32::MAX).min(limit);
    Some(format!("{mantissa}{marker}{}{size}", if exponent.starts_with('-') { "-" } else { "" }))
}
