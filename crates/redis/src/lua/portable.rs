//! Makes Lua compute the same on every processor, under every compiler and in every process.
//!
//! Scripts run on every member, so one differing bit would make members differ. The right result
//! is always that of plain x86-64 with GCC and glibc, which is also what Redis gives there.
//!
//! | What could differ | Where it is fixed |
//! |---|---|
//! | Fused multiply-add, the sign of `char`, overflow | The compiler's flags, in `build.rs` |
//! | Casts of numbers that are out of range, and the C library's quirks | `portable.h` |
//! | The sign and payload of a NaN | [`settle`], for both C and Rust |
//! | The rounding of `pow`, `sin` and the like | One version of the `libm` crate |
//! | The locale | [`PlainLocale`] |
//! | Anything else about the build or the process | [`PROBES`] refuse it |

#![allow(unsafe_code, reason = "it exports functions to C, and sets the locale")]

use std::ffi::c_void;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

/// What x86-64 makes of 0/0. On arm64 the sign is clear.
const INVALID_BITS: u64 = 0xfff8 << 48;
const QUIET_BIT: u64 = 1 << 51;

/// A Lua expression, and the string that it must give.
pub(super) struct Probe {
    pub(super) expression: &'static str,
    pub(super) expected: &'static str,
}

/// No build can rule out that the program is linked with another Lua, or that one of its libraries
/// has told the processor to round differently. An interpreter that fails these runs no script.
pub(super) const PROBES: &[Probe] = &[
    Probe { expression: "tostring(10 % 0.1)", expected: "0" },
    Probe { expression: "tostring(0/0)", expected: "-nan" },
    Probe {
        expression: "('%x %d'):format(-1, 1/0)",
        expected: "ffffffffffffffff -9223372036854775808",
    },
    Probe {
        expression: "('%.17g %.17g'):format(1/3, 1/10)",
        expected: "0.33333333333333331 0.10000000000000001",
    },
    Probe { expression: "tostring(1e-308 / 1e10 * 1e10)", expected: "9.999987484956e-309" },
    Probe { expression: "tostring('a' < 'B')", expected: "false" },
    Probe { expression: "tostring(tonumber('0b11', 2))", expected: "nil" },
];

/// The result of an operation, with any NaN as x86-64 makes it: the first of the operands that is
/// one, or else the NaN of an invalid operation.
pub(super) fn settle(result: f64, operands: &[f64]) -> f64 {
    if !result.is_nan() {
        return result;
    }
    let given = operands.iter().find(|operand| operand.is_nan());
    f64::from_bits(given.map_or(INVALID_BITS, |nan| nan.to_bits() | QUIET_BIT))
}

// SAFETY: nothing else has this name, and `portable.h` declares the same signature.
#[unsafe(no_mangle)]
extern "C" fn hedgerow_lua_nan(left: f64, right: f64) -> f64 {
    settle(f64::NAN, &[left, right])
}

// SAFETY: likewise.
#[unsafe(no_mangle)]
extern "C" fn hedgerow_lua_pow(base: f64, exponent: f64) -> f64 {
    settle(libm::pow(base, exponent), &[base, exponent])
}

/// Keeps this thread in the C locale while it lives. Lua orders strings, tells letters, and reads
/// and prints numbers by the locale, which the program around this crate may have set.
pub(super) struct PlainLocale {
    previous: libc::locale_t,
}

impl PlainLocale {
    pub(super) fn enter() -> Self {
        /// It is never freed, and so any thread may use it.
        static PLAIN: LazyLock<AtomicPtr<c_void>> = LazyLock::new(|| {
            // SAFETY: the name ends with a zero.
            let plain =
                unsafe { libc::newlocale(libc::LC_ALL_MASK, c"C".as_ptr(), ptr::null_mut()) };
            assert!(!plain.is_null(), "the C locale is built in");
            AtomicPtr::new(plain.cast())
        });
        // SAFETY: that locale exists.
        Self { previous: unsafe { libc::uselocale(PLAIN.load(Relaxed).cast()) } }
    }
}

impl Drop for PlainLocale {
    fn drop(&mut self) {
        // SAFETY: the pointer keeps this on the thread whose locale that was.
        unsafe { libc::uselocale(self.previous) };
    }
}
