//! `cmsgpack`: MessagePack as of 2013, without its binary and extension types.

use super::{add, add_texts};
use crate::convert::{MAX_DEPTH, truncate};
use crate::vm::{Index, Lua, Outcome, Type};

/// Tables that nest deeper are packed as nil, which is what ends a cycle.
const MAX_PACKED_DEPTH: usize = 16;
const NIL: u8 = 0xC0;

pub fn push(lua: Lua<'_>) {
    lua.push_table(0, 6);
    add(
        lua,
        &[
            ("pack", pack),
            ("unpack", |lua| unpack(lua, 0, 0)),
            ("unpack_one", |lua| unpack(lua, 1, lua.integer_or(2, 0)?)),
            ("unpack_limit", |lua| unpack(lua, lua.expect_integer(2)?, lua.integer_or(3, 0)?)),
        ],
    );
    add_texts(lua, &[("_NAME", "cmsgpack"), ("_VERSION", "lua-cmsgpack 0.4.0")]);
}

fn pack(lua: Lua<'_>) -> Outcome<i32> {
    if lua.top() == 0 {
        return Err(lua.bad_argument(0, "MessagePack pack needs input."));
    }
    if !lua.reserve(3 * MAX_PACKED_DEPTH) {
        return Err(lua.bad_argument(0, "Too many arguments for MessagePack pack."));
    }
    let mut packer = Packer { lua, out: Vec::with_capacity(128) };
    (1..=lua.top()).try_for_each(|index| packer.value(index, 0))?;
    lua.push_bytes(packer.out);
    Ok(1)
}

struct Packer<'a> {
    lua: Lua<'a>,
    out: Vec<u8>,
}

impl Packer<'_> {
    fn value(&mut self, index: Index, depth: usize) -> Outcome {
        let lua = self.lua;
        lua.step(self.out.len())?;
        match lua.kind(index) {
            Type::Boolean => self.out.push(0xC2 + u8::from(lua.is_true(index))),
            Type::Number => self.number(lua.number(index).unwrap_or_default()),
            Type::String => {
                let text = lua.bytes(index).unwrap_or_default();
                match text.len() {
                    len @ ..32 => self.out.push(0xA0 | len as u8),
                    len => self.smallest(0xD9, len as u64),
                }
                self.out.extend(text);
            }
            Type::Table if depth < MAX_PACKED_DEPTH => self.table(index, depth + 1)?,
            _ => self.out.push(NIL),
        }
        Ok(())
    }

    fn number(&mut self, number: f64) {
        match truncate(number) {
            whole if whole as f64 != number => match number as f32 {
                single if f64::from(single) == number => {
                    self.tagged(0xCA, single.to_bits().into(), 4)
                }
                _ => self.tagged(0xCB, number.to_bits(), 8),
            },
            whole @ -32..128 => self.out.push(whole as u8),
            whole @ 0.. => self.smallest(0xCC, whole as u64),
            whole => {
                let order = order_of(!whole as u64 * 2);
                self.tagged(0xD0 + order, whole as u64, 1 << order);
            }
        }
    }

    fn table(&mut self, table: Index, depth: usize) -> Outcome {
        let (lua, mut len, mut highest) = (self.lua, 0, 0.0f64);
        lua.for_each(table, || {
            len += 1;
            highest = highest.max(lua.position_at(-2).unwrap_or(f64::INFINITY));
            lua.step(0)
        })?;
        let is_array = highest == f64::from(len);
        let (short, long) = if is_array { (0x90, 0xDC) } else { (0x80, 0xDE) };
        match len {
            ..16 => self.out.push(short | len as u8),
            16..0x1_0000 => self.tagged(long, len as u64, 2),
            _ => self.tagged(long + 1, len as u64, 4),
        }
        let next = lua.top() + 1;
        if !is_array {
            return lua.for_each(table, || {
                self.value(next, depth).and_then(|()| self.value(next + 1, depth))
            });
        }
        for position in 1..=len {
            lua.push_element(table, position);
            self.value(next, depth)?;
            lua.pop(1);
        }
        Ok(())
    }

    /// `tag` is the first of those for 1, 2, 4 and 8 bytes.
    fn smallest(&mut self, tag: u8, value: u64) {
        let order = order_of(value);
        self.tagged(tag + order, value, 1 << order);
    }

    fn tagged(&mut self, tag: u8, value: u64, bytes: usize) {
        self.out.push(tag);
        self.out.extend(&value.to_be_bytes()[8 - bytes..]);
    }
}

/// The value takes 2 to this power bytes.
fn order_of(value: u64) -> u8 {
    [8, 16, 32].into_iter().filter(|bits| value >> bits != 0).count() as u8
}

/// Without a limit or offset, it returns every value. Otherwise the next offset comes first.
fn unpack(lua: Lua<'_>, limit: i64, offset: i64) -> Outcome<i32> {
    let input = lua.expect_bytes(1)?;
    let (len, is_whole) = (input.len(), limit == 0 && offset == 0);
    if limit < 0 || offset < 0 {
        return Err(lua.error(format!(
            "Invalid request to unpack with offset of {offset} and limit of {len}."
        )));
    }
    let rest = (input.get(offset as usize..)).ok_or_else(|| {
        lua.error(format!("Start offset {offset} greater than input length {len}."))
    })?;
    let (mut unpacker, mut count) = (Unpacker { lua, rest }, 0);
    lua.set_top(1);
    while !unpacker.rest.is_empty() && (is_whole || i64::from(count) < limit) {
        unpacker.value(0)?;
        count += 1;
    }
    if !is_whole {
        let left = unpacker.rest.len();
        lua.push_number(if left == 0 { -1.0 } else { (len - left) as f64 });
        lua.insert(2);
    }
    Ok(lua.top() - 1)
}

struct Unpacker<'a> {
    lua: Lua<'a>,
    rest: &'a [u8],
}

impl<'a> Unpacker<'a> {
    fn value(&mut self, depth: usize) -> Outcome {
        let lua = self.lua;
        lua.step(0)?;
        if depth > MAX_DEPTH || !lua.reserve(1) {
            return Err(lua.error(match depth {
                0 => "stack overflow (too many return values at once; use unpack_one or unpack_limit instead.)",
                _ => "stack overflow (the data nests too deep)",
            }));
        }
        let tag = self.take(1)?[0];
        match tag {
            0x00..=0x7F | 0xE0.. => lua.push_number(tag as i8),
            NIL => lua.push_nil(),
            0xC2 | 0xC3 => lua.push_bool(tag == 0xC3),
            0xCA => lua.push_number(f32::from_bits(self.unsigned(4)? as u32)),
            0xCB => lua.push_number(f64::from_bits(self.unsigned(8)?)),
            0xCC..=0xCF => lua.push_number(self.unsigned(1 << (tag - 0xCC))? as i64 as f64),
            0xD0..=0xD3 => {
                let bytes = 1 << (tag - 0xD0);
                let unused = 64 - 8 * bytes;
                lua.push_number(((self.unsigned(bytes)? << unused) as i64 >> unused) as f64);
            }
            0xA0..=0xBF => lua.push_bytes(self.take(usize::from(tag & 0x1F))?),
            0xD9..=0xDB => {
                let len = self.unsigned(1 << (tag - 0xD9))?;
                lua.push_bytes(self.take(len as usize)?);
            }
            0x80..=0x9F => self.table(tag >= 0x90, usize::from(tag & 0x0F), depth + 1)?,
            0xDC..=0xDF => {
                let len = self.unsigned(2 << (tag & 1))?;
                self.table(tag < 0xDE, len as usize, depth + 1)?;
            }
            _ => return Err(lua.error("Bad data format in input.")),
        }
        Ok(())
    }

    fn table(&mut self, is_array: bool, len: usize, depth: usize) -> Outcome {
        // The length is only a claim.
        let (lua, hint) = (self.lua, len.min(64));
        if is_array {
            lua.push_table(hint, 0)
        } else {
            lua.push_table(0, hint)
        }
        for position in 1..=len {
            self.value(depth)?;
            if is_array {
                lua.set_element(-2, position as i32);
                continue;
            }
            let key = if lua.is_absent(-1) { "nil" } else { "NaN" };
            self.value(depth)?;
            if !lua.set(-3) {
                return Err(lua.bare_error(format!("table index is {key}")));
            }
        }
        Ok(())
    }

    fn unsigned(&mut self, bytes: usize) -> Outcome<u64> {
        Ok(self.take(bytes)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn take(&mut self, len: usize) -> Outcome<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.lua.error("Missing bytes in input."))
    }
}
