use std::collections::BTreeSet;

use super::*;
use crate::element::arbitrary;

fn model_of<'a>(members: impl IntoIterator<Item = Element<'a>>) -> BTreeSet<Vec<u8>> {
    members.into_iter().map(|member| member.text().to_vec()).collect()
}

#[test]
fn a_set_agrees_with_a_model() {
    let mut encodings = BTreeSet::new();
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let choices = [3, 40, 600, 3000][seed as usize % 4];
        let limits = Limits {
            set_max_listpack_entries: [0, 30, 400][seed as usize % 3],
            set_max_listpack_value: if seed < 20 { 200 } else { 64 },
            ..Limits::DEFAULT
        };
        let (mut item, mut model) = (Item::new(b"key", Kind::Set, &[]), BTreeSet::new());
        for step in 0..3000 {
            let member = arbitrary(rng, choices, step < seed * 100);
            let mut set = Set::edit(&mut item, &limits);
            assert_eq!(set.view().contains(&member[..]), model.contains(&member), "seed {seed}");
            match rng.u8(..10) {
                0..6 => assert_eq!(set.insert(&member[..]), model.insert(member)),
                6..9 => assert_eq!(set.remove(&member[..]), model.remove(&member)),
                _ => match set.pop(rng, <[u8]>::to_vec) {
                    Some(popped) => assert!(model.remove(&popped)),
                    None => assert!(model.is_empty()),
                },
            }
            assert_eq!(set.view().len(), model.len());
            assert_eq!(item.is_emptied(), model.is_empty());
            encodings.insert(item.encoding());
        }
        let set = Set::view(&item);
        assert_eq!(model_of(set.iter()), model, "seed {seed}");
        assert!(model_of(set.random(rng)).is_subset(&model));
        for count in [0, 1, 10, 5000] {
            let sample = model_of(set.sample(count, rng));
            assert!(sample.len() == count.min(model.len()) && sample.is_subset(&model));
        }
    }
    assert_eq!(encodings, ["hashtable", "intset", "listpack"].into());
}

#[test]
fn adding_in_bulk_equals_adding_one_by_one() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let limits = Limits {
            set_max_intset_entries: [0, 10, 512][rng.usize(..3)],
            set_max_listpack_entries: [0, 30, 400][rng.usize(..3)],
            set_max_listpack_value: [4, 64, 200][rng.usize(..3)],
            ..Limits::DEFAULT
        };
        let len = [5, 40, 1500][rng.usize(..3)];
        let (ints, choices) = (rng.usize(..2 * len), rng.u64(1..3 * len as u64));
        let members: Vec<_> = (0..len).map(|at| arbitrary(rng, choices, at < ints)).collect();
        let [mut bulk, mut single] = [(); 2].map(|()| Item::new(b"key", Kind::Set, &[]));
        if rng.bool() {
            Set::edit(&mut bulk, &limits).expect(len, &members[0]);
            Set::edit(&mut single, &limits).expect(len, &members[0]);
        }
        let mut set = Set::edit(&mut single, &limits);
        let added = members.iter().filter(|member| set.insert(&member[..])).count();
        assert_eq!(Set::edit(&mut bulk, &limits).extend(members.iter().map(Vec::as_slice)), added);
        assert_eq!((bulk.encoding(), bulk.body()), (single.encoding(), single.body()), "{seed}");
        assert_eq!(model_of(Set::view(&bulk).iter()), model_of(Set::view(&single).iter()));
        let mut set = Set::edit(&mut bulk, &limits);
        assert_eq!(members.iter().filter(|member| set.remove(&member[..])).count(), added);
    }
}

#[test]
fn sifting_agrees_with_asking_about_each_member() {
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let items = [(); 3].map(|()| {
            let (mut item, only_ints) = (Item::new(b"key", Kind::Set, &[]), rng.u8(..3) > 0);
            for _ in 0..[0, 8, 100, 300][rng.usize(..4)] {
                Set::edit(&mut item, &Limits::DEFAULT).insert(&arbitrary(rng, 300, only_ints)[..]);
            }
            item
        });
        let [first, others @ ..] = items.each_ref().map(Set::view);
        for (within, wanted) in [(Within::All, true), (Within::None, false)] {
            let is_kept =
                |member: &Element| others.iter().all(|set| set.contains(*member) == wanted);
            let found = first.sift(within, &others, usize::MAX).into_iter().map(Element::text);
            assert!(found.eq(first.iter().filter(is_kept).map(Element::text)), "seed {seed}");
        }
    }
}
