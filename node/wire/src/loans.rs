//! Long values that are sent from where they are stored, in between a reply's own bytes.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem;
use std::ops::Range;

use bytes::{Buf, Bytes};

/// The most values in one write.
const WRITTEN_TOGETHER: usize = 16;

#[derive(Debug, Default)]
pub struct Loans {
    /// What is left to send of each, and the index of the reply's byte that it comes before.
    values: VecDeque<(usize, Bytes)>,
    unsent_bytes: usize,
    uncounted_bytes: usize,
    /// How much of the first value has been sent.
    first_sent_bytes: usize,
}

impl Loans {
    pub(crate) fn push(&mut self, position: usize, value: Bytes) {
        self.unsent_bytes += value.len();
        self.uncounted_bytes += value.len();
        self.values.push_back((position, value));
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// The memory that the values keep allocated, if each has `overhead_bytes` beyond its length.
    /// A value is freed only once all of it has been sent.
    pub fn get_retained_bytes(&self, overhead_bytes: usize) -> usize {
        self.first_sent_bytes + self.unsent_bytes + self.values.len() * overhead_bytes
    }

    /// The size of the list itself, without the values.
    pub fn get_list_bytes(&self) -> usize {
        self.values.capacity() * size_of::<(usize, Bytes)>()
    }

    /// The length of the values that were added since the last call.
    pub fn take_count(&mut self) -> usize {
        mem::take(&mut self.uncounted_bytes)
    }

    /// What to write next, of the reply's bytes in `range` and the values among them.
    pub fn slices<'a>(&'a self, own: &'a [u8], mut range: Range<usize>) -> Vec<IoSlice<'a>> {
        let mut slices = Vec::new();
        for (index, (position, value)) in self.values.iter().enumerate() {
            if index == WRITTEN_TOGETHER || *position >= range.end {
                range.end = range.end.min(*position);
                break;
            }
            slices.extend([&own[range.start..*position], value].map(IoSlice::new));
            range.start = *position;
        }
        slices.push(IoSlice::new(&own[range]));
        slices
    }

    /// Takes note of a write of [`Self::slices`] from `start`, and returns where the next starts.
    pub fn advance(&mut self, mut start: usize, mut written: usize) -> usize {
        while let Some((position, value)) = self.values.front_mut()
            && start + written > *position
        {
            let past = start + written - *position;
            let sent = past.min(value.len());
            value.advance(sent);
            self.unsent_bytes -= sent;
            self.first_sent_bytes = if value.is_empty() { 0 } else { self.first_sent_bytes + sent };
            (start, written) = (*position, past - sent);
            self.values.pop_front_if(|(_, value)| value.is_empty());
        }
        start + written
    }

    /// The reply has dropped this many of its first bytes.
    pub fn shift(&mut self, dropped: usize) {
        self.values.iter_mut().for_each(|(position, _)| *position -= dropped);
    }
}

#[cfg(test)]
mod tests {
    use crate::Reply;

    #[test]
    fn a_value_is_retained_in_full_until_its_last_byte_is_sent() {
        let mut loans = super::Loans::default();
        loans.push(0, "first".into());
        loans.push(1, "second".into());
        assert_eq!(loans.get_retained_bytes(100), 211);
        for (written_bytes, expected) in [(2, 211), (2, 211), (3, 106)] {
            loans.advance(0, written_bytes);
            assert_eq!(loans.get_retained_bytes(100), expected);
        }
    }

    #[test]
    fn writes_of_any_length_give_the_bytes_of_a_reply_without_loans() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut reply, mut plain) = (Reply::default(), Reply::default());
            let (mut written, mut sent) = (Vec::new(), 0);
            for _ in 0..5 {
                for _ in 0..rng.usize(1..40) {
                    let value: Vec<_> = (0..rng.usize(1..50)).map(|_| rng.u8(..)).collect();
                    plain.bulk(&value);
                    if rng.bool() { reply.bulk(value) } else { reply.lend_bulk(value.into()) }
                }
                let (released, expected) = (reply.bytes.len(), plain.bytes.clone());
                reply.lend_bulk("held back".into());
                plain.bulk("held back");
                let loans = reply.loans.as_mut().unwrap();
                while sent < released {
                    let slices = loans.slices(&reply.bytes, sent..released);
                    let offered = slices.iter().flat_map(|slice| slice.iter().copied());
                    let taken: Vec<_> = offered.take(1 << rng.u32(..12)).collect();
                    sent = loans.advance(sent, taken.len());
                    written.extend(taken);
                }
                assert_eq!((&written, loans.unsent_bytes()), (&expected, "held back".len()));
                reply.bytes.drain(..sent);
                loans.shift(std::mem::take(&mut sent));
            }
        }
    }
}
