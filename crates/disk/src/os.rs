//! The seam over the operating system's files.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::mapping::MappedFile;
use crate::read_faults::count_read_fault;
use crate::{BLOCK_BYTES, Caching, Directory, DiskError, DiskSpace, File, Mapping};

/// Direct I/O moves through an aligned buffer of at most this size.
const STAGING_BYTES_MAX: usize = 1 << 20;

/// A real directory, locked against other processes for as long as this value lives.
#[derive(Debug)]
pub struct OsDirectory {
    root: PathBuf,
    handle: fs::File,
    survives_read_faults: bool,
}

impl OsDirectory {
    /// Opens and locks `root`, which is created if it is missing. Its parent must exist.
    pub fn lock(root: &Path) -> Result<Self, DiskError> {
        let path = || root.display().to_string();
        match fs::DirBuilder::new().mode(0o700).create(root) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                return Err(DiskError::io("create", path(), cause));
            }
            _ => {}
        }
        let handle = fs::File::open(root).map_err(|cause| DiskError::io("open", path(), cause))?;
        handle.try_lock().map_err(|refusal| match refusal {
            TryLockError::WouldBlock => DiskError::Locked { path: path() },
            TryLockError::Error(cause) => DiskError::io("lock", path(), cause),
        })?;
        // The directory's own name must be as durable as what goes into it.
        fs::File::open(root.join(".."))
            .and_then(|parent| parent.sync_all())
            .map_err(|cause| DiskError::io("sync the parent of", path(), cause))?;
        Ok(Self { root: root.to_owned(), handle, survives_read_faults: false })
    }

    /// Makes a mapped page that cannot be read show zeros, where it would raise SIGBUS. That can happen to bytes
    /// that have passed their checksum, so whoever reads them must watch [`read_faults`](crate::read_faults()).
    pub fn surviving_read_faults(mut self) -> Self {
        self.survives_read_faults = true;
        self
    }

    fn open_with(
        &self,
        name: &str,
        caching: Caching,
        options: &mut OpenOptions,
    ) -> Result<Box<dyn File>, DiskError> {
        let path = self.path(name);
        match options.read(true).write(true).mode(0o600).open(self.root.join(name)) {
            Ok(file) => {
                let direct = caching == Caching::Direct && bypass_cache(&file);
                Ok(Box::new(OsFile {
                    file,
                    path,
                    staging: direct.then(Vec::new),
                    mapped: None,
                    survives_read_faults: self.survives_read_faults,
                }))
            }
            Err(cause) => Err(DiskError::io("open", path, cause)),
        }
    }
}

/// Returns whether the file system agreed.
#[cfg(target_os = "linux")]
fn bypass_cache(file: &fs::File) -> bool {
    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn bypass_cache(_: &fs::File) -> bool {
    false
}

impl Drop for OsDirectory {
    /// Closing is not enough, since a child process that is being spawned has a copy of the descriptor.
    fn drop(&mut self) {
        _ = self.handle.unlock();
    }
}

impl Directory for OsDirectory {
    fn list(&self) -> Result<Vec<String>, DiskError> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let mut names: Vec<String> = fs::read_dir(&self.root)
            .and_then(|entries| entries.map(|entry| entry.map(name)).collect())
            .map_err(|cause| DiskError::io("list", self.path(""), cause))?;
        names.sort();
        Ok(names)
    }

    fn create(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        self.open_with(name, caching, OpenOptions::new().create(true).truncate(true))
    }

    fn open(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        self.open_with(name, caching, &mut OpenOptions::new())
    }

    fn rename(&self, from: &str, to: &str) -> Result<(), DiskError> {
        fs::rename(self.root.join(from), self.root.join(to))
            .map_err(|cause| DiskError::io("rename", self.path(from), cause))
    }

    fn remove(&self, name: &str) -> Result<(), DiskError> {
        fs::remove_file(self.root.join(name))
            .map_err(|cause| DiskError::io("remove", self.path(name), cause))
    }

    fn sync(&self) -> Result<(), DiskError> {
        self.handle.sync_all().map_err(|cause| DiskError::io("sync", self.path(""), cause))
    }

    fn path(&self, name: &str) -> String {
        self.root.join(name).display().to_string()
    }

    fn space(&self) -> Option<DiskSpace> {
        let counts = rustix::fs::fstatvfs(&self.handle).ok().filter(|it| it.f_blocks > 0)?;
        // The blocks that are kept for root are free, and yet of no use.
        let usable_blocks = counts.f_blocks.saturating_sub(counts.f_bfree) + counts.f_bavail;
        Some(DiskSpace {
            total_bytes: usable_blocks.saturating_mul(counts.f_frsize),
            available_bytes: counts.f_bavail.saturating_mul(counts.f_frsize),
        })
    }
}

/// An open file of the operating system.
struct OsFile {
    file: fs::File,
    path: String,
    /// Present when the cache is bypassed, since the kernel then needs aligned memory.
    staging: Option<Vec<u8>>,
    mapped: Option<MappedFile>,
    survives_read_faults: bool,
}

fn aligned(staging: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if staging.len() < len + BLOCK_BYTES {
        staging.resize(len + BLOCK_BYTES, 0);
    }
    let start = staging.as_ptr().align_offset(BLOCK_BYTES);
    &mut staging[start..start + len]
}

impl OsFile {
    /// A file system may agree to bypass the cache, and then refuse blocks that are smaller than its
    /// device's sectors. It has done nothing then, so the transfer is made again through the cache.
    fn transfer(&mut self, mut attempt: impl FnMut(&mut Self) -> io::Result<()>) -> io::Result<()> {
        match attempt(self) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && self.staging.is_some() => {
                rustix::fs::fcntl_setfl(&self.file, rustix::fs::OFlags::empty())?;
                self.staging = None;
                attempt(self)
            }
            outcome => outcome,
        }
    }

    fn read(&mut self, mut offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let Some(staging) = &mut self.staging else {
            return self.file.read_exact_at(buffer, offset);
        };
        buffer.chunks_mut(STAGING_BYTES_MAX).try_for_each(|chunk| {
            let staged = aligned(staging, chunk.len());
            self.file.read_exact_at(staged, offset)?;
            chunk.copy_from_slice(staged);
            offset += chunk.len() as u64;
            Ok(())
        })
    }

    fn write(&mut self, mut offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Some(staging) = &mut self.staging else { return self.file.write_all_at(bytes, offset) };
        bytes.chunks(STAGING_BYTES_MAX).try_for_each(|chunk| {
            let staged = aligned(staging, chunk.len());
            staged.copy_from_slice(chunk);
            self.file.write_all_at(staged, offset)?;
            offset += chunk.len() as u64;
            Ok(())
        })
    }
}

impl File for OsFile {
    fn size(&self) -> Result<u64, DiskError> {
        let metadata = self.file.metadata();
        Ok(metadata.map_err(|cause| DiskError::io("measure", &self.path, cause))?.len())
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        let read = self.transfer(|file| file.read(offset, buffer));
        if read.is_err() && self.mapped.is_some() {
            // Its owner may now overwrite the page with zeros, under whoever reads the map.
            count_read_fault();
        }
        read.map_err(|cause| DiskError::io("read", &self.path, cause))
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
        let written = self.transfer(|file| file.write(offset, bytes));
        written.map_err(|cause| DiskError::io("write", &self.path, cause))
    }

    fn truncate(&mut self, size: u64) -> Result<(), DiskError> {
        self.file.set_len(size).map_err(|cause| DiskError::io("shrink", &self.path, cause))
    }

    fn allocate(&mut self, size: u64) -> Result<(), DiskError> {
        rustix::fs::fallocate(&self.file, rustix::fs::FallocateFlags::empty(), 0, size)
            .map_err(|cause| DiskError::io("allocate", &self.path, cause.into()))
    }

    fn sync(&mut self) -> Result<(), DiskError> {
        self.file.sync_data().map_err(|cause| DiskError::io("sync", &self.path, cause))
    }

    fn map(&mut self) -> Result<Box<dyn Mapping>, DiskError> {
        let mapped = MappedFile::new(&self.file, self.mapped.as_ref(), self.survives_read_faults);
        let mapped = mapped.map_err(|cause| DiskError::io("map", &self.path, cause))?;
        Ok(Box::new(self.mapped.insert(mapped).clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_free_once_it_is_dropped_although_its_descriptor_has_been_copied() {
        let scratch = tempfile::tempdir().unwrap();
        let directory = OsDirectory::lock(scratch.path()).unwrap();
        let _copy = directory.handle.try_clone().unwrap();
        assert!(OsDirectory::lock(scratch.path()).is_err());
        drop(directory);
        OsDirectory::lock(scratch.path()).unwrap();
    }

    /// The kernel treats a page beyond the file's end as it does one that the medium cannot deliver.
    #[test]
    fn a_mapped_page_that_cannot_be_read_shows_zeros_and_is_counted_until_it_is_written_again() {
        let scratch = tempfile::tempdir().unwrap();
        let directory = OsDirectory::lock(scratch.path()).unwrap().surviving_read_faults();
        let mut file = directory.create("file", Caching::Cached).unwrap();
        file.write_at(0, &vec![7; 1 << 20]).unwrap();
        let (mapping, faults) = (file.map().unwrap(), crate::read_faults());
        file.truncate(1 << 16).unwrap();
        assert_eq!(mapping.bytes(1 << 19, 2), Some(&[0, 0][..]));
        assert_eq!(mapping.bytes(0, 2), Some(&[7, 7][..]));
        assert_eq!(crate::read_faults(), faults + 1);

        file.write_at(1 << 19, &[8, 8]).unwrap();
        assert_eq!(file.map().unwrap().bytes(1 << 19, 2), Some(&[8, 8][..]));
    }

    /// To any device these are what the log's blocks are to one with sectors of 16 KiB.
    #[test]
    fn transfers_that_are_too_small_to_bypass_the_cache_go_through_it() {
        let scratch = tempfile::tempdir().unwrap();
        let directory = OsDirectory::lock(scratch.path()).unwrap();
        directory.create("file", Caching::Direct).unwrap().write_at(3, b"small").unwrap();
        let mut read = [0; 4];
        directory.open("file", Caching::Direct).unwrap().read_at(4, &mut read).unwrap();
        assert_eq!(&read, b"mall");
    }
}
