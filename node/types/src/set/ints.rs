//! A small set of integers: a byte that gives their width, and then the integers in order.

use std::borrow::Cow;
use std::cmp::Ordering;

use crate::Item;
use crate::packed::int_width;

#[derive(Clone, Copy)]
pub struct Ints<'a> {
    /// The width is two to this power.
    shift: u8,
    bytes: &'a [u8],
}

impl<'a> Ints<'a> {
    #[inline]
    pub(super) fn new(body: &'a [u8]) -> Self {
        let (&shift, bytes) = body.split_first().unwrap_or((&0, &[]));
        Self { shift, bytes }
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        self.bytes.len() >> self.shift
    }

    #[inline]
    pub fn get(self, index: usize) -> i64 {
        match self.shift {
            0 => (self.bytes[index] as i8).into(),
            1 => i16::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            2 => i32::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            _ => i64::from_le_bytes(self.bytes.as_chunks().0[index]),
        }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = i64> {
        (0..self.len()).map(move |index| self.get(index))
    }

    /// Their width, which is at least two, and their little-endian bytes.
    pub fn widened(self) -> (usize, Cow<'a, [u8]>) {
        match self.shift {
            0 => (2, packed(self.iter(), 1).into()),
            shift => (1 << shift, self.bytes.into()),
        }
    }

    /// The index of `value`, or else the one where it belongs.
    #[inline]
    pub fn search(self, value: i64) -> Result<usize, usize> {
        match self.shift {
            0 => self.search_by(|bytes| i64::from(i8::from_le_bytes(bytes)).cmp(&value)),
            1 => self.search_by(|bytes| i64::from(i16::from_le_bytes(bytes)).cmp(&value)),
            2 => self.search_by(|bytes| i64::from(i32::from_le_bytes(bytes)).cmp(&value)),
            _ => self.search_by(|bytes| i64::from_le_bytes(bytes).cmp(&value)),
        }
    }

    #[inline]
    fn search_by<const N: usize>(
        self,
        order: impl Fn([u8; N]) -> Ordering,
    ) -> Result<usize, usize> {
        self.bytes.as_chunks().0.binary_search_by(|&bytes| order(bytes))
    }
}

#[inline]
fn shift_for(value: i64) -> u8 {
    int_width(value).next_power_of_two().ilog2() as u8
}

/// Gives an empty set these integers, which may be in any order and repeat.
pub fn fill(item: &mut Item, mut values: Vec<i64>) {
    if !values.is_sorted_by(|a, b| a < b) {
        values.sort();
        values.dedup();
    }
    let (Some(&least), Some(&most)) = (values.first(), values.last()) else { return };
    let shift = shift_for(least).max(shift_for(most));
    item.splice(0..0, &[&[shift], &packed(values.iter().copied(), shift)]);
}

#[inline]
fn packed(values: impl Iterator<Item = i64>, shift: u8) -> Vec<u8> {
    fn of_width<const N: usize>(values: impl Iterator<Item = i64>) -> Vec<u8> {
        let low_bytes = |value: i64| *value.to_le_bytes().first_chunk().expect("at most 8 bytes");
        values.map(low_bytes).collect::<Vec<[u8; N]>>().into_flattened()
    }
    match shift {
        0 => of_width::<1>(values),
        1 => of_width::<2>(values),
        2 => of_width::<4>(values),
        _ => of_width::<8>(values),
    }
}

#[inline]
pub fn insert(item: &mut Item, value: i64) -> bool {
    let ints = Ints::new(item.body());
    let Err(index) = ints.search(value) else { return false };
    let shift = shift_for(value).max(ints.shift);
    let bytes = &value.to_le_bytes()[..1 << shift];
    if ints.len() == 0 {
        item.splice(0..0, &[&[shift], bytes]);
        return true;
    }
    if shift > ints.shift {
        item.set_body(&[&[shift], &packed(ints.iter(), shift)[..]].concat());
    }
    let at = 1 + (index << shift);
    item.splice(at..at, &[bytes]);
    true
}

#[inline]
pub fn remove_at(item: &mut Item, index: usize) {
    let ints = Ints::new(item.body());
    let start = if ints.len() == 1 { 0 } else { 1 + (index << ints.shift) };
    item.splice(start..1 + ((index + 1) << ints.shift), &[]);
}
