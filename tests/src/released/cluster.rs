//! Opens the data directories of clusters, and restores backups.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;

use super::contents::Contents;
use super::dataset::{load_library, run_commands, update_values, write_values};
use super::fixture::{Boot, import_directory, list_fixtures};
use super::server::Server;
use super::topology::{
    NODE_COUNT, SHARD_COUNT, find_primary, list_shard_slots, parse_nodes, read_nodes,
    wait_until_healthy,
};
use crate::harness::{Port, keelkv_binary, wait_for, wait_until};

/// Listens on every client and bus address in `cluster_nodes`, and never answers.
///
/// The nodes connect to these stored addresses until they learn the new ones. While the listeners exist, no other
/// process can receive those connections. Waits for a concurrent run that holds the same addresses.
fn reserve_stored_addresses(cluster_nodes: &str) -> Vec<TcpListener> {
    let mut addresses = Vec::from_iter(cluster_nodes.lines().flat_map(|line| {
        let endpoint = line.split([' ', ',']).nth(1).unwrap();
        let (client_address, bus_port) = endpoint.split_once('@').unwrap();
        let address: SocketAddr = client_address.parse().unwrap();
        assert!(address.ip().is_loopback(), "{address} is not a loopback address");
        [address, SocketAddr::new(address.ip(), bus_port.parse().unwrap())]
    }));
    addresses.sort();
    let bind =
        |address| wait_for(&format!("{address} is free"), || TcpListener::bind(address).ok());
    addresses.into_iter().map(bind).collect()
}

fn prepare_servers(fixture: &Path, boot: Boot) -> Vec<Server> {
    Vec::from_iter((0..NODE_COUNT).map(|index| {
        let server = Server::prepare_member(Port::reserve(), index);
        import_directory(&fixture.join(format!("node-{index}")), server.node.dir(), boot);
        server
    }))
}

/// Kills all nodes that run, and then starts all.
fn restart_servers(servers: &mut [Server]) {
    servers.iter_mut().for_each(|server| server.node.kill());
    servers.iter_mut().for_each(|server| server.node.spawn());
    servers.iter_mut().for_each(|server| server.node.wait_ready());
}

fn load_shard_contents(fixture: &Path) -> [Contents; SHARD_COUNT] {
    std::array::from_fn(|index| Contents::load(&fixture.join(format!("shard-{index}.txt"))))
}

/// Without seeds the nodes cannot find each other, so each shows what it loaded: no election or resync changes it.
fn check_isolated_nodes(fixture: &Path, boot: Boot, cluster_nodes: &str) {
    let (mut servers, shards) = (prepare_servers(fixture, boot), load_shard_contents(fixture));
    restart_servers(&mut servers);
    for (index, server) in servers.iter().enumerate() {
        let subject = format!("node {index} of {fixture:?}");
        let ids = fs::read_to_string(fixture.join("node-ids.txt")).unwrap();
        assert_eq!(Some(&*server.node.id()), ids.lines().nth(index), "{subject}");
        assert_eq!(read_nodes(server), parse_nodes(cluster_nodes), "{subject}");
        let keyspace = server.node.client().run("INFO keyspace").text();
        let key_counts = keyspace.split([':', ',']).filter_map(|field| field.strip_prefix("keys="));
        let key_count: usize = key_counts.map(|count| count.parse::<usize>().unwrap()).sum();
        assert_eq!(key_count, shards[index % SHARD_COUNT].count_keys(), "{subject}");
    }
}

/// A restarted primary may yield to its replica, so only the shards' members and slots must be unchanged.
fn check_connected_nodes(fixture: &Path, boot: Boot, cluster_nodes: &str) {
    let mut servers = prepare_servers(fixture, boot);
    let seeds = Vec::from_iter(servers.iter().map(|server| server.node.address().to_string()));
    for server in &mut servers {
        server.node.launch.settings.extend(["--cluster-seeds".into(), seeds.join(",")]);
    }
    let stored_nodes = parse_nodes(cluster_nodes);
    let restart_and_compare = |servers: &mut [Server], shards: &[Contents; SHARD_COUNT]| {
        restart_servers(servers);
        wait_until_healthy(servers);
        for (index, server) in servers.iter().enumerate() {
            let subject = format!("node {index} of {fixture:?}");
            Contents::read(server).assert_matches(&shards[index % SHARD_COUNT], &subject);
            assert_eq!(list_shard_slots(&read_nodes(server)), list_shard_slots(&stored_nodes));
        }
    };
    let stored = load_shard_contents(fixture);
    restart_and_compare(&mut servers, &stored);

    // The slot of `{c}` was migrated to shard 1.
    for (shard_index, prefix) in ["{b}new:", "{c}new:"].into_iter().enumerate() {
        let primary = find_primary(&servers, shard_index);
        write_values(primary, prefix);
        update_values(primary, prefix);
        load_library(primary, "new");
    }
    let updated = std::array::from_fn(|index| Contents::read(find_primary(&servers, index)));
    for (stored, updated) in stored.iter().zip(&updated) {
        assert!(stored.is_subset(updated) && updated.count_keys() > stored.count_keys());
    }
    restart_and_compare(&mut servers, &updated);
}

fn check_fixtures(name: &str, boots: &[Boot]) {
    for fixture in list_fixtures(name) {
        let cluster_nodes = fs::read_to_string(fixture.join("cluster-nodes.txt")).unwrap();
        for &boot in boots {
            let _listeners = reserve_stored_addresses(&cluster_nodes);
            check_isolated_nodes(&fixture, boot, &cluster_nodes);
            check_connected_nodes(&fixture, boot, &cluster_nodes);
        }
    }
}

#[test]
fn killed_cluster_keeps_its_data_and_topology() {
    check_fixtures("cluster-killed", &[Boot::Same, Boot::Different]);
}

#[test]
fn stopped_cluster_keeps_its_data_and_topology() {
    check_fixtures("cluster-stopped", &[Boot::Different]);
}

#[test]
fn backup_restores_all_data() {
    for fixture in list_fixtures("backup") {
        let mut server = Server::prepare_member(Port::reserve(), 0);
        server.node.restart();
        run_commands(&mut server.node.client(), "CLUSTER ADDSLOTSRANGE 0 16383");
        wait_until("the node serves", || server.node.client().run("EXISTS key") == 0);
        let output = Command::new(keelkv_binary())
            .args(["cluster", "restore", &server.node.address().to_string()])
            .arg(fixture.join("backups"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        server.node.restart();
        Contents::merge_without_cas(&[Contents::read(&server)]).assert_matches(
            &Contents::load(&fixture.join("contents.txt")),
            &format!("{fixture:?}"),
        );
    }
}
