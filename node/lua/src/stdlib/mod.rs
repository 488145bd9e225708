//! Everything that a script can reach.

mod base;
mod bit;
mod json;
mod msgpack;
mod pattern;
mod redis;
mod register;
mod seal;
mod structs;

use crate::slow::Kind;
use crate::vm::{Guard, Lua, Native};

/// Pushes a library's table.
type Push = fn(Lua<'_>);

/// Lua's own globals that are safe as they are, or once they are guarded below.
const KEPT: &[&str] = &[
    "_VERSION",
    "assert",
    "collectgarbage",
    "error",
    "gcinfo",
    "getmetatable",
    "ipairs",
    "next",
    "rawequal",
    "rawget",
    "rawset",
    "select",
    "setmetatable",
    "tonumber",
    "tostring",
    "type",
    "unpack",
    "xpcall",
];

/// Pushes the table of globals behind a running script, then the one behind a library that is
/// loading. The state's own globals become a proxy for the first.
pub fn install(lua: Lua<'_>, kind: Kind) {
    seal::prepare(lua);
    push_globals(lua, kind);
    push_loading_globals(lua);
    lua.push_table(0, 0);
    lua.push_copy(-1);
    lua.set_field(-4, "_G");
    lua.push_copy(-3);
    seal::attach(lua);
    lua.replace(Lua::GLOBALS);
}

/// Makes the table at `index` the one that scripts see as their globals.
pub fn switch_globals(lua: Lua<'_>, index: i32) {
    assert!(lua.push_metatable(Lua::GLOBALS));
    lua.push_copy(index);
    lua.set_field(-2, "__index");
    lua.pop(1);
}

fn push_globals(lua: Lua<'_>, kind: Kind) {
    lua.push_table(0, 64);
    for name in KEPT {
        lua.push_field(Lua::GLOBALS, name);
        lua.set_field(-2, name);
    }
    lua.push_field(-1, "next");
    lua.insert(-2);
    guard(
        lua,
        &[
            ("collectgarbage", base::guard_collector),
            ("next", seal::look_through),
            ("rawget", seal::look_through),
            ("rawset", seal::refuse),
            ("setmetatable", seal::refuse),
            ("unpack", base::guard_unpack),
        ],
    );
    lua.insert(-2);
    lua.push_field(-2, "next");
    lua.push_native(seal::pairs, 2);
    lua.set_field(-2, "pairs");
    add(lua, &[("pcall", base::pcall), ("load", base::load), ("loadstring", base::loadstring)]);

    let libraries: &[(&str, Push)] = &[
        ("bit", bit::push),
        ("cjson", json::push),
        ("cmsgpack", msgpack::push),
        ("coroutine", push_coroutine),
        ("struct", structs::push),
        ("math", push_math),
        ("os", push_os),
        ("string", push_string),
        ("table", push_table),
    ];
    for (name, push) in libraries {
        push(lua);
        seal::seal(lua);
        lua.set_field(-2, name);
    }
    redis::push(lua, kind);
    add_server(lua);
    seal::forbid_missing(lua);
}

fn push_loading_globals(lua: Lua<'_>) {
    lua.push_table(0, 2);
    redis::push_common(lua);
    add(lua, &[("register_function", register::register_function)]);
    seal::forbid_missing(lua);
    add_server(lua);
    seal::forbid_missing(lua);
}

/// Pops a table into the one below it, under both of its names.
fn add_server(lua: Lua<'_>) {
    seal::seal(lua);
    lua.push_copy(-1);
    lua.set_field(-3, "server");
    lua.set_field(-2, "redis");
}

fn push_coroutine(lua: Lua<'_>) {
    lua.push_field(Lua::GLOBALS, "coroutine");
    // Each coroutine counts its instructions from zero, so many short ones would never be polled.
    guard(lua, &[("create", |lua| lua.poll()), ("wrap", |lua| lua.poll())]);
}

fn push_math(lua: Lua<'_>) {
    lua.push_field(Lua::GLOBALS, "math");
    add(lua, &[("random", base::random), ("randomseed", base::randomseed)]);
}

fn push_os(lua: Lua<'_>) {
    lua.push_field(Lua::GLOBALS, "os");
    lua.push_field(-1, "clock");
    lua.replace(-2);
    crate::convert::wrap(lua, "clock");
}

fn push_string(lua: Lua<'_>) {
    lua.push_bytes("");
    assert!(lua.push_metatable(-1));
    // `getmetatable` gives scripts a read-only likeness of it.
    lua.push_field(Lua::GLOBALS, "string");
    seal::seal(lua);
    crate::convert::wrap(lua, "__index");
    seal::seal(lua);
    lua.set_field(-2, "__metatable");
    lua.pop(2);
    lua.push_field(Lua::GLOBALS, "string");
    guard(lua, &[("rep", base::guard_rep)]);
    pattern::add(lua);
}

fn push_table(lua: Lua<'_>) {
    lua.push_field(Lua::GLOBALS, "table");
    guard(lua, &[("insert", base::guard_insert), ("foreach", seal::look_through)]);
}

/// Adds functions to the table on top of the stack.
fn add(lua: Lua<'_>, functions: &[(&str, Native)]) {
    for &(name, native) in functions {
        lua.push_native(native, 0);
        lua.set_field(-2, name);
    }
}

fn add_texts(lua: Lua<'_>, texts: &[(&str, &str)]) {
    for (name, text) in texts {
        lua.push_bytes(text);
        lua.set_field(-2, name);
    }
}

/// Guards functions of the table on top of the stack.
fn guard(lua: Lua<'_>, guards: &[(&str, Guard)]) {
    for &(name, guard) in guards {
        lua.push_field(-1, name);
        lua.guard(guard);
        lua.set_field(-2, name);
    }
}
