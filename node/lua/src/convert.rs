//! Commands' replies as Lua values, and Lua values as replies.

use keelkv_engine::Error;
use keelkv_types::number::parse_i64;
use keelkv_wire::Reply;

use crate::vm::{Lua, Outcome, Type};

/// How deep tables may nest in anything that is encoded or decoded.
pub const MAX_DEPTH: usize = 1000;

/// The field that marks an error which the statistics have counted.
const COUNTED: &str = "ignore_error_stats_update";

/// As x86 converts, which gives the lowest integer for whatever does not fit.
#[inline]
pub fn truncate(number: f64) -> i64 {
    if number.abs() < -(i64::MIN as f64) { number as i64 } else { i64::MIN }
}

/// Pushes `{err = text}`. A text of one word gets the code `ERR`.
pub fn push_error(lua: Lua<'_>, text: &[u8], is_counted: bool) {
    let code: &[u8] = if text.contains(&b' ') { b"" } else { b"ERR " };
    lua.push_bytes(Error::join(&[code, text]).text());
    wrap(lua, "err");
    if is_counted {
        lua.push_bool(true);
        lua.set_field(-2, COUNTED);
    }
}

/// Whether the value on top of the stack is the error of a command that the script called.
pub fn is_counted_error(lua: Lua<'_>) -> bool {
    lua.kind(-1) == Type::Table && {
        let is_counted = lua.push_field(-1, COUNTED) == Type::Boolean && lua.is_true(-1);
        lua.pop(1);
        is_counted
    }
}

/// Replaces the top value with a table that has it under `name`.
pub fn wrap(lua: Lua<'_>, name: &str) {
    lua.push_table(0, 1);
    lua.insert(-2);
    lua.set_field(-2, name);
}

/// Pushes the reply at the start of `input`, which a command of this server wrote, and moves past it.
pub fn push_reply(lua: Lua<'_>, input: &mut &[u8]) {
    let end = input.iter().position(|&byte| byte == b'\r').expect("a reply is whole");
    let (kind, line) = (input[0], &input[1..end]);
    *input = &input[end + 2..];
    let number = || parse_i64(line).expect("a reply is well formed");
    match kind {
        b':' => lua.push_number(number() as f64),
        b'$' | b'*' if line == b"-1" => lua.push_bool(false),
        b'$' | b'=' => {
            let (text, rest) = input.split_at(number() as usize);
            *input = &rest[2..];
            if kind == b'$' { lua.push_bytes(text) } else { push_verbatim(lua, text) }
        }
        b'+' | b'(' => {
            lua.push_bytes(line);
            wrap(lua, if kind == b'+' { "ok" } else { "big_number" });
        }
        b'-' => push_error(lua, line, true),
        b'#' => lua.push_bool(line == b"t"),
        b',' => {
            let double = str::from_utf8(line).ok().and_then(|text| text.parse().ok());
            lua.push_number(double.unwrap_or(f64::NAN));
            wrap(lua, "double");
        }
        b'_' => lua.push_nil(),
        _ => push_aggregate(lua, kind, number() as usize, input),
    }
}

fn push_verbatim(lua: Lua<'_>, text: &[u8]) {
    lua.push_bytes(&text[4..]);
    wrap(lua, "string");
    lua.push_bytes(&text[..3]);
    lua.set_field(-2, "format");
    wrap(lua, "verbatim_string");
}

fn push_aggregate(lua: Lua<'_>, kind: u8, len: usize, input: &mut &[u8]) {
    assert!(lua.reserve(0), "the caller has left room for the few levels of a reply");
    if matches!(kind, b'*' | b'>') {
        lua.push_table(len, 0);
        for position in 1..=len {
            push_reply(lua, input);
            lua.set_element(-2, position as i32);
        }
        return;
    }
    lua.push_table(0, len);
    for _ in 0..len {
        push_reply(lua, input);
        if kind == b'~' {
            lua.push_bool(true)
        } else {
            push_reply(lua, input)
        }
        lua.set(-3);
    }
    if kind == b'|' {
        lua.pop(1);
        return push_reply(lua, input);
    }
    wrap(lua, if kind == b'~' { "set" } else { "map" });
}

/// Writes a script's result.
pub struct Encoder<'a> {
    pub lua: Lua<'a>,
    pub reply: &'a mut Reply,
    /// Where the result starts in `reply`.
    pub start: usize,
    /// The script has chosen RESP3, in which booleans are not numbers and nulls.
    pub has_booleans: bool,
    /// The errors in the result that have yet to be counted.
    pub errors: Vec<Error>,
}

impl Encoder<'_> {
    /// Writes the value on top of the stack, and pops it.
    #[inline]
    pub fn value(&mut self, depth: usize) -> Outcome {
        let lua = self.lua;
        let top = lua.top();
        match lua.kind(top) {
            Type::String => self.reply.bulk(lua.bytes(top).unwrap_or_default()),
            Type::Number => self.reply.int(truncate(lua.number(top).unwrap_or_default())),
            Type::Boolean if self.has_booleans => self.reply.boolean(lua.is_true(top)),
            Type::Boolean if lua.is_true(top) => self.reply.flag(true),
            Type::Table if depth < MAX_DEPTH && lua.reserve(0) => self.table(depth + 1)?,
            Type::Table => self.error(b"ERR reached lua stack limit", false),
            _ => self.reply.null(),
        }
        lua.set_top(top - 1);
        Ok(())
    }

    fn error(&mut self, text: &[u8], is_counted: bool) {
        let error = Error::join(&[text]);
        self.reply.error(error.text());
        if !is_counted && self.errors.len() < MAX_DEPTH {
            self.errors.push(error);
        }
    }

    fn element(&mut self, depth: usize) -> Outcome {
        self.lua.step(self.reply.bytes.len() - self.start)?;
        self.value(depth)
    }

    /// May leave values above the table.
    fn table(&mut self, depth: usize) -> Outcome {
        let (lua, table) = (self.lua, self.lua.top());
        let has = |name, kind| {
            lua.set_top(table);
            lua.push_field(table, name) == kind
        };
        let text = || lua.bytes(-1).unwrap_or_default();
        if has("err", Type::String) {
            let text = text();
            lua.push_copy(table);
            self.error(text, is_counted_error(lua));
        } else if has("ok", Type::String) {
            self.reply.status(text());
        } else if has("double", Type::Number) {
            self.reply.double(lua.number(-1).unwrap_or_default());
        } else if has("big_number", Type::String) {
            self.big_number(text());
        } else if has("verbatim_string", Type::Table) && self.verbatim() {
        } else if has("map", Type::Table) {
            self.members(true, depth)?;
        } else if has("set", Type::Table) {
            self.members(false, depth)?;
        } else {
            lua.set_top(table);
            let mut len = 0;
            while lua.push_element(table, len + 1) != Type::Nil {
                lua.pop(1);
                len += 1;
            }
            self.reply.array(len as usize);
            for position in 1..=len {
                lua.push_element(table, position);
                self.element(depth)?;
            }
        }
        Ok(())
    }

    fn big_number(&mut self, digits: &[u8]) {
        let unbroken = |&byte: &u8| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte };
        let digits: Vec<u8> = digits.iter().map(unbroken).collect();
        match self.reply.is_resp3() {
            true => self.reply.raw(&[b"(", &digits[..], b"\r\n"].concat()),
            false => self.reply.bulk(digits),
        }
    }

    /// False if the table on top of the stack does not describe a verbatim string.
    fn verbatim(&mut self) -> bool {
        let lua = self.lua;
        lua.push_field(-1, "format");
        lua.push_field(-2, "string");
        let (Some(format), Some(text)) = (lua.string(-2), lua.string(-1)) else { return false };
        if self.reply.is_resp3() {
            let format = [&format[..format.len().min(3)], b"   "].concat();
            let header = format!("={}\r\n", text.len() + 4);
            self.reply.raw(&[header.as_bytes(), &format[..3], b":", text, b"\r\n"].concat());
        } else {
            self.reply.bulk(text);
        }
        true
    }

    fn members(&mut self, with_values: bool, depth: usize) -> Outcome {
        let (lua, table, mut len) = (self.lua, self.lua.top(), 0);
        lua.for_each(table, || {
            len += 1;
            Ok(())
        })?;
        if with_values {
            self.reply.map(len)
        } else {
            self.reply.set(len)
        }
        lua.for_each(table, || {
            lua.push_copy(-2);
            self.element(depth)?;
            if with_values { self.element(depth) } else { Ok(()) }
        })
    }
}
