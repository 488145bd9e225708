//! Signals that must not end the server, and log rotation.

use std::fs;
use std::process::Command;

use crate::harness::{Launch, Node, Signal, keelkv_binary, wait_until};

#[test]
fn server_survives_signals_that_do_not_request_a_shutdown() {
    let mut node = Node::start(&["--appendonly", "no"]);
    let mut client = node.client();
    assert_eq!(client.run("SET key value"), "OK");
    node.signal(Signal::PIPE);
    node.signal(Signal::XFSZ);
    for (signal, name) in [
        (Signal::HUP, "SIGHUP"),
        (Signal::USR1, "SIGUSR1"),
        (Signal::USR2, "SIGUSR2"),
        (Signal::ALARM, "SIGALRM"),
    ] {
        node.signal(signal);
        wait_until("the signal is logged", || {
            assert!(node.is_running(), "{name} ended the server");
            node.log().contains(&format!("Ignoring {name}"))
        });
        assert_eq!(client.run("GET key"), "value");
    }
}

#[test]
fn server_saves_and_stops_cleanly_after_its_output_is_closed() {
    // Standard output and error become a pipe without a reader, so each write fails, as on a closed terminal.
    let script = r#"exec 3<>"$0" >"$0" 2>&1 3<&-; exec "$@""#;
    let directory = tempfile::tempdir().unwrap();
    let fifo = directory.path().join("output");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let command = [
        "sh".as_ref(),
        "-c".as_ref(),
        script.as_ref(),
        fifo.as_os_str(),
        keelkv_binary().as_os_str(),
    ];
    let mut node = Launch::program(command).with(&["--appendonly", "no"]).start();
    assert_eq!(node.client().run("SET key value"), "OK");
    node.signal(Signal::HUP);
    assert!(node.stop().success());
    node.restart();
    assert_eq!(node.client().run("GET key"), "value");
}

#[test]
fn log_file_is_reopened_after_rotation() {
    // logrotate's `create` puts an empty file at the path, and `nocreate` does not.
    for creates_file in [true, false] {
        let mut node = Node::start(&["--logfile", "server.log"]);
        let [path, rotated_path] = ["server.log", "server.log.1"].map(|name| node.dir().join(name));
        wait_until("the start is logged", || fs::read_to_string(&path).unwrap().contains("Ready"));
        fs::rename(&path, &rotated_path).unwrap();
        if creates_file {
            fs::write(&path, "").unwrap();
        }
        assert!(node.stop().success());
        assert!(!fs::read_to_string(&rotated_path).unwrap().contains("Shutting down"));
        assert!(fs::read_to_string(&path).unwrap().contains("Shutting down"));
    }
}
