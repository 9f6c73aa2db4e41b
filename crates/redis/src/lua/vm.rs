//! One thread's interpreter.

#![allow(unsafe_code, reason = "it calls Lua's C interface")]

use std::ffi::CStr;
use std::{io, ptr};

use mlua_sys::*;

use super::arena::{self, Arena, COPIED_BYTES_PER_STEP, Saved};
use super::frozen::{freeze_libraries, set_frozen};
use super::guards::{self, GUARDS, GUARDS_2, Guard, INSTRUCTIONS_PER_HOOK};
use super::libraries::Library;
use super::native::{Call, Data, Failure, Reference};
use super::portable::{PROBES, PlainLocale, Probe};
use super::{Run, libraries};
use crate::budget::Budget;
use crate::migration::follows_valkey;
use crate::random::Random;

/// How deeply a script's result may nest.
const RESULT_DEPTH_MAX: usize = 1000;

/// They reach files or the terminal, or could run Lua code from within the collector or the parser.
const REMOVED: [&CStr; 5] = [c"dofile", c"load", c"loadfile", c"newproxy", c"print"];

/// An interpreter at rest. It is of use only to the [`Vm`] that it came from, and so stays on its
/// thread.
pub(super) struct Image {
    memory: Saved,
    state: *mut lua_State,
}

impl Image {
    pub(super) fn len(&self) -> usize {
        self.memory.bytes
    }
}

/// A Lua state, which is put back as it was before each script.
pub(super) struct Vm {
    arena: Arena,
    /// With the libraries, and no script.
    blank: Image,
    /// Likewise for cluster version 1, whose scripts must find the same addresses when they are replayed.
    blank_1: Image,
}

/// An interpreter within a run. Its arena does not fail, except under `Call::protect`.
pub(super) struct State<'a> {
    arena: &'a mut Arena,
    state: *mut lua_State,
    call: Call<'a>,
    _locale: PlainLocale,
}

/// # Safety
/// `state` must be new, in an arena that does not fail.
unsafe fn open_libraries(state: *mut lua_State) {
    // SAFETY: each library is opened before it is used, and no metatable is set until the end.
    unsafe {
        for open in [luaopen_base, luaopen_table, luaopen_string, luaopen_math] {
            lua_pushcfunction(state, open);
            lua_call(state, 0, 0);
        }
        for name in REMOVED {
            lua_pushnil(state);
            lua_setglobal(state, name.as_ptr());
        }
        install(state, &GUARDS, libraries::all());
        // Valkey's name for it.
        lua_getglobal_(state, c"redis".as_ptr());
        lua_setglobal(state, c"server".as_ptr());
        Call::new(state).push(&libraries::global_guard()).expect("it is small");
        lua_setmetatable(state, LUA_GLOBALSINDEX);
    }
}

/// # Safety
/// The stack must be empty, in an arena that does not fail, and the guarded libraries must be open.
unsafe fn install(state: *mut lua_State, guards: &[Guard], libraries: Vec<Library>) {
    // SAFETY: nothing is frozen yet, and each table is made before it is used.
    unsafe {
        for &(library, name, guard) in guards {
            lua_getglobal_(state, library.as_ptr());
            lua_getfield_(state, 1, name.as_ptr());
            lua_pushcclosure(state, guard, 1);
            lua_setfield(state, 1, name.as_ptr());
            lua_settop(state, 0);
        }
        let push = |data: &Data| Call::new(state).push(data).expect("the libraries are small");
        for (library, fields) in libraries {
            luaL_findtable(state, LUA_GLOBALSINDEX, library.as_ptr(), 0);
            for (name, value) in fields {
                [Data::text(name), value].iter().for_each(push);
                lua_rawset(state, 1);
            }
            lua_settop(state, 0);
        }
    }
}

impl Vm {
    pub(super) fn new() -> io::Result<Self> {
        let (mut arena, budget) = (Arena::new()?, Budget::default());
        let run = Run::new(&budget, None, Random::default());
        // SAFETY: the run outlives all that is done here, and a new heap does not fail.
        let (blank_1, blank) = unsafe {
            (*arena.heap).run = ptr::from_ref(&run).cast();
            let state = lua_newstate(arena::reallocate, arena.heap.cast());
            open_libraries(state);
            let blank_1 = State::new(&mut arena, state).freeze();
            arena.restore(&blank_1.memory);
            (blank_1, State::new(&mut arena, state).with_additions_of_version_2().freeze())
        };
        let mut vm = Self { arena, blank, blank_1 };
        PROBES.iter().try_for_each(|probe| vm.check(probe))?;
        Ok(vm)
    }

    fn check(&mut self, Probe { expression, expected }: &Probe) -> io::Result<()> {
        let budget = Budget::default();
        let run = Run::new(&budget, None, Random::default());
        let mut state = self.start(None, &run);
        let chunk = state.load(format!("return {expression}").as_bytes(), c"@probe");
        let (Ok(found) | Err(found)) = chunk.and_then(|chunk| state.call(chunk, []));
        match String::from_utf8_lossy(&found.into_message()) {
            found if found == *expected => Ok(()),
            found => Err(io::Error::other(format!(
                "Lua's `{expression}` gives {found} here and {expected} on other members; \
                 build without another Lua, and load no library that was built with -ffast-math"
            ))),
        }
    }

    /// Without an image, there is no script yet.
    pub(super) fn start<'a>(&'a mut self, image: Option<&Image>, run: &'a Run<'_>) -> State<'a> {
        let blank = if follows_valkey(run.budget.version()) { &self.blank } else { &self.blank_1 };
        let Image { memory, state } = image.unwrap_or(blank);
        _ = run.budget.spend(memory.bytes / COPIED_BYTES_PER_STEP);
        run.meter.grant(run.budget);
        // SAFETY: only one `Vm` of a thread hands out images, so the image is from this arena, and the borrows keep both
        // that and the run for the state alone.
        unsafe {
            self.arena.restore(memory);
            (*self.arena.heap).run = ptr::from_ref(run).cast();
            lua_sethook(
                *state,
                Some(guards::count_instructions),
                LUA_MASKCOUNT,
                INSTRUCTIONS_PER_HOOK,
            );
            State::new(&mut self.arena, *state)
        }
    }
}

impl<'a> State<'a> {
    /// # Safety
    /// `state` must be in `arena`, whose run must outlive this.
    unsafe fn new(arena: &'a mut Arena, state: *mut lua_State) -> Self {
        // SAFETY: as the caller says.
        Self { arena, state, call: unsafe { Call::new(state) }, _locale: PlainLocale::enter() }
    }

    fn with_additions_of_version_2(self) -> Self {
        let state = self.state;
        // SAFETY: the stack is empty, and the libraries are open.
        unsafe {
            // Only raw access gets past the guard of the globals.
            lua_pushliteral(state, c"load");
            lua_pushcfunction(state, guards::load);
            lua_rawset(state, LUA_GLOBALSINDEX);
            lua_pushliteral(state, c"os");
            lua_newtable(state);
            lua_rawset(state, LUA_GLOBALSINDEX);
            install(state, &GUARDS_2, libraries::added_by_version_2());
            for (library, metatable) in libraries::rare_fields() {
                lua_getglobal_(state, library.as_ptr());
                self.call.push(&metatable).expect("it is small");
                set_frozen(state, 2, true);
                lua_setmetatable(state, 1);
                lua_settop(state, 0);
            }
            freeze_libraries(state);
        }
        self
    }

    /// A copy of the top of the stack, which is then emptied.
    fn take(&mut self, depth: usize) -> Result<Data, Data> {
        // SAFETY: each caller has left a value.
        unsafe {
            let data = self.call.copy(lua_gettop(self.state), depth);
            lua_settop(self.state, 0);
            data.map_err(unspoken)
        }
    }

    pub(super) fn load(&mut self, code: &[u8], name: &CStr) -> Result<Reference, Data> {
        // SAFETY: the stack is empty, and the parser is under Lua's own protection.
        unsafe {
            (*self.arena.heap).may_fail = true;
            guards::load_text(self.state, code, name.as_ptr());
            (*self.arena.heap).may_fail = false;
        }
        match self.take(0)? {
            Data::Function(chunk) => Ok(chunk),
            error => Err(error),
        }
    }

    /// Sets a global to an array of strings.
    pub(super) fn define(&mut self, name: &str, texts: &[&[u8]]) -> Result<(), Data> {
        self.call.push_text(name.as_bytes()).map_err(unspoken)?;
        self.call.push_texts(texts).map_err(unspoken)?;
        // SAFETY: the key is a string, and the table is not frozen meanwhile.
        unsafe {
            let was_frozen = set_frozen(self.state, LUA_GLOBALSINDEX, false);
            lua_rawset(self.state, LUA_GLOBALSINDEX);
            set_frozen(self.state, LUA_GLOBALSINDEX, was_frozen);
        }
        Ok(())
    }

    /// Each argument is an array of strings. Returns the function's first result, or what it raised.
    pub(super) fn call<const N: usize>(
        &mut self,
        function: Reference,
        args: [&[&[u8]]; N],
    ) -> Result<Data, Data> {
        // SAFETY: the stack is empty, so it has room and the handler is first.
        let outcome = unsafe {
            lua_pushcfunction(self.state, guards::note_line);
            self.call.push(&Data::Function(function)).map_err(unspoken)?;
            args.iter().try_for_each(|texts| self.call.push_texts(texts)).map_err(unspoken)?;
            self.call.protect(N, 1)
        };
        if outcome.is_ok() { self.take(RESULT_DEPTH_MAX) } else { Err(self.take(1)?) }
    }

    pub(super) fn freeze(self) -> Image {
        // SAFETY: without userdata the collector runs no Lua code.
        unsafe { lua_gc(self.state, LUA_GCCOLLECT, 0) };
        Image { memory: self.arena.save(), state: self.state }
    }
}

/// Outside Lua's calls, only a spent budget makes anything fail.
fn unspoken(_: Failure) -> Data {
    Data::text("the script is too large")
}

impl Drop for State<'_> {
    fn drop(&mut self) {
        // SAFETY: every state starts by restoring the arena.
        unsafe { self.arena.trim() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each run copies the image.
    #[test]
    fn the_additions_of_version_2_take_little_room() {
        let Vm { blank, blank_1, .. } = Vm::new().unwrap();
        assert!(blank.len() < blank_1.len() + 512, "{} against {}", blank.len(), blank_1.len());
    }

    #[test]
    fn a_probe_that_fails_names_both_results() {
        let probe = Probe { expression: "tostring(1/4)", expected: "0.2" };
        let error = Vm::new().unwrap().check(&probe).unwrap_err().to_string();
        assert!(error.contains("`tostring(1/4)` gives 0.25 here and 0.2 on other"), "{error}");
    }
}
