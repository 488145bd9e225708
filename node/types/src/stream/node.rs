//! A run of consecutive stream entries.
//!
//! ```text
//! node:   field_count  field...  entry...
//! entry:  flags  ms_after_base  seq  ( value... | pair_count (field value)... )
//! ```
//!
//! Numbers are varints, and strings have their length before them. An entry whose fields are the
//! node's holds only values. A deleted entry stays, flagged, until its whole node goes.

use super::StreamId;
use crate::prefetch::prefetch;
use crate::{Limits, listpack_size};

const DELETED: u8 = 1;
const OWN_FIELDS: u8 = 2;
/// Keeps offsets within 32 bits whatever the settings say.
const MAX_NODE_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub struct Node {
    bytes: Vec<u8>,
    offsets: Vec<u32>,
    /// The id of the first entry, which may be a deleted one.
    pub(super) base: StreamId,
    /// The id of the last entry, which may be a deleted one.
    pub(super) last: StreamId,
    live: usize,
    /// What the node would take in Redis, less its two counters.
    listpack_bytes: usize,
}

impl Node {
    /// The node is to be given the entry with this id and these strings first.
    pub(super) fn new<'a>(base: StreamId, strings: impl Strings<'a>) -> Self {
        let count = strings.len() / 2;
        let mut listpack_bytes =
            listpack_size::EMPTY + listpack_size::of_int(count as i64) + listpack_size::of_int(0);
        let mut bytes = Vec::new();
        put_number(&mut bytes, count as u64);
        strings.step_by(2).for_each(|field| listpack_bytes += put_string(&mut bytes, field));
        Self { bytes, offsets: Vec::new(), base, last: base, live: 0, listpack_bytes }
    }

    /// The number of entries that are not deleted. A node in a stream has at least one.
    #[inline]
    pub fn live(&self) -> usize {
        self.live
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry<'_>> {
        (0..self.slots()).filter_map(|slot| self.entry(slot))
    }

    /// The number of entries, deleted ones included.
    #[inline]
    pub(super) fn slots(&self) -> usize {
        self.offsets.len()
    }

    #[inline]
    pub(super) fn memory_bytes(&self) -> usize {
        size_of::<(StreamId, Self)>() + self.bytes.capacity() + self.offsets.capacity() * 4
    }

    #[inline]
    pub(super) fn prefetch(&self) {
        let bytes = self.bytes.as_ptr_range();
        [bytes.start, bytes.end, bytes.end.wrapping_add(48)].into_iter().for_each(prefetch);
        prefetch(self.offsets.as_ptr_range().end);
    }

    #[inline]
    pub(super) fn accepts(&self, string_bytes: usize, limits: &Limits) -> bool {
        let max_bytes = match limits.stream_node_max_bytes {
            bytes @ 1..MAX_NODE_BYTES => bytes,
            _ => MAX_NODE_BYTES,
        };
        let counters = listpack_size::of_int(self.live as i64)
            + listpack_size::of_int((self.slots() - self.live) as i64);
        self.listpack_bytes + counters + string_bytes < max_bytes
            && (limits.stream_node_max_entries == 0
                || self.slots() < limits.stream_node_max_entries)
    }

    /// `id` must be above that of every entry that is not deleted.
    #[inline]
    pub(super) fn push<'a>(&mut self, id: StreamId, strings: impl Strings<'a>) {
        self.forget_from(id);
        let pairs = strings.len() / 2;
        let mut fields = Reader(&self.bytes);
        let shared = fields.number() == pairs as u64
            && strings.clone().step_by(2).all(|field| field == fields.string());
        self.offsets.push(self.bytes.len() as u32);
        self.bytes.push(if shared { 0 } else { OWN_FIELDS });
        put_number(&mut self.bytes, id.ms - self.base.ms);
        put_number(&mut self.bytes, id.seq);
        let mut size = listpack_size::of_int(0)
            + listpack_size::of_int((id.ms - self.base.ms) as i64)
            + listpack_size::of_int(id.seq.wrapping_sub(self.base.seq) as i64);
        if shared {
            size += listpack_size::of_int(pairs as i64 + 3);
            strings.skip(1).step_by(2).for_each(|value| size += put_string(&mut self.bytes, value));
        } else {
            size +=
                listpack_size::of_int(pairs as i64) + listpack_size::of_int(2 * pairs as i64 + 4);
            put_number(&mut self.bytes, pairs as u64);
            strings.for_each(|string| size += put_string(&mut self.bytes, string));
        }
        self.listpack_bytes += size;
        self.live += 1;
        self.last = id;
    }

    /// Drops deleted entries from `id` on. XSETID can move a stream back over such entries, and
    /// they must not upset the order of the ones that come next.
    #[inline]
    pub(super) fn forget_from(&mut self, id: StreamId) {
        if id <= self.last {
            self.offsets.truncate(self.seek(id));
            self.last = self.offsets.last().map_or(self.base, |&offset| self.header(offset).1);
        }
    }

    /// Expects to grow as large as the node before it, within reason.
    pub(super) fn reserve_like(&mut self, previous: &Self) {
        self.bytes.reserve(previous.bytes.len().min(4096));
        self.offsets.reserve(previous.slots().min(1024));
    }

    pub(super) fn shrink(&mut self) {
        // Copies, because an allocator may keep the whole block when asked to shrink it.
        (self.bytes, self.offsets) = (self.bytes.clone(), self.offsets.clone());
    }

    /// The first slot whose id is `id` or more.
    #[inline]
    pub(super) fn seek(&self, id: StreamId) -> usize {
        if id <= self.base {
            0
        } else if id >= self.last {
            self.slots() - usize::from(id == self.last)
        } else {
            self.offsets.partition_point(|&offset| self.header(offset).1 < id)
        }
    }

    /// The entry in a slot, unless it is deleted.
    #[inline]
    pub(super) fn entry(&self, slot: usize) -> Option<Entry<'_>> {
        let (flags, id, body) = self.header(*self.offsets.get(slot)?);
        let fields = (flags & OWN_FIELDS == 0).then_some(Reader(&self.bytes));
        (flags & DELETED == 0).then_some(Entry { id, fields, body })
    }

    /// The slot must hold an entry.
    #[inline]
    pub(super) fn delete(&mut self, slot: usize) {
        self.bytes[self.offsets[slot] as usize] |= DELETED;
        self.live -= 1;
    }

    #[inline]
    fn header(&self, offset: u32) -> (u8, StreamId, Reader<'_>) {
        let mut reader = Reader(&self.bytes[offset as usize..]);
        let flags = reader.byte();
        let id = StreamId { ms: self.base.ms + reader.number(), seq: reader.number() };
        (flags, id, reader)
    }
}

/// The strings of an entry: a field, its value, the next field and so on.
pub trait Strings<'a>: ExactSizeIterator<Item = &'a [u8]> + Clone {}

impl<'a, T: ExactSizeIterator<Item = &'a [u8]> + Clone> Strings<'a> for T {}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub id: StreamId,
    /// The node's fields, if they are this entry's.
    fields: Option<Reader<'a>>,
    body: Reader<'a>,
}

impl<'a> Entry<'a> {
    /// Each field with its value.
    #[inline]
    pub fn pairs(self) -> impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone {
        let Self { mut fields, mut body, .. } = self;
        let count = fields.as_mut().unwrap_or(&mut body).number() as usize;
        (0..count).map(move |_| {
            let field = match &mut fields {
                Some(fields) => fields.string(),
                None => body.string(),
            };
            (field, body.string())
        })
    }
}

#[derive(Clone, Copy)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    fn byte(&mut self) -> u8 {
        let byte = self.0[0];
        self.0 = &self.0[1..];
        byte
    }

    #[inline]
    fn number(&mut self) -> u64 {
        let (mut number, mut shift) = (0, 0);
        loop {
            let byte = self.byte();
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return number;
            }
            shift += 7;
        }
    }

    #[inline]
    fn string(&mut self) -> &'a [u8] {
        let len = self.number() as usize;
        let string;
        (string, self.0) = self.0.split_at(len);
        string
    }
}

#[inline]
fn put_number(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// Returns the string's size in a listpack.
#[inline]
fn put_string(bytes: &mut Vec<u8>, string: &[u8]) -> usize {
    put_number(bytes, string.len() as u64);
    bytes.extend_from_slice(string);
    listpack_size::of(string)
}
