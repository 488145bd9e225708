//! `string.find`, `match`, `gmatch` and `gsub`. Lua 5.1's own can overflow the thread's stack, and
//! can backtrack for years where no hook reaches them.

mod matcher;

use std::ops::Range;

use matcher::{Capture, Matcher};

use crate::vm::{Lua, Outcome, Type};

/// The field of the registry that holds a function for `table[key]` with metamethods.
const INDEXER: &str = "indexer";

/// Adds the functions to the table on top of the stack.
pub fn add(lua: Lua<'_>) {
    assert!(lua.compile(b"local table, key = ... return table[key]", b"=gsub").is_ok());
    lua.set_field(Lua::REGISTRY, INDEXER);
    super::add(
        lua,
        &[
            ("find", |lua| find(lua, true)),
            ("match", |lua| find(lua, false)),
            ("gmatch", gmatch),
            ("gfind", gmatch),
            ("gsub", gsub),
        ],
    );
}

fn find(lua: Lua<'_>, gives_positions: bool) -> Outcome<i32> {
    let (subject, pattern) = (lua.expect_bytes(1)?, lua.expect_bytes(2)?);
    let len = subject.len() as i64;
    let from = match lua.integer_or(3, 1)? {
        from_end @ ..0 => from_end.saturating_add(len).max(0),
        position => (position - 1).clamp(0, len),
    } as usize;
    let has_specials =
        || pattern.iter().take_while(|&&byte| byte != 0).any(|byte| b"^$*+?.([%-".contains(byte));
    let unanchored = pattern.strip_prefix(b"^");
    let mut matcher = Matcher::new(lua, subject, unanchored.unwrap_or(pattern));
    let found = if gives_positions && (lua.is_true(4) || !has_specials()) {
        memchr::memmem::find(&subject[from..], pattern)
            .map(|at| from + at..from + at + pattern.len())
    } else {
        matcher.search(from, unanchored.is_some())?
    };
    let Some(whole) = found else {
        lua.push_nil();
        return Ok(1);
    };
    if !gives_positions {
        return push_captures(lua, &matcher, &whole);
    }
    lua.push_number(whole.start as f64 + 1.0);
    lua.push_number(whole.end as f64);
    Ok(2 + if matcher.captures.is_empty() { 0 } else { push_captures(lua, &matcher, &whole)? })
}

fn gmatch(lua: Lua<'_>) -> Outcome<i32> {
    lua.expect_bytes(1)?;
    lua.expect_bytes(2)?;
    lua.set_top(2);
    lua.push_number(0);
    lua.push_native(next_match, 3);
    Ok(1)
}

/// Its upvalues are the subject, the pattern, and where to go on.
fn next_match(lua: Lua<'_>) -> Outcome<i32> {
    let [subject, pattern] =
        [1, 2].map(|number| lua.bytes(Lua::upvalue(number)).unwrap_or_default());
    let from = lua.number(Lua::upvalue(3)).unwrap_or_default() as usize;
    let mut matcher = Matcher::new(lua, subject, pattern);
    let Some(whole) = matcher.search(from, false)? else { return Ok(0) };
    lua.push_number(whole.end.max(whole.start + 1) as f64);
    lua.replace(Lua::upvalue(3));
    push_captures(lua, &matcher, &whole)
}

fn gsub(lua: Lua<'_>) -> Outcome<i32> {
    let (subject, pattern) = (lua.expect_bytes(1)?, lua.expect_bytes(2)?);
    let limit = lua.integer_or(4, i64::MAX)?;
    if !matches!(lua.kind(3), Type::String | Type::Number | Type::Table | Type::Function) {
        return Err(lua.bad_argument(3, "string/function/table expected"));
    }
    let unanchored = pattern.strip_prefix(b"^");
    let limit = if unanchored.is_some() { limit.min(1) } else { limit };
    let mut matcher = Matcher::new(lua, subject, unanchored.unwrap_or(pattern));
    let (mut out, mut copied, mut from, mut count) = (Vec::new(), 0, 0, 0);
    while count < limit
        && let Some(whole) = matcher.search(from, unanchored.is_some())?
    {
        out.extend(&subject[copied..whole.start]);
        match lua.bytes(3) {
            Some(template) => expand(lua, template, &matcher, &whole, &mut out)?,
            None => look_up(lua, &matcher, &whole, &mut out)?,
        }
        lua.step(out.len())?;
        (copied, from, count) = (whole.end, whole.end.max(whole.start + 1), count + 1);
    }
    out.extend(&subject[copied..]);
    lua.push_bytes(out);
    lua.push_number(count as f64);
    Ok(2)
}

fn expand(
    lua: Lua<'_>,
    mut template: &[u8],
    matcher: &Matcher<'_>,
    whole: &Range<usize>,
    out: &mut Vec<u8>,
) -> Outcome {
    while let Some(at) = memchr::memchr(b'%', template) {
        lua.step(out.len())?;
        out.extend(&template[..at]);
        match template.get(at + 1).copied().unwrap_or(0) {
            b'0' => out.extend(&matcher.subject[whole.clone()]),
            digit @ b'1'..=b'9' => {
                push_capture(lua, matcher, whole, usize::from(digit - b'1'))?;
                out.extend(lua.bytes(-1).unwrap_or_default());
                lua.pop(1);
            }
            other => out.push(other),
        }
        template = template.get(at + 2..).unwrap_or_default();
    }
    out.extend(template);
    Ok(())
}

/// Asks the function or table for the replacement.
fn look_up(
    lua: Lua<'_>,
    matcher: &Matcher<'_>,
    whole: &Range<usize>,
    out: &mut Vec<u8>,
) -> Outcome {
    if lua.kind(3) == Type::Function {
        lua.push_copy(3);
        lua.call(push_captures(lua, matcher, whole)?, Some(1), 0)?;
    } else {
        lua.push_field(Lua::REGISTRY, INDEXER);
        lua.push_copy(3);
        push_capture(lua, matcher, whole, 0)?;
        lua.call(2, Some(1), 0)?;
    }
    match lua.bytes(-1) {
        Some(text) => out.extend(text),
        None if !lua.is_true(-1) => out.extend(&matcher.subject[whole.clone()]),
        None => {
            return Err(lua.error(format!("invalid replacement value (a {})", lua.kind(-1).name())));
        }
    }
    lua.pop(1);
    Ok(())
}

fn push_captures(lua: Lua<'_>, matcher: &Matcher<'_>, whole: &Range<usize>) -> Outcome<i32> {
    let count = matcher.captures.len().max(1);
    if !lua.reserve(count) {
        return Err(lua.error("stack overflow (too many captures)"));
    }
    (0..count).try_for_each(|index| push_capture(lua, matcher, whole, index))?;
    Ok(count as i32)
}

/// Without any captures, the whole match is the first.
fn push_capture(
    lua: Lua<'_>,
    matcher: &Matcher<'_>,
    whole: &Range<usize>,
    index: usize,
) -> Outcome {
    match matcher.captures.get(index) {
        Some(&Capture::Text(start, end)) => lua.push_bytes(&matcher.subject[start..end]),
        Some(&Capture::Position(at)) => lua.push_number(at as f64 + 1.0),
        Some(Capture::Open(_)) => return Err(lua.error("unfinished capture")),
        None if index == 0 => lua.push_bytes(&matcher.subject[whole.clone()]),
        None => return Err(lua.error("invalid capture index")),
    }
    Ok(())
}
