//! From how many registers have each rank to a count.

use super::{MAX_RANK, REGISTERS};

/// The improved estimator of Ertl, "New cardinality estimation algorithms for HyperLogLog sketches".
pub fn estimate(histogram: &[usize; 64]) -> i64 {
    let registers = REGISTERS as f64;
    let saturated = registers * tau((registers - histogram[MAX_RANK] as f64) / registers);
    let sum = histogram[1..MAX_RANK].iter().rfold(saturated, |sum, &n| (sum + n as f64) * 0.5);
    from_sum(sum, histogram[0])
}

/// `sum` is of 2 to the minus each rank, without the `zeros`.
pub fn from_sum(sum: f64, zeros: usize) -> i64 {
    let registers = REGISTERS as f64;
    let sum = sum + registers * sigma(zeros as f64 / registers);
    let count = (0.5 / std::f64::consts::LN_2 * registers * registers / sum).round();
    // Only forged registers overflow, and this is what Redis answers then.
    if count < i64::MAX as f64 { count as i64 } else { i64::MIN }
}

fn sigma(mut x: f64) -> f64 {
    if x == 1.0 {
        return f64::INFINITY;
    }
    let (mut sum, mut weight, mut before) = (x, 1.0, f64::NAN);
    while sum != before {
        x *= x;
        (before, sum, weight) = (sum, sum + x * weight, weight * 2.0);
    }
    sum
}

fn tau(mut x: f64) -> f64 {
    if x == 0.0 || x == 1.0 {
        return 0.0;
    }
    let (mut sum, mut weight, mut before) = (1.0 - x, 0.5, f64::NAN);
    while sum != before {
        x = x.sqrt();
        (before, sum, weight) = (sum, sum - (1.0 - x) * (1.0 - x) * weight, weight * 0.5);
    }
    sum / 3.0
}
