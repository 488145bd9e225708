//! Writes the format's numbers and strings into memory.

use std::mem;

use keelkv_types::Element;
use keelkv_types::number::parse_i64;

use super::input::{COMPRESSED, INT_8, INT_16, INT_32};
use super::lzf::Compressor;

/// Output is kept in pieces of about this size, so a large value needs no large allocation.
const PIECE_BYTES: usize = 256 * 1024;
const MIN_DRAINED_PIECES: usize = 4;
/// Shorter strings seldom shrink.
const MIN_COMPRESSED_BYTES: usize = 21;
/// A compressed string has to be whole in memory before its length can be written.
const MAX_COMPRESSED_BYTES: usize = 16 << 20;

/// Takes output early, in the middle of a large value.
pub trait Drain {
    /// May remove pieces from the front.
    fn drain(&mut self, pieces: &mut Vec<Vec<u8>>);
}

impl Drain for () {
    fn drain(&mut self, _: &mut Vec<Vec<u8>>) {}
}

pub struct Output<D = ()> {
    pub drain: D,
    pieces: Vec<Vec<u8>>,
    piece_bytes: usize,
    last: Vec<u8>,
    compressor: Option<Compressor>,
}

impl<D: Drain> Output<D> {
    pub fn new(compress: bool, drain: D) -> Self {
        let compressor = compress.then(Compressor::default);
        Self { drain, pieces: Vec::new(), piece_bytes: 0, last: Vec::new(), compressor }
    }

    /// What has been written since the last [`Self::take`], drained or not.
    #[inline]
    pub fn len(&self) -> usize {
        self.piece_bytes + self.last.len()
    }

    /// Makes room for about this much, within one piece.
    pub fn reserve(&mut self, bytes: usize) {
        self.last.reserve(bytes.min(PIECE_BYTES) + 32);
    }

    /// Takes everything that has been written.
    pub fn take(&mut self) -> Vec<Vec<u8>> {
        self.pieces.push(mem::take(&mut self.last));
        self.piece_bytes = 0;
        mem::take(&mut self.pieces)
    }

    #[inline]
    pub fn byte(&mut self, byte: u8) {
        self.last.push(byte);
    }

    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) {
        if self.last.len() + bytes.len() <= PIECE_BYTES {
            self.last.extend_from_slice(bytes);
        } else {
            self.raw_in_new_pieces(bytes);
        }
    }

    #[cold]
    fn raw_in_new_pieces(&mut self, bytes: &[u8]) {
        for part in bytes.chunks(PIECE_BYTES) {
            self.piece_bytes += self.last.len();
            self.pieces.push(mem::replace(&mut self.last, Vec::with_capacity(PIECE_BYTES + 32)));
            self.last.extend_from_slice(part);
            if self.pieces.len() >= MIN_DRAINED_PIECES {
                self.drain.drain(&mut self.pieces);
            }
        }
    }

    #[inline]
    pub fn number(&mut self, number: u64) {
        match number {
            0..0x40 => self.byte(number as u8),
            0x40..0x4000 => self.raw(&(number as u16 | 0x4000).to_be_bytes()),
            0x4000..=0xffff_ffff => self.tagged(0x80, &(number as u32).to_be_bytes()),
            _ => self.tagged(0x81, &number.to_be_bytes()),
        }
    }

    #[inline]
    pub fn count(&mut self, count: usize) {
        self.number(count as u64);
    }

    #[inline]
    pub fn tagged(&mut self, tag: u8, bytes: &[u8]) {
        self.byte(tag);
        self.raw(bytes);
    }

    #[inline]
    pub fn string(&mut self, bytes: &[u8]) {
        if bytes.len() <= "-2147483648".len()
            && let Some(value) = parse_i64(bytes).and_then(|value| value.try_into().ok())
        {
            return self.int(value);
        }
        if !(MIN_COMPRESSED_BYTES..=MAX_COMPRESSED_BYTES).contains(&bytes.len())
            || !self.compressed(bytes)
        {
            self.count(bytes.len());
            self.raw(bytes);
        }
    }

    #[inline]
    pub fn element(&mut self, element: Element<'_>) {
        match element {
            Element::Int(value) if let Ok(value) = value.try_into() => self.int(value),
            _ => self.string(&element.text()),
        }
    }

    #[inline]
    fn int(&mut self, value: i32) {
        let (tag, width) = match value {
            -0x80..0x80 => (INT_8, 1),
            -0x8000..0x8000 => (INT_16, 2),
            _ => (INT_32, 4),
        };
        let [a, b, c, d] = value.to_le_bytes();
        self.raw(&[tag, a, b, c, d]); // a copy of a fixed size needs no call
        self.last.truncate(self.last.len() - (4 - width));
    }

    /// False if that would not save anything.
    fn compressed(&mut self, bytes: &[u8]) -> bool {
        let Some(compressor) = &mut self.compressor else { return false };
        let Some(packed) = compressor.compress(bytes) else { return false };
        self.byte(COMPRESSED);
        self.count(packed.len());
        self.count(bytes.len());
        self.raw(&packed);
        if let Some(compressor) = self.compressor.as_mut().filter(|_| packed.len() < PIECE_BYTES) {
            compressor.recycle(packed);
        }
        true
    }
}
