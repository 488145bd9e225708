//! Tests of files and snapshots that run in this process.

mod big_values;
mod checksums;
mod crashes;
mod fuzz;
mod images;
mod rig;
mod wreckage;

/// Commands that make keys of every type, in each of its encodings.
pub fn every_type() -> Vec<String> {
    let many =
        |element: &dyn Fn(i64) -> String| (0..600).map(element).collect::<Vec<_>>().join(" ");
    let long = "long".repeat(1500);
    let mut lines: Vec<String> = [
        "MSET empty \"\" small -7 medium 30000 wide -2000000000 wider 9000000000000 padded 007",
        "SET timed v PXAT 9999999999999",
        "RPUSH list a 12 -70000 \"\"",
        "SADD ints 3 -40000 5000000000",
        "SADD set b a 1",
        "ZADD zset -inf low 0.1 b 3 a 1e300 c inf high",
        "HSET hash f v n 42",
        "HSET fields a 1 b 2 c 3",
        "HPEXPIREAT fields 9999999999999 FIELDS 2 a c",
        "PFADD hll a b c",
        "XADD emptied 5-5 f v",
        "XDEL emptied 5-5",
        "XGROUP CREATE bare g $ MKSTREAM",
    ]
    .map(String::from)
    .into();
    lines.extend([
        format!("SET long {long}"),
        format!("RPUSH big-list {long} {}", many(&|n| format!("element:{n} {n}"))),
        format!("SADD big-set {}", many(&|n| format!("member:{n}"))),
        format!("ZADD big-zset {}", many(&|n| format!("{}.5 member:{n}", n % 7))),
        format!("HSET big-hash {}", many(&|n| format!("field:{n} {n}"))),
        "COPY big-hash big-fields".into(),
        "HPEXPIREAT big-fields 8888888888888 FIELDS 1 field:7".into(),
    ]);
    let entry = |n: u64| {
        format!(
            "XADD stream {}-{} f{} {} g {}",
            n / 2 + 1,
            n % 2,
            n % 50 / 49,
            n * n * n,
            "v".repeat(n as usize + 1)
        )
    };
    lines.extend((0..250).map(entry));
    lines.extend(
        [
            "XDEL stream 1-0 70-1",
            "XGROUP CREATE stream g 0",
            "XGROUP CREATE stream unread $ ENTRIESREAD 250",
            "XREADGROUP GROUP g one COUNT 3 STREAMS stream >",
            "XREADGROUP GROUP g two COUNT 2 STREAMS stream >",
            "XGROUP CREATECONSUMER stream g idle",
            "XNACK stream g FAIL IDS 2 3-0 2-0",
            "SELECT 9",
            "SET other-database v",
            "SELECT 0",
        ]
        .map(String::from),
    );
    lines
}
