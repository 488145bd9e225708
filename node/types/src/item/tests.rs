use std::sync::Arc;

use fastrand::Rng;

use super::*;

#[derive(Clone)]
struct Counted(Arc<()>);

impl Large for Counted {
    fn elements(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    fn memory_bytes(&self) -> usize {
        0
    }

    fn encoding(&self) -> &'static str {
        "counted"
    }

    fn duplicate(&self) -> Box<dyn Large> {
        Box::new(self.clone())
    }
}

fn bytes(rng: &mut Rng) -> Vec<u8> {
    let len = [rng.usize(..40), rng.usize(250..260), rng.usize(4090..4100)]
        [rng.usize(..8).saturating_sub(5)];
    vec![rng.u8(..); len]
}

#[test]
fn an_item_agrees_with_a_plain_model() {
    let boxes = Arc::new(());
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (mut key, mut body) = (bytes(rng), bytes(rng));
        let (mut deadline, mut label, mut boxed) = (None, None, false);
        let kind = [Kind::Hash, Kind::String][seed as usize % 2];
        let mut item = Item::new(&key, kind, &body);
        item.set_tag(0xabcd);
        item.set_marks(0b1010);
        item.set_access(0xfe_dcba);
        for _ in 0..100 {
            let some_deadline =
                [None, Some(rng.i64(0..1 << 48)), Some(rng.i64(..))][rng.usize(..3)];
            match rng.u8(..9) {
                0 => {
                    key = bytes(rng);
                    item.rename(&key);
                }
                1 => {
                    deadline = some_deadline;
                    item.set_deadline(deadline);
                }
                2 => {
                    label = rng.bool().then(|| Label { flags: rng.u32(..), cas: rng.u64(..) });
                    item.set_label(label);
                }
                3 => {
                    (body, boxed) = (Vec::new(), true);
                    item.set_boxed(Counted(boxes.clone()));
                }
                4 => item = item.clone(),
                5 if !boxed => {
                    let end = rng.usize(..=body.len());
                    let (range, parts) = (rng.usize(..=end)..end, [bytes(rng), bytes(rng)]);
                    item.splice(range.clone(), &[&parts[0], &parts[1]]);
                    body.splice(range, parts.concat());
                }
                6 if !boxed => {
                    body.resize(bytes(rng).len(), 0);
                    item.resize_body(body.len());
                }
                7 => {
                    let new = bytes(rng);
                    if item.overwrite_in_place(&new, some_deadline) {
                        (body, deadline, label) = (new, some_deadline, None);
                    }
                }
                _ => {
                    (body, boxed) = (bytes(rng), false);
                    item.set_body(&body);
                }
            }
            assert_eq!((item.key(), item.body()), (&key[..], &body[..]), "seed {seed}");
            assert_eq!((item.deadline(), item.label()), (deadline, label), "seed {seed}");
            assert_eq!(item.boxed::<Counted>().map(Large::elements), boxed.then_some(2));
            let header = (item.kind(), item.tag(), item.marks(), item.access());
            assert_eq!(header, (kind, 0xabcd, 0b1010, 0xfe_dcba), "seed {seed}");
        }
    }
    assert_eq!(Arc::strong_count(&boxes), 1);
}
