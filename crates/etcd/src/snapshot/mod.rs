//! etcd's own file, which a snapshot ends with a SHA-256 and a data directory has as `member/snap/db`.
//!
//! | Bucket | Holds |
//! |---|---|
//! | `key` | Each change, under its revision, `_`, its number within that, and `t` if it is a deletion |
//! | `lease` | Each lease, under its id |
//! | `auth`, `authUsers`, `authRoles` | Whether authentication is on, and each user and role under its name |
//! | `meta` | How far the log has been applied, and how far the history has been compacted |

mod bolt;
mod log;
mod reading;

use std::io::{self, Write};

use prost::Message;
use sha2::{Digest, Sha256};

pub use self::bolt::is_file;
pub use self::log::count_later_writes;
pub use self::reading::{SnapshotFile, has_hash};
use crate::Revision;
use crate::proto::{Accounts, KeyValue, StoredLease};

const AUTH_ENABLED: &[u8] = b"authEnabled";
const APPLIED_INDEX: &[u8] = b"consistent_index";
const COMPACTED: [&[u8]; 2] = [b"finishedCompactRev", b"scheduledCompactRev"];

/// Why a file cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("at byte {offset}, {cause}")]
pub struct FileError {
    /// Where the trouble is.
    pub offset: u64,
    /// What it is.
    pub cause: String,
}

impl FileError {
    fn at(offset: u64, cause: impl std::fmt::Display) -> Self {
        Self { offset, cause: cause.to_string() }
    }

    fn damaged(offset: u64) -> Self {
        Self::at(offset, "it is damaged")
    }
}

/// Hands each of some things to its argument. It must do the same every time.
type Each<'a, T> = &'a dyn Fn(&mut dyn FnMut(T) -> io::Result<()>) -> io::Result<()>;

/// What a snapshot is written from.
pub(crate) struct Contents<'a> {
    pub(crate) revision: Revision,
    /// In the order of their revisions.
    pub(crate) each_key: Each<'a, KeyValue>,
    /// In the order of their ids, as unsigned numbers.
    pub(crate) each_lease: Each<'a, StoredLease>,
    pub(crate) accounts: &'a Accounts,
    pub(crate) auth_revision: u64,
}

fn change_key(revision: Revision, number: u64) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &number.to_be_bytes()].concat()
}

/// Passes bytes on, and keeps their hash.
struct Hashing<'a> {
    output: &'a mut dyn Write,
    hasher: Sha256,
}

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes).inspect(|&count| self.hasher.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

pub(crate) fn write(contents: &Contents<'_>, output: &mut dyn Write) -> io::Result<()> {
    let meta = write_buckets(contents, bolt::Writer::begin(&mut io::sink(), None)?)?;
    let mut hashing = Hashing { output, hasher: Sha256::new() };
    write_buckets(contents, bolt::Writer::begin(&mut hashing, Some(meta))?)?;
    hashing.output.write_all(&hashing.hasher.finalize())
}

/// It names no version of storage, so that etcd 3.4 and every later one takes it.
fn write_buckets(contents: &Contents<'_>, mut writer: bolt::Writer<'_>) -> io::Result<bolt::Meta> {
    let Accounts { enabled, users, roles } = contents.accounts;
    writer.bucket("alarm", |_| Ok(()))?;
    writer.bucket("auth", |put| {
        put(AUTH_ENABLED, vec![(*enabled).into()])?;
        put(b"authRevision", contents.auth_revision.max(1).to_be_bytes().into())
    })?;
    writer.bucket("authRoles", |put| {
        roles.iter().try_for_each(|it| put(it.name.as_bytes(), it.encode_to_vec()))
    })?;
    writer.bucket("authUsers", |put| {
        users.iter().try_for_each(|it| put(it.name.as_bytes(), it.encode_to_vec()))
    })?;
    writer.bucket("cluster", |_| Ok(()))?;
    writer.bucket("key", |put| {
        let (mut revision, mut number) = (0, 0);
        (contents.each_key)(&mut |kv| {
            number = if std::mem::replace(&mut revision, kv.mod_revision) == revision {
                number + 1
            } else {
                0
            };
            put(&change_key(revision, number), kv.encode_to_vec())
        })
    })?;
    writer.bucket("lease", |put| {
        (contents.each_lease)(&mut |it| put(&it.id.to_be_bytes(), it.encode_to_vec()))
    })?;
    writer.bucket("members", |_| Ok(()))?;
    writer.bucket("members_removed", |_| Ok(()))?;
    // etcd goes on from the revision of its last compaction, if no key has a later one.
    writer.bucket("meta", |put| {
        COMPACTED.iter().try_for_each(|name| put(name, change_key(contents.revision, 0)))
    })?;
    writer.finish()
}
