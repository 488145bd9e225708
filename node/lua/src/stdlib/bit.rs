//! `bit`: operations on 32-bit integers.

use super::add;
use crate::vm::{Index, Lua, Outcome};

pub fn push(lua: Lua<'_>) {
    lua.push_table(0, 12);
    add(
        lua,
        &[
            ("tobit", |lua| give(lua, word(lua, 1)?)),
            ("bnot", |lua| give(lua, !word(lua, 1)?)),
            ("bswap", |lua| give(lua, word(lua, 1)?.swap_bytes())),
            ("band", |lua| fold(lua, |a, b| a & b)),
            ("bor", |lua| fold(lua, |a, b| a | b)),
            ("bxor", |lua| fold(lua, |a, b| a ^ b)),
            ("lshift", |lua| shift(lua, u32::wrapping_shl)),
            ("rshift", |lua| shift(lua, u32::wrapping_shr)),
            ("arshift", |lua| shift(lua, |word, by| (word as i32).wrapping_shr(by) as u32)),
            ("rol", |lua| shift(lua, u32::rotate_left)),
            ("ror", |lua| shift(lua, u32::rotate_right)),
            ("tohex", tohex),
        ],
    );
}

/// Adding 2^52 + 2^51 leaves the rounded number, modulo 2^32, in the low bits.
fn word(lua: Lua<'_>, index: Index) -> Outcome<u32> {
    Ok((lua.expect_number(index)? + (3u64 << 51) as f64).to_bits() as u32)
}

fn give(lua: Lua<'_>, word: u32) -> Outcome<i32> {
    lua.push_number(word as i32);
    Ok(1)
}

fn fold(lua: Lua<'_>, combine: fn(u32, u32) -> u32) -> Outcome<i32> {
    let next = |so_far, index| Ok(combine(so_far, word(lua, index)?));
    give(lua, (2..=lua.top()).try_fold(word(lua, 1)?, next)?)
}

fn shift(lua: Lua<'_>, shift: fn(u32, u32) -> u32) -> Outcome<i32> {
    give(lua, shift(word(lua, 1)?, word(lua, 2)?))
}

fn tohex(lua: Lua<'_>) -> Outcome<i32> {
    let (value, width) = (word(lua, 1)?, if lua.top() < 2 { 8 } else { word(lua, 2)? as i32 });
    let digits = if width < 0 { format!("{value:08X}") } else { format!("{value:08x}") };
    lua.push_bytes(&digits[8 - width.unsigned_abs().min(8) as usize..]);
    Ok(1)
}
