//! Lets Lua call functions that are written in safe Rust.
//!
//! Lua raises an error by jumping over the frames between. So while Rust code is on the stack,
//! allocation does not fail, Lua code is called only under protection, and nothing else that could
//! raise is called at all. The error is raised once that code has returned.

#![allow(unsafe_code, reason = "it calls Lua's C interface")]

mod data;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int};

use hedgerow_machine::memory::Gathered;
use mlua_sys::*;

pub(super) use self::data::{Data, Failure, Reference, Table};
use super::Run;
use super::arena::Heap;
use crate::budget::STEPS_MAX;
use crate::error::OUT_OF_MEMORY;
use crate::migration::follows_valkey;

const STEPS_PER_CALL: usize = 20;
const STEPS_PER_VALUE: usize = 8;
/// A copy of even a small table takes about 300 bytes.
const STEPS_PER_TABLE: usize = 100;
const BYTES_PER_STEP: usize = 8;
const MESSAGE_BYTES_MAX: usize = 4096;

/// More than one step of a copy needs.
const SPARE_SLOTS: c_int = 8;

pub(crate) type Results = Result<Vec<Data>, Failure>;
pub(crate) type Native = fn(&Call<'_>) -> Results;

/// The stack of a function that Lua has called. Arguments are numbered from 1.
pub(crate) struct Call<'a> {
    state: *mut lua_State,
    pub(super) run: &'a Run<'a>,
    pub(super) count: usize,
    /// The steps of this one call.
    spent: Cell<usize>,
    gathered: RefCell<Gathered>,
}

/// # Safety
/// `state` must be running in an arena.
pub(super) unsafe fn heap(state: *mut lua_State) -> *mut Heap {
    let mut heap = std::ptr::null_mut();
    // SAFETY: the caller says that the state is live.
    unsafe { lua_getallocf(state, &mut heap) };
    heap.cast()
}

/// # Safety
/// `state` must be running in an arena, and the result must not outlive the run.
pub(super) unsafe fn run<'a>(state: *mut lua_State) -> &'a Run<'a> {
    // SAFETY: a state runs only while its heap points to a run.
    unsafe { &*(*heap(state)).run.cast() }
}

impl<'a> Call<'a> {
    /// # Safety
    /// `state` must be running in an arena that does not fail, and outlive this.
    pub(super) unsafe fn new(state: *mut lua_State) -> Self {
        // SAFETY: as the caller says.
        unsafe {
            Self {
                state,
                run: run(state),
                count: lua_gettop(state) as usize,
                spent: Cell::new(0),
                gathered: RefCell::default(),
            }
        }
    }

    /// A script on a worker has no limit of steps, so each call has one, which bounds what it holds in memory.
    pub(super) fn spend(&self, steps: usize) -> Result<(), Failure> {
        self.spent.set(self.spent.get().saturating_add(steps));
        let outcome = self.run.budget.spend(steps);
        if self.spent.get() > STEPS_MAX {
            self.run
                .budget
                .refuse("OOM one call of the script handled too much, and it has changed nothing");
            return Err(Failure::Spent);
        }
        outcome.map_err(|_| Failure::Spent)
    }

    /// Asks for memory outside the arena, until the call returns.
    pub(super) fn gather(&self, bytes: usize) -> Result<(), Failure> {
        if !self.gathered.borrow_mut().add(bytes) {
            self.run.budget.refuse(OUT_OF_MEMORY);
            return Err(Failure::Spent);
        }
        Ok(())
    }

    /// Pays for a value that Rust code is about to hold.
    pub(super) fn spend_on_value(&self, bytes: usize) -> Result<(), Failure> {
        self.gather(2 * size_of::<Data>() + bytes)?;
        self.spend(STEPS_PER_VALUE + bytes / BYTES_PER_STEP)
    }

    pub(super) fn new_table(&self) -> Result<Box<Table>, Failure> {
        self.gather(size_of::<Table>())?;
        self.spend(STEPS_PER_TABLE).map(|()| Box::default())
    }

    fn make_room(&self) -> Result<(), Failure> {
        // SAFETY: this only allocates.
        let has_room = unsafe { lua_checkstack(self.state, SPARE_SLOTS) } != 0;
        has_room.then_some(()).ok_or_else(|| "stack overflow".into())
    }

    fn type_at(&self, number: usize) -> c_int {
        // SAFETY: the index is on the stack.
        if (1..=self.count).contains(&number) {
            unsafe { lua_type(self.state, number as c_int) }
        } else {
            LUA_TNONE
        }
    }

    pub(super) fn is_absent(&self, number: usize) -> bool {
        self.type_at(number) <= LUA_TNIL
    }

    pub(super) fn is_callable_or_table(&self, number: usize) -> bool {
        [LUA_TFUNCTION, LUA_TTABLE].contains(&self.type_at(number))
    }

    fn mismatch(&self, number: usize, wanted: &str) -> Failure {
        // SAFETY: types' names are static strings.
        let found = unsafe { CStr::from_ptr(lua_typename(self.state, self.type_at(number))) };
        Failure::Argument(number, format!("{wanted} expected, got {}", found.to_string_lossy()))
    }

    /// # Safety
    /// `index` must hold a string or a number, which must stay there while the result is used.
    unsafe fn text_at(&self, index: c_int) -> &'a [u8] {
        let mut len = 0;
        // SAFETY: Lua's strings never move or change.
        unsafe {
            std::slice::from_raw_parts(lua_tolstring(self.state, index, &mut len).cast(), len)
        }
    }

    /// A number becomes a string.
    pub(super) fn text(&self, number: usize) -> Result<&'a [u8], Failure> {
        match self.type_at(number) {
            // SAFETY: arguments stay on the stack.
            LUA_TSTRING | LUA_TNUMBER => Ok(unsafe { self.text_at(number as c_int) }),
            _ => Err(self.mismatch(number, "string")),
        }
    }

    /// A string may become a number.
    pub(super) fn number(&self, number: usize) -> Result<f64, Failure> {
        let index = number as c_int;
        // SAFETY: the index is on the stack.
        let found = unsafe {
            (!self.is_absent(number) && lua_isnumber(self.state, index) != 0)
                .then(|| lua_tonumber(self.state, index))
        };
        found.ok_or_else(|| self.mismatch(number, "number"))
    }

    pub(super) fn integer_or(&self, number: usize, default: i64) -> Result<i64, Failure> {
        if self.is_absent(number) { Ok(default) } else { Ok(self.number(number)? as i64) }
    }

    /// A copy, with up to `depth` levels of tables.
    pub(super) fn data(&self, number: usize, depth: usize) -> Result<Data, Failure> {
        // SAFETY: the index is on the stack.
        if self.is_absent(number) {
            Ok(Data::Nil)
        } else {
            unsafe { self.copy(number as c_int, depth) }
        }
    }

    /// An argument that is a string. It costs as much as its [copy](Self::data).
    pub(super) fn borrow_text(&self, number: usize) -> Result<Option<&'a [u8]>, Failure> {
        if self.type_at(number) != LUA_TSTRING {
            return Ok(None);
        }
        self.spend_on_value(0)?;
        self.spend_on_text(self.text(number)?).map(Some)
    }

    fn spend_on_text(&self, text: &'a [u8]) -> Result<&'a [u8], Failure> {
        self.gather(text.len())?;
        self.spend(text.len() / BYTES_PER_STEP).map(|()| text)
    }

    /// A closure's own value with this number, if it is a string.
    pub(super) fn own_text(&self, number: u8) -> &'a [u8] {
        let index = lua_upvalueindex(c_int::from(number) + 1);
        // SAFETY: any such index may be asked, and only numbers are ever replaced.
        unsafe {
            if lua_type(self.state, index) == LUA_TSTRING { self.text_at(index) } else { &[] }
        }
    }

    /// Likewise for a number, which `new` replaces. It is 0 if there is none.
    pub(super) fn own_count(&self, number: u8, new: Option<usize>) -> usize {
        let (state, index) = (self.state, lua_upvalueindex(c_int::from(number) + 1));
        // SAFETY: any such index may be asked, and a call starts with free slots.
        unsafe {
            if let Some(new) = new.filter(|_| lua_type(state, index) == LUA_TNUMBER) {
                lua_pushnumber(state, new as f64);
                lua_replace(state, index);
            }
            lua_tonumber(state, index) as usize
        }
    }

    /// # Safety
    /// `index` must be positive, and on the stack.
    pub(super) unsafe fn copy(&self, index: c_int, depth: usize) -> Result<Data, Failure> {
        let state = self.state;
        self.spend_on_value(0)?;
        // SAFETY: each value is read as the type that it has.
        Ok(unsafe {
            match lua_type(state, index) {
                LUA_TNIL => Data::Nil,
                LUA_TBOOLEAN => Data::Bool(lua_toboolean(state, index) != 0),
                LUA_TNUMBER => Data::Number(lua_tonumber(state, index)),
                LUA_TSTRING => Data::text(self.spend_on_text(self.text_at(index))?),
                LUA_TTABLE if depth == 0 => Data::TooDeep,
                LUA_TTABLE => Data::Table(self.copy_table(index, depth - 1)?),
                LUA_TFUNCTION => {
                    self.make_room()?;
                    lua_pushvalue(state, index);
                    Data::Function(Reference(luaL_ref(state, LUA_REGISTRYINDEX)))
                }
                LUA_TTHREAD => Data::Coroutine,
                _ => Data::Null,
            }
        })
    }

    /// # Safety
    /// Likewise, and it must hold a table.
    unsafe fn copy_table(&self, index: c_int, depth: usize) -> Result<Box<Table>, Failure> {
        let (state, mut table) = (self.state, self.new_table()?);
        self.make_room()?;
        // SAFETY: there is room for a key and a value, and raw access raises nothing.
        unsafe {
            let first = lua_gettop(state) + 1;
            while lua_rawgeti(state, index, table.items.len() as lua_Integer + 1) != LUA_TNIL {
                table.items.push(self.copy(first, depth)?);
                lua_pop(state, 1);
            }
            while lua_next(state, index) != 0 {
                let key = self.copy(first, depth)?;
                if !matches!(key, Data::Number(at) if at.fract() == 0.0 && at >= 1.0 && at <= table.items.len() as f64)
                {
                    table.pairs.push((key, self.copy(first + 1, depth)?));
                }
                lua_pop(state, 1);
            }
        }
        Ok(table)
    }

    fn prepare_push(&self) -> Result<(), Failure> {
        self.spend(1)?;
        self.make_room()
    }

    pub(super) fn push_text(&self, text: &[u8]) -> Result<(), Failure> {
        self.prepare_push()?;
        // SAFETY: there is room, and it only allocates.
        unsafe { lua_pushlstring_(self.state, text.as_ptr().cast(), text.len()) };
        Ok(())
    }

    /// Pushes an array of strings, as [`push`](Self::push) would a copy of them.
    pub(super) fn push_texts(&self, texts: &[&[u8]]) -> Result<(), Failure> {
        self.prepare_push()?;
        // SAFETY: there is room for the table, which lies below each string in turn.
        unsafe {
            lua_createtable(self.state, texts.len() as c_int, 0);
            for (text, at) in texts.iter().zip(1..) {
                self.push_text(text)?;
                lua_rawseti_(self.state, -2, at);
            }
        }
        Ok(())
    }

    pub(super) fn push(&self, data: &Data) -> Result<(), Failure> {
        let state = self.state;
        self.prepare_push()?;
        // SAFETY: there is room, and these only allocate.
        unsafe {
            match data {
                Data::Nil | Data::Coroutine | Data::TooDeep => lua_pushnil(state),
                Data::Bool(it) => lua_pushboolean(state, (*it).into()),
                Data::Number(it) => lua_pushnumber(state, *it),
                Data::Text(it) => lua_pushlstring_(state, it.as_ptr().cast(), it.len()),
                Data::Table(it) => self.push_table(it)?,
                Data::Null => lua_pushlightuserdata(state, std::ptr::null_mut()),
                Data::Function(it) => lua_rawgeti_(state, LUA_REGISTRYINDEX, it.0),
                Data::Closure(native, own) => {
                    lua_pushlightuserdata(state, *native as *mut _);
                    own.items.iter().try_for_each(|it| self.push(it))?;
                    lua_pushcclosure(state, enter, 1 + own.items.len() as c_int);
                }
            }
        }
        Ok(())
    }

    fn push_table(&self, Table { items, pairs }: &Table) -> Result<(), Failure> {
        // Lua's length of a table with holes depends on how it grew.
        let solid = items.iter().take_while(|it| !matches!(it, Data::Nil)).count();
        let reserved = if solid == items.len() { solid as c_int } else { 0 };
        // SAFETY: there is room for the table, and no key that Lua refuses is set.
        unsafe {
            lua_createtable(self.state, reserved, 0);
            for (item, at) in items.iter().zip(1..) {
                self.push(item)?;
                lua_rawseti_(self.state, -2, at);
            }
            for (key, value) in pairs {
                match key {
                    Data::Nil | Data::Coroutine | Data::TooDeep => {
                        return Err("table index is nil".into());
                    }
                    Data::Number(it) if it.is_nan() => return Err("table index is NaN".into()),
                    _ => self.push(key).and_then(|()| self.push(value))?,
                }
                lua_rawset(self.state, -3);
            }
        }
        Ok(())
    }

    /// Calls what is below `args` values on the stack, which one result or the error then replaces.
    ///
    /// # Safety
    /// They must be there, and `handler` must be 0 or a function's index.
    pub(super) unsafe fn protect(&self, args: usize, handler: c_int) -> Result<(), Failure> {
        // SAFETY: any jump ends in `lua_pcall`.
        let status = unsafe {
            (*heap(self.state)).may_fail = true;
            let status = lua_pcall(self.state, args as c_int, 1, handler);
            (*heap(self.state)).may_fail = false;
            status
        };
        (status == LUA_OK).then_some(()).ok_or(Failure::Raised)
    }

    /// Calls the argument with this number, or if it is a table, looks the first of `args` up.
    pub(super) fn apply(&self, number: usize, args: &[Data]) -> Result<Data, Failure> {
        assert!(self.is_callable_or_table(number));
        let (state, is_table) = (self.state, self.type_at(number) == LUA_TTABLE);
        self.make_room()?;
        // SAFETY: there is room, and the function and its arguments are pushed before the call.
        unsafe {
            if is_table {
                lua_pushcfunction(state, look_up);
            }
            lua_pushvalue(state, number as c_int);
            args.iter().try_for_each(|it| self.push(it))?;
            self.protect(args.len() + usize::from(is_table), 0)?;
            let result = self.copy(lua_gettop(state), 0);
            lua_pop(state, 1);
            result
        }
    }

    /// Leaves the error on top of the stack, and returns what must be added to it.
    fn stage(&self, failure: Failure) -> Blame {
        let clipped =
            |text: String| Data::text(&text.as_bytes()[..text.len().min(MESSAGE_BYTES_MAX)]);
        let (error, blame) = match failure {
            Failure::Raised => return Blame::Nobody,
            Failure::Spent => (Data::Nil, Blame::Nobody),
            Failure::Value(value) => (value, Blame::Nobody),
            Failure::Message(text) => (clipped(text), Blame::Caller),
            Failure::Argument(number, text) => (clipped(text), Blame::Argument(number as c_int)),
        };
        // SAFETY: nothing borrows from the stack any more, and an empty one has room.
        unsafe {
            lua_settop(self.state, 0);
            self.push(&error).map(|()| blame).unwrap_or_else(|_| {
                lua_settop(self.state, 1);
                Blame::Nobody
            })
        }
    }
}

/// Whom the text of an error names as its cause.
#[derive(Clone, Copy)]
enum Blame {
    Nobody,
    Caller,
    Argument(c_int),
}

/// Where Lua enters every [`Native`], which is its closure's first value.
unsafe extern "C-unwind" fn enter(state: *mut lua_State) -> c_int {
    // SAFETY: only `push` makes these closures, and all that has a destructor is gone before
    // anything is raised.
    unsafe {
        (*heap(state)).may_fail = false;
        let outcome = {
            let native: Native = std::mem::transmute(lua_touserdata(state, lua_upvalueindex(1)));
            let call = Call::new(state);
            call.run.meter.charge(call.run.budget);
            let push = |results: Vec<Data>| {
                // The arguments may have filled the stack.
                if follows_valkey(call.run.budget.version()) {
                    lua_settop(state, 0);
                }
                results.iter().try_for_each(|it| call.push(it)).map(|()| results.len())
            };
            call.spend(STEPS_PER_CALL)
                .and_then(|()| native(&call))
                .and_then(push)
                .map_err(|it| call.stage(it))
        };
        (*heap(state)).may_fail = true;
        match outcome {
            Ok(count) => count as c_int,
            Err(Blame::Nobody) => lua_error(state),
            Err(Blame::Caller) => luaL_error(state, c"%s".as_ptr(), lua_tostring(state, -1)),
            Err(Blame::Argument(number)) => luaL_argerror(state, number, lua_tostring(state, -1)),
        }
    }
}

unsafe extern "C-unwind" fn look_up(state: *mut lua_State) -> c_int {
    // SAFETY: this frame has nothing to drop.
    unsafe {
        lua_settop(state, 2);
        lua_gettable_(state, 1);
    }
    1
}
