//! Surviving a mapped page that the medium cannot deliver.
//!
//! The kernel reports that by SIGBUS. The handler maps zeros in the page's place and lets the read go on, so the
//! blocks on it fail their checksums like any that have rotted.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::{io, mem, ptr};

use memmap2::MmapRaw;

/// A signal handler can take no lock, so the maps are listed in a table of fixed size.
const GUARDED_RANGES_MAX: usize = 4096;

/// The addresses of one map. The slot is free while `start` is zero.
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
    has_failed: AtomicBool,
}

impl Slot {
    /// Another thread may be taking or leaving the slot meanwhile.
    fn covers(&self, address: usize) -> bool {
        let (start, end) = (self.start.load(SeqCst), self.end.load(SeqCst));
        start != 0 && (start..end).contains(&address) && self.start.load(SeqCst) == start
    }
}

static SLOTS: [Slot; GUARDED_RANGES_MAX] = [const {
    Slot {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        has_failed: AtomicBool::new(false),
    }
}; GUARDED_RANGES_MAX];

static FAULTS: AtomicU64 = AtomicU64::new(0);
static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What the process did about SIGBUS before.
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// How often this process has failed to read a page of a mapped file. While that stays the same, no bytes of a map have
/// turned into zeros.
pub fn read_faults() -> u64 {
    FAULTS.load(SeqCst)
}

pub(crate) fn count_read_fault() {
    FAULTS.fetch_add(1, SeqCst);
}

/// Keeps the handler looking after a map. It must be dropped before the map is.
pub(crate) struct GuardedRange(&'static Slot);

impl GuardedRange {
    pub(crate) fn new(map: &MmapRaw) -> io::Result<Self> {
        EARLIER_ACTION.get_or_init(install_handler);
        let start = map.as_ptr().addr();
        let claim = |slot: &&Slot| slot.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok();
        let slot = SLOTS
            .iter()
            .find(claim)
            .ok_or_else(|| io::Error::other("too many files are mapped"))?;
        slot.has_failed.store(false, SeqCst);
        slot.end.store(start + map.len(), SeqCst);
        Ok(Self(slot))
    }

    /// Whether some page of the map no longer follows its file.
    pub(crate) fn has_failed(&self) -> bool {
        self.0.has_failed.load(SeqCst)
    }
}

impl Drop for GuardedRange {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

/// Returns the action that it replaces.
fn install_handler() -> libc::sigaction {
    PAGE_BYTES.store(rustix::param::page_size(), SeqCst);
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let (mut action, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        assert_eq!(
            libc::sigaction(libc::SIGBUS, &action, &mut earlier),
            0,
            "SIGBUS can be handled"
        );
        earlier
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, which for SIGBUS holds an address.
    let address = unsafe { (*info).si_addr() };
    if let Some(slot) = SLOTS.iter().find(|slot| slot.covers(address.addr())) {
        // The count rises first, so that a thread that has seen the zeros also sees that.
        count_read_fault();
        slot.has_failed.store(true, SeqCst);
        let page_bytes = PAGE_BYTES.load(SeqCst);
        let page = address.map_addr(|address| address - address % page_bytes);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the page is part of a read-only map, which the thread that has faulted keeps alive.
        if unsafe { libc::mmap(page, page_bytes, libc::PROT_READ, flags, -1, 0) }
            != libc::MAP_FAILED
        {
            return;
        }
    }
    // The access is repeated when this returns, and then has the effect that it would have had.
    if let Some(earlier) = EARLIER_ACTION.get() {
        // SAFETY: the kernel has filled in that action.
        unsafe { libc::sigaction(signal, earlier, ptr::null_mut()) };
    }
}
