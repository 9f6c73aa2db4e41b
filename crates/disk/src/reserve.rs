//! Disk space that is set aside in a file, and given to writes that find the disk full.
//!
//! Deleting takes room too: in the log, and for the checkpoint that frees the space. The reserve provides it,
//! whatever has filled the disk. It is given up a little at a time, and takes back at once what its owner frees, so that
//! a program that goes on filling the disk gets little of it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::{Caching, Directory, DiskError, DiskSpace, File, Mapping};

const FILE_NAME: &str = "reserve";

/// A write that finds no room gets this share of the whole reserve, until it fits.
const STEPS: u64 = 64;

/// The disk has room once this share of the reserve's size is free besides all of it.
const MARGIN_DIVISOR: u64 = 4;

/// A directory whose writes draw on a reserve when the disk is full. Clones share it.
#[derive(Clone)]
pub struct Reserve {
    directory: Arc<dyn Directory>,
    full_bytes: u64,
    file: Arc<Mutex<Option<Box<dyn File>>>>,
    /// It changes only under the file's lock, and is read without.
    is_in_use: Arc<AtomicBool>,
}

impl Reserve {
    /// Takes up the reserve that `directory` has, if any. [`refill`](Self::refill) brings it to `full_bytes`.
    pub fn open(directory: Arc<dyn Directory>, full_bytes: u64) -> Result<Self, DiskError> {
        let exists = directory.list()?.iter().any(|name| name == FILE_NAME);
        let file = exists.then(|| directory.open(FILE_NAME, Caching::Cached)).transpose()?;
        let is_short = file.as_ref().map_or(Ok(0), |file| file.size())? < full_bytes;
        let is_nearly_full = |space: DiskSpace| space.available_bytes < full_bytes / MARGIN_DIVISOR;
        let is_in_use = exists && is_short && directory.space().is_some_and(is_nearly_full);
        Ok(Self {
            directory,
            full_bytes,
            file: Arc::new(file.into()),
            is_in_use: Arc::new(is_in_use.into()),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Box<dyn File>>> {
        self.file.lock().expect("no holder of the reserve panics")
    }

    /// Whether the disk has been full, and has not had room for the whole reserve since. It never blocks.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    /// Sets as much aside as there is room for. A failure only leaves the reserve short.
    pub fn refill(&self) {
        let mut file = self.lock();
        let available_bytes = self.directory.space().map_or(0, |space| space.available_bytes);
        let held_bytes = file.as_ref().and_then(|file| file.size().ok()).unwrap_or(0);
        let margin = self.full_bytes / MARGIN_DIVISOR;
        // Leaving the margin keeps a disk that is only nearly full from becoming so.
        let taken_max = available_bytes.saturating_sub(if self.is_in_use() { 0 } else { margin });
        let size = self.full_bytes.min(held_bytes + taken_max);
        if size > held_bytes
            && let Err(error) = self.grow(&mut file, size)
        {
            tracing::debug!(%error, "cannot set disk space aside");
        }
        if held_bytes + available_bytes >= self.full_bytes + margin {
            self.is_in_use.store(false, Relaxed);
        }
    }

    fn take_back_freed(&self) {
        if self.is_in_use() {
            self.refill();
        }
    }

    fn grow(&self, file: &mut Option<Box<dyn File>>, size: u64) -> Result<(), DiskError> {
        match file {
            Some(file) => file.allocate(size),
            None => file.insert(self.directory.create(FILE_NAME, Caching::Cached)?).allocate(size),
        }
    }

    /// Gives one step back to the file system. Returns false if there was nothing left.
    fn release_step(&self) -> Result<bool, DiskError> {
        let Some(file) = &mut *self.lock() else { return Ok(false) };
        self.is_in_use.store(true, Relaxed);
        let size = file.size()?;
        if size > 0 {
            file.truncate(size.saturating_sub(self.full_bytes.max(size).div_ceil(STEPS)))?;
            // Some file systems reuse freed space only once that is durable.
            file.sync()?;
        }
        Ok(size > 0)
    }

    /// Repeats a `change` that finds the disk full, with more room each time.
    fn draw_for<T>(
        &self,
        mut change: impl FnMut() -> Result<T, DiskError>,
    ) -> Result<T, DiskError> {
        let mut has_drawn = false;
        loop {
            match change() {
                Err(error) if error.is_disk_full() && self.release_step()? => has_drawn = true,
                outcome if has_drawn => {
                    self.take_back_freed();
                    return outcome;
                }
                outcome => return outcome,
            }
        }
    }

    fn wrap(&self, file: Box<dyn File>) -> Box<dyn File> {
        Box::new(DrawingFile { file, reserve: self.clone() })
    }
}

impl Directory for Reserve {
    fn list(&self) -> Result<Vec<String>, DiskError> {
        self.directory.list()
    }

    fn create(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        self.draw_for(|| self.directory.create(name, caching)).map(|file| self.wrap(file))
    }

    fn open(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        self.directory.open(name, caching).map(|file| self.wrap(file))
    }

    fn rename(&self, from: &str, to: &str) -> Result<(), DiskError> {
        self.draw_for(|| self.directory.rename(from, to))
    }

    fn remove(&self, name: &str) -> Result<(), DiskError> {
        self.directory.remove(name).inspect(|()| self.take_back_freed())
    }

    fn sync(&self) -> Result<(), DiskError> {
        self.directory.sync()
    }

    fn path(&self, name: &str) -> String {
        self.directory.path(name)
    }

    fn space(&self) -> Option<DiskSpace> {
        self.directory.space()
    }
}

/// A file whose writes draw on the reserve.
struct DrawingFile {
    file: Box<dyn File>,
    reserve: Reserve,
}

impl File for DrawingFile {
    fn size(&self) -> Result<u64, DiskError> {
        self.file.size()
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        self.file.read_at(offset, buffer)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
        self.reserve.draw_for(|| self.file.write_at(offset, bytes))
    }

    fn truncate(&mut self, size: u64) -> Result<(), DiskError> {
        self.file.truncate(size).inspect(|()| self.reserve.take_back_freed())
    }

    fn allocate(&mut self, size: u64) -> Result<(), DiskError> {
        self.reserve.draw_for(|| self.file.allocate(size))
    }

    fn sync(&mut self) -> Result<(), DiskError> {
        self.file.sync()
    }

    fn map(&mut self) -> Result<Box<dyn Mapping>, DiskError> {
        self.file.map()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryDirectory;

    const RESERVE_BYTES: u64 = 6400;

    fn open(disk: &MemoryDirectory) -> Reserve {
        Reserve::open(Arc::new(disk.clone()), RESERVE_BYTES).unwrap()
    }

    fn is_in_use_after_refill(reserve: &Reserve) -> bool {
        reserve.refill();
        reserve.is_in_use()
    }

    #[test]
    fn writes_draw_on_the_reserve_little_by_little_and_it_is_in_use_until_it_is_whole_again() {
        let disk = MemoryDirectory::default();
        disk.set_size(100_000);
        let reserve = open(&disk);
        assert!(!is_in_use_after_refill(&reserve));
        disk.fill_up();
        let mut file = reserve.create("file", Caching::Cached).unwrap();
        file.write_at(0, &[1; 1000]).unwrap();
        // Whatever fills the disk takes all that has been released and not used.
        disk.fill_up();
        file.write_at(1000, &[1; 5000]).unwrap();
        assert!(file.write_at(6000, &[1; 1000]).unwrap_err().is_disk_full());
        assert!(is_in_use_after_refill(&reserve) && open(&disk).is_in_use());

        file.truncate(2000).unwrap();
        disk.fill_up();
        file.write_at(2000, &[1; 4000]).unwrap();
        assert!(is_in_use_after_refill(&reserve));
        disk.clear_out();
        assert!(!is_in_use_after_refill(&reserve));
        assert_eq!(disk.open(FILE_NAME, Caching::Cached).unwrap().size().unwrap(), RESERVE_BYTES);
    }

    #[test]
    fn a_disk_that_has_no_room_for_the_whole_reserve_does_not_count_as_full() {
        let disk = MemoryDirectory::default();
        disk.set_size(RESERVE_BYTES / 2);
        assert!(!is_in_use_after_refill(&open(&disk)) && !open(&disk).is_in_use());
        assert_eq!(disk.space().unwrap().available_bytes, RESERVE_BYTES / MARGIN_DIVISOR);
    }
}
