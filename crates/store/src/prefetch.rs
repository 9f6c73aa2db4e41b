//! Asks the processor for memory ahead of its use. This is the crate's only unsafe code.
#![allow(unsafe_code)]

const CACHE_LINE_BYTES: usize = 64;

/// More would push out of the cache what was asked for before.
const BYTES_MAX: usize = 12 * CACHE_LINE_BYTES;

#[inline]
pub(crate) fn prefetch<T: ?Sized>(value: &T) {
    let (start, len) = (std::ptr::from_ref(value).cast::<u8>(), size_of_val(value).min(BYTES_MAX));
    // A value that is no larger than its alignment lies within one line.
    if len <= align_of_val(value) {
        return prefetch_line(start);
    }
    let mut line = start.wrapping_sub(start.addr() % CACHE_LINE_BYTES);
    while line < start.wrapping_add(len) {
        prefetch_line(line);
        line = line.wrapping_add(CACHE_LINE_BYTES);
    }
}

#[cfg(target_arch = "x86_64")]
fn prefetch_line(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address has no effect but speed.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: *const u8) {}
