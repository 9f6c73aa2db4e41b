//! Read-only tables, which Lua 5.1 lacks. `frozen.h` has every assignment check a mark on its table.
//!
//! Nothing that a script does outlasts its run in any case. The libraries are frozen so that a script which would
//! fail on Valkey fails here too.

#![allow(unsafe_code, reason = "it calls Lua's C interface")]

use std::ffi::{c_int, c_void};

use mlua_sys::*;

unsafe extern "C" {
    fn hedgerow_lua_set_frozen(table: *const c_void, is_frozen: c_int) -> c_int;
}

/// Returns whether it was frozen before.
///
/// # Safety
/// `index` must hold a table.
pub(super) unsafe fn set_frozen(state: *mut lua_State, index: c_int, is_frozen: bool) -> bool {
    // SAFETY: a table's pointer is to its header.
    unsafe { hedgerow_lua_set_frozen(lua_topointer(state, index), is_frozen.into()) != 0 }
}

/// Freezes the globals, the tables among them, and the metatables of the globals and of strings.
///
/// # Safety
/// The stack must be empty, and the libraries open.
pub(super) unsafe fn freeze_libraries(state: *mut lua_State) {
    // SAFETY: each value is known or checked to be a table, and an empty stack has room.
    unsafe {
        lua_pushnil(state);
        while lua_next(state, LUA_GLOBALSINDEX) != 0 {
            if lua_type(state, -1) == LUA_TTABLE {
                set_frozen(state, -1, true);
            }
            lua_pop(state, 1);
        }
        lua_pushliteral(state, c"");
        for owner in [1, LUA_GLOBALSINDEX] {
            if lua_getmetatable(state, owner) != 0 {
                set_frozen(state, -1, true);
            }
        }
        lua_settop(state, 0);
    }
}
