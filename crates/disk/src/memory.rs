//! The seam over a model disk that does the worst that the crate's assumptions allow.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use rand::{Rng, RngExt};

use crate::{BLOCK_BYTES, Caching, Directory, DiskError, DiskSpace, File, Mapping};

const SECTOR_BYTES: usize = 512;

type Shared<T> = Arc<Mutex<T>>;
type Names = BTreeMap<String, Shared<Contents>>;

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("no holder of the model disk panics")
}

/// An in-memory directory that knows what has been synced. Clones share one disk.
#[derive(Clone, Default)]
pub struct MemoryDirectory(Shared<State>);

/// A model directory's names, both synced and unsynced, and its faults.
#[derive(Default)]
struct State {
    names: Names,
    synced_names: Names,
    unsynced_changes: Vec<NameChange>,
    changes_left: Option<u32>,
    is_full: bool,
    /// `None` for a disk without an end, which does not tell its size.
    total_bytes: Option<u64>,
    /// What other programs have stored.
    foreign_bytes: u64,
}

impl State {
    fn space(&self) -> Option<DiskSpace> {
        let total_bytes = self.total_bytes?;
        let own_bytes: u64 = self.names.values().map(|contents| lock(contents).size()).sum();
        let available_bytes = total_bytes.saturating_sub(own_bytes + self.foreign_bytes);
        Some(DiskSpace {
            total_bytes,
            available_bytes: if self.is_full { 0 } else { available_bytes },
        })
    }

    /// By how much files can still grow.
    fn room(&self) -> u64 {
        let endless = if self.is_full { 0 } else { u64::MAX };
        self.space().map_or(endless, |space| space.available_bytes)
    }
}

/// Binds or unbinds one name, or both at once for a rename.
struct NameChange {
    unbind: Option<String>,
    bind: Option<(String, Shared<Contents>)>,
}

impl NameChange {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.unbind {
            names.remove(name);
        }
        if let Some((name, contents)) = &self.bind {
            names.insert(name.clone(), contents.clone());
        }
    }
}

/// A model file's bytes, both synced and unsynced.
#[derive(Default)]
struct Contents {
    visible: Vec<u8>,
    synced: Vec<u8>,
    unsynced_writes: Vec<(usize, Vec<u8>, Caching)>,
    /// The file is at least this long, by space that was taken without being written.
    allocated_bytes: u64,
    /// The numbers of the blocks that cannot be read until they are written whole. They hold zeros.
    unreadable: BTreeSet<usize>,
}

fn splice(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    let end = offset + bytes.len();
    if file.len() < end {
        file.resize(end, 0);
    }
    file[offset..end].copy_from_slice(bytes);
}

impl Contents {
    fn size(&self) -> u64 {
        self.allocated_bytes.max(self.visible.len() as u64)
    }

    /// The unreadable blocks that those bytes touch.
    fn unreadable_among(&self, offset: usize, len: usize) -> Vec<usize> {
        let blocks = offset / BLOCK_BYTES..(offset + len).div_ceil(BLOCK_BYTES);
        self.unreadable.range(blocks).copied().collect()
    }

    fn lose_power(&mut self, rng: &mut impl Rng) {
        for (offset, mut bytes, caching) in self.unsynced_writes.drain(..) {
            let survival = [0.0, 0.5, 0.9, 1.0][rng.random_range(0..4)];
            for (index, sector) in bytes.chunks_mut(SECTOR_BYTES).enumerate() {
                let at = offset + index * SECTOR_BYTES;
                if !rng.random_bool(survival) {
                    let garbles = match rng.random_range(0..8) {
                        kind @ 0..2 => kind == 1,
                        _ => continue,
                    };
                    for (at, byte) in (at..).zip(sector.iter_mut()) {
                        if caching == Caching::Direct || self.synced.get(at) != Some(byte) {
                            *byte = if garbles { rng.random() } else { 0 };
                        }
                    }
                }
                splice(&mut self.synced, at, sector);
            }
        }
        self.visible.clone_from(&self.synced);
    }
}

impl MemoryDirectory {
    /// Lets `changes` more writes, syncs and name changes succeed, and fails all after them: the
    /// process dies in mid-step. `None` lifts the limit.
    pub fn fail_after(&self, changes: Option<u32>) {
        lock(&self.0).changes_left = changes;
    }

    /// Keeps what was synced, and a random part of the rest: each unsynced name change is kept or
    /// lost, and each unsynced sector is kept, lost, zeroed or garbled.
    pub fn lose_power(&self, rng: &mut impl Rng) {
        let state = &mut *lock(&self.0);
        for change in state.unsynced_changes.drain(..) {
            if rng.random_bool(0.5) {
                change.apply(&mut state.synced_names);
            }
        }
        state.names = state.synced_names.clone();
        for contents in state.names.values() {
            lock(contents).lose_power(rng);
        }
    }

    /// While the disk is full, a write that would grow a file fails, after doing all that fits.
    pub fn set_full(&self, is_full: bool) {
        lock(&self.0).is_full = is_full;
    }

    /// Gives the disk an end.
    pub fn set_size(&self, total_bytes: u64) {
        lock(&self.0).total_bytes = Some(total_bytes);
    }

    /// Has another program take all the space that a disk with an end has left. What is freed later stays free.
    pub fn fill_up(&self) {
        let state = &mut *lock(&self.0);
        state.foreign_bytes += state.space().map_or(0, |space| space.available_bytes);
    }

    /// Deletes what other programs have stored.
    pub fn clear_out(&self) {
        lock(&self.0).foreign_bytes = 0;
    }

    /// Changes stored bytes behind the back of the file's owner, who sees that in its next view of the file.
    pub fn corrupt(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<(), DiskError> {
        let contents = self.find(name)?;
        let Contents { visible, synced, .. } = &mut *lock(&contents);
        for stored in [visible, synced] {
            stored.iter_mut().skip(offset).zip(bytes).for_each(|(stored, byte)| *stored = *byte);
        }
        Ok(())
    }

    /// Makes the block with that number fail its reads, and any write that does not cover it. A view shows zeros.
    pub fn make_unreadable(&self, name: &str, block: usize) -> Result<(), DiskError> {
        self.corrupt(name, block * BLOCK_BYTES, &[0; BLOCK_BYTES])?;
        lock(&*self.find(name)?).unreadable.insert(block);
        Ok(())
    }

    fn spend(&self, action: &'static str, name: &str) -> Result<(), DiskError> {
        match &mut lock(&self.0).changes_left {
            Some(0) => return Err(DiskError::io(action, name, io::Error::other("injected fault"))),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Result<Shared<Contents>, DiskError> {
        let found = lock(&self.0).names.get(name).cloned();
        found.ok_or_else(|| DiskError::io("open", name, io::ErrorKind::NotFound.into()))
    }

    fn change(&self, change: NameChange) {
        let state = &mut *lock(&self.0);
        change.apply(&mut state.names);
        state.unsynced_changes.push(change);
    }
}

impl Directory for MemoryDirectory {
    fn list(&self) -> Result<Vec<String>, DiskError> {
        Ok(lock(&self.0).names.keys().cloned().collect())
    }

    fn create(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        self.spend("create", name)?;
        self.change(NameChange { unbind: None, bind: Some((name.to_owned(), Shared::default())) });
        self.open(name, caching)
    }

    fn open(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        let contents = self.find(name)?;
        Ok(Box::new(MemoryFile { disk: self.clone(), name: name.to_owned(), contents, caching }))
    }

    fn rename(&self, from: &str, to: &str) -> Result<(), DiskError> {
        self.spend("rename", from)?;
        let bind = Some((to.to_owned(), self.find(from)?));
        self.change(NameChange { unbind: Some(from.to_owned()), bind });
        Ok(())
    }

    fn remove(&self, name: &str) -> Result<(), DiskError> {
        self.spend("remove", name)?;
        self.find(name)?;
        self.change(NameChange { unbind: Some(name.to_owned()), bind: None });
        Ok(())
    }

    fn sync(&self) -> Result<(), DiskError> {
        self.spend("sync", ".")?;
        let state = &mut *lock(&self.0);
        state.synced_names = state.names.clone();
        state.unsynced_changes.clear();
        Ok(())
    }

    fn path(&self, name: &str) -> String {
        name.to_owned()
    }

    fn space(&self) -> Option<DiskSpace> {
        lock(&self.0).space()
    }
}

/// An open file of the model disk.
struct MemoryFile {
    disk: MemoryDirectory,
    name: String,
    contents: Shared<Contents>,
    caching: Caching,
}

impl MemoryFile {
    fn check_alignment(&self, offset: u64, len: usize) {
        let aligned = (offset as usize | len).is_multiple_of(BLOCK_BYTES);
        assert!(aligned || self.caching == Caching::Cached, "unaligned direct I/O");
    }

    fn medium_error(&self, action: &'static str) -> DiskError {
        DiskError::io(action, &self.name, io::Error::from_raw_os_error(libc::EIO))
    }

    fn no_room(&self) -> DiskError {
        DiskError::io("write", &self.name, io::ErrorKind::StorageFull.into())
    }
}

impl File for MemoryFile {
    fn size(&self) -> Result<u64, DiskError> {
        Ok(lock(&self.contents).size())
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        self.check_alignment(offset, buffer.len());
        let contents = lock(&self.contents);
        if !contents.unreadable_among(offset as usize, buffer.len()).is_empty() {
            return Err(self.medium_error("read"));
        }
        let bytes = contents.visible.get(offset as usize..offset as usize + buffer.len());
        let past_end = || DiskError::io("read", &self.name, io::ErrorKind::UnexpectedEof.into());
        buffer.copy_from_slice(bytes.ok_or_else(past_end)?);
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
        self.check_alignment(offset, bytes.len());
        self.disk.spend("write", &self.name)?;
        let (offset, growth_max) = (offset as usize, lock(&self.disk.0).room());
        let mut contents = lock(&self.contents);
        let end = offset + bytes.len();
        for block in contents.unreadable_among(offset, bytes.len()) {
            let block_end = ((block + 1) * BLOCK_BYTES).min(contents.visible.len());
            if offset > block * BLOCK_BYTES || end < block_end {
                return Err(self.medium_error("write"));
            }
            contents.unreadable.remove(&block);
        }
        let room = (contents.size().saturating_add(growth_max) as usize).saturating_sub(offset);
        if let fitting @ [_, ..] = &bytes[..room.min(bytes.len())] {
            splice(&mut contents.visible, offset, fitting);
            contents.unsynced_writes.push((offset, fitting.to_vec(), self.caching));
        }
        (room >= bytes.len()).then_some(()).ok_or_else(|| self.no_room())
    }

    fn truncate(&mut self, size: u64) -> Result<(), DiskError> {
        self.disk.spend("shrink", &self.name)?;
        let (contents, len) = (&mut *lock(&self.contents), size as usize);
        contents.allocated_bytes = contents.allocated_bytes.min(size);
        contents.visible.truncate(len);
        contents.synced.truncate(len);
        contents.unreadable.retain(|block| block * BLOCK_BYTES < len);
        contents.unsynced_writes.retain(|(offset, ..)| *offset < len);
        Ok(())
    }

    fn allocate(&mut self, size: u64) -> Result<(), DiskError> {
        self.disk.spend("allocate", &self.name)?;
        let room = lock(&self.disk.0).room();
        let mut contents = lock(&self.contents);
        if size.saturating_sub(contents.size()) > room {
            return Err(self.no_room());
        }
        contents.allocated_bytes = contents.allocated_bytes.max(size);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), DiskError> {
        self.disk.spend("sync", &self.name)?;
        let contents = &mut *lock(&self.contents);
        for (offset, bytes, _) in contents.unsynced_writes.drain(..) {
            splice(&mut contents.synced, offset, &bytes);
        }
        Ok(())
    }

    fn map(&mut self) -> Result<Box<dyn Mapping>, DiskError> {
        Ok(Box::new(lock(&self.contents).visible.clone()))
    }
}

impl Mapping for Vec<u8> {
    fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]> {
        self.get(offset as usize..)?.get(..len)
    }
}
