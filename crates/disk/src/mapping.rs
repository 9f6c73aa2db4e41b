//! Read-only memory maps.
#![allow(unsafe_code)]

use std::sync::{Arc, LazyLock};
use std::{fs, io};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::Mapping;
use crate::memory_limit::memory_limit;
use crate::read_faults::GuardedRange;

/// Address space is reserved beyond the file's end, and doubled when the file outgrows it, so a
/// growing file is seldom mapped anew.
const RESERVED_BYTES_MIN: usize = 1 << 30;

/// The address space of a map.
struct Region {
    /// It comes first, so that it ends before the addresses are given back.
    guard: Option<GuardedRange>,
    map: MmapRaw,
}

/// A file's map, and how much of it may be read.
#[derive(Clone)]
pub(crate) struct MappedFile {
    region: Arc<Region>,
    size: usize,
}

impl MappedFile {
    /// Shares the `earlier` map of the same file if that is large enough, and no page of it has failed.
    pub(crate) fn new(
        file: &fs::File,
        earlier: Option<&Self>,
        survives_read_faults: bool,
    ) -> io::Result<Self> {
        // Reading ahead warms a file that fits in memory, and drives out the rest of a larger one.
        static CACHED_BYTES_MAX: LazyLock<u64> = LazyLock::new(|| memory_limit() / 4 * 3);
        let mapped = Self::map(file, earlier, survives_read_faults)?;
        if mapped.size as u64 > *CACHED_BYTES_MAX {
            mapped.region.map.advise(Advice::Random)?;
        }
        Ok(mapped)
    }

    fn map(
        file: &fs::File,
        earlier: Option<&Self>,
        survives_read_faults: bool,
    ) -> io::Result<Self> {
        let size = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if let Some(Self { region, .. }) = earlier
            && region.map.len() >= size
            && !region.guard.as_ref().is_some_and(GuardedRange::has_failed)
        {
            return Ok(Self { region: region.clone(), size });
        }
        let reserved = size.next_power_of_two().max(RESERVED_BYTES_MIN);
        let map = MmapOptions::new().len(reserved).map_raw_read_only(file)?;
        let guard = survives_read_faults.then(|| GuardedRange::new(&map)).transpose()?;
        Ok(Self { region: Region { guard, map }.into(), size })
    }
}

impl Mapping for MappedFile {
    fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]> {
        let offset = usize::try_from(offset).ok()?;
        offset.checked_add(len).filter(|&end| end <= self.size)?;
        // SAFETY: the range lies within the map, which `self` keeps alive. `File` forbids its caller to change
        // or cut off bytes that it reads here, and the directory's lock keeps others out.
        Some(unsafe { std::slice::from_raw_parts(self.region.map.as_ptr().add(offset), len) })
    }
}
