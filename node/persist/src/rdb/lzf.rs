//! LZF: runs of up to 32 literal bytes, and copies of up to 264 bytes from up to 8 KiB back.

use std::mem;

use super::{Fault, Input, Parsed, ensure};

const MAX_LITERALS: usize = 32;
const MAX_COPY: usize = 264;
const MAX_DISTANCE: usize = 1 << 13;
const TABLE_BITS: u32 = 11;
/// What compressing must save to pay for the second length.
const MIN_SAVING: usize = 4;

/// After this many strings in a row that did not shrink, only a sample of the short ones is tried.
const PATIENCE: u64 = 64;
const SAMPLE_PERIOD: u64 = 17;
const ALWAYS_TRIED_BYTES: usize = 1024;

const DAMAGED: &str = "a compressed string is damaged";

/// Allocates as the output appears, not what `len` claims.
pub fn expand(packed: &[u8], len: usize) -> Parsed<Vec<u8>> {
    let mut out = Vec::with_capacity(len.min(4096 + 2 * packed.len()));
    let mut input = Input(packed);
    let mut step = || {
        let control = usize::from(input.byte()?);
        if control < MAX_LITERALS {
            out.extend_from_slice(input.take(control + 1)?);
        } else {
            let extra = if control >> 5 == 7 { input.byte()?.into() } else { 0 };
            let distance = ((control & 0x1f) << 8 | usize::from(input.byte()?)) + 1;
            let from = out.len().checked_sub(distance).ok_or(DAMAGED)?;
            let end = out.len() + (control >> 5) + extra + 2;
            if distance == 1 {
                out.resize(end, out[from]);
            }
            while out.len() < end {
                out.extend_from_within(from..out.len().min(from + end - out.len()));
            }
        }
        Ok::<_, Fault>(!input.0.is_empty() && out.len() <= len)
    };
    while step().map_err(|_| DAMAGED)? {}
    ensure(out.len() == len, DAMAGED).map(|()| out)
}

pub struct Compressor {
    /// The low bits of where some four bytes were last seen. It is never cleared, so an entry may
    /// be from another string: it is a guess, to be checked.
    seen: Box<[u16; 1 << TABLE_BITS]>,
    spare: Vec<u8>,
    /// Strings since the last that shrank.
    failures: u64,
}

impl Default for Compressor {
    fn default() -> Self {
        Self { seen: Box::new([0; _]), spare: Vec::new(), failures: 0 }
    }
}

impl Compressor {
    /// `None` if the result would not be smaller, or is unlikely to be.
    pub fn compress(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.failures += 1;
        if self.failures > PATIENCE
            && bytes.len() < ALWAYS_TRIED_BYTES
            && !self.failures.is_multiple_of(SAMPLE_PERIOD)
        {
            return None;
        }
        self.pack(bytes).inspect(|_| self.failures = 0)
    }

    fn pack(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        let out = &mut self.spare;
        out.clear();
        let (mut at, mut done, mut misses) = (0, 0, 0);
        while let Some(word) = bytes.get(at..).and_then(<[u8]>::first_chunk::<4>) {
            let hash = u32::from_le_bytes(*word).wrapping_mul(0x9e37_79b1) >> (32 - TABLE_BITS);
            let seen = mem::replace(&mut self.seen[hash as usize], at as u16);
            let distance = usize::from((at as u16).wrapping_sub(seen));
            // Comparing the bytes first leaves only branches that are easy to predict.
            let guess = bytes.get(at.wrapping_sub(distance).min(at.wrapping_sub(1))..);
            if guess.and_then(<[u8]>::first_chunk) != Some(word)
                || !(1..=at.min(MAX_DISTANCE)).contains(&distance)
            {
                // Ever longer strides get through random data quickly.
                misses += 1;
                at += (1 + misses / 8).min(64);
                continue;
            }
            let len =
                common_prefix(&bytes[at - distance..], &bytes[at..bytes.len().min(at + MAX_COPY)]);
            literals(out, &bytes[done..at]);
            let [high, low] = (distance as u16 - 1).to_be_bytes();
            match len - 2 {
                short @ ..7 => out.extend([(short as u8) << 5 | high, low]),
                long => out.extend([7 << 5 | high, (long - 7) as u8, low]),
            }
            (at, done, misses) = (at + len, at + len, 0);
        }
        let rest = &bytes[done..];
        if out.len() + rest.len() + rest.len().div_ceil(MAX_LITERALS) + MIN_SAVING > bytes.len() {
            out.clear();
            out.shrink_to(1 << 16);
            return None;
        }
        literals(out, rest);
        Some(mem::take(out))
    }

    /// Takes a result back, to use its memory for the next.
    pub fn recycle(&mut self, packed: Vec<u8>) {
        self.spare = packed;
    }
}

/// `earlier` is at least as long as `later`.
fn common_prefix(earlier: &[u8], later: &[u8]) -> usize {
    let words = earlier.as_chunks::<8>().0.iter().zip(later.as_chunks::<8>().0);
    let whole = 8 * words.take_while(|(a, b)| a == b).count();
    whole + earlier[whole..].iter().zip(&later[whole..]).take_while(|(a, b)| a == b).count()
}

fn literals(out: &mut Vec<u8>, bytes: &[u8]) {
    for run in bytes.chunks(MAX_LITERALS) {
        out.push(run.len() as u8 - 1);
        out.extend_from_slice(run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_compressed_expands_to_the_same_bytes() {
        let (mut rng, mut compressor) = (fastrand::Rng::with_seed(1), Compressor::default());
        let mut compressed = 0;
        for round in 0..500 {
            let (mut bytes, len) =
                (vec![0], rng.usize(..if round % 100 == 0 { 200_000 } else { 900 }));
            while bytes.len() < len {
                let distance = rng.usize(1..=bytes.len().min(9000));
                (0..rng.usize(..300)).for_each(|_| bytes.push(bytes[bytes.len() - distance]));
                (0..rng.usize(..50)).for_each(|_| bytes.push(rng.u8(..)));
            }
            let Some(packed) = compressor.compress(&bytes) else { continue };
            assert!(expand(&packed, bytes.len()).unwrap() == bytes);
            assert!(expand(&packed, bytes.len() - 1).is_err());
            assert!(expand(&packed, u32::MAX as usize).is_err());
            compressed += 1;
        }
        assert!(compressed > 400);
    }
}
