//! Lengths and strings, read from bytes that nobody vouches for.
//!
//! No count in a payload reserves memory. All that is made of it is paid for first, so a few bytes that claim much fail quickly.

use std::io::Read;

use super::{BAD_FORMAT, Dialect};
use crate::STRING_BYTES_MAX;
use crate::budget::{Budget, check_copy, cost, memory};
use crate::error::{CommandError, Outcome};

/// The most bytes that one of LZF's can stand for.
const EXPANSION_MAX: usize = 88;

/// Why reading has stopped, for the reader of a file to tell.
#[derive(Debug)]
pub(super) enum Trouble {
    /// The bytes are not what the format allows there.
    Malformed,
    /// They have ended, or say that more follow than there are.
    Cut,
    Unreadable(std::io::Error),
    UnknownType(u8),
}

/// What is left of a payload or a file.
pub(crate) struct Reader<'a> {
    input: &'a mut dyn Read,
    pub(super) left_bytes: u64,
    pub(super) dialect: Dialect,
    /// Only a command pays for what it reads.
    budget: Option<&'a Budget>,
    /// About the memory that all it has read takes.
    held_bytes: usize,
    pub(super) trouble: Trouble,
}

/// What a length's bytes can hold.
enum Prefix {
    Length(u64),
    /// The string that follows is a number, or is compressed.
    Encoding(u8),
}

impl<'a> Reader<'a> {
    /// For a command that is given a payload.
    pub(crate) fn new(bytes: &'a mut &[u8], budget: &'a Budget) -> Self {
        let size = bytes.len() as u64;
        Self { budget: Some(budget), ..Self::unmetered(bytes, size, Dialect::Valkey) }
    }

    pub(super) fn unmetered(input: &'a mut dyn Read, size: u64, dialect: Dialect) -> Self {
        let trouble = Trouble::Malformed;
        Self { input, left_bytes: size, dialect, budget: None, held_bytes: 0, trouble }
    }

    pub(crate) fn is_at_end(&self) -> bool {
        self.left_bytes == 0
    }

    pub(super) fn fail<T>(&mut self, trouble: Trouble) -> Result<T, CommandError> {
        self.trouble = trouble;
        Err(BAD_FORMAT)
    }

    pub(super) fn pay(&self, count: usize, cost: usize) -> Outcome {
        self.budget.map_or(Ok(()), |budget| budget.pay_ahead(count, cost))
    }

    /// Pays for so many elements, of so many bytes in all, that are about to be kept and then stored.
    pub(super) fn hold(&mut self, elements: usize, bytes: usize) -> Outcome {
        let Some(budget) = self.budget else { return Ok(()) };
        self.held_bytes += elements * memory::INDEXED + bytes;
        check_copy([self.held_bytes])?;
        budget.pay_ahead(elements, 2 * cost::CHANGE)?;
        budget.spend(bytes / cost::BYTES_PER_STEP)?;
        budget.gather_to_store(elements, bytes)
    }

    fn require_left(&mut self, bytes: u64) -> Outcome {
        if bytes <= self.left_bytes { Ok(()) } else { self.fail(Trouble::Cut) }
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Outcome {
        self.require_left(buffer.len() as u64)?;
        self.left_bytes -= buffer.len() as u64;
        self.input.read_exact(buffer).or_else(|cause| self.fail(Trouble::Unreadable(cause)))
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], CommandError> {
        let mut array = [0; N];
        self.fill(&mut array).map(|()| array)
    }

    pub(crate) fn byte(&mut self) -> Result<u8, CommandError> {
        self.array().map(|[byte]| byte)
    }

    pub(super) fn bytes(&mut self, count: u64) -> Result<Vec<u8>, CommandError> {
        self.require_left(count)?;
        let mut bytes = vec![0; count as usize];
        self.fill(&mut bytes).map(|()| bytes)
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
        let count = self.length()?;
        // Each takes a byte at least.
        self.require_left(count)?;
        self.pay(count as usize, cost::ELEMENT)?;
        (0..count).try_for_each(|_| read(self))
    }

    pub(super) fn skip_lengths(&mut self, count: usize) -> Outcome {
        (0..count).try_for_each(|_| self.length().map(drop))
    }

    pub(super) fn string(&mut self) -> Result<Vec<u8>, CommandError> {
        let number = match self.prefix()? {
            Prefix::Length(length) => return self.bytes(length),
            Prefix::Encoding(0) => i8::from_le_bytes(self.array()?).into(),
            Prefix::Encoding(1) => i16::from_le_bytes(self.array()?).into(),
            Prefix::Encoding(2) => i32::from_le_bytes(self.array()?),
            Prefix::Encoding(3) => return self.compressed_string(),
            Prefix::Encoding(_) => return Err(BAD_FORMAT),
        };
        Ok(number.to_string().into_bytes())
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
        self.pay(len / cost::BYTES_PER_STEP, 8)?;
        self.hold(0, len)?;
        decompress(&compressed, len).ok_or(BAD_FORMAT)
    }

    /// A string to keep.
    pub(crate) fn element(&mut self) -> Result<Vec<u8>, CommandError> {
        let string = self.string()?;
        self.hold(1, string.len()).map(|()| string)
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
