//! `redis.register_function`.

use super::redis::fail;
use crate::flags::ScriptFlags;
use crate::host::{Job, Signature};
use crate::library::{BAD_NAME, is_name};
use crate::vm::{Lua, Outcome, Type};

pub fn register_function(lua: Lua<'_>) -> Outcome<i32> {
    if !lua.host(|host| matches!(host.job, Job::Load { .. })) {
        return Err(fail(
            lua,
            "redis.register_function can only be called on FUNCTION LOAD command",
        ));
    }
    // Both forms leave the callback on top of the stack.
    let signature = match lua.top() {
        1 => named(lua)?,
        2 => positional(lua)?,
        _ => return Err(fail(lua, "wrong number of arguments to redis.register_function")),
    };
    if !is_name(&signature.name) {
        return Err(fail(lua, BAD_NAME));
    }
    lua.host(|host| {
        let Job::Load { functions, .. } = &mut host.job else { return Ok(0) };
        if functions.iter().any(|(other, _)| other.name == signature.name) {
            return Err(fail(lua, "Function already exists in the library"));
        }
        functions.push((signature, lua.keep()));
        Ok(0)
    })
}

fn positional(lua: Lua<'_>) -> Outcome<Signature> {
    let name = (lua.bytes(1))
        .ok_or_else(|| fail(lua, "first argument to redis.register_function must be a string"))?;
    if lua.kind(2) != Type::Function {
        return Err(fail(lua, "second argument to redis.register_function must be a function"));
    }
    Ok(Signature { name: name.into(), description: None, flags: ScriptFlags::empty() })
}

fn named(lua: Lua<'_>) -> Outcome<Signature> {
    if lua.kind(1) != Type::Table {
        return Err(fail(
            lua,
            "calling redis.register_function with a single argument is only applicable to Lua \
             table (representing named arguments).",
        ));
    }
    let wrong = |what: &str, expected: &str| {
        fail(lua, &format!("{what} given to redis.register_function {expected}"))
    };
    let text = |what| lua.bytes(-1).map(Vec::from).ok_or_else(|| wrong(what, "must be a string"));
    let (mut name, mut description, mut flags) = (None, None, ScriptFlags::empty());
    lua.push_nil();
    lua.for_each(1, || {
        if !matches!(lua.kind(-2), Type::String | Type::Number) {
            return Err(wrong("unknown key", "(named arguments must be strings)"));
        }
        match &lua.string(-2).unwrap_or_default().to_ascii_lowercase()[..] {
            b"function_name" => name = Some(text("function_name argument")?),
            b"description" => description = Some(text("description argument")?),
            b"callback" if lua.kind(-1) == Type::Function => lua.replace(2),
            b"callback" => return Err(wrong("callback argument", "must be a function")),
            b"flags" => flags = read_flags(lua)?,
            _ => return Err(fail(lua, "unknown argument given to redis.register_function")),
        }
        Ok(())
    })?;
    let name =
        name.ok_or_else(|| fail(lua, "redis.register_function must get a function name argument"))?;
    if lua.is_absent(2) {
        return Err(fail(lua, "redis.register_function must get a callback argument"));
    }
    Ok(Signature { name, description, flags })
}

fn read_flags(lua: Lua<'_>) -> Outcome<ScriptFlags> {
    if lua.kind(-1) != Type::Table {
        return Err(fail(
            lua,
            "flags argument to redis.register_function must be a table representing function flags",
        ));
    }
    let (mut flags, mut position) = (ScriptFlags::empty(), 1);
    while lua.push_element(-1, position) != Type::Nil {
        let flag = lua.bytes(-1).and_then(|name| ScriptFlags::named(&name.to_ascii_lowercase()));
        flags |= flag.ok_or_else(|| fail(lua, "unknown flag given"))?;
        lua.pop(1);
        position += 1;
    }
    Ok(flags)
}
