//! A batch is kept as it is logged. Lengths are four bytes, least significant first.
//!
//! ```text
//! change:  key length | value length, or all ones for a deletion | key | value
//! ```

use crate::Error;

/// The longest key or value.
pub const VALUE_BYTES_MAX: usize = 512 << 20;

const BATCH_BYTES_MAX: usize = 2 << 30;
const DELETION: u32 = u32::MAX;

/// A key, and its new value if it has one.
pub(crate) type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// Changes that take effect together, in order. Up to 2 GiB.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) bytes: Vec<u8>,
    refusal: Option<&'static str>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> &mut Self {
        self.push(key, value, value.len() as u32)
    }

    /// Removes a key, if it is there.
    pub fn delete(&mut self, key: &[u8]) -> &mut Self {
        self.push(key, &[], DELETION)
    }

    /// Empties the batch, and keeps its memory.
    pub fn clear(&mut self) -> &mut Self {
        self.bytes.clear();
        self.refusal = None;
        self
    }

    pub(crate) fn change(&mut self, (key, value): Change<'_>) -> &mut Self {
        match value {
            Some(value) => self.put(key, value),
            None => self.delete(key),
        }
    }

    fn push(&mut self, key: &[u8], value: &[u8], value_field: u32) -> &mut Self {
        if key.len().max(value.len()) > VALUE_BYTES_MAX {
            self.refusal = Some("a key or a value is longer than 512 MiB");
        } else if self.bytes.len() + key.len() + value.len() > BATCH_BYTES_MAX {
            self.refusal = Some("a batch is larger than 2 GiB");
        } else {
            let lengths = [key.len() as u32, value_field].map(u32::to_le_bytes);
            for part in [lengths.as_flattened(), key, value] {
                self.bytes.extend_from_slice(part);
            }
        }
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.refusal.map_or(Ok(()), |refusal| Err(Error::Invalid(refusal.into())))
    }

    /// Adds logged batches.
    pub(crate) fn extend_from_log(&mut self, frame: &[u8]) {
        self.bytes.extend_from_slice(frame);
    }

    pub(crate) fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        changes(&self.bytes)
    }
}

fn changes(mut bytes: &[u8]) -> impl Iterator<Item = Change<'_>> {
    std::iter::from_fn(move || {
        let mut length = || Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?));
        let (key_len, value_len) = (length()?, length()?);
        let key = bytes.split_off(..key_len as usize)?;
        Some((
            key,
            if value_len == DELETION { None } else { bytes.split_off(..value_len as usize) },
        ))
    })
}
