//! Lengths and strings, read from bytes that nobody vouches for.
//!
//! No count in a payload reserves memory. All that is made of it is paid for first, so a few bytes that claim much fail quickly.

use std::borrow::Cow;

use super::BAD_FORMAT;
use crate::STRING_BYTES_MAX;
use crate::budget::{Budget, check_copy, cost, memory};
use crate::error::{CommandError, Outcome};

/// The most bytes that one of LZF's can stand for.
const EXPANSION_MAX: usize = 88;

/// What is left of a payload.
pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    pub(super) budget: &'a Budget,
    /// About the memory that all it has read takes.
    held_bytes: usize,
}

/// What a length's bytes can hold.
enum Prefix {
    Length(u64),
    /// The string that follows is a number, or is compressed.
    Encoding(u8),
}

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8], budget: &'a Budget) -> Self {
        Self { rest: bytes, budget, held_bytes: 0 }
    }

    pub(crate) fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// Pays for so many elements, of so many bytes in all, that are about to be kept and then stored.
    pub(super) fn hold(&mut self, elements: usize, bytes: usize) -> Outcome {
        self.held_bytes += elements * memory::INDEXED + bytes;
        check_copy([self.held_bytes])?;
        self.budget.pay_ahead(elements, 2 * cost::CHANGE)?;
        self.budget.spend(bytes / cost::BYTES_PER_STEP)?;
        self.budget.gather_to_store(elements, bytes)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], CommandError> {
        take_array(&mut self.rest).ok_or(BAD_FORMAT)
    }

    pub(crate) fn byte(&mut self) -> Result<u8, CommandError> {
        self.array().map(|[byte]| byte)
    }

    pub(super) fn bytes(&mut self, count: u64) -> Result<&'a [u8], CommandError> {
        self.rest.split_off(..count as usize).ok_or(BAD_FORMAT)
    }

    fn prefix(&mut self) -> Result<Prefix, CommandError> {
        Ok(Prefix::Length(match self.byte()? {
            short @ ..0x40 => short.into(),
            high @ 0x40..0x80 => u16::from_be_bytes([high & 0x3f, self.byte()?]).into(),
            0x80 => u32::from_be_bytes(self.array()?).into(),
            0x81 => u64::from_be_bytes(self.array()?),
            special @ 0xc0.. => return Ok(Prefix::Encoding(special & 0x3f)),
            _ => return Err(BAD_FORMAT),
        }))
    }

    pub(super) fn length(&mut self) -> Result<u64, CommandError> {
        if let Prefix::Length(length) = self.prefix()? { Ok(length) } else { Err(BAD_FORMAT) }
    }

    /// Reads a count, and then as many things.
    pub(super) fn each(&mut self, mut read: impl FnMut(&mut Self) -> Outcome) -> Outcome {
        // Each takes a byte at least.
        let count =
            Some(self.length()?).filter(|&it| it <= self.rest.len() as u64).ok_or(BAD_FORMAT)?;
        self.budget.pay_ahead(count as usize, cost::ELEMENT)?;
        (0..count).try_for_each(|_| read(self))
    }

    pub(super) fn string(&mut self) -> Result<Cow<'a, [u8]>, CommandError> {
        let number = match self.prefix()? {
            Prefix::Length(length) => return self.bytes(length).map(Cow::from),
            Prefix::Encoding(0) => i8::from_le_bytes(self.array()?).into(),
            Prefix::Encoding(1) => i16::from_le_bytes(self.array()?).into(),
            Prefix::Encoding(2) => i32::from_le_bytes(self.array()?),
            Prefix::Encoding(3) => return self.compressed_string().map(Cow::from),
            Prefix::Encoding(_) => return Err(BAD_FORMAT),
        };
        Ok(number.to_string().into_bytes().into())
    }

    fn compressed_string(&mut self) -> Result<Vec<u8>, CommandError> {
        let (compressed_len, len) = (self.length()?, self.length()? as usize);
        let compressed = self.bytes(compressed_len)?;
        if len > compressed.len() * EXPANSION_MAX {
            return Err(BAD_FORMAT);
        } else if len > STRING_BYTES_MAX {
            return Err(CommandError::new(
                "ERR string exceeds maximum allowed size (proto-max-bulk-len)",
            ));
        }
        self.budget.pay_ahead(len / cost::BYTES_PER_STEP, 8)?;
        self.hold(0, len)?;
        decompress(compressed, len).ok_or(BAD_FORMAT)
    }

    /// A string to keep.
    pub(crate) fn element(&mut self) -> Result<Vec<u8>, CommandError> {
        let string = self.string()?;
        self.hold(1, string.len()).map(|()| string.into_owned())
    }
}

pub(super) fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Undoes LZF, which has runs of literal bytes and references to earlier ones.
fn decompress(mut input: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut output = Vec::with_capacity(len);
    while let Some(&control) = input.split_off_first().filter(|_| output.len() <= len) {
        let (mut count, low_bits) = (usize::from(control >> 5), usize::from(control & 0x1f));
        if count == 0 {
            output.extend_from_slice(input.split_off(..low_bits + 1)?);
            continue;
        } else if count == 7 {
            count += usize::from(*input.split_off_first()?);
        }
        let distance = (low_bits << 8 | usize::from(*input.split_off_first()?)) + 1;
        let start = output.len().checked_sub(distance)?;
        // The copy may overlap itself.
        (start..start + count + 2).for_each(|at| output.push(output[at]));
    }
    (output.len() == len).then_some(output)
}
