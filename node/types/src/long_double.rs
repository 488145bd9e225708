//! The 80-bit floats in which Redis on x86-64 adds decimals, with the same results on any machine.

use std::ops::{Add, Neg};

use rustc_apfloat::ieee::X87DoubleExtended as Extended;
use rustc_apfloat::{Float, Round, Status};
use smallvec::SmallVec;

/// Redis refuses a longer number.
const MAX_TEXT_BYTES: usize = 5 * 1024 - 1;
/// A float is its 64-bit significand times two to its exponent field less this.
const BIAS: i32 = 16383 + 63;
const SIGN: u128 = 1 << 79;
/// Numbers are printed to 17 decimal places.
const SCALE: u128 = 10u128.pow(17);

/// The bits of the float.
#[derive(Clone, Copy, Debug)]
pub struct LongDouble(u128);

impl LongDouble {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(0x7ffe_ffff_ffff_ffff_ffff);
    pub const MIN: Self = Self(Self::MAX.0 | SIGN);

    /// Infinities are numbers, but NaN, spaces, and values that overflow or underflow are not.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (sign, digits) = match text {
            _ if text.len() > MAX_TEXT_BYTES => return None,
            [b'-', digits @ ..] => (SIGN, digits),
            [b'+', digits @ ..] | digits => (0, digits),
        };
        Some(Self(sign | parse_short(digits).or_else(|| parse_any(digits))?))
    }

    pub fn is_finite(self) -> bool {
        self.0 & !SIGN <= Self::MAX.0
    }

    /// A finite number to 17 decimal places, without an exponent or trailing zeros.
    pub fn text(self) -> SmallVec<u8, 48> {
        let (significand, exponent) = (self.0 as u64, (self.0 >> 64 & 0x7fff) as i32 - BIAS);
        let mut text = SmallVec::from(if self.0 & SIGN == 0 { &b""[..] } else { b"-" });
        if exponent > 0 {
            text.extend(large_integer(significand, exponent as u32).as_bytes());
            return text;
        }
        let scaled = shift_to_nearest(u128::from(significand) * SCALE, exponent.unsigned_abs());
        if scaled == 0 {
            return SmallVec::from(b"0");
        }
        let mut digits = itoa::Buffer::new();
        let whole = (scaled / SCALE) as u64;
        text.extend(digits.format(whole).as_bytes());
        let fraction = scaled - u128::from(whole) * SCALE;
        if fraction != 0 {
            // The leading one keeps the fraction's leading zeros.
            let padded = digits.format((SCALE + fraction) as u64);
            text.push(b'.');
            text.extend(&padded.trim_end_matches('0').as_bytes()[1..]);
        }
        text
    }

    fn float(self) -> Extended {
        Extended::from_bits(self.0)
    }
}

impl Add for LongDouble {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self((self.float() + other.float()).value.to_bits())
    }
}

impl Neg for LongDouble {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0 ^ SIGN)
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.float() == other.float()
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.float().partial_cmp(&other.float())
    }
}

/// Plain decimals whose digits fit 128 bits, for which one division is exact enough.
fn parse_short(text: &[u8]) -> Option<u128> {
    let (whole, fraction) = match memchr::memchr(b'.', text) {
        Some(point) => (&text[..point], &text[point + 1..]),
        None => (text, &[][..]),
    };
    if whole.is_empty() || fraction.len() > 19 || whole.len() + fraction.len() > 38 {
        return None;
    }
    let digits = whole.iter().chain(fraction).try_fold(0, |sum: u128, &digit| {
        digit.is_ascii_digit().then(|| sum * 10 + u128::from(digit - b'0'))
    })?;
    if digits == 0 {
        return Some(0);
    }
    // A power of ten is a power of five, under 2^45 here, times a power of two.
    let (scale, divisor) = (digits.leading_zeros(), u128::from(5u64.pow(fraction.len() as u32)));
    let dividend = digits << scale;
    let quotient = dividend / divisor;
    let excess = 64 - quotient.leading_zeros();
    let rounded = shift_to_nearest(quotient | u128::from(quotient * divisor != dividend), excess);
    let carry = (rounded >> 64) as u32;
    let exponent = BIAS + (excess + carry) as i32 - scale as i32 - fraction.len() as i32;
    Some((exponent as u128) << 64 | rounded >> carry)
}

fn parse_any(text: &[u8]) -> Option<u128> {
    let mut text = str::from_utf8(text).ok()?.to_ascii_lowercase();
    if text == "inf" || text == "infinity" {
        return Some(Extended::INFINITY.to_bits());
    }
    if text.starts_with("0x") {
        text += if text.contains('p') { "" } else { "p0" };
    } else if text.starts_with(['+', '-', 'n']) || text.parse::<f64>().is_err() {
        return None;
    }
    let parsed = Extended::from_str_r(&text, Round::NearestTiesToEven).ok()?;
    let vanished = parsed.value.is_zero() && parsed.status.contains(Status::INEXACT);
    (parsed.value.is_finite() && !vanished).then(|| parsed.value.to_bits())
}

/// Divides by a power of two, with ties going to the even number. `value` is under 2^127 if the
/// shift is 128 or more.
fn shift_to_nearest(value: u128, shift: u32) -> u128 {
    match shift {
        0 => value,
        128.. => 0,
        _ => {
            let (kept, dropped) = (value >> shift, value << (128 - shift));
            kept + u128::from(dropped | kept & 1 > 1 << 127)
        }
    }
}

/// The digits of `significand * 2^exponent`.
fn large_integer(significand: u64, mut exponent: u32) -> String {
    const BASE: u128 = 10u128.pow(19);
    let (mut limbs, mut carry) = (Vec::<u128>::new(), u128::from(significand));
    loop {
        while carry != 0 {
            limbs.push(carry % BASE);
            carry /= BASE;
        }
        if exponent == 0 {
            break;
        }
        let shift = exponent.min(60);
        exponent -= shift;
        for limb in &mut limbs {
            let wide = (*limb << shift) + carry;
            (*limb, carry) = (wide % BASE, wide / BASE);
        }
    }
    let digits: String = limbs.iter().rev().map(|limb| format!("{limb:019}")).collect();
    digits.trim_start_matches('0').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_path_agrees_with_the_general_one() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut text = (rng.u128(..) >> rng.u32(2..128)).to_string();
            text.insert(rng.usize(text.len().saturating_sub(19).max(1)..=text.len()), '.');
            assert_eq!(parse_short(text.as_bytes()), parse_any(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn doubles_print_as_the_standard_library_prints_them() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let (significand, exponent) = (rng.u64(1..1 << 53), rng.i32(-100..100));
            let expected = format!("{:.17}", significand as f64 * 2f64.powi(exponent));
            let expected = expected.trim_end_matches('0').trim_end_matches('.');
            let number = LongDouble::parse(format!("0x{significand:x}p{exponent}").as_bytes());
            assert_eq!(str::from_utf8(&number.unwrap().text()), Ok(expected));
        }
    }

    #[test]
    fn junk_is_refused() {
        let junk =
            ["", ".", "-", "--1", "+-1", "nan", "1e", "0x", "0x.", "0xp1", "0x1p", " 1", "1 "];
        for text in
            junk.into_iter().chain(["1e5000", "1e-5000", "1e99999999999", "0x1p99999999999"])
        {
            assert_eq!(LongDouble::parse(text.as_bytes()), None, "{text:?}");
        }
    }
}
