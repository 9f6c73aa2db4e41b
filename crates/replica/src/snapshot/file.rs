//! A snapshot on disk. The bytes mean the same on every member, and are sent as they are.
//!
//! ```text
//! format stamp (16) | manifest length u32 | manifest | the machine's bytes | checksum u32
//! ```

use std::io::{self, BufReader, Read};

use hedgerow_consensus::{Cut, Position};
use hedgerow_disk::{Caching, Checksum, Directory, DiskError, File, Format};
use serde::{Deserialize, Serialize};

use crate::wire::encode_into;
use crate::{LogTime, StateMachine};

const FORMAT: Format = Format { magic: *b"HEDGESNP", version: 1 };
const SUFFIX: &str = ".snapshot";
const DRAFT_NAME: &str = "snapshot.tmp";
const CHECKSUM_BYTES: u64 = 4;
const BUFFER_BYTES: usize = 256 << 10;

/// A snapshot is synced in steps of this size, so that the log's syncs never queue behind it all.
const SYNC_STEP_BYTES: u64 = 4 << 20;

/// Names one member's snapshot, and orders them by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SnapshotId {
    pub(crate) position: Position,
    /// The frame of this member's log from which recovery goes on.
    pub(crate) replay_from: u64,
}

impl SnapshotId {
    pub(crate) fn name(self) -> String {
        format!("{:016}-{:016}{SUFFIX}", self.position, self.replay_from)
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        let (position, replay_from) = name.strip_suffix(SUFFIX)?.split_once('-')?;
        Some(Self { position: position.parse().ok()?, replay_from: replay_from.parse().ok()? })
    }
}

/// The replicated state that is not the machine's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) position: Position,
    pub(crate) applied: Cut,
    pub(crate) log_time: LogTime,
    /// The latest note of any decision.
    pub(crate) note: Vec<u8>,
}

/// Writes a snapshot, gives it its name once it is durable, and returns its size.
pub(crate) fn save(
    directory: &dyn Directory,
    id: SnapshotId,
    manifest: &Manifest,
    mut body: impl Read,
) -> Result<u64, DiskError> {
    let mut encoded = Vec::new();
    encode_into(&mut encoded, manifest);
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    buffer.extend(FORMAT.stamp());
    buffer.extend((encoded.len() as u32).to_le_bytes());
    buffer.extend(encoded);

    let mut file = directory.create(DRAFT_NAME, Caching::Cached)?;
    let (mut checksum, mut size) = (Checksum::default(), 0);
    while !buffer.is_empty() {
        checksum.update(&buffer);
        append(&mut *file, size, &buffer)?;
        size += buffer.len() as u64;
        buffer.clear();
        (&mut body).take(BUFFER_BYTES as u64).read_to_end(&mut buffer).map_err(|cause| {
            DiskError::io("read the state machine into", directory.path(DRAFT_NAME), cause)
        })?;
    }
    file.write_at(size, &checksum.value().to_le_bytes())?;
    publish(directory, DRAFT_NAME, &mut *file, id)?;
    Ok(size + CHECKSUM_BYTES)
}

pub(crate) fn append(file: &mut dyn File, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
    file.write_at(offset, bytes)?;
    let crosses_step = (offset + bytes.len() as u64) / SYNC_STEP_BYTES > offset / SYNC_STEP_BYTES;
    if crosses_step { file.sync() } else { Ok(()) }
}

pub(crate) fn publish(
    directory: &dyn Directory,
    draft: &str,
    file: &mut dyn File,
    id: SnapshotId,
) -> Result<(), DiskError> {
    file.sync()?;
    directory.rename(draft, &id.name())?;
    directory.sync()
}

/// A snapshot file that has passed its checksum.
pub(crate) struct Verified {
    pub(crate) manifest: Manifest,
    pub(crate) size: u64,
    path: String,
    body: BufReader<Span>,
}

impl Verified {
    /// Reads the whole file once, so that no machine ever sees a damaged byte.
    pub(crate) fn open(
        directory: &dyn Directory,
        name: &str,
        position: Position,
    ) -> Result<Self, DiskError> {
        let path = directory.path(name);
        let mut file = directory.open(name, Caching::Cached)?;
        let size = file.size()?;
        if size < Format::BYTES as u64 + 4 + CHECKSUM_BYTES {
            return Err(DiskError::damaged(path, "the file was cut short"));
        }
        let end = size - CHECKSUM_BYTES;
        let mut buffer = vec![0; BUFFER_BYTES.min(end as usize)];
        file.read_at(0, &mut buffer[..Format::BYTES])?;
        FORMAT.check(&buffer, &path)?;

        let (mut checksum, mut expected) = (Checksum::default(), [0; CHECKSUM_BYTES as usize]);
        for offset in (0..end).step_by(BUFFER_BYTES) {
            let chunk = &mut buffer[..BUFFER_BYTES.min((end - offset) as usize)];
            file.read_at(offset, chunk)?;
            checksum.update(chunk);
        }
        file.read_at(end, &mut expected)?;
        if checksum.value().to_le_bytes() != expected {
            return Err(DiskError::damaged(path, "it fails its checksum"));
        }

        let span = Span { file, offset: Format::BYTES as u64, end };
        let mut body = BufReader::with_capacity(buffer.len(), span);
        match read_manifest(&mut body) {
            Ok(manifest) if manifest.position == position => {
                Ok(Self { manifest, size, path, body })
            }
            Ok(_) => Err(DiskError::damaged(path, "it holds another position than its name says")),
            Err(cause) => Err(DiskError::io("read", path, cause)),
        }
    }

    pub(crate) fn restore(
        mut self,
        machine: &mut impl StateMachine,
    ) -> Result<Manifest, DiskError> {
        match machine.restore(&mut self.body) {
            Ok(()) => Ok(self.manifest),
            Err(cause) => Err(DiskError::io("restore the state machine from", self.path, cause)),
        }
    }
}

fn read_manifest(reader: &mut impl Read) -> io::Result<Manifest> {
    let (mut length, mut encoded) = ([0; 4], Vec::new());
    reader.read_exact(&mut length)?;
    reader.take(u32::from_le_bytes(length).into()).read_to_end(&mut encoded)?;
    postcard::from_bytes(&encoded).map_err(io::Error::other)
}

/// Reads part of a file.
struct Span {
    file: Box<dyn File>,
    offset: u64,
    end: u64,
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.end - self.offset).min(buffer.len() as u64) as usize;
        self.file.read_at(self.offset, &mut buffer[..count]).map_err(io::Error::other)?;
        self.offset += count as u64;
        Ok(count)
    }
}
