//! The system's LMDB, with `MDB_NOSYNC`. `MDB_WRITEMAP` would be quicker, but without syncs a
//! crash could then corrupt the database, where the others only lose their last writes.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

type Handle = *mut c_void;

#[repr(C)]
struct Value(usize, *const u8);

const NO_SYNC: c_uint = 0x10000;
const NO_READ_AHEAD: c_uint = 0x80_0000;
const READ_ONLY: c_uint = 0x20000;
const NOT_FOUND: c_int = -30798;

#[link(name = "lmdb")]
unsafe extern "C" {
    fn mdb_env_create(environment: *mut Handle) -> c_int;
    fn mdb_env_set_mapsize(environment: Handle, size: usize) -> c_int;
    fn mdb_env_open(environment: Handle, path: *const c_char, flags: c_uint, mode: u32) -> c_int;
    fn mdb_env_sync(environment: Handle, force: c_int) -> c_int;
    fn mdb_env_close(environment: Handle);
    fn mdb_txn_begin(environment: Handle, parent: Handle, flags: c_uint, new: *mut Handle)
    -> c_int;
    fn mdb_txn_commit(transaction: Handle) -> c_int;
    fn mdb_txn_reset(transaction: Handle);
    fn mdb_txn_renew(transaction: Handle) -> c_int;
    fn mdb_dbi_open(
        transaction: Handle,
        name: *const c_char,
        flags: c_uint,
        new: *mut c_uint,
    ) -> c_int;
    fn mdb_put(
        transaction: Handle,
        table: c_uint,
        key: &Value,
        value: &Value,
        flags: c_uint,
    ) -> c_int;
    fn mdb_get(transaction: Handle, table: c_uint, key: &Value, value: &mut Value) -> c_int;
}

pub struct Lmdb {
    environment: Handle,
    table: c_uint,
}

// SAFETY: an environment may be shared, and each transaction stays on its thread.
unsafe impl Sync for Lmdb {}

thread_local! {
    /// Renewing a read transaction is LMDB's quickest way to read.
    static READER: Cell<Handle> = const { Cell::new(null_mut()) };
}

fn check(code: c_int) {
    assert_eq!(code, 0, "LMDB failed");
}

impl crate::Subject for Lmdb {
    fn open(directory: &Path, memory_bytes: Option<usize>) -> Self {
        let path = CString::new(directory.as_os_str().as_bytes()).unwrap();
        let (mut environment, mut transaction, mut table) = (null_mut(), null_mut(), 0);
        let flags = NO_SYNC | memory_bytes.map_or(0, |_| NO_READ_AHEAD);
        // SAFETY: each handle is checked before it is used, in the order that LMDB documents.
        unsafe {
            check(mdb_env_create(&mut environment));
            check(mdb_env_set_mapsize(environment, 64 << 30));
            check(mdb_env_open(environment, path.as_ptr(), flags, 0o600));
            check(mdb_txn_begin(environment, null_mut(), 0, &mut transaction));
            check(mdb_dbi_open(transaction, null_mut(), 0, &mut table));
            check(mdb_txn_commit(transaction));
        }
        Self { environment, table }
    }

    fn put(&self, key: &[u8], value: &[u8]) {
        let (key, value) = (Value(key.len(), key.as_ptr()), Value(value.len(), value.as_ptr()));
        let mut transaction = null_mut();
        // SAFETY: the environment is open, and LMDB copies both slices.
        unsafe {
            check(mdb_txn_begin(self.environment, null_mut(), 0, &mut transaction));
            check(mdb_put(transaction, self.table, &key, &value, 0));
            check(mdb_txn_commit(transaction));
        }
    }

    fn get(&self, key: &[u8]) -> Option<u8> {
        let (mut reader, mut value) = (READER.get(), Value(0, null_mut()));
        // SAFETY: only one environment is open at a time, and the value is read before the reset.
        unsafe {
            check(match reader.is_null() {
                true => mdb_txn_begin(self.environment, null_mut(), READ_ONLY, &mut reader),
                false => mdb_txn_renew(reader),
            });
            READER.set(reader);
            let code = mdb_get(reader, self.table, &Value(key.len(), key.as_ptr()), &mut value);
            assert!(code == 0 || code == NOT_FOUND, "LMDB failed");
            let last = value.0.checked_sub(1).map(|at| *value.1.add(at));
            mdb_txn_reset(reader);
            last
        }
    }

    fn settle(&self) {
        // SAFETY: the environment is open.
        check(unsafe { mdb_env_sync(self.environment, 1) });
    }
}

impl Drop for Lmdb {
    fn drop(&mut self) {
        READER.set(null_mut());
        // SAFETY: no transaction is used after this, since the other threads have ended.
        unsafe { mdb_env_close(self.environment) }
    }
}
