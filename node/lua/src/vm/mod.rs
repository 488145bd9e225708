//! A Lua 5.1 state, driven through its C interface. All of the crate's `unsafe` is in this module.
//!
//! Lua reports errors with `longjmp`, which must not pass over a Rust frame that owns anything.
//! So while Rust code runs, nothing that it calls can raise one: the allocator does not refuse,
//! tables are accessed raw, scripts cannot have finalizers, and Lua code is called only in
//! protected mode. A [`Native`] returns a [`Raise`], and [`entry`] raises it once that has ended.
#![allow(unsafe_code)]

mod compile;
mod entry;
mod memory;
mod stack;

use std::cell::Cell;
use std::ptr::{self, NonNull};

pub use entry::{Guard, Native, Raise};
use mlua_sys as ffi;
pub use stack::{Index, Lua, Type};

use crate::host::Host;

pub type Outcome<T = ()> = Result<T, Raise>;

/// How many instructions run between two looks at the clock.
const POLL_INSTRUCTIONS: i32 = 10_000;
/// The same for the steps of a loop in a library function.
const POLL_STEPS: u32 = 4096;

/// What every coroutine of a state can reach, as its allocator's argument.
#[derive(Default)]
struct Shared {
    used_bytes: Cell<usize>,
    limit_bytes: Cell<usize>,
    /// Lua's own code is running, so the allocator may refuse.
    in_lua: Cell<bool>,
    steps: Cell<u32>,
    /// Empty while it is borrowed, and between jobs.
    host: Cell<Option<NonNull<Host<'static, 'static>>>>,
}

pub struct Vm {
    state: NonNull<ffi::lua_State>,
    shared: NonNull<Shared>,
}

// SAFETY: a state has no tie to a thread, and is reached only through its one `Vm`.
unsafe impl Send for Vm {}

impl Vm {
    /// A state whose globals hold the parts of Lua's library that have no access to the system.
    pub fn new() -> Self {
        let shared = NonNull::from(Box::leak(Box::new(Shared {
            limit_bytes: Cell::new(usize::MAX),
            ..Shared::default()
        })));
        // SAFETY: `shared` lives until `drop`. The allocator does not refuse, so nothing fails.
        unsafe {
            let state = ffi::lua_newstate(memory::allocate, shared.as_ptr().cast());
            for open in [
                ffi::luaopen_base,
                ffi::luaopen_table,
                ffi::luaopen_string,
                ffi::luaopen_math,
                ffi::luaopen_os,
            ] {
                ffi::lua_pushcfunction(state, open);
                ffi::lua_call(state, 0, 0);
            }
            ffi::lua_sethook(state, Some(entry::hook), ffi::LUA_MASKCOUNT, POLL_INSTRUCTIONS);
            Self { state: NonNull::new(state).expect("the allocator does not refuse"), shared }
        }
    }

    /// The main stack, on which no Lua code may run yet.
    pub fn lua(&self) -> Lua<'_> {
        // SAFETY: both pointers are valid for as long as `self` is.
        Lua { state: self.state.as_ptr(), shared: unsafe { self.shared.as_ref() } }
    }

    /// Lends `host` to the library functions that `work` causes to run.
    #[inline]
    pub fn enter<T>(&self, host: &mut Host<'_, '_>, work: impl FnOnce(Lua<'_>) -> T) -> T {
        let lua = self.lua();
        lua.shared.limit_bytes.set(host.memory_limit);
        lua.shared.host.set(NonNull::new(ptr::from_mut(host).cast()));
        let result = work(lua);
        lua.shared.host.set(None);
        result
    }

    pub fn used_bytes(&self) -> usize {
        self.lua().shared.used_bytes.get()
    }

    /// Frees all garbage, and undoes what a script may have done to the collector.
    pub fn collect(&self) {
        for (what, value) in
            [(ffi::LUA_GCSETPAUSE, 200), (ffi::LUA_GCSETSTEPMUL, 200), (ffi::LUA_GCCOLLECT, 0)]
        {
            // SAFETY: there are no finalizers, and the allocator does not refuse.
            unsafe { ffi::lua_gc(self.state.as_ptr(), what, value) };
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the state, and it is the last user of `shared`.
        unsafe {
            ffi::lua_close(self.state.as_ptr());
            drop(Box::from_raw(self.shared.as_ptr()));
        }
    }
}

impl Lua<'_> {
    /// `work` must not run Lua code, nor ask for the host again.
    #[inline]
    pub fn host<T>(self, work: impl FnOnce(&mut Host<'_, '_>) -> T) -> T {
        let mut host = self.shared.host.take().expect("a job is running");
        // SAFETY: `Vm::enter` holds the borrow, and the pointer is out of its cell meanwhile.
        // `work` takes any lifetimes, so it cannot mistake them for `'static`.
        let result = work(unsafe { host.as_mut() });
        self.shared.host.set(Some(host));
        result
    }

    /// Ends the script if it has been killed or is out of time.
    pub fn poll(self) -> Outcome {
        if self.host(|host| host.may_go_on()) { Ok(()) } else { Err(Raise::Halt) }
    }

    /// Each step of a loop whose length a script chooses calls this, with the size of its buffer.
    #[inline]
    pub fn step(self, buffered_bytes: usize) -> Outcome {
        let steps = self.shared.steps.get().wrapping_add(1);
        self.shared.steps.set(steps);
        if steps.is_multiple_of(POLL_STEPS) {
            self.poll()?;
        }
        self.check_memory(buffered_bytes)
    }

    #[inline]
    pub fn check_memory(self, more_bytes: usize) -> Outcome {
        let needed = self.shared.used_bytes.get().saturating_add(more_bytes);
        if needed > self.shared.limit_bytes.get() { Err(Raise::Memory) } else { Ok(()) }
    }

    /// Calls the function below the top `arguments` values. If it fails, its error replaces them.
    /// `handler` is 0, or the index of a function that sees the error before the stack unwinds.
    #[inline]
    pub fn call(self, arguments: i32, results: Option<i32>, handler: Index) -> Outcome {
        assert!(self.top() > arguments);
        self.shared.in_lua.set(true);
        // SAFETY: the values are there, and the call is protected.
        let status = unsafe {
            ffi::lua_pcall(self.state, arguments, results.unwrap_or(ffi::LUA_MULTRET), handler)
        };
        self.shared.in_lua.set(false);
        match status {
            0 => Ok(()),
            ffi::LUA_ERRMEM => Err(Raise::Memory),
            _ => Err(Raise::Value),
        }
    }
}
