//! Compiles source text, and keeps it away from the known faults of Lua 5.1.5's compiler.

use std::ffi::{CString, c_int};

use mlua_sys as ffi;

use super::{Lua, Outcome, Raise};

/// The lexer's counters overflow on sources of gigabytes (CVE-2025-46819).
const MAX_SOURCE_BYTES: usize = 64 << 20;

impl Lua<'_> {
    /// Pushes a function, or the reason why there is none.
    pub fn compile(self, source: &[u8], name: &[u8]) -> Outcome {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(self.bare_error("the source is longer than 64 MB"));
        }
        if source.starts_with(b"\x1b") {
            return Err(self.bare_error("precompiled code is not accepted"));
        }
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        let name = CString::new(name).expect("the name ends before any zero");
        // SAFETY: loading is protected. The parser does not anchor the chunk's name
        // (CVE-2025-49844), so the collector is stopped meanwhile. A step is taken first, in case
        // a script allocates nowhere else.
        let status = unsafe {
            ffi::lua_gc(self.state, ffi::LUA_GCSTEP, (source.len() >> 10) as c_int);
            ffi::lua_gc(self.state, ffi::LUA_GCSTOP, 0);
            self.shared.in_lua.set(true);
            let status = ffi::luaL_loadbuffer(
                self.state,
                source.as_ptr().cast(),
                source.len(),
                name.as_ptr(),
            );
            self.shared.in_lua.set(false);
            ffi::lua_gc(self.state, ffi::LUA_GCRESTART, 0);
            status
        };
        if status == 0 { Ok(()) } else { Err(Raise::Value) }
    }
}
