use super::*;
use crate::{Item, Limits, Str, Type};

fn edit(item: &mut Item) -> CounterMut<'_> {
    CounterMut { string: Str::edit(item, &Limits::DEFAULT), sparse_max_bytes: 3000 }
}

#[test]
fn both_encodings_agree_with_plain_registers() {
    let (mut item, mut model) = (Str::item(b"key", EMPTY, None), Registers::default());
    let mut counter = edit(&mut item);
    for element in 1..=20_000i64 {
        let seen = Observation::of(&element.to_le_bytes());
        assert_eq!(counter.observe(seen), Ok(seen.rank > model.0[seen.register]));
        model.0[seen.register] = model.0[seen.register].max(seen.rank);
        if element % 1000 == 500 {
            let mut registers = Registers::default();
            registers.merge(counter.view()).unwrap();
            assert_eq!(registers.ranks(), model.ranks());
            assert_eq!(counter.view().count(), Ok(model.count()));
            let tally = |rank| model.0.iter().filter(|&&other| usize::from(other) == rank).count();
            assert_eq!(model.count(), estimate(&std::array::from_fn(tally)));
            assert!((model.count() - element).abs() < element / 30);
            assert_eq!(counter.view().check(), Ok(()));
            assert_eq!(counter.view().is_dense(), element > 1500);
        }
    }
}

#[test]
fn random_runs_are_refused_or_used_without_a_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut bytes = EMPTY[..HEADER_BYTES].to_vec();
        bytes.extend((0..rng.usize(..80)).map(|_| rng.u8(..)));
        let mut item = Str::item(b"key", &bytes, None);
        let mut counter = edit(&mut item);
        let valid = counter.view().runs().map(|run| run.len).sum::<usize>() == REGISTERS;
        let seen = Observation { register: rng.usize(..REGISTERS), rank: rng.u8(1..40) };
        if counter.observe(seen).is_err() {
            assert_eq!(counter.view().0, bytes);
        }
        assert_eq!(counter.view().count().is_ok(), valid);
        assert!(valid || counter.view().check().is_err());
        assert_eq!(counter.make_dense().is_ok(), valid);
    }
}

#[test]
fn merging_gives_the_bytes_of_observing_each_register() {
    let mut rng = fastrand::Rng::with_seed(1);
    for span in [20, 300, REGISTERS].repeat(10) {
        let (mut merged, mut registers) = (Str::item(b"key", EMPTY, None), Registers::default());
        for _ in 0..rng.usize(..400) {
            let seen = Observation { register: rng.usize(..span), rank: rng.u8(1..3) };
            registers.0[seen.register] = registers.0[seen.register].max(seen.rank);
            if rng.bool() {
                edit(&mut merged).observe(seen).unwrap();
            }
        }
        let mut observed = merged.clone();
        edit(&mut merged).raise_to(&registers, false).unwrap();
        registers.observations().for_each(|seen| _ = edit(&mut observed).observe(seen).unwrap());
        assert_eq!(Str::view(&merged)[HEADER_BYTES..], Str::view(&observed)[HEADER_BYTES..]);
    }
}

#[test]
fn observing_together_gives_the_bytes_of_observing_one_by_one() {
    let mut rng = fastrand::Rng::with_seed(1);
    for span in [20, 100, 1000, REGISTERS].repeat(10) {
        let [mut together, mut single] = [(); 2].map(|()| Str::item(b"key", EMPTY, None));
        for _ in 0..rng.usize(..60) {
            let one = |_| {
                let rank = if rng.u16(..4000) == 0 { 40 } else { rng.u8(1..3) };
                Observation { register: rng.usize(..span), rank }
            };
            let all: Vec<_> = (0..70).map(one).collect();
            let all = &all[..rng.usize(..70)];
            let changes = all.iter().filter(|&&seen| edit(&mut single).observe(seen).unwrap());
            assert_eq!(edit(&mut together).observe_all(all.iter().copied()), Ok(changes.count()));
            assert_eq!(Str::view(&together), Str::view(&single));
        }
    }
}

#[test]
fn so_it_does_where_equal_neighbours_were_left_unjoined() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..30_000 {
        let mut bytes = EMPTY[..HEADER_BYTES].to_vec();
        bytes.extend((0..20).map(|_| rng.choice([0x00, 0x80, 0x80, 0x81, 0x82, 0x84]).unwrap()));
        let used: usize = sparse::runs(&bytes[HEADER_BYTES..]).map(|run| run.len).sum();
        bytes.extend((0x4000 | (REGISTERS - used - 1) as u16).to_be_bytes());
        let [mut together, mut single] = [(); 2].map(|()| Str::item(b"key", &bytes, None));
        let all = [(); 10].map(|()| Observation { register: rng.usize(..12), rank: rng.u8(1..5) });
        let changes = all.iter().filter(|&&seen| edit(&mut single).observe(seen).unwrap());
        assert_eq!(edit(&mut together).observe_all(all.into_iter()), Ok(changes.count()));
        assert_eq!(Str::view(&together), Str::view(&single));
    }
}

#[test]
fn registers_of_any_height_count_as_their_histogram_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    for highest in 0..64 {
        let lowest = if rng.bool() { 0 } else { rng.u8(..=highest) };
        let registers = Registers(std::array::from_fn(|_| rng.u8(lowest..=highest)));
        let mut histogram = [0; 64];
        registers.0.iter().for_each(|&rank| histogram[usize::from(rank)] += 1);
        assert_eq!(registers.count(), estimate(&histogram));
        let mut item = Str::item(b"key", EMPTY, None);
        edit(&mut item).raise_to(&registers, true).unwrap();
        let mut read = Registers::default();
        read.merge(edit(&mut item).view()).unwrap();
        assert_eq!(read.ranks(), registers.ranks());
    }
}
