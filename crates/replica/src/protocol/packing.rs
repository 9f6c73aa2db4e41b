//! A list of byte strings in one buffer: each behind its length, as four bytes, least significant
//! first. The top bit of the length is a flag.

const FLAG: u32 = 1 << 31;

pub(crate) const HEADER_BYTES: usize = size_of::<u32>();

pub(crate) fn push(packed: &mut Vec<u8>, flag: bool, bytes: &[u8]) {
    packed.extend((bytes.len() as u32 | if flag { FLAG } else { 0 }).to_le_bytes());
    packed.extend_from_slice(bytes);
}

/// Each string with its flag. The list ends at anything that is cut short.
pub(crate) fn items(mut packed: &[u8]) -> impl Iterator<Item = (bool, &[u8])> {
    std::iter::from_fn(move || {
        let (header, rest) = packed.split_first_chunk()?;
        let (header, bytes) = (u32::from_le_bytes(*header), &mut { rest });
        let item = bytes.split_off(..(header & !FLAG) as usize)?;
        packed = bytes;
        Some((header & FLAG != 0, item))
    })
}
