//! Writes a packed body in one go, without searching it for each entry that is added.

use super::{Encoded, Needle, Reader, count_bytes};
use crate::{Item, KeyHash};

/// Four bits for each entry of a hash at its usual limit.
const FILTER_BITS: usize = 2048;

pub struct Builder {
    elements: Vec<u8>,
    count: usize,
    /// A bit for the hash of each entry's name. Only a name whose bit is set has to be searched for.
    names: [u64; FILTER_BITS / 64],
}

impl Default for Builder {
    #[inline]
    fn default() -> Self {
        Self { elements: Vec::with_capacity(1024), count: 0, names: [0; _] }
    }
}

impl Builder {
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.elements.len()
    }

    /// Counts one more entry of `width` elements, unless one has this name. Its elements must follow.
    #[inline(always)]
    pub fn begin_new(&mut self, name: &[u8], needle: &Needle<'_>, width: usize) -> bool {
        let bit = KeyHash::of(name).short() as usize % FILTER_BITS;
        let (word, mask) = (&mut self.names[bit / 64], 1 << (bit % 64));
        let reader = Reader { body: &self.elements, at: 0 };
        let is_new = *word & mask == 0 || reader.find(needle, width).is_none();
        *word |= mask;
        self.count += usize::from(is_new);
        is_new
    }

    #[inline(always)]
    pub fn push(&mut self, element: Encoded<'_>) {
        let end = self.elements.len() + element.head().len();
        self.elements.extend_from_slice(&element.head); // a copy of a fixed size needs no call
        self.elements.truncate(end);
        if !element.tail.is_empty() {
            self.elements.extend_from_slice(element.tail);
        }
    }

    /// Replaces the item's body.
    pub fn finish(&self, item: &mut Item) {
        let (count, len) = count_bytes(self.count);
        item.splice(0..item.body().len(), &[&count[..len], &self.elements]);
    }
}

/// Replaces the body with `count` entries made of `elements`.
pub fn fill<'a>(item: &mut Item, count: usize, elements: impl Iterator<Item = Encoded<'a>>) {
    let mut builder = Builder { count, ..Builder::default() };
    elements.for_each(|element| builder.push(element));
    builder.finish(item);
}
