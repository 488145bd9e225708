//! Sets of hash slots.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub const SLOT_COUNT: u16 = 16_384;

/// Slots as ascending ranges that neither overlap nor touch, so equal sets print equally.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u16, u16)>")]
pub struct SlotSet(Vec<(u16, u16)>);

impl SlotSet {
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = RangeInclusive<u16>> + '_ {
        self.0.iter().map(|&(first, last)| first..=last)
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> + '_ {
        self.ranges().flatten()
    }

    pub fn len(&self) -> usize {
        self.ranges().map(|range| range.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, slot: u16) -> bool {
        let at = self.0.partition_point(|&(_, last)| last < slot);
        self.0.get(at).is_some_and(|&(first, _)| first <= slot)
    }

    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.complement().union(&other.complement()).complement()
    }

    pub fn without(&self, other: &Self) -> Self {
        self.complement().union(other).complement()
    }

    pub fn complement(&self) -> Self {
        let mut gaps = Vec::new();
        let mut next = 0;
        for &(first, last) in self.0.iter().chain(&[(SLOT_COUNT, SLOT_COUNT)]) {
            if next < first {
                gaps.push((next, first - 1));
            }
            next = last + 1;
        }
        Self(gaps)
    }
}

impl From<Vec<(u16, u16)>> for SlotSet {
    fn from(mut ranges: Vec<(u16, u16)>) -> Self {
        ranges.retain(|&(first, last)| first <= last && last < SLOT_COUNT);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1 + 1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

impl From<RangeInclusive<u16>> for SlotSet {
    fn from(range: RangeInclusive<u16>) -> Self {
        vec![range.into_inner()].into()
    }
}

impl FromIterator<RangeInclusive<u16>> for SlotSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        ranges.into_iter().map(RangeInclusive::into_inner).collect::<Vec<_>>().into()
    }
}

/// As in CLUSTER NODES: `0-99 200`.
impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, &(first, last)) in self.0.iter().enumerate() {
            write!(f, "{}{first}", if at == 0 { "" } else { " " })?;
            if first < last {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_operations_agree_with_membership() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = || -> SlotSet {
            let ranges = (0..rng.usize(..6)).map(|_| {
                let first = rng.u16(..32) * 512;
                first..=(first + rng.u16(509..514)).min(SLOT_COUNT - 1)
            });
            ranges.collect()
        };
        for _ in 0..50 {
            let (a, b) = (random(), random());
            let plain = |keep: fn(bool, bool) -> bool| -> SlotSet {
                let slots = (0..SLOT_COUNT).filter(|&s| keep(a.contains(s), b.contains(s)));
                slots.map(|slot| slot..=slot).collect()
            };
            assert_eq!(a.union(&b), plain(|a, b| a || b));
            assert_eq!(a.intersection(&b), plain(|a, b| a && b));
            assert_eq!(a.without(&b), plain(|a, b| a && !b));
        }
    }

    #[test]
    fn adjacent_ranges_print_as_one() {
        let set: SlotSet = [7..=7, 0..=2, 3..=4].into_iter().collect();
        assert_eq!(set.to_string(), "0-4 7");
    }
}
