//! `struct`: values to and from C's binary layouts.

use super::add;
use crate::convert::truncate;
use crate::vm::{Lua, Outcome};

const MAX_INTEGER_BYTES: usize = 32;
const NATIVE_ALIGNMENT: usize = 8;

pub fn push(lua: Lua<'_>) {
    lua.push_table(0, 3);
    add(lua, &[("pack", pack), ("unpack", unpack), ("size", size)]);
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Signed,
    Unsigned,
    Float,
    Padding,
    /// With a size of 0, the whole string; when unpacking, as long as the previous value says.
    Chars,
    ZeroEnded,
}

struct Format<'a> {
    lua: Lua<'a>,
    rest: &'a [u8],
    is_big_endian: bool,
    max_alignment: usize,
}

impl<'a> Format<'a> {
    fn new(lua: Lua<'a>) -> Outcome<Self> {
        let rest = lua.expect_bytes(1)?.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(Self { lua, rest, is_big_endian: cfg!(target_endian = "big"), max_alignment: 1 })
    }

    /// The next field, its size, and where it starts if the previous one ended at `end`.
    fn next(&mut self, end: usize) -> Outcome<Option<(Field, usize, usize)>> {
        while let Some(&letter) = self.rest.split_off_first() {
            let integer = if letter.is_ascii_lowercase() { Field::Signed } else { Field::Unsigned };
            let (field, size) = match letter {
                b'b' | b'B' => (integer, 1),
                b'h' | b'H' => (integer, 2),
                b'l' | b'L' | b'T' => (integer, 8),
                b'i' | b'I' => (integer, self.integer_size()?),
                b'f' => (Field::Float, 4),
                b'd' => (Field::Float, 8),
                b'x' => (Field::Padding, 1),
                b'c' => (Field::Chars, self.count_or(1)?),
                b's' => (Field::ZeroEnded, 0),
                _ => {
                    self.option(letter)?;
                    continue;
                }
            };
            let mask =
                if field == Field::Chars { 0 } else { size.clamp(1, self.max_alignment) - 1 };
            return Ok(Some((field, size, end.saturating_add((mask + 1 - (end & mask)) & mask))));
        }
        Ok(None)
    }

    fn option(&mut self, letter: u8) -> Outcome {
        match letter {
            b' ' => {}
            b'<' | b'>' => self.is_big_endian = letter == b'>',
            b'!' => match self.count_or(NATIVE_ALIGNMENT)? {
                alignment if alignment.is_power_of_two() => self.max_alignment = alignment,
                other => {
                    return Err(self.lua.error(format!("alignment {other} is not a power of 2")));
                }
            },
            _ => {
                let text = [b"invalid format option '", &[letter][..], b"'"].concat();
                return Err(self.lua.bad_argument(1, text));
            }
        }
        Ok(())
    }

    fn integer_size(&mut self) -> Outcome<usize> {
        match self.count_or(4)? {
            size @ ..=MAX_INTEGER_BYTES => Ok(size),
            size => Err(self.lua.error(format!(
                "integral size {size} is larger than limit of {MAX_INTEGER_BYTES}"
            ))),
        }
    }

    fn count_or(&mut self, default: usize) -> Outcome<usize> {
        let len = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let Some(digits) = self.rest.split_off(..len).filter(|_| len > 0) else {
            return Ok(default);
        };
        let count = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<i32>().ok());
        count.map(|count| count as usize).ok_or_else(|| self.lua.error("integral size overflow"))
    }

    fn write(&self, bits: u64, size: usize, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(bits.to_le_bytes().into_iter().chain(std::iter::repeat(0)).take(size));
        if self.is_big_endian {
            out[start..].reverse();
        }
    }

    fn read(&self, bytes: &[u8]) -> u64 {
        let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        if self.is_big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rfold(0, append)
        }
    }
}

fn pack(lua: Lua<'_>) -> Outcome<i32> {
    let (mut format, mut out, mut index) = (Format::new(lua)?, Vec::new(), 1);
    lua.push_nil(); // what a missing argument is reported as
    while let Some((field, size, start)) = format.next(out.len())? {
        lua.step(out.len())?;
        out.resize(start, 0);
        index += i32::from(field != Field::Padding);
        match field {
            Field::Padding => out.push(0),
            Field::Signed | Field::Unsigned => {
                let bits = match lua.expect_number(index)? {
                    number if number < 0.0 => truncate(number) as u64,
                    number if number < u64::MAX as f64 => number as u64,
                    _ => 0,
                };
                format.write(bits, size, &mut out);
            }
            Field::Float if size == 4 => {
                format.write((lua.expect_number(index)? as f32).to_bits().into(), size, &mut out);
            }
            Field::Float => format.write(lua.expect_number(index)?.to_bits(), size, &mut out),
            Field::Chars | Field::ZeroEnded => {
                let text = lua.expect_bytes(index)?;
                let text = if size == 0 { Some(text) } else { text.get(..size) };
                out.extend(text.ok_or_else(|| lua.bad_argument(index + 1, "string too short"))?);
                out.extend((field == Field::ZeroEnded).then_some(0));
            }
        }
    }
    lua.push_bytes(out);
    Ok(1)
}

fn unpack(lua: Lua<'_>) -> Outcome<i32> {
    let (mut format, data) = (Format::new(lua)?, lua.expect_bytes(2)?);
    let mut end = (lua.integer_or(3, 1)? as usize)
        .checked_sub(1)
        .ok_or_else(|| lua.bad_argument(3, "offset must be 1 or greater"))?;
    let arguments = lua.top();
    let too_short = || lua.bad_argument(2, "data string too short");
    while let Some((field, mut size, start)) = format.next(end)? {
        let rest = data.get(start..).ok_or_else(too_short)?;
        if !lua.reserve(2) {
            return Err(lua.error("stack overflow (too many results)"));
        }
        if field == Field::Chars && size == 0 {
            let given = lua.number(-1).filter(|_| lua.top() > arguments);
            size = truncate(given.ok_or_else(|| lua.error("format 'c0' needs a previous size"))?)
                as usize;
            lua.pop(1);
        } else if field == Field::ZeroEnded {
            size = 1 + memchr::memchr(0, rest)
                .ok_or_else(|| lua.error("unfinished string in data"))?;
        }
        let bytes = rest.get(..size).ok_or_else(too_short)?;
        match field {
            Field::Padding => {}
            Field::Chars => lua.push_bytes(bytes),
            Field::ZeroEnded => lua.push_bytes(&bytes[..size - 1]),
            Field::Float if size == 4 => lua.push_number(f32::from_bits(format.read(bytes) as u32)),
            Field::Float => lua.push_number(f64::from_bits(format.read(bytes))),
            Field::Unsigned => lua.push_number(format.read(bytes) as f64),
            Field::Signed => {
                let unused = 64 - 8 * size.clamp(1, 8);
                lua.push_number(((format.read(bytes) << unused) as i64 >> unused) as f64);
            }
        }
        end = start + size;
    }
    lua.push_number(end as f64 + 1.0);
    Ok(lua.top() - arguments)
}

fn size(lua: Lua<'_>) -> Outcome<i32> {
    let (mut format, mut end) = (Format::new(lua)?, 0);
    while let Some((field, size, start)) = format.next(end)? {
        match (field, size) {
            (Field::ZeroEnded, _) => {
                return Err(lua.bad_argument(1, "option 's' has no fixed size"));
            }
            (Field::Chars, 0) => return Err(lua.bad_argument(1, "option 'c0' has no fixed size")),
            _ => end = start.saturating_add(size),
        }
    }
    lua.push_number(end as f64);
    Ok(1)
}
