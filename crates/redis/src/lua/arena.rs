//! Lua's memory: one mapping that grows with a script's needs, and an allocator whose whole state is in it.
//!
//! Lua hashes a table or a function by the low 32 bits of its address. The arena starts at a
//! multiple of 4 GiB, so those bits depend only on what has been allocated. Copying its used bytes
//! out and in again saves and restores an interpreter.

#![allow(unsafe_code, reason = "it is an allocator")]

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{io, ptr};

use libc::{MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap};

use super::Run;
use crate::error::OUT_OF_MEMORY;

/// The distance between two arenas, and so the most that one can grow to.
const ARENA_BYTES: usize = 1 << 32;

/// A script that needs more is stopped. Rust code may go on for one more string or table.
const USED_BYTES_MAX: usize = 1 << 30;

/// What is always mapped, and by how much the mapping grows.
const RETAINED_BYTES: usize = 4 << 20;

/// The multiples of 4 GiB at which an arena may start. Kernels place other mappings from the top of the address
/// space down, and programs below or far above these.
const PLACES: std::ops::Range<usize> = 16..2048;

/// What a step pays for.
const FRESH_BYTES_PER_STEP: usize = 8;
pub(super) const COPIED_BYTES_PER_STEP: usize = 64;

/// At the arena's start.
#[repr(C, align(16))]
pub(super) struct Heap {
    top: usize,
    /// The offset of each size class's first free block, which holds that of the next.
    free: [u32; 128],
    /// A failed allocation jumps over the frames between, which must not be Rust's.
    pub(super) may_fail: bool,
    /// Valid while any Lua code runs.
    pub(super) run: *const c_void,
}

/// Each run copies an interpreter, which is quicker between places that are aligned alike.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine(MaybeUninit<[u8; 64]>);

/// A copy of an arena's used bytes.
pub(super) struct Saved {
    lines: Box<[CacheLine]>,
    pub(super) bytes: usize,
}

/// The memory of one interpreter.
pub(super) struct Arena {
    pub(super) heap: *mut Heap,
}

thread_local! {
    /// How much of the arena is mapped in which this thread runs a script. The heap cannot hold it, since
    /// scripts can see the size of that.
    static MAPPED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// The index and size of the class for `bytes`. There are four for each doubling.
fn class(bytes: usize) -> (usize, usize) {
    let shift = (bytes - 1).max(64).ilog2() as usize - 2;
    let steps = ((bytes - 1) >> shift) + 1;
    (4 * (shift - 4) + steps, steps << shift)
}

/// Maps zeros at exactly `address`, unless something is there.
fn map_at(address: usize, bytes: usize) -> io::Result<*mut u8> {
    let (wanted, access) = (ptr::without_provenance_mut(address), PROT_READ | PROT_WRITE);
    // SAFETY: without `MAP_FIXED` the address is only a hint, so no mapping is replaced.
    let mapped = unsafe { mmap(wanted, bytes, access, MAP_PRIVATE | MAP_ANON, -1, 0) };
    if mapped == MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    if mapped != wanted {
        // SAFETY: nothing knows of the new mapping.
        unsafe { munmap(mapped, bytes) };
        return Err(io::ErrorKind::AddrInUse.into());
    }
    Ok(mapped.cast())
}

/// Maps the arena up to `end`. Failing the script instead would make this member differ from the others.
fn grow(heap: *mut Heap, end: usize) {
    let (mapped, end) = (MAPPED_BYTES.get(), end.next_multiple_of(RETAINED_BYTES));
    if end > mapped {
        map_at(heap.addr() + mapped, end - mapped).expect("there is no memory for a script");
        MAPPED_BYTES.set(end);
    }
}

impl Arena {
    pub(super) fn new() -> io::Result<Self> {
        let is_taken = |mapped: &io::Result<_>| {
            mapped.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        };
        let mut attempts = PLACES.map(|place| map_at(place * ARENA_BYTES, RETAINED_BYTES));
        let start =
            attempts.find(|it| !is_taken(it)).unwrap_or(Err(io::ErrorKind::AddrInUse.into()));
        let refusal =
            |cause| io::Error::other(format!("cannot map memory for Lua scripts: {cause}"));
        let heap = start.map_err(refusal)?.cast::<Heap>();
        MAPPED_BYTES.set(RETAINED_BYTES);
        // SAFETY: the mapping has zeros, which are a valid heap.
        unsafe { (*heap).top = size_of::<Heap>() };
        Ok(Self { heap })
    }

    fn used(&self) -> usize {
        // SAFETY: the heap lives as long as the mapping.
        unsafe { (*self.heap).top }
    }

    pub(super) fn save(&self) -> Saved {
        let (start, count) = (self.heap.cast(), self.used().div_ceil(size_of::<CacheLine>()));
        // SAFETY: the mapping starts and ends with a line and has the used bytes, and no Lua code runs meanwhile.
        let lines = unsafe { std::slice::from_raw_parts(start, count) }.into();
        Saved { lines, bytes: self.used() }
    }

    /// # Safety
    /// `saved` must come from this arena, and nothing may point into it.
    pub(super) unsafe fn restore(&mut self, Saved { lines, bytes }: &Saved) {
        grow(self.heap, *bytes);
        // SAFETY: that much has just been mapped, in whole lines.
        unsafe { ptr::copy_nonoverlapping(lines.as_ptr(), self.heap.cast(), lines.len()) };
    }

    /// Gives a large run's memory back.
    ///
    /// # Safety
    /// The arena must be restored before its next use.
    pub(super) unsafe fn trim(&mut self) {
        if let bytes @ 1.. = MAPPED_BYTES.replace(RETAINED_BYTES) - RETAINED_BYTES {
            // SAFETY: they are this arena's, and the caller needs none of them.
            unsafe { munmap(self.heap.wrapping_byte_add(RETAINED_BYTES).cast(), bytes) };
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: every run has trimmed the arena to this, and nothing points into it any more.
        unsafe { munmap(self.heap.cast(), RETAINED_BYTES) };
    }
}

/// # Safety
/// `heap` must be an arena's, with its run set.
unsafe fn take(heap: *mut Heap, bytes: usize, may_fail: bool) -> *mut u8 {
    if bytes > ARENA_BYTES / 2 {
        return ptr::null_mut();
    }
    let (index, size) = class(bytes);
    // SAFETY: the heap and its run are live, and a free block has room for an offset.
    unsafe {
        let (run, free, top) =
            (&*(*heap).run.cast::<Run<'_>>(), (*heap).free[index] as usize, (*heap).top);
        let steps = size / if free == 0 { FRESH_BYTES_PER_STEP } else { COPIED_BYTES_PER_STEP };
        let mut is_refused = run.spend(steps).is_err();
        if free == 0 && top + size > USED_BYTES_MAX {
            run.budget
                .refuse("OOM the script needed over 1 GiB of memory, and has changed nothing");
            is_refused = true;
        }
        if free == 0 && !run.arena_memory.borrow_mut().reach(top + size) {
            run.budget.refuse(OUT_OF_MEMORY);
            is_refused = true;
        }
        if (is_refused && may_fail) || (free == 0 && top + size > ARENA_BYTES) {
            return ptr::null_mut();
        }
        if free == 0 {
            grow(heap, top + size);
        }
        let block = heap.cast::<u8>().add(if free == 0 { top } else { free });
        match free {
            0 => (*heap).top += size,
            _ => (*heap).free[index] = block.cast::<u32>().read(),
        }
        block
    }
}

/// Lua's `realloc`, which is told the old size.
///
/// # Safety
/// As for [`take`], and `old` must be null or a block of `old_bytes` from there.
pub(super) unsafe extern "C" fn reallocate(
    heap: *mut c_void,
    old: *mut c_void,
    old_bytes: usize,
    bytes: usize,
) -> *mut c_void {
    let (heap, mut new) = (heap.cast::<Heap>(), ptr::null_mut());
    // SAFETY: both blocks are in the arena, apart, and at least as large as what is copied.
    unsafe {
        if bytes > 0 {
            if !old.is_null() && bytes <= ARENA_BYTES && class(bytes) == class(old_bytes) {
                return old;
            }
            // Lua counts on shrinking.
            new = take(heap, bytes, (*heap).may_fail && bytes > old_bytes);
            if new.is_null() {
                return if bytes > old_bytes { new.cast() } else { old };
            }
        }
        if !old.is_null() {
            if bytes > 0 {
                ptr::copy_nonoverlapping(old.cast(), new, bytes.min(old_bytes));
            }
            let index = class(old_bytes).0;
            old.cast::<u32>().write((*heap).free[index]);
            (*heap).free[index] = (old.addr() - heap.addr()) as u32;
        }
    }
    new.cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_size_that_holds_its_blocks() {
        let mut sizes = [None; 128];
        for bytes in (1..5000).chain((12..31).flat_map(|bit| [1 << bit, (1 << bit) + 1, 2 << bit]))
        {
            let (index, size) = class(bytes);
            assert!(
                size >= bytes && size % 16 == 0 && size <= bytes + 16.max(bytes / 4),
                "{bytes}"
            );
            assert_eq!(*sizes[index].get_or_insert(size), size, "{bytes}");
        }
    }
}
