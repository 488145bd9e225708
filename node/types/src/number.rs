//! Numbers as clients spell them.

use rustc_apfloat::Float;
use rustc_apfloat::ieee::Double;

/// Parses the one canonical spelling of an integer: no plus sign, spaces or leading zeros.
#[inline]
pub fn parse_i64(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        [b'0'] => return Some(0),
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    };
    if digits.len() > 19 || !matches!(digits.first(), Some(b'1'..=b'9')) {
        return None;
    }
    let mut magnitude = 0u64;
    for digit in digits {
        let digit = digit.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        magnitude = magnitude * 10 + u64::from(digit);
    }
    if negative { 0i64.checked_sub_unsigned(magnitude) } else { i64::try_from(magnitude).ok() }
}

/// Parses a double as Redis does: infinities are numbers, but NaN, spaces, and values that
/// overflow or underflow are not.
#[inline]
pub fn parse_f64(text: &[u8]) -> Option<f64> {
    if let Some(integer) = parse_i64(text) {
        return Some(integer as f64);
    }
    let value = nearest_f64(text)?;
    (value.is_normal() || !is_out_of_range(text, value)).then_some(value)
}

/// Parses a double as Redis does at the end of a range of scores: the text may start with spaces,
/// ends at a zero byte, is 0 if empty, and may be out of range.
#[inline]
pub fn parse_f64_leniently(text: &[u8]) -> Option<f64> {
    parse_f64(text).or_else(|| match text.split(|&byte| byte == 0).next()? {
        [] => Some(0.0),
        text => nearest_f64(text.trim_ascii_start()),
    })
}

#[inline]
fn nearest_f64(text: &[u8]) -> Option<f64> {
    let text = str::from_utf8(text).ok()?;
    text.parse().ok().or_else(|| parse_hex_f64(text)).filter(|value| !value.is_nan())
}

#[cold]
fn parse_hex_f64(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    unsigned.get(..2).filter(|prefix| prefix.eq_ignore_ascii_case("0x"))?;
    let exponent = if text.contains(['p', 'P']) { "" } else { "p0" };
    let value: Double = format!("{text}{exponent}").parse().ok()?;
    Some(f64::from_bits(value.to_bits() as u64))
}

/// Whether digits other than zero have been rounded to zero or infinity.
#[cold]
fn is_out_of_range(text: &[u8], value: f64) -> bool {
    let text = text.to_ascii_lowercase();
    let marker = if text.contains(&b'x') { b'p' } else { b'e' };
    let mut mantissa = text.iter().take_while(|&&byte| byte != marker && byte != b'i');
    (value.is_infinite() || value == 0.0)
        && mantissa.any(|&byte| byte != b'0' && byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_have_one_spelling() {
        for value in [0, 1, -1, 10, i64::MAX, i64::MIN] {
            assert_eq!(parse_i64(value.to_string().as_bytes()), Some(value));
        }
        for text in ["", "-", "-0", "+1", "01", " 1", "1 ", "1.0", "9223372036854775808"] {
            assert_eq!(parse_i64(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn doubles_stay_in_range() {
        for (text, value) in [
            ("1.5", 1.5),
            ("-inf", f64::NEG_INFINITY),
            ("0e9", 0.0),
            ("+3", 3.0),
            ("0X.8P-1", 0.25),
            ("-0x1e", -30.0),
        ] {
            assert_eq!(parse_f64(text.as_bytes()), Some(value));
        }
        for text in ["", "nan", " 1", "1 ", "1e999", "1e-999", "1x", "0x", "0x1p", "0xap9999"] {
            assert_eq!(parse_f64(text.as_bytes()), None, "{text:?}");
        }
    }
}
