//! Doubles as Redis prints them.

mod grisu;

/// Room for the text of one double.
#[derive(Default)]
pub struct Buffer {
    text: [u8; 32],
    len: usize,
}

impl Buffer {
    pub fn new() -> Self {
        Self::default()
    }

    /// Digits that read back as `value`, nearly always the fewest; whole values have no fraction.
    #[inline]
    pub fn format(&mut self, value: f64) -> &[u8] {
        self.len = 0;
        let whole = value as i64;
        if whole as f64 == value && whole != 0 && whole.unsigned_abs() <= 1 << 62 {
            self.push(itoa::Buffer::new().format(whole).as_bytes());
        } else {
            self.push_any(value);
        }
        &self.text[..self.len]
    }

    /// As C's `%.17g`, which ZSCAN uses for a large set.
    pub fn format_17g(&mut self, value: f64) -> &[u8] {
        self.format_general(value, 17)
    }

    /// As C's `%g` with 1 to 17 significant digits.
    pub fn format_general(&mut self, value: f64, digits: i32) -> &[u8] {
        if !value.is_finite() || (value.fract() == 0.0 && value.abs() < 10f64.powi(digits)) {
            return self.format(value);
        }
        let (mut significand, mut scale) = grisu::decimal(value.abs());
        // Up to 15 digits survive the way to a double and back, so if they read as it, they are its rounding.
        if digits > 15 || significand >= 10u64.pow(digits as u32) || !value.is_normal() {
            (significand, scale) = rounded(value.abs(), digits);
        }
        while significand.is_multiple_of(10) {
            (significand, scale) = (significand / 10, scale + 1);
        }
        let mut buffer = itoa::Buffer::new();
        let text = buffer.format(significand).as_bytes();
        let exponent = text.len() as i32 + scale - 1;
        self.len = 0;
        self.push(if value < 0.0 { b"-" } else { b"" });
        if (-4..digits).contains(&exponent) {
            self.push_plain(text, scale);
        } else {
            self.push_scientific(text, exponent, 2);
        }
        &self.text[..self.len]
    }

    fn push_any(&mut self, value: f64) {
        if value.is_nan() {
            return self.push(b"nan");
        }
        if value.is_sign_negative() {
            self.push(b"-");
        }
        if value == 0.0 || value.is_infinite() {
            return self.push(if value == 0.0 { b"0" } else { b"inf" });
        }
        let (significand, scale) = grisu::decimal(value.abs());
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(significand).as_bytes();
        let point = digits.len() as i32 + scale;
        if (-6..8).contains(&scale) || scale < 0 && (point - 1).abs() < 4 {
            self.push_plain(digits, scale);
        } else {
            self.push_scientific(digits, point - 1, 1);
        }
    }

    /// `digits` times ten to the `scale`, without an exponent.
    fn push_plain(&mut self, digits: &[u8], scale: i32) {
        const ZEROS: &[u8] = &[b'0'; 17];
        let parts = match digits.len() as i32 + scale {
            _ if scale >= 0 => [digits, &ZEROS[..scale as usize], b""],
            point @ 1.. => [&digits[..point as usize], b".", &digits[point as usize..]],
            point => [b"0.", &ZEROS[..-point as usize], digits],
        };
        parts.into_iter().for_each(|part| self.push(part));
    }

    fn push_scientific(&mut self, digits: &[u8], exponent: i32, min_exponent_digits: usize) {
        let mut buffer = itoa::Buffer::new();
        let power = buffer.format(exponent.abs()).as_bytes();
        let dot: &[u8] = if digits.len() > 1 { b"." } else { b"" };
        let sign: &[u8] = if exponent < 0 { b"e-" } else { b"e+" };
        let zero: &[u8] = if power.len() < min_exponent_digits { b"0" } else { b"" };
        [&digits[..1], dot, &digits[1..], sign, zero, power]
            .into_iter()
            .for_each(|part| self.push(part));
    }

    #[inline]
    fn push(&mut self, part: &[u8]) {
        self.text[self.len..][..part.len()].copy_from_slice(part);
        self.len += part.len();
    }
}

/// A positive value's first `digits` digits, and the power of ten that they are multiplied by.
fn rounded(value: f64, digits: i32) -> (u64, i32) {
    let scientific = format!("{value:.*e}", digits as usize - 1);
    let (mantissa, exponent) = scientific.split_once('e').expect("scientific notation");
    let numerals = mantissa.bytes().filter(u8::is_ascii_digit);
    let significand = numerals.fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
    (significand, exponent.parse::<i32>().expect("scientific notation") + 1 - digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(value: f64) -> String {
        String::from_utf8(Buffer::new().format(value).to_vec()).unwrap()
    }

    /// The texts are those of Redis 8.8.
    #[test]
    fn each_notation_has_its_range() {
        for (value, expected) in [
            (-0.0, "-0"),
            (f64::NEG_INFINITY, "-inf"),
            (-17.0, "-17"),
            (0.1, "0.1"),
            (1e-5, "0.00001"),
            (1.5e-7, "1.5e-7"),
            (1e-320, "1e-320"),
            (1e18, "1000000000000000000"),
            (4.7e18, "4.7e+18"),
            (1e23, "99999999999999990000000"),
            (1.2345678901234569e23, "123456789012345690000000"),
            (13.361389338970184, "13.361389338970184"),
            (2.682209014892578e-6, "2.682209014892578e-6"),
        ] {
            assert_eq!(text(value), expected);
        }
    }

    #[test]
    fn seventeen_digits_follow_c() {
        for (value, expected) in [
            (100.0, "100"),
            (-2.5, "-2.5"),
            (0.1, "0.10000000000000001"),
            (1e-5, "1.0000000000000001e-05"),
            (1e18, "1e+18"),
        ] {
            assert_eq!(Buffer::new().format_17g(value), expected.as_bytes());
        }
    }

    #[test]
    fn fewer_digits_follow_c() {
        for (value, expected) in [
            (55.5, "55.5"),
            (-0.000_123, "-0.000123"),
            (1.5e-5, "1.5e-05"),
            (0.1 + 0.2, "0.3"),
            (2.0 / 3.0, "0.66666666666667"),
            (99_999_999_999_999.9, "1e+14"),
            (999.999_999_999_999, "1000"),
            (1.25e300, "1.25e+300"),
            (5e-324, "4.9406564584125e-324"),
        ] {
            assert_eq!(Buffer::new().format_general(value, 14), expected.as_bytes());
        }
    }

    #[test]
    fn every_text_reads_back() {
        let mut rng = fastrand::Rng::with_seed(1);
        let powers = (0..2047u64).map(|exponent| exponent << 52 | u64::from(exponent == 0));
        for bits in powers.chain((0..50_000).map(|_| rng.u64(..))) {
            let value = f64::from_bits(bits);
            assert!(value.is_nan() || text(value).parse() == Ok(value), "{value:e}");
        }
    }
}
