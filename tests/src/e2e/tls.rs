//! TLS for clients, replicas and the bus.

use std::path::Path;
use std::{fs, io};

use keelkv_link::{Dialer, Tls, TlsOptions};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Launch, Node, PATIENCE, Port, issue_certificates, wait_until};

fn file(folder: &Path, name: &str) -> String {
    folder.join(name).display().to_string()
}

/// A client that trusts the authority in `trusted`, and shows the certificate in `shown`.
pub(super) fn client(trusted: &Path, shown: Option<&Path>) -> Dialer {
    let own = |name| shown.map(|folder| file(folder, name)).unwrap_or_default();
    let options = TlsOptions {
        ca_cert_file: file(trusted, "ca.crt"),
        cert_file: own("node.crt"),
        key_file: own("node.key"),
        ..TlsOptions::default()
    };
    Dialer { source: None, tls: Some(Tls::load(&options).unwrap()) }
}

/// Everything that the node answers to these inline requests.
pub(super) fn converse(dialer: &Dialer, port: u16, requests: &str) -> io::Result<String> {
    let talk = async {
        let (mut socket, mut replies) =
            (dialer.connect(("127.0.0.1", port), PATIENCE).await?, Vec::new());
        socket.write_all(format!("{requests}\nQUIT\n").as_bytes()).await?;
        socket.flush().await?;
        socket.read_to_end(&mut replies).await?;
        Ok(String::from_utf8_lossy(&replies).into())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(PATIENCE, talk).await? })
}

pub(super) fn start(folder: &Path, settings: &[&str]) -> (Node, Port) {
    let port = Port::reserve();
    let launch = Launch::keelkv()
        .with_certificates(folder)
        .with(&["--tls-port", &port.number().to_string()]);
    (launch.with(settings).start(), port)
}

pub(super) fn authority() -> TempDir {
    let folder = TempDir::new().unwrap();
    issue_certificates(folder.path());
    folder
}

#[test]
fn a_client_needs_a_trusted_certificate_unless_none_is_asked_for() {
    let (ours, theirs) = (authority(), authority());
    let (ours, theirs) = (ours.path(), theirs.path());
    let (node, port) = start(ours, &[]);
    let is_served = |dialer: Dialer| {
        converse(&dialer, port.number(), "PING").is_ok_and(|text| text.contains("PONG"))
    };
    for (asked, expected) in
        [("yes", [true, false, false]), ("optional", [true, true, false]), ("no", [true; 3])]
    {
        assert_eq!(node.client().run(&format!("CONFIG SET tls-auth-clients {asked}")), "OK");
        assert_eq!(
            [Some(ours), None, Some(theirs)].map(|shown| is_served(client(ours, shown))),
            expected
        );
    }
    assert!(!is_served(Dialer::default()) && !is_served(client(theirs, None)));

    let replies =
        converse(&client(ours, None), port.number(), "SETRANGE big 8000000 x\nGET big").unwrap();
    assert!(replies.len() > 8_000_000 && replies.ends_with("x\r\n+OK\r\n"));
}

#[test]
fn changed_files_are_taken_up_and_bad_ones_are_not() {
    let (served, old) = (authority(), TempDir::new().unwrap());
    let (served, old) = (served.path(), old.path());
    fs::copy(served.join("ca.crt"), old.join("ca.crt")).unwrap();
    let (node, port) = start(served, &["--tls-auth-clients", "no"]);
    let is_trusted_by = |folder| converse(&client(folder, None), port.number(), "PING").is_ok();

    assert!(
        node.client()
            .run("CONFIG SET tls-cert-file nowhere")
            .error()
            .is_some_and(|e| e.contains("nowhere"))
    );
    fs::write(served.join("node.key"), "half a file").unwrap();
    wait_until("the key is refused", || node.log().contains("keeping the old ones"));
    assert!(is_trusted_by(old));
    issue_certificates(served);
    wait_until("the new certificate is shown", || is_trusted_by(served));
    assert!(!is_trusted_by(old));
}

#[test]
fn a_cluster_forms_and_fails_over_with_tls_and_a_password() {
    let (ours, theirs) = (authority(), authority());
    let flags = "--cluster-enabled yes --tls-cluster yes --tls-replication yes --requirepass pw --masterauth pw";
    let flags: Vec<_> = flags.split(' ').collect();
    let mut nodes: Vec<_> = (0..3).map(|_| start(ours.path(), &flags)).collect();
    let (_stranger, stranger_port) = start(theirs.path(), &flags);
    let (_insider, insider_port) =
        start(ours.path(), &[&flags[..], &["--cluster-secret", "other"]].concat());
    let ports: Vec<_> = nodes.iter().map(|(_, port)| port.number()).collect();
    let ask = |folder: &TempDir, port, request: &str| {
        let dialer = client(folder.path(), Some(folder.path()));
        converse(&dialer, port, &format!("AUTH pw\n{request}")).unwrap_or_default()
    };
    let run = |index: usize, request: &str| ask(&ours, ports[index], request);
    let meet = format!("CLUSTER MEET 127.0.0.1 {}", ports[0]);
    ask(&theirs, stranger_port.number(), &meet);
    ask(&ours, insider_port.number(), &meet);
    run(0, "CLUSTER ADDSLOTSRANGE 0 16383");
    let id = run(0, "CLUSTER MYID").lines().nth(2).unwrap().to_owned();
    for index in [1, 2] {
        run(index, &meet);
        wait_until("it replicates", || {
            !run(index, &format!("CLUSTER REPLICATE {id}")).contains("\n-")
        });
    }
    wait_until("both replicas have a write", || run(0, "SET k v\nWAIT 2 100").contains(":2\r"));
    assert!(run(1, "GET k").contains(&format!("-MOVED 7629 127.0.0.1:{}", ports[0])));
    assert_eq!(
        run(0, "CLUSTER NODES").matches("127.0.0.1:").count(),
        3,
        "a node needs a certificate and the secret"
    );

    wait_until("a replica can take over", || {
        run(1, "CLUSTER FAILOVER");
        run(1, "ROLE").contains("master")
    });
    wait_until("the old primary follows", || run(0, "INFO replication").contains("link_status:up"));
    nodes[2].0.kill();
    wait_until("the new primary serves", || run(1, "INCR n\nGET k").contains("\r\nv\r\n"));
}

#[test]
fn the_memcached_port_has_tls_and_cannot_be_the_only_one_without() {
    let (folder, port) = (authority(), Port::reserve());
    let (folder, number) = (folder.path(), port.number().to_string());
    let (node, _tls_port) = start(folder, &["--memcached-port", &number]);
    let refusal = node.client().run("CONFIG SET port 0");
    assert!(refusal.error().is_some_and(|error| error.contains("memcached-tls")), "{refusal:?}");
    drop(node);

    let settings = ["--memcached-port", &number, "--memcached-tls", "yes"];
    let _node = Launch::keelkv().with_certificates(folder).with(&settings).start();
    let talk = |dialer| converse(&dialer, port.number(), "set k 1 0 1\r\nx\r\nget k\r\nquit");
    let replies = talk(client(folder, Some(folder))).unwrap();
    assert_eq!(replies, "STORED\r\nVALUE k 1 1\r\nx\r\nEND\r\n");
    for stranger in [client(folder, None), Dialer { source: None, tls: None }] {
        assert!(!talk(stranger).unwrap_or_default().contains("END"));
    }
}
