//! Decimal digits in a fixed number of steps, and in an array of a fixed size, which is copied without a call.

const HALF: u64 = 100_000_000;

/// The text of a number from 1 to 10^16 - 1, and its length.
#[inline]
pub fn of(value: u64) -> Option<([u8; 16], usize)> {
    let digits = match value {
        1..HALF => u128::from(eight_digits(value)) << 64,
        HALF..10_000_000_000_000_000 => {
            u128::from(eight_digits(value / HALF)) | u128::from(eight_digits(value % HALF)) << 64
        }
        _ => return None,
    };
    let zeros = digits.trailing_zeros() / 8;
    let text = digits >> (8 * zeros) | u128::from_le_bytes([b'0'; 16]);
    Some((text.to_le_bytes(), 16 - zeros as usize))
}

/// A digit to a byte, the first lowest. Each step divides all the lanes of a word at once.
#[inline]
fn eight_digits(value: u64) -> u64 {
    let fours = (value / 10_000) | (value % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let twos = hundreds | (fours - hundreds * 100) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (twos - tens * 10) << 8
}
