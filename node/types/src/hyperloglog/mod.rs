//! HyperLogLog counters, which are strings in Redis's format.
//!
//! ```text
//! "HYLL"  encoding:1  unused:3  cached count:8  registers
//! ```
//!
//! Dense registers take six bits each, and [`sparse`] ones are run-length coded. A client can
//! write any bytes into the string, so nothing here trusts them.

mod estimate;
mod registers;
pub mod sparse;
#[cfg(test)]
mod tests;

use estimate::estimate;
pub use registers::Registers;
use registers::{pack, unpack};
use sparse::{Bookmark, Raised};

use crate::prefetch::prefetch;
use crate::string::StrMut;

const INDEX_BITS: u32 = 14;
pub const REGISTERS: usize = 1 << INDEX_BITS;
/// The highest value that a hash can give to a register.
const MAX_RANK: usize = 64 - INDEX_BITS as usize + 1;
const HEADER_BYTES: usize = 16;
const DENSE_BYTES: usize = HEADER_BYTES + REGISTERS * 6 / 8;
const ENCODING_AT: usize = 4;
const DENSE: u8 = 0;
const SPARSE: u8 = 1;
const CACHE_AT: usize = 8;
/// In the last byte of the header.
const STALE: u8 = 0x80;

/// A counter that has seen nothing.
pub const EMPTY: &[u8] = b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\0\x7f\xff";

/// The runs of a sparse counter do not add up to its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// What an element says: that a register is at least this high.
#[derive(Clone, Copy)]
pub struct Observation {
    register: usize,
    rank: u8,
}

impl Observation {
    #[inline]
    pub fn of(element: &[u8]) -> Self {
        let hash = murmur64a(element);
        let rank = (hash >> INDEX_BITS | 1 << (MAX_RANK - 1)).trailing_zeros() + 1;
        Self { register: hash as usize % REGISTERS, rank: rank as u8 }
    }

    /// Starts loading the header and the register, if the string is a dense counter.
    #[inline]
    pub fn prefetch(self, string: &[u8]) {
        if string.len() == DENSE_BYTES {
            prefetch(&string[0]);
            prefetch(&string[HEADER_BYTES + self.register / 4 * 3]);
        }
    }
}

/// A string with a counter's header.
#[derive(Clone, Copy)]
pub struct Counter<'a>(&'a [u8]);

impl<'a> Counter<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let fits = match bytes {
            [b'H', b'Y', b'L', b'L', DENSE, ..] => bytes.len() == DENSE_BYTES,
            [b'H', b'Y', b'L', b'L', SPARSE, ..] => bytes.len() >= HEADER_BYTES,
            _ => false,
        };
        fits.then_some(Self(bytes))
    }

    #[inline]
    pub fn is_dense(self) -> bool {
        self.0[ENCODING_AT] == DENSE
    }

    /// The runs of a sparse counter.
    pub fn runs(self) -> impl Iterator<Item = sparse::Run> {
        sparse::runs(self.body())
    }

    #[inline]
    pub fn cached_count(self) -> Option<i64> {
        Some(i64::from_le_bytes(*self.0[CACHE_AT..].first_chunk()?)).filter(|&count| count >= 0)
    }

    #[inline]
    pub fn check(self) -> Result<(), Corrupt> {
        if self.is_dense() { Ok(()) } else { sparse::check(self.0) }
    }

    pub fn count(self) -> Result<i64, Corrupt> {
        if self.is_dense() {
            let mut registers = Registers::default();
            return registers.merge(self).map(|()| registers.count());
        }
        let mut histogram = [0; 64];
        sparse::walk(self.body(), |registers, rank| {
            histogram[usize::from(rank)] += registers.len()
        })?;
        Ok(estimate(&histogram))
    }

    #[inline]
    fn body(self) -> &'a [u8] {
        &self.0[HEADER_BYTES..]
    }
}

/// Changes a string that [`Counter::new`] has accepted.
pub struct CounterMut<'a> {
    pub string: StrMut<'a>,
    /// The setting `hll-sparse-max-bytes`.
    pub sparse_max_bytes: usize,
}

impl CounterMut<'_> {
    #[inline]
    pub fn view(&self) -> Counter<'_> {
        Counter(self.string.bytes())
    }

    /// Returns whether the register changed.
    #[inline]
    pub fn observe(&mut self, seen: Observation) -> Result<bool, Corrupt> {
        self.observe_all([seen].into_iter()).map(|changes| changes > 0)
    }

    /// Returns how many of them changed a register.
    #[inline]
    pub fn observe_all(
        &mut self,
        mut all: impl ExactSizeIterator<Item = Observation>,
    ) -> Result<usize, Corrupt> {
        let mut changes = 0;
        while all.len() > 0 && !self.view().is_dense() {
            let batch = all.by_ref().take(sparse::BATCH).map(|seen| (seen, Bookmark::default()));
            changes += self.observe_sparse(&mut batch.collect())?;
        }
        Ok(changes + all.filter(|&seen| self.observe_dense(seen)).count())
    }

    /// The changes are made in the order given, on which Redis's bytes depend.
    fn observe_sparse(&mut self, batch: &mut sparse::Batch) -> Result<usize, Corrupt> {
        sparse::sift(self.string.bytes(), batch)?;
        if batch.is_empty() {
            return Ok(0);
        }
        let (mut bytes, mut changes, mut done) = (self.draft(), 0, 0);
        while let [next, later @ ..] = &mut batch[done..] {
            match sparse::raise_before(&mut bytes, *next, later, self.sparse_max_bytes)? {
                Raised::No => {}
                Raised::Yes => changes += 1,
                Raised::OnlyIfDense => break,
            }
            done += 1;
        }
        let rest = &batch[done..];
        if changes > 0 {
            self.string.set(&bytes);
            self.forget_count();
        }
        if !rest.is_empty() {
            self.make_dense()?;
        }
        Ok(changes + rest.iter().filter(|(seen, _)| self.observe_dense(*seen)).count())
    }

    /// A copy with room to grow, so that the item is resized once.
    fn draft(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.string.bytes().len() + 4 * sparse::BATCH);
        bytes.extend_from_slice(self.string.bytes());
        bytes
    }

    #[inline]
    fn observe_dense(&mut self, seen: Observation) -> bool {
        let bytes = self.string.bytes_mut();
        let group = &mut bytes[HEADER_BYTES..].as_chunks_mut().0[seen.register / 4];
        let mut ranks = unpack(group);
        if ranks[seen.register % 4] >= seen.rank {
            return false;
        }
        ranks[seen.register % 4] = seen.rank;
        *group = pack(&ranks);
        bytes[HEADER_BYTES - 1] |= STALE;
        true
    }

    /// Takes on registers that are nowhere lower than its own.
    pub fn raise_to(&mut self, registers: &Registers, dense: bool) -> Result<(), Corrupt> {
        match if dense { None } else { self.raised_sparse(registers)? } {
            Some(bytes) => self.string.set(&bytes),
            None => self.write_dense(registers),
        }
        self.forget_count();
        Ok(())
    }

    /// `None` if the registers need the dense form.
    fn raised_sparse(&self, registers: &Registers) -> Result<Option<Vec<u8>>, Corrupt> {
        let (mut bytes, mut bookmark) = (self.draft(), Bookmark::default());
        for seen in registers.observations() {
            if let Raised::OnlyIfDense =
                sparse::raise(&mut bytes, seen, self.sparse_max_bytes, &mut bookmark)?
            {
                return Ok(None);
            }
        }
        Ok(Some(bytes))
    }

    pub fn make_dense(&mut self) -> Result<(), Corrupt> {
        let mut registers = Registers::default();
        registers.merge(self.view())?;
        self.write_dense(&registers);
        Ok(())
    }

    pub fn remember_count(&mut self, count: i64) {
        self.string.bytes_mut()[CACHE_AT..HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
    }

    #[inline]
    pub fn forget_count(&mut self) {
        self.string.bytes_mut()[HEADER_BYTES - 1] |= STALE;
    }

    fn write_dense(&mut self, registers: &Registers) {
        self.string.resize(DENSE_BYTES);
        let bytes = self.string.bytes_mut();
        bytes[ENCODING_AT] = DENSE;
        registers.write_dense(&mut bytes[HEADER_BYTES..]);
    }
}

/// Appleby's MurmurHash64A, with the seed that the format prescribes.
#[inline]
fn murmur64a(bytes: &[u8]) -> u64 {
    let multiply = |x: u64| x.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let fold = |x: u64| x ^ x >> 47;
    let (words, tail) = bytes.as_chunks();
    let mut hash = 0xadc8_3b19 ^ multiply(bytes.len() as u64);
    for &word in words {
        hash = multiply(hash ^ multiply(fold(multiply(u64::from_le_bytes(word)))));
    }
    if !tail.is_empty() {
        hash = multiply(hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
    }
    fold(multiply(fold(hash)))
}
