//! Items: lists of byte strings, as programs hold their commands and streams their entries. This is a stored format.
//!
//! ```text
//! item: count | (length | bytes)...          counts and lengths are LEB128
//! ```

use smallvec::SmallVec;

/// An item's words. A command's first is its name.
pub(crate) type Words<'a> = SmallVec<[&'a [u8]; 8]>;

pub(crate) fn push_length(bytes: &mut impl Extend<u8>, mut length: u64) {
    while length >= 0x80 {
        bytes.extend([length as u8 | 0x80]);
        length >>= 7;
    }
    bytes.extend([length as u8]);
}

pub(crate) fn push(bytes: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    push_length(bytes, words.len() as u64);
    for word in words {
        push_length(bytes, word.as_ref().len() as u64);
        bytes.extend_from_slice(word.as_ref());
    }
}

pub(crate) fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut item = Vec::with_capacity(words.iter().map(|it| it.as_ref().len() + 2).sum());
    push(&mut item, words);
    item
}

#[inline]
pub(crate) fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let first = *bytes.split_off_first()?;
    if first < 0x80 {
        return Some(first.into());
    }
    let mut length = usize::from(first & 0x7f);
    for shift in [7, 14, 21, 28] {
        let byte = *bytes.split_off_first()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(length);
        }
    }
    None
}

/// Reads the next item into `words`, and returns whether there was one.
#[inline]
pub(crate) fn take<'a>(bytes: &mut &'a [u8], words: &mut Words<'a>) -> bool {
    // A local copy can stay in registers.
    let mut rest = *bytes;
    let Some(count) = take_length(&mut rest).filter(|it| (1..=rest.len()).contains(it)) else {
        words.clear();
        return false;
    };
    // A pipeline's commands mostly have as many words as the one before.
    if count != words.len() {
        words.resize(count, &[]);
    }
    for place in words.as_mut_slice() {
        let Some(word) = take_length(&mut rest).and_then(|length| rest.split_off(..length)) else {
            words.clear();
            return false;
        };
        *place = word;
    }
    *bytes = rest;
    true
}

/// Each of the items that follow each other in `bytes`.
pub(crate) fn split(mut bytes: &[u8]) -> impl Iterator<Item = Words<'_>> {
    std::iter::from_fn(move || {
        let mut words = Words::new();
        take(&mut bytes, &mut words).then_some(words)
    })
}
