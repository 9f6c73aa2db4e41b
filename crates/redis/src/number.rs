//! Numbers as Redis reads and prints them.

use num_bigint::BigUint;
use rustc_apfloat::ieee::{Double, X87DoubleExtended};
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

/// Reads all of `text` as C's `strtod` would. The flag says whether the number is in range.
fn read_float<F: rustc_apfloat::Float>(text: &[u8]) -> Option<(F, bool)> {
    let text = str::from_utf8(text).ok().filter(|text| text.len() <= FLOAT_BYTES_MAX)?;
    let magnitude = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let spelled = match magnitude.strip_prefix("0x") {
        _ if magnitude == "inf" || magnitude == "infinity" => "inf".to_owned(),
        Some(hex) => format!("0x{}", spell_out(hex, 16, 'p')?),
        None => spell_out(&magnitude, 10, 'e')?,
    };
    let parsed = F::from_str_r(&spelled, Round::NearestTiesToEven).ok()?;
    let vanished = parsed.value.is_zero() && parsed.status.contains(Status::INEXACT);
    let in_range = !vanished && !parsed.status.contains(Status::OVERFLOW);
    Some((if text.starts_with('-') { -parsed.value } else { parsed.value }, in_range))
}

fn read_double(text: &[u8], must_be_in_range: bool) -> Option<f64> {
    let plain = str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok());
    plain.filter(|it| it.is_normal() || text == b"0").or_else(|| {
        let (value, in_range) = read_float::<Double>(text)?;
        (in_range || !must_be_in_range).then(|| f64::from_bits(value.to_bits() as u64))
    })
}

pub(crate) fn parse_double(text: &[u8]) -> Option<f64> {
    read_double(text, true)
}

/// Where Redis calls `strtod` and checks less: spaces may lead, and nothing at all is zero.
pub(crate) fn parse_double_loosely(text: &[u8], must_be_in_range: bool) -> Option<f64> {
    match text.split(|&byte| byte == 0).next().unwrap_or_default() {
        [] => Some(0.0),
        text => read_double(text.trim_ascii_start(), must_be_in_range),
    }
}

/// The shortest digits that read back as `value`, laid out as Redis lays them out.
pub(crate) fn print_double(value: f64) -> String {
    if value.is_nan() {
        return "nan".into();
    } else if value == 0.0 || value.is_infinite() {
        return value.to_string();
    } else if value.fract() == 0.0 && value.abs() <= (i64::MAX / 2) as f64 {
        return (value as i64).to_string();
    }
    let scientific = format!("{value:e}");
    let (mantissa, exponent) = scientific.split_once('e').expect("it is scientific");
    let exponent: i32 = exponent.parse().expect("it is scientific");
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    let is_plain = match exponent + 1 - digits {
        0.. => exponent < digits + 7,
        scale => scale > -7 || exponent.abs() < 4,
    };
    if is_plain { value.to_string() } else { format!("{mantissa}e{exponent:+}") }
}

/// As Lua prints numbers: C's `%.14g`.
pub(crate) fn print_general(value: f64) -> String {
    print_to_digits(value, 14)
}

/// As C's `%g`, with this many significant digits.
pub(crate) fn print_to_digits(value: f64, digits: usize) -> String {
    let (scientific, last) = (format!("{value:.*e}", digits - 1), digits as i32 - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else { return print_double(value) };
    let exponent: i32 = exponent.parse().expect("it is scientific");
    let trim = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    match exponent {
        -4.. if exponent <= last => trim(&format!("{value:.*}", (last - exponent) as usize)),
        _ => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}

/// The `long double` of x86-64, which is why 0.1 + 0.2 prints as 0.3 in Redis. Doing it in
/// software gives every member the same digits, whatever its processor.
#[derive(Clone, Copy)]
pub(crate) struct Float(X87DoubleExtended);

impl Float {
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        read_float(text).and_then(|(value, in_range)| in_range.then_some(Self(value)))
    }

    pub(crate) fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// Rounded up, and within the range of the type.
    pub(crate) fn thousandths(self) -> i64 {
        let scaled = (self.0 * X87DoubleExtended::from_u128(1000).value).value;
        scaled.to_i128_r(64, Round::TowardPositive, &mut false).value as i64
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
