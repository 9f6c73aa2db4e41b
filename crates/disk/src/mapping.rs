//! Read-only memory maps. This is the crate's only unsafe code.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{fs, io};

use memmap2::{MmapOptions, MmapRaw};

use crate::Mapping;

/// Address space is reserved beyond the file's end, and doubled when the file outgrows it, so a
/// growing file is seldom mapped anew.
const RESERVED_BYTES_MIN: usize = 1 << 30;

#[derive(Clone)]
pub(crate) struct MappedFile {
    map: Arc<MmapRaw>,
    size: usize,
}

impl MappedFile {
    /// Shares the `earlier` map of the same file if that is large enough.
    pub(crate) fn new(file: &fs::File, earlier: Option<&Self>) -> io::Result<Self> {
        let size = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if let Some(Self { map, .. }) = earlier.filter(|earlier| earlier.map.len() >= size) {
            return Ok(Self { map: map.clone(), size });
        }
        let reserved = size.next_power_of_two().max(RESERVED_BYTES_MIN);
        Ok(Self { map: MmapOptions::new().len(reserved).map_raw_read_only(file)?.into(), size })
    }
}

impl Mapping for MappedFile {
    fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]> {
        let offset = usize::try_from(offset).ok()?;
        offset.checked_add(len).filter(|&end| end <= self.size)?;
        // SAFETY: the range lies within the map, which `self` keeps alive, and within the file,
        // which the seam cannot shrink. `File::map` forbids its caller to change these bytes, and
        // the directory's lock keeps other processes from doing either.
        Some(unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(offset), len) })
    }
}
