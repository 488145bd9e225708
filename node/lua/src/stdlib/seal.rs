//! Tables that scripts share, and so may read but not change.
//!
//! A script gets an empty proxy, whose metatable leads to the real table. The functions that ignore
//! metatables are guarded, to look through a proxy or to refuse it.

use crate::vm::{Index, Lua, Outcome, Raise, Type};

const READ_ONLY: &str = "Attempt to modify a readonly table";
/// The field of the registry that holds an empty proxy, which `getmetatable` gives for any proxy.
const BLANK: &str = "blank";

pub fn prepare(lua: Lua<'_>) {
    lua.push_table(0, 0);
    lua.push_copy(-1);
    lua.set_field(Lua::REGISTRY, BLANK);
    lua.push_table(0, 0);
    attach(lua);
    lua.pop(1);
}

/// Replaces the table on top of the stack with a proxy for it.
pub fn seal(lua: Lua<'_>) {
    lua.push_table(0, 0);
    lua.insert(-2);
    attach(lua);
}

/// Pops a table, and makes the empty table below it its proxy.
pub fn attach(lua: Lua<'_>) {
    lua.push_copy(-2);
    lua.push_copy(-2);
    lua.set(Lua::REGISTRY);
    crate::convert::wrap(lua, "__index");
    lua.push_native(|lua| Err(lua.error(READ_ONLY)), 0);
    lua.set_field(-2, "__newindex");
    lua.push_field(Lua::REGISTRY, BLANK);
    lua.set_field(-2, "__metatable");
    lua.set_metatable(-2);
}

/// Makes it an error to read a missing field of the table on top of the stack.
pub fn forbid_missing(lua: Lua<'_>) {
    lua.push_native(|lua| Err(missing_field(lua)), 0);
    crate::convert::wrap(lua, "__index");
    lua.set_metatable(-2);
}

fn missing_field(lua: Lua<'_>) -> Raise {
    match lua.bytes(2) {
        Some(name) => lua.error(
            [b"Script attempted to access nonexistent global variable '", name, b"'"].concat(),
        ),
        None => lua.error("Second argument to luaProtectedTableError must be a string or number"),
    }
}

/// If the value is a proxy, pushes its table.
#[inline]
pub fn push_real(lua: Lua<'_>, index: Index) -> bool {
    if lua.kind(index) != Type::Table || !lua.has_metatable(index) {
        return false;
    }
    lua.push_copy(index);
    lua.get(Lua::REGISTRY) == Type::Table || {
        lua.pop(1);
        false
    }
}

/// Guards a function that reads its first argument, and does not return it.
pub fn look_through(lua: Lua<'_>) -> Outcome {
    if push_real(lua, 1) {
        lua.replace(1);
    }
    Ok(())
}

/// Guards a function that changes its first argument.
pub fn refuse(lua: Lua<'_>) -> Outcome {
    if push_real(lua, 1) { Err(lua.bare_error(READ_ONLY)) } else { Ok(()) }
}

/// Its upvalues are Lua's own `next`, and the guarded one.
pub fn pairs(lua: Lua<'_>) -> Outcome<i32> {
    lua.expect(1, Type::Table)?;
    lua.push_copy(Lua::upvalue(if lua.has_metatable(1) { 2 } else { 1 }));
    lua.push_copy(1);
    lua.push_nil();
    Ok(3)
}
