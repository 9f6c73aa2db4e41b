//! Stands between scripts and those of Lua's functions that could run for ever, show an address or
//! load bytecode. Errors jump over these frames, so none of them holds anything to drop.
//!
//! Each is unsafe for one reason: Lua must be the caller, within a run. It then has 20 free slots.

#![allow(unsafe_code, reason = "it calls Lua's C interface")]

use std::ffi::{CStr, c_int};
use std::io::Write;

use mlua_sys::*;

use super::frozen::set_frozen;
use super::native::run;

/// How often the budget is charged for instructions.
pub(super) const INSTRUCTIONS_PER_HOOK: c_int = 1000;

/// Each takes the place of the library's function of that name, which is its closure's value.
pub(super) type Guard = (&'static CStr, &'static CStr, lua_CFunction);

pub(super) const GUARDS: [Guard; 16] = [
    (c"_G", c"collectgarbage", collect_garbage),
    (c"_G", c"loadstring", load_string),
    (c"_G", c"pcall", pcall),
    (c"_G", c"tostring", to_string),
    (c"_G", c"unpack", unpack),
    (c"_G", c"xpcall", xpcall),
    (c"coroutine", c"create", new_coroutine),
    (c"coroutine", c"wrap", new_coroutine),
    (c"string", c"rep", repeat),
    (c"table", c"concat", walk),
    (c"table", c"foreach", walk),
    (c"table", c"foreachi", walk),
    (c"table", c"insert", shift::<3>),
    (c"table", c"maxn", walk),
    (c"table", c"remove", shift::<2>),
    (c"table", c"sort", sort),
];

/// The guards that cluster version 2 adds.
pub(super) const GUARDS_2: [Guard; 1] = [(c"_G", c"setmetatable", set_metatable)];

unsafe fn spend(state: *mut lua_State, steps: usize) {
    // SAFETY: the error of a spent budget is a constant, with nothing to free.
    unsafe {
        if run(state).spend(steps).is_err() {
            lua_pushnil(state);
            lua_error(state)
        }
    }
}

/// Pays, and then goes on in the function that this one guards.
unsafe fn pass_on(state: *mut lua_State, steps: usize) -> c_int {
    // SAFETY: no guarded function has values of its own, so it can run in this one's place.
    unsafe {
        spend(state, steps);
        lua_tocfunction(state, lua_upvalueindex(1)).map_or(0, |guarded| guarded(state))
    }
}

/// An argument as Lua's libraries read it: cut down to an `int`.
unsafe fn int_at(state: *mut lua_State, index: c_int, default: i64) -> i64 {
    // SAFETY: any argument may be asked for.
    unsafe { (luaL_optinteger(state, index, default) as c_int).into() }
}

unsafe fn table_len(state: *mut lua_State) -> i64 {
    // SAFETY: any argument may be asked for.
    unsafe {
        luaL_checktype(state, 1, LUA_TTABLE);
        lua_objlen(state, 1) as i64
    }
}

/// Once the budget is spent every instruction fails, so no `pcall` lets a script go on.
pub(super) unsafe extern "C-unwind" fn count_instructions(
    state: *mut lua_State,
    _: *mut lua_Debug,
) {
    // SAFETY: a hook may raise an error.
    unsafe {
        if run(state).spend(0).is_err() {
            lua_sethook(state, Some(count_instructions), LUA_MASKCOUNT, 1);
        }
        spend(state, INSTRUCTIONS_PER_HOOK as usize);
    }
}

/// Notes where the script was when an error got out of it.
pub(super) unsafe extern "C-unwind" fn note_line(state: *mut lua_State) -> c_int {
    // SAFETY: the frame is plain data, which Lua fills before it is read.
    unsafe {
        let (mut frame, mut level): (lua_Debug, _) = (std::mem::zeroed(), 1);
        while lua_getstack(state, level, &mut frame) != 0 {
            lua_getinfo(state, c"l".as_ptr(), &mut frame);
            if frame.currentline > 0 {
                run(state).line.set(Some(frame.currentline));
                break;
            }
            level += 1;
        }
    }
    1
}

/// For each of these words, Lua's parser may walk a list of all those before it.
pub(super) fn parsing_steps(code: &[u8]) -> usize {
    let words = code.split(|byte| !byte.is_ascii_alphanumeric());
    let jumps = words.filter(|it| matches!(*it, b"and" | b"or" | b"elseif" | b"break")).count();
    5 * code.len() + jumps * jumps / 2
}

/// Leaves the function, or else the error, on the stack. Bytecode can corrupt memory.
pub(super) unsafe fn load_text(
    state: *mut lua_State,
    code: &[u8],
    name: *const std::ffi::c_char,
) -> bool {
    // SAFETY: the caller has a free slot, and a name that ends with a zero.
    unsafe {
        if code.first() == Some(&0x1b) {
            lua_pushliteral(state, c"bytecode cannot be loaded");
            return false;
        }
        luaL_loadbuffer(state, code.as_ptr().cast(), code.len(), name) == LUA_OK
    }
}

unsafe extern "C-unwind" fn load_string(state: *mut lua_State) -> c_int {
    // SAFETY: the code stays on the stack while it is read.
    unsafe {
        let mut len = 0;
        let code = luaL_checklstring(state, 1, &mut len);
        let text = std::slice::from_raw_parts(code.cast(), len);
        spend(state, parsing_steps(text));
        if load_text(state, text, luaL_optstring(state, 2, code)) {
            return 1;
        }
        lua_pushnil(state);
        lua_insert(state, -2);
    }
    2
}

/// Lua's own would run the reader from within the parser.
pub(super) unsafe extern "C-unwind" fn load(state: *mut lua_State) -> c_int {
    // SAFETY: the reader is first, the name second and the code so far third, with a piece or the results above it.
    unsafe {
        luaL_checktype(state, 1, LUA_TFUNCTION);
        lua_settop(state, 2);
        lua_pushstring(state, luaL_optstring(state, 2, c"=(load)".as_ptr()));
        lua_replace(state, 2);
        lua_pushliteral(state, c"");
        loop {
            lua_pushvalue(state, 1);
            let has_failed = lua_pcall(state, 0, 1, 0) != LUA_OK;
            if has_failed || (lua_type(state, 4) != LUA_TNIL && lua_isstring(state, 4) == 0) {
                lua_pushnil(state);
                match has_failed {
                    true => lua_pushvalue(state, 4),
                    false => lua_pushliteral(state, c"reader function must return a string"),
                }
                return 2;
            }
            if lua_objlen(state, 4) == 0 {
                break;
            }
            lua_concat(state, 2);
            spend(state, 10 + lua_objlen(state, 3) / 8);
        }
        lua_settop(state, 3);
        lua_replace(state, 1);
        load_string(state)
    }
}

/// Each counts its instructions afresh, and may end before the hook is due.
unsafe extern "C-unwind" fn new_coroutine(state: *mut lua_State) -> c_int {
    // SAFETY: the guarded function checks the arguments.
    unsafe { pass_on(state, INSTRUCTIONS_PER_HOOK as usize) }
}

unsafe extern "C-unwind" fn collect_garbage(state: *mut lua_State) -> c_int {
    // SAFETY: counting changes nothing.
    unsafe {
        let option = luaL_optstring(state, 1, c"collect".as_ptr());
        // No option is this long, and the rest of a long string is not paid for.
        match std::slice::from_raw_parts(option.cast::<u8>(), libc::strnlen(option, 16)) {
            b"count" => pass_on(state, 0),
            b"collect" | b"step" => pass_on(state, 100 * lua_gc(state, LUA_GCCOUNT, 0) as usize),
            // A collector that is set to run all the time would be paid for by nobody.
            _ => {
                lua_pushnumber(state, 0.0);
                1
            }
        }
    }
}

unsafe extern "C-unwind" fn set_metatable(state: *mut lua_State) -> c_int {
    // SAFETY: the argument is checked to be a table, and its mark is put back.
    unsafe {
        luaL_checktype(state, 1, LUA_TTABLE);
        if set_frozen(state, 1, false) {
            set_frozen(state, 1, true);
            lua_pushliteral(state, c"Attempt to modify a readonly table");
            lua_error(state)
        }
        pass_on(state, 0)
    }
}

/// As in Redis, the error of a command comes as its text.
unsafe extern "C-unwind" fn pcall(state: *mut lua_State) -> c_int {
    // SAFETY: after a failure the stack holds `false` and the error.
    unsafe {
        let results = pass_on(state, 0);
        if lua_toboolean(state, 1) == 0 && lua_type(state, 2) == LUA_TTABLE {
            lua_pushliteral(state, c"err");
            if lua_rawget(state, 2) == LUA_TSTRING {
                lua_replace(state, 2)
            } else {
                lua_pop(state, 1)
            }
        }
        results
    }
}

/// Lua's own calls the handler where the error is raised, which in a hook is beyond any hook.
unsafe extern "C-unwind" fn xpcall(state: *mut lua_State) -> c_int {
    // SAFETY: the handler is below the function, and after a failure below the error.
    unsafe {
        luaL_checkany(state, 2);
        lua_settop(state, 2);
        lua_insert(state, 1);
        let has_failed = lua_pcall(state, 0, LUA_MULTRET, 0) != LUA_OK;
        if has_failed {
            _ = lua_pcall(state, 1, 1, 0)
        } else {
            lua_remove(state, 1)
        }
        luaL_checkstack_(state, 1, c"too many results".as_ptr());
        lua_pushboolean(state, (!has_failed).into());
        lua_insert(state, 1);
        lua_gettop(state)
    }
}

/// Shows only the part of an address that is the same everywhere.
unsafe extern "C-unwind" fn to_string(state: *mut lua_State) -> c_int {
    // SAFETY: the buffer is on the stack, and ends with a zero.
    unsafe {
        let has_address = matches!(lua_type(state, 1), LUA_TLIGHTUSERDATA | LUA_TTABLE..);
        if !has_address {
            return pass_on(state, 0);
        }
        if luaL_callmeta(state, 1, c"__tostring".as_ptr()) == 0 {
            let mut digits = [0u8; 9];
            _ = write!(&mut digits[..], "{:08x}", lua_topointer(state, 1).addr() as u32);
            lua_pushfstring(state, c"%s: 0x%s".as_ptr(), luaL_typename(state, 1), digits.as_ptr());
        }
    }
    1
}

/// Lua's own can overflow in counting.
unsafe extern "C-unwind" fn unpack(state: *mut lua_State) -> c_int {
    // SAFETY: the arguments are checked as they are read.
    unsafe {
        let (last, first) = (int_at(state, 3, table_len(state)), int_at(state, 2, 1));
        if last - first > i64::from(u16::MAX) || (last == i64::from(c_int::MAX) && first <= last) {
            return luaL_error(state, c"too many results to unpack".as_ptr());
        }
        pass_on(state, (last - first).max(0) as usize)
    }
}

/// Lua's own adds the copies byte by byte.
unsafe extern "C-unwind" fn repeat(state: *mut lua_State) -> c_int {
    // SAFETY: the arguments are checked as they are read.
    unsafe {
        let mut len = 0;
        luaL_checklstring(state, 1, &mut len);
        pass_on(state, (int_at(state, 2, 0).max(0) as usize).saturating_mul(len.max(1)) / 2)
    }
}

/// For those that pass over a table's entries.
unsafe extern "C-unwind" fn walk(state: *mut lua_State) -> c_int {
    // SAFETY: raw traversal of a table needs two slots.
    unsafe {
        let mut entries = table_len(state) as usize;
        lua_pushnil(state);
        while lua_next(state, 1) != 0 {
            lua_pop(state, 1);
            entries += 1;
        }
        pass_on(state, 2 * entries)
    }
}

/// For those that move a table's tail when they have this many arguments.
unsafe extern "C-unwind" fn shift<const ARGUMENTS: c_int>(state: *mut lua_State) -> c_int {
    // SAFETY: the arguments are checked as they are read.
    unsafe {
        let len = table_len(state);
        let moved = if lua_gettop(state) >= ARGUMENTS { len - int_at(state, 2, len) } else { 0 };
        pass_on(state, moved.max(0) as usize)
    }
}

/// Pays for each comparison, since some orders take Lua's quicksort very many.
unsafe extern "C-unwind" fn sort(state: *mut lua_State) -> c_int {
    // SAFETY: the closure takes the second argument as its value, and then its place.
    unsafe {
        lua_settop(state, 2);
        if lua_type(state, 2) != LUA_TNIL {
            luaL_checktype(state, 2, LUA_TFUNCTION);
        }
        lua_pushcclosure(state, compare, 1);
        pass_on(state, 0)
    }
}

unsafe extern "C-unwind" fn compare(state: *mut lua_State) -> c_int {
    // SAFETY: only `table.sort` calls it, with two arguments.
    unsafe {
        spend(state, 10);
        if lua_type(state, lua_upvalueindex(1)) == LUA_TNIL {
            lua_pushboolean(state, lua_lessthan(state, 1, 2));
        } else {
            lua_pushvalue(state, lua_upvalueindex(1));
            lua_insert(state, 1);
            lua_call(state, 2, 1);
        }
    }
    1
}
