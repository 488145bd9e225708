//! Where nodes and slots should go. No I/O.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

const SLOTS: usize = crate::SLOT_COUNT as usize;

/// Deals nodes, given by their zones, to shards, so that a shard has as few as can be in one zone.
/// Each shard's primary comes first, and the primaries are spread over the zones too.
pub fn place(zones: &[String], shard_count: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..zones.len()).collect();
    let size = |zone| zones.iter().filter(|other| *other == zone).count();
    order.sort_by_key(|&node| {
        (Reverse(size(&zones[node])), zones.iter().position(|zone| *zone == zones[node]))
    });
    let mut shards: Vec<Vec<usize>> = Vec::new();
    for first in 0..shard_count {
        let mut nodes: Vec<_> = order.iter().copied().skip(first).step_by(shard_count).collect();
        nodes.sort_by_key(|&node| {
            shards.iter().filter(|shard| zones[shard[0]] == zones[node]).count()
        });
        shards.push(nodes);
    }
    shards
}

/// An equal part of the slots, rounded as redis-cli rounds, so that keys land where users expect.
pub fn share(index: usize, shard_count: usize) -> RangeInclusive<usize> {
    let [first, end] =
        [index, index + 1].map(|index| (index * SLOTS + shard_count / 2) / shard_count);
    first..=end - 1
}

#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    /// In ascending order.
    pub slots: Vec<u16>,
}

/// Evens out the weight of the shards that stay, and empties the others. A shard gives from one end
/// of its slots, and only gives or only takes.
pub fn balance(owned: &[Vec<u16>], stays: &[bool], weight: impl Fn(u16) -> i64) -> Vec<Transfer> {
    let loads: Vec<i64> =
        owned.iter().map(|slots| slots.iter().map(|&slot| weight(slot)).sum()).collect();
    let mut staying: Vec<_> = (0..owned.len()).filter(|&shard| stays[shard]).collect();
    staying.sort_by_key(|&shard| Reverse(loads[shard]));
    let (total, count, mut excess) = (loads.iter().sum::<i64>(), staying.len() as i64, loads);
    for (rank, &shard) in (0..).zip(&staying) {
        excess[shard] -= total / count + i64::from(rank < total % count);
    }
    let (mut transfers, takers) =
        (Vec::new(), Vec::from_iter(staying.into_iter().filter(|&shard| excess[shard] < 0)));
    for from in (0..owned.len()).filter(|from| !takers.contains(from)) {
        let mut left = owned[from].clone();
        for &to in &takers {
            let from_front =
                left.first().is_some_and(|first| owned[to].contains(&first.wrapping_sub(1)));
            let takes_the_rest = !stays[from] && Some(&to) == takers.last();
            let mut slots = Vec::new();
            while let Some(&slot) = if from_front { left.first() } else { left.last() }
                && (takes_the_rest || weight(slot) < 2 * excess[from].min(-excess[to]))
            {
                slots.push(left.remove(if from_front { 0 } else { left.len() - 1 }));
                (excess[from], excess[to]) =
                    (excess[from] - weight(slot), excess[to] + weight(slot));
            }
            slots.sort_unstable();
            transfers.extend((!slots.is_empty()).then_some(Transfer { from, to, slots }));
        }
    }
    transfers
}

pub fn ranges(slots: &[u16]) -> Vec<RangeInclusive<u16>> {
    slots.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..=run[run.len() - 1]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn even(count: usize) -> Vec<Vec<u16>> {
        (0..count).map(|index| share(index, count).map(|slot| slot as u16).collect()).collect()
    }

    #[test]
    fn a_shards_copies_and_the_primaries_are_in_different_zones() {
        for zones in ["aabbcc", "abcabc", "aaabbb", "abbacc"] {
            let zones: Vec<_> = zones.chars().map(String::from).collect();
            let shards = place(&zones, 3);
            assert!(
                shards.iter().all(|shard| zones[shard[0]] != zones[shard[1]]),
                "{zones:?}: {shards:?}"
            );
            assert!(shards.iter().any(|shard| zones[shard[0]] != zones[shards[0][0]]));
        }
        assert_eq!(place(&vec![String::new(); 4], 2), [[0, 2], [1, 3]]);
    }

    #[test]
    fn a_new_shard_gets_one_range_from_each_and_a_leaving_one_gives_all() {
        assert_eq!(balance(&even(3), &[true; 3], |_| 1), []);
        let grown = balance(&[even(3), vec![vec![]]].concat(), &[true; 4], |_| 1);
        assert!(
            grown.iter().all(|transfer| transfer.to == 3 && ranges(&transfer.slots).len() == 1)
        );
        assert_eq!(
            (grown.len(), grown.iter().map(|transfer| transfer.slots.len()).sum()),
            (3, 4096)
        );
        let shrunk = balance(&even(3), &[true, false, true], |_| 1);
        let sizes: Vec<_> =
            shrunk.iter().map(|transfer| (transfer.from, transfer.slots.len())).collect();
        assert_eq!(sizes, [(1, 2731), (1, 2731)]);
    }
}
