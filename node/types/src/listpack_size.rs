//! The room that values take in a Redis listpack, which is what the size settings measure.

use crate::number::parse_i64;

/// The header and the end mark.
pub const EMPTY: usize = 7;

#[inline]
pub fn of_int(value: i64) -> usize {
    match value {
        0..=127 => 2,
        -0x1000..0x1000 => 3,
        -0x8000..0x8000 => 4,
        -0x80_0000..0x80_0000 => 5,
        -0x8000_0000..0x8000_0000 => 6,
        _ => 10,
    }
}

/// What Redis expects an element to add when it asks whether that fits.
#[inline]
pub fn expected(text: &[u8]) -> usize {
    text.len() + 8
}

#[inline]
pub fn of(text: &[u8]) -> usize {
    if let Some(value) = parse_i64(text) {
        return of_int(value);
    }
    let forward = match text.len() {
        len @ ..64 => return len + 2,
        len @ ..4096 => len + 2,
        len => len + 5,
    };
    forward + forward.ilog2() as usize / 7 + 1
}
