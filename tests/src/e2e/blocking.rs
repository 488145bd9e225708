//! Blocked clients, where real threads and a real clock matter.

use std::thread;

use crate::harness::{Node, Reply, wait_until};

fn wait_for_blocked(node: &Node, count: usize) {
    wait_until("the clients block", || node.client().info("blocked_clients") == count.to_string());
}

#[test]
fn each_element_reaches_one_consumer_across_workers() {
    const CONSUMERS: usize = 6;
    const JOBS: usize = 2000;
    let node = Node::start(&["--io-threads", "4"]);
    let mut taken: Vec<usize> = thread::scope(|scope| {
        let consume = |number: usize| {
            let mut client = node.client();
            // The keys are in different slots, and short timeouts race with the pushes.
            let request = ["BLPOP a b 0", "BRPOP b a 0.001", "BLPOP b a 0.002"][number % 3];
            let jobs = std::iter::repeat_with(move || client.run(request))
                .filter(|reply| *reply != Reply::Nil)
                .map_while(|reply| reply.texts()[1].parse::<usize>().ok());
            scope.spawn(move || jobs.collect::<Vec<_>>())
        };
        let consumers: Vec<_> = (0..CONSUMERS).map(consume).collect();
        let mut producer = node.client();
        for job in 0..JOBS {
            producer.run(&format!("RPUSH {} {job}", ["a", "b"][job % 2]));
        }
        wait_until("the lists drain", || producer.run("EXISTS a b").int() == 0);
        producer.run(&format!("RPUSH a{}", " stop".repeat(CONSUMERS)));
        consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
    });
    taken.sort_unstable();
    assert!(taken.into_iter().eq(0..JOBS));
}

#[test]
fn a_client_that_has_gone_takes_nothing() {
    let node = Node::start(&[]);
    let mut waiter = node.client();
    waiter.send("BLPOP q 0");
    wait_for_blocked(&node, 1);
    drop(waiter);
    wait_for_blocked(&node, 0);
    assert_eq!(node.client().pipeline(["RPUSH q x", "LPOP q"])[1], "x");
}

#[test]
fn a_claiming_reader_wakes_when_an_entry_has_been_idle_or_is_released() {
    let node = Node::start(&[]);
    let (mut first, mut second) = (node.client(), node.client());
    first.pipeline(["XADD s 1 f v", "XGROUP CREATE s g 0", "XREADGROUP GROUP g a STREAMS s >"]);
    let claimed = |reply: Reply| reply.items()[0].items()[1].items()[0].clone();

    let entry = claimed(second.run("XREADGROUP GROUP g b BLOCK 0 CLAIM 100 STREAMS s >"));
    assert_eq!(entry.items()[0], "1-0");
    assert!(entry.items()[2].int() >= 100);

    second.send("XREADGROUP GROUP g b BLOCK 0 CLAIM 1000000 STREAMS s >");
    wait_for_blocked(&node, 1);
    first.run("XCLAIM s g a 0 1 IDLE 999900 JUSTID");
    assert_eq!(claimed(second.read()).items()[3].int(), 2);

    second.send("XREADGROUP GROUP g b BLOCK 0 CLAIM 1000000 STREAMS s >");
    wait_for_blocked(&node, 1);
    first.run("XNACK s g SILENT IDS 1 1");
    assert_eq!(claimed(second.read()).items()[3].int(), 2);
}
