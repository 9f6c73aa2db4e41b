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
    std::iter::from_fn(move || take(&mut packed))
}

/// Takes the first string off the list.
pub(crate) fn take<'a>(packed: &mut &'a [u8]) -> Option<(bool, &'a [u8])> {
    let (header, mut rest) = packed.split_first_chunk()?;
    let header = u32::from_le_bytes(*header);
    let item = rest.split_off(..(header & !FLAG) as usize)?;
    *packed = rest;
    Some((header & FLAG != 0, item))
}
