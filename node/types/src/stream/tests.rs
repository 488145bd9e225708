use fastrand::Rng;

use super::*;

type Model = BTreeMap<StreamId, Vec<Vec<u8>>>;

fn id(ms: u64) -> StreamId {
    StreamId { ms, seq: 0 }
}

fn plain(entry: Entry<'_>) -> (StreamId, Vec<Vec<u8>>) {
    (entry.id, entry.pairs().flat_map(|(field, value)| [field.to_vec(), value.to_vec()]).collect())
}

fn near(rng: &mut Rng, last: StreamId) -> StreamId {
    StreamId { ms: (last.ms + 1).saturating_sub(rng.u64(..30)), seq: rng.u64(..3) }
}

fn change(rng: &mut Rng, stream: &mut Stream, model: &mut Model, limits: &Limits) {
    let last = stream.entries.counters.last_id;
    match rng.u8(..40) {
        0..22 => {
            let id = if rng.bool() { last.next().unwrap() } else { id(last.ms + 1) };
            let strings: Vec<_> = (0..2 * rng.usize(1..3))
                .map(|at| vec![b'x'; if at % 2 == 0 { rng.usize(..2) } else { rng.usize(..200) }])
                .collect();
            stream.entries.append(id, strings.iter().map(Vec::as_slice), limits);
            model.insert(id, strings);
        }
        22..37 => {
            let id = if rng.u8(..4) == 0 { last } else { near(rng, last) };
            assert_eq!(stream.entries.delete(id), model.remove(&id).is_some());
        }
        37 => stream.entries.counters.last_id = model.keys().last().copied().unwrap_or_default(),
        _ => {
            let (max_len, min_id) = (rng.usize(..40), near(rng, last));
            let (threshold, due) = if rng.bool() {
                (Threshold::MaxLen(max_len), model.len().saturating_sub(max_len))
            } else {
                (Threshold::MinId(min_id), model.range(..min_id).count())
            };
            let (approximate, limit) = (rng.bool(), usize::MAX);
            let references = if rng.bool() { References::Keep } else { References::Delete };
            let trimmed = stream.trim(Trim { threshold, approximate, limit, references });
            assert!(trimmed.count == due || (approximate && trimmed.count < due));
            let before = model.len();
            model.retain(|id, _| *id > trimmed.through);
            assert_eq!(before - model.len(), trimmed.count);
        }
    }
}

#[test]
fn entries_behave_like_an_ordered_map() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let stream_node_max_entries = [0, 1, 3, 100][seed as usize % 4];
        let limits = Limits { stream_node_max_entries, ..Limits::DEFAULT };
        let (mut stream, mut model) = (Stream::new(), Model::new());
        for _ in 0..400 {
            change(&mut rng, &mut stream, &mut model, &limits);
            let entries = &stream.entries;
            assert_eq!(entries.len(), model.len(), "seed {seed}");
            assert!(entries.iter().map(plain).eq(model.clone()), "seed {seed}");
            assert_eq!(entries.first_id(), model.keys().next().copied().unwrap_or_default());
            let [start, end] = [(); 2].map(|()| near(&mut rng, entries.counters.last_id));
            let within = || model.keys().copied().filter(|id| (start..=end).contains(id));
            assert!(entries.range(start, end).map(|entry| entry.id).eq(within()), "seed {seed}");
            assert!(entries.range_rev(start, end).map(|entry| entry.id).eq(within().rev()));
            assert_eq!(entries.get(start).is_some(), model.contains_key(&start), "seed {seed}");
        }
    }
}

#[test]
fn a_group_keeps_its_three_views_of_pending_entries_in_step() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let mut group = Group::default();
        // In the order of assignment.
        let mut model: Vec<(StreamId, Option<[u8; 1]>, i64)> = Vec::new();
        for step in 0..300 {
            let (id, name, time) = (id(rng.u64(..20)), [rng.u8(..3)], rng.i64(0..9));
            let before = model.len();
            match rng.u8(..10) {
                0 => {
                    model.retain(|pending| pending.1 != Some(name));
                    assert_eq!(group.remove_consumer(&name).unwrap_or(0), before - model.len());
                }
                1..3 => {
                    model.retain(|pending| pending.0 != id);
                    assert_eq!(group.acknowledge(id), model.len() < before);
                }
                choice => {
                    let owner = (choice > 3).then_some(name);
                    group.add_consumer(&name, 0, -1);
                    group.assign(id, owner.as_ref().map(|name| &name[..]), time, 1);
                    model.retain(|pending| pending.0 != id);
                    model.push((id, owner, time));
                }
            }
            assert_eq!(group.pending().len(), model.len(), "seed {seed}");
            for consumer in group.consumers() {
                let owned = model.iter().filter(|p| p.1.is_some_and(|n| n == consumer.name()));
                assert_eq!(*consumer.pending(), owned.map(|p| p.0).collect(), "seed {seed}");
            }
            if step > 100 {
                let mut idle: Vec<_> = model.iter().filter(|p| p.1.is_none() || p.2 <= 5).collect();
                idle.sort_by_key(|pending| pending.1.map(|_| pending.2));
                assert!(group.idle_since(5).eq(idle.iter().map(|p| p.0)), "seed {seed}");
            }
        }
    }
}

#[test]
fn the_builder_refuses_what_cannot_be_true() {
    let strings = || [&b"field"[..], b"value"].into_iter();
    let two_entries = || {
        let mut builder = StreamBuilder::default();
        [1, 2].into_iter().for_each(|ms| builder.entry(id(ms), strings()).unwrap());
        builder
    };
    let good = Counters { last_id: id(2), entries_added: 2, ..Counters::default() };
    assert_eq!(two_entries().finish(2, good).unwrap().entries.node_count(), 1);
    assert!(two_entries().entry(id(2), strings()).is_err());
    assert!(two_entries().entry(id(3), strings().skip(1)).is_err());
    assert!(two_entries().finish(3, good).is_err());
    assert!(two_entries().finish(2, Counters { last_id: id(1), ..good }).is_err());
    assert!(two_entries().finish(2, Counters { entries_added: 1, ..good }).is_err());

    let mut group = GroupBuilder::new(id(2), None);
    group.pending(id(1), 5, 1).unwrap();
    group.consumer(b"a", 5, 5).unwrap();
    assert!(group.pending(id(1), 5, 1).is_err());
    assert!(group.consumer(b"a", 5, 5).is_err());
    assert!(group.own(id(2), Some(b"a")).is_err());
    assert!(group.own(id(1), Some(b"b")).is_err());
    group.own(id(1), Some(b"a")).unwrap();
    assert!(group.own(id(1), Some(b"a")).is_err());
}
