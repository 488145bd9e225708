//! Writes the fixtures of a release. The expected contents are read from the running nodes, before any restart.

use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::contents::Contents;
use super::dataset::{load_library, run_commands, update_values, write_large_values, write_values};
use super::fixture::{export_directory, get_root_directory};
use super::server::Server;
use super::topology::{NODE_COUNT, SHARD_COUNT, find_primary, read_nodes, wait_until_healthy};
use crate::harness::{
    Cluster, Port, keelkv_binary, key_slot, move_outcome, try_move_by_keys, wait_until,
};

/// The ports that a fixture's topology stores. With their bus ports, they are outside the default range of the
/// harness and below the ephemeral range, so that a test can always bind them.
const STORED_PORTS: RangeInclusive<u16> = 20_100..=22_700;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shutdown {
    Kill,
    Terminate,
}

fn shut_down(server: &mut Server, shutdown: Shutdown) {
    match shutdown {
        Shutdown::Kill => server.node.kill(),
        Shutdown::Terminate => assert!(server.node.stop().success()),
    }
}

fn rewrite_aof(server: &Server) {
    let mut client = server.node.client();
    run_commands(&mut client, "BGREWRITEAOF");
    wait_until("the AOF rewrite ends", || {
        ["aof_rewrite_scheduled", "aof_rewrite_in_progress"].map(|name| client.info(name) == "0")
            == [true; 2]
    });
    assert_eq!(client.info("aof_last_bgrewrite_status"), "ok");
}

fn generate_standalone(fixture: &Path, shutdown: Shutdown, has_aof: bool) {
    let appendonly = if has_aof { "yes" } else { "no" };
    let mut server = Server::prepare(Port::reserve(), &["--appendonly", appendonly]);
    server.node.restart();
    write_values(&server, "base:");
    write_large_values(&server, "base:");
    load_library(&server, "base");
    if has_aof {
        rewrite_aof(&server);
        // Leaves a dump that is older than the AOF.
        run_commands(&mut server.node.client(), "SAVE");
    }
    update_values(&server, "base:");
    write_values(&server, "increment:");
    update_values(&server, "increment:");
    load_library(&server, "increment");
    run_commands(&mut server.node.client(), "SWAPDB 2 3\nSELECT 3\nSET flushed 1\nFLUSHDB");
    let contents = Contents::read(&server);
    shut_down(&mut server, shutdown);
    export_directory(server.node.dir(), &fixture.join("data"));
    contents.save(&fixture.join("contents.txt"));
}

fn start_cluster() -> Vec<Server> {
    let prepare = |index| Server::prepare_member(Port::reserve_in(STORED_PORTS), index);
    let (nodes, memcached_ports): (Vec<_>, Vec<_>) =
        (0..NODE_COUNT).map(prepare).map(|server| (server.node, server.memcached_port)).unzip();
    let nodes = Cluster::form(nodes, SHARD_COUNT).nodes.into_iter().zip(memcached_ports);
    let servers =
        Vec::from_iter(nodes.map(|(node, memcached_port)| Server { node, memcached_port }));
    wait_until_healthy(&servers);
    servers
}

/// Fails shard 0 over, migrates the slot of `{c}` atomically to shard 1, and that of `{a}` key by key to shard 0.
fn change_topology(servers: &[Server]) {
    let [_, target, promoted, _] = servers else { panic!("expected {NODE_COUNT} nodes") };
    run_commands(&mut promoted.node.client(), "CLUSTER FAILOVER");
    wait_until("the replica is promoted", || promoted.node.client().info("role") == "master");
    wait_until_healthy(servers);

    let (mut client, slot) = (target.node.client(), key_slot("{c}"));
    let id = client.run(&format!("CLUSTER MIGRATION IMPORT {slot} {}", slot + 9)).text();
    assert_eq!(move_outcome(&mut client, &id), "completed");
    run_commands(&mut client, "SET {a}migrated value\nHSET {a}migrated-hash field value");
    try_move_by_keys(key_slot("{a}"), target.node.address(), promoted.node.address()).unwrap();
    wait_until_healthy(servers);
}

fn generate_backup(fixture: &Path, servers: &[Server], shards: &[Contents]) {
    let output = Command::new(keelkv_binary())
        .args(["cluster", "backup", &servers[0].node.address().to_string()])
        .arg(fixture.join("backups"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    Contents::merge_without_cas(shards).save(&fixture.join("contents.txt"));
}

fn generate_cluster(fixture: &Path, shutdown: Shutdown, backup_fixture: Option<&Path>) {
    let mut servers = start_cluster();
    write_values(&servers[0], "{b}base:");
    write_values(&servers[0], "{c}base:");
    write_large_values(&servers[0], "{c}base:");
    servers[..SHARD_COUNT].iter().for_each(|primary| load_library(primary, "base"));
    // The last node keeps the base from its first full sync.
    servers[..NODE_COUNT - 1].iter().for_each(rewrite_aof);
    change_topology(&servers);
    for (shard_index, tag) in ["{b}", "{c}"].into_iter().enumerate() {
        let primary = find_primary(&servers, shard_index);
        update_values(primary, &format!("{tag}base:"));
        write_values(primary, &format!("{tag}increment:"));
        load_library(primary, "increment");
    }
    let shards: [_; SHARD_COUNT] =
        std::array::from_fn(|index| Contents::read(find_primary(&servers, index)));
    for (index, server) in servers.iter().enumerate() {
        Contents::read(server).assert_matches(&shards[index % SHARD_COUNT], "a running node");
    }
    if let Some(backup_fixture) = backup_fixture {
        generate_backup(backup_fixture, &servers, &shards);
    }

    wait_until_healthy(&servers);
    let cluster_nodes = servers[0].node.client().run("CLUSTER NODES").text();
    let ids = Vec::from_iter(servers.iter().map(|server| server.node.id()));
    // Replicas stop first, so that no primary can hand over and `cluster_nodes` stays true.
    let records = read_nodes(&servers[0]);
    let is_primary =
        |id: &str| records.iter().any(|node| node.id == id && node.primary_id.is_none());
    let mut indexes = Vec::from_iter(0..NODE_COUNT);
    indexes.sort_by_key(|&index| is_primary(&ids[index]));
    indexes.into_iter().for_each(|index| shut_down(&mut servers[index], shutdown));

    for (index, server) in servers.iter().enumerate() {
        export_directory(server.node.dir(), &fixture.join(format!("node-{index}")));
    }
    for (index, contents) in shards.iter().enumerate() {
        contents.save(&fixture.join(format!("shard-{index}.txt")));
    }
    fs::write(fixture.join("cluster-nodes.txt"), cluster_nodes).unwrap();
    fs::write(fixture.join("node-ids.txt"), ids.join("\n") + "\n").unwrap();
}

#[test]
#[ignore = "writes to tests/released; run once for each release, as CONTRIBUTING.md describes"]
fn generate_fixtures() {
    assert!(env::var_os("KEELKV_BIN").is_some(), "set KEELKV_BIN to the released binary");
    let output = Command::new(keelkv_binary()).arg("--version").output().unwrap();
    let version_line = String::from_utf8(output.stdout).unwrap();
    let version = version_line.split_whitespace().nth(1).expect("`keelkv VERSION`");
    let release = get_root_directory().join(version);
    assert!(!release.exists(), "{release:?} exists, and a release's fixtures must not change");

    generate_standalone(&release.join("standalone-killed"), Shutdown::Kill, true);
    generate_standalone(&release.join("standalone-stopped"), Shutdown::Terminate, true);
    generate_standalone(&release.join("standalone-snapshot"), Shutdown::Terminate, false);
    let backup_fixture = release.join("backup");
    generate_cluster(&release.join("cluster-killed"), Shutdown::Kill, Some(&backup_fixture));
    generate_cluster(&release.join("cluster-stopped"), Shutdown::Terminate, None);
}
