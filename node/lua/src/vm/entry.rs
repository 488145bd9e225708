//! The ways from Lua into Rust. Errors are raised only here, from frames that own nothing.

use std::ffi::{CStr, c_int, c_void};
use std::{mem, ptr};

use mlua_sys as ffi;

use super::{Index, Lua, Outcome, Shared, Type};

/// A library function. It returns how many results it has pushed.
pub type Native = fn(Lua<'_>) -> Outcome<i32>;
/// Checks or changes the arguments of one of Lua's own functions, which runs next.
pub type Guard = fn(Lua<'_>) -> Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Raise {
    /// The error is the value on top of the stack.
    Value,
    /// The string on top of the stack says what is wrong with this argument.
    Argument(Index),
    Memory,
    /// The script ends, whatever it tries to catch. The host has the reason.
    Halt,
}

impl Lua<'_> {
    /// The top `upvalues` values become the function's; see [`Self::upvalue`].
    pub fn push_native(self, native: Native, upvalues: i32) {
        self.push_entry(call_native, native as *mut c_void, upvalues);
    }

    /// Puts a guard before the C function on top of the stack, which must have no upvalues.
    pub fn guard(self, guard: Guard) {
        // SAFETY: the index is valid, and a name is only returned for an upvalue that exists.
        let is_plain = unsafe {
            ffi::lua_iscfunction(self.state, -1) != 0
                && ffi::lua_getupvalue(self.state, -1, 1).is_null()
        };
        assert!(is_plain);
        self.push_entry(call_guarded, guard as *mut c_void, 1);
    }

    /// The index of the running native's upvalue, counted from 1.
    pub fn upvalue(number: i32) -> Index {
        ffi::lua_upvalueindex(number + 1)
    }

    fn push_entry(self, entry: ffi::lua_CFunction, function: *mut c_void, upvalues: i32) {
        assert!(self.top() >= upvalues);
        // SAFETY: the upvalues are there. Without the debug library, no script can change them.
        unsafe {
            ffi::lua_pushlightuserdata(self.state, function);
            ffi::lua_insert(self.state, -1 - upvalues);
            ffi::lua_pushcclosure(self.state, entry, 1 + upvalues);
        }
    }

    /// An error whose text starts with the place of the call, as those of Lua's library do.
    #[cold]
    pub fn error(self, text: impl AsRef<[u8]>) -> Raise {
        // SAFETY: this pushes a string, and the allocator does not refuse.
        unsafe { ffi::luaL_where(self.state, 1) };
        let text = [self.bytes(-1).unwrap_or_default(), text.as_ref()].concat();
        self.pop(1);
        self.bare_error(text)
    }

    #[cold]
    pub fn bare_error(self, text: impl AsRef<[u8]>) -> Raise {
        self.push_bytes(text);
        Raise::Value
    }

    #[cold]
    pub fn bad_argument(self, index: Index, text: impl AsRef<[u8]>) -> Raise {
        self.push_bytes(text);
        Raise::Argument(index)
    }

    #[cold]
    pub fn wrong_type(self, index: Index, expected: &str) -> Raise {
        self.bad_argument(index, format!("{expected} expected, got {}", self.kind(index).name()))
    }

    /// As `source:line`, for the function that is `level` calls up, or its caller if it is native.
    pub fn position(self, level: i32) -> Option<Vec<u8>> {
        let describe = |level| {
            // SAFETY: Lua fills in the record, whose strings live as long as the function.
            unsafe {
                let mut record: ffi::lua_Debug = mem::zeroed();
                if ffi::lua_getstack(self.state, level, &mut record) == 0 {
                    return None;
                }
                ffi::lua_getinfo(self.state, c"Sl".as_ptr(), &mut record);
                let source = CStr::from_ptr(record.source).to_bytes();
                let text = [source, format!(":{}", record.currentline).as_bytes()].concat();
                Some((text, CStr::from_ptr(record.what) == c"C"))
            }
        };
        match describe(level)? {
            (_, true) => describe(level + 1).map(|(text, _)| text),
            (text, false) => Some(text),
        }
    }
}

/// Runs Rust code on behalf of Lua, and raises its error.
///
/// # Safety
/// `state` is running protected code, and the caller's frame owns nothing.
#[inline(always)]
unsafe fn enter<T: Copy>(state: *mut ffi::lua_State, work: impl Fn(Lua<'_>) -> Outcome<T>) -> T {
    let mut shared = ptr::null_mut();
    // SAFETY: the allocator's argument is the state's `Shared`, which outlives it.
    let shared = unsafe {
        ffi::lua_getallocf(state, &mut shared);
        &*shared.cast::<Shared>()
    };
    let lua = Lua { state, shared };
    shared.in_lua.set(false);
    match work(lua).and_then(|done| lua.check_memory(0).map(|()| done)) {
        Ok(done) => {
            shared.in_lua.set(true);
            done
        }
        // SAFETY: `work` has returned, and the caller vouches for the rest.
        Err(error) => unsafe { raise(lua, error) },
    }
}

/// # Safety
/// As for [`enter`].
#[cold]
unsafe fn raise(lua: Lua<'_>, error: Raise) -> ! {
    if error == Raise::Halt {
        let position = lua.position(0);
        lua.host(|host| host.position = host.position.take().or(position));
    }
    assert!(matches!(error, Raise::Halt | Raise::Memory) || lua.kind(-1) != Type::None);
    lua.shared.in_lua.set(true);
    // SAFETY: the caller vouches for the jump, and the values that are needed have been pushed.
    unsafe {
        match error {
            Raise::Value => ffi::lua_error(lua.state),
            Raise::Argument(index) => {
                ffi::luaL_argerror(lua.state, index, ffi::lua_tostring(lua.state, -1));
            }
            Raise::Memory | Raise::Halt => {
                if error == Raise::Halt {
                    // Whatever catches this gets no further than one instruction.
                    ffi::lua_sethook(lua.state, Some(hook), ffi::LUA_MASKCOUNT, 1);
                }
                // A failed allocation is the one error that runs no `xpcall` handler. Called from
                // inside the hook, a handler could loop with the hook off.
                ffi::lua_newuserdata(lua.state, isize::MAX as usize);
            }
        }
    }
    unreachable!("Lua has raised an error")
}

pub(super) unsafe extern "C-unwind" fn hook(state: *mut ffi::lua_State, _: *mut ffi::lua_Debug) {
    // SAFETY: hooks run inside Lua code, which is always protected.
    unsafe { enter(state, |lua| lua.poll()) }
}

unsafe extern "C-unwind" fn call_native(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: `push_native` put a `Native` in the first upvalue.
    unsafe {
        let native = ffi::lua_touserdata(state, ffi::lua_upvalueindex(1));
        enter(state, mem::transmute::<*mut c_void, Native>(native))
    }
}

unsafe extern "C-unwind" fn call_guarded(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: `guard` put a `Guard` in the first upvalue, and a C function that uses no upvalues
    // in the second. That may raise an error, which passes only this frame.
    unsafe {
        let guard = ffi::lua_touserdata(state, ffi::lua_upvalueindex(1));
        enter(state, mem::transmute::<*mut c_void, Guard>(guard));
        ffi::lua_tocfunction(state, ffi::lua_upvalueindex(2)).map_or(0, |original| original(state))
    }
}
