//! Charges a budget for the work within Lua's instructions.
//!
//! One instruction can compare two long strings, or pass over a million empty places of a table. So `meter.h`
//! has Lua take such work from a credit, which this fills from the budget and reads back. The count follows
//! Lua's source, so it is the same on every machine.

#![allow(unsafe_code, reason = "it shares a counter with Lua's C code")]

use std::cell::Cell;
use std::ffi::c_long;

use crate::budget::Budget;

unsafe extern "C" {
    safe fn hedgerow_lua_meter() -> *mut c_long;
}

/// The credit of this thread's interpreter. Its pointer keeps it on that thread.
pub(super) struct Meter {
    credit: *mut c_long,
    granted: Cell<c_long>,
}

impl Meter {
    pub(super) fn new(budget: &Budget) -> Self {
        let meter = Self { credit: hedgerow_lua_meter(), granted: Cell::new(0) };
        meter.grant(budget);
        meter
    }

    /// Gives Lua all that `budget` has left. So if the credit runs out, the next charge spends the budget.
    pub(super) fn grant(&self, budget: &Budget) {
        let credit = if budget.counts_lua_work() { budget.left() as c_long } else { c_long::MAX };
        self.granted.set(credit);
        // SAFETY: the counter lives as long as this thread, and no other thread uses it.
        unsafe { self.credit.write(credit) };
    }

    /// Charges `budget` for the work since the last grant, and grants what is left.
    pub(super) fn charge(&self, budget: &Budget) {
        if budget.counts_lua_work() {
            // SAFETY: as above.
            let credit = unsafe { self.credit.read() };
            _ = budget.spend(self.granted.get().abs_diff(credit) as usize);
            self.grant(budget);
        }
    }
}
