//! Published messages reach a node that was paused, and those that are dropped are reported.

use std::time::Duration;

use crate::harness::{Client, Cluster, Signal, wait_until};

/// Returns the cluster, a publisher on node 0, and a subscriber of `news` on node 1.
fn start_cluster(settings: &[&str]) -> (Cluster, Client, Client) {
    let cluster = Cluster::start(2, 0, &[settings, &["--cluster-node-timeout", "20000"]].concat());
    let [mut publisher, mut subscriber] = [0, 1].map(|index| cluster.nodes[index].client());
    subscriber.run("SUBSCRIBE news");
    publisher.run("PUBLISH news first");
    assert_eq!(subscriber.read().items()[2], "first");
    (cluster, publisher, subscriber)
}

fn get_counter(client: &mut Client, name: &str) -> usize {
    let value = client.run("CLUSTER INFO").field(&format!("cluster_stats_{name}"));
    value.expect("the field is in CLUSTER INFO").parse().unwrap()
}

#[test]
fn small_messages_for_a_paused_node_all_arrive() {
    const MESSAGE_COUNT: usize = 12_000;
    let (mut cluster, mut publisher, mut subscriber) = start_cluster(&[]);
    cluster.nodes[1].signal(Signal::STOP);
    for index in 0..MESSAGE_COUNT {
        assert_eq!(publisher.run(&format!("PUBLISH news {index}")), 0);
    }
    cluster.nodes[1].signal(Signal::CONT);
    for index in 0..MESSAGE_COUNT {
        assert_eq!(subscriber.read().items()[2], index.to_string());
    }
    assert_eq!(get_counter(&mut publisher, "pubsub_messages_dropped"), 0);
}

#[test]
fn each_message_over_the_queue_limit_is_counted() {
    const MESSAGE_COUNT: usize = 300;
    let (mut cluster, mut publisher, mut subscriber) = start_cluster(&["--maxmemory", "32mb"]);
    cluster.nodes[1].signal(Signal::STOP);
    let message = "m".repeat(50_000);
    for _ in 0..MESSAGE_COUNT {
        publisher.call(&["PUBLISH", "news", &message]);
    }
    wait_until("a drop is counted", || get_counter(&mut publisher, "pubsub_messages_dropped") > 0);
    cluster.nodes[1].signal(Signal::CONT);
    let mut received_count = 0;
    wait_until("each message is received or counted", || {
        let messages = std::iter::from_fn(|| subscriber.read_within(Duration::from_millis(20)));
        received_count += messages.count();
        received_count + get_counter(&mut publisher, "pubsub_messages_dropped") == MESSAGE_COUNT
    });
}

#[test]
fn a_broken_connection_and_the_messages_after_it_are_logged_and_counted() {
    let (mut cluster, mut publisher, _subscriber) = start_cluster(&[]);
    cluster.nodes[1].kill();
    wait_until("the broken connection is logged", || {
        cluster.nodes[0].log().contains("published messages in transit may be lost")
    });
    assert!(get_counter(&mut publisher, "links_broken") > 0);
    publisher.pipeline(["PUBLISH news lost"; 100]);
    wait_until("all are counted", || get_counter(&mut publisher, "pubsub_messages_dropped") == 100);
    wait_until("the drop is logged", || {
        cluster.nodes[0].log().contains("Dropping published messages: the connection to")
    });
}
