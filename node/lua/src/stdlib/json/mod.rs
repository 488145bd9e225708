//! `cjson`.

mod decode;
mod encode;

use std::ops::RangeInclusive;

use super::{add_texts, seal};
use crate::convert::{MAX_DEPTH, wrap};
use crate::vm::{Index, Lua, Native, Outcome, Type};

/// A table is an array if its metatable has this field. The registry has such a metatable under
/// the same name.
const ARRAY_MARK: &str = "__is_cjson_array";

/// The letter after a backslash, and the byte that they stand for.
const ESCAPES: [(u8, u8); 8] = [
    (b'"', b'"'),
    (b'\\', b'\\'),
    (b'/', b'/'),
    (b'b', 8),
    (b'f', 12),
    (b'n', b'\n'),
    (b'r', b'\r'),
    (b't', b'\t'),
];

#[derive(Clone, Copy)]
enum Setting {
    ConvertSparse,
    SparseRatio,
    SparseSafe,
    EncodeDepth,
    DecodeDepth,
    Precision,
    /// Only about reusing memory, so it changes no result.
    KeepBuffer,
    EncodeInvalid,
    DecodeInvalid,
    MarkArrays,
}

const OFF: i32 = 0;
const ON: i32 = 1;
/// For `EncodeInvalid`.
const AS_NULL: i32 = 2;
const SWITCH: &[&str] = &["off", "on"];
const DEFAULTS: [i32; 10] = [OFF, 2, 10, 1000, 1000, 14, ON, OFF, ON, OFF];

/// The settings of the running function. Those of `cjson` itself last for one script. Those of a
/// table from `cjson.new()` are in its functions' upvalue.
struct Settings([i32; 10]);

impl Settings {
    fn of(lua: Lua<'_>) -> Self {
        let mut values = DEFAULTS;
        if lua.kind(Lua::upvalue(1)) == Type::Table {
            for (position, value) in (1..).zip(&mut values) {
                lua.push_element(Lua::upvalue(1), position);
                *value = lua.number(-1).map_or(*value, |changed| changed as i32);
                lua.pop(1);
            }
        } else {
            lua.host(|host| host.json.iter().for_each(|changed| values.copy_from_slice(changed)));
        }
        Self(values)
    }

    fn get(&self, setting: Setting) -> i32 {
        self.0[setting as usize]
    }

    fn depth(&self, setting: Setting) -> usize {
        (self.get(setting) as usize).min(MAX_DEPTH)
    }

    fn store(lua: Lua<'_>, setting: Setting, value: i32) {
        if lua.kind(Lua::upvalue(1)) == Type::Table {
            lua.push_number(value);
            lua.set_element(Lua::upvalue(1), setting as i32 + 1);
        } else {
            lua.host(|host| {
                host.json.get_or_insert_with(|| DEFAULTS.into())[setting as usize] = value
            });
        }
    }
}

const FUNCTIONS: &[(&str, Native)] = &[
    ("encode", encode::encode),
    ("decode", decode::decode),
    ("new", new),
    ("encode_sparse_array", sparse_array),
    ("encode_max_depth", |lua| one_number(lua, Setting::EncodeDepth, 1..=i32::MAX)),
    ("decode_max_depth", |lua| one_number(lua, Setting::DecodeDepth, 1..=i32::MAX)),
    ("encode_number_precision", |lua| one_number(lua, Setting::Precision, 1..=14)),
    ("encode_keep_buffer", |lua| one_choice(lua, Setting::KeepBuffer, SWITCH)),
    ("encode_invalid_numbers", |lua| {
        one_choice(lua, Setting::EncodeInvalid, &["off", "on", "null"])
    }),
    ("decode_invalid_numbers", |lua| one_choice(lua, Setting::DecodeInvalid, SWITCH)),
    ("decode_array_with_array_mt", |lua| one_choice(lua, Setting::MarkArrays, SWITCH)),
];

pub fn push(lua: Lua<'_>) {
    lua.push_bool(true);
    wrap(lua, ARRAY_MARK);
    seal::seal(lua);
    lua.set_field(Lua::REGISTRY, ARRAY_MARK);
    lua.push_nil();
    make_module(lua);
}

fn new(lua: Lua<'_>) -> Outcome<i32> {
    lua.push_table(DEFAULTS.len(), 0);
    make_module(lua);
    Ok(1)
}

/// Replaces the top value with a table of functions that have it as their upvalue.
fn make_module(lua: Lua<'_>) {
    lua.push_table(0, 16);
    for &(name, native) in FUNCTIONS {
        lua.push_copy(-2);
        lua.push_native(native, 1);
        lua.set_field(-2, name);
    }
    lua.push_null();
    lua.set_field(-2, "null");
    add_texts(lua, &[("_NAME", "cjson"), ("_VERSION", "2.1.0")]);
    lua.replace(-2);
}

fn expect_one_argument(lua: Lua<'_>) -> Outcome {
    if lua.top() == 1 { Ok(()) } else { Err(lua.bad_argument(1, "expected 1 argument")) }
}

fn pad_arguments(lua: Lua<'_>, count: Index) -> Outcome {
    if lua.top() > count {
        return Err(lua.bad_argument(count + 1, "found too many arguments"));
    }
    lua.set_top(count);
    Ok(())
}

fn sparse_array(lua: Lua<'_>) -> Outcome<i32> {
    pad_arguments(lua, 3)?;
    choice(lua, 1, Setting::ConvertSparse, SWITCH)?;
    number(lua, 2, Setting::SparseRatio, 0..=i32::MAX)?;
    number(lua, 3, Setting::SparseSafe, 0..=i32::MAX)?;
    Ok(3)
}

fn one_number(lua: Lua<'_>, setting: Setting, range: RangeInclusive<i32>) -> Outcome<i32> {
    pad_arguments(lua, 1)?;
    number(lua, 1, setting, range).map(|()| 1)
}

fn one_choice(lua: Lua<'_>, setting: Setting, names: &[&str]) -> Outcome<i32> {
    pad_arguments(lua, 1)?;
    choice(lua, 1, setting, names).map(|()| 1)
}

/// Changes a setting if the argument is given, and pushes its value.
fn number(lua: Lua<'_>, index: Index, setting: Setting, range: RangeInclusive<i32>) -> Outcome {
    if !lua.is_absent(index) {
        let value =
            i32::try_from(lua.expect_integer(index)?).ok().filter(|value| range.contains(value));
        let (min, max) = range.into_inner();
        let wrong = || lua.bad_argument(1, format!("expected integer between {min} and {max}"));
        Settings::store(lua, setting, value.ok_or_else(wrong)?);
    }
    lua.push_number(Settings::of(lua).get(setting));
    Ok(())
}

/// As [`number`]. Booleans stand for the first two names.
fn choice(lua: Lua<'_>, index: Index, setting: Setting, names: &[&str]) -> Outcome {
    if lua.kind(index) == Type::Boolean {
        Settings::store(lua, setting, lua.is_true(index).into());
    } else if !lua.is_absent(index) {
        let given = lua.expect_bytes(index)?;
        let wrong = || lua.bad_argument(index, [b"invalid option '", given, b"'"].concat());
        let value = names.iter().position(|name| name.as_bytes() == given).ok_or_else(wrong)?;
        Settings::store(lua, setting, value as i32);
    }
    match Settings::of(lua).get(setting) {
        AS_NULL => lua.push_bytes("null"),
        value => lua.push_bool(value == ON),
    }
    Ok(())
}
