//! Lua's memory: one mapping, and an allocator whose whole state is in it.
//!
//! Lua hashes a table or a function by the low 32 bits of its address. The arena starts at a
//! multiple of 4 GiB, so those bits depend only on what has been allocated. Copying its used bytes
//! out and in again saves and restores an interpreter.

#![allow(unsafe_code, reason = "it is an allocator")]

use std::ffi::c_void;
use std::{io, ptr};

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};

use super::Run;

/// Address space only. A budget pays for 800 MB at most, and Rust code may go on for one more
/// string or table.
const ARENA_BYTES: usize = 1 << 32;
const RETAINED_BYTES: usize = 4 << 20;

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

/// The memory of one interpreter.
pub(super) struct Arena {
    mapping: MmapMut,
    pub(super) heap: *mut Heap,
}

/// The index and size of the class for `bytes`. There are four for each doubling.
fn class(bytes: usize) -> (usize, usize) {
    let shift = (bytes - 1).max(64).ilog2() as usize - 2;
    let steps = ((bytes - 1) >> shift) + 1;
    (4 * (shift - 4) + steps, steps << shift)
}

fn reserve() -> io::Result<MmapMut> {
    MmapOptions::new().len(2 * ARENA_BYTES).no_reserve_swap().map_anon().map_err(|cause| {
        io::Error::other(format!(
            "Lua scripts need 8 GiB of address space, though not of memory; \
             see `ulimit -v`, `ulimit -d` and vm.overcommit_memory: {cause}"
        ))
    })
}

impl Arena {
    pub(super) fn new() -> io::Result<Self> {
        let mut mapping = reserve()?;
        let start = mapping.as_mut_ptr();
        let heap = start.map_addr(|it| it.next_multiple_of(ARENA_BYTES)).cast::<Heap>();
        // SAFETY: the mapping has an arena's worth from there, of zeros, which are a valid heap.
        unsafe { (*heap).top = size_of::<Heap>() };
        Ok(Self { mapping, heap })
    }

    fn used(&self) -> usize {
        // SAFETY: the heap lives as long as the mapping.
        unsafe { (*self.heap).top }
    }

    pub(super) fn save(&self) -> Box<[std::mem::MaybeUninit<u8>]> {
        // SAFETY: the used bytes are mapped, and no Lua code runs meanwhile.
        unsafe { std::slice::from_raw_parts(self.heap.cast(), self.used()) }.into()
    }

    /// # Safety
    /// `saved` must come from this arena, and nothing may point into it.
    pub(super) unsafe fn restore(&mut self, saved: &[std::mem::MaybeUninit<u8>]) {
        // SAFETY: it came from here, so it fits.
        unsafe { ptr::copy_nonoverlapping(saved.as_ptr(), self.heap.cast(), saved.len()) };
    }

    /// Gives a large run's memory back.
    ///
    /// # Safety
    /// The arena must be restored before its next use.
    pub(super) unsafe fn trim(&mut self) {
        if let Some(bytes @ 1..) = self.used().checked_sub(RETAINED_BYTES) {
            let start = self.heap.addr() - self.mapping.as_ptr().addr() + RETAINED_BYTES;
            // SAFETY: the caller needs none of those bytes.
            _ = unsafe {
                self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, bytes)
            };
        }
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
        let (budget, free, top) =
            ((*(*heap).run.cast::<Run<'_>>()).budget, (*heap).free[index] as usize, (*heap).top);
        let steps = size / if free == 0 { FRESH_BYTES_PER_STEP } else { COPIED_BYTES_PER_STEP };
        if (budget.spend(steps).is_err() && may_fail) || (free == 0 && top + size > ARENA_BYTES) {
            return ptr::null_mut();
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
