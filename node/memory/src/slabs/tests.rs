use std::cell::RefCell;
use std::thread;

use fastrand::Rng;

use super::*;

#[test]
fn a_block_fits_closely_and_its_class_has_its_size() {
    for bytes in (1..20_000).chain((20_000..=MAX_BLOCK_BYTES).step_by(509)) {
        let (block, geometry) =
            (block_bytes(bytes), Class::of(Family::Keys, bytes).unwrap().geometry());
        let slack = if bytes > 16 << 10 { 4095 } else { 7 };
        assert!(
            (bytes..=bytes + (bytes / if bytes > 4096 { 8 } else { 16 }).max(slack))
                .contains(&block),
            "{bytes}"
        );
        assert_eq!((geometry.block_bytes as usize, block_bytes(block)), (block, block));
        assert!(block * usize::from(geometry.blocks_per_page) <= geometry.footprint(), "{bytes}");
        assert!(block % 4 == 0 && (bytes % 8 != 0 || block % 8 == 0), "{bytes}");
    }
}

fn array(rng: &mut Rng) -> (Array<u8>, Vec<u8>) {
    let limit = [40, 40, 40, 200, 600, 5000, 20_000][rng.usize(..7)];
    let limit = if rng.u16(..2000) == 0 { 700_000 } else { limit };
    let mut model = vec![rng.u8(..); rng.usize(..limit)];
    if let Some(start) = model.first_chunk_mut::<8>() {
        rng.fill(start);
    }
    (Array::from_fn(model.len(), |index| model[index]), model)
}

/// It is the only test that allocates, so that it can tell what the pages should come to.
#[test]
fn blocks_keep_their_contents_and_pages_are_given_back() {
    let churn = |seed, mut held: Vec<(Array<u8>, Vec<u8>)>| {
        let rng = &mut Rng::with_seed(seed);
        let mut evacuation = None;
        for _ in 0..4000 {
            let index = rng.usize(..held.len().max(1));
            match rng.u16(..1000) {
                0 => evacuation = Evacuation::start(),
                1 => trim(usize::MAX, 0),
                2..300 if !held.is_empty() => {
                    let (array, model) = held.swap_remove(index);
                    assert!(array[..] == model, "seed {seed}");
                }
                300..600 if !held.is_empty() => {
                    evacuation.iter().for_each(|running| held[index].0.relocate(running));
                }
                _ => held.push(array(rng)),
            }
        }
        held
    };
    let mut held = [(); 3].map(|()| Vec::new());
    for round in 0..3 {
        let mut seeds = round * 10..;
        let start = |held| (seeds.next().unwrap(), held);
        held = held
            .map(start)
            .map(|(seed, held)| thread::spawn(move || churn(seed, held)))
            .map(|thread| thread.join().unwrap());
    }

    let mut small: Vec<_> = (0..100_000_u64).map(|n| Array::from_fn(5, |_| n)).collect();
    small.retain(|array| array[0] % 10 == 0);
    let (before, reclaimable) = (BUSY_BYTES.load(Relaxed), reclaimable_bytes());
    assert!(reclaimable > 3_500_000, "{reclaimable}");
    let evacuation = Evacuation::start().unwrap();
    small.iter_mut().for_each(|array| array.relocate(&evacuation));
    held.iter_mut().flatten().for_each(|(array, _)| array.relocate(&evacuation));
    assert_eq!(evacuation.finish(), 0);
    assert!(BUSY_BYTES.load(Relaxed) <= before - reclaimable && reclaimable_bytes() == 0);
    assert!(small.iter().zip((0..).step_by(10)).all(|(array, n)| array[..] == [n; 5]));
    assert!(held.iter().flatten().all(|(array, model)| array[..] == *model));

    // Threads that end leave nothing uncounted, whichever allocator they used.
    let before = crate::used_bytes();
    thread::spawn(|| count(1000)).join().unwrap();
    assert_eq!(crate::used_bytes(), before + 1000);
    count(-1000);

    // An array in a thread's own storage may be freed after the thread's cache has gone.
    thread_local!(static LATE: RefCell<Vec<Array<u64>>> = const { RefCell::new(Vec::new()) });
    let keep = || LATE.with_borrow_mut(|late| late.push(Array::from_fn(3, |_| 7)));
    thread::spawn(keep).join().unwrap();

    drop((small, held));
    crate::purge();
    assert_eq!((BUSY_BYTES.load(Relaxed), spare_bytes(), crate::used_bytes()), (0, 0, 0));
}
