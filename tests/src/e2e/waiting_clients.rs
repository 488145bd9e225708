//! What ends the wait of a client in WAIT, WAITAOF, a pause, a held request or a commit.

use std::io::{Read, Write};
use std::net::Shutdown;

use crate::harness::{Client, Cluster, Node, Port, Reply, Signal, wait_until};

fn wait_until_blocked(admin: &mut Client, expected_count: usize) {
    wait_until("the clients block", || admin.info("blocked_clients") == expected_count.to_string());
}

/// Sends `requests`, shuts down the sending side, and returns all that the server sends.
fn send_and_half_close(mut client: Client, requests: &str) -> String {
    let (stream, mut replies) = (client.stream(), String::new());
    stream.write_all(requests.as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut replies).expect("the server closes the connection");
    replies
}

#[test]
fn end_of_input_frees_a_client_in_wait_or_waitaof() {
    let node = Node::start(&[]);
    let mut admin = node.client();
    for command in ["WAIT 1 5000", "WAITAOF 0 1 5000", "WAIT 1 0"] {
        let requests = format!("SET before 1\r\n{command}\r\nSET after 1\r\n");
        assert_eq!(send_and_half_close(node.client(), &requests), "+OK\r\n", "{command}");
    }
    wait_until("they are freed", || admin.info("connected_clients") == "1");
    assert_eq!(admin.run("EXISTS after"), 0);
    // A command that does not have to block is answered.
    assert_eq!(send_and_half_close(node.client(), "WAIT 0 0\r\nPING\r\n"), ":0\r\n+PONG\r\n");
}

#[test]
fn end_of_input_frees_a_paused_client_and_discards_its_write() {
    let node = Node::start(&[]);
    let mut admin = node.client();
    admin.run("CLIENT PAUSE 1000000 WRITE");
    assert_eq!(send_and_half_close(node.client(), "PING\r\nSET k v\r\n"), "+PONG\r\n");
    admin.run("CLIENT UNPAUSE");
    wait_until("it is freed", || admin.info("connected_clients") == "1");
    assert_eq!(admin.run("EXISTS k"), 0);
}

#[test]
fn client_unblock_ends_wait_and_waitaof() {
    let node = Node::start(&[]);
    let (mut admin, mut client) = (node.client(), node.client());
    let id = client.run("CLIENT ID").int();
    for (command, timeout_count, expected) in [
        ("WAIT 1 0", "0", Reply::Int(0)),
        ("WAIT 1 1000000", "1", Reply::Int(0)),
        ("WAITAOF 0 1 0", "0", client.run("WAITAOF 0 0 0")),
    ] {
        client.send(command);
        wait_until_blocked(&mut admin, 1);
        assert_eq!(admin.info("clients_in_timeout_table"), timeout_count);
        assert_eq!(admin.run(&format!("CLIENT UNBLOCK {id}")), 1);
        assert_eq!(client.read(), expected);
        assert_eq!(admin.run(&format!("CLIENT UNBLOCK {id}")), 0);

        client.send(command);
        wait_until_blocked(&mut admin, 1);
        assert_eq!(admin.run(&format!("CLIENT UNBLOCK {id} ERROR")), 1);
        assert!(client.read().is_error("UNBLOCKED client unblocked via CLIENT UNBLOCK"));
    }
    assert_eq!(client.run("WAIT 0 0"), 0);
    assert_eq!(admin.run(&format!("CLIENT UNBLOCK {id}")), 0);
}

#[test]
fn disabling_the_aof_fails_waitaof_and_a_demotion_fails_the_rest() {
    let node = Node::start(&[]);
    let [mut admin, mut local, mut remote] = [(); 3].map(|()| node.client());
    local.send("WAITAOF 1 1 0");
    remote.send("WAITAOF 0 1 0");
    wait_until_blocked(&mut admin, 2);
    assert_eq!(admin.run("CONFIG SET appendonly no"), "OK");
    assert!(local.read().is_error("ERR WAITAOF cannot be used when numlocal is set"));

    let unused_port = Port::reserve();
    assert_eq!(admin.run(&format!("REPLICAOF 127.0.0.1 {}", unused_port.number())), "OK");
    assert!(remote.read().is_error("UNBLOCKED force unblock"));
}

#[test]
fn a_commit_wait_is_not_idle_time_and_does_not_use_up_maxclients() {
    let mut cluster = Cluster::start(1, 1, &["--cluster-node-timeout", "60000"]);
    let [mut writer, mut idle, mut admin] = [(); 3].map(|()| cluster.nodes[0].client());
    assert_eq!(writer.run("SET k 0"), "OK");
    cluster.nodes[1].signal(Signal::STOP);
    writer.send("SET k 1");
    wait_until("the write has run", || admin.info("cmdstat_set").starts_with("calls=2,"));
    assert_eq!(idle.run("PING"), "PONG");
    // The replica counts towards `maxclients`, but is not in `connected_clients`.
    assert_eq!(admin.run("CONFIG SET timeout 1 maxclients 4"), "OK");
    wait_until("the idle client is closed", || admin.info("connected_clients") != "3");
    assert_eq!(admin.run("CONFIG SET timeout 0"), "OK");
    assert_eq!(send_and_half_close(cluster.nodes[0].client(), "SET k 2\r\n"), "");
    cluster.nodes[1].signal(Signal::CONT);
    assert_eq!(writer.read(), "OK");
}
