//! A backup on disk.
//!
//! ```text
//! format stamp (16) | header | chunk of a copy of a store... | length 0 | BLAKE3 of all before it
//! ```
//!
//! The header, encoded with postcard, and each chunk are behind their length as four bytes, least
//! significant first. What `etcdctl snapshot save` writes goes on with zeros to a multiple of 512
//! bytes, and a SHA-256.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use hedgerow_disk::{DiskError, Format};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::cluster::files::Draft;

const FORMAT: Format = Format { magic: *b"HEDGEBAK", version: 1 };
const CHUNK_BYTES_MAX: u32 = 16 << 20;

/// What a backup says before its chunks.
#[derive(Clone, Copy, Serialize, Deserialize)]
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

/// An earlier backup at its path stays until this one is whole.
pub(super) struct Writer<'a> {
    draft: Draft,
    path: &'a Path,
    framer: Framer,
}

impl<'a> Writer<'a> {
    pub(super) fn create(path: &'a Path) -> Result<Self, Error> {
        let mut start = Vec::new();
        let is_other = path.symlink_metadata().is_ok_and(|it| !it.is_file());
        if !is_other && path.exists() {
            let file = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
            file.map_err(Error::file("read", path))?;
        }
        if is_other || !FORMAT.magic.starts_with(&start) {
            return Err(Error::settings(format!("{} exists, and is no backup", path.display())));
        }
        Ok(Self { draft: Draft::new(path)?, path, framer: Framer::default() })
    }

    /// Adds the header, or a chunk.
    pub(super) fn add(&mut self, part: &[u8]) -> Result<(), Error> {
        self.draft.file.write_all(&self.framer.frame(part)).map_err(Error::file("write", self.path))
    }

    pub(super) fn finish(mut self) -> Result<(), Error> {
        self.add(&[])?;
        Ok(self.draft.publish()?)
    }
}

/// Reads a backup's chunks, and checks them.
pub(super) struct Reader<'a> {
    file: BufReader<File>,
    path: &'a Path,
    hasher: blake3::Hasher,
    pub(super) size: u64,
}

impl<'a> Reader<'a> {
    /// The header can be trusted only once the last chunk has been read.
    pub(super) fn open(path: &'a Path) -> Result<(Self, BackupHeader), Error> {
        let file = File::open(path).map_err(Error::file("read", path))?;
        let size = file.metadata().map_err(Error::file("read", path))?.len();
        let mut reader =
            Self { file: BufReader::new(file), path, hasher: blake3::Hasher::new(), size };
        match FORMAT.check(&reader.read(Format::BYTES)?, &path.display().to_string()) {
            Err(DiskError::Damaged { .. }) => return Err(reader.refuse("it does not start as one")),
            checked => checked.map_err(Error::from_fault)?,
        }
        let header = reader.next()?.and_then(|header| postcard::from_bytes(&header).ok());
        let header = header.ok_or_else(|| reader.refuse("it was altered"))?;
        Ok((reader, header))
    }

    fn refuse(&self, why: &str) -> Error {
        Error::data(format!("{} is no sound backup: {why}", self.path.display()))
    }

    fn read(&mut self, length: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; length];
        self.file.read_exact(&mut bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.refuse("it was cut short"),
            _ => Error::file("read", self.path)(cause),
        })?;
        self.hasher.update(&bytes);
        Ok(bytes)
    }

    pub(super) fn position(&self) -> u64 {
        self.hasher.count()
    }

    /// The next chunk, or `None` once the checksum has been found right.
    pub(super) fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        match u32::from_le_bytes(self.read(4)?.try_into().expect("four bytes were read")) {
            0 => {
                let expected = self.hasher.finalize();
                let is_whole = self.read(blake3::OUT_LEN)? == expected.as_bytes()
                    && [self.position(), self.position().next_multiple_of(512) + 32]
                        .contains(&self.size);
                is_whole.then_some(None).ok_or_else(|| self.refuse("it fails its checksum"))
            }
            length @ 1..=CHUNK_BYTES_MAX => self.read(length as usize).map(Some),
            _ => Err(self.refuse("it was altered")),
        }
    }
}
