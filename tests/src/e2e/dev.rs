//! `keelkv dev`.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, kill_process};
use tempfile::TempDir;

use crate::harness::{Client, ClusterClient, Port, Signal, keelkv_binary, wait_for, wait_until};

fn command(dir: &Path, flags: &str) -> Command {
    let mut command = Command::new(keelkv_binary());
    command.args(["dev", "--dir"]).arg(dir).args(flags.split_whitespace());
    command
}

/// What a run that must fail prints.
fn refusal(dir: &Path, flags: &str) -> String {
    let output = command(dir, flags).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

fn addresses(ports: &[Port]) -> Vec<SocketAddr> {
    ports.iter().map(|port| (Ipv4Addr::LOCALHOST, port.number()).into()).collect()
}

struct Dev {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Dev {
    fn spawn(dir: &Path, flags: &str) -> Self {
        let mut process = command(dir, flags).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn read_through(&mut self, text: &str) -> String {
        let mut printed = String::new();
        while !printed.contains(text) {
            assert!(
                self.output.read_line(&mut printed).unwrap() > 0,
                "it ended after printing {printed:?}"
            );
        }
        printed
    }

    fn stop(&mut self, signal: Signal) -> bool {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
        wait_for("keelkv dev ends", || self.process.try_wait().unwrap()).success()
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            self.stop(Signal::TERM);
        }
    }
}

#[test]
fn survives_a_killed_node_and_keeps_its_data() {
    let (dir, ports) = (TempDir::new().unwrap(), Port::reserve_run(6));
    let addresses = addresses(&ports);
    let first_port = addresses[0].port();
    let mut dev = Dev::spawn(dir.path(), &format!("--port {first_port}"));
    let banner = dev.read_through(&format!("redis-cli -c -p {first_port}"));
    for (line, (slots, index)) in
        banner.lines().skip(1).zip([("0-5460", 0), ("5461-10922", 1), ("10923-16383", 2)])
    {
        let words: Vec<_> = line.split_whitespace().collect();
        assert_eq!(
            [words[0], words[1], words[4]],
            [slots, &addresses[index].to_string(), &addresses[index + 3].to_string()]
        );
    }
    assert!(banner.contains(&format!("page is at http://127.0.0.1:{}/", first_port + 20_000)));
    assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, first_port + 20_000)).is_ok());
    let mut client = ClusterClient::new(addresses.clone());
    assert_eq!(client.run("SET b before"), "OK");
    assert!(refusal(dir.path(), "").contains("another `keelkv dev` is using"));

    let pid = Client::connect(addresses[0]).info("process_id").parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    dev.read_through(&format!("port {first_port} has ended"));
    wait_until("the replica takes over", || {
        client.try_run("SET {b}2 after").is_ok_and(|reply| reply == "OK")
    });
    assert!(dev.stop(Signal::TERM));
    assert!(addresses.iter().all(|address| TcpStream::connect(address).is_err()));

    assert!(refusal(dir.path(), "--shards 2").contains("made with --shards 3"));
    let mut dev = Dev::spawn(dir.path(), "");
    dev.read_through("redis-cli");
    assert_eq!(
        ClusterClient::new(addresses.clone()).run("MGET b {b}2").texts(),
        ["before", "after"]
    );
    assert!(dev.stop(Signal::INT));
    assert!(addresses.iter().all(|address| TcpStream::connect(address).is_err()));
}

#[test]
fn ignores_sighup_without_a_terminal() {
    let (dir, ports) = (TempDir::new().unwrap(), Port::reserve_run(2));
    let addresses = addresses(&ports);
    let flags = format!("--shards 2 --replicas 0 --port {}", addresses[0].port());
    let mut dev = Dev::spawn(dir.path(), &flags);
    dev.read_through("redis-cli");
    let pid = Client::connect(addresses[1]).info("process_id").parse().unwrap();
    kill_process(Pid::from_child(&dev.process), Signal::HUP).unwrap();
    // A stopping `keelkv dev` reports no exits, so this notice shows that it still supervises the nodes.
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    dev.read_through(&format!("port {} has ended", addresses[1].port()));
    assert_eq!(Client::connect(addresses[0]).run("PING"), "PONG");
}

#[test]
fn names_a_taken_port_and_stops_the_other_nodes() {
    let (dir, ports) = (TempDir::new().unwrap(), Port::reserve_run(2));
    let addresses = addresses(&ports);
    let _taken = TcpListener::bind(addresses[1]).unwrap();
    let message = refusal(dir.path(), &format!("--shards 1 --port {}", addresses[0].port()));
    assert!(message.contains(&format!("port {} did not start", addresses[1].port())), "{message}");
    assert_eq!(message.lines().count(), 1);
    assert!(TcpStream::connect(addresses[0]).is_err());
}
