//! What replaces or guards the functions of Lua's own library.

use crate::vm::{Lua, Outcome, Raise, Type};

/// What a C function may return. Lua's `unpack` overflows while it checks this (CVE-2025-46817).
const MAX_RESULTS: i64 = 8000;
const RANDOM_MAX: u64 = i32::MAX as u64;

/// An argument that Lua's own function will take as a C `int`; `None` if it is not one.
fn c_int(lua: Lua<'_>, index: i32) -> Outcome<Option<i64>> {
    let number = lua.expect_number(index)?;
    Ok((f64::from(i32::MIN)..=f64::from(i32::MAX)).contains(&number).then_some(number as i64))
}

pub fn guard_unpack(lua: Lua<'_>) -> Outcome {
    lua.expect(1, Type::Table)?;
    let first = if lua.is_absent(2) { Some(1) } else { c_int(lua, 2)? };
    let last = if lua.is_absent(3) { Some(lua.len(1) as i64) } else { c_int(lua, 3)? };
    match first.zip(last) {
        Some((first, last)) if last - first < MAX_RESULTS && last <= i32::MAX.into() => Ok(()),
        _ => Err(lua.error("too many results to unpack")),
    }
}

/// Lua would move every position from a negative one up, and no hook could stop it.
pub fn guard_insert(lua: Lua<'_>) -> Outcome {
    super::seal::refuse(lua)?;
    if lua.top() == 3 && c_int(lua, 2)?.is_none_or(|position| position < -MAX_RESULTS) {
        return Err(lua.bad_argument(2, "position out of bounds"));
    }
    Ok(())
}

/// Lua would fill the memory before it failed, or copy nothing for seconds.
pub fn guard_rep(lua: Lua<'_>) -> Outcome {
    let len = lua.expect_bytes(1)?.len();
    let count = lua.expect_integer(2)?.max(0) as usize;
    if len == 0 {
        lua.push_number(0);
        lua.replace(2);
    }
    lua.check_memory(len.saturating_mul(count))
}

pub fn guard_collector(lua: Lua<'_>) -> Outcome {
    let only_runs =
        lua.is_absent(1) || matches!(lua.string(1), Some(b"count" | b"collect" | b"step"));
    lua.host(|host| host.touched_collector |= !only_runs);
    lua.poll()
}

/// Gives a command's error as its text, as scripts from before Redis 7 expect.
pub fn pcall(lua: Lua<'_>) -> Outcome<i32> {
    if lua.top() == 0 {
        lua.push_nil();
    }
    lua.push_bool(true);
    lua.insert(1);
    if lua.call(lua.top() - 2, None, 0).is_ok() {
        return Ok(lua.top());
    }
    if lua.kind(2) == Type::Table && matches!(lua.push_field(2, "err"), Type::String | Type::Number)
    {
        lua.replace(2);
    }
    lua.set_top(2);
    lua.push_bool(false);
    lua.replace(1);
    Ok(2)
}

pub fn loadstring(lua: Lua<'_>) -> Outcome<i32> {
    let source = lua.expect_bytes(1)?;
    compile(lua, source, source)
}

/// Reads the whole source first, since no Lua code may run while the compiler does.
pub fn load(lua: Lua<'_>) -> Outcome<i32> {
    lua.expect(1, Type::Function)?;
    lua.set_top(2);
    let mut source = Vec::new();
    loop {
        lua.step(source.len())?;
        lua.push_copy(1);
        if lua.call(0, Some(1), 0).is_err() {
            return Ok(failure(lua));
        }
        match lua.bytes(-1) {
            None if lua.kind(-1) != Type::Nil => {
                lua.error("reader function must return a string");
                return Ok(failure(lua));
            }
            None | Some([]) => return compile(lua, &source, b"=(load)"),
            Some(piece) => source.extend(piece),
        }
        lua.pop(1);
    }
}

fn compile(lua: Lua<'_>, source: &[u8], default_name: &[u8]) -> Outcome<i32> {
    let name = if lua.is_absent(2) { default_name } else { lua.expect_bytes(2)? };
    Ok(if lua.compile(source, name).is_ok() { 1 } else { failure(lua) })
}

/// Returns nil, and the error on top of the stack.
fn failure(lua: Lua<'_>) -> i32 {
    lua.push_nil();
    lua.insert(-2);
    2
}

/// The generator is POSIX's `lrand48`, so that a seed gives the numbers that it gives in Redis.
pub fn random(lua: Lua<'_>) -> Outcome<i32> {
    let state = lua.host(|host| {
        let state = host.random.get_or_insert_with(|| fastrand::u64(..));
        *state = state.wrapping_mul(0x5_DEEC_E66D).wrapping_add(11) & ((1 << 48) - 1);
        *state
    });
    let fraction = ((state >> 17) % RANDOM_MAX) as f64 / RANDOM_MAX as f64;
    let bound = |index| Ok::<_, Raise>(f64::from(lua.expect_integer(index)? as i32));
    let (low, high) = match lua.top() {
        0 => {
            lua.push_number(fraction);
            return Ok(1);
        }
        1 => (1.0, bound(1)?),
        2 => (bound(1)?, bound(2)?),
        _ => return Err(lua.error("wrong number of arguments")),
    };
    if low > high {
        return Err(lua.bad_argument(lua.top(), "interval is empty"));
    }
    lua.push_number((fraction * (high - low + 1.0)).floor() + low);
    Ok(1)
}

pub fn randomseed(lua: Lua<'_>) -> Outcome<i32> {
    let seed = lua.expect_integer(1)? as u32;
    lua.host(|host| host.random = Some(u64::from(seed) << 16 | 0x330E));
    Ok(0)
}
