//! Transactions and pushes while several workers run at once.

use std::collections::HashMap;
use std::thread;

use crate::harness::{Client, Node, Reply, wait_until};

const ROUNDS: usize = 300;

fn start() -> Node {
    Node::start(&["--io-threads", "4"])
}

fn number(reply: &Reply) -> i64 {
    if *reply == Reply::Nil { 0 } else { reply.text().parse().unwrap() }
}

#[test]
fn transactions_across_slots_are_atomic_and_watches_lose_no_update() {
    let node = start();
    thread::scope(|scope| {
        for seed in 0..4 {
            let mut client = node.client();
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    let [from, to] = [round + seed, round * 3 + 1].map(|account| account % 4);
                    let transfer = loop {
                        let count = number(&client.pipeline(["WATCH count", "GET count"])[1]);
                        let requests = format!(
                            "MULTI,DECR {from},INCR {to},SET count {},MGET 0 1 2 3,EXEC",
                            count + 1
                        );
                        match client.pipeline(requests.split(',')).pop().unwrap() {
                            Reply::Nil => continue,
                            done => break done,
                        }
                    };
                    assert_eq!(transfer.items()[3].items().iter().map(number).sum::<i64>(), 0);
                }
            });
        }
    });
    assert_eq!(node.client().run("GET count"), (4 * ROUNDS).to_string());
}

#[test]
fn subscribers_get_concurrent_messages_in_one_order() {
    let node = start();
    let mut subscribers = [node.client(), node.client().resp3(), node.client()];
    subscribers.iter_mut().for_each(|subscriber| drop(subscriber.run("SUBSCRIBE news")));
    thread::scope(|scope| {
        for publisher in 0..3 {
            let mut client = node.client();
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    assert_eq!(client.run(&format!("PUBLISH news {publisher}:{round:04}")), 3);
                }
            });
        }
    });
    let received = subscribers.map(|mut subscriber| {
        (0..3 * ROUNDS).map(|_| subscriber.read().items()[2].text()).collect::<Vec<_>>()
    });
    assert!(received.iter().all(|messages| *messages == received[0]));
    assert!(received[0].iter().filter(|message| message.starts_with('1')).is_sorted());
}

#[test]
fn no_message_follows_the_last_unsubscription() {
    let node = start();
    let (mut subscriber, mut publisher) = (node.client(), node.client());
    thread::scope(|scope| {
        let churn = scope.spawn(move || {
            for _ in 0..ROUNDS {
                assert_eq!(subscriber.run("SUBSCRIBE news").items()[0], "subscribe");
                subscriber.send("UNSUBSCRIBE");
                while subscriber.read().items()[0] == "message" {}
                assert_eq!(subscriber.run("PING"), "PONG");
            }
        });
        while !churn.is_finished() {
            publisher.pipeline(["PUBLISH news x"; 20]);
        }
    });
}

/// Sends a request, and drops from the cache what is invalidated before its reply.
fn ask(client: &mut Client, cache: &mut HashMap<String, Reply>, request: &str) -> Reply {
    client.send(request);
    loop {
        match client.read() {
            Reply::Push(push) => push[1].texts().iter().for_each(|key| drop(cache.remove(key))),
            reply => return reply,
        }
    }
}

#[test]
fn a_cache_that_obeys_invalidations_is_never_left_stale() {
    let node = start();
    for mode in ["", "BCAST"] {
        let (mut reader, mut writer, mut cache) =
            (node.client().resp3(), node.client(), HashMap::new());
        assert_eq!(reader.run(&format!("CLIENT TRACKING ON {mode}")), "OK");
        for _ in 0..ROUNDS {
            cache.remove("k");
            writer.send("INCR k");
            let value = ask(&mut reader, &mut cache, "GET k");
            cache.insert("k".into(), value);
            let written = writer.read().int();
            ask(&mut reader, &mut cache, "PING");
            assert!(cache.get("k").is_none_or(|value| number(value) == written), "{mode}");
        }
    }
}

#[test]
fn invalidations_can_be_redirected_and_the_table_is_bounded() {
    let node = start();
    let (mut reader, mut listener, mut admin) =
        (node.client().resp3(), node.client(), node.client());
    let id = listener.run("CLIENT ID").int();
    listener.run("SUBSCRIBE __redis__:invalidate");
    reader.pipeline([&format!("CLIENT TRACKING ON REDIRECT {id}"), "MGET a b c"]);
    admin.run("CONFIG SET tracking-table-max-keys 1");
    let mut left = vec!["a", "b", "c"];
    for _ in 0..2 {
        let key = listener.read().items()[2].texts().concat();
        left.retain(|other| *other != key);
    }
    assert_eq!([admin.info("tracking_total_keys"), admin.info("tracking_total_items")], ["1", "1"]);
    drop(listener);
    wait_until("the listener is gone", || admin.info("pubsub_clients") == "0");
    admin.run(&format!("SET {} 1", left.concat()));
    assert_eq!(reader.read().items()[0], "tracking-redir-broken");
}
