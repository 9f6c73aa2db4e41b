//! The seam over a model disk that does the worst that the crate's assumptions allow.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use rand::{Rng, RngExt};

use crate::{BLOCK_BYTES, Caching, Directory, DiskError, File, Mapping};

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
}

fn splice(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    let end = offset + bytes.len();
    if file.len() < end {
        file.resize(end, 0);
    }
    file[offset..end].copy_from_slice(bytes);
}

impl Contents {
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
}

impl File for MemoryFile {
    fn size(&self) -> Result<u64, DiskError> {
        Ok(lock(&self.contents).visible.len() as u64)
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        self.check_alignment(offset, buffer.len());
        let contents = lock(&self.contents);
        let bytes = contents.visible.get(offset as usize..offset as usize + buffer.len());
        let past_end = || DiskError::io("read", &self.name, io::ErrorKind::UnexpectedEof.into());
        buffer.copy_from_slice(bytes.ok_or_else(past_end)?);
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
        self.check_alignment(offset, bytes.len());
        self.disk.spend("write", &self.name)?;
        let (offset, is_full) = (offset as usize, lock(&self.disk.0).is_full);
        let mut contents = lock(&self.contents);
        let room = if is_full { contents.visible.len().saturating_sub(offset) } else { usize::MAX };
        if let fitting @ [_, ..] = &bytes[..room.min(bytes.len())] {
            splice(&mut contents.visible, offset, fitting);
            contents.unsynced_writes.push((offset, fitting.to_vec(), self.caching));
        }
        let no_room = || DiskError::io("write", &self.name, io::ErrorKind::StorageFull.into());
        (room >= bytes.len()).then_some(()).ok_or_else(no_room)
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
