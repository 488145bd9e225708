//! A string as a row of bits. Bit 0 is the highest of the first byte, and bits past the end are 0.

use std::ops::Range;

use crate::prefetch::prefetch;
use crate::vectors::widest;

/// The `width` bits from `offset` on, as a number. The width is 1 to 64.
#[inline]
pub fn read(bytes: &[u8], offset: usize, width: u32) -> u64 {
    let (span, spare) = span(offset, width);
    (load(bytes, span) >> spare) as u64 & mask(width)
}

/// Writes the low `width` bits of `value`, which must fit in `bytes`.
#[inline]
pub fn write(bytes: &mut [u8], offset: usize, width: u32, value: u64) {
    let (span, spare) = span(offset, width);
    let field = u128::from(mask(width)) << spare;
    let mut window = load(bytes, span.clone()) & !field | u128::from(value) << spare & field;
    for byte in bytes[span].iter_mut().rev() {
        (*byte, window) = (window as u8, window >> 8);
    }
}

/// The bytes that a field touches, and how many bits of the last come after it.
#[inline]
fn span(offset: usize, width: u32) -> (Range<usize>, usize) {
    let end = offset + width as usize;
    (offset / 8..end.div_ceil(8), end.next_multiple_of(8) - end)
}

#[inline]
fn load(bytes: &[u8], span: Range<usize>) -> u128 {
    span.fold(0, |window, index| window << 8 | u128::from(bytes.get(index).copied().unwrap_or(0)))
}

#[inline]
fn mask(width: u32) -> u64 {
    u64::MAX >> (64 - width)
}

/// How many of these bits are set. They must lie within `bytes`.
pub fn count(bytes: &[u8], bits: Range<usize>) -> usize {
    let bytes = &bytes[bits.start / 8..bits.end.div_ceil(8)];
    let (Some(first), Some(last)) = (bytes.first(), bytes.last()) else { return 0 };
    let before = first & !(0xff >> (bits.start % 8));
    let after = last & !(0xff << (bits.end.next_multiple_of(8) - bits.end));
    ones(bytes) - (before.count_ones() + after.count_ones()) as usize
}

widest! {
    fn ones(bytes: &[u8]) -> usize {
        let (words, tail) = bytes.as_chunks();
        let mut ones = 0;
        for word in words {
            ones += u64::from_ne_bytes(*word).count_ones() as usize;
        }
        ones + tail.iter().map(|byte| byte.count_ones() as usize).sum::<usize>()
    }
}

widest! {
    /// How many bytes at the start are `filler`.
    fn leading(bytes: &[u8], filler: u8) -> usize {
        let is_filler =
            |block: &&[u8; 256]| block.iter().fold(0, |any, byte| any | byte ^ filler) == 0;
        let passed = 256 * bytes.as_chunks().0.iter().take_while(is_filler).count();
        let words = bytes[passed..].as_chunks().0.iter();
        let passed = passed + 8 * words.take_while(|&&word| word == [filler; 8]).count();
        passed + bytes[passed..].iter().take_while(|&&byte| byte == filler).count()
    }
}

/// The first of these bits that equals `bit`. They must lie within `bytes`.
pub fn position(bytes: &[u8], bit: bool, bits: Range<usize>) -> Option<usize> {
    let other = if bit { 0 } else { 0xff };
    let (first, bytes) = (bits.start / 8, &bytes[..bits.end.div_ceil(8)]);
    let (index, found) = match (bytes.get(first)? ^ other) & 0xff >> (bits.start % 8) {
        0 => {
            let index = first + 1 + leading(&bytes[first + 1..], other);
            (index, bytes.get(index)? ^ other)
        }
        found => (first, found),
    };
    Some(index * 8 + found.leading_zeros() as usize).filter(|&position| position < bits.end)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    And,
    Or,
    Xor,
    Not,
    /// In the first and none of the others.
    Diff,
    /// In any of the others, and not the first.
    Diff1,
    /// In the first and any of the others.
    AndOr,
    /// In exactly one.
    One,
}

/// So much of the result stays in the processor's registers while all the sources are applied to it.
const PIECE_BYTES: usize = 256;
const AHEAD_BYTES: usize = 4 * PIECE_BYTES;

impl Operator {
    /// The result is as long as the longest source.
    pub fn apply(self, first: &[u8], others: &[&[u8]]) -> Vec<u8> {
        apply(self, first, others)
    }
}

widest! {
    fn apply(operator: Operator, first: &[u8], others: &[&[u8]]) -> Vec<u8> {
        let only_first = |first: u8, _: u8| first;
        let gather = |first: u8, any: u8, byte: u8| (first, any | byte);
        match operator {
            Operator::And => fold(first, others, |all, _, byte| (all & byte, 0), only_first),
            Operator::Or => fold(first, others, |any, _, byte| (any | byte, 0), only_first),
            Operator::Xor => fold(first, others, |odd, _, byte| (odd ^ byte, 0), only_first),
            Operator::Not => fold(first, others, gather, |first, _| !first),
            Operator::Diff => fold(first, others, gather, |first, any| first & !any),
            Operator::Diff1 => fold(first, others, gather, |first, any| !first & any),
            Operator::AndOr => fold(first, others, gather, |first, any| first & any),
            Operator::One => fold(
                first,
                others,
                |seen, repeated, byte| (seen | byte, repeated | seen & byte),
                |seen, repeated| seen & !repeated,
            ),
        }
    }
}

/// Each byte of the result is made of two, which start as the first source's and 0, and take a
/// `step` for each other source's.
#[inline(always)]
fn fold(
    first: &[u8],
    others: &[&[u8]],
    step: impl Fn(u8, u8, u8) -> (u8, u8),
    finish: impl Fn(u8, u8) -> u8,
) -> Vec<u8> {
    let len = others.iter().map(|source| source.len()).fold(first.len(), usize::max);
    let (mut result, mut padded) =
        (Vec::with_capacity(len.div_ceil(PIECE_BYTES)), [0; PIECE_BYTES]);
    for start in (0..len).step_by(PIECE_BYTES) {
        let (mut main, mut aside) = (*piece(first, start, &mut padded), [0; PIECE_BYTES]);
        for source in others {
            let bytes = piece(source, start, &mut padded);
            for at in 0..PIECE_BYTES {
                (main[at], aside[at]) = step(main[at], aside[at], bytes[at]);
            }
        }
        for at in 0..PIECE_BYTES {
            main[at] = finish(main[at], aside[at]);
        }
        result.push(main);
    }
    let mut result = result.into_flattened();
    result.truncate(len);
    result
}

/// Past the source's end there are zeros.
#[inline(always)]
fn piece<'a>(
    source: &'a [u8],
    start: usize,
    padded: &'a mut [u8; PIECE_BYTES],
) -> &'a [u8; PIECE_BYTES] {
    let rest = source.get(start..).unwrap_or_default();
    if let Some(whole) = rest.first_chunk() {
        for line in 0..PIECE_BYTES / 64 {
            prefetch(whole.as_ptr().wrapping_add(AHEAD_BYTES + 64 * line));
        }
        return whole;
    }
    *padded = [0; PIECE_BYTES];
    padded[..rest.len()].copy_from_slice(rest);
    padded
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn bit(bytes: &[u8], index: usize) -> bool {
        bytes.get(index / 8).is_some_and(|byte| byte & 0x80 >> (index % 8) != 0)
    }

    /// Noise, or long runs of one bit with a little noise.
    fn bitmap(rng: &mut Rng, max_len: usize) -> Vec<u8> {
        let (fill, noise) = (if rng.bool() { 0 } else { 0xff }, if rng.bool() { 1 } else { 300 });
        (0..rng.usize(1..max_len))
            .map(|_| if rng.u32(..noise) == 0 { rng.u8(..) } else { fill })
            .collect()
    }

    #[test]
    fn ranges_and_fields_agree_with_single_bits() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..300 {
            let mut bytes = bitmap(&mut rng, 2000);
            let end = rng.usize(1..=bytes.len() * 8);
            let bits = rng.usize(..=end)..end;
            assert_eq!(
                count(&bytes, bits.clone()),
                bits.clone().filter(|&at| bit(&bytes, at)).count()
            );
            for wanted in [false, true] {
                let expected = bits.clone().find(|&at| bit(&bytes, at) == wanted);
                assert_eq!(position(&bytes, wanted, bits.clone()), expected);
            }

            let (width, value, before) = (rng.usize(1..=end.min(64)), rng.u64(..), bytes.clone());
            write(&mut bytes, end - width, width as u32, value);
            assert_eq!(read(&bytes, end - width, width as u32), value & mask(width as u32));
            for at in end.saturating_sub(80)..end + 16 {
                let written =
                    (end - width..end).contains(&at).then(|| value >> (end - 1 - at) & 1 == 1);
                assert_eq!(bit(&bytes, at), written.unwrap_or(bit(&before, at)));
            }
        }
    }

    #[test]
    fn operators_agree_with_single_bits() {
        use Operator::*;
        let mut rng = Rng::with_seed(2);
        for operator in [And, Or, Xor, Not, Diff, Diff1, AndOr, One].repeat(3) {
            let [first, a, b] = [(); 3].map(|()| bitmap(&mut rng, 3 * PIECE_BYTES));
            let result = operator.apply(&first, &[&a, &b]);
            assert_eq!(result.len(), first.len().max(a.len()).max(b.len()));
            for at in (0..result.len() * 8).step_by(37) {
                let (first, others) =
                    (bit(&first, at), u8::from(bit(&a, at)) + u8::from(bit(&b, at)));
                let all = u8::from(first) + others;
                let expected = match operator {
                    And => all == 3,
                    Or => all > 0,
                    Xor => all % 2 == 1,
                    Not => !first,
                    Diff => first && others == 0,
                    Diff1 => !first && others > 0,
                    AndOr => first && others > 0,
                    One => all == 1,
                };
                assert_eq!(bit(&result, at), expected, "{operator:?} at {at}");
            }
        }
    }
}
