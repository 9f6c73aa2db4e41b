//! The system's RocksDB, tuned for point lookups, with a block cache that holds all the data and
//! a log that is written but not synced.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

type Handle = *mut c_void;
type Failure = *mut *mut c_char;

const BLOCK_CACHE_MIB: u64 = 4096;

#[link(name = "rocksdb")]
unsafe extern "C" {
    fn rocksdb_options_create() -> Handle;
    fn rocksdb_options_set_create_if_missing(options: Handle, yes: u8);
    fn rocksdb_options_set_compression(options: Handle, kind: c_int);
    fn rocksdb_options_optimize_for_point_lookup(options: Handle, cache_mib: u64);
    fn rocksdb_readoptions_create() -> Handle;
    fn rocksdb_writeoptions_create() -> Handle;
    fn rocksdb_open(options: Handle, path: *const c_char, failure: Failure) -> Handle;
    fn rocksdb_close(database: Handle);
    fn rocksdb_put(
        database: Handle,
        options: Handle,
        key: *const u8,
        key_len: usize,
        value: *const u8,
        value_len: usize,
        failure: Failure,
    );
    fn rocksdb_get_pinned(
        database: Handle,
        options: Handle,
        key: *const u8,
        key_len: usize,
        failure: Failure,
    ) -> Handle;
    fn rocksdb_pinnableslice_value(slice: Handle, len: &mut usize) -> *const u8;
    fn rocksdb_pinnableslice_destroy(slice: Handle);
    fn rocksdb_compact_range(
        database: Handle,
        first: *const u8,
        first_len: usize,
        last: *const u8,
        last_len: usize,
    );
}

pub struct RocksDb {
    database: Handle,
    reading: Handle,
    writing: Handle,
}

// SAFETY: a database may be shared, and the options are only read.
unsafe impl Sync for RocksDb {}

fn checked<T>(call: impl FnOnce(Failure) -> T) -> T {
    let mut failure = null_mut();
    let result = call(&mut failure);
    // SAFETY: on failure RocksDB leaves a C string there.
    assert!(failure.is_null(), "{:?}", unsafe { CStr::from_ptr(failure) });
    result
}

impl crate::Subject for RocksDb {
    fn open(directory: &Path, memory_bytes: Option<usize>) -> Self {
        let path = CString::new(directory.as_os_str().as_bytes()).unwrap();
        let cache_mib = memory_bytes.map_or(BLOCK_CACHE_MIB, |all| (all as u64 / 8) >> 20);
        // SAFETY: the options are new, and never freed.
        unsafe {
            let options = rocksdb_options_create();
            rocksdb_options_set_create_if_missing(options, 1);
            rocksdb_options_set_compression(options, 0);
            rocksdb_options_optimize_for_point_lookup(options, cache_mib);
            let database = checked(|failure| rocksdb_open(options, path.as_ptr(), failure));
            Self {
                database,
                reading: rocksdb_readoptions_create(),
                writing: rocksdb_writeoptions_create(),
            }
        }
    }

    fn put(&self, key: &[u8], value: &[u8]) {
        let Self { database, writing, .. } = *self;
        // SAFETY: the database is open, and RocksDB copies both slices.
        checked(|failure| unsafe {
            rocksdb_put(
                database,
                writing,
                key.as_ptr(),
                key.len(),
                value.as_ptr(),
                value.len(),
                failure,
            );
        });
    }

    fn get(&self, key: &[u8]) -> Option<u8> {
        let Self { database, reading, .. } = *self;
        // SAFETY: the database is open, and the value is read before its slice is destroyed.
        unsafe {
            let slice = checked(|failure| {
                rocksdb_get_pinned(database, reading, key.as_ptr(), key.len(), failure)
            });
            let mut len = 0;
            let value = rocksdb_pinnableslice_value(slice, &mut len);
            let last = len.checked_sub(1).map(|at| *value.add(at));
            rocksdb_pinnableslice_destroy(slice);
            last
        }
    }

    fn settle(&self) {
        // SAFETY: the database is open, and null bounds mean all of it.
        unsafe { rocksdb_compact_range(self.database, null_mut(), 0, null_mut(), 0) }
    }
}

impl Drop for RocksDb {
    fn drop(&mut self) {
        // SAFETY: nothing uses the database after this.
        unsafe { rocksdb_close(self.database) }
    }
}
