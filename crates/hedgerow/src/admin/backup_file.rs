//! A backup on disk.
//!
//! ```text
//! format stamp (16) | header | chunk of a copy of a store... | length 0 | BLAKE3 of all before it
//! ```
//!
//! The header, encoded with postcard, and each chunk are behind their length as four bytes, least
//! significant first. What `etcdctl snapshot save` wrote under version 1 goes on with zeros to a multiple of 512
//! bytes, and a SHA-256.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use hedgerow_disk::{DiskError, Format};
use serde::{Deserialize, Serialize};

use crate::cluster::files::Draft;
use crate::{Cause, Error};

const FORMAT: Format = Format { magic: *b"HEDGEBAK", version: 1 };
const CHUNK_BYTES_MAX: u32 = 16 << 20;

/// How a file starts that `age` has encrypted.
const ENCRYPTED_MAGIC: [u8; 8] = *b"age-encr";

/// etcd's clients pad a snapshot to a multiple of the first of these, and add a digest of the second's size.
const ETCD_PADDING_BYTES: u64 = 512;
const ETCD_DIGEST_BYTES: u64 = 32;

/// What a backup says before its chunks.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct BackupHeader {
    pub(super) hash_key: [u8; 16],
    pub(super) position: u64,
    /// Of the store that was copied, which is somewhat more than the copy.
    pub(super) bytes: u64,
}

/// Makes the bytes of a backup.
#[derive(Default)]
pub(super) struct Framer(blake3::Hasher);

impl Framer {
    /// For the header, each chunk, and an empty one that ends the backup.
    pub(super) fn frame(&mut self, part: &[u8]) -> Vec<u8> {
        let start = if self.0.count() == 0 { &FORMAT.stamp()[..] } else { &[] };
        let mut bytes = [start, &(part.len() as u32).to_le_bytes(), part].concat();
        self.0.update(&bytes);
        bytes.extend(part.is_empty().then(|| *self.0.finalize().as_bytes()).into_iter().flatten());
        bytes
    }
}

/// Takes the bytes of a backup. One that is dropped unfinished has been given no whole backup.
pub trait BackupWriter: Write + Send {
    /// All has been written.
    fn finish(self: Box<Self>) -> io::Result<()>;
}

/// A backup that is being written to a file. An earlier one at its path stays until this one is whole.
pub struct BackupFile(Draft);

impl BackupFile {
    /// Fails if something else than a backup is at `path`. An encrypted file counts as one.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let mut start = Vec::new();
        let is_other = path.symlink_metadata().is_ok_and(|it| !it.is_file());
        if !is_other && path.exists() {
            let file = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
            file.map_err(Error::file("read", path))?;
        }
        if is_other || !(FORMAT.magic.starts_with(&start) || start == ENCRYPTED_MAGIC) {
            return Err(Error::settings(format!("{} exists, and is no backup", path.display())));
        }
        Ok(Self(Draft::new(path)?))
    }
}

impl Write for BackupFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl BackupWriter for BackupFile {
    fn finish(self: Box<Self>) -> io::Result<()> {
        self.0.publish().map_err(io::Error::other)
    }
}

/// Reads a backup's chunks, and checks them.
pub(super) struct Reader<'a, R> {
    source: BufReader<R>,
    name: &'a str,
    hasher: blake3::Hasher,
    /// It can be trusted only once the last chunk has been read.
    pub(super) header: BackupHeader,
}

impl<'a, R: Read> Reader<'a, R> {
    pub(super) fn open(source: R, name: &'a str) -> Result<Self, Error> {
        let (source, header) = (BufReader::new(source), BackupHeader::default());
        let mut reader = Self { source, name, hasher: blake3::Hasher::new(), header };
        let stamp = reader.read(Format::BYTES)?;
        if stamp.starts_with(&ENCRYPTED_MAGIC) {
            return Err(Error::settings(format!(
                "{name} is encrypted; give its key with --identity"
            )));
        }
        match FORMAT.check(&stamp, name) {
            Err(DiskError::Damaged { .. }) => return Err(reader.refuse("it does not start as one")),
            checked => checked.map_err(Error::from_fault)?,
        }
        let header = reader.next(|_, _| ())?.and_then(|header| postcard::from_bytes(&header).ok());
        reader.header = header.ok_or_else(|| reader.refuse("it was altered"))?;
        Ok(reader)
    }

    fn refuse(&self, why: &str) -> Error {
        Error::data(format!("{} is no sound backup: {why}", self.name))
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.refuse("it was cut short"),
            // A source that decrypts says so.
            io::ErrorKind::InvalidData => self.refuse("it was altered or cut short"),
            _ => Error::Storage(Cause::within(&format!("cannot read {}", self.name), cause)),
        }
    }

    fn read(&mut self, length: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; length];
        self.source.read_exact(&mut bytes).map_err(|cause| self.unreadable(cause))?;
        self.hasher.update(&bytes);
        Ok(bytes)
    }

    pub(super) fn position(&self) -> u64 {
        self.hasher.count()
    }

    /// The next chunk, or `None` once the checksum has been found right.
    pub(super) fn next(
        &mut self,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Option<Vec<u8>>, Error> {
        progress(self.position(), self.position().max(self.header.bytes));
        match u32::from_le_bytes(self.read(4)?.try_into().expect("four bytes were read")) {
            0 => self.check_end().map(|()| None),
            length @ 1..=CHUNK_BYTES_MAX => self.read(length as usize).map(Some),
            _ => Err(self.refuse("it was altered")),
        }
    }

    fn check_end(&mut self) -> Result<(), Error> {
        let expected = self.hasher.finalize();
        let is_whole = self.read(blake3::OUT_LEN)? == expected.as_bytes();
        let from_etcd = self.position().next_multiple_of(ETCD_PADDING_BYTES) - self.position()
            + ETCD_DIGEST_BYTES;
        let rest = io::copy(&mut (&mut self.source).take(from_etcd + 1), &mut io::sink());
        let is_at_end = [0, from_etcd].contains(&rest.map_err(|cause| self.unreadable(cause))?);
        (is_whole && is_at_end).then_some(()).ok_or_else(|| self.refuse("it fails its checksum"))
    }
}
