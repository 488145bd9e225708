use hashbrown::HashSet;

use super::*;

#[derive(Default)]
struct Model(Vec<(Vec<u8>, f64)>);

impl Model {
    fn rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        let rank = self.0.iter().position(|entry| entry.0 == member)?;
        Some((rank, self.0[rank].1))
    }

    fn remove(&mut self, member: &[u8]) -> bool {
        self.rank(member).map(|(rank, _)| self.0.remove(rank)).is_some()
    }

    fn insert(&mut self, member: &[u8], score: f64) -> bool {
        let new = !self.remove(member);
        let rank = self.0.partition_point(|entry| (entry.1, &entry.0[..]) < (score, member));
        self.0.insert(rank, (member.to_vec(), score));
        new
    }

    fn entries(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = Entry<'_>> {
        self.0[ranks].iter().map(|(member, score)| (&member[..], *score))
    }
}

fn empty() -> Item {
    Item::new(b"key", Kind::SortedSet, &[])
}

fn score(rng: &mut Rng, style: u64, step: usize) -> f64 {
    match style {
        0 => 0.0,
        1 => step as f64,
        2 => -(step as f64),
        3 => f64::from(rng.i8(..)),
        _ => [rng.f64(), f64::INFINITY, f64::NEG_INFINITY, 5e-324, 1.0][rng.usize(..5)],
    }
}

#[test]
fn edits_agree_with_a_sorted_vector() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let members = [6, 100, 700][seed as usize % 3];
        let padding = [0, 0, 60, 5000][seed as usize % 4];
        let (mut item, mut model) = (empty(), Model::default());
        for step in 0..2500 {
            let id = rng.usize(..members);
            let mut member = vec![b'x'; if id % 3 == 1 { id * 997 % (padding + 1) } else { 0 }];
            member.extend(id.to_string().bytes().filter(|_| id != 0));
            let score = score(&mut rng, seed % 5, step);
            let start = rng.usize(..=model.0.len());
            let ranks = start..model.0.len().min(start + rng.usize(..100));
            let mut set = ZSet::edit(&mut item, &Limits::DEFAULT);
            let shrinking = step % 1250 > 900;
            match rng.u8(..100) {
                0 if shrinking => {
                    set.remove_range(ranks.clone());
                    model.0.drain(ranks);
                }
                1..5 => {
                    assert!(set.view().range(ranks.clone()).eq(model.entries(ranks.clone())));
                    assert!(set.view().range(ranks.clone()).rev().eq(model.entries(ranks).rev()));
                    let below = |entry: Entry<'_>| precedes(entry, (&member, score));
                    let expected = model.entries(0..model.0.len()).filter(|&e| below(e)).count();
                    assert_eq!(set.view().partition_point(below), expected, "seed {seed}");
                }
                5..20 => assert_eq!(set.view().rank(&member), model.rank(&member), "seed {seed}"),
                roll if roll < if shrinking { 90 } else { 30 } => {
                    assert_eq!(set.remove(&member), model.remove(&member), "seed {seed}");
                }
                _ => assert_eq!(set.insert(&member, score), model.insert(&member, score)),
            }
            assert_eq!(item.is_emptied(), model.0.is_empty(), "seed {seed}");
            if step % 1000 == 999 {
                item = item.clone();
            }
        }
        assert!(ZSet::view(&item).iter().eq(model.entries(0..model.0.len())), "seed {seed}");
    }
}

fn numbered(count: usize) -> Vec<(String, f64)> {
    (0..count).map(|id| (format!("member{id:06}"), id as f64 + 0.1)).collect()
}

fn borrowed(entries: &[(impl AsRef<[u8]>, f64)]) -> Vec<Entry<'_>> {
    entries.iter().map(|(member, score)| (member.as_ref(), *score)).collect()
}

#[test]
fn adding_in_bulk_equals_adding_one_by_one() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (len, padding) =
            ([1, 50, 128, 3000][seed as usize % 4], [0, 40, 5000][seed as usize % 3]);
        let entry = |id: usize| {
            let padding = if id.is_multiple_of(7) { padding } else { 0 };
            (format!("{id:x<padding$}"), score(&mut rng, seed % 5, id))
        };
        let mut owned: Vec<_> = (0..len).map(entry).collect();
        if rng.u8(..4) == 0 {
            owned.push((owned[rng.usize(..len)].0.clone(), 0.5));
        }
        let entries = borrowed(&owned);
        let (mut bulk, mut single) = (empty(), empty());
        let mut set = ZSet::edit(&mut single, &Limits::DEFAULT);
        set.reserve(entries.len(), 0);
        entries.iter().for_each(|&(member, score)| _ = set.insert(member, score));
        assert_eq!(ZSet::edit(&mut bulk, &Limits::DEFAULT).extend(&entries), len);
        assert_eq!(bulk.encoding(), single.encoding(), "seed {seed}");
        assert!(ZSet::view(&bulk).iter().rev().eq(ZSet::view(&single).iter().rev()), "seed {seed}");
        let mut set = ZSet::edit(&mut bulk, &Limits::DEFAULT);
        for (rank, entry) in ZSet::view(&single).iter().enumerate().rev() {
            assert_eq!(set.view().rank(entry.0), Some((rank, entry.1)), "seed {seed}");
            assert_eq!(set.view().partition_point(|other| precedes(other, entry)), rank);
            assert!(set.remove(entry.0));
        }
    }
}

#[test]
fn a_deep_tree_grows_and_gives_its_memory_back() {
    let (mut item, mut entries) = (empty(), numbered(50_000));
    Rng::with_seed(1).shuffle(&mut entries);
    assert_eq!(ZSet::edit(&mut item, &Limits::DEFAULT).extend(&borrowed(&entries)), 50_000);
    assert!(item.memory_bytes() < 50_000 * 42, "{}", item.memory_bytes());
    let mut set = ZSet::edit(&mut item, &Limits::DEFAULT);
    for (member, score) in &entries {
        assert_eq!(set.view().rank(member.as_bytes()), Some((*score as usize, *score)));
    }
    set.remove_range(5_000..45_000);
    for (member, score) in entries.iter().filter(|entry| entry.1 > 10.0) {
        assert_eq!(set.remove(member.as_bytes()), !(5_000.0..45_000.0).contains(score));
    }
    assert!(set.view().iter().eq(numbered(10).iter().map(|(m, score)| (m.as_bytes(), *score))));
    assert!(item.memory_bytes() < 16_000, "{}", item.memory_bytes());
    assert_eq!(item.encoding(), "skiplist");
}

#[test]
fn a_scan_sees_every_lasting_member_while_the_set_changes() {
    let (mut item, entries) = (empty(), numbered(6000));
    let mut set = ZSet::edit(&mut item, &Limits::DEFAULT);
    let (lasting, passing) = entries.split_at(500);
    set.extend(&borrowed(lasting));
    let (mut seen, mut cursor) = (HashSet::new(), 0);
    for round in 0.. {
        cursor = set.view().scan(cursor, 20, |(member, _)| seen.extend([member.to_vec()]));
        match round {
            _ if cursor == 0 => break,
            5 => assert_eq!(set.extend(&borrowed(passing)), 5500),
            60 => set.remove_range(500..6000),
            _ => {}
        }
    }
    assert!(lasting.iter().all(|(member, _)| seen.contains(member.as_bytes())));
}

#[test]
fn the_encoding_follows_the_limits() {
    let limits = Limits { zset_max_listpack_entries: 300, ..Limits::DEFAULT };
    let mut item = empty();
    ZSet::edit(&mut item, &limits).extend(&borrowed(&numbered(300)));
    assert_eq!(item.encoding(), "listpack");
    ZSet::edit(&mut item, &limits).insert(b"one more", 0.0);
    assert_eq!(item.encoding(), "skiplist");
    let mut item = empty();
    ZSet::edit(&mut item, &limits).insert(&[0; 65], 0.0);
    assert_eq!(item.encoding(), "skiplist");
}
