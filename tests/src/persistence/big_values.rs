//! A snapshot's share of a big value stays as it was, and arrives whole when it is sent in pieces.

use std::sync::{Arc, Mutex};

use keelkv_engine::{DbId, Loader, Origin, Sink};
use keelkv_replication::Replay;
use keelkv_replication::moves::Commands;
use keelkv_types::Item;

use super::rig::Rig;

const KEYS: [&str; 6] = ["string", "list", "set", "zset", "hash", "stream"];
const ELEMENTS: u32 = 8_000;

/// Takes only shares, so no writer can have spent time on reading a value.
#[derive(Default)]
struct Shares(Mutex<Vec<Item>>);

impl Sink for Shares {
    fn save(&self, _: DbId, item: &Item) {
        panic!("{item:?} was saved with its slot locked");
    }

    fn keep(&self, _: DbId, item: Item) {
        self.0.lock().unwrap().push(item);
    }

    fn is_congested(&self) -> bool {
        false
    }
}

fn filled() -> Rig {
    let rig = Rig::new();
    for first in (1..=ELEMENTS).step_by(200) {
        let all = |each: fn(u32) -> String| (first..first + 200).map(each).collect::<String>();
        rig.run([
            format!("APPEND string {}", all(|n| format!("{n:-<80}"))),
            format!("RPUSH list{}", all(|n| format!(" element{n}"))),
            format!("SADD set{}", all(|n| format!(" m{n}"))),
            format!("ZADD zset{}", all(|n| format!(" {n}.5 m{n}"))),
            format!("HSET hash{}", all(|n| format!(" m{n} {n}"))),
        ]);
    }
    rig.run((1..=ELEMENTS).map(|n| format!("XADD stream {n} field {n}")));
    rig.run([
        "XGROUP CREATE stream group 0",
        "XREADGROUP GROUP group reader COUNT 50 STREAMS stream >",
        "XDEL stream 7 8000",
        "HEXPIRE hash 1000 FIELDS 1 m5",
    ]);
    rig.run(KEYS.map(|key| format!("EXPIRE {key} 1000")));
    rig
}

fn random_write(rng: &mut fastrand::Rng) -> String {
    let (n, other) = (rng.u32(..2 * ELEMENTS), rng.u32(..ELEMENTS));
    let writes = [
        format!("SETRANGE string {n} x"),
        format!("LSET list {other} {n}"),
        format!("LPUSH list {n}"),
        format!("LINSERT list BEFORE element{other} {n}"),
        "RPOP list 3".into(),
        format!("SADD set m{n}"),
        format!("SREM set m{n} m{other}"),
        format!("ZINCRBY zset {other} m{n}"),
        format!("ZREMRANGEBYRANK zset {other} {}", other + 40),
        format!("HINCRBY hash m{n} 1"),
        format!("HDEL hash m{n} m{other}"),
        format!("XDEL stream {n}"),
        format!("XTRIM stream MINID {}", n / 16),
        format!("XACK stream group {}", n % 50),
    ];
    rng.choice(writes).unwrap()
}

fn describe(rig: &Rig) -> Vec<String> {
    let about =
        |key| ["DEBUG DIGEST-VALUE", "PEXPIRETIME"].map(|name| rig.run([format!("{name} {key}")]));
    let stream = rig.run(["XINFO STREAM stream FULL"]);
    let (_, counters_and_groups) = stream.split_once("last-generated-id").unwrap();
    let others = [counters_and_groups.into(), rig.run(["HPEXPIRETIME hash FIELDS 2 m5 m6"])];
    KEYS.into_iter().flat_map(about).chain(others).collect()
}

#[test]
fn a_big_value_is_shared_with_snapshots_and_changes_apart_from_them() {
    let (rig, model, mut rng) = (filled(), filled(), fastrand::Rng::with_seed(1));
    let mut taken = Vec::new();
    for by_walk in [true, false, true] {
        let (shares, before) = (Arc::new(Shares::default()), describe(&rig));
        let (mut snapshot, ()) = rig.0.engine.snapshot(shares.clone(), |_| true, || ()).unwrap();
        while by_walk && let Some(big) = snapshot.step(|_, item| panic!("{item:?} is big")) {
            big.into_iter().for_each(|(db, item)| shares.keep(db, item));
        }
        for write in (0..400).map(|_| random_write(&mut rng)) {
            assert_eq!(rig.run([&write]), model.run([&write]), "{write}");
        }
        taken.push((std::mem::take(&mut *shares.0.lock().unwrap()), before));
    }
    assert_eq!(rig.run(["DEBUG DIGEST"]), model.run(["DEBUG DIGEST"]));
    rig.run(["FLUSHALL"]);

    for (items, before) in taken {
        let (loaded, sent, mut commands) = (Rig::new(), Rig::new(), Commands::default());
        items.iter().for_each(|item| commands.item(0, item, Origin::Log));
        let (bytes, mut used) = (commands.take(), 0);
        let mut replay = Replay::new(sent.0.engine.clone(), sent.0.log.clone());
        while used < bytes.len() {
            used += replay.feed(&bytes[used..]).unwrap().bytes;
        }
        Loader::new(&loaded.0.engine).insert(0, items).unwrap();
        assert!(describe(&loaded) == before && describe(&sent) == before);
    }
}
