//! During an atomic migration, only the shard that owns a slot shows its keys.

use std::collections::BTreeSet;

use crate::harness::{Client, Cluster, Node, entry, key_slot, wait_until};

const KEY_COUNT: i64 = 10_000;
/// Keys that stay on the first and on the second shard.
const RESIDENT_KEYS: [&str; 2] = ["{f}resident", "{a}resident"];

/// Checks that the node shows all of the slot's keys or none. Returns whether it hides any.
fn check_visible_keys(client: &mut Client, resident_key: &str) -> bool {
    let slot = key_slot("{b}");
    let replies = client.pipeline([
        "DBSIZE",
        "MULTI",
        "DBSIZE",
        &format!("CLUSTER COUNTKEYSINSLOT {slot}"),
        &format!("CLUSTER GETKEYSINSLOT {slot} 1"),
        "INFO keyspace",
        "RANDOMKEY",
        "SCAN 0 COUNT 2",
        "KEYS *}1",
        "EXEC",
    ]);
    let [size, slot_size, slot_keys, info, random_key, page, matches] = replies[9].items() else {
        panic!("unexpected replies {replies:?}")
    };
    for size in [&replies[0], size] {
        assert!([1, 1 + KEY_COUNT].contains(&size.int()), "DBSIZE is {size:?}");
    }
    let is_owner = size.int() > 1;
    assert_eq!(slot_size.int(), size.int() - 1);
    assert_eq!([slot_keys.items().len(), matches.items().len()], [usize::from(is_owner); 2]);
    if !is_owner {
        assert_eq!(*random_key, resident_key);
        assert_eq!(page.items()[1].texts(), [resident_key]);
    }
    // As in Redis, INFO counts the keys that take memory.
    !is_owner && !info.field("db0").unwrap().starts_with("keys=1,")
}

#[test]
fn keys_are_counted_on_one_side_and_cause_no_events() {
    let settings = ["--cluster-node-timeout", "20000", "--notify-keyspace-events", "KAn"];
    let cluster = Cluster::start(2, 1, &settings);
    let mut clients: Vec<_> = cluster.nodes.iter().map(Node::client).collect();
    clients[0].pipeline((0..KEY_COUNT).map(|number| format!("SET {{b}}{number} value")));
    for (client, key) in clients.iter_mut().zip(RESIDENT_KEYS) {
        assert_eq!(client.run(&format!("SET {key} value")), "OK");
    }
    wait_until("the replicas have the keys", || {
        clients[2].run("DBSIZE") == 1 + KEY_COUNT && clients[3].run("DBSIZE") == 1
    });
    let mut subscribers: Vec<_> = cluster.nodes.iter().map(Node::client).collect();
    for subscriber in &mut subscribers {
        assert_eq!(subscriber.run("PSUBSCRIBE __keyspace*").items()[0], "psubscribe");
    }

    // The slot goes back and forth until a primary and a replica of each side were seen hiding keys.
    let (mut observed_roles, mut target) = (BTreeSet::new(), 0);
    wait_until("each role has hidden keys", || {
        target = 1 - target;
        let import = format!("CLUSTER MIGRATION IMPORT {0} {0}", key_slot("{b}"));
        let status = format!("CLUSTER MIGRATION STATUS ID {}", clients[target].run(&import).text());
        loop {
            for (index, client) in clients.iter_mut().enumerate() {
                if check_visible_keys(client, RESIDENT_KEYS[index % 2]) {
                    let (is_target, is_primary) = (index % 2 == target, index < 2);
                    observed_roles.insert((is_target, is_primary));
                }
            }
            match &*entry(&clients[target].run(&status).items()[0], "state").text() {
                "completed" => return observed_roles.len() == 4,
                state => assert!(["copying", "holding", "cleaning"].contains(&state), "{state}"),
            }
        }
    });

    wait_until("the target's replica has the slot", || clients[target + 2].run("DBSIZE") != 1);
    assert_eq!(clients[target].run("DEL {b}1"), 1);
    assert_eq!(clients[1 - target].run(&format!("DEL {}", RESIDENT_KEYS[1 - target])), 1);
    for (index, subscriber) in subscribers.iter_mut().enumerate() {
        let key = if index % 2 == target { "{b}1" } else { RESIDENT_KEYS[index % 2] };
        assert_eq!(subscriber.read().texts()[2..], [&format!("__keyspace@0__:{key}"), "del"]);
    }
}
