//! A log gives the same data, and no error, when it is replayed later and under other settings.
//!
//! `SEED=17` runs one seed, and `SEEDS=0..5000` a range.

mod generator;
mod node;

use std::collections::BTreeSet;

use fastrand::Rng;
use keelkv_engine::spec::Flags;
use keelkv_engine::{Role, Route, Routes};
use keelkv_types::UnixMs;
use keelkv_wire::{SLOTS, SlotId, encode_command};

use generator::{Generator, Request};
use node::TestNode;

const START_MS: UnixMs = 1_800_000_000_000;
/// Later than every deadline that a test sets.
const REPLAY_MS: UnixMs = START_MS + 86_400_000;
const STEP_COUNT: usize = 1500;
const STEPS_PER_CLEANUP: usize = 40;
const STEPS_PER_COMPARISON: usize = 25;
const ALL_SLOTS: std::ops::RangeInclusive<SlotId> = 0..=SLOTS as SlotId - 1;

/// Settings under which a client's commands would be refused, or give other encodings.
const REPLICA_FLAGS: &str = "--proto-max-bulk-len 1mb --maxmemory 1 --maxmemory-policy allkeys-lru \
    --requirepass secret --min-replicas-to-write 3 --replica-serve-stale-data no \
    --rename-command SET PUT --rename-command EXEC COMMIT --rename-command FLUSHALL WIPE \
    --hash-max-listpack-entries 1 --list-max-listpack-size 1 --set-max-intset-entries 1 \
    --set-max-listpack-entries 2 --zset-max-listpack-entries 2 --zset-max-listpack-value 8 \
    --stream-node-max-entries 2 --notify-keyspace-events KEA";

/// Runs each request in `ARGV`, which follows its word count. Errors do not stop it.
const SCRIPT: &str = "local index = 1
    while index <= #ARGV do
        redis.pcall(unpack(ARGV, index + 1, index + ARGV[index]))
        index = index + ARGV[index] + 1
    end";

fn create_replica(is_cluster: bool) -> TestNode {
    let cluster_flags = if is_cluster { "--cluster-enabled yes" } else { "" };
    let replica = TestNode::new(&format!("{REPLICA_FLAGS} {cluster_flags}"), REPLAY_MS);
    replica.node.engine.set_role(Role::Replica, |_| {});
    replica
}

fn compare_data(primary: &TestNode, replica: &TestNode) -> Result<(), String> {
    let (expected, actual) = (primary.describe_data(), replica.describe_data());
    let mut names = expected.keys().chain(actual.keys());
    let Some(name) = names.find(|&name| expected.get(name) != actual.get(name)) else {
        return Ok(());
    };
    let [expected, actual] =
        [&expected, &actual].map(|data| data.get(name).map_or("missing", |text| text));
    Err(format!("{name} differs\nprimary: {expected:.2000}\nreplica: {actual:.2000}"))
}

#[track_caller]
fn assert_same_after_replay(primary: &mut TestNode) {
    let replica = create_replica(false);
    replica.replay_log(&primary.read_log()).unwrap();
    compare_data(primary, &replica).unwrap_or_else(|error| panic!("{error}"));
}

/// One command, or a transaction or script with several.
fn generate_step(generator: &mut Generator) -> Vec<Request> {
    let kind = generator.rng.usize(..10);
    let count = if kind < 3 { generator.rng.usize(1..6) } else { 1 };
    let mut requests: Vec<_> = (0..count).map(|_| generator.generate_request()).collect();
    let mut expand = |template| generator.expand_template(template);
    match kind {
        0 => [vec![expand("MULTI")], requests, vec![expand("EXEC")]].concat(),
        // While writes are paused, reads hide expired keys and do not delete them.
        1 => {
            requests.insert(0, expand("CLIENT PAUSE 1000 WRITE"));
            requests.push(expand("CLIENT UNPAUSE"));
            [vec![expand("MULTI")], requests, vec![expand("EXEC")]].concat()
        }
        2 => {
            let mut eval = vec!["EVAL".into(), SCRIPT.into(), "0".into()];
            for request in requests {
                eval.push(request.len().to_string().into());
                eval.extend(request);
            }
            vec![eval]
        }
        _ => requests,
    }
}

/// Without this, most commands would soon fail with WRONGTYPE.
fn delete_mistyped_keys(primary: &mut TestNode) {
    for (type_name, keys) in generator::KEYS_BY_TYPE {
        for key in *keys {
            if !primary.run_lines(&[&format!("TYPE {key}")]).contains(&format!("+{type_name}")) {
                primary.run_lines(&[&format!("DEL {key}")]);
            }
        }
    }
}

fn describe_history(history: &[(UnixMs, Request)]) -> String {
    let describe_request = |(time, request): &(UnixMs, Request)| {
        format!("{time}: {:.500}\n", request.join(&b' ').escape_ascii().to_string())
    };
    history.iter().map(describe_request).collect()
}

/// Adds the commands that ran without an error to `successful_commands`.
fn run_seed(seed: u64, successful_commands: &mut BTreeSet<String>) -> Result<(), String> {
    fastrand::seed(seed);
    let (mut primary, replica) = (TestNode::new("", START_MS), create_replica(seed % 2 == 1));
    let mut generator = Generator { rng: Rng::with_seed(seed), now: START_MS, payload: Vec::new() };
    let mut history = Vec::new();
    for step in 1..=STEP_COUNT {
        let millis = generator.rng.choice([0, 0, 0, 1, 1, 2, 10]).unwrap();
        primary.advance_clock(millis);
        generator.now += millis;
        if generator.rng.usize(..50) == 0 {
            primary.run_expiry_sweep();
            let reply = primary.run_request(&generator.expand_template("DUMP $key"));
            let payload = reply.splitn(2, |&byte| byte == b'\n').nth(1).unwrap();
            generator.payload = payload.strip_suffix(b"\r\n").unwrap_or(&generator.payload).into();
        }
        if step % STEPS_PER_CLEANUP == 0 {
            delete_mistyped_keys(&mut primary);
        }
        for request in generate_step(&mut generator) {
            let reply = primary.run_request(&request);
            let words = Vec::from_iter(request.iter().map(Vec::as_slice));
            let command = primary.node.engine.commands.find(&words).expect("a known command");
            if !reply.starts_with(b"-") && !reply.starts_with(b"+QUEUED") {
                successful_commands.insert(command.name.clone());
            }
            history.push((generator.now, request));
        }
        if step % STEPS_PER_COMPARISON == 0 {
            (replica.replay_log(&primary.read_log()))
                .and_then(|()| compare_data(&primary, &replica))
                .map_err(|error| format!("{error}\nafter:\n{}", describe_history(&history)))?;
            history.clear();
        }
    }
    Ok(())
}

#[test]
fn generated_commands_give_the_same_data_after_replay() {
    let seeds = crate::sim::seeds(0..8);
    let is_single_seed = seeds.end - seeds.start == 1;
    let mut successful_commands = BTreeSet::new();
    for seed in seeds {
        run_seed(seed, &mut successful_commands)
            .unwrap_or_else(|error| panic!("SEED={seed}: {error}"));
    }
    // MIGRATE needs a socket. It logs a DEL for each key.
    successful_commands.insert("migrate".into());
    let node = TestNode::new("", START_MS).node;
    let writes =
        node.engine.commands.all().filter(|command| command.spec.flags.contains(Flags::WRITE));
    let missing: Vec<_> = writes
        .map(|command| &command.name)
        .filter(|&name| !successful_commands.contains(name))
        .collect();
    assert!(is_single_seed || missing.is_empty(), "no template runs {missing:?} without an error");
}

#[test]
fn strings_longer_than_the_replicas_limit_are_replayed() {
    let mut primary = TestNode::new("", START_MS);
    let replies = [
        "SETRANGE long 1100000 a",
        "SETBIT long 9000000 1",
        "BITFIELD long SET u8 9100000 1",
        "APPEND long b",
    ]
    .map(|line| primary.run_lines(&[line]));
    assert!(replies.iter().all(|reply| !reply.starts_with('-')), "{replies:?}");
    assert_same_after_replay(&mut primary);
}

#[test]
fn sort_stores_fields_that_expire_before_the_replay() {
    let mut primary = TestNode::new("", START_MS);
    let stored = primary.run_lines(&[
        "RPUSH ids 1 2",
        "HSETEX u:1 PX 100 FIELDS 1 name alice",
        "HSET u:2 name bob",
        "SORT ids GET u:*->name STORE out",
        "LINDEX out 0",
    ]);
    assert_eq!(stored, "$5\r\nalice\r\n");
    assert_same_after_replay(&mut primary);
}

#[test]
fn sort_does_not_store_an_expired_field_of_a_large_hash_at_replay() {
    let mut primary = TestNode::new("", START_MS);
    let fields: String = (0..2000).map(|number| format!(" {number} {number}")).collect();
    primary.run_lines(&[&format!("HSET u:1{fields}"), "HSETEX u:1 PX 100 FIELDS 1 name alice"]);
    primary.advance_clock(200);
    let stored =
        primary.run_lines(&["RPUSH ids 1", "SORT ids GET u:*->name STORE out", "LINDEX out 0"]);
    assert_eq!(stored, "$0\r\n\r\n");
    // A replica whose clock is behind must not find the field either.
    let replica = TestNode::new("", START_MS);
    replica.replay_log(&primary.read_log()).unwrap();
    compare_data(&primary, &replica).unwrap();
}

#[test]
fn a_write_deletes_an_expired_source_after_expiry_is_paused_in_its_transaction() {
    let pause = "CLIENT PAUSE 1000 WRITE";
    let mut primary = TestNode::new("", START_MS);
    primary.run_lines(&["SADD expired a", "PEXPIRE expired 100", "SADD live b"]);
    primary.advance_clock(200);
    let reply = primary.run_lines(&["MULTI", pause, "SUNIONSTORE out expired live", "EXEC"]);
    assert_eq!(reply, "*2\r\n+OK\r\n:1\r\n");
    assert_same_after_replay(&mut primary);
}

#[test]
fn keys_that_expire_during_their_import_are_swept_after_it() {
    let target = TestNode::new("--cluster-enabled yes", START_MS);
    let (engine, mut routes, mut log) = (&target.node.engine, Routes::default(), Vec::new());
    routes.set(ALL_SLOTS, Route::Moved("127.0.0.1:1".into()));
    routes.set_custody(ALL_SLOTS, 1);
    engine.set_routes(routes);
    let deadline = (START_MS + 100).to_string();
    encode_command(&mut log, &["SET", "string", "value", "PXAT", &deadline]);
    encode_command(
        &mut log,
        &["HSETEX", "hash", "PXAT", &deadline, "FIELDS", "1", "name", "value"],
    );
    target.replay_log(&log).unwrap();
    target.advance_clock(200);
    target.run_expiry_sweep();
    assert_eq!(engine.db_size(0).keys, 2, "the source decides when they expire");

    let mut routes = Routes::default();
    routes.set(ALL_SLOTS, Route::Own);
    engine.set_routes(routes);
    target.run_expiry_sweep();
    assert_eq!(engine.db_size(0).keys, 0);
}
