//! Read-only memory maps. This is the crate's only unsafe code.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::Mapping;
use crate::memory_limit::memory_limit;

/// Address space is reserved beyond the file's end, and doubled when the file outgrows it, so a
/// growing file is seldom mapped anew.
const RESERVED_BYTES_MIN: usize = 1 << 30;

const SHRINK_STEP_BYTES: u64 = 2 << 20;

/// What all the maps of one file share.
struct Backing(fs::File);

/// A deleted file's space is freed when it is last closed, and the whole file system's syncs wait
/// for that. So it goes in steps.
impl Drop for Backing {
    fn drop(&mut self) {
        while let Ok(metadata) = self.0.metadata()
            && metadata.nlink() == 0
            && let Some(smaller) = metadata.len().checked_sub(SHRINK_STEP_BYTES)
            && self.0.set_len(smaller).and_then(|()| self.0.sync_data()).is_ok()
        {}
    }
}

/// A file's map, and how much of it may be read.
#[derive(Clone)]
pub(crate) struct MappedFile {
    map: Arc<MmapRaw>,
    backing: Arc<Backing>,
    size: usize,
}

impl MappedFile {
    /// Shares the `earlier` map of the same file if that is large enough.
    pub(crate) fn new(file: &fs::File, earlier: Option<&Self>) -> io::Result<Self> {
        // Reading ahead warms a file that fits in memory, and drives out the rest of a larger one.
        static CACHED_BYTES_MAX: LazyLock<u64> = LazyLock::new(|| memory_limit() / 4 * 3);
        let mapped = Self::map(file, earlier)?;
        if mapped.size as u64 > *CACHED_BYTES_MAX {
            mapped.map.advise(Advice::Random)?;
        }
        Ok(mapped)
    }

    fn map(file: &fs::File, earlier: Option<&Self>) -> io::Result<Self> {
        let size = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let backing = match earlier {
            Some(earlier) if earlier.map.len() >= size => {
                return Ok(Self { size, ..earlier.clone() });
            }
            Some(earlier) => earlier.backing.clone(),
            None => Arc::new(Backing(file.try_clone()?)),
        };
        let reserved = size.next_power_of_two().max(RESERVED_BYTES_MIN);
        let map = MmapOptions::new().len(reserved).map_raw_read_only(file)?.into();
        Ok(Self { map, backing, size })
    }
}

impl Mapping for MappedFile {
    fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]> {
        let offset = usize::try_from(offset).ok()?;
        offset.checked_add(len).filter(|&end| end <= self.size)?;
        // SAFETY: the range lies within the map, which `self` keeps alive, and within the file,
        // which shrinks only after its last map. `File::map` forbids its caller to change these
        // bytes or to map the file through two handles, and the directory's lock keeps others out.
        Some(unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(offset), len) })
    }
}
