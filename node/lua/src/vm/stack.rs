//! Lua's stack of values.
//!
//! Types are checked here. Callers keep the C interface's other rules, which Lua asserts in debug
//! builds: an index names a value that exists, more than [`ROOM`] pushes need [`Lua::reserve`],
//! and a string's bytes are used only while the string is on the stack.

use std::ffi::c_int;
use std::{ptr, slice};

use mlua_sys as ffi;

use super::{Outcome, Shared};

/// From 1 at the bottom, or from -1 at the top.
pub type Index = c_int;

/// The free places that a function starts with, and that `reserve` adds to any request.
const ROOM: c_int = 8;

#[derive(Clone, Copy)]
pub struct Lua<'a> {
    pub(super) state: *mut ffi::lua_State,
    pub(super) shared: &'a Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// Past the last argument.
    None,
    Nil,
    Boolean,
    Number,
    String,
    Table,
    Function,
    Thread,
    /// `cjson.null`, the only userdata.
    Null,
}

impl Type {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "no value",
            Self::Nil => "nil",
            Self::Boolean => "boolean",
            Self::Number => "number",
            Self::String => "string",
            Self::Table => "table",
            Self::Function => "function",
            Self::Thread => "thread",
            Self::Null => "userdata",
        }
    }
}

/// Calls a function of the C interface that runs no Lua code, and so can only fail to allocate.
macro_rules! api {
    ($lua:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the state is alive, its allocator does not refuse while Rust code runs, and the
        // rules at the top of this file hold.
        unsafe { ffi::$function($lua.state $(, $argument)*) }
    };
}

impl<'a> Lua<'a> {
    pub const GLOBALS: Index = ffi::LUA_GLOBALSINDEX;
    pub const REGISTRY: Index = ffi::LUA_REGISTRYINDEX;

    #[inline]
    pub fn top(self) -> Index {
        api!(self.lua_gettop())
    }

    #[inline]
    pub fn set_top(self, top: Index) {
        api!(self.lua_settop(top))
    }

    #[inline]
    pub fn pop(self, count: i32) {
        self.set_top(-1 - count);
    }

    /// False if the stack cannot take that many more values.
    #[inline]
    pub fn reserve(self, count: usize) -> bool {
        count < 1 << 20 && api!(self.lua_checkstack(count as c_int + ROOM)) != 0
    }

    /// Moves the top value to `index`, and those from there on up.
    pub fn insert(self, index: Index) {
        api!(self.lua_insert(index))
    }

    /// Moves the top value over the one at `index`.
    #[inline]
    pub fn replace(self, index: Index) {
        api!(self.lua_replace(index))
    }

    #[inline]
    pub fn kind(self, index: Index) -> Type {
        match api!(self.lua_type(index)) {
            ffi::LUA_TNONE => Type::None,
            ffi::LUA_TNIL => Type::Nil,
            ffi::LUA_TBOOLEAN => Type::Boolean,
            ffi::LUA_TNUMBER => Type::Number,
            ffi::LUA_TSTRING => Type::String,
            ffi::LUA_TTABLE => Type::Table,
            ffi::LUA_TFUNCTION => Type::Function,
            ffi::LUA_TTHREAD => Type::Thread,
            _ => Type::Null,
        }
    }

    #[inline]
    pub fn is_absent(self, index: Index) -> bool {
        matches!(self.kind(index), Type::None | Type::Nil)
    }

    /// What `#` gives for a table.
    #[inline]
    pub fn len(self, table: Index) -> usize {
        self.assert_table(table);
        api!(self.lua_objlen(table))
    }

    #[inline]
    pub fn is_true(self, index: Index) -> bool {
        api!(self.lua_toboolean(index)) != 0
    }

    /// A number, or a string that reads as one.
    #[inline]
    pub fn number(self, index: Index) -> Option<f64> {
        let number = api!(self.lua_tonumber(index));
        (number != 0.0 || api!(self.lua_isnumber(index)) != 0).then_some(number)
    }

    /// The value, if it is a key that an array could have.
    #[inline]
    pub fn position_at(self, index: Index) -> Option<f64> {
        let number = (self.kind(index) == Type::Number).then(|| self.number(index))??;
        (number >= 1.0 && number.fract() == 0.0).then_some(number)
    }

    /// A string, or a number, which this turns into one in place.
    #[inline]
    pub fn bytes(self, index: Index) -> Option<&'a [u8]> {
        let mut len = 0;
        let start = api!(self.lua_tolstring(index, &mut len));
        // SAFETY: Lua's strings neither move nor change.
        (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start.cast(), len) })
    }

    #[inline]
    pub fn string(self, index: Index) -> Option<&'a [u8]> {
        if self.kind(index) == Type::String { self.bytes(index) } else { None }
    }

    #[inline]
    pub fn expect(self, index: Index, kind: Type) -> Outcome {
        if self.kind(index) == kind { Ok(()) } else { Err(self.wrong_type(index, kind.name())) }
    }

    #[inline]
    pub fn expect_bytes(self, index: Index) -> Outcome<&'a [u8]> {
        self.bytes(index).ok_or_else(|| self.wrong_type(index, "string"))
    }

    #[inline]
    pub fn expect_number(self, index: Index) -> Outcome<f64> {
        self.number(index).ok_or_else(|| self.wrong_type(index, "number"))
    }

    pub fn expect_integer(self, index: Index) -> Outcome<i64> {
        self.expect_number(index).map(|number| number as i64)
    }

    pub fn integer_or(self, index: Index, default: i64) -> Outcome<i64> {
        if self.is_absent(index) { Ok(default) } else { self.expect_integer(index) }
    }

    #[inline]
    pub fn push_nil(self) {
        api!(self.lua_pushnil())
    }

    pub fn push_null(self) {
        api!(self.lua_pushlightuserdata(ptr::null_mut()))
    }

    #[inline]
    pub fn push_bool(self, value: bool) {
        api!(self.lua_pushboolean(value.into()))
    }

    #[inline]
    pub fn push_number(self, value: impl Into<f64>) {
        api!(self.lua_pushnumber(value.into()))
    }

    #[inline]
    pub fn push_bytes(self, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        let start = if value.is_empty() { c"".as_ptr() } else { value.as_ptr().cast() };
        api!(self.lua_pushlstring_(start, value.len()))
    }

    #[inline]
    pub fn push_copy(self, index: Index) {
        api!(self.lua_pushvalue(index))
    }

    /// The sizes are hints.
    #[inline]
    pub fn push_table(self, elements: usize, fields: usize) {
        let [elements, fields] = [elements, fields].map(|size| size.min(1 << 20) as c_int);
        api!(self.lua_createtable(elements, fields))
    }

    #[inline]
    pub fn push_list(self, values: &[&[u8]]) {
        self.push_table(values.len(), 0);
        for (position, value) in (1..).zip(values) {
            self.push_bytes(value);
            api!(self.lua_rawseti_(-2, position));
        }
    }

    /// Replaces the key on top of the stack with its value.
    #[inline]
    pub fn get(self, table: Index) -> Type {
        self.assert_table(table);
        api!(self.lua_rawget_(table));
        self.kind(-1)
    }

    #[inline]
    pub fn push_element(self, table: Index, position: i32) -> Type {
        self.assert_table(table);
        api!(self.lua_rawgeti_(table, position));
        self.kind(-1)
    }

    #[inline]
    pub fn push_field(self, table: Index, name: &str) -> Type {
        self.push_bytes(name);
        self.get(below_one_more(table))
    }

    /// Pops a key and a value into the table. False if the key is nil or NaN, which none can hold.
    #[inline]
    pub fn set(self, table: Index) -> bool {
        self.assert_table(table);
        let is_key = match self.kind(-2) {
            Type::Number => self.number(-2).is_some_and(|key| !key.is_nan()),
            kind => kind != Type::Nil,
        };
        if is_key {
            api!(self.lua_rawset(table))
        } else {
            self.pop(2)
        }
        is_key
    }

    /// Pops a value into the table.
    #[inline]
    pub fn set_element(self, table: Index, position: i32) {
        self.assert_table(table);
        api!(self.lua_rawseti_(table, position))
    }

    /// Pops a value into the table.
    pub fn set_field(self, table: Index, name: &str) {
        self.push_bytes(name);
        self.insert(-2);
        self.set(below_one_more(table));
    }

    /// Calls `visit` with each key and value on top of the stack, where it must leave the key as
    /// it is. It must not change the table.
    #[inline]
    pub fn for_each(self, table: Index, mut visit: impl FnMut() -> Outcome) -> Outcome {
        self.assert_table(table);
        self.push_nil();
        let key = self.top();
        while api!(self.lua_next(below_one_more(table))) != 0 {
            visit()?;
            self.set_top(key);
        }
        Ok(())
    }

    #[inline]
    pub fn has_metatable(self, index: Index) -> bool {
        self.push_metatable(index) && {
            self.pop(1);
            true
        }
    }

    /// False, with nothing pushed, if the value has none.
    #[inline]
    pub fn push_metatable(self, index: Index) -> bool {
        api!(self.lua_getmetatable(index)) != 0
    }

    /// Pops a table, which becomes the metatable.
    pub fn set_metatable(self, table: Index) {
        self.assert_table(-1);
        api!(self.lua_setmetatable(table));
    }

    /// Pops a value into the registry, and returns its position there.
    pub fn keep(self) -> i32 {
        api!(self.luaL_ref(Self::REGISTRY))
    }

    #[inline]
    pub fn push_kept(self, position: i32) {
        api!(self.lua_rawgeti_(Self::REGISTRY, position))
    }

    pub fn release(self, position: i32) {
        api!(self.luaL_unref(Self::REGISTRY, position))
    }

    #[inline]
    fn assert_table(self, index: Index) {
        assert!(api!(self.lua_type(index)) == ffi::LUA_TTABLE);
    }
}

/// The index of the same value after a push.
#[inline]
fn below_one_more(index: Index) -> Index {
    if index < 0 && index > Lua::REGISTRY { index - 1 } else { index }
}
