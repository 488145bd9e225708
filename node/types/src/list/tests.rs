use fastrand::Rng;

use super::*;

fn element(rng: &mut Rng) -> Vec<u8> {
    let len = match rng.u8(..100) {
        0 => 9000,
        1..5 => rng.usize(253..257),
        5..20 => rng.usize(..40),
        _ => rng.usize(..4),
    };
    let first = *rng.choice(b"1a\xff").unwrap();
    (0..len).map(|at| first.wrapping_add(at as u8)).collect()
}

fn change(rng: &mut Rng, list: &mut ListMut<'_>, model: &mut Vec<Vec<u8>>) {
    let end = if rng.bool() { End::Left } else { End::Right };
    let (len, new) = (model.len(), element(rng));
    match rng.u8(..if len == 0 { 1 } else { 40 }) {
        0..12 => {
            let batch: Vec<_> = (0..rng.usize(1..8)).map(|_| element(rng)).collect();
            assert_eq!(list.push_all(end, batch.iter().map(Vec::as_slice)), len + batch.len());
            for new in batch {
                model.insert(if end == End::Left { 0 } else { model.len() }, new);
            }
        }
        12..22 => {
            let count = rng.usize(..=len.min(4));
            list.cut(end, count);
            model.drain(if end == End::Left { 0..count } else { len - count..len });
        }
        22..30 => {
            let wanted = &model[rng.usize(..len)];
            let pivot = model.iter().position(|other| other == wanted).unwrap();
            assert!(list.insert(wanted, end, &new));
            model.insert(pivot + usize::from(end == End::Right), new);
        }
        30..36 => {
            let index = rng.usize(..len);
            assert!(list.set(Some(index), &new));
            model[index] = new;
        }
        36..39 => {
            let limit = rng.usize(1..20);
            let mut doomed: Vec<_> = (0..len).filter(|&index| model[index] == new).collect();
            if end == End::Right {
                doomed.reverse();
            }
            doomed.truncate(limit);
            assert_eq!(list.remove_equal(end, &new, limit), doomed.len());
            doomed.sort_unstable();
            doomed.iter().rev().for_each(|&index| drop(model.remove(index)));
        }
        _ => {
            let start = rng.usize(..=len / 4);
            let stop = rng.usize(start..=len);
            list.trim(start..stop);
            *model = model[start..stop].to_vec();
        }
    }
}

#[test]
fn a_list_behaves_like_a_vector() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let list_max_listpack_size = [-2, -1, 0, 4, 128][seed as usize % 5];
        let limits = Limits { list_max_listpack_size, ..Limits::DEFAULT };
        let (mut item, mut model) = (Item::new(b"key", Kind::List, &[]), Vec::new());
        for _ in 0..600 {
            change(&mut rng, &mut List::edit(&mut item, &limits), &mut model);
            let list = List::view(&item);
            assert_eq!(item.is_emptied(), model.is_empty(), "seed {seed}");
            assert!(list.iter().eq(&model), "seed {seed}");
            assert_eq!(list.peek(End::Right), model.last().map(Vec::as_slice), "seed {seed}");
            let start = rng.usize(..=model.len());
            let range = start..rng.usize(start..=model.len());
            assert!(list.range(range.clone()).rev().eq(model[range].iter().rev()), "seed {seed}");
            assert_eq!(list.get(start), model.get(start).map(Vec::as_slice), "seed {seed}");
        }
    }
}

#[test]
fn a_list_is_packed_again_at_half_the_limit() {
    let limits = Limits { list_max_listpack_size: 4, ..Limits::DEFAULT };
    let mut item = Item::new(b"key", Kind::List, &[]);
    for len in 1..=5 {
        List::edit(&mut item, &limits).push(End::Right, b"x");
        assert_eq!(item.encoding() == "quicklist", len == 5);
    }
    for len in (1..5).rev() {
        List::edit(&mut item, &limits).cut(End::Right, 1);
        assert_eq!(item.is_boxed(), len > 2);
    }
}

#[test]
fn pushing_in_bulk_equals_pushing_one_by_one() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let list_max_listpack_size = [-2, -1, 0, 4, 128][seed as usize % 5];
        let limits = Limits { list_max_listpack_size, ..Limits::DEFAULT };
        let elements: Vec<_> = (0..1 << (seed % 12)).map(|_| element(&mut rng)).collect();
        let [mut bulk, mut single] = [(); 2].map(|()| Item::new(b"key", Kind::List, &[]));
        let mut appender = List::edit(&mut bulk, &limits).appender();
        elements.iter().for_each(|new| appender.push(new));
        appender.finish();
        elements.iter().for_each(|new| _ = List::edit(&mut single, &limits).push(End::Right, new));
        assert!(List::view(&bulk).iter().eq(&elements), "seed {seed}");
        for _ in &elements {
            assert_eq!(bulk.encoding(), single.encoding(), "seed {seed}");
            assert_eq!(List::view(&bulk).get(1), List::view(&single).get(1), "seed {seed}");
            List::edit(&mut bulk, &limits).cut(End::Left, 1);
            List::edit(&mut single, &limits).cut(End::Left, 1);
        }
    }
}
