//! The writes that fill a fixture. Every key starts with a prefix, whose hash tag selects the slot.

use crate::harness::{Client, Reply};

use super::server::Server;

/// 2200-01-01, in Unix seconds.
const EXPIRES_AT: u64 = 7_258_118_400;

/// Above the default limits of every packed encoding.
const LARGE_ELEMENT_COUNT: usize = 530;

/// Runs commands whose arguments are separated by spaces, and panics if one fails, also inside EXEC.
#[track_caller]
pub fn run_commands(client: &mut Client, commands: &str) {
    for command in commands.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let reply = client.run(command);
        let has_nested_error = matches!(&reply, Reply::Array(items) if items.iter().any(|item| item.error().is_some()));
        assert!(reply.error().is_none() && !has_nested_error, "{command}: {reply:?}");
    }
}

/// Writes each value type in its small encoding, in three databases.
pub fn write_values(server: &Server, prefix: &str) {
    let client = &mut server.node.client();
    let commands = format!(
        "SET {prefix}string hello
         SET {prefix}integer -9007199254740993
         INCRBYFLOAT {prefix}float 1.25
         SET {prefix}expiring value PXAT {EXPIRES_AT}123
         SET {prefix}relative-ttl value EX 4000000000
         SETBIT {prefix}bitmap 100 1
         BITFIELD {prefix}bitmap SET u8 8 200
         PFADD {prefix}hyperloglog a b c d e
         GEOADD {prefix}geo 10.5 59.25 north -70.125 -33.5 south
         RPUSH {prefix}list a 2 c -40000 e
         EXPIREAT {prefix}list {EXPIRES_AT}
         SADD {prefix}set red green blue
         SADD {prefix}integer-set 1 -70000 5000000000
         ZADD {prefix}sorted-set 1 one 2.5 half -inf lowest inf highest
         HSET {prefix}hash name alice age 30 city oslo
         HSET {prefix}field-ttl permanent 1 expiring 2 persisted 3
         HPEXPIREAT {prefix}field-ttl {EXPIRES_AT}456 FIELDS 2 expiring persisted
         XADD {prefix}stream 1-1 kind created
         XADD {prefix}stream 2-1 kind updated size 7
         XADD {prefix}stream 3-1 kind deleted
         XADD {prefix}stream 4-1 kind released
         XADD {prefix}stream * kind unread
         XGROUP CREATE {prefix}stream workers 0
         XGROUP CREATE {prefix}stream idle $
         XGROUP CREATECONSUMER {prefix}stream idle unused
         XREADGROUP GROUP workers first COUNT 4 STREAMS {prefix}stream >
         XCLAIM {prefix}stream workers second 0 2-1
         XACK {prefix}stream workers 1 3-1
         XDEL {prefix}stream 3-1
         XNACK {prefix}stream workers FAIL IDS 1 4-1
         XGROUP CREATE {prefix}empty-stream workers $ MKSTREAM
         SELECT 1
         SET {prefix}string database-1
         SELECT 3
         HSET {prefix}hash database 3
         EXPIREAT {prefix}hash {EXPIRES_AT}
         SELECT 0"
    );
    run_commands(client, &commands);
    let binary_key = [prefix.as_bytes(), b"binary \r\n\0\xff"].concat();
    let all_bytes = Vec::from_iter(0..=u8::MAX);
    assert_eq!(client.call(&[&b"SET"[..], &binary_key, &all_bytes]), "OK");
    assert_eq!(client.call(&["SET", &format!("{prefix}empty"), ""]), "OK");

    let stored = server.connect_memcached().run(&format!(
        "set {prefix}memcached-flags 4294967295 0 3|abc|set {prefix}memcached-plain 0 0 1|7"
    ));
    assert_eq!(stored, "STORED|STORED");
    server.connect_memcached().token(&format!("{prefix}memcached-flags"));
}

/// Writes each value type in its large encoding.
pub fn write_large_values(server: &Server, prefix: &str) {
    let join_elements = |format_element: fn(usize) -> String| {
        (0..LARGE_ELEMENT_COUNT).map(format_element).collect::<Vec<_>>().join(" ")
    };
    let members = join_elements(|index| format!("m{index}"));
    let pairs = join_elements(|index| format!("{index} m{index}"));
    let long_value = "compressible".repeat(60);
    let mut commands = format!(
        "SET {prefix}large-string {long_value}
         RPUSH {prefix}large-list {members} {members} {members} {members}
         SADD {prefix}large-set {members}
         ZADD {prefix}large-sorted-set {pairs}
         HSET {prefix}large-hash {pairs}
         HSET {prefix}large-field-ttl permanent {long_value} expiring 2
         HEXPIREAT {prefix}large-field-ttl {EXPIRES_AT} FIELDS 1 expiring\n"
    );
    commands.extend((1..=110).map(|id| format!("XADD {prefix}large-stream {id}-0 n {id}\n")));
    run_commands(&mut server.node.client(), &commands);
}

/// Changes the keys of [`write_values`] with single commands, transactions and a script.
pub fn update_values(server: &Server, prefix: &str) {
    let client = &mut server.node.client();
    let commands = format!(
        "APPEND {prefix}string -appended
         RENAME {prefix}float {prefix}renamed
         COPY {prefix}hash {prefix}copy
         SPOP {prefix}set
         HPERSIST {prefix}field-ttl FIELDS 1 persisted
         XTRIM {prefix}stream MINID 2
         MULTI
         INCRBY {prefix}integer 5
         LMOVE {prefix}list {prefix}moved LEFT RIGHT
         ZINCRBY {prefix}sorted-set 0.125 one
         DEL {prefix}empty
         EXEC
         MULTI
         HDEL {prefix}hash city
         SELECT 1
         APPEND {prefix}string -in-transaction
         SELECT 0
         EXEC"
    );
    run_commands(client, &commands);
    let script = "redis.call('HINCRBY', KEYS[1], 'age', 1) return redis.call('SADD', KEYS[2], 8)";
    let (hash_key, set_key) = (format!("{prefix}hash"), format!("{prefix}integer-set"));
    assert_eq!(client.call(&["EVAL", script, "2", &hash_key, &set_key]), 1);
    let replies = server
        .connect_memcached()
        .run(&format!("append {prefix}memcached-flags 0 0 1|d|incr {prefix}memcached-plain 3"));
    assert_eq!(replies, "STORED|10");
}

/// Loads the library `name`, with one function of the same name.
pub fn load_library(server: &Server, name: &str) {
    let code =
        format!("#!lua name={name}\nredis.register_function('{name}', function() return 7 end)");
    assert_eq!(server.node.client().call(&["FUNCTION", "LOAD", "REPLACE", &code]), name);
}
