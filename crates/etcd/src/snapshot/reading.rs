//! Reading the latest keys, the leases and the users from etcd's file.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Bound;

use bytes::Bytes;
use prost::Message;
use sha2::{Digest, Sha256};

use super::bolt::{self, Pair};
use super::{APPLIED_INDEX, AUTH_ENABLED, COMPACTED, FileError};
use crate::Revision;
use crate::proto::{Accounts, KeyValue, StoredLease};

const HASH_BYTES: u64 = 32;
const SECTOR_BYTES: u64 = 512;
const HASHED_BYTES_PER_READ: u64 = 1 << 20;

/// The last release of etcd whose storage is known.
const STORAGE_VERSION_MAX: [u64; 2] = [3, 7];

/// Where a key's latest version is in the file.
struct Place {
    offset: u64,
    length: usize,
}

/// A file that has been checked. It has the names of the keys in memory, as etcd had, and none of their values.
pub struct SnapshotFile<R> {
    reader: bolt::Reader<R>,
    places: BTreeMap<Vec<u8>, Place>,
    /// The latest.
    pub revision: Revision,
    /// The last entry of etcd's log that it covers.
    pub applied_index: u64,
    /// Its leases, in the order of their ids.
    pub leases: Vec<StoredLease>,
    /// Its users and roles.
    pub accounts: Accounts,
}

fn decode<T: Message + Default>(pair: Pair<'_>) -> Result<T, FileError> {
    T::decode(pair.value).map_err(|_| FileError::damaged(pair.offset))
}

fn leading_number(bytes: &[u8], offset: u64) -> Result<i64, FileError> {
    bytes.first_chunk().map(|&it| i64::from_be_bytes(it)).ok_or(FileError::damaged(offset))
}

fn check_hash(input: &mut (impl Read + Seek), end: u64) -> Result<(), FileError> {
    let mut hasher = Sha256::new();
    for offset in (0..end).step_by(HASHED_BYTES_PER_READ as usize) {
        hasher.update(bolt::read_at(
            input,
            offset,
            (end - offset).min(HASHED_BYTES_PER_READ) as usize,
        )?);
    }
    let is_right = hasher.finalize()[..] == bolt::read_at(input, end, HASH_BYTES as usize)?;
    is_right
        .then_some(())
        .ok_or_else(|| FileError::at(end, "its hash shows that something before is damaged"))
}

/// Whether a file of that `size` is a snapshot, and not the file of a data directory.
pub fn has_hash(size: u64) -> bool {
    size % SECTOR_BYTES == HASH_BYTES
}

impl<R: Read + Seek> SnapshotFile<R> {
    /// Reads all of it once.
    pub fn open(mut input: R) -> Result<Self, FileError> {
        let size = input.seek(SeekFrom::End(0)).map_err(|cause| FileError::at(0, cause))?;
        if has_hash(size) {
            check_hash(&mut input, size - HASH_BYTES)?;
        } else if !size.is_multiple_of(SECTOR_BYTES) {
            return Err(FileError::at(size, "it is cut short"));
        }
        let mut file = Self {
            reader: bolt::Reader::open(input, size)?,
            places: BTreeMap::new(),
            revision: 1,
            applied_index: 0,
            leases: Vec::new(),
            accounts: Accounts::default(),
        };
        file.read_meta()?;
        file.read_keys()?;
        file.read_leases_and_accounts().map(|()| file)
    }

    fn read_meta(&mut self) -> Result<(), FileError> {
        self.reader.bucket("meta", &mut |Pair { key, value, offset }| {
            match key {
                APPLIED_INDEX => self.applied_index = leading_number(value, offset)? as u64,
                _ if COMPACTED.contains(&key) => self.revision = self.revision.max(leading_number(value, offset)?),
                b"storageVersion" => {
                    let version = String::from_utf8_lossy(value);
                    if version.split('.').take(2).map_while(|it| it.parse::<u64>().ok()).gt(STORAGE_VERSION_MAX) {
                        let [major, minor] = STORAGE_VERSION_MAX;
                        let why = format!("it is of etcd {version:?}, and Hedgerow reads those up to {major}.{minor}");
                        return Err(FileError::at(offset, why));
                    }
                }
                _ => {}
            }
            Ok(())
        })
    }

    fn read_keys(&mut self) -> Result<(), FileError> {
        let mut previous = Vec::new();
        self.reader.bucket("key", &mut |pair| {
            let (kv, revision) =
                (decode::<KeyValue>(pair)?, leading_number(pair.key, pair.offset)?);
            // The number of a change within its revision can end with the same byte.
            let is_deletion = pair.key.get(super::change_key(0, 0).len()..) == Some(b"t");
            if pair.key <= &previous[..]
                || !(is_deletion || (kv.mod_revision == revision && kv.version > 0))
            {
                return Err(FileError::damaged(pair.offset));
            }
            pair.key.clone_into(&mut previous);
            self.revision = self.revision.max(revision);
            match is_deletion {
                true => self.places.remove(&kv.key[..]),
                false => self.places.insert(
                    kv.key.to_vec(),
                    Place { offset: pair.offset, length: pair.value.len() },
                ),
            };
            Ok(())
        })
    }

    fn read_leases_and_accounts(&mut self) -> Result<(), FileError> {
        let Accounts { enabled, users, roles } = &mut self.accounts;
        self.reader
            .bucket("lease", &mut |pair| decode(pair).map(|lease| self.leases.push(lease)))?;
        self.leases.sort_by_key(|lease| lease.id);
        self.reader.bucket("authUsers", &mut |pair| decode(pair).map(|user| users.push(user)))?;
        self.reader.bucket("authRoles", &mut |pair| decode(pair).map(|role| roles.push(role)))?;
        let mut note_switch = |pair: Pair<'_>| {
            *enabled |= pair.key == AUTH_ENABLED && pair.value == [1];
            Ok(())
        };
        self.reader.bucket("auth", &mut note_switch)
    }

    /// How many keys it has.
    pub fn keys(&self) -> usize {
        self.places.len()
    }

    /// The keys from `first` on, in order, until they have `bytes` or have ended.
    pub fn read_from(&mut self, first: &[u8], bytes: usize) -> Result<Vec<KeyValue>, FileError> {
        let (mut kvs, mut taken) = (Vec::new(), 0);
        for (_, &Place { offset, length }) in
            self.places.range::<[u8], _>((Bound::Included(first), Bound::Unbounded))
        {
            let encoded = Bytes::from(self.reader.read(offset, length)?);
            let kv = KeyValue::decode(encoded).map_err(|_| FileError::damaged(offset))?;
            // etcd keeps a key for good whose lease it does not have.
            let has_lease = self.leases.binary_search_by_key(&kv.lease, |it| it.id).is_ok();
            kvs.push(KeyValue { lease: if has_lease { kv.lease } else { 0 }, ..kv });
            taken += length;
            if taken >= bytes {
                break;
            }
        }
        Ok(kvs)
    }
}
