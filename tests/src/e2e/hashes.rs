//! What transcripts cannot show: hashes too large for a lookup to sweep, and replicas.

use crate::harness::{Client, Node, Reply, wait_until};

const FIELDS: usize = 20_000;

/// Fills `h` with the lasting field `kept` and many that have expired but are still stored.
fn fill_with_expired_fields(client: &mut Client) {
    assert_eq!(client.run("DEBUG SET-ACTIVE-EXPIRE 0"), "OK");
    client.run("HSET h kept 1");
    client.pipeline((0..2000).map(|index| format!("HSET h f{index} 41"))); // large before any is due
    let pairs =
        |start| (start..start + 100).map(|index| format!(" f{index} 41")).collect::<String>();
    client.pipeline(
        (0..FIELDS).step_by(100).map(|start| format!("HSETEX h PX 1 FIELDS 100{}", pairs(start))),
    );
    wait_until("the last field expires", || {
        client.run(&format!("HEXISTS h f{}", FIELDS - 1)).int() == 0
    });
}

fn assert_only_kept_shows(client: &mut Client) {
    assert_eq!(client.run("HLEN h").int(), FIELDS as i64 + 1);
    assert_eq!(client.run("HGET h f1"), Reply::Nil);
    assert_eq!(client.run("HTTL h FIELDS 1 f1").items()[0].int(), -2);
    assert_eq!(client.run("HGETALL h").texts(), ["kept", "1"]);
    assert_eq!(client.run("HSCAN h 0 COUNT 99999 NOVALUES").items()[1].texts(), ["kept"]);
    assert_eq!(client.run("HRANDFIELD h"), "kept");
    assert_eq!(client.run("HRANDFIELD h 5").texts(), ["kept"]);
    assert_eq!(client.run("HRANDFIELD h -2").texts(), ["kept", "kept"]);
}

#[test]
fn a_large_hash_hides_expired_fields_until_the_sweep_removes_them() {
    let node = Node::start(&["--enable-debug-command", "yes"]);
    let client = &mut node.client();
    fill_with_expired_fields(client);
    assert_only_kept_shows(client);

    assert_eq!(client.run("HINCRBY h f1 1").int(), 1);
    assert_eq!(client.run("HSET h f2 new").int(), 1);
    assert_eq!(client.run("HDEL h f3").int(), 0);
    assert_eq!(client.run("HPERSIST h FIELDS 1 f4").items()[0].int(), -2);

    client.run("DEBUG SET-ACTIVE-EXPIRE 1");
    wait_until("the sweep ends", || client.run("HLEN h").int() == 3);
    assert_eq!(client.run("HMGET h kept f1 f2").texts(), ["1", "1", "new"]);
}

#[test]
fn an_absurd_number_of_random_picks_is_refused() {
    let node = Node::start(&["--proto-max-bulk-len", "1mb"]);
    let client = &mut node.client();
    client.run(&format!("SADD s {}", "x".repeat(1000)));
    for count in [-2000, -i64::MAX] {
        assert!(
            client.run(&format!("SRANDMEMBER s {count}")).is_error("ERR value is out of range")
        );
    }
    assert_eq!(client.run("SRANDMEMBER s -500").items().len(), 500);
}

#[test]
fn a_replica_hides_expired_fields_until_its_primary_removes_them() {
    let primary = Node::start(&["--enable-debug-command", "yes"]);
    let replica = Node::start(&[]);
    let (writer, reader) = (&mut primary.client(), &mut replica.client());
    assert_eq!(reader.run(&format!("REPLICAOF 127.0.0.1 {}", primary.port())), "OK");
    wait_until("the link is up", || reader.info("master_link_status") == "up");
    writer.run("DEBUG SET-ACTIVE-EXPIRE 0");
    writer.run("HSETEX small PX 1 FIELDS 1 gone 1");
    fill_with_expired_fields(writer);
    assert_eq!(writer.run("WAIT 1 0").int(), 1);
    assert_only_kept_shows(reader);
    assert_eq!(reader.run("HGET small gone"), Reply::Nil);
    assert_eq!(reader.run("HLEN small").int(), 1);

    writer.run("HINCRBY h f1 1");
    writer.run("DEBUG SET-ACTIVE-EXPIRE 1");
    wait_until("the removals arrive", || {
        reader.run("HLEN h").int() == 2 && reader.run("HLEN small").int() == 0
    });
    assert_eq!(reader.run("HGET h f1"), "1");
}
