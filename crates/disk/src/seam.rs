use crate::DiskError;

/// The unit of uncached I/O, and the most that a torn write can spoil beyond its own bytes.
pub const BLOCK_BYTES: usize = 4096;

/// Whether a file's I/O goes through the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// Any offset and length.
    Cached,
    /// Bypasses the cache where the file system allows it. Offsets and lengths must be multiples
    /// of [`BLOCK_BYTES`].
    Direct,
}

/// The size of the disk that holds a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    /// What it holds when it is full.
    pub total_bytes: u64,
    /// What this process could still write.
    pub available_bytes: u64,
}

/// A flat directory. Changes to its names are durable only after [`Directory::sync`].
pub trait Directory: Send + Sync {
    /// The names of all files, sorted.
    fn list(&self) -> Result<Vec<String>, DiskError>;
    /// Creates an empty file, in place of any other of that name.
    fn create(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError>;
    /// Opens an existing file to read and write.
    fn open(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError>;
    /// Renames atomically, in place of any file called `to`.
    fn rename(&self, from: &str, to: &str) -> Result<(), DiskError>;
    /// Removes a file.
    fn remove(&self, name: &str) -> Result<(), DiskError>;
    /// Makes every earlier creation, rename and removal durable.
    fn sync(&self) -> Result<(), DiskError>;
    /// How error messages refer to `name`.
    fn path(&self, name: &str) -> String;
    /// `None` if the file system does not tell.
    fn space(&self) -> Option<DiskSpace>;
}

/// An open file. Writes are durable only after [`File::sync`].
pub trait File: Send {
    /// The length in bytes.
    fn size(&self) -> Result<u64, DiskError>;
    /// Fills `buffer` from `offset`.
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError>;
    /// Writes all of `bytes` at `offset`, growing the file if need be.
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError>;
    /// Cuts the file down to `size`. The caller must not read beyond that through an earlier view.
    fn truncate(&mut self, size: u64) -> Result<(), DiskError>;
    /// Grows the file to `size`, and takes the disk space for it without writing.
    fn allocate(&mut self, size: u64) -> Result<(), DiskError>;
    /// Makes every earlier write durable. After a failure the file must not be written again:
    /// the kernel may have dropped the dirty pages, and a retry would succeed falsely.
    fn sync(&mut self) -> Result<(), DiskError>;
    /// A view of the file as it is now. The caller must not change any bytes that it goes on to
    /// read through the view.
    fn map(&mut self) -> Result<Box<dyn Mapping>, DiskError>;
}

/// A file's bytes, readable in place from any thread.
pub trait Mapping: Send + Sync {
    /// `None` if they reach beyond the file's length at the time of mapping.
    fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]>;
}

/// A running CRC-32C.
pub struct Checksum(crc_fast::Digest);

impl Checksum {
    /// The checksum of `bytes` alone.
    pub fn of(bytes: &[u8]) -> u32 {
        crc_fast::crc32_iscsi(bytes)
    }

    /// Adds `bytes`.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The checksum of all that was added.
    pub fn value(&self) -> u32 {
        self.0.finalize() as u32
    }
}

impl Default for Checksum {
    fn default() -> Self {
        Self(crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi))
    }
}

/// The first bytes of every file: a magic string, a version and their own checksum, which tells
/// a newer format from a flipped bit.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Names the kind of file.
    pub magic: [u8; 8],
    /// Rises with each change of layout.
    pub version: u32,
}

impl Format {
    /// The length of [`Format::stamp`].
    pub const BYTES: usize = 16;

    /// The bytes that open a file of this format.
    pub fn stamp(self) -> [u8; Self::BYTES] {
        let mut stamp = [0; Self::BYTES];
        stamp[..8].copy_from_slice(&self.magic);
        stamp[8..12].copy_from_slice(&self.version.to_le_bytes());
        let checksum = Checksum::of(&stamp[..12]);
        stamp[12..].copy_from_slice(&checksum.to_le_bytes());
        stamp
    }

    /// Checks that `bytes`, the start of the file at `path`, are of this format.
    pub fn check(self, bytes: &[u8], path: &str) -> Result<(), DiskError> {
        let found = bytes.get(8..12).map_or(0, |v| u32::from_le_bytes([v[0], v[1], v[2], v[3]]));
        if !bytes.starts_with(&Self { version: found, ..self }.stamp()) {
            return Err(DiskError::damaged(path, "its format stamp is wrong"));
        }
        if found != self.version {
            let (path, supported) = (path.to_owned(), self.version);
            return Err(DiskError::UnknownVersion { path, found, supported });
        }
        Ok(())
    }
}
