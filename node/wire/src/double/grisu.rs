//! Grisu2, from Loitsch, "Printing floating-point numbers quickly and accurately with integers".
//!
//! For about one double in a thousand its digits are not the shortest or the nearest. Redis prints
//! those digits, so an exact method such as Ryu would give other replies.

const FIRST_POWER: i32 = -348;
const POWER_STEP: i32 = 8;

/// Every eighth power of ten as a normalised significand and a binary exponent.
static POWERS: [(u64, i32); 87] = {
    let mut powers = [(0, 0); 87];
    let mut index = 0;
    while index < powers.len() {
        powers[index] = power_of_ten(FIRST_POWER + POWER_STEP * index as i32);
        index += 1;
    }
    powers
};

/// Works in 124 bits, so that the errors of all the steps stay far below the 64 that are kept.
const fn power_of_ten(mut power: i32) -> (u64, i32) {
    let (mut significand, mut exponent) = (1u128 << 123, -123);
    while power != 0 {
        significand = if power > 0 { significand * 10 } else { (significand << 4) / 10 };
        let excess = 4 - significand.leading_zeros();
        significand >>= excess;
        exponent += excess as i32 - if power > 0 { 0 } else { 4 };
        power -= power.signum();
    }
    (((significand + (1 << 59)) >> 60) as u64, exponent + 60)
}

/// Digits and a power of ten whose product reads back as `value`, which is positive and finite.
pub fn decimal(value: f64) -> (u64, i32) {
    const HIDDEN: u64 = 1 << 52;
    let (fraction, biased) = (value.to_bits() % HIDDEN, (value.to_bits() >> 52) as i32);
    let significand = if biased == 0 { fraction } else { fraction | HIDDEN };
    let shift = significand.leading_zeros();
    let (exact, exponent) = (significand << shift, biased.max(1) - 1075 - shift as i32);
    let gap_above = 1 << (shift - 1);
    let gap_below = if significand == HIDDEN { gap_above / 2 } else { gap_above };

    // The first power that leaves at most 60 bits after the binary point.
    let estimate = (f64::from(-exponent - 87) * std::f64::consts::LOG10_2) as i32;
    let mut index = ((estimate - FIRST_POWER) / POWER_STEP) as usize;
    while exponent + POWERS[index].1 + 64 < -60 {
        index += 1;
    }
    while exponent + POWERS[index].1 + 64 > -32 {
        index -= 1;
    }
    let (power, power_exponent) = POWERS[index];
    let scaled = |x: u64| ((u128::from(x) * u128::from(power) + (1 << 63)) >> 64) as u64;
    let high = scaled(exact + gap_above) - 1;
    let mut slack = high - (scaled(exact - gap_below) + 1);
    let mut excess = high - scaled(exact);

    // Take digits of `high` until what they leave out is within the slack.
    let point = -(exponent + power_exponent + 64) as u32;
    let (mut digits, mut rest, mut unit) = (high >> point, high % (1 << point), 1u64 << point);
    let mut scale = -(FIRST_POWER + POWER_STEP * index as i32);
    if rest <= slack {
        while digits >= 10 && rest + digits % 10 * unit <= slack {
            (digits, rest, unit) = (digits / 10, rest + digits % 10 * unit, unit * 10);
            scale += 1;
        }
    } else {
        while rest >= slack {
            (rest, slack, excess) = (rest * 10, slack * 10, excess.wrapping_mul(10));
            (digits, rest) = (digits * 10 + (rest >> point), rest & (unit - 1));
            scale -= 1;
        }
    }
    // Step down towards the value while that comes nearer and stays within the slack.
    while rest < excess
        && slack - rest >= unit
        && (rest + unit < excess || excess - rest > rest + unit - excess)
    {
        (digits, rest) = (digits - 1, rest + unit);
    }
    (digits, scale)
}
