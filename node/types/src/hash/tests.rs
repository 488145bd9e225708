use std::collections::BTreeMap;

use super::*;
use crate::element::arbitrary;

type Model = BTreeMap<Vec<u8>, (Vec<u8>, Option<UnixMs>)>;

fn model_of<'a>(fields: impl IntoIterator<Item = Field<'a>>) -> Model {
    let entry =
        |field: Field| (field.name.text().to_vec(), (field.value.text().to_vec(), field.deadline));
    fields.into_iter().map(entry).collect()
}

fn change(hash: &mut HashMut, model: &mut Model, rng: &mut Rng, names: u64, timed: bool) {
    let (name, value) = (arbitrary(rng, names, false), arbitrary(rng, 1000, false));
    let deadline = (timed && rng.bool()).then(|| rng.i64(0..1000));
    let old = model.get(&name).cloned();
    assert_eq!(model_of(hash.view().get(&name)).remove(&name), old);
    match rng.u8(..100) {
        0..45 => {
            assert_eq!(hash.set_with_deadline(&name, &value, deadline), old.is_none());
            model.insert(name, (value, deadline));
        }
        45..60 => {
            assert_eq!(hash.set_keeping_deadline(&name, &value), old.is_none());
            model.insert(name, (value, old.and_then(|old| old.1)));
        }
        60..75 => {
            assert_eq!(hash.set_deadline(&name, deadline), old.is_some());
            model.entry(name).and_modify(|field| field.1 = deadline);
        }
        75..99 => assert_eq!(hash.remove(&name), model.remove(&name).is_some()),
        _ => {
            let now = rng.i64(0..300);
            let mut removed = Vec::new();
            while hash.view().due().is_some_and(|due| due < now) {
                removed.extend(hash.remove_expired(now));
            }
            removed.sort();
            let expired = model.extract_if(.., |_, field| field.1.is_some_and(|at| at < now));
            assert_eq!(removed, expired.map(|(name, _)| name).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_hash_agrees_with_a_map() {
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let names = [3, 40, 500, 3000][seed as usize % 4];
        let limits = Limits {
            hash_max_listpack_entries: [0, 20, 400][seed as usize % 3],
            hash_max_listpack_value: if seed < 20 { 200 } else { 64 },
            ..Limits::DEFAULT
        };
        let (mut item, mut model) = (Item::new(b"key", Kind::Hash, &[]), Model::new());
        for step in 0..3000 {
            change(&mut Hash::edit(&mut item, &limits), &mut model, rng, names, step > 1500);
            assert_eq!(Hash::view(&item).len(), model.len(), "seed {seed}");
            assert_eq!(item.is_emptied(), model.is_empty());
        }
        let hash = Hash::view(&item);
        assert_eq!(model_of(hash.iter()), model, "seed {seed}");
        let earliest = model.values().filter_map(|field| field.1).min();
        assert!(earliest.is_none_or(|at| item.due().is_some_and(|due| due <= at)));

        let (mut scanned, mut cursor) = (Vec::new(), None);
        while cursor != Some(0) {
            cursor = Some(hash.scan(cursor.unwrap_or(0), 7, |field| scanned.push(field)));
        }
        assert_eq!(model_of(scanned), model);
        for count in [0, 1, 10, 5000] {
            let sample = model_of(hash.sample(count, rng));
            assert_eq!(sample.len(), count.min(model.len()));
            assert!(sample.iter().all(|(name, field)| model[name] == *field));
        }
    }
}

#[test]
fn records_share_their_field_names() {
    let record = || {
        let mut item = Item::new(b"key", Kind::Hash, &[]);
        Hash::edit(&mut item, &Limits::DEFAULT).set(b"a rather long field name", b"x");
        item
    };
    let records: Vec<Item> = std::iter::repeat_with(record).take(100).collect();
    assert!(records[0].body().len() > 24 && records[99].body().len() <= 5);
    for record in &records {
        let field = Hash::view(record).get(b"a rather long field name").unwrap();
        assert_eq!(&*field.value.text(), b"x");
    }
}

#[test]
fn setting_in_bulk_equals_setting_one_by_one() {
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let limits = Limits {
            hash_max_listpack_entries: [0, 20, 400][rng.usize(..3)],
            hash_max_listpack_value: [64, 200][rng.usize(..2)],
            ..Limits::DEFAULT
        };
        let len = [4, 30, 1200][rng.usize(..3)];
        let (lasting, names) = (rng.usize(..3 * len), rng.u64(1..20 * len as u64));
        let field = |at| {
            let deadline = (at >= lasting).then(|| rng.i64(1..1000));
            (arbitrary(rng, names, false), arbitrary(rng, 1000, false), deadline)
        };
        let fields: Vec<_> = (0..len).map(field).collect();
        let [mut bulk, mut single] = [(); 2].map(|()| Item::new(b"key", Kind::Hash, &[]));
        let mut hash = Hash::edit(&mut single, &limits);
        let added = fields.iter().filter(|(n, v, at)| hash.set_with_deadline(n, v, *at)).count();
        assert_eq!(
            Hash::edit(&mut bulk, &limits).extend(fields.iter().map(|(name, value, deadline)| (
                &name[..],
                &value[..],
                *deadline
            ))),
            added
        );
        assert_eq!(bulk.encoding(), single.encoding(), "seed {seed}");
        let names = |item| Hash::view(item).iter().map(|field| field.name.text());
        assert!(bulk.is_boxed() || names(&bulk).eq(names(&single)), "seed {seed}");
        let model = model_of(Hash::view(&single).iter());
        assert_eq!(model_of(model.keys().filter_map(|name| Hash::view(&bulk).get(name))), model);
        let earliest = model.values().filter_map(|field| field.1).min();
        assert!(earliest.is_none_or(|at| bulk.due().is_some_and(|due| due <= at)), "seed {seed}");
    }
}
