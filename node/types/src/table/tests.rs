use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::Kind;

fn item(key: u32, deadline: Option<UnixMs>) -> Item {
    Item::with_deadline(&key.to_le_bytes(), Kind::String, &[], deadline)
}

fn key(item: &Item) -> u32 {
    u32::from_le_bytes(item.key().try_into().unwrap())
}

#[test]
fn a_table_agrees_with_a_map_as_it_grows_and_shrinks() {
    let rng = &mut Rng::with_seed(1);
    let (mut table, mut model) = (ItemTable::default(), BTreeMap::new());
    for insert_percent in [90, 50, 2, 70, 0] {
        for _ in 0..40_000 {
            let (key, deadline) = (rng.u32(..8000), Some(rng.i64(..1000).max(0)));
            let (old, expected) = if rng.u8(..100) < insert_percent {
                (table.insert(item(key, deadline)), model.insert(key, deadline))
            } else {
                (table.remove(&key.to_le_bytes()), model.remove(&key))
            };
            assert_eq!(old.map(|old| old.deadline()), expected);
            assert_eq!(table.len(), model.len());
        }
        assert_eq!(
            table.iter().map(|item| (key(item), item.deadline())).collect::<BTreeMap<_, _>>(),
            model
        );
        assert!(
            table.random(rng).is_some_and(|item| model.contains_key(&key(item)))
                || model.is_empty()
        );
    }
    assert!(table.segment_count() <= 2, "an almost empty table gives its segments back");
}

#[test]
fn a_scan_visits_every_lasting_item_once_through_splits_and_merges() {
    for seed in 0..4 {
        let rng = &mut Rng::with_seed(seed);
        let mut table = ItemTable::default();
        (0..300).for_each(|key| drop(table.insert(item(key, None))));
        let (mut seen, mut from, mut top) = (Vec::new(), 0, 300);
        while from < END {
            let mut visit = |item: &Item| seen.extend(Some(key(item)).filter(|&key| key < 300));
            from = match rng.bool() {
                true => table.scan(from, rng.usize(1..400), visit),
                false => table.scan_mut(from, 400, |item| (visit(item), rng.u8(..) > 0).1),
            };
            let target = if rng.bool() { 300 } else { rng.u32(300..5000) };
            (top..target).for_each(|key| drop(table.insert(item(key, None))));
            (target..top).for_each(|key| drop(table.remove(&key.to_le_bytes())));
            top = target;
        }
        seen.sort_unstable();
        assert_eq!(seen, (0..300).collect::<Vec<_>>(), "seed {seed}");
    }
}

#[test]
fn a_cursor_between_items_that_share_a_tag_repeats_none() {
    let mut table = ItemTable::default();
    (0..390).rev().for_each(|key| drop(table.insert(item(key, None))));
    let mut positions: Vec<_> =
        table.iter().map(|item| table.position(KeyHash::of(item.key()))).collect();
    assert!(positions.is_sorted());
    positions.dedup();
    for from in positions {
        let mut visited = 0;
        assert_eq!(table.scan(from, usize::MAX, |_| visited += 1), END);
        assert_eq!(
            visited,
            table.iter().filter(|item| table.position(KeyHash::of(item.key())) >= from).count()
        );
    }
}

#[test]
fn sweeping_finds_exactly_the_items_that_are_due() {
    let mut table = ItemTable::default();
    (0..5000).for_each(|key| drop(table.insert(item(key, (key % 2 == 0).then_some(key.into())))));
    let (mut due, mut cursor) = (BTreeSet::new(), 0);
    while let Some(next) = table.sweep(cursor, 100, |item| assert!(due.insert(key(item)))) {
        cursor = next;
    }
    assert_eq!(due, (0..100).step_by(2).collect());
    assert_eq!(table.due(), 100);
}
