//! Work on all the registers at once.

use super::estimate::{estimate, from_sum};
use super::{Corrupt, Counter, Observation, REGISTERS, sparse};
use crate::vectors::widest;

/// The union of some counters, a byte to a register.
#[repr(align(64))]
pub struct Registers(pub(super) [u8; REGISTERS]);

impl Default for Registers {
    fn default() -> Self {
        Self([0; REGISTERS])
    }
}

impl Registers {
    pub fn ranks(&self) -> &[u8] {
        &self.0
    }

    pub fn merge(&mut self, counter: Counter<'_>) -> Result<(), Corrupt> {
        if counter.is_dense() {
            merge_dense(&mut self.0, counter.body());
            return Ok(());
        }
        sparse::walk(counter.body(), |registers, rank| {
            if rank > 0 {
                self.0[registers].iter_mut().for_each(|own| *own = rank.max(*own));
            }
        })
    }

    pub fn count(&self) -> i64 {
        if let Some((sum, zeros)) = exact_sum(&self.0) {
            return from_sum(sum, zeros);
        }
        let mut histogram = [0; 64];
        self.0.iter().for_each(|&rank| histogram[usize::from(rank)] += 1);
        estimate(&histogram)
    }

    /// One for each register that is not zero, in order.
    pub(super) fn observations(&self) -> impl Iterator<Item = Observation> {
        let words = self.0.as_chunks::<8>().0.iter().enumerate();
        words.filter(|(_, word)| **word != [0; 8]).flat_map(|(index, word)| {
            let ranks = (8 * index..).zip(*word).filter(|&(_, rank)| rank > 0);
            ranks.map(|(register, rank)| Observation { register, rank })
        })
    }

    pub(super) fn write_dense(&self, body: &mut [u8]) {
        write_dense(&self.0, body);
    }
}

widest! {
    fn merge_dense(ranks: &mut [u8; REGISTERS], body: &[u8]) {
        for (own, group) in ranks.as_chunks_mut::<4>().0.iter_mut().zip(body.as_chunks().0) {
            let [a, b, c, d] = unpack(group);
            *own = [own[0].max(a), own[1].max(b), own[2].max(c), own[3].max(d)];
        }
    }
}

widest! {
    fn write_dense(ranks: &[u8; REGISTERS], body: &mut [u8]) {
        // Eight registers become 48 bits, and four of those become three words.
        let squeeze = |ranks: &[u8; 8]| {
            let word = u64::from_le_bytes(*ranks);
            let pairs = word & 0x003f_003f_003f_003f | word >> 2 & 0x0fc0_0fc0_0fc0_0fc0;
            let fours = pairs & 0x0fff_0000_0fff | pairs >> 4 & 0x00ff_f000_00ff_f000;
            fours & 0xff_ffff | fours >> 8 & 0xffff_ff00_0000
        };
        let words = body.as_chunks_mut::<8>().0.as_chunks_mut::<3>().0;
        for (words, [a, b, c, d]) in words.iter_mut().zip(ranks.as_chunks().0.as_chunks().0) {
            let [a, b, c, d] = [squeeze(a), squeeze(b), squeeze(c), squeeze(d)];
            words[0] = (a | b << 48).to_le_bytes();
            words[1] = (b >> 16 | c << 32).to_le_bytes();
            words[2] = (c >> 32 | d << 16).to_le_bytes();
        }
    }
}

widest! {
    /// The sum of 2 to the minus each rank above zero, and how many are zero. `None` if the sum
    /// would be rounded, since the result then depends on the order of adding.
    fn exact_sum(ranks: &[u8; REGISTERS]) -> Option<(f64, usize)> {
        const MAX_EXACT: u8 = (f64::MANTISSA_DIGITS - 1 - REGISTERS.ilog2()) as u8;
        let (mut highest, mut zeros, mut sum) = (0, 0_u16, 0_u64);
        for &rank in ranks {
            (highest, zeros) = (highest.max(rank), zeros + u16::from(rank == 0));
        }
        for &rank in ranks {
            sum += (1_u64 << MAX_EXACT).wrapping_shr(rank.into());
        }
        let sum = sum as f64 / (1_u64 << MAX_EXACT) as f64 - f64::from(zeros);
        (highest <= MAX_EXACT).then_some((sum, zeros.into()))
    }
}

#[inline(always)]
pub(super) fn unpack(&[low, middle, high]: &[u8; 3]) -> [u8; 4] {
    [low & 63, (low >> 6 | middle << 2) & 63, (middle >> 4 | high << 4) & 63, high >> 2]
}

#[inline(always)]
pub(super) fn pack(&[a, b, c, d]: &[u8; 4]) -> [u8; 3] {
    [a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2]
}
